//! Typed buffers and their views in cudarc's copies, launches and libraries.

use std::ops::Bound;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pagepool::backing::cuda::cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use pagepool::backing::cuda::cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use pagepool::backing::cuda::cudarc::driver::{
    CudaFunction, CudaSlice, CudaStream, DeviceRepr, DeviceSlice, DriverError, LaunchArgs,
    LaunchConfig, PushKernelArg, ValidAsZeroBits,
};
use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::{Error, HostBuffer, Pool, Stream, TypedBuffer};

use super::memory::setups;
use super::rig::{Gpu, LONG, SLOW_FILL, fill, holds};
use super::take;
use crate::support::{KIB, MIB, pool_on};

on_gpu_and_stand_in!(
    every_kind_of_memory_holds_zeros_and_values,
    views_copy_just_their_elements,
    odd_sizes_and_types_work_or_give_errors,
    a_plain_buffer_becomes_typed_and_plain_again,
    kernels_take_buffers_and_views,
    a_plain_argument_fails_a_launch_on_another_stream,
    a_lent_slice_is_the_same_memory_and_survives_a_panic,
    a_host_buffer_is_either_end_of_a_copy
);

/// The least that the rig's kernel fills.
pub const SIZE: usize = 64 * KIB;

/// A pool of device memory, with one stream.
pub struct Bench {
    pub pool: Pool<Cuda>,
    pub queue: Arc<CudaStream>,
    pub stream: Stream<Cuda>,
}

impl Bench {
    pub fn new(gpu: &Gpu, settings: &str) -> Self {
        let (pool, queue) = (gpu.pool(settings), gpu.queue());
        Self { stream: pool.stream(&queue).unwrap(), pool, queue }
    }

    pub fn of<T: DeviceRepr>(&self, values: &[T]) -> TypedBuffer<T> {
        TypedBuffer::from_slice(&self.pool, values, &self.stream).unwrap()
    }

    pub fn zeros<T: DeviceRepr + ValidAsZeroBits>(&self, len: usize) -> TypedBuffer<T> {
        TypedBuffer::zeroed(&self.pool, len, &self.stream).unwrap()
    }
}

/// The rig's kernel, through cudarc.
pub fn fill_kernel(gpu: &Gpu) -> CudaFunction {
    let module = gpu.device.context().load_module(SLOW_FILL.to_str().unwrap().into()).unwrap();
    module.load_function("slow_fill").unwrap()
}

