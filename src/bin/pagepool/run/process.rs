//! Replacing this process with the program, so that it has our id, parent, signals and files.

use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::CliError;

/// What our parent had us do at a `SIGPIPE`. Rust changes that before `main`, and again at `exec`.
static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note_sigpipe;

extern "C" fn note_sigpipe() {
    // SAFETY: ignoring the signal is what Rust does next anyway.
    INHERITED_SIGPIPE
        .store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }, Ordering::Relaxed);
}

/// It returns only on a failure, with the status that a shell would give.
pub fn replace_with(mut command: Command) -> CliError {
    // SAFETY: nothing is forked, and an inherited action is the default or to ignore the signal.
    let error = unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, INHERITED_SIGPIPE.load(Ordering::Relaxed));
            Ok(())
        })
    }
    .exec();
    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    CliError { status, message: format!("cannot run {}: {error}", command.get_program().display()) }
}
