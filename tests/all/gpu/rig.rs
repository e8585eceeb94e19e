//! A GPU to one test at a time, and work to queue on it.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pagepool::backing::cuda::cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::{Backing, Buffer, Pool};

/// Writes `value` to each 32-bit word of a range, over and over, for `ns` nanoseconds.
pub const SLOW_FILL: &CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry slow_fill(.param .u64 p_base, .param .u64 p_bytes, .param .u64 p_value, .param .u64 p_ns)
{
    .reg .pred p;
    .reg .u32 block, thread;
    .reg .u64 base, bytes, value, until, now, first, offset, at;
    ld.param.u64 base, [p_base];
    ld.param.u64 bytes, [p_bytes];
    ld.param.u64 value, [p_value];
    ld.param.u64 until, [p_ns];
    mov.u64 now, %globaltimer;
    add.u64 until, until, now;
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 thread, block, 256, thread;
    mul.wide.u32 first, thread, 4;
PASS:
    mov.u64 offset, first;
WORD:
    add.u64 at, base, offset;
    st.volatile.global.u32 [at], value;
    add.u64 offset, offset, 65536;
    setp.lt.u64 p, offset, bytes;
    @p bra WORD;
    mov.u64 now, %globaltimer;
    setp.lt.u64 p, now, until;
    @p bra PASS;
    ret;
}";

pub const LONG: Duration = Duration::from_millis(500);

pub struct Gpu {
    pub device: Cuda,
    slow_fill: sys::CUfunction,
    _turn: MutexGuard<'static, ()>,
}

// SAFETY: any thread may launch a function, and the guard is only held.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// Fails the test if there is no GPU.
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let device = Cuda::new(0).unwrap();
        device.context().bind_to_thread().unwrap();
        let slow_fill = function(SLOW_FILL, c"slow_fill");
        Self { device, slow_fill, _turn: turn }
    }

    pub fn pool(&self, settings: &str) -> Pool<Cuda> {
        crate::support::pool_on(self.device.clone(), settings)
    }

    pub fn open(&self, options: CudaOptions) -> Cuda {
        options.on_context(self.device.context().clone()).unwrap()
    }

    pub fn queue(&self) -> Arc<CudaStream> {
        self.device.context().new_stream().unwrap()
    }

    /// A stream that the legacy stream waits for, as the runtime's are by default.
    pub fn blocking_queue(&self) -> Arc<CudaStream> {
        let stream = result::stream::create(result::stream::StreamKind::Default).unwrap();
        // SAFETY: the stream is never destroyed.
        unsafe { self.device.context().wrap_borrowed_stream(stream) }
    }

    /// A context that is not the primary one, and is current. cudarc offers this call only when
    /// built for some CUDA versions.
    pub fn second_context(&self) -> Arc<CudaContext> {
        type Create =
            unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
        let (mut context, device) = (ptr::null_mut(), self.device.context().cu_device());
        // SAFETY: that is the call's signature, and nothing else owns the new context.
        unsafe {
            let create = sys::culib().get::<Create>(b"cuCtxCreate_v2").unwrap();
            create(&mut context, 0, device).result().unwrap();
            CudaContext::from_raw_context(0, device, context).unwrap()
        }
    }

    pub fn slow_fill(&self, queue: &CudaStream, memory: impl Memory, byte: u8, time: Duration) {
        let (address, bytes) = memory.extent();
        assert!(bytes >= 65536 && bytes.is_multiple_of(4));
        let word = u32::from_ne_bytes([byte; 4]).into();
        let arguments = [address, bytes as u64, word, time.as_nanos() as u64];
        // SAFETY: the arguments are the kernel's, and the memory has a word for each thread.
        unsafe { launch(self.slow_fill, queue, arguments) };
    }
}

/// Live memory: a buffer, or an address and a length.
pub trait Memory {
    fn extent(self) -> (u64, usize);
}

impl<B: Backing> Memory for &Buffer<B> {
    fn extent(self) -> (u64, usize) {
        (self.address(), self.len())
    }
}

impl Memory for (u64, usize) {
    fn extent(self) -> (u64, usize) {
        self
    }
}

pub fn fill(queue: &CudaStream, memory: impl Memory, byte: u8) {
    let (address, bytes) = memory.extent();
    // SAFETY: the memory is live.
    unsafe { result::memset_d8_async(address, byte, bytes, queue.cu_stream()) }.unwrap();
}

