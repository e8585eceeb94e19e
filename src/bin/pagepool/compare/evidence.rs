//! How much a file can say about its own allocator, beside pagepool.
//!
//! A history may begin when its allocator already holds memory, for work that the file does not
//! show. That work may have needed all of it, under any allocator. So a gain counts only from the
//! larger of that start and the replay's peak, and only if this leaves most of the apparent gain.

use pagepool::trace::measure::{AsRecorded, Profile, ran_on_pagepool};

use crate::input::traces::Workload;
use crate::output::text::size;

/// Less than this share of the recorded memory is no reason to switch.
const LEAST_GAIN: f64 = 0.02;

const RECORD_EARLIER: &str = "Record from before the program's first allocation, and keep all of \
    the history. In PyTorch, call torch.cuda.memory._record_memory_history() first, with \
    max_entries high enough that no entry is dropped, and with no skip_actions.";

pub enum Evidence {
    /// The file does not say what its allocator reserved.
    Silent,
    /// Its allocator's peak can be set beside the replays.
    Whole,
    /// It began with more than the replay needs, so pagepool may need up to `start` as well.
    Bounded { theirs: usize, start: usize },
    /// It supports no verdict.
    Lacking { why: String, advice: &'static str },
}

pub fn is_gain(ours: usize, theirs: usize) -> bool {
    1.0 - ours as f64 / theirs as f64 >= LEAST_GAIN
}

impl Evidence {
    /// `run` is pagepool's replay, if it finished.
    pub fn of(workload: &Workload, recorded: Option<&AsRecorded>, run: Option<&Profile>) -> Self {
        let outline = &workload.outline;
        if outline.peak_live == 0 || outline.allocations == outline.earlier_buffers {
            return Self::Lacking {
                why: "its history allocates no memory, so it has no work to judge an allocator by"
                    .into(),
                advice: "Record while the program does its work.",
            };
        }
        let Some(recorded) = recorded else { return Self::Silent };
        let spills = run.and_then(|run| run.stats.as_ref()).is_some_and(|stats| stats.spills > 0);
        if let Some((live, reserved)) = recorded.overdrawn.filter(|_| !spills) {
            let advice = match ran_on_pagepool(&workload.trace) {
                true => {
                    "A replay cannot follow memory that was paused or put on the host. Record a run without that."
                }
                false => {
                    "The file may have lost frees, or may mix several allocators. Record one process again, in one piece."
                }
            };
            let why = format!(
                "it has {} live where its allocator reserved only {}, so the two cannot be compared",
                size(live),
                size(reserved)
            );
            return Self::Lacking { why, advice };
        }
        let (theirs, live) = (recorded.peak_reserved, outline.peak_live);
        let ours = run.map_or(live, |run| run.peak_reserved);
        let start = recorded.at_start.unwrap_or(theirs);
        if start <= ours {
            return Self::Whole;
        }
        if !is_gain(ours, theirs) || (is_gain(start, theirs) && theirs - start >= start - ours) {
            return Self::Bounded { theirs, start };
        }
        let (peak, live) = (size(theirs), size(live));
        let (shown, advice) = match recorded.at_start {
            None => (
                format!("it says that its allocator reserved {peak} at most, but not when"),
                "Record from the program's first allocation, in a file that has the reserved bytes \
                 over time, such as a snapshot of PyTorch's. If this trace does begin there, say so \
                 with the line `# pagepool: reserved 0` before its first event.",
            ),
            Some(start) => {
                let rise = match theirs - start {
                    0 => "never more".into(),
                    _ => format!("{peak} at most"),
                };
                let start = size(start);
                (
                    format!(
                        "its allocator already held {start} at the first event of the history, and {rise}"
                    ),
                    RECORD_EARLIER,
                )
            }
        };
        let why = format!(
            "{shown}. The history has up to {live} live, and earlier work that it does not show may \
             have needed the rest"
        );
        Self::Lacking { why, advice }
    }
}
