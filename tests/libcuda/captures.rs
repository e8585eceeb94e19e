//! Graph captures, all in global mode. What would break one on an H100 aborts the process.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::machine::{MACHINE, Machine, Status, require};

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

thread_local!(static MODE: Cell<i32> = const { Cell::new(0) });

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

    fn capture_info(&mut self, stream: u64, status: &mut i32, id: &mut u64) -> Status {
        let key = self.stream(stream);
        let capture = self.streams[&key].capture;
        (*status, *id) = (capture.is_some().into(), capture.unwrap_or(0));
        if self.depends_on_capture(key) { Err(CAPTURE_IMPLICIT) } else { Ok(()) }
    }

    /// Ends the capture that began on the stream with this key, if one did, and gives its graph.
    pub fn end_capture_of(&mut self, key: u64) -> Option<u64> {
        let graph = self.streams[&key].capture.filter(|id| self.captures[id] == key)?;
        for stream in self.streams.values_mut() {
            stream.capture.take_if(|id| *id == graph);
        }
        self.captures.remove(&graph);
        Some(graph)
    }
}

/// The real driver crashes if a capture ends during some calls of other threads. With the word
/// `slow-capture-calls` those take long enough for such an end to be caught.
pub fn linger_in(call: &str) {
    static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
    match call {
        "cuStreamEndCapture" => {
            require(UNDER_WAY.load(Ordering::SeqCst) == 0, "a capture ends during a call on it");
        }
        "cuStreamGetCaptureInfo" | "cuEventRecord" if *IS_SLOW => {
            UNDER_WAY.fetch_add(1, Ordering::SeqCst);
            std::thread::sleep(Duration::from_micros(200));
            UNDER_WAY.fetch_sub(1, Ordering::SeqCst);
        }
        _ => {}
    }
}

static IS_SLOW: LazyLock<bool> = LazyLock::new(|| MACHINE.lock().unwrap().is("slow-capture-calls"));

driver_calls! { machine;
    fn cuThreadExchangeStreamCaptureMode(mode: &mut i32) {
        *mode = MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamBeginCapture_v2(stream: u64, _mode: i32) {
        let (id, key) = (machine.addresses(1), machine.stream(stream));
        machine.captures.insert(id, key);
        machine.retain_graph(id);
        machine.stream_mut(stream).capture = Some(id);
        Ok(())
    }

    fn cuStreamIsCapturing(stream: u64, status: &mut i32) {
        let key = machine.stream(stream);
        *status = machine.streams[&key].capture.is_some().into();
        if machine.depends_on_capture(key) { Err(CAPTURE_IMPLICIT) } else { Ok(()) }
    }

    fn cuStreamGetCaptureInfo(stream: u64, status: &mut i32, id: &mut u64) {
        machine.capture_info(stream, status, id)
    }

    fn cuStreamGetCaptureInfo_v2(
        stream: u64, status: &mut i32, id: &mut u64, graph: &mut u64, _nodes: usize, _count: usize
    ) {
        machine.capture_info(stream, status, id).map(|()| *graph = *id)
    }

    fn cuStreamEndCapture(stream: u64, graph: &mut u64) {
        let key = machine.stream(stream);
        *graph = machine.end_capture_of(key).unwrap();
        Ok(())
    }
}
