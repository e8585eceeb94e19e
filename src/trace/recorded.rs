//! What a file says about the run that it comes from, besides its events.

use std::time::Duration;

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct RecordedRun {
    /// Whether pagepool wrote it with remarks, so that its settings are known.
    pub has_remarks: bool,
    /// Whether those leave out the lag of some stream.
    pub has_unfenced_work: bool,
    /// The settings that pagepool had, or would have there, as a list of changes to the defaults.
    pub settings: String,
    /// What the run's own allocator reserved: each level, with the event from which it held.
    pub reserved: Vec<(usize, usize)>,
    /// The peak of that, from a file that gives no more.
    pub peak_reserved: Option<usize>,
    /// How many of the first allocations stand for buffers that were live before the history.
    pub earlier_buffers: usize,
    /// For the steps in which the pool waited, in order: the step, how often, and how long each time.
    pub waits: Vec<(usize, u32, Duration)>,
    /// How many chunks the pool mapped, and in how many microseconds.
    pub mappings: (u64, u64),
}

impl RecordedRun {
    /// The mean time to map a chunk, or zero if the file does not say.
    pub fn mapping_time(&self) -> Duration {
        let (count, microseconds) = self.mappings;
        Duration::from_micros(microseconds.checked_div(count).unwrap_or(0))
    }
}
