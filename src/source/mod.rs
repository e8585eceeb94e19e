//! Sources of pages: where a miss gets memory, and where idle memory goes back to.
//!
//! The [`arena`] cuts pages from one range of addresses, and [`direct`] makes a driver allocation
//! for each. The rest of the pool sees only [`PageSource`] and [`PageMap`].

mod arena;
mod budget;
mod ceiling;
mod direct;
mod miss;
mod swap;
mod throttle;

use std::cmp::Reverse;
use std::ops::Range;

use self::arena::Arena;
pub(crate) use self::budget::Budget;
pub(crate) use self::ceiling::Ceiling;
use self::direct::Direct;
pub(crate) use self::miss::{Borrow, Miss, Outcome};
pub(crate) use self::swap::{Contents, Side, Swap};
pub(crate) use self::throttle::{Held, Holder, Throttle};
use crate::backing::{Backing, Driver, Properties, Result};
use crate::cache::{Aging, Cache, Page, Request};
use crate::config::{Config, ConfigError, Source};
use crate::error::{Error, OutOfMemory};
use crate::region::RegionId;
use crate::stream::{Pending, Registry, Snapshot, StreamState, Streams};
use crate::sync::Arc;
use crate::timeline::{Epoch, Timeline};

/// The source that the config asks for. `Auto` is the arena wherever the backing allows one.
pub(crate) fn open<B: Backing>(driver: &Driver<B>, config: &Config) -> Result<Opened<B>, Error> {
    let spills = config.spill.of(driver.properties.capacity) > 0;
    let no_spill =
        |why: String| Error::from(ConfigError::new("spill", format!("{why}; set it to 0")));
    if spills {
        check_spill(driver).map_err(no_spill)?;
    }
    let lack = match (config.source, driver.backing.mapping()) {
        (Source::Direct, _) | (_, None) => "cannot map memory",
        (_, Some(_)) => match Arena::open(driver, config)? {
            Some(arena) => return Ok(arena),
            None => "has too few addresses left",
        },
    };
    if config.source == Source::Arena {
        let problem = format!("no arena, as {} {lack}; use auto or direct", driver.properties.name);
        return Err(ConfigError::new("source", problem).into());
    }
    if spills {
        return Err(no_spill(match config.source {
            Source::Direct => "it needs the arena, which source=direct rules out".into(),
            _ => format!("it needs the arena, and {} {lack}", driver.properties.name),
        }));
    }
    Ok(Direct::open(&driver.properties))
}

/// Says why host memory cannot stand in for the backing's, if it cannot.
pub(crate) fn check_spill<B: Backing>(driver: &Driver<B>) -> Result<(), String> {
    let Properties { name, kind, host_visible, .. } = &driver.properties;
    match driver.backing.mapping() {
        _ if *host_visible => Err(format!("it is not for {kind} memory that the CPU can reach")),
        Some(mapping) => mapping.room_for_host_chunks().map(drop).map_err(|why| why.to_string()),
        None => Err(format!("it needs the arena, and {name} cannot map memory")),
    }
}

/// A new source, and how it wants the caches in front of it set up.
pub(crate) struct Opened<B: Backing> {
    pub source: Box<dyn PageSource<B>>,
    pub pages: Arc<dyn PageMap<B>>,
    pub kind: Source,
    /// What the source rounds large pages up to; 1 if it can make a page of any size.
    pub granule: usize,
    pub max_bucket_page: usize,
    /// This and `least_waste` apply where the config says `auto`.
    pub buckets_per_doubling: u32,
    pub least_waste: f64,
}

