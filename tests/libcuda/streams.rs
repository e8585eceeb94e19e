//! Streams, events and graphs. Work runs only when something waits for it.

use std::collections::VecDeque;
use std::ffi::CStr;

use crate::machine::{Machine, Status, require};
use crate::memory::Origin;

const NOT_READY: i32 = 600;

/// A stream, and how much of its work comes before the point.
pub type Point = (u64, usize);

#[derive(Clone)]
pub enum Work {
    Fill { address: u64, len: usize, byte: u8 },
    Copy { to: u64, from: u64, len: usize },
    Wait(Point),
    Call(extern "C" fn(usize), usize),
    Free(u64),
}

#[derive(Default)]
pub struct Stream {
    device: usize,
    done: usize,
    queued: VecDeque<Work>,
    capture: Option<Vec<Work>>,
}

impl Machine {
    /// The key of a stream of the current context. Each context has one default stream.
    pub fn stream(&mut self, handle: u64) -> u64 {
        let device = self.current();
        let key = if handle <= 2 { device as u64 } else { handle };
        let stream = self.streams.entry(key).or_insert(Stream { device, ..Stream::default() });
        require(stream.device == device, "a stream of another context than the current one");
        key
    }

    fn stream_mut(&mut self, handle: u64) -> &mut Stream {
        let key = self.stream(handle);
        self.streams.get_mut(&key).unwrap()
    }

    pub fn queue(&mut self, handle: u64, work: Work) -> Status {
        match self.stream_mut(handle) {
            Stream { capture: Some(graph), .. } => graph.push(work),
            Stream { queued, .. } => queued.push_back(work),
        }
        Ok(())
    }

    fn end_of(&self, key: u64) -> Point {
        let stream = &self.streams[&key];
        require(stream.capture.is_none(), "a wait or a fence that breaks a capture");
        (key, stream.done + stream.queued.len())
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

    fn read(&self, device: usize, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.visit(device, address, len, |piece| bytes.extend_from_slice(piece));
        bytes
    }

    fn run(&mut self, device: usize, work: Work) {
        match work {
            Work::Fill { address, len, byte } => self.visit(device, address, len, |p| p.fill(byte)),
            Work::Copy { to, from, len } => {
                let bytes = self.read(device, from, len);
                let mut rest = &bytes[..];
                self.visit(device, to, len, |p| {
                    p.copy_from_slice(rest.split_off(..p.len()).unwrap())
                });
            }
            Work::Wait(point) => self.run_to(point),
            Work::Call(function, argument) => function(argument),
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

    fn cuStreamCreate(stream: &mut u64, _flags: u32) {
        *stream = machine.addresses(1);
        machine.stream(*stream);
        Ok(())
    }

    // Its work stays queued.
    fn cuStreamDestroy_v2(stream: u64) {
        machine.stream(stream);
        Ok(())
    }

    fn cuStreamSynchronize(stream: u64) {
        let key = machine.stream(stream);
        machine.run_to(machine.end_of(key));
        Ok(())
    }

    fn cuStreamQuery(stream: u64) {
        let key = machine.stream(stream);
        machine.has_passed(machine.end_of(key))
    }

    fn cuStreamWaitEvent(stream: u64, event: u64, _flags: u32) {
        let pending = machine.events[&event].1.filter(|point| machine.has_passed(*point).is_err());
        pending.map_or(Ok(()), |point| machine.queue(stream, Work::Wait(point)))
    }

    fn cuEventCreate(event: &mut u64, _flags: u32) {
        *event = machine.addresses(1);
        machine.events.insert(*event, (machine.current(), None));
        Ok(())
    }

    fn cuEventDestroy_v2(event: u64) {
        require(machine.events.remove(&event).is_some(), "no such event");
        Ok(())
    }

    fn cuEventRecord(event: u64, stream: u64) {
        let (key, device) = (machine.stream(stream), machine.current());
        let previous = machine.events.insert(event, (device, Some(machine.end_of(key))));
        require(previous.is_some_and(|(of, _)| of == device), "an event of another context");
        Ok(())
    }

    fn cuEventQuery(event: u64) {
        machine.events[&event].1.map_or(Ok(()), |point| machine.has_passed(point))
    }

    fn cuEventSynchronize(event: u64) {
        machine.events[&event].1.into_iter().for_each(|point| machine.run_to(point));
        Ok(())
    }

    fn cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: u64) {
        machine.queue(stream, Work::Fill { address, len, byte })
    }

    fn cuMemcpyAsync(to: u64, from: u64, len: usize, stream: u64) {
        machine.queue(stream, Work::Copy { to, from, len })
    }

    fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, len: usize) {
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

    // The one kernel is the tests' `slow_fill(address, len, word, time)`.
    fn cuModuleGetFunction(function: &mut u64, _module: u64, name: *const std::ffi::c_char) {
        *function = 1;
        // SAFETY: the name ends in a null.
        if unsafe { CStr::from_ptr(name) } == c"slow_fill" { Ok(()) } else { Err(500) }
    }

    fn cuLaunchKernel(
        _function: u64, _x: u32, _y: u32, _z: u32, _tx: u32, _ty: u32, _tz: u32, _shared: u32,
        stream: u64, arguments: &[&u64; 4], _extra: usize
    ) {
        let [&address, &len, &word, _] = *arguments;
        machine.queue(stream, Work::Fill { address, len: len as usize, byte: word as u8 })
    }

    fn cuStreamBeginCapture_v2(stream: u64, _mode: i32) {
        machine.stream_mut(stream).capture = Some(Vec::new());
        Ok(())
    }

    fn cuStreamIsCapturing(stream: u64, status: &mut i32) {
        *status = machine.stream_mut(stream).capture.is_some().into();
        Ok(())
    }

    fn cuStreamEndCapture(stream: u64, graph: &mut u64) {
        let work = machine.stream_mut(stream).capture.take().unwrap();
        *graph = machine.addresses(1);
        machine.graphs.insert(*graph, work);
        Ok(())
    }

    fn cuGraphInstantiateWithFlags(runnable: &mut u64, graph: u64, _flags: u64) {
        *runnable = graph;
        Ok(())
    }

    fn cuGraphLaunch(graph: u64, stream: u64) {
        machine.graphs[&graph].clone().into_iter().try_for_each(|work| machine.queue(stream, work))
    }
}
