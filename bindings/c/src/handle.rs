//! A pool with the graph memory that C holds by number.

use std::process;
use std::sync::Mutex;

use hashbrown::HashMap;
use pagepool::raw::{RawPool, RawStream};
use pagepool::{Capture, GraphMemory, Pool, Region, Stream, lock};

use crate::device::Device;
use crate::limit::Limit;
use crate::status::pagepool_status::PAGEPOOL_CAPTURING;
use crate::status::{Failure, Outcome, invalid};

/// The fields go in this order, so that the pool releases everything in one batch.
pub(crate) struct Handle<D: Device> {
    graphs: Mutex<Graphs<D>>,
    pub limit: Limit,
    pub raw: RawPool<D>,
    process: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Role {
    User,
    Capturer,
}

struct Graphs<D: Device> {
    scopes: HashMap<u64, (Capture<D>, Stream<D>)>,
    memories: HashMap<u64, GraphMemory<D>>,
    made: u64,
}

impl<D: Device> Handle<D> {
    pub fn new(raw: RawPool<D>) -> Self {
        let graphs = Graphs { scopes: HashMap::new(), memories: HashMap::new(), made: 0 };
        Self { graphs: Mutex::new(graphs), limit: Limit::none(), raw, process: process::id() }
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

    pub fn allocate_in(&self, region: &Region<D>, bytes: usize, stream: RawStream) -> Outcome<u64> {
        let address = self.raw.allocate_in(region, bytes, stream)?;
        D::simulate_use(&self.raw, address, stream).map(|()| address)
    }

    pub fn use_on(&self, address: u64, stream: RawStream) -> Outcome {
        self.raw.use_on(address, stream)?;
        D::simulate_use(&self.raw, address, stream)
    }

    /// Frees a buffer under a framework's `current` stream.
    #[inline]
    pub fn drop_under(&self, address: u64, current: RawStream) -> Outcome {
        match self.role_of_current() {
            Some(Role::User) => self.use_on(address, current)?,
            Some(Role::Capturer) => self.raw.keep_for(address, current)?,
            None => {}
        }
        Ok(self.raw.free(address)?)
    }

    /// What the stream of a drop is to the buffer. With undeclared use, the pool keeps the memory
    /// safe from its work anyway, but not from a graph that it is capturing.
    #[inline]
    pub fn role_of_current(&self) -> Option<Role> {
        match self.pool().config().undeclared_use {
            true => (self.pool().open_captures() > 0).then_some(Role::Capturer),
            false => Some(Role::User),
        }
    }

    pub fn new_graph_memory(&self) -> u64 {
        let mut graphs = lock(&self.graphs);
        graphs.made += 1;
        let number = graphs.made;
        let memory = self.pool().graph_memory();
        // SAFETY: the header has the caller release it only once its last launch is queued.
        unsafe { memory.untie() };
        graphs.memories.insert(number, memory);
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
        Ok(())
    }

    pub fn close_scope(&self, number: u64) -> Outcome {
        let mut graphs = lock(&self.graphs);
        let closed = || invalid(format!("graph memory {number} has no open capture scope"));
        let (_scope, stream) = graphs.scopes.remove(&number).ok_or_else(closed)?;
        D::simulate_capture(stream.queue(), false)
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

fn no_memory(number: u64) -> Failure {
    invalid(format!("this pool has no graph memory {number}; is it released already?"))
}
