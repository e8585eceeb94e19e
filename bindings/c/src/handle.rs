//! A pool with the buffers, streams and graphs that C holds by address or number.

use std::process;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use pagepool::{Buffer, Capture, Config, GraphMemory, Pool};

use crate::device::{Device, RawStream};
use crate::notices::Notices;
use crate::shards::{Shards, lock};
use crate::status::pagepool_status::{PAGEPOOL_CAPTURING, PAGEPOOL_UNKNOWN_POINTER};
use crate::status::{Failure, Outcome, invalid};
use crate::streams::{Known, Streams};

/// The fields go in this order, so that the pool releases everything in one batch.
pub(crate) struct Handle<D: Device> {
    pub notices: Notices<D>,
    graphs: Mutex<Graphs<D>>,
    /// The length of `graphs.scopes`, for those who must not wait for that lock.
    open_scopes: AtomicUsize,
    buffers: Shards<Buffer<D>>,
    streams: Streams<D>,
    pub pool: Pool<D>,
    pub config: Config,
    process: u32,
}

struct Graphs<D: Device> {
    scopes: HashMap<u64, (Capture<D>, Arc<Known<D>>)>,
    memories: HashMap<u64, GraphMemory<D>>,
    made: u64,
}

impl<D: Device> Handle<D> {
    pub fn new(device: D, config: Config) -> Outcome<Self> {
        let graphs = Graphs { scopes: HashMap::new(), memories: HashMap::new(), made: 0 };
        let pool = Pool::new(device, &config)?;
        Ok(Self {
            notices: Notices::new(pool.clone()),
            graphs: Mutex::new(graphs),
            open_scopes: AtomicUsize::new(0),
            buffers: Shards::new(),
            streams: Streams::new(),
            pool,
            config,
            process: process::id(),
        })
    }

    /// Whether this process is a fork of the one that made it.
    pub fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    #[inline]
    fn stream(&self, raw: RawStream) -> Outcome<Arc<Known<D>>> {
        self.streams.find(&self.pool, raw).map_or_else(|| self.streams.add(&self.pool, raw), Ok)
    }

    pub fn retire(&self, raw: RawStream) -> Outcome {
        self.streams.retire(&self.pool, raw)
    }

    pub fn allow_destruction(&self, raw: RawStream) -> Outcome {
        if D::is_default(raw) { Ok(()) } else { self.stream(raw)?.allow_destruction() }
    }

    #[inline]
    pub fn allocate(&self, bytes: usize, raw: RawStream) -> Outcome<u64> {
        let known = self.stream(raw)?;
        let buffer = self.pool.allocate(bytes, &known.stream)?;
        let address = buffer.address();
        if !buffer.is_empty() {
            D::simulate_use(&known.queue, &buffer)?;
            self.buffers.lock(address).insert(address, buffer);
        }
        Ok(address)
    }

    pub fn use_on(&self, address: u64, raw: RawStream) -> Outcome {
        let known = self.stream(raw)?;
        let buffers = self.buffers.lock(address);
        let buffer = buffers.get(&address).ok_or_else(|| unknown(address))?;
        buffer.use_on(&known.stream)?;
        D::simulate_use(&known.queue, buffer)
    }

    #[inline]
    pub fn free(&self, address: u64) -> Outcome {
        // A drop may wait for the device, so the lock goes first.
        let buffer = self.buffers.lock(address).remove(&address);
        buffer.map(drop).ok_or_else(|| unknown(address))
    }

    /// Frees a buffer, and counts the `current` stream as a user only where nothing else would keep
    /// the memory safe from it.
    #[inline]
    pub fn drop_under(&self, address: u64, current: RawStream) -> Outcome {
        if !self.config.undeclared_use || (self.open_scopes() > 0 && self.is_captured(current)?) {
            self.use_on(address, current)?;
        }
        self.free(address)
    }

    /// Like `is_in_scope`, but a stream that is in no capture stays unknown to the pool.
    #[cold]
    fn is_captured(&self, raw: RawStream) -> Outcome<bool> {
        if self.streams.find(&self.pool, raw).is_none() {
            let backing = self.pool.backing();
            if !backing.is_capturing(&backing.queue(raw))? {
                return Ok(false);
            }
            // The caller cannot tell that the pool met this stream. Where this is unavailable, the
            // header's rule for every stream stands.
            _ = self.allow_destruction(raw);
        }
        self.is_in_scope(raw)
    }

    /// The start and the length of the live buffer around `address`.
    pub fn buffer_at(&self, address: u64) -> Option<(u64, usize)> {
        let start = self.pool.page_at(address)?.start;
        let bytes = self.buffers.lock(start).get(&start)?.len();
        (address - start < bytes as u64).then_some((start, bytes))
    }

    pub fn new_graph_memory(&self) -> u64 {
        let mut graphs = lock(&self.graphs);
        graphs.made += 1;
        let number = graphs.made;
        graphs.memories.insert(number, self.pool.graph_memory());
        number
    }

    pub fn open_scope(&self, number: u64, raw: RawStream) -> Outcome {
        let known = self.stream(raw)?;
        // Held throughout, so that the memory is not released meanwhile.
        let mut graphs = lock(&self.graphs);
        let memory = graphs.memories.get(&number).ok_or_else(|| no_memory(number))?;
        let scope = memory.capture(&known.stream)?;
        D::simulate_capture(&known.queue, true)?;
        graphs.scopes.insert(number, (scope, known));
        self.open_scopes.store(graphs.scopes.len(), Ordering::Release);
        Ok(())
    }

    pub fn close_scope(&self, number: u64) -> Outcome {
        let mut graphs = lock(&self.graphs);
        let closed = || invalid(format!("graph memory {number} has no open capture scope"));
        let (_scope, known) = graphs.scopes.remove(&number).ok_or_else(closed)?;
        self.open_scopes.store(graphs.scopes.len(), Ordering::Release);
        D::simulate_capture(&known.queue, false)
    }

    pub fn is_in_scope(&self, raw: RawStream) -> Outcome<bool> {
        Ok(self.stream(raw)?.stream.is_in_scoped_capture()?)
    }

    pub fn open_scopes(&self) -> usize {
        self.open_scopes.load(Ordering::Acquire)
    }

    pub fn release_graph_memory(&self, number: u64, raw: RawStream) -> Outcome {
        // The release waits for the streams that the pool knows.
        let _launches = self.stream(raw)?;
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

#[cold]
fn unknown(address: u64) -> Failure {
    let problem =
        format!("no live buffer of this pool starts at {address:#x}; is it freed already?");
    Failure(PAGEPOOL_UNKNOWN_POINTER, problem)
}

fn no_memory(number: u64) -> Failure {
    invalid(format!("this pool has no graph memory {number}; is it released already?"))
}
