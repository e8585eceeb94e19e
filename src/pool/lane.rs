//! What the pool keeps for each stream, and the list of streams.

use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::books::{Books, Place};
use super::bucket::{Bucket, Page};
use crate::arena::{Arena, Held, Holding, Owner};
use crate::backing::{Backing, StreamInfo};
use crate::sync::{Arc, AtomicU64, ShortGuard};
use crate::timeline::{Epoch, Marks, Timeline};

/// Aligned so that two threads on their own streams share no cache line.
#[repr(align(128))]
pub(super) struct Lane<B: Backing> {
    pub serial: u64,
    /// Its part of the arena, if the pool has one. The pages of its buffers lie there.
    pub holding: Option<Arc<Holding>>,
    pub timeline: Arc<Timeline<B>>,
    pub fence_at_drop: bool,
    /// See [`super::ledger`].
    pub race_pass: AtomicU64,
    /// With an arena this is `holding` again, so the two have one lock.
    pub cache: Arc<Holding<Cache>>,
}

pub(super) type Locked<'a> = ShortGuard<'a, Held<Cache>>;

/// The idle pages that a stream can reuse at once. No driver call is made under its lock.
pub(super) struct Cache {
    pub buckets: Box<[Bucket]>,
    /// False only if no bucket has a page, which saves a look through them all.
    pub may_have_pages: bool,
    /// Changes not yet in the pool's totals.
    pub books: Books,
    /// Allocations left before the lane looks at the sweep clock.
    pub until_tick: u64,
    /// Covers its work up to when it was found unused, among which may be a graph's launch.
    pub last_work: Option<Epoch>,
}

impl Cache {
    #[inline]
    pub fn bucket(&mut self, bucket: u16) -> &mut Bucket {
        &mut self.buckets[usize::from(bucket)]
    }

    #[inline(always)]
    pub fn shelve(&mut self, page: Page, from: Place) {
        self.books.shift(&page, from, Place::Idle);
        self.may_have_pages = true;
        self.bucket(page.bucket).put(page);
    }

    /// Books an idle or pending page as holding a new buffer of `bytes`.
    #[inline(always)]
    pub fn reuse(&mut self, mut page: Page, from: Place, bytes: usize) -> Page {
        page.suspicion = page.suspicion.saturating_sub(1);
        self.books.hit(&page, from, bytes);
        page
    }

    pub fn has_pages(&mut self) -> bool {
        self.may_have_pages = self.may_have_pages
            && self.buckets.iter().any(|bucket| bucket.stock().next().is_some());
        self.may_have_pages
    }
}

pub(super) type LaneList<B> = SmallVec<[Arc<Lane<B>>; 16]>;

pub(super) struct Lanes<B: Backing> {
    /// A lane's number in the arena is its key plus one. Unlike the serial it is used again.
    all: Slab<Arc<Lane<B>>>,
    /// The latest stream with each of the backing's ids. A retired stream's id may come again.
    by_id: HashMap<u64, std::sync::Weak<Lane<B>>>,
    /// The lane without a stream, which finds memory for graphs.
    supply: std::sync::Weak<Lane<B>>,
    next_serial: u64,
    survivors: usize,
}

impl<B: Backing> Lanes<B> {
    pub fn new() -> Self {
        let (all, by_id, supply) = Default::default();
        Self { all, by_id, supply, next_serial: 0, survivors: 0 }
    }

    pub fn list(&self) -> LaneList<B> {
        self.all.iter().map(|(_, lane)| Arc::clone(lane)).collect()
    }

    pub fn has_several(&self) -> bool {
        self.all.len() > 1
    }

    pub fn timeline_of(&self, owner: Owner) -> Option<Arc<Timeline<B>>> {
        let lane = self.all.get((owner.0 as usize).checked_sub(1)?)?;
        Some(Arc::clone(&lane.timeline))
    }

