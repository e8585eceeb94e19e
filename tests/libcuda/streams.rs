//! Streams and events. Work runs only when something waits for it.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::machine::{
    INVALID_VALUE, Machine, NOT_SUPPORTED, Status, context_of, device_of, require,
};
use crate::memory::Origin;

const INVALID_HANDLE: i32 = 400;
const NOT_READY: i32 = 600;

/// The queries of one event, with no work queued in between, that count as a wait for it. A poller
/// sleeps longer and longer, so many more would outlast the default patience.
const POLLS_TO_WAIT: u32 = 200;

/// The key of the calling thread's default stream on `device`.
fn per_thread_key(device: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 62);
    thread_local!(static THREAD: u64 = NEXT.fetch_add(16, Ordering::Relaxed));
    THREAD.with(|thread| thread + device as u64)
}

/// A stream, and how much of its work comes before the point.
pub type Point = (u64, usize);

/// What an event was last recorded at.
#[derive(Clone)]
pub enum Mark {
    Points(Vec<Point>),
    Capture(u64),
}

#[derive(Clone)]
pub enum Work {
    Fill { address: u64, len: usize, byte: u8 },
    Copy { to: u64, from: u64, len: usize },
    Staged { to: u64, bytes: Vec<u8> },
    Wait(Point),
    Call(extern "C" fn(usize), usize),
    Free(u64),
    EndLaunch(u64),
}

#[derive(Default)]
pub struct Stream {
    pub device: usize,
    /// The id of its context, which is the key of that context's legacy stream.
    pub context: u64,
    /// Whether its work and the legacy stream's run in the order in which they were queued.
    pub blocking: bool,
    done: usize,
    queued: VecDeque<Work>,
    pub capture: Option<u64>,
    pub destroyed: bool,
}

impl Machine {
    pub fn add_stream(&mut self, key: u64, context: usize, blocking: bool) {
        let (device, context) = (device_of(context), self.context_id(context));
        self.streams.entry(key).or_insert(Stream {
            device,
            context,
            blocking,
            ..Stream::default()
        });
    }

    /// The key of a stream of the current context, or of another on the same device.
    pub fn stream(&mut self, handle: u64) -> u64 {
        let (context, device) = (self.current_context(), self.current());
        let key = match handle {
            0 | 1 => self.context_id(context),
            2 => per_thread_key(device),
            _ => self.stream_keys.get(&handle).copied().unwrap_or(handle),
        };
        require(handle != 2 || context == context_of(device), "stream 2 in a green context");
        self.add_stream(key, context, handle == 2);
        let stream = &self.streams[&key];
        require(stream.device == device, "a stream of another context than the current one");
        require(!stream.destroyed, "a stream that is destroyed");
        key
    }

    pub fn stream_mut(&mut self, handle: u64) -> &mut Stream {
        let key = self.stream(handle);
        self.streams.get_mut(&key).unwrap()
    }

    pub fn queue(&mut self, handle: u64, work: Work) -> Status {
        match self.stream_mut(handle).capture {
            Some(capture) => self.graphs.get_mut(&capture).unwrap().work.push(work),
            None => {
                self.polls.clear();
                self.order_with_legacy(handle);
                self.stream_mut(handle).queued.push_back(work);
            }
        }
        Ok(())
    }

    /// Puts a blocking stream behind its legacy stream, and the other way round.
    fn order_with_legacy(&mut self, handle: u64) {
        let key = self.eager_stream(handle);
        let Stream { context, blocking, .. } = self.streams[&key];
        let ends = if key == context {
            self.unfinished(|_, stream| stream.blocking && stream.context == context)
        } else if blocking {
            self.unfinished(|other, _| other == context)
        } else {
            return;
        };
        self.stream_mut(handle).queued.extend(ends.into_iter().map(Work::Wait));
    }

