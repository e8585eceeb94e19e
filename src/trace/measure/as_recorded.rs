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
    /// Whether it had that peak before the recording began.
    pub peaked_earlier: bool,
}

impl AsRecorded {
    /// `None` if the file does not say.
    pub fn of(trace: &Trace) -> Option<Self> {
        let recorded = &trace.recorded;
        let peak = recorded.reserved.iter().map(|(_, bytes)| *bytes).max();
        let peak_reserved = peak.or(recorded.peak_reserved).filter(|peak| *peak > 0)?;
        let peaked_earlier =
            !recorded.has_remarks && recorded.reserved.first() == Some(&(0, peak_reserved));
        let history = if peak.is_some() { history(trace) } else { Vec::new() };
        Some(Self { peak_reserved, history, peaked_earlier })
    }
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