    pub fn find(&self, id: u64) -> Option<Arc<Lane<B>>> {
        let lane = self.by_id.get(&id)?.upgrade().filter(|lane| !lane.timeline.is_retired())?;
        lane.cache.lock().last_work = None;
        Some(lane)
    }

    pub fn supply(&mut self, buckets: usize, arena: Option<&Arena>) -> Arc<Lane<B>> {
        let lane = self.supply.upgrade().unwrap_or_else(|| self.add(None, buckets, arena));
        self.supply = Arc::downgrade(&lane);
        lane
    }

    pub fn add(
        &mut self,
        stream: Option<(StreamInfo, B::Stream)>,
        buckets: usize,
        arena: Option<&Arena>,
    ) -> Arc<Lane<B>> {
        let (info, stream) = stream.unzip();
        let serial = self.next_serial;
        self.next_serial += 1;
        let cache = Cache {
            buckets: (0..buckets).map(|_| Bucket::default()).collect(),
            books: Books::new(buckets),
            may_have_pages: false,
            until_tick: 0,
            last_work: None,
        };
        let cache = Arc::new(match arena {
            Some(arena) => arena.new_holding(Owner(self.all.vacant_key() as u32 + 1), cache),
            None => Holding::apart(cache),
        });
        let lane = Arc::new(Lane {
            serial,
            holding: arena.map(|_| Arc::clone(&cache) as Arc<Holding>),
            timeline: Arc::new(Timeline::new(serial, stream)),
            fence_at_drop: info.is_some_and(|info| info.fence_at_drop),
            race_pass: AtomicU64::new(0),
            cache,
        });
        self.by_id.extend(info.map(|info| (info.id, Arc::downgrade(&lane))));
        self.all.insert(Arc::clone(&lane));
        lane
    }

    /// Whether enough streams have come since the last pruning to pay for another.
    pub fn is_overgrown(&self) -> bool {
        self.all.len() > 2 * self.survivors + 8
    }

    /// What every stream has queued so far. One that the user has let go of gets no more work that
    /// concerns us, so it drops out once that has passed.
    pub fn all_work(&self) -> Marks<B> {
        let mut marks = Marks::new();
        for (_, lane) in &self.all {
            let epoch =
                if Arc::strong_count(lane) > 1 { lane.timeline.now() } else { last_work(lane) };
            if epoch > lane.timeline.passed() {
                marks.add(&lane.timeline, epoch);
            }
        }
        marks
    }

    /// The lanes that no handle, buffer or mark refers to, each with its last work noted.
    pub fn unused(&self) -> LaneList<B> {
        let lanes = self.all.iter().map(|(_, lane)| lane).filter(|lane| !is_referred_to(lane));
        lanes.inspect(|lane| _ = last_work(lane)).cloned().collect()
    }

    /// Takes out the lanes that are unused and hold no memory.
    /// The caller drops them, since that may destroy their streams.
    pub fn prune(&mut self, holds_memory: impl Fn(&Lane<B>) -> bool) -> Vec<Arc<Lane<B>>> {
        let mut gone = Vec::new();
        self.all.retain(|_, lane| {
            let stays = is_referred_to(lane) || holds_memory(lane);
            if !stays {
                gone.push(Arc::clone(lane));
            }
            stays
        });
        if gone.iter().any(|lane| Arc::as_ptr(lane) == self.supply.as_ptr()) {
            self.supply = std::sync::Weak::new();
        }
        if !gone.is_empty() {
            let addresses: hashbrown::HashSet<_> = gone.iter().map(Arc::as_ptr).collect();
            self.by_id.retain(|_, lane| !addresses.contains(&lane.as_ptr()));
        }
        self.survivors = self.all.len();
        gone
    }
}

fn is_referred_to<B: Backing>(lane: &Arc<Lane<B>>) -> bool {
    Arc::strong_count(lane) > 1 || Arc::strong_count(&lane.timeline) > 1
}

fn last_work<B: Backing>(lane: &Lane<B>) -> Epoch {
    *lane.cache.lock().last_work.get_or_insert(lane.timeline.now())
}
