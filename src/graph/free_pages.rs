//! A graph's free pages, and the choice of the best fit for a request.

use std::collections::{BTreeMap, BTreeSet};

use crate::cache::{Page, Request};
use crate::region::RegionId;

/// Who may have a page next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum User {
    /// The open capture has not used it.
    Any,
    /// The open capture used it on the stream with this serial, so only that stream is safe.
    Stream(u64),
}

/// How much larger than the request a page may be, where pages cannot be cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    /// Twice the request. A small buffer in a large page would send the next large one to the pool.
    Close,
    Any,
}

/// Which requests a page may serve.
pub(super) type Key = (RegionId, User);

pub(super) struct FreePages {
    /// Whether pages can be cut and joined, as those of the arena can.
    can_split: bool,
    by_address: BTreeMap<u64, (Key, Page)>,
    by_size: BTreeSet<(Key, usize, u64)>,
}

impl FreePages {
    pub fn new(can_split: bool) -> Self {
        Self { can_split, by_address: BTreeMap::new(), by_size: BTreeSet::new() }
    }

    pub fn bytes(&self) -> usize {
        self.by_size.iter().map(|(_, size, _)| size).sum()
    }

    pub fn put(&mut self, key: Key, mut page: Page) {
        let below = self.by_address.range(..page.address).next_back();
        let below = below.filter(|(_, (_, below))| end(below) == page.address).map(|(at, _)| *at);
        for address in below.into_iter().chain([end(&page)]) {
            let joins = self.by_address.get(&address).is_some_and(|(theirs, _)| *theirs == key);
            if let Some(other) = (self.can_split && joins).then(|| self.remove(address)).flatten() {
                (page.address, page.size) = (page.address.min(address), page.size + other.size);
            }
        }
        self.by_size.insert((key, page.size, page.address));
        self.by_address.insert(page.address, (key, page));
    }

    pub fn take(&mut self, user: User, request: Request, fit: Fit) -> Option<Page> {
        let (size, keys) = (request.size, [user, User::Any].map(|user| (request.region, user)));
        let most =
            if self.can_split || fit == Fit::Any { usize::MAX } else { size.saturating_mul(2) };
        let best_fit =
            |of| self.by_size.range((of, size, 0)..=(of, most, u64::MAX)).next().copied();
        let Some((of, _, address)) = keys.into_iter().find_map(best_fit) else {
            return self.join_for(keys, size).then(|| self.take(user, request, fit)).flatten();
        };
        let page = self.remove(address)?;
        if !self.can_split {
            return Some(page);
        }
        if page.size > size {
            self.put(of, Page { address: address + size as u64, size: page.size - size, ..page });
        }
        Some(Page { size, bucket: request.bucket, ..page })
    }

    /// Makes one page of `size` or more out of neighbours that have either of two `keys`, if it can.
    /// It gets the first.
    fn join_for(&mut self, keys: [Key; 2], size: usize) -> bool {
        let mut run = 0..0;
        let mut usable = self.by_address.values().filter(|(of, _)| keys.contains(of));
        let extend = |(_, page): &(Key, Page)| {
            run = if run.end == page.address { run.start } else { page.address }..end(page);
            run.end - run.start >= size as u64
        };
        if !self.can_split || !usable.any(extend) {
            return false;
        }
        let addresses: Vec<_> = self.by_address.range(run).map(|(address, _)| *address).collect();
        let pages: Vec<_> = addresses.into_iter().filter_map(|at| self.remove(at)).collect();
        pages.into_iter().for_each(|page| self.put(keys[0], page));
        true
    }

    pub fn open_to_all(&mut self) {
        self.by_size.clear();
        for ((region, _), page) in std::mem::take(&mut self.by_address).into_values() {
            self.put((region, User::Any), page);
        }
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Page> + use<> {
        self.by_size.clear();
        std::mem::take(&mut self.by_address).into_values().map(|(_, page)| page)
    }

    fn remove(&mut self, address: u64) -> Option<Page> {
        let (key, page) = self.by_address.remove(&address)?;
        self.by_size.remove(&(key, page.size, address));
        Some(page)
    }
}

fn end(page: &Page) -> u64 {
    page.address + page.size as u64
}
