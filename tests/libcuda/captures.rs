//! Graph captures, all in global mode. What would break one on an H100 aborts the process.

use std::cell::Cell;

use crate::machine::{Machine, require};

const RELAXED: i32 = 2;
const CAPTURE_IMPLICIT: i32 = 906;

/// These break every capture, unless their thread is in relaxed mode.
const UNSAFE_CALLS: [&str; 10] = [
    "cuEventQuery",
    "cuEventSynchronize",
    "cuMemAdvise",
    "cuMemAlloc_v2",
    "cuMemAllocManaged",
    "cuMemFree_v2",
    "cuMemFreeHost",
    "cuMemHostAlloc",
    "cuStreamQuery",
    "cuStreamSynchronize",
];

thread_local! {
    static MODE: Cell<i32> = const { Cell::new(0) };
    /// The capture that this thread began last.
    static BEGUN: Cell<u64> = const { Cell::new(0) };
}

impl Machine {
    pub fn check_capture_mode(&self, call: &str) {
        let is_unsafe = UNSAFE_CALLS.contains(&call) && MODE.get() != RELAXED;
        let breaks = !self.captures.is_empty() && (is_unsafe || call == "cuCtxSynchronize");
        require(!breaks, &format!("{call} during a capture"));
    }

    /// A stream-ordered allocation or free is such a call too, unless it is captured itself.
    pub fn check_uncaptured_pool_call(&self) {
        let is_safe = self.captures.is_empty() || MODE.get() == RELAXED;
        require(is_safe, "a stream-ordered allocation or free beside a capture");
    }

    /// Whether `key` is a legacy stream that would have to wait for a stream that is capturing.
    pub fn depends_on_capture(&self, key: u64) -> bool {
        let mut capturing = self.streams.values().filter(|stream| stream.capture.is_some());
        capturing.any(|stream| stream.blocking && stream.context == key)
    }

    /// The key of a stream that a call cannot be captured on.
    pub fn eager_stream(&mut self, handle: u64) -> u64 {
        let key = self.stream(handle);
        let breaks = self.streams[&key].capture.is_some() || self.depends_on_capture(key);
        require(!breaks, "a call on a stream that breaks a capture");
        key
    }
}

driver_calls! { machine;
    fn cuThreadExchangeStreamCaptureMode(mode: &mut i32) {
        *mode = MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamBeginCapture_v2(stream: u64, _mode: i32) {
        let id = machine.addresses(1);
        BEGUN.set(id);
        machine.captures.insert(id, Vec::new());
        machine.stream_mut(stream).capture = Some(id);
        Ok(())
    }

    fn cuStreamIsCapturing(stream: u64, status: &mut i32) {
        let key = machine.stream(stream);
        *status = machine.streams[&key].capture.is_some().into();
        if machine.depends_on_capture(key) { Err(CAPTURE_IMPLICIT) } else { Ok(()) }
    }

    fn cuStreamGetCaptureInfo(stream: u64, status: &mut i32, id: &mut u64) {
        let key = machine.stream(stream);
        let capture = machine.streams[&key].capture;
        (*status, *id) = (capture.is_some().into(), capture.unwrap_or(0));
        // The real driver crashes if the capture ends during this.
        if capture.is_some_and(|capture| capture != BEGUN.get()) {
            machine.count("id of another thread's capture");
        }
        if machine.depends_on_capture(key) { Err(CAPTURE_IMPLICIT) } else { Ok(()) }
    }

    fn cuStreamEndCapture(stream: u64, graph: &mut u64) {
        *graph = machine.stream_mut(stream).capture.unwrap();
        for stream in machine.streams.values_mut() {
            stream.capture.take_if(|id| id == graph);
        }
        let work = machine.captures.remove(graph).unwrap();
        machine.graphs.insert(*graph, work);
        Ok(())
    }

    fn cuGraphInstantiateWithFlags(runnable: &mut u64, graph: u64, _flags: u64) {
        *runnable = graph;
        Ok(())
    }

    fn cuGraphDestroy(graph: u64) {
        require(machine.graphs.contains_key(&graph), "no such graph");
        Ok(())
    }

    fn cuGraphExecDestroy(runnable: u64) {
        require(machine.graphs.remove(&runnable).is_some(), "no such graph");
        Ok(())
    }

    fn cuGraphLaunch(graph: u64, stream: u64) {
        machine.graphs[&graph].clone().into_iter().try_for_each(|work| machine.queue(stream, work))
    }
}