/// The pool keeps its source behind the *source lock*, so one thread at a time calls these. Hits
/// and drops go on meanwhile: what was seen in a cache may have changed by the next look. Reserved
/// bytes change only in here.
pub(crate) trait PageSource<B: Backing>: Send {
    /// Answers a miss, short of the last resort. A wait for the sake of the budget is mostly left
    /// to the caller, as [`Outcome::WaitFor`]. It may still block: a direct source waits before it
    /// frees, with no limit once memory has run out, and so may a stream that is capturing.
    fn serve(&mut self, miss: &Miss<'_, B>) -> Result<Outcome<B>>;

    /// A page of new memory, if the budget has room for it.
    fn grow_apart(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>>;

    /// Follows [`Outcome::NoRoom`], once the host has waited for all pending pages. It uses those,
    /// or trades all idle memory for new.
    fn last_resort(&mut self, miss: &Miss<'_, B>) -> Result<Option<Page>>;

    /// A page for which host memory stands in, as far as the device has no room.
    fn spill(&mut self, _miss: &Miss<'_, B>) -> Result<Option<Page>> {
        Ok(None)
    }

    /// The calls that change the memory behind live pages, if it has any.
    fn swap(&mut self) -> Option<&mut dyn Swap<B>> {
        None
    }

    /// Takes back a page that has just left the buckets of `cache`, and whose epoch refers to
    /// `users`. It makes no driver call.
    fn take_back(&mut self, page: Page, cache: &mut Cache, users: &Arc<Timeline<B>>);

    /// Gives the driver `bytes` of idle memory, or as much as there is.
    fn release_idle(&mut self, env: Env<'_, B>, bytes: usize, effort: Effort) -> Result<()>;

    /// Goes on with earlier releases that were waiting for a fence, as far as that does not block.
    fn release_passed(&mut self, env: Env<'_, B>) -> Result<()>;

    /// Gives the driver the idle host memory that stood in for the device's.
    fn release_spilled(&mut self, _env: Env<'_, B>, _effort: Effort) -> Result<()> {
        Ok(())
    }

    /// The source's part of a sweep, once it has taken back the pages that expired in buckets. In a
    /// request, which waits meanwhile, it may leave some releases for later.
    fn sweep(&mut self, env: Env<'_, B>, aging: &mut Aging, is_in_request: bool) -> Result<()>;

    /// Ends a trim, by waiting for any release that the driver has yet to carry out.
    fn finish_trim(&mut self, _env: Env<'_, B>) -> Result<()> {
        Ok(())
    }

    /// Gets ready to forget an unused stream, and gives the epoch that must pass first.
    fn wind_down(&mut self, _stream: &StreamState<B>) -> Epoch {
        Epoch::PAST
    }

    /// Forgets such a stream if it can without a driver call, and says whether it did.
    fn forget(&mut self, _env: Env<'_, B>, _stream: &StreamState<B>) -> bool {
        true
    }

    /// The addresses that have memory for pages, as the driver's [watchers](crate::backing::Change)
    /// have been told.
    fn placed(&self) -> Vec<Range<u64>>;

    /// The bytes on their way back to the driver.
    fn leaving_bytes(&self) -> usize;

    /// How many blocks the last search for idle memory had to look at.
    fn search_cost(&self) -> usize {
        0
    }

    /// Follows an ask for others' idle memory, after which the reserved bytes and the device's free
    /// ones come to `room`.
    fn note_ask(&mut self, _room: usize) {}

    /// Adds what it knows of why the last miss failed.
    fn explain(&self, report: OutOfMemory) -> OutOfMemory {
        report
    }

    /// Gives the driver what is left after the last trim. No call follows.
    fn close(&mut self, _driver: &Driver<B>) -> Result<()> {
        Ok(())
    }

    /// The cached and the pending bytes that the source holds, after checking its records.
    /// `detached` is how many bytes graphs keep.
    #[cfg(any(test, fuzzing))]
    fn check_invariants(&self, detached: usize) -> (usize, usize);

    /// Takes back idle pages of `bytes` in all, or as many as there are, from the buckets of
    /// `streams`. It leaves those that could serve `sparing`.
    fn empty_buckets(
        &mut self,
        env: Env<'_, B>,
        streams: Snapshot<B>,
        mut bytes: usize,
        sparing: Option<Request>,
    ) {
        let mut found = Vec::new();
        for stream in &streams {
            let mut cache = stream.cache.lock();
            if cache.has_idle_pages() {
                found.extend(cache.idle().map(|idle| (stream, idle)));
            }
        }
        found.retain(|(_, idle)| !sparing.is_some_and(|request| idle.could_serve(request)));
        // Pages that share a block of the driver's seldom free it, so they go last. Of the rest the
        // most suspect are least likely to be missed, and large ones make room in the fewest calls.
        let is_unshared = |size| size > env.driver.properties.granule / 2;
        found.sort_by_key(|(_, idle)| Reverse((is_unshared(idle.size), idle.suspicion, idle.size)));
        for (stream, idle) in found {
            if bytes == 0 {
                break;
            }
            stream.cache.visit(|cache| {
                while bytes > 0
                    && let Some(page) = cache.take_idle(idle, None)
                {
                    bytes = bytes.saturating_sub(page.size);
                    self.take_back(page, cache, env.streams.last_users(stream));
                }
            });
        }
    }
}

/// Says where a source's pages lie. It needs no source lock, so it never waits for the driver.
pub(crate) trait PageMap<B: Backing>: Send + Sync {
    /// The page, or the free block, that `address` lies in.
    fn page_at(&self, address: u64) -> Option<Range<u64>>;

    /// The same, but never a free block.
    fn taken_page_at(&self, address: u64) -> Option<Range<u64>> {
        self.page_at(address)
    }

    /// The region whose pages may lie at `address`; `None` outside the pool's arena.
    fn region_at(&self, _address: u64) -> Option<RegionId> {
        None
    }

    /// Whether detached pages can be cut in two, and joined with their neighbours.
    fn can_split(&self) -> bool {
        false
    }

    /// Makes a page of `stream` no stream's, for a graph to keep.
    fn detach(&self, _stream: &StreamState<B>, page: Page) -> Page {
        page
    }

    /// Makes a detached page one of `stream`'s.
    fn attach(&self, _stream: &StreamState<B>, page: Page) -> Page {
        page
    }
}

/// The parts of the pool that sources and graphs work with. None of them is behind the source lock.
#[derive_where::derive_where(Clone, Copy)]
pub(crate) struct Env<'a, B: Backing> {
    pub driver: &'a Driver<B>,
    pub streams: &'a Streams<B>,
    pub pending: &'a Pending<B>,
    pub registry: &'a Registry<B>,
    pub pages: &'a dyn PageMap<B>,
    pub budget: &'a Budget,
    pub ceiling: &'a Ceiling,
    pub throttle: &'a Throttle<B>,
}

impl<B: Backing> Env<'_, B> {
    /// Makes the pending pages whose work has passed idle, those in streams' batches included.
    pub fn poll_pending(&self) -> Result<()> {
        self.take_batches();
        self.pending.poll(self.driver)
    }

    /// Moves the pages in streams' batches to the other pending ones.
    pub fn take_batches(&self) {
        if self.driver.properties.host_visible {
            self.streams.active().iter().for_each(|stream| self.pending.take_batch(stream));
        }
    }

    /// The bytes by which the pool may grow before it meets its ceiling.
    pub fn headroom(&self) -> Result<usize> {
        self.ceiling.headroom(self.driver, self.streams.reserved())
    }

    /// The part of that which the device has free.
    pub fn room(&self) -> Result<usize> {
        let reserved = self.streams.reserved();
        Ok(self.ceiling.attainable(self.driver, reserved)? - reserved)
    }
}

/// How hard a release tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Like `Quick`, but memory that queued work uses is left for later, unless every free blocks.
    Background,
    /// It waits for the work on the memory, but may overlook some that is in many small pieces.
    Quick,
    /// It waits, and finds all that is idle.
    Thorough,
}
