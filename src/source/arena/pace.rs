//! Pacing: how much of the backing's [clock](crate::Backing::clock) the arena's calls may take.

use std::time::Duration;

use crate::backing::{Backing, Driver};

/// The window over which the share holds: this many seconds, or the time of this many allocations
/// if that is less. Its share may be spent at once, and a program that does little but allocate
/// would feel that.
const WINDOW: f64 = 3.0;
const WINDOW_ALLOCATIONS: f64 = 300_000.0;
/// In seconds: what mapping a chunk is taken to cost until that has been timed.
const FIRST_COST: f64 = 25e-6;
/// A move costs this many mappings, as the old address has to be unmapped later.
const MOVE_COST: f64 = 1.7;
/// The most that growth can pay in advance, in full buckets.
const MAX_CREDIT: f64 = 4.0;
/// From this load on, the arena is busy with moves, and then counts as that for a while.
const BUSY_LOAD: f64 = 0.33;
const BUSY_FOR: Duration = Duration::from_secs(30);

/// A leaky bucket of the time that moves have taken. Full, it leaks just the share of the clock.
pub(super) struct Pace {
    share: f64,
    /// In seconds, like `cost`. It is below zero while growth has paid for moves in advance.
    spent: f64,
    /// The moving average of the time to map a chunk.
    cost: f64,
    window: f64,
    /// The first and the last reading of the clock, and the time in mapping calls between them.
    readings: Option<(Duration, Duration)>,
    mapping: Duration,
    busy_until: Duration,
}

/// The state of the bucket.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    /// From 0 for empty to 1 for full.
    pub level: f64,
    pub affordable_moves: usize,
}

impl Pace {
    pub fn new(share: f64) -> Self {
        let (spent, readings, mapping, busy_until) = Default::default();
        Self { share, spent, cost: FIRST_COST, window: WINDOW, readings, mapping, busy_until }
    }

    fn capacity(&self) -> f64 {
        self.share * self.window
    }

    /// The load at a time on the `clock`, in a pool that has made `allocations` by then.
    pub fn load(&mut self, clock: Option<Duration>, allocations: u64) -> Load {
        let Some(now) = clock else {
            return Load { level: 0.0, affordable_moves: usize::MAX };
        };
        let (first, last) = self.readings.unwrap_or((now, now));
        self.readings = Some((first, now));
        let program = now.saturating_sub(first).saturating_sub(self.mapping).as_secs_f64();
        if program > 0.0 {
            self.window = WINDOW.min(program / allocations.max(1) as f64 * WINDOW_ALLOCATIONS);
        }
        // Credit keeps, as the peak may be many steps away.
        if self.spent > 0.0 {
            self.spent *= (-now.saturating_sub(last).as_secs_f64() / self.window).exp();
        }
        self.spend(0.0);
        let left = self.capacity() - self.spent;
        let level = if left > 0.0 { (self.spent / self.capacity()).max(0.0) } else { 1.0 };
        if level >= BUSY_LOAD {
            self.busy_until = now.saturating_add(BUSY_FOR);
        }
        let affordable_moves = (left / (self.cost * MOVE_COST)) as usize;
        Load { level, affordable_moves }
    }

    /// As of the last [`load`](Self::load).
    pub fn is_busy(&self) -> bool {
        self.readings.is_some_and(|(_, last)| last < self.busy_until)
    }

    /// Accounts for a plan that took `time` to map `made` new chunks and `moved` others. Each new
    /// one pays for a move: a pool needs most of its moves on the way to its first peak, and those
    /// do not recur.
    pub fn note_mapped(&mut self, time: Duration, made: usize, moved: usize) {
        self.mapping = self.mapping.saturating_add(time);
        let each = time.as_secs_f64() / (made + moved) as f64;
        self.cost += (each - self.cost) / 8.0;
        self.spend(each * MOVE_COST * (moved as f64 - made as f64));
    }

    /// Accounts for chunks that go back to make way for others, at the price of a move.
    pub fn note_traded(&mut self, chunks: usize) {
        self.spend(chunks as f64 * self.cost * MOVE_COST);
    }

    /// A debt is capped as credit is, or one stall of the host would stop all moves for long.
    fn spend(&mut self, seconds: f64) {
        let capacity = self.capacity();
        self.spent = (self.spent + seconds).clamp(-MAX_CREDIT * capacity, 2.0 * capacity);
    }
}

/// The time that one request may spend on giving memory back. The rest waits for the next upkeep.
#[derive(Clone, Copy)]
pub(super) struct TimeSlice(Option<Duration>);

impl TimeSlice {
    pub const ENDLESS: Self = Self(None);
    const LENGTH: Duration = Duration::from_micros(500);

    pub fn start<B: Backing>(driver: &Driver<B>) -> Self {
        Self(driver.backing.clock().map(|now| now.saturating_add(Self::LENGTH)))
    }

    pub fn is_over<B: Backing>(self, driver: &Driver<B>) -> bool {
        self.0.is_some_and(|end| driver.backing.clock().is_some_and(|now| now > end))
    }
}

#[cfg(all(test, not(feature = "loom")))]
mod tests {
    use super::*;

    /// The load after a minute of rest and then `moved` moves, in a pool that began with `made`
    /// new chunks. Its bucket holds the time of 1,058 moves.
    fn load_after(made: usize, moved: usize) -> Load {
        let (mut pace, later) = (Pace::new(0.015), Some(Duration::from_secs(60)));
        let time = |chunks: usize| Duration::from_secs_f64(FIRST_COST * chunks as f64);
        pace.load(Some(Duration::ZERO), 0);
        pace.note_mapped(time(made), made, 0);
        pace.load(later, 1000);
        pace.note_mapped(time(moved), 0, moved);
        pace.load(later, 1000)
    }

    #[test]
    fn each_new_chunk_pays_for_one_move_however_much_later() {
        let (paid, unpaid) = (load_after(3000, 2999), load_after(3000, 4100));
        assert_eq!((paid.level, paid.affordable_moves), (0.0, 1059));
        assert_eq!((unpaid.level, unpaid.affordable_moves), (1.0, 0));
    }

    #[test]
    fn no_growth_pays_for_more_than_four_buckets() {
        assert_eq!(load_after(100_000, 4200).level, 0.0);
        assert_eq!(load_after(100_000, 5300).level, 1.0);
    }
}
