//! The streams that a pool knows.

use std::sync::Weak;

use derive_where::derive_where;
use hashbrown::{HashMap, HashSet};
use slab::Slab;
use smallvec::SmallVec;

use super::StreamState;
use crate::backing::{Backing, StreamInfo};
use crate::cache::{Active, Aggregator, CachePolicy, Caches, SharedCache};
use crate::heap::HeapId;
use crate::stats::{Totals, Usage};
use crate::sync::{Arc, Mutex, ShortLock};
use crate::timeline::{Context, Marks, Timeline};

/// With more streams than this, the pool spends less on each: an empty cache gives up its tables,
/// and a look for stalled work takes a sample.
const MANY_STREAMS: usize = 256;

pub(crate) type Snapshot<B> = SmallVec<[Arc<StreamState<B>>; 16]>;

pub(crate) struct Streams<B: Backing> {
    pub policy: CachePolicy,
    pub aggregator: Arc<Aggregator>,
    /// The state of no stream, which has the common heap. All the work on its memory has passed.
    pub common: Arc<StreamState<B>>,
    /// `None` if the backing has no calls for all streams.
    pub context: Option<Arc<Context<B>>>,
    /// Only with undeclared use: the work of all streams, which none counts as coming after.
    everyone: Option<Arc<Timeline<B>>>,
    list: Mutex<List<B>>,
}

#[derive_where(Default)]
struct List<B: Backing> {
    /// The id of a stream's cache is its key plus one.
    all: Slab<Arc<StreamState<B>>>,
    /// The latest stream with each of the backing's ids. A retired stream's id may come again.
    by_id: HashMap<u64, Weak<StreamState<B>>>,
    for_graphs: Weak<StreamState<B>>,
    next_serial: u64,
    /// How many streams the last pruning left.
    survivors: usize,
}

impl<B: Backing> Streams<B> {
    /// `undeclared_use` needs a `context`.
    pub fn new(
        policy: CachePolicy,
        context: Option<Arc<Context<B>>>,
        undeclared_use: bool,
    ) -> Self {
        let everyone = context.as_ref().filter(|_| undeclared_use);
        let everyone = everyone.map(|context| Arc::new(Timeline::of_context(context, u64::MAX)));
        let aggregator = Arc::new(Aggregator::new());
        let timeline = Arc::new(Timeline::new(u64::MAX - 1, None, None, false));
        let common = Arc::new(StreamState {
            users: Arc::clone(&timeline),
            timeline,
            cache: Arc::new(SharedCache::new(HeapId::COMMON, policy, Arc::clone(&aggregator))),
            can_vanish: false,
            fence_at_drop: false,
            last_work: ShortLock::new(None),
        });
        drop(common.cache.enter());
        Self { policy, aggregator, common, context, everyone, list: Mutex::default() }
    }

    /// The context, if with undeclared use its work counts for every stream's drops.
    pub fn context_for_all(&self) -> Option<&Arc<Context<B>>> {
        self.context.as_ref().filter(|_| self.everyone.is_some())
    }

    /// Whether only a wait for the whole device lets memory leave its stream.
    pub fn needs_device_waits(&self) -> bool {
        self.context_for_all().is_some_and(|context| !context.has_fences)
    }

    pub fn all(&self) -> Snapshot<B> {
        self.list.lock().all.iter().map(|(_, stream)| Arc::clone(stream)).collect()
    }

    /// Every stream that may have idle memory.
    pub fn active(&self) -> Snapshot<B> {
        self.owners(self.aggregator.active.all())
    }

    /// A bounded number of those, which stay the same until the [next](Self::next_sample).
    pub fn sample(&self) -> Snapshot<B> {
        self.owners(self.aggregator.active.sample())
    }

    /// The sample, with `stream` and the common state in any case.
    pub fn sample_with(&self, stream: &StreamState<B>) -> Snapshot<B> {
        let mut caches = self.aggregator.active.sample();
        for wanted in [&stream.cache, &self.common.cache] {
            if caches.iter().all(|cache| cache.id != wanted.id) {
                caches.push(Arc::clone(wanted));
            }
        }
        self.owners(caches)
    }

    /// Lets other streams into the sample, and drops those from it that have no idle memory left.
    /// The caller has the source lock, and the stream that is `asking` is about to get some.
    pub fn next_sample(&self, asking: &StreamState<B>) {
        let active = &self.aggregator.active;
        active.note_miss(&asking.cache);
        if active.is_crowded() {
            let shrink = self.list.lock().all.len() > MANY_STREAMS;
            for cache in active
                .sample()
                .iter()
                .filter(|cache| ![HeapId::COMMON, asking.cache.id].contains(&cache.id))
            {
                cache.deactivate_if_empty(shrink);
            }
            active.rotate();
        }
    }

    fn owners(&self, caches: Caches) -> Snapshot<B> {
        let list = self.list.lock();
        let owner = |id| if id == HeapId::COMMON { Some(&self.common) } else { list.get(id) };
        caches.iter().filter_map(|cache| owner(cache.id).cloned()).collect()
    }

    /// The timeline that the epochs in a heap refer to; `None` for the common heap.
    pub fn users_of(&self, heap: HeapId) -> Option<Arc<Timeline<B>>> {
        Some(Arc::clone(&self.list.lock().get(heap)?.users))
    }

    /// The same for a page on its way back to the driver, which its stream will not use again.
    pub fn last_users<'a>(&'a self, stream: &'a StreamState<B>) -> &'a Arc<Timeline<B>> {
        self.everyone.as_ref().unwrap_or(&stream.timeline)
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
        let new = self.add(&mut list, Some(stream), info);
        list.by_id.insert(info.id, Arc::downgrade(&new));
        (new, list.all.len() > 2 * list.survivors + 8)
    }

