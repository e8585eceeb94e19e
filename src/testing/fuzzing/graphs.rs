//! The model's captures and launches. Work is ordered only as far as the manual asks of a caller,
//! so the device sees a race wherever the pool falls short.

use rangemap::RangeSet;

use super::model::Model;
use super::program::MEMORIES;
use crate::backing::sim::{SimDevice, SimGraph, SimStream};
use crate::{Buffer, Capture, GraphMemory, Pool};

/// Where a buffer was first written.
pub(super) enum Origin {
    Eager {
        /// A stream that is ordered after that write.
        written: SimStream,
        home: usize,
    },
    Captured {
        number: usize,
        memory: usize,
        stream: usize,
    },
}

pub(super) struct Graphs {
    /// The shared ones, and then one for each capture without a scope.
    memories: Vec<Memory>,
    running: Vec<Running>,
    finished: Vec<(SimGraph, Needs)>,
    begun: usize,
    /// Whether a graph has been destroyed since the device was last idle.
    pub may_linger: bool,
}

struct Memory {
    shared: Option<GraphMemory<SimDevice>>,
    /// What its graphs touch.
    addresses: RangeSet<u64>,
    /// Ordered after its last launch, also of the memory that had this place before it.
    launched: SimStream,
}

struct Running {
    /// The origin first.
    streams: Vec<usize>,
    _scope: Option<Capture<SimDevice>>,
    needs: Needs,
}

struct Needs {
    number: usize,
    /// Its own memory, and then those whose buffers it reads.
    memories: Vec<usize>,
    /// Ordered after the writes of its inputs, and the reads of what it overwrites.
    after: SimStream,
}

impl Memory {
    fn new(pool: &Pool<SimDevice>, is_shared: bool) -> Self {
        let shared = is_shared.then(|| pool.graph_memory());
        Self { shared, addresses: RangeSet::new(), launched: pool.backing().new_stream() }
    }
}

impl Graphs {
    pub fn new(pool: &Pool<SimDevice>) -> Self {
        let memories = (0..MEMORIES).map(|_| Memory::new(pool, true)).collect();
        let (running, finished, begun, may_linger) = Default::default();
        Self { memories, running, finished, begun, may_linger }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.shared_bytes() == 0 && !self.has_unscoped()
    }

    fn shared_bytes(&self) -> usize {
        self.memories.iter().flat_map(|memory| &memory.shared).map(GraphMemory::kept_bytes).sum()
    }

    fn has_unscoped(&self) -> bool {
        let finished = self.finished.iter().map(|(_, needs)| needs);
        self.open_scopes().chain(finished).any(|needs| needs.memories[0] >= MEMORIES)
    }

    /// Only memory that has a handle can be counted from outside. After a fault the pool may not
    /// have known which graph was meant.
    pub fn check_kept(&self, bytes: usize, has_faulted: bool) {
        let is_all = !self.may_linger && !self.has_unscoped() && !has_faulted;
        assert!(if is_all { bytes == self.shared_bytes() } else { bytes >= self.shared_bytes() });
    }

    pub fn is_any_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn is_capturing(&self, stream: usize) -> bool {
        self.capture_on(stream).is_some()
    }

    fn capture_on(&self, stream: usize) -> Option<usize> {
        self.running.iter().position(|running| running.streams.contains(&stream))
    }

    fn open_scopes(&self) -> impl Iterator<Item = &Needs> {
        self.running.iter().map(|running| &running.needs)
    }

    fn note(&mut self, memory: usize, buffer: &Buffer<SimDevice>) {
        if !buffer.is_empty() {
            let end = buffer.address() + buffer.len() as u64;
            self.memories[memory].addresses.insert(buffer.address()..end);
        }
    }
}

impl Model {
    pub fn write_new(&mut self, buffer: Buffer<SimDevice>, stream: usize) {
        let (address, bytes, queue) = (buffer.address(), buffer.len(), &self.streams[stream].0);
        let running = self.graphs.capture_on(stream).map(|index| &self.graphs.running[index]);
        let origin = running.map(|Running { needs, .. }| (needs.number, needs.memories[0]));
        for (index, other) in self.graphs.memories.iter().enumerate() {
            let overlaps =
                bytes > 0 && other.addresses.overlaps(&(address..address + bytes as u64));
            assert!(!overlaps || origin.is_some_and(|(_, memory)| memory == index));
        }
        queue.write(address, bytes).unwrap();
        let origin = match origin {
            Some((number, memory)) => {
                self.graphs.note(memory, &buffer);
                Origin::Captured { number, memory, stream }
            }
            None => Origin::Eager { written: self.token(queue), home: stream },
        };
        self.live.push((buffer, origin));
    }