    /// The ends of the chosen streams that have work left, destroyed or not, oldest stream first.
    fn unfinished(&self, chosen: impl Fn(u64, &Stream) -> bool) -> Vec<Point> {
        let busy = self.streams.iter().filter(|(key, s)| !s.queued.is_empty() && chosen(**key, s));
        let mut ends: Vec<_> = busy.map(|(key, _)| self.end_of(*key)).collect();
        ends.sort();
        ends
    }

    fn set_mark(&mut self, event: u64, device: usize, mark: Mark) -> Status {
        self.polls.remove(&event);
        let previous = self.events.insert(event, (device, Some(mark)));
        require(previous.is_some_and(|(of, _)| of == device), "an event of another context");
        Ok(())
    }

    /// Records `event` behind the work of all the chosen streams of `device`.
    pub fn record_all(
        &mut self,
        event: u64,
        device: usize,
        chosen: impl Fn(&Stream) -> bool,
    ) -> Status {
        let chosen = |stream: &Stream| stream.device == device && chosen(stream);
        let breaks = self.streams.values().any(|stream| chosen(stream) && stream.capture.is_some());
        require(!breaks, "a fence on a whole context during a capture");
        self.set_mark(event, device, Mark::Points(self.unfinished(|_, stream| chosen(stream))))
    }

    fn end_of(&self, key: u64) -> Point {
        let stream = &self.streams[&key];
        (key, stream.done + stream.queued.len())
    }

    /// The points of an event that have yet to pass.
    fn points_of(&self, event: u64) -> Result<Vec<Point>, i32> {
        match &self.events[&event].1 {
            Some(Mark::Capture(id)) => {
                require(!self.captures.contains_key(id), "a look at an event of a capture");
                Err(INVALID_VALUE)
            }
            Some(Mark::Points(points)) => {
                Ok(points.iter().copied().filter(|at| self.has_passed(*at).is_err()).collect())
            }
            None => Ok(Vec::new()),
        }
    }

    fn has_passed(&self, (key, count): Point) -> Status {
        if self.streams[&key].done >= count { Ok(()) } else { Err(NOT_READY) }
    }

    fn run_to(&mut self, point: Point) {
        while self.has_passed(point).is_err() {
            let stream = self.streams.get_mut(&point.0).unwrap();
            stream.done += 1;
            let (device, work) = (stream.device, stream.queued.pop_front().unwrap());
            self.run(device, work);
        }
    }

    /// Runs work towards `point`, and says whether it got there. It stops at a host function, which
    /// may block: tests use one for work that makes no progress.
    fn run_until_stalled(&mut self, point: Point) -> bool {
        while self.has_passed(point).is_err() {
            let stream = &self.streams[&point.0];
            let next = (point.0, stream.done + 1);
            let may_run = match stream.queued[0] {
                Work::Call(..) => false,
                Work::Wait(other) => self.run_until_stalled(other),
                _ => true,
            };
            if !may_run {
                return false;
            }
            self.run_to(next);
        }
        true
    }

    fn read(&self, device: usize, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.visit(device, address, len, |piece| bytes.extend_from_slice(piece));
        bytes
    }

    fn write(&self, device: usize, address: u64, mut bytes: &[u8]) {
        self.visit(device, address, bytes.len(), |piece| {
            piece.copy_from_slice(bytes.split_off(..piece.len()).unwrap())
        });
    }

    /// Either side may be the CPU's address of pinned memory, or pageable memory.
    fn copy(&mut self, to: u64, from: u64, len: usize, stream: u64) -> Status {
        if len == 0 {
            return Ok(());
        }
        if to == 0 || from == 0 {
            return Err(INVALID_VALUE);
        }
        let (to, from) = (self.on_device(to), self.on_device(from));
        if self.region(to).is_none() {
            let key = self.eager_stream(stream);
            self.run_to(self.end_of(key));
            let bytes = self.read(self.current(), from, len);
            let target = std::ptr::with_exposed_provenance_mut::<u8>(to as usize);
            // SAFETY: it is pageable memory with room for them.
            unsafe { target.copy_from(bytes.as_ptr(), len) };
            return Ok(());
        }
        if self.region(from).is_some() {
            return self.queue(stream, Work::Copy { to, from, len });
        }
        require(from < 1 << 60, "a copy from memory that is not allocated");
        let source = std::ptr::with_exposed_provenance::<u8>(from as usize);
        // SAFETY: it is pageable memory of that length.
        let bytes = unsafe { std::slice::from_raw_parts(source, len) }.to_vec();
        self.queue(stream, Work::Staged { to, bytes })
    }

