//! What a file says of its own run, to set beside the replays.

use super::outline::LiveBytes;
use super::over_time::{MemoryOverTime, Slice};
use crate::Config;
use crate::trace::Trace;

/// The memory of the allocator that a trace was recorded with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AsRecorded {
    /// The most bytes that it reserved at once.
    pub peak_reserved: usize,
    /// As in a [`Profile`](super::Profile). It is empty if the file gives only the peak.
    pub history: Vec<Slice>,
    /// What it held when the history began. `None` if the file gives only the peak.
    pub at_start: Option<usize>,
    /// The live and the reserved bytes where the file has the most more live than reserved.
    pub overdrawn: Option<(usize, usize)>,
}

impl AsRecorded {
    /// `None` if the file does not say.
    pub fn of(trace: &Trace) -> Option<Self> {
        let recorded = &trace.recorded;
        let highest = recorded.reserved.iter().map(|(_, bytes)| *bytes).max();
        let peak_reserved = highest.max(recorded.peak_reserved).filter(|peak| *peak > 0)?;
        let has_levels = highest == Some(peak_reserved);
        let first = recorded.reserved.first().map(|(_, bytes)| *bytes);
        // A pool records from the moment it opens, and notes its levels only now and then.
        let is_ours = recorded.has_remarks;
        let levels = if has_levels && !is_ours { &recorded.reserved[..] } else { &[] };
        Some(Self {
            peak_reserved,
            history: if has_levels { history(trace) } else { Vec::new() },
            at_start: if is_ours { Some(0) } else { first },
            overdrawn: overdrawn(trace, levels, peak_reserved),
        })
    }
}

/// Before the first of `levels`, the allocator may have had up to `peak`.
fn overdrawn(trace: &Trace, levels: &[(usize, usize)], peak: usize) -> Option<(usize, usize)> {
    let (mut live, mut levels, mut now) = (LiveBytes::new(trace), levels.iter().peekable(), None);
    let instants = trace.events.iter().enumerate().map(|(index, event)| {
        // A level may be noted just before the event that caused it, or just after.
        let mut highest = now;
        while let Some((_, bytes)) = levels.next_if(|(from, _)| *from <= index + 1) {
            (now, highest) = (Some(*bytes), highest.max(Some(*bytes)));
        }
        (live.after(*event), highest.unwrap_or(peak))
    });
    instants
        .filter(|(live, reserved)| live > reserved)
        .max_by_key(|(live, reserved)| live - reserved)
}

fn history(trace: &Trace) -> Vec<Slice> {
    let (mut live, mut history) = (LiveBytes::new(trace), MemoryOverTime::new(trace));
    let (mut levels, mut now) = (trace.recorded.reserved.iter().peekable(), 0);
    for (index, event) in trace.events.iter().enumerate() {
        let (mut highest, is_last) = (None, index + 1 == trace.events.len());
        while let Some((_, bytes)) = levels.next_if(|(from, _)| *from <= index || is_last) {
            (now, highest) = (*bytes, highest.max(Some(*bytes)));
        }
        history.push(live.after(*event), highest.unwrap_or(now));
    }
    history.slices
}

/// The settings that pagepool had in the recorded run, or would have had: the defaults, unless the
/// file is a recording that lists others, or PyTorch's.
pub fn recorded_settings(trace: &Trace) -> Config {
    // The reader wrote the list from a valid config.
    trace.recorded.settings.parse().unwrap_or_default()
}

/// Whether the file is a recording of pagepool's that has its settings.
pub fn ran_on_pagepool(trace: &Trace) -> bool {
    trace.recorded.has_remarks
}

/// Whether it also says how far the host ran ahead of every stream.
pub fn knows_progress(trace: &Trace) -> bool {
    trace.recorded.has_remarks && !trace.recorded.has_unfenced_work
}
