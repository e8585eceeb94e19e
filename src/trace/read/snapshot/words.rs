//! The strings of a snapshot that matter to a replay. No other is kept.

/// No word needs more of a string than this to be recognised.
pub(super) const LONGEST: usize = 32;

/// What PyTorch calls an optimiser's step among the annotations, before the optimiser's name.
const OPTIMIZER_STEP: &[u8] = b"Optimizer.step#";

macro_rules! words {
    ($($word:ident $text:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(super) enum Word {
            $($word,)*
            OptimizerStep,
        }

        impl Word {
            pub fn of(text: &[u8]) -> Option<Self> {
                match text {
                    $($text => Some(Self::$word),)*
                    _ => text.starts_with(OPTIMIZER_STEP).then_some(Self::OptimizerStep),
                }
            }

            pub fn text(self) -> String {
                let text: &[u8] = match self {
                    $(Self::$word => $text,)*
                    Self::OptimizerStep => OPTIMIZER_STEP,
                };
                String::from_utf8_lossy(text).into()
            }
        }
    };
}

words! {
    // The snapshot.
    Segments b"segments",
    DeviceTraces b"device_traces",
    Annotations b"external_annotations",
    // Segments and blocks.
    Device b"device",
    Address b"address",
    TotalSize b"total_size",
    Stream b"stream",
    Blocks b"blocks",
    Size b"size",
    RequestedSize b"requested_size",
    State b"state",
    Allocated b"active_allocated",
    // PyTorch writes the first, and documents the second.
    PendingFree b"active_pending_free",
    AwaitingFree b"active_awaiting_free",
    Inactive b"inactive",
    // Entries of the history.
    Action b"action",
    Addr b"addr",
    Time b"time_us",
    Alloc b"alloc",
    FreeRequested b"free_requested",
    FreeCompleted b"free_completed",
    SegmentAlloc b"segment_alloc",
    SegmentFree b"segment_free",
    SegmentMap b"segment_map",
    SegmentUnmap b"segment_unmap",
    Oom b"oom",
    Snapshot b"snapshot",
    // Annotations.
    Name b"name",
    Stage b"stage",
    End b"END",
}