    pub fn read(&mut self, index: usize, stream: usize) {
        let ((buffer, origin), (queue, handle)) = (&self.live[index], &self.streams[stream]);
        let capture = self.graphs.capture_on(stream);
        let reader = capture.map(|index| self.graphs.running[index].needs.number);
        let is_unborn = matches!(origin, Origin::Captured { number, .. }
            if reader != Some(*number) && self.graphs.open_scopes().any(|n| n.number == *number));
        if is_unborn || self.expect(buffer.use_on(handle)).is_none() {
            return;
        }
        let Graphs { running, memories, finished, .. } = &mut self.graphs;
        let needs = capture.map(|index| &mut running[index].needs);
        let own_memory = needs.as_ref().map(|needs| needs.memories[0]);
        match (origin, needs) {
            (Origin::Eager { written, .. }, None) => queue.wait_for(written).unwrap(),
            (Origin::Eager { written, .. }, Some(needs)) => needs.after.wait_for(written).unwrap(),
            (Origin::Captured { memory, .. }, None) => {
                queue.wait_for(&memories[*memory].launched).unwrap();
            }
            (Origin::Captured { number, stream, .. }, Some(needs)) if *number == needs.number => {
                queue.wait_for(&self.streams[*stream].0).unwrap();
            }
            (Origin::Captured { memory, .. }, Some(needs)) => needs.memories.push(*memory),
        }
        queue.read(buffer.address(), buffer.len()).unwrap();
        match (origin, own_memory) {
            (_, Some(memory)) => self.graphs.note(memory, buffer),
            // Its own and earlier graphs may overwrite it. Later ones are the pool's concern.
            (Origin::Captured { number, memory, .. }, None) => {
                let graphs = finished.iter().map(|(_, needs)| needs);
                for needs in graphs.filter(|n| n.memories[0] == *memory && n.number <= *number) {
                    needs.after.wait_for(queue).unwrap();
                }
            }
            (Origin::Eager { .. }, None) => {}
        }
    }

    pub fn begin_capture(&mut self, stream: usize, memory: Option<usize>) {
        let is_open = self.graphs.open_scopes().any(|needs| Some(needs.memories[0]) == memory);
        if self.graphs.is_capturing(stream) || is_open {
            return;
        }
        let ((queue, handle), mut scope) = (&self.streams[stream], None);
        if let Some(shared) = memory.and_then(|index| self.graphs.memories[index].shared.as_ref()) {
            let opened = shared.capture(handle);
            let Some(capture) = self.expect(opened) else { return };
            scope = Some(capture);
        }
        let memory = memory.unwrap_or_else(|| {
            self.graphs.memories.push(Memory::new(&self.pool, false));
            self.graphs.memories.len() - 1
        });
        self.graphs.begun += 1;
        let (number, after) = (self.graphs.begun, self.device.new_stream());
        let needs = Needs { number, memories: vec![memory], after };
        queue.begin_capture().unwrap();
        self.graphs.running.push(Running { streams: vec![stream], _scope: scope, needs });
    }

    pub fn join(&mut self, stream: usize, other: usize) {
        let (ours, Some(theirs)) = (self.graphs.capture_on(stream), self.graphs.capture_on(other))
        else {
            return;
        };
        if ours.is_none_or(|ours| ours == theirs) {
            self.streams[stream].0.wait_for(&self.streams[other].0).unwrap();
            self.graphs.running[theirs].streams.push(stream);
        }
    }

    pub fn end_capture(&mut self, index: usize) {
        let Some(index) = index.checked_rem(self.graphs.running.len()) else { return };
        let Running { streams, _scope, needs } = self.graphs.running.remove(index);
        let graph = self.streams[streams[0]].0.end_capture().unwrap();
        self.graphs.finished.push((graph, needs));
    }

    pub fn end_all_captures(&mut self) {
        (0..self.graphs.running.len()).for_each(|_| self.end_capture(0));
    }

    pub fn launch(&self, index: usize, stream: usize) {
        let Some(index) = index.checked_rem(self.graphs.finished.len()) else { return };
        let ((graph, needs), queue) = (&self.graphs.finished[index], &self.streams[stream].0);
        if !self.graphs.is_capturing(stream) {
            let earlier = || needs.memories.iter().map(|&m| &self.graphs.memories[m].launched);
            earlier().chain([&needs.after]).for_each(|work| queue.wait_for(work).unwrap());
            graph.launch(queue).unwrap();
            earlier().for_each(|launched| launched.wait_for(queue).unwrap());
        }
    }

    /// Destroys the graphs of a shared memory, and a share of those that had no scope.
    pub fn release(&mut self, shared: usize) {
        for index in (shared..self.graphs.memories.len()).step_by(MEMORIES) {
            if self.graphs.open_scopes().all(|needs| needs.memories[0] != index) {
                self.graphs.finished.retain(|(_, needs)| needs.memories[0] != index);
                let memory = &mut self.graphs.memories[index];
                memory.shared.iter_mut().for_each(|shared| *shared = self.pool.graph_memory());
                (memory.addresses, self.graphs.may_linger) = (RangeSet::new(), true);
            }
        }
    }
}