    fn run(&mut self, device: usize, work: Work) {
        match work {
            Work::Fill { address, len, byte } => self.visit(device, address, len, |p| p.fill(byte)),
            Work::Copy { to, from, len } => self.write(device, to, &self.read(device, from, len)),
            Work::Staged { to, bytes } => self.write(device, to, &bytes),
            Work::Wait(point) => self.run_to(point),
            Work::Call(function, argument) => function(argument),
            Work::EndLaunch(graph) => self.release_graph(graph),
            Work::Free(address) => {
                let origin = self.regions.remove(&address).map(|region| region.origin);
                require(matches!(origin, Some(Origin::Pool(_))), "a free of what no pool has");
            }
        }
    }

    pub fn synchronize(&mut self, device: usize) {
        let streams = self.streams.iter().filter(|(_, stream)| stream.device == device);
        for key in streams.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.run_to(self.end_of(key));
        }
    }
}

driver_calls! { machine;
    fn cuCtxSynchronize() {
        machine.synchronize(machine.current());
        Ok(())
    }

    fn cuCtxRecordEvent(context: usize, event: u64) {
        require(machine.version >= 12050, "a context fence before CUDA 12.5");
        require(context == context_of(device_of(context)), "a context that is not a primary one");
        require(!machine.dormant[device_of(context)], "a fence on a context that was reset");
        machine.record_all(event, device_of(context), |_| true)
    }

    fn cuStreamCreate(stream: &mut u64, flags: u32) {
        let key = machine.addresses(1);
        *stream = machine.free_stream_handles.pop().unwrap_or(key);
        machine.stream_keys.insert(*stream, key);
        machine.stream_mut(*stream).blocking = flags == 0;
        Ok(())
    }

    // Its work stays queued. The driver does reuse the handle, but that would hide a late use of it.
    fn cuStreamDestroy_v2(stream: u64) {
        let key = machine.stream(stream);
        machine.end_capture_of(key).into_iter().for_each(|graph| machine.release_graph(graph));
        machine.stream_mut(stream).destroyed = true;
        if machine.is("reuses-stream-handles") {
            machine.free_stream_handles.push(stream);
        }
        Ok(())
    }

    fn cuStreamGetCtx(stream: u64, context: &mut usize) {
        let Stream { device, context: id, .. } = *machine.stream_mut(stream);
        *context = machine.green_with(id).unwrap_or(context_of(device));
        Ok(())
    }

    fn cuStreamSynchronize(stream: u64) {
        let key = machine.eager_stream(stream);
        machine.run_to(machine.end_of(key));
        Ok(())
    }

    fn cuStreamQuery(stream: u64) {
        let key = machine.eager_stream(stream);
        machine.has_passed(machine.end_of(key))
    }

    fn cuStreamWaitEvent(stream: u64, event: u64, _flags: u32) {
        // An event that was never recorded stands for no work, in a capture too.
        if machine.events[&event].1.is_none() {
            machine.stream(stream);
            return Ok(());
        }
        if let Some(Mark::Capture(id)) = machine.events[&event].1
            && machine.captures.contains_key(&id)
        {
            let before = machine.stream_mut(stream).capture.replace(id);
            require(before.is_none_or(|before| before == id), "a wait between two captures");
            return Ok(());
        }
        machine.eager_stream(stream);
        let pending = machine.points_of(event)?;
        pending.into_iter().try_for_each(|point| machine.queue(stream, Work::Wait(point)))
    }

    fn cuEventCreate(event: &mut u64, _flags: u32) {
        *event = machine.addresses(1);
        let context = machine.current_context();
        machine.event_contexts.insert(*event, context);
        machine.events.insert(*event, (machine.current(), None));
        Ok(())
    }

    fn cuEventDestroy_v2(event: u64) {
        machine.event_contexts.remove(&event);
        require(machine.events.remove(&event).is_some(), "no such event");
        Ok(())
    }

    fn cuEventRecord(event: u64, stream: u64) {
        let (key, device) = (machine.stream(stream), machine.current());
        if machine.streams[&key].context != device as u64 && machine.is("green-refuses-events") {
            return Err(INVALID_HANDLE);
        }
        let mark = machine.streams[&key].capture.map_or_else(
            || {
                machine.order_with_legacy(stream);
                Mark::Points(vec![machine.end_of(key)])
            },
            Mark::Capture,
        );
        machine.set_mark(event, device, mark)
    }

    fn cuEventQuery(event: u64) {
        let points = machine.points_of(event)?;
        let polls = machine.polls.entry(event).or_default();
        *polls += 1;
        let is_wait = *polls >= POLLS_TO_WAIT;
        let has_passed = points.into_iter().all(|at| is_wait && machine.run_until_stalled(at));
        if has_passed { Ok(()) } else { Err(NOT_READY) }
    }

    fn cuEventSynchronize(event: u64) {
        machine.points_of(event)?.into_iter().for_each(|point| machine.run_to(point));
        Ok(())
    }

    fn cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: u64) {
        machine.queue(stream, Work::Fill { address, len, byte })
    }

    fn cuMemcpyAsync(to: u64, from: u64, len: usize, stream: u64) {
        machine.copy(to, from, len, stream)
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, stream: u64) {
        machine.copy(to, from, len, stream)
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: usize, stream: u64) {
        machine.copy(to, from, len, stream)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: u64) {
        machine.copy(to, from, len, stream)
    }

    // For programs that link the library.
    fn cuMemcpyPeerAsync(
        _to: u64, _to_context: usize, _from: u64, _from_context: usize, _len: usize, _stream: u64
    ) {
        Err(NOT_SUPPORTED)
    }

    fn cuMemcpy(to: *mut u8, from: u64, len: usize) {
        let bytes = machine.read(machine.current(), from, len);
        // SAFETY: the caller has room for them.
        unsafe { to.copy_from(bytes.as_ptr(), len) };
        Ok(())
    }

    fn cuLaunchHostFunc(stream: u64, function: extern "C" fn(usize), argument: usize) {
        machine.queue(stream, Work::Call(function, argument))
    }

    fn cuModuleLoadData(module: &mut u64, _image: *const u8) {
        *module = 1;
        Ok(())
    }

    fn cuModuleUnload(module: u64) {
        require(module == 1, "no such module");
        Ok(())
    }

    // The kernels are the tests' `slow_fill(address, len, word, time)` and `fault()`.
    fn cuModuleGetFunction(function: &mut u64, _module: u64, name: *const std::ffi::c_char) {
        // SAFETY: the name ends in a null.
        let name = unsafe { CStr::from_ptr(name) };
        let kernels = [c"slow_fill", c"fault"];
        *function = kernels.iter().position(|known| *known == name).ok_or(500)? as u64;
        Ok(())
    }

    fn cuLaunchKernel(
        function: u64, _x: u32, _y: u32, _z: u32, _tx: u32, _ty: u32, _tz: u32, _shared: u32,
        stream: u64, arguments: &[&u64; 4], _extra: usize
    ) {
        machine.lost = function == 1;
        let [&address, &len, &word, _] = *arguments;
        machine.queue(stream, Work::Fill { address, len: len as usize, byte: word as u8 })
    }
}
