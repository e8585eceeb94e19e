//! Getting the report out as a process ends.

use std::ffi::{OsStr, OsString, c_int};
use std::io::{self, ErrorKind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, mem, process};

const NOTHING_SERVED: &str =
    "  nothing was served: it made no call of cuMemAllocAsync or cudaMallocAsync.
  cuMemAlloc and cudaMalloc are left alone. Child processes report by themselves.
";

/// Far above the descriptors that programs choose for themselves.
const LOWEST_SPARE: c_int = 700;

struct Report {
    program: OsString,
    /// The process that the launcher has become. Its children may be many, so they say nothing
    /// unless they have figures.
    launched: u32,
    if_no_figures: String,
}

static REPORT: OnceLock<Report> = OnceLock::new();
/// Whether this process was forked from one with figures, which are not its own to report.
static HAS_INHERITED: AtomicBool = AtomicBool::new(false);
/// A copy of stderr, which many programs close on their way out, and the file that it was of.
static SPARE_STDERR: OnceLock<(c_int, FileId)> = OnceLock::new();

/// `launched` is the id of the process that the launcher has become, if a report is wanted.
pub fn prepare(launched: Option<u32>) {
    let Some(launched) = launched else { return };
    let program = env::current_exe().unwrap_or_default().file_name().unwrap_or_default().to_owned();
    let if_no_figures = format!("{}{NOTHING_SERVED}", title(&program));
    // SAFETY: these take no pointers, and the handlers are in a library that is never unloaded.
    unsafe {
        if process::id() == launched {
            let spare = libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, LOWEST_SPARE);
            _ = file_id(spare).map(|file| SPARE_STDERR.set((spare, file)));
        }
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(at_exit);
    }
    REPORT.get_or_init(|| Report { program, launched, if_no_figures });
}

fn title(program: &OsStr) -> String {
    format!("pagepool: {program:?}, process {}\n", process::id())
}

/// A device and an inode.
type FileId = (libc::dev_t, libc::ino_t);

fn file_id(descriptor: c_int) -> Option<FileId> {
    // SAFETY: zeroes are a valid `stat`, and it is valid for a write.
    unsafe {
        let mut found = mem::zeroed();
        (libc::fstat(descriptor, &mut found) == 0).then_some((found.st_dev, found.st_ino))
    }
}

/// `None` once the program has closed it, as a file of the program's may then have its number.
fn spare_stderr() -> Option<c_int> {
    let &(spare, file) = SPARE_STDERR.get()?;
    (file_id(spare) == Some(file)).then_some(spare)
}

extern "C" fn in_child() {
    HAS_INHERITED.store(super::has_figures(), Ordering::Relaxed);
    // A child that outlives the program must not keep a pipe open that it never had.
    if let Some(spare) = spare_stderr() {
        // SAFETY: the descriptor is ours.
        unsafe { libc::close(spare) };
    }
}

extern "C" fn at_exit() {
    match REPORT.get() {
        Some(report) if super::has_figures() && !HAS_INHERITED.load(Ordering::Relaxed) => {
            write_to_stderr(&format!("{}{}", title(&report.program), super::figures()));
        }
        _ => say_if_nothing_was_served(),
    }
}

/// Safe in a signal handler.
fn say_if_nothing_was_served() {
    if let Some(report) = REPORT.get()
        && report.launched == process::id()
        && !super::has_figures()
    {
        write_to_stderr(&report.if_no_figures);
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
        spare_stderr().map(write);
    }
}
