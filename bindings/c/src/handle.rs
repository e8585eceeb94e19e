//! A pool with the graphs and the notices of captures that C holds by number.

use std::process;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;
use pagepool::raw::{ExpectedCapture, RawPool, RawStream};
use pagepool::{Capture, GraphMemory, Pool, Stream};

use crate::device::Device;
use crate::limit::Limit;
use crate::status::pagepool_status::PAGEPOOL_CAPTURING;
use crate::status::{Failure, Outcome, invalid};

/// The fields go in this order, so that the pool releases everything in one batch.
pub(crate) struct Handle<D: Device> {
    notices: Mutex<Vec<ExpectedCapture<D>>>,
    graphs: Mutex<Graphs<D>>,
    /// The length of `graphs.scopes`, for those who must not wait for that lock.
    open_scopes: AtomicUsize,
    pub limit: Limit,
    pub raw: RawPool<D>,
    process: u32,
}

struct Graphs<D: Device> {
    scopes: HashMap<u64, (Capture<D>, Stream<D>)>,
    memories: HashMap<u64, GraphMemory<D>>,
    made: u64,
}

impl<D: Device> Handle<D> {
    pub fn new(raw: RawPool<D>) -> Self {
        let graphs = Graphs { scopes: HashMap::new(), memories: HashMap::new(), made: 0 };
        Self {
            notices: Mutex::default(),
            graphs: Mutex::new(graphs),
            open_scopes: AtomicUsize::new(0),
            limit: Limit::none(),
            raw,
            process: process::id(),
        }
    }

    #[inline]
    pub fn pool(&self) -> &Pool<D> {
        self.raw.pool()
    }

    /// Whether this process is a fork of the one that made it.
    pub fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    #[inline]
    pub fn allocate(&self, bytes: usize, stream: RawStream) -> Outcome<u64> {
        let address = self.raw.allocate(bytes, stream)?;
        D::simulate_use(&self.raw, address, stream).map(|()| address)
    }

    pub fn use_on(&self, address: u64, stream: RawStream) -> Outcome {
        self.raw.use_on(address, stream)?;
        D::simulate_use(&self.raw, address, stream)
    }

    /// Frees a buffer under a framework's `current` stream.
    #[inline]
    pub fn drop_under(&self, address: u64, current: RawStream) -> Outcome {
        if self.may_count_current() && self.counts(current)? {
            self.use_on(address, current)?;
        }
        Ok(self.raw.free(address)?)
    }

    /// Whether any stream [counts](Self::counts) now.
    #[inline]
    pub fn may_count_current(&self) -> bool {
        !self.pool().config().undeclared_use || self.open_scopes() > 0
    }

    /// The stream of a drop counts as a user only where nothing else keeps the memory safe from it.
    pub fn counts(&self, current: RawStream) -> Outcome<bool> {
        Ok(!self.pool().config().undeclared_use || self.raw.is_in_scoped_capture(current)?)
    }

    pub fn give_notice(&self) -> Outcome {
        let notice = self.raw.expect_capture()?;
        lock(&self.notices).push(notice);
        Ok(())
    }

    pub fn take_notice_back(&self) -> Outcome {
        let notice = lock(&self.notices).pop();
        notice.map(drop).ok_or_else(|| invalid("no capture is expected"))
    }

    pub fn new_graph_memory(&self) -> u64 {
        let mut graphs = lock(&self.graphs);
        graphs.made += 1;
        let number = graphs.made;
        graphs.memories.insert(number, self.pool().graph_memory());
        number
    }

    pub fn open_scope(&self, number: u64, raw: RawStream) -> Outcome {
        let stream = self.raw.stream(raw)?;
        // Held throughout, so that the memory is not released meanwhile.
        let mut graphs = lock(&self.graphs);
        let memory = graphs.memories.get(&number).ok_or_else(|| no_memory(number))?;
        let scope = memory.capture(&stream)?;
        D::simulate_capture(stream.queue(), true)?;
        graphs.scopes.insert(number, (scope, stream));
        self.open_scopes.store(graphs.scopes.len(), Ordering::Release);
        Ok(())
    }

    pub fn close_scope(&self, number: u64) -> Outcome {
        let mut graphs = lock(&self.graphs);
        let closed = || invalid(format!("graph memory {number} has no open capture scope"));
        let (_scope, stream) = graphs.scopes.remove(&number).ok_or_else(closed)?;
        self.open_scopes.store(graphs.scopes.len(), Ordering::Release);
        D::simulate_capture(stream.queue(), false)
    }

    pub fn open_scopes(&self) -> usize {
        self.open_scopes.load(Ordering::Acquire)
    }

    pub fn release_graph_memory(&self, number: u64, raw: RawStream) -> Outcome {
        // The release waits for the streams that the pool knows, or with undeclared use for all.
        self.pool().check()?;
        let must_know = !self.pool().config().undeclared_use;
        let _launches = must_know.then(|| self.raw.stream(raw)).transpose()?;
        let mut graphs = lock(&self.graphs);
        if graphs.scopes.contains_key(&number) {
            let problem = format!("graph memory {number} is in a capture scope; end that first");
            return Err(Failure(PAGEPOOL_CAPTURING, problem));
        }
        let memory = graphs.memories.remove(&number);
        drop(graphs);
        memory.map(drop).ok_or_else(|| no_memory(number))
    }
}

/// A panic is reported once, and must not fail every later call.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn no_memory(number: u64) -> Failure {
    invalid(format!("this pool has no graph memory {number}; is it released already?"))
}