/// Has that kernel set the `SIZE` bytes of `target` to `byte`.
pub fn launch_fill<'a, A>(
    queue: &'a CudaStream,
    kernel: &'a CudaFunction,
    target: A,
    byte: u8,
) -> Result<(), DriverError>
where
    LaunchArgs<'a>: PushKernelArg<A>,
{
    static WORDS: [u64; 3] = [0, 0x0101_0101, 0x0202_0202];
    let shape = LaunchConfig { grid_dim: (64, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
    let mut launch = queue.launch_builder(kernel);
    launch.arg(target);
    for number in [&(SIZE as u64), &WORDS[usize::from(byte)], &0] {
        PushKernelArg::<&u64>::arg(&mut launch, number);
    }
    // SAFETY: the arguments are the kernel's, and the target has a word for each thread.
    unsafe { launch.launch(shape) }.map(drop)
}

fn every_kind_of_memory_holds_zeros_and_values(gpu: &Gpu) {
    let (queue, values) = (gpu.queue(), (0..1000).collect::<Vec<u32>>());
    for (backing, source) in setups(gpu) {
        let pool = pool_on(backing, source);
        let stream = pool.stream(&queue).unwrap();
        let dirty = TypedBuffer::from_slice(&pool, &values, &stream).unwrap();
        assert_eq!(dirty.to_vec().unwrap(), values);
        let address = dirty.address();
        drop(dirty);
        queue.synchronize().unwrap();
        let zeros = TypedBuffer::<u32>::zeroed(&pool, 1000, &stream).unwrap();
        assert_eq!((zeros.address(), zeros.len(), zeros.num_bytes()), (address, 1000, 4000));
        assert_eq!(zeros.to_vec().unwrap(), [0; 1000]);
    }
}

fn views_copy_just_their_elements(gpu: &Gpu) {
    let bench = Bench::new(gpu, "");
    let (queue, from, mut to) = (&bench.queue, bench.of(&[1_u16, 2, 3, 4, 5]), bench.of(&[9; 6]));
    let inner = from.slice(1..).unwrap().slice(1..=2).unwrap();
    assert_eq!(queue.clone_dtoh(&inner).unwrap(), [3, 4]);
    let (mut front, mut back) = to.split_at_mut(2).unwrap();
    queue.memcpy_dtod(&inner, &mut back.slice_mut(1..3).unwrap()).unwrap();
    queue.memcpy_htod(&[7_u16], &mut front).unwrap();
    queue.memset_zeros(&mut back.slice_mut(3..).unwrap()).unwrap();
    assert_eq!(back.to_vec().unwrap(), [9, 3, 4, 0]);
    assert_eq!(to.to_vec().unwrap(), [7, 9, 9, 3, 4, 0]);

    let (all, none) = from.split_at(5).unwrap();
    assert!(all.len() == 5 && none.is_empty() && none.to_vec().unwrap().is_empty());
    let refusal = inner.slice(1..3).unwrap_err().to_string();
    assert_eq!(refusal, "1..3 is no range within 2 elements");
    let (after, before) = (Bound::Excluded, Bound::Excluded(2));
    let wrong = [(after(3), before), (after(usize::MAX), Bound::Unbounded)];
    let wrong = wrong.into_iter().chain([(Bound::Unbounded, Bound::Included(usize::MAX))]);
    for range in wrong {
        assert!(matches!(from.slice(range), Err(Error::OutOfRange { len: 5, .. })));
    }
    assert!(from.split_at(6).is_err() && to.split_at_mut(7).is_err());
}

fn odd_sizes_and_types_work_or_give_errors(gpu: &Gpu) {
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(C, align(1024))]
    struct Tile(u8);
    // SAFETY: it is plain data.
    unsafe impl DeviceRepr for Tile {}

    let (bench, other) = (Bench::new(gpu, ""), gpu.queue());
    let Bench { pool, stream, .. } = &bench;
    let mut empty = bench.zeros::<f32>(0);
    other.memcpy_dtod(&bench.of::<f32>(&[]), &mut empty).unwrap();
    assert!(empty.to_vec().unwrap().is_empty() && empty.lend(CudaSlice::is_empty).unwrap());
    let weightless = bench.zeros::<[u8; 0]>(usize::MAX);
    assert_eq!(weightless.slice(usize::MAX - 3..).unwrap().to_vec().unwrap().len(), 3);
    assert_eq!(pool.stats().total.reserved.peak, 0);

    for len in [usize::MAX, usize::MAX / 8 + 2] {
        let refused = TypedBuffer::<u64>::zeroed(pool, len, stream);
        assert!(matches!(refused, Err(Error::OutOfMemory(_))));
    }
    let refused = TypedBuffer::from_slice(pool, &[Tile(1)], stream);
    assert!(matches!(refused, Err(Error::Alignment { needs: 1024, .. })));
    let aligned = Bench::new(gpu, "alignment=1024");
    let tiles = [aligned.of(&[Tile(1)]), aligned.of(&[Tile(2)])];
    assert!(tiles.iter().all(|tile| tile.address().is_multiple_of(1024)));
    assert_eq!(tiles[1].to_vec().unwrap(), [Tile(2)]);

    let foreign = TypedBuffer::<u8>::zeroed(pool, 1, &aligned.stream);
    assert!(matches!(foreign, Err(Error::ForeignStream)));
    assert!(matches!(tiles[0].read_on(stream), Err(Error::ForeignStream)));
}

fn a_plain_buffer_becomes_typed_and_plain_again(gpu: &Gpu) {
    let (Bench { pool, queue, .. }, other) = (Bench::new(gpu, ""), gpu.queue());
    let (plain, busywork) = (take(&pool, &queue, 6), take(&pool, &queue, MIB));
    fill(&queue, &plain, 0);
    other.join(&queue).unwrap();
    gpu.slow_fill(&other, &busywork, 0, LONG / 4);
    fill(&other, &plain, 1);
    plain.use_on(&pool.stream(&other).unwrap()).unwrap();
    // SAFETY: any bits make these types.
    let typed = unsafe {
        let (error, plain) = TypedBuffer::<u32>::from_buffer(plain).unwrap_err();
        assert!(matches!(error, Error::SliceType { bytes: 6, .. }));
        let (_, plain) = TypedBuffer::<[u8; 0]>::from_buffer(plain).unwrap_err();
        TypedBuffer::<u16>::from_buffer(plain).unwrap()
    };
    assert_eq!(typed.to_vec().unwrap(), [0x0101; 3]);
    let plain = typed.into_buffer().unwrap();
    assert!(plain.len() == 6 && holds(&plain, 1));
}

fn kernels_take_buffers_and_views(gpu: &Gpu) {
    let (bench, kernel, other) = (Bench::new(gpu, ""), fill_kernel(gpu), gpu.queue());
    let (mut buffer, on_other) = (bench.zeros::<u8>(4 * SIZE), bench.pool.stream(&other).unwrap());
    launch_fill(&bench.queue, &kernel, &mut buffer, 1).unwrap();
    let mut rest = buffer.slice_mut(SIZE..).unwrap();
    let (mut front, mut back) = rest.split_at_mut(2 * SIZE).unwrap();
    launch_fill(&bench.queue, &kernel, &mut front, 2).unwrap();
    launch_fill(&other, &kernel, back.write_on(&on_other).unwrap(), 1).unwrap();
    assert!(buffer.to_vec().unwrap() == [1, 2, 0, 1].map(|byte| vec![byte; SIZE]).concat());
}

/// It fails if cudarc changes the text by which the mistake is seen.
fn a_plain_argument_fails_a_launch_on_another_stream(gpu: &Gpu) {
    let (bench, kernel, context) = (Bench::new(gpu, ""), fill_kernel(gpu), gpu.device.context());
    let mut buffer = bench.zeros::<u8>(SIZE);
    for other in [gpu.queue(), context.default_stream(), context.per_thread_stream()] {
        assert!(launch_fill(&other, &kernel, &mut buffer, 1).is_err());
        assert!(launch_fill(&other, &kernel, &buffer.slice(..).unwrap(), 1).is_err());
        let stream = bench.pool.stream(&other).unwrap();
        let mut own = TypedBuffer::<u8>::zeroed(&bench.pool, SIZE, &stream).unwrap();
        launch_fill(&other, &kernel, &mut own, 2).unwrap();
        assert!(own.to_vec().unwrap() == [2; SIZE]);
    }
    assert!(buffer.to_vec().unwrap() == [0; SIZE]);
}

fn a_lent_slice_is_the_same_memory_and_survives_a_panic(gpu: &Gpu) {
    let bench = Bench::new(gpu, "");
    let (queue, mut buffer) = (&bench.queue, bench.of(&[1_i32, 2, 3]));
    let holders = Arc::strong_count(queue);
    let read = |slice: &CudaSlice<i32>| slice.stream().clone_dtoh(slice).unwrap();
    assert_eq!(buffer.slice(1..).unwrap().lend(read).unwrap(), [2, 3]);
    // SAFETY: the slice stays in its place.
    unsafe { buffer.lend_mut(|slice| queue.memcpy_htod(&[7], slice)) }.unwrap().unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| buffer.lend(|_| panic!("in a loan")))).is_err());

    // cudarc would have recorded its failure to free the memory.
    queue.synchronize().unwrap();
    assert_eq!((buffer.to_vec().unwrap(), Arc::strong_count(queue)), (vec![7, 2, 3], holders));
}

