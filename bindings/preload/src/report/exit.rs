//! Getting the report out as a process ends.

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::{env, process};

const NOTHING_SERVED: &str =
    "  nothing was served: it made no call of cuMemAllocAsync that pagepool could see.
  The CUDA runtime's calls, and cuMemAlloc, are left alone. Child processes report by themselves.
";

/// Far above the descriptors that programs choose for themselves.
const LOWEST_SPARE: c_int = 700;

struct Report {
    /// The process that loaded the library. One that is forked from it has nothing to report.
    process: u32,
    title: String,
    /// Only in the process that the launcher has become. Its children may be many, and stay silent.
    if_no_figures: Option<String>,
}

static REPORT: OnceLock<Report> = OnceLock::new();
/// A copy of stderr, which many programs close on their way out.
static SPARE_STDERR: AtomicI32 = AtomicI32::new(-1);

/// `launched` is the id of the process that the launcher has become, if a report is wanted.
pub fn prepare(launched: Option<u32>) {
    let Some(launched) = launched else { return };
    let (program, process) = (env::current_exe().unwrap_or_default(), process::id());
    let title =
        format!("pagepool: {:?}, process {process}\n", program.file_name().unwrap_or_default());
    let if_no_figures = (process == launched).then(|| format!("{title}{NOTHING_SERVED}"));
    // SAFETY: these take no pointers, and the handlers are in a library that is never unloaded.
    unsafe {
        if process == launched {
            let spare = libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, LOWEST_SPARE);
            SPARE_STDERR.store(spare, Ordering::Relaxed);
            libc::pthread_atfork(None, None, Some(close_spare));
        }
        libc::atexit(at_exit);
    }
    REPORT.get_or_init(|| Report { process, title, if_no_figures });
}

/// A child that outlives the program must not keep a pipe open that it never had.
extern "C" fn close_spare() {
    // SAFETY: the descriptor is ours, or invalid.
    unsafe { libc::close(SPARE_STDERR.swap(-1, Ordering::Relaxed)) };
}

fn own_report() -> Option<&'static Report> {
    REPORT.get().filter(|report| report.process == process::id())
}

extern "C" fn at_exit() {
    match own_report() {
        Some(report) if super::has_figures() => {
            write_to_stderr(&format!("{}{}", report.title, super::figures()));
        }
        _ => say_if_nothing_was_served(),
    }
}

/// Safe in a signal handler.
fn say_if_nothing_was_served() {
    if let Some(Report { if_no_figures: Some(text), .. }) = own_report()
        && !super::has_figures()
    {
        write_to_stderr(text);
    }
}

/// Shells end this way, which runs no exit handler. So may a signal handler, with a lock of the
/// pool's held, which is why the figures are not printed here.
#[unsafe(no_mangle)]
unsafe extern "C" fn _exit(status: c_int) -> ! {
    unsafe extern "C" {
        /// The same call, under a name that this library leaves to libc.
        safe fn _Exit(status: c_int) -> !;
    }
    say_if_nothing_was_served();
    _Exit(status)
}

/// In one piece, and with no lock. There is nowhere to report a failure.
pub fn write_to_stderr(text: &str) {
    // SAFETY: the text is valid for reads of its length.
    let write = |file| unsafe { libc::write(file, text.as_ptr().cast(), text.len()) };
    if write(libc::STDERR_FILENO) < 0 && io::Error::last_os_error().kind() != ErrorKind::BrokenPipe
    {
        write(SPARE_STDERR.load(Ordering::Relaxed));
    }
}
