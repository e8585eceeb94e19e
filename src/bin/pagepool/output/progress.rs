//! A line on stderr now and then, while a long command works.
//!
//! The lines come by the clock and from a thread of their own, so one long replay does not silence
//! them. They are whole lines, which suit a log as well as a terminal.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::text::note;

/// A run that is shorter prints nothing.
const QUIET: Duration = Duration::from_secs(3);
const PERIOD: Duration = Duration::from_secs(5);

/// It prints until it is dropped.
pub struct Progress(Option<(Sender<String>, JoinHandle<()>)>);

impl Progress {
    pub fn start() -> Self {
        let (sender, statuses) = mpsc::channel();
        let printer = thread::Builder::new().spawn(move || {
            let start = Instant::now();
            let (mut status, mut due) = (String::new(), QUIET);
            loop {
                match statuses.recv_timeout(due.saturating_sub(start.elapsed())) {
                    Ok(newer) => status = newer,
                    Err(RecvTimeoutError::Timeout) => {
                        note(format_args!("[{} s] {status}", start.elapsed().as_secs()));
                        due = start.elapsed() + PERIOD;
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        });
        // Where the system refuses a thread, the work can go on without it.
        Self(printer.ok().map(|printer| (sender, printer)))
    }

    /// Sets what the next line says.
    pub fn set(&self, status: String) {
        if let Some((sender, _)) = &self.0 {
            let _ = sender.send(status);
        }
    }
}

/// Waits for the thread, so that no line comes amid the results.
impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((sender, printer)) = self.0.take() {
            drop(sender);
            let _ = printer.join();
        }
    }
}
