//! The streams that a pool knows.

use std::sync::Weak;

use derive_where::derive_where;
use hashbrown::{HashMap, HashSet};
use slab::Slab;
use smallvec::SmallVec;

use super::StreamState;
use crate::backing::{Backing, StreamInfo};
use crate::cache::{Aggregator, CachePolicy, SharedCache};
use crate::heap::HeapId;
use crate::stats::{Totals, Usage};
use crate::sync::{Arc, Mutex, ShortLock};
use crate::timeline::{Marks, Timeline};

type Snapshot<B> = SmallVec<[Arc<StreamState<B>>; 16]>;

pub(crate) struct Streams<B: Backing> {
    pub policy: CachePolicy,
    pub aggregator: Arc<Aggregator>,
    list: Mutex<List<B>>,
}

#[derive_where(Default)]
struct List<B: Backing> {
    /// A stream's `heap_id` is its key plus one.
    all: Slab<Arc<StreamState<B>>>,
    /// The latest stream with each of the backing's ids. A retired stream's id may come again.
    by_id: HashMap<u64, Weak<StreamState<B>>>,
    for_graphs: Weak<StreamState<B>>,
    next_serial: u64,
    /// How many streams the last pruning left.
    survivors: usize,
}

impl<B: Backing> Streams<B> {
    pub fn new(policy: CachePolicy) -> Self {
        let aggregator = Arc::new(Aggregator::new(policy.buckets));
        Self { policy, aggregator, list: Mutex::default() }
    }

    pub fn all(&self) -> Snapshot<B> {
        self.list.lock().all.iter().map(|(_, stream)| Arc::clone(stream)).collect()
    }

    pub fn others(&self, stream: &StreamState<B>) -> impl Iterator<Item = Arc<StreamState<B>>> {
        self.all().into_iter().filter(|other| other.serial() != stream.serial())
    }

    pub fn has_several(&self) -> bool {
        self.list.lock().all.len() > 1
    }

    /// The timeline that the epochs in a heap refer to; `None` for the abandoned heap.
    pub fn timeline_of(&self, heap: HeapId) -> Option<Arc<Timeline<B>>> {
        Some(Arc::clone(&self.list.lock().all.get(heap.0.checked_sub(1)?)?.timeline))
    }

    /// The stream with the backing's `id`, unless it is unknown or retired.
    pub fn find(&self, id: u64) -> Option<Arc<StreamState<B>>> {
        self.list.lock().find(id)
    }

    /// The state of `stream`, made now if it is new. The flag says that so many new streams have
    /// come since the last [pruning](Self::prune) that another is worth its time.
    pub fn find_or_add(&self, info: StreamInfo, stream: B::Stream) -> (Arc<StreamState<B>>, bool) {
        let mut list = self.list.lock();
        if let Some(known) = list.find(info.id) {
            return (known, false);
        }
        let new = list.add(Some(stream), info.fence_at_drop, self.new_cache());
        list.by_id.insert(info.id, Arc::downgrade(&new));
        (new, list.all.len() > 2 * list.survivors + 8)
    }

    /// The state with no stream, through which captures get memory. A graph may run on any stream,
    /// and nothing can be queued for this one, so it is given only memory whose work has passed.
    pub fn for_graphs(&self) -> Arc<StreamState<B>> {
        let mut list = self.list.lock();
        let state = list.for_graphs.upgrade();
        let state = state.unwrap_or_else(|| list.add(None, false, self.new_cache()));
        list.for_graphs = Arc::downgrade(&state);
        state
    }

    pub fn new_cache(&self) -> Arc<SharedCache> {
        Arc::new(SharedCache::new(self.policy, Arc::clone(&self.aggregator)))
    }

    /// Reads or changes the totals, with every stream's changes in.
    pub fn totals<T>(&self, action: impl FnOnce(&mut Totals) -> T) -> T {
        let streams = self.all();
        self.aggregator.with(|totals| {
            streams.iter().for_each(|stream| totals.absorb(&mut stream.cache.lock().counters));
            action(totals)
        })
    }

    pub fn usage(&self) -> Usage {
        self.totals(|totals| totals.usage())
    }

    /// Cheaper than [`usage`](Self::usage), as sources count these bytes straight into the totals.
    pub fn reserved(&self) -> usize {
        self.aggregator.with(|totals| totals.usage().reserved.now)
    }

    /// What every stream has queued so far. A stream that the user has let go of gets no more work
    /// on the pool's memory, so it drops out once its last work has passed.
    pub fn all_work(&self) -> Marks<B> {
        let mut marks = Marks::default();
        for (_, stream) in &self.list.lock().all {
            let is_held = Arc::strong_count(stream) > 1;
            let epoch = if is_held { stream.timeline.now() } else { stream.note_unused() };
            if epoch > stream.timeline.passed() {
                marks.add(&stream.timeline, epoch);
            }
        }
        marks
    }

    /// The streams that no handle, buffer or mark refers to, each with its last work noted.
    pub fn unused(&self) -> Snapshot<B> {
        let list = self.list.lock();
        let unused = list.all.iter().map(|(_, stream)| stream).filter(|s| !is_referred_to(s));
        unused.inspect(|stream| _ = stream.note_unused()).cloned().collect()
    }

    /// Forgets the unused streams for which `can_go` is true.
    pub fn prune(&self, mut can_go: impl FnMut(&StreamState<B>) -> bool) {
        let (mut list, mut gone) = (self.list.lock(), Vec::new());
        list.all.retain(|_, stream| {
            let goes = !is_referred_to(stream) && can_go(stream);
            gone.extend(goes.then(|| Arc::clone(stream)));
            !goes
        });
        if !gone.is_empty() {
            let addresses: HashSet<_> = gone.iter().map(Arc::as_ptr).collect();
            list.by_id.retain(|_, stream| !addresses.contains(&stream.as_ptr()));
            if addresses.contains(&list.for_graphs.as_ptr()) {
                list.for_graphs = Weak::new();
            }
        }
        list.survivors = list.all.len();
        // Unlocked first: dropping a state may destroy its stream, which is a driver call.
        drop(list);
        for stream in gone {
            stream.cache.visit(|_| ());
        }
    }
}

impl<B: Backing> List<B> {
    fn find(&self, id: u64) -> Option<Arc<StreamState<B>>> {
        let stream = self.by_id.get(&id)?.upgrade().filter(|found| !found.timeline.is_retired())?;
        *stream.last_work.lock() = None;
        Some(stream)
    }

    fn add(
        &mut self,
        stream: Option<B::Stream>,
        fence_at_drop: bool,
        cache: Arc<SharedCache>,
    ) -> Arc<StreamState<B>> {
        let timeline = Arc::new(Timeline::new(self.next_serial, stream));
        self.next_serial += 1;
        let (heap_id, last_work) = (HeapId(self.all.vacant_key() + 1), ShortLock::new(None));
        let new = Arc::new(StreamState { timeline, cache, heap_id, fence_at_drop, last_work });
        self.all.insert(Arc::clone(&new));
        new
    }
}

fn is_referred_to<B: Backing>(stream: &Arc<StreamState<B>>) -> bool {
    Arc::strong_count(stream) > 1 || Arc::strong_count(&stream.timeline) > 1
}
