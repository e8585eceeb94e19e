//! What the library says on stderr: warnings, and with `--report` its figures at the exit.

mod exit;

use std::fmt::{Display, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use pagepool::{BackingError, Error, OutOfMemory, lock};

pub use self::exit::prepare;
use crate::device::Device;
use crate::driver::Status;

/// Why an allocation is left to the driver.
#[derive(Clone, Copy)]
pub enum Reason {
    Capture,
    OwnPool,
    OwnContext,
    Failure,
}

const REASONS: [&str; 4] = [
    "in graph captures",
    "from memory pools of the program's own",
    "outside the primary context",
    "after an error",
];

impl From<Status> for Reason {
    fn from(_: Status) -> Self {
        Self::Failure
    }
}

static PASSED: [AtomicU64; REASONS.len()] = [const { AtomicU64::new(0) }; REASONS.len()];
/// How often memory has run out, and why it did last.
static REFUSED: Mutex<(u64, String)> = Mutex::new((0, String::new()));

pub fn count_passed(reason: Reason) {
    PASSED[reason as usize].fetch_add(1, Ordering::Relaxed);
}

pub fn count_refused(why: &OutOfMemory) {
    let mut refused = lock(&REFUSED);
    *refused = (refused.0 + 1, why.to_string());
}

pub fn warn(problem: impl Display) {
    exit::write_to_stderr(&format!("pagepool: {problem}\n"));
}

/// Warns of the first such error alone, as it may come again at each call. The program hears of a
/// lost device from the driver.
pub fn warn_of(error: &Error) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    match error {
        Error::Backing(BackingError::Lost(_)) => {}
        Error::Overrun(_) => warn(error),
        _ if !HAS_WARNED.swap(true, Ordering::Relaxed) => warn(error),
        _ => {}
    }
}

/// Whether there are figures to report. It takes no lock.
fn has_figures() -> bool {
    Device::all().next().is_some() || PASSED.iter().any(|count| count.load(Ordering::Relaxed) > 0)
}

fn figures() -> String {
    let mib = |bytes: usize| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    let mut text = String::new();
    // Writing to a string cannot fail.
    let mut line = |line: String| _ = writeln!(text, "  {line}");
    let mut served_in_all = 0;
    for device in Device::all() {
        let (stats, [live, reserved]) = (device.raw.pool().stats(), device.peaks());
        let (name, served) =
            (format!("cuda:{}", device.ordinal), stats.total.hits + stats.total.misses);
        if served == 0 {
            continue;
        }
        served_in_all += served;
        let ratio = reserved as f64 / live as f64;
        line(format!(
            "{name}: peak live {}, peak reserved {} ({ratio:.3} times live)",
            mib(live),
            mib(reserved)
        ));
        line(format!(
            "{name}: {served} allocations, {} misses, {} chunk moves, {:.1?} in the driver",
            stats.total.misses, stats.chunk_moves, stats.driver_time
        ));
        if stats.spills > 0 {
            line(format!("{name}: {} spilled, peak {}", stats.spills, mib(stats.spilled.peak)));
        }
    }
    if served_in_all == 0 {
        line("nothing was served".into());
    }
    for (reason, count) in REASONS.iter().zip(&PASSED) {
        if let count @ 1.. = count.load(Ordering::Relaxed) {
            line(format!("left to the driver: {count} {reason}"));
        }
    }
    if let (count @ 1.., why) = &*lock(&REFUSED) {
        line(format!("refused: {count}; the last: {why}"));
    }
    text
}