fn a_host_buffer_is_either_end_of_a_copy(gpu: &Gpu) {
    let (bench, stranger) = (Bench::new(gpu, ""), gpu.queue());
    for options in [CudaOptions::pinned(), CudaOptions::pinned().write_combined(true)] {
        let pinned = pool_on(gpu.open(options), "");
        let stream = pinned.stream(&bench.queue).unwrap();
        for queue in [&bench.queue, &stranger] {
            let mut host = HostBuffer::from_slice(&pinned, &[1.0_f32, 2.0], &stream).unwrap();
            let mut device = bench.zeros::<f32>(3);
            queue.memcpy_htod(&host, &mut device).unwrap();
            queue.memcpy_dtoh(&device.slice(1..).unwrap(), &mut host).unwrap();
            assert_eq!(host.to_vec::<f32>(..).unwrap(), [2.0, 0.0]);

            let (mut ragged, before) =
                (HostBuffer::zeroed(&pinned, 5, &stream).unwrap(), [1.0, 2.0, 0.0]);
            assert!(queue.memcpy_htod(&ragged, &mut device).and(queue.synchronize()).is_err());
            assert_eq!(device.to_vec().unwrap(), before);

            // cudarc's copy itself may say `Ok`, and the old contents must not pass for new ones.
            let _ = queue.memcpy_htod(&ragged, &mut device);
            assert!(device.to_vec().is_err() && device.to_vec().is_ok());
            let _ = queue.memcpy_dtoh(&device.slice(..1).unwrap(), &mut ragged);
            assert!(ragged.to_vec::<u8>(..).is_err() && ragged.to_vec::<u8>(..).is_ok());
            assert!(queue.synchronize().is_err());
        }
    }
}

#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn cublas_multiplies_buffers_and_views_on_any_stream() {
    let gpu = Gpu::take();
    let (bench, known, stranger) = (Bench::new(&gpu, ""), gpu.queue(), gpu.queue());
    let (_handle, busywork) = (bench.pool.stream(&known), take(&bench.pool, &bench.queue, MIB));
    let (transa, transb, [m, n, k, lda, ldb, ldc]) = (CUBLAS_OP_N, CUBLAS_OP_N, [2; 6]);
    let shape = GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda, ldb, beta: 0.0, ldc };
    let values = bench.of(&[1.0_f32, 2.0, 3.0, 4.0, 0.0, 1.0, 1.0, 0.0]);
    for queue in [&bench.queue, &known, &stranger] {
        let blas = CudaBlas::new(queue.clone()).unwrap();
        let (mut factors, mut product) = (bench.zeros(8), bench.zeros::<f32>(4));
        gpu.slow_fill(&bench.queue, &busywork, 0, LONG / 4);
        bench.queue.memcpy_dtod(&values, &mut factors).unwrap();
        let (matrix, swap) = factors.split_at(4).unwrap();
        // SAFETY: all three are 2 by 2.
        unsafe { blas.gemm(shape, &matrix, &swap, &mut product) }.unwrap();
        drop(factors);
        assert_eq!(product.to_vec().unwrap(), [3.0, 4.0, 1.0, 2.0]);
    }
}