pub fn copy(queue: &CudaStream, from: impl Memory, to: impl Memory) {
    let ((from, bytes), (to, room)) = (from.extent(), to.extent());
    assert_eq!(bytes, room);
    // SAFETY: both are live, and of this length.
    unsafe { sys::cuMemcpyAsync(to, from, bytes, queue.cu_stream()) }.result().unwrap();
}

pub struct Graph(sys::CUgraphExec);

impl Graph {
    pub fn launch(&self, on: &CudaStream) {
        // SAFETY: both are live, and tests launch a graph only while its memory is allocated.
        unsafe { sys::cuGraphLaunch(self.0, on.cu_stream()) }.result().unwrap();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets its launches finish.
        relaxed(|| unsafe { sys::cuGraphExecDestroy(self.0) });
    }
}

/// Captures `work` in global mode, the strictest. It fails if something broke the capture.
pub fn capture(queue: &CudaStream, work: impl FnOnce()) -> Result<Graph, DriverError> {
    let (mut graph, mut runnable, stream) = (ptr::null_mut(), ptr::null_mut(), queue.cu_stream());
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    // SAFETY: the stream is live, and the outputs are valid for writes.
    unsafe {
        sys::cuStreamBeginCapture_v2(stream, mode).result()?;
        work();
        sys::cuStreamEndCapture(stream, &mut graph).result()?;
        relaxed(|| sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0)).result()?;
        relaxed(|| sys::cuGraphDestroy(graph)).result()?;
    }
    Ok(Graph(runnable))
}

/// For a test's own calls, while another of its threads may be capturing.
pub fn relaxed<T>(calls: impl FnOnce() -> T) -> T {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is valid for a read and a write.
    let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    exchange().result().unwrap();
    let result = calls();
    exchange().result().unwrap();
    result
}

pub fn function(ptx: &CStr, name: &CStr) -> sys::CUfunction {
    // SAFETY: the text is valid PTX, and the module is never unloaded.
    unsafe {
        let module = result::module::load_data(ptx.as_ptr().cast()).unwrap();
        result::module::get_function(module, name.into()).unwrap()
    }
}

/// # Safety
///
/// The arguments are the kernel's, and with 64 blocks of 256 threads it stays within live memory.
pub unsafe fn launch(kernel: sys::CUfunction, queue: &CudaStream, mut arguments: [u64; 4]) {
    let mut pointers = arguments.each_mut().map(|value| ptr::from_mut(value).cast());
    let (grid, block, stream) = ((64, 1, 1), (256, 1, 1), queue.cu_stream());
    // SAFETY: the caller's promise is passed on.
    unsafe { result::launch_kernel(kernel, grid, block, 0, stream, &mut pointers) }.unwrap();
}

/// Waits for the device, and says whether every byte of the buffer is `byte`.
pub fn holds(buffer: &Buffer<impl Backing>, byte: u8) -> bool {
    result::ctx::synchronize().unwrap();
    let mut contents = vec![0_u8; buffer.len()];
    // SAFETY: the buffer is live, and as long as `contents`.
    unsafe {
        sys::cuMemcpy(
            contents.as_mut_ptr().expose_provenance() as u64,
            buffer.address(),
            buffer.len(),
        )
    }
    .result()
    .unwrap();
    contents == vec![byte; buffer.len()]
}

pub fn is_busy(queue: &CudaStream) -> bool {
    // SAFETY: the stream is live.
    unsafe { sys::cuStreamQuery(queue.cu_stream()) == sys::CUresult::CUDA_ERROR_NOT_READY }
}

/// Holds a stream up until the returned function is called or dropped.
pub fn stall(queue: &CudaStream) -> impl FnOnce() + use<> {
    unsafe extern "C" fn block(receiver: *mut c_void) {
        // SAFETY: this is the box made below, and the driver calls the function once.
        let receiver = unsafe { Box::from_raw(receiver.cast::<Receiver<()>>()) };
        // Should a test deadlock on its own stall, it fails rather than hangs.
        let _ = receiver.recv_timeout(Duration::from_secs(20));
    }
    let (sender, receiver) = mpsc::channel::<()>();
    let receiver = Box::into_raw(Box::new(receiver)).cast();
    // SAFETY: the stream is live, and `block` makes no CUDA call.
    unsafe { sys::cuLaunchHostFunc(queue.cu_stream(), Some(block), receiver) }.result().unwrap();
    move || drop(sender)
}