    /// The state with no stream, through which captures get memory. A graph may run on any stream,
    /// and nothing can be queued for this one, so it is given only memory whose work has passed.
    pub fn for_graphs(&self) -> Arc<StreamState<B>> {
        let mut list = self.list.lock();
        let state = list.for_graphs.upgrade();
        let state = state.unwrap_or_else(|| self.add(&mut list, None, StreamInfo::new(0)));
        list.for_graphs = Arc::downgrade(&state);
        state
    }

    fn add(
        &self,
        list: &mut List<B>,
        stream: Option<B::Stream>,
        info: StreamInfo,
    ) -> Arc<StreamState<B>> {
        let (serial, context) =
            (list.next_serial, self.context.as_ref().filter(|_| stream.is_some()));
        list.next_serial += 1;
        let can_vanish = info.fence_at_drop;
        let fence_at_drop = can_vanish && context.is_none_or(|context| !context.has_fences);
        let mut timeline = Timeline::new(serial, stream, context.cloned(), can_vanish);
        timeline.may_end_unseen = info.may_end_unseen && self.everyone.is_some();
        let timeline = Arc::new(timeline);
        let users = match context.filter(|_| self.everyone.is_some()) {
            Some(context) => Arc::new(Timeline::of_context(context, serial)),
            None => Arc::clone(&timeline),
        };
        let (cache, last_work) =
            (self.new_cache(HeapId(list.all.vacant_key() + 1)), ShortLock::new(None));
        drop(cache.activate(cache.lock()));
        let new =
            Arc::new(StreamState { timeline, users, cache, can_vanish, fence_at_drop, last_work });
        list.all.insert(Arc::clone(&new));
        new
    }

    fn new_cache(&self, id: HeapId) -> Arc<SharedCache> {
        Arc::new(SharedCache::new(id, self.policy, Arc::clone(&self.aggregator)))
    }

    /// Reads or changes the totals, with every stream's changes in.
    pub fn totals<T>(&self, action: impl FnOnce(&mut Totals) -> T) -> T {
        self.totals_of(Active::all, action)
    }

    /// The same in bounded time. With many threads at work it may lack their latest changes.
    pub fn recent_totals<T>(&self, action: impl FnOnce(&mut Totals) -> T) -> T {
        self.totals_of(Active::sample, action)
    }

    fn totals_of<T>(
        &self,
        caches: fn(&Active) -> Caches,
        action: impl FnOnce(&mut Totals) -> T,
    ) -> T {
        self.aggregator.with(|totals| {
            for cache in caches(&self.aggregator.active) {
                totals.absorb(&mut cache.lock().counters);
            }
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
        if let Some(everyone) = &self.everyone {
            return Marks::now([everyone]);
        }
        let list = self.list.lock();
        let work = list.all.iter().map(|(_, stream)| {
            let is_held = Arc::strong_count(stream) > 1;
            (&stream.timeline, if is_held { stream.timeline.now() } else { stream.note_unused() })
        });
        work.filter(|(timeline, epoch)| *epoch > timeline.passed()).collect()
    }

    /// The part of that work for which a fence may have to be a context fence.
    pub fn work_for_context_fence(&self) -> Marks<B> {
        let streams = self.active().into_iter().filter(|s| s.can_vanish && !s.fence_at_drop);
        let vanishing: Vec<_> = streams.map(|stream| Arc::clone(&stream.users)).collect();
        Marks::now(vanishing.iter().chain(&self.everyone))
    }

    /// The work that a wait for the whole device would be for, as far as fences can show it.
    pub fn device_work(&self) -> Marks<B> {
        match self.context.as_ref().filter(|context| context.has_fences) {
            Some(context) => Marks::now([&Arc::new(Timeline::of_context(context, u64::MAX))]),
            None => self.sampled_work(),
        }
    }

    /// Like [`all_work`](Self::all_work) in bounded time. With many streams it leaves some out.
    pub fn sampled_work(&self) -> Marks<B> {
        if self.list.lock().all.len() <= MANY_STREAMS {
            return self.all_work();
        }
        Marks::now(self.sample().iter().map(|stream| self.last_users(stream)))
    }

    /// The streams' own timelines, up to a bound, and whether those are all.
    pub fn timelines(&self) -> (Vec<Arc<Timeline<B>>>, bool) {
        let list = self.list.lock();
        let some = list.all.iter().take(MANY_STREAMS).map(|(_, one)| Arc::clone(&one.timeline));
        (some.collect(), list.all.len() <= MANY_STREAMS)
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
            let goes = !is_referred_to(stream)
                && can_go(stream)
                && stream.cache.deactivate_if_empty(false);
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
    }
}

impl<B: Backing> List<B> {
    fn find(&self, id: u64) -> Option<Arc<StreamState<B>>> {
        let stream = self.by_id.get(&id)?.upgrade().filter(|found| !found.timeline.is_retired())?;
        *stream.last_work.lock() = None;
        Some(stream)
    }

    fn get(&self, id: HeapId) -> Option<&Arc<StreamState<B>>> {
        self.all.get(id.0.checked_sub(1)?)
    }
}

fn is_referred_to<B: Backing>(stream: &Arc<StreamState<B>>) -> bool {
    // Without undeclared use, the state has two references to one timeline.
    let own = 1 + usize::from(Arc::ptr_eq(&stream.timeline, &stream.users));
    Arc::strong_count(stream) > 1 || Arc::strong_count(&stream.timeline) > own
}
