//! The idle pages of one size class on one stream, and the rules by which they are chosen and aged.

use std::collections::VecDeque;

use crate::arena::BlockId;
use crate::timeline::Epoch;

/// Memory that holds at most one buffer. It is not `Clone`: whoever has the value has the memory.
#[derive(Debug)]
pub(super) struct Page {
    pub address: u64,
    pub size: usize,
    /// Covers the work that its stream had queued when the page was last dropped.
    pub epoch: Epoch,
    /// Its place in the arena, unless it is a driver allocation.
    pub block: Option<BlockId>,
    pub bucket: u16,
    /// The free counter: raised by sweeps that find the page unused, lowered by reuse.
    pub suspicion: u8,
    /// Whether it has held a buffer since the last sweep.
    pub used: bool,
}

/// Idle pages that are interchangeable, longest idle first.
#[derive(Debug, Default)]
struct Shelf {
    suspicion: u8,
    size: usize,
    pages: VecDeque<Page>,
}

/// A description of a shelf that has pages.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stock {
    pub suspicion: u8,
    pub size: usize,
    /// Of the page that has been idle longest.
    pub epoch: Epoch,
}

/// The moving average of a bucket's requests; zero before the first.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Average(f64);

impl Average {
    #[inline(always)]
    pub fn with(self, bytes: usize, weight: f64) -> Self {
        // Through `i64`, which converts in one instruction.
        let bytes = bytes as i64 as f64;
        if self.0.to_bits() == 0 {
            std::hint::cold_path();
            return Self(bytes);
        }
        Self(self.0 + (bytes - self.0) * weight)
    }

    pub fn expected_size(self) -> usize {
        (self.0 + 0.5) as usize
    }
}

/// Page sizes and suspicions are both few, so the number of shelves does not grow with the number
/// of pages, and neither does the time to take or put one.
#[derive(Debug, Default)]
pub(super) struct Bucket {
    pub average: Average,
    /// Sorted by suspicion, then size: the order of preference.
    shelves: Vec<Shelf>,
}

impl Bucket {
    /// The least suspect page of at least `size` bytes, and of those the smallest.
    #[inline(always)]
    pub fn take(&mut self, size: usize) -> Option<Page> {
        let serves = |shelf: &&mut Shelf| (shelf.size >= size) & !shelf.pages.is_empty();
        self.shelves.iter_mut().find(serves)?.pages.pop_back()
    }

    /// The longest idle page of a shelf, if it is still as old as described.
    pub fn take_stock(&mut self, stock: Stock) -> Option<Page> {
        let shelf = self.shelves.iter_mut().find(|s| s.key() == (stock.suspicion, stock.size))?;
        shelf.pages.pop_front_if(|page| page.epoch <= stock.epoch)
    }

    /// Takes any pages of one shelf, longest idle first.
    pub fn drain_stock(&mut self, stock: Stock, most: usize) -> impl Iterator<Item = Page> {
        let shelf = self.shelves.iter_mut().find(|s| s.key() == (stock.suspicion, stock.size));
        shelf.into_iter().flat_map(move |shelf| shelf.pages.drain(..most.min(shelf.pages.len())))
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Page> {
        self.shelves.iter_mut().flat_map(|shelf| shelf.pages.drain(..))
    }

    /// The shelves that have pages, in order of preference.
    pub fn stock(&self) -> impl Iterator<Item = Stock> {
        self.shelves.iter().filter_map(|&Shelf { suspicion, size, ref pages }| {
            pages.front().map(|page| Stock { suspicion, size, epoch: page.epoch })
        })
    }

    #[inline(always)]
    pub fn put(&mut self, page: Page) {
        let key = (page.suspicion, page.size);
        let shelf = match self.shelves.iter_mut().find(|shelf| shelf.key() == key) {
            Some(shelf) => shelf,
            None => self.add_shelf(key),
        };
        shelf.pages.push_back(page);
    }

    /// Relabels an empty shelf if there is one, so that a warm pool never calls the heap.
    #[cold]
    fn add_shelf(&mut self, key: (u8, usize)) -> &mut Shelf {
        let empty = self.shelves.iter().rposition(|shelf| shelf.pages.is_empty());
        let mut shelf = empty.map(|index| self.shelves.remove(index)).unwrap_or_default();
        (shelf.suspicion, shelf.size) = key;
        let index = self.shelves.partition_point(|other| other.key() < key);
        self.shelves.insert_mut(index, shelf)
    }

    /// Raises the suspicion of pages unused since the last sweep, and moves those that reach
    /// `threshold` to `expired`.
    pub fn sweep(&mut self, threshold: u8, expired: &mut Vec<Page>) {
        let mut raised = Vec::new();
        for shelf in &mut self.shelves {
            for _ in 0..shelf.pages.len() {
                let Some(mut page) = shelf.pages.pop_front() else { break };
                if std::mem::take(&mut page.used) {
                    shelf.pages.push_back(page);
                } else {
                    page.suspicion += 1;
                    if page.suspicion >= threshold { &mut *expired } else { &mut raised }
                        .push(page);
                }
            }
        }
        raised.into_iter().for_each(|page| self.put(page));
    }

    /// The bytes in idle pages, after checking the order and contents of the shelves.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&self) -> usize {
        assert!(self.shelves.is_sorted_by(|a, b| a.key() < b.key()));
        for shelf in &self.shelves {
            assert!(shelf.pages.iter().all(|page| (page.suspicion, page.size) == shelf.key()));
        }
        self.shelves.iter().map(|shelf| shelf.size * shelf.pages.len()).sum()
    }
}

impl Shelf {
    #[inline(always)]
    fn key(&self) -> (u8, usize) {
        (self.suspicion, self.size)
    }
}
