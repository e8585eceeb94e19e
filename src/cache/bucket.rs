//! A bucket: the idle pages of one size class on one stream, and the choice among them.
//!
//! A request takes the least suspect page that fits. The same few pages are thus reused, and any
//! surplus stays idle until sweeps release it.

use std::collections::VecDeque;

use super::{Aging, ExpectedSize, Page, Request, Suspicion};
use crate::timeline::Epoch;

/// Idle pages of one suspicion and size, which are interchangeable. The longest idle is first.
#[derive(Debug, Default)]
struct IdleList {
    suspicion: Suspicion,
    size: usize,
    pages: VecDeque<Page>,
}

/// Describes an idle list that had pages, for use after the cache's lock has been let go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IdlePages {
    pub bucket: u16,
    pub suspicion: Suspicion,
    pub size: usize,
    /// The epoch of the page that has been idle longest.
    pub epoch: Epoch,
}

impl IdlePages {
    pub fn could_serve(&self, request: Request) -> bool {
        self.bucket == request.bucket && self.size >= request.size
    }
}

/// Page sizes and suspicions are both few, so the number of lists does not grow with the number of
/// pages, and neither does the time to take or put one.
#[derive(Debug, Default)]
pub(super) struct Bucket {
    pub expected_size: ExpectedSize,
    /// Sorted by suspicion, then size: the order of preference.
    lists: Vec<IdleList>,
}

impl Bucket {
    /// The least suspect page of at least `size` bytes, and of those the smallest.
    #[inline(always)]
    pub fn take(&mut self, size: usize) -> Option<Page> {
        let serves = |list: &&mut IdleList| (list.size >= size) & !list.pages.is_empty();
        self.lists.iter_mut().find(serves)?.pages.pop_back()
    }

    /// The longest idle page of a list, if its epoch is no later than `latest`.
    pub fn take_oldest(&mut self, idle: IdlePages, latest: Option<Epoch>) -> Option<Page> {
        let list = self.lists.iter_mut().find(|list| list.key() == (idle.suspicion, idle.size))?;
        list.pages.pop_front_if(|page| latest.is_none_or(|latest| page.epoch <= latest))
    }

    /// The lists that have pages, in order of preference.
    pub fn idle(&self) -> impl Iterator<Item = IdlePages> {
        self.lists.iter().filter_map(|list| {
            let &Page { bucket, suspicion, size, epoch, .. } = list.pages.front()?;
            Some(IdlePages { bucket, suspicion, size, epoch })
        })
    }

    #[inline(always)]
    pub fn put(&mut self, page: Page) {
        let key = (page.suspicion, page.size);
        let list = match self.lists.iter_mut().find(|list| list.key() == key) {
            Some(list) => list,
            None => self.add_list(key),
        };
        list.pages.push_back(page);
    }

    /// Relabels an empty list if there is one, so that a warm pool never allocates on the host.
    #[cold]
    fn add_list(&mut self, key: (Suspicion, usize)) -> &mut IdleList {
        let empty = self.lists.iter().rposition(|list| list.pages.is_empty());
        let mut list = empty.map(|index| self.lists.remove(index)).unwrap_or_default();
        (list.suspicion, list.size) = key;
        let index = self.lists.partition_point(|other| other.key() < key);
        self.lists.insert_mut(index, list)
    }

    /// Raises the suspicion of pages unused since the last sweep, and moves those that reach
    /// the threshold to `expired`.
    pub fn sweep(&mut self, aging: &mut Aging, expired: &mut Vec<Page>) {
        let mut raised = Vec::new();
        for list in &mut self.lists {
            for _ in 0..list.pages.len() {
                let Some(mut page) = list.pages.pop_front() else { break };
                if std::mem::take(&mut page.used) {
                    list.pages.push_back(page);
                } else if page.suspicion.raise(aging, page.size) {
                    expired.push(page);
                } else {
                    raised.push(page);
                }
            }
        }
        raised.into_iter().for_each(|page| self.put(page));
    }

    /// The bytes in idle pages, after checking the order and contents of the lists.
    #[cfg(any(test, fuzzing))]
    pub fn check_invariants(&self) -> usize {
        assert!(self.lists.is_sorted_by(|a, b| a.key() < b.key()));
        for list in &self.lists {
            assert!(list.pages.iter().all(|page| (page.suspicion, page.size) == list.key()));
        }
        self.lists.iter().map(|list| list.size * list.pages.len()).sum()
    }
}

impl IdleList {
    #[inline(always)]
    fn key(&self) -> (Suspicion, usize) {
        (self.suspicion, self.size)
    }
}
