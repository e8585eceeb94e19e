//! Reading any bytes as a device, settings and steps. Stored inputs depend on this encoding.

use crate::backing::sim::SimOptions;
use crate::size::MIB;
use crate::{BackingError, Config, MemoryKind, Size, Source};

pub(super) const STREAMS: usize = 4;
pub(super) const MEMORIES: usize = 3;
/// The rest, and one region for each choice of options.
pub(super) const REGIONS: usize = 4;

const SETTINGS: [&[&str]; 13] = [
    &["source=auto", "source=auto", "source=direct"],
    &["", "", "limit=200MiB"],
    &["", "", "max_cached=30MiB"],
    &["", "max_waste=0%, idle_allowance=0", "max_waste=none"],
    &[
        "",
        "",
        "cross_stream=grow",
        "undeclared_use=true",
        "undeclared_use=true",
        "cross_stream=grow, undeclared_use=true",
    ],
    &["", "", "alignment=4096", "alignment=4MiB"],
    &["", "buckets_per_doubling=3, average_weight=0.5"],
    &["", "suspect_threshold=1", "suspect_threshold=2, sweep_period=7"],
    &["", "chunk_size=2MiB", "chunk_size=10MiB"],
    &["", "", "move_chunks=false"],
    &["", "max_bucket_page=0", "max_bucket_page=20MiB"],
    &["", "prefetch=true"],
    &["", "", "", "", "track_buffers=true", "debug_memory=true"],
];

/// Buffers and graphs are named by any number, taken modulo how many there are.
#[derive(Clone, Debug)]
pub(super) enum Step {
    Allocate {
        stream: usize,
        bytes: usize,
        region: usize,
    },
    /// Where the settings allow, a use that is not `declared` is kept from the pool.
    Use {
        buffer: usize,
        stream: usize,
        declared: bool,
    },
    Migrate {
        buffer: usize,
        stream: usize,
    },
    /// Another library may ask about the buffer first.
    Drop {
        buffer: usize,
        registered: bool,
    },
    FinishStream(usize),
    FinishDevice,
    ReplaceStream {
        stream: usize,
        destroy: bool,
    },
    Sweep,
    TrimTo(usize),
    Fault {
        after: u64,
        error: BackingError,
    },
    /// Without a memory the pool is not told of the capture.
    BeginCapture {
        stream: usize,
        memory: Option<usize>,
    },
    Join {
        stream: usize,
        other: usize,
    },
    EndCapture(usize),
    Launch {
        graph: usize,
        stream: usize,
    },
    Release(usize),
    /// Without a region it is for the whole pool.
    Swap {
        action: Swap,
        region: Option<usize>,
    },
    /// Gives each buffer contents that must outlast every swap.
    Mark,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Swap {
    Pause,
    Resume,
    Rebalance,
}

pub(super) struct Program {
    pub device: SimOptions,
    pub config: Config,
    pub has_clock: bool,
    pub has_regions: bool,
    pub pool_goes_first: bool,
    pub steps: Vec<Step>,
}

/// It gives zeros once the bytes run out.
struct Reader<'a>(std::slice::Iter<'a, u8>);

impl Reader<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.0.next().map_or(0, |byte| usize::from(*byte) % bound)
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn size(&mut self) -> usize {
        match self.below(3) {
            0 => 4096,
            1 => (1 + self.below(5)) * 9 * MIB,
            _ => {
                (((self.below(256) << 8 | self.below(256)) << self.below(28)) >> 16) + self.below(2)
            }
        }
    }

    fn fault(&mut self) -> Step {
        let after = self.below(12) as u64;
        let error = match self.below(16) {
            0..8 => BackingError::Failed("injected".into()),
            8..15 => BackingError::OutOfMemory,
            _ => BackingError::Lost("injected".into()),
        };
        Step::Fault { after, error }
    }

    fn swap(&mut self, action: Swap) -> Step {
        Step::Swap { action, region: Some(self.below(REGIONS + 1)).filter(|it| *it < REGIONS) }
    }

    fn step(&mut self, has_regions: bool) -> Step {
        let (kind, stream) = (self.below(if has_regions { 100 } else { 85 }), self.below(STREAMS));
        match kind {
            0..30 => {
                let region = if has_regions { self.below(REGIONS) } else { 0 };
                Step::Allocate { stream, bytes: self.size(), region }
            }
            30..36 => Step::Use { buffer: self.below(256), stream, declared: kind < 32 },
            36..38 => Step::Migrate { buffer: self.below(256), stream },
            38..64 => Step::Drop { buffer: self.below(256), registered: kind < 41 },
            64..66 => Step::FinishStream(stream),
            66 => Step::FinishDevice,
            67 => Step::ReplaceStream { stream, destroy: self.one_in(2) },
            68..70 => Step::Sweep,
            70 => Step::TrimTo(self.below(256) * MIB),
            71 => self.fault(),
            72..75 => {
                let memory = Some(self.below(MEMORIES + 1)).filter(|memory| *memory < MEMORIES);
                Step::BeginCapture { stream, memory }
            }
            75..77 => Step::Join { stream, other: self.below(STREAMS) },
            77..80 => Step::EndCapture(self.below(256)),
            80..84 => Step::Launch { graph: self.below(256), stream },
            84 => Step::Release(self.below(MEMORIES)),
            85..88 => self.swap(Swap::Pause),
            88..94 => self.swap(Swap::Resume),
            94..97 => self.swap(Swap::Rebalance),
            _ => Step::Mark,
        }
    }
}

impl Program {
    pub fn read(bytes: &[u8]) -> Self {
        use MemoryKind::{Device, Managed, Pinned};

        let mut reader = Reader(bytes.iter());
        let first = reader.below(256);
        let (model, spills, has_clock) = (first % 8, first >= 160, first % 32 >= 24);
        let device = SimOptions {
            capacity: [256 * MIB, 4096 * MIB][model % 2],
            context_fence: model < 6,
            free_waits: reader.one_in(2),
            host_visible: reader.one_in(5),
            memory: reader.pick(&[Device, Device, Device, Device, Managed, Pinned]),
            stream_ordered: reader.one_in(4),
            ..SimOptions::default()
        };
        let mut config = Config::default();
        config.apply_list(&SETTINGS.map(|choices| reader.pick(choices)).join(",")).unwrap();
        let has_arena = config.source != Source::Direct && !device.stream_ordered;
        let can_swap = has_arena && device.memory == Device && !device.host_visible;
        let has_regions = can_swap && [2, 3, 6].contains(&(first / 32));
        if spills && can_swap {
            config.spill = Size::Bytes(300 * MIB);
        }
        // So that a few moves use up their time.
        config.max_move_time = 0.0002;
        let [pool_goes_first, no_faults, no_graphs] = [2, 2, 3].map(|odds| reader.one_in(odds));
        let steps = std::iter::from_fn(|| (reader.0.len() > 0).then(|| reader.step(has_regions)));
        let wanted = |step: &Step| match step {
            Step::Fault { .. } => !no_faults,
            Step::BeginCapture { .. } => !no_graphs,
            _ => true,
        };
        Self {
            device,
            config,
            has_clock,
            has_regions,
            pool_goes_first,
            steps: steps.filter(wanted).collect(),
        }
    }
}
