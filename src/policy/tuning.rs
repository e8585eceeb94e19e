//! Every constant that decides what the pool reserves, moves or releases, or when it waits.
//!
//! Settings are in [`Config`](crate::Config). The sizes of tables, the layout of addresses and the
//! deadlines of other libraries and processes stand beside their code, as they trade nothing.

use std::time::Duration;

use crate::size::{KIB, MIB};

// The governor.

/// The arena's allowance while no time is lost, as a share of the peak. With less, a step of fixed
/// shapes moves the same chunks for ever.
pub const ARENA_WASTE: f64 = 0.01;
/// The same for a direct pool, where an idle page serves only its own bucket.
pub const DIRECT_WASTE: f64 = 0.5;
/// The highest allowance. Threads that are out of step peak at different times, so memory of their
/// own adds up to about twice their common peak.
pub const MOST_WASTE: f64 = 1.0;
/// The debt at which the allowance is highest, so each 3 ms add about 1%. A steeper rise overshoots
/// on one slow step, and a flatter one takes seconds to catch a program with short steps.
pub const MOST_DEBT: Duration = Duration::from_millis(300);
/// The most time that can be saved up, and what a new pool starts with. It pays for the burst of
/// moves that one unusually large batch takes. With none, even a program of fixed shapes would go
/// into debt in its first steps, and keep the memory that this adds.
pub const MOST_CREDIT: Duration = Duration::from_millis(30);
/// What it costs to drain a stream: about the time until the host has queued enough work again.
pub const REFILL_TIME: Duration = Duration::from_millis(1);
/// Drains can ease the budget by one part in this many of the peak, and no more than that may stay in
/// flight. It covers a few batches; a host that is further ahead gains nothing.
pub const PARTS_IN_FLIGHT: usize = 8;

// The arena's chunks.

/// Each hole between live pages strands about one chunk, and the allowance is to cover this many.
pub const FEW_HOLES: usize = 4;
/// Or one hole for this many pages, if that is more. Many pages leave many holes, and with chunks
/// sized for a few they would strand more than the allowance.
pub const PAGES_FOR_A_HOLE: usize = 50;
/// Even if each live page strands a chunk, that may take only one part in this many of the room,
pub const PARTS_OF_ROOM: usize = 8;
/// and one in this many of all the memory, since the peak may yet rise to its end.
pub const PARTS_OF_MEMORY: usize = 32;
/// A page gets chunks of one part in this many of itself, if that is more than the usual size. Only
/// its two ends can strand any, and in small chunks it would take many more driver calls.
pub const PARTS_OF_PAGE: usize = 32;
/// The largest page of each small zone. A page often outlives far larger ones around it, and would
/// pin their chunks. Up to the second size the driver itself packs allocations.
pub const MAX_TINY_PAGE: usize = 64 * KIB;
pub const MAX_SMALL_PAGE: usize = MIB;
/// Memory of less than one part in this many of the peak is not worth a wait, or a move between zones.
pub const NEGLIGIBLE: usize = 128;

// The bounds on the usual search. They keep a typical miss quick in a large pool, but do not bound
// every miss; see `pool/miss.rs`.

/// The free blocks that a hit compares for the best fit.
pub const BLOCKS_AT_ONCE: usize = 6;
/// The holes of each heap that a plan looks at, unless it needs more. This many count as *many*.
pub const HOLES_AT_ONCE: usize = 64;
/// The streams that a miss looks at, and the most threads that count as racing with each other.
pub const STREAMS_AT_ONCE: usize = 16;

// Giving memory back.

/// The allocations after which a stream stops to look at fences, sweeps and spilled memory. The stop
/// costs some ten hits.
pub const UPKEEP_EVERY: u64 = 1024;
/// The sweep periods within which memory must come back for the sweeps to spare it.
pub const PERIODS_REMEMBERED: usize = 32;
/// The time that one request spends on a sweep's releases, which the device's queue usually covers.
pub const RELEASE_TIME: Duration = Duration::from_micros(500);
/// Drops release memory in instalments of one part in this many, as each search has a fixed price.
pub const INSTALMENTS: usize = 8;
/// The share of the time that may go on giving the device's margin back. It is no setting, as a
/// pool that could never afford that would starve other libraries, and stay on its slow path.
pub const MARGIN_TIME: f64 = 0.015;

// Regions.

/// The most that changes sides in one go, which bounds the host memory that it passes through.
pub const SWAPPED_AT_ONCE: usize = 512 * MIB;
/// Backups come in multiples of this, so that one which is kept also serves a little more.
pub const BACKUP_STEP: usize = 2 * MIB;
/// Cold memory leaves the rest one part in this many to spare, which is about what a pool with room
/// wastes. With 1% a training step moves five times the chunks. That takes more time than the extra
/// host memory costs a fused optimiser, and a little less than it costs one that makes many passes.
pub const COLD_SLACK: usize = 32;

// Patience.

/// The longest wait as a multiple of `patience`: 8 s by default, which outlasts any one kernel.
pub const MAX_PATIENCE: u32 = 32;
/// A failed wait concedes at least one part in this many of the pool, so few more fail.
pub const FIRST_CONCESSION: usize = 8;
/// How long a concession lasts. A program that stalls in every step then seldom waits in vain.
pub const STALL_REMEMBERED: Duration = Duration::from_secs(60);

// Pages that cannot be cut.

/// The tiny pages of host-visible memory that share a fence. They fill one block of the driver's.
pub const BATCH_PAGES: usize = 32;
/// The batches that follow a meeting of two threads in the driver. Batches make meetings rare.
pub const BATCHES_AFTER_MEETING: u64 = 256;
/// How many times its own size a request for pinned memory may take. It may hold all that for good.
pub const PINNED_OVERSIZE: usize = 4;
/// An idle pinned page stays if it is this many times the excess. Pinning it again costs far more.
pub const PINNED_OVERSHOOT: usize = 16;
/// How many times its own size a request may take of a registered page, which is dearer.
pub const REGISTERED_OVERSIZE: usize = 2;
