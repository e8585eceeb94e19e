//! Notices rows that a spreadsheet has sorted. Such a log often still adds up, with a wrong peak.

/// Threads take their time stamps before their turn to write, so they may be this far out of order.
const SECONDS_BETWEEN_THREADS: f64 = 0.01;

#[derive(Default)]
pub(super) struct SortCheck {
    last_seconds: Option<f64>,
    last_thread: String,
    forward: usize,
    back: usize,
    first_back: Option<u64>,
}

impl SortCheck {
    /// A time that cannot be read is passed over: a replay has no other use for it.
    pub fn add(&mut self, time: &str, thread: &str, line: u64) {
        let Some((seconds, period)) = seconds(time) else { return };
        let slack = if thread == self.last_thread { 0.0 } else { SECONDS_BETWEEN_THREADS };
        thread.clone_into(&mut self.last_thread);
        let Some(last) = self.last_seconds.replace(seconds) else { return };
        if seconds > last {
            self.forward += 1;
        } else if last - seconds > slack && last - seconds < period / 2.0 {
            self.back += 1;
            self.first_back.get_or_insert(line);
        }
    }

    /// A clock may be set back now and then, which gets a note. More than that is an error.
    pub fn finish(self) -> Result<Option<String>, (u64, String)> {
        let Some(line) = self.first_back else { return Ok(None) };
        if self.back > 2 && self.back * 20 > self.forward {
            let problem = format!(
                "Time goes back here and in {} more rows, as if they were sorted; keep the order \
                 that RMM wrote",
                self.back - 1
            );
            return Err((line, problem));
        }
        Ok(Some(format!(
            "Time goes back at line {line}; if the rows were sorted, the figures are wrong"
        )))
    }
}

/// The time, and the period after which a clock of that format may start again.
fn seconds(time: &str) -> Option<(f64, f64)> {
    let clock = time.split([' ', 'T']).find(|word| word.contains(':')).unwrap_or(time);
    let clock = clock.replace(',', ".");
    let seconds =
        clock.split(':').try_fold(0.0, |sum, part| Some(sum * 60.0 + part.parse::<f64>().ok()?))?;
    match clock.matches(':').count() {
        // A fraction of a day.
        0 => Some((seconds * 86_400.0, 86_400.0)),
        1 => Some((seconds, 3600.0)),
        _ => Some((seconds, 12.0 * 3600.0)),
    }
}
