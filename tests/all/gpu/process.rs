//! The end of a process, a fork, and a kernel's fault. Each test runs in a process of its own.

use std::cell::RefCell;
use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::{env, thread};

use pagepool::backing::cuda::cudarc::driver::CudaStream;
use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::{BackingError, Buffer, Error, HostBuffer, Pool};

use super::memory::setups;
use super::rig::{Gpu, function, launch};
use super::take;
use crate::support::{KIB, MIB, config, events, pool_on};

const VARIABLE: &str = "PAGEPOOL_TEST_ALONE";
const FINISHED: &str = "the test reached its exit";

/// Runs the calling test again by `command`, which must exit with 0 and say nothing on the way.
fn alone(command: impl FnOnce() -> Command, test: fn()) {
    if env::var_os(VARIABLE).is_some() {
        test();
        println!("{FINISHED}");
        process::exit(0);
    }
    let name = thread::current().name().unwrap().to_owned();
    let arguments = ["--exact", &name, "--nocapture", "--include-ignored"];
    let output = command().args(arguments).env(VARIABLE, "1").output().unwrap();
    let finished = String::from_utf8_lossy(&output.stdout).contains(FINISHED);
    assert!(output.status.success() && finished && output.stderr.is_empty(), "{output:?}");
}

macro_rules! alone_on_gpu_and_stand_in {
    ($($name:ident),+) => {
        mod on_gpu {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $name() {
                let _turn = super::env::var_os(super::VARIABLE).is_none().then(super::Gpu::take);
                let command = || super::Command::new(super::env::current_exe().unwrap());
                super::alone(command, super::$name);
            }
        )+}

        #[cfg(target_os = "linux")]
        mod on_stand_in {$(
            #[test]
            fn $name() {
                use crate::stand_in::driver::{MODERN, test_binary};
                super::alone(|| test_binary(MODERN), super::$name);
            }
        )+}
    };
}

alone_on_gpu_and_stand_in!(
    pools_that_outlive_the_driver_let_the_process_exit,
    a_forked_child_gets_errors_and_the_parent_goes_on,
    after_a_kernels_fault_calls_give_errors_and_drops_are_quiet
);

type Leftovers = (Pool<Cuda>, Buffer<Cuda>, Arc<CudaStream>);

fn leftovers(gpu: &Gpu, options: CudaOptions) -> Leftovers {
    let settings = config("sweep_thread=on, sweep_interval=1ms, suspect_threshold=1");
    let (pool, queue) = (Pool::new(gpu.open(options), &settings).unwrap(), gpu.queue());
    let [_, live] = [3 * MIB, KIB].map(|bytes| take(&pool, &queue, bytes));
    (pool, live, queue)
}

fn pools_that_outlive_the_driver_let_the_process_exit() {
    static NEVER_DROPPED: OnceLock<Leftovers> = OnceLock::new();
    static DROPPED_LAST: Mutex<Vec<(Pool<Cuda>, Buffer<Cuda>)>> = Mutex::new(Vec::new());
    thread_local! {
        static DROPPED_AT_EXIT: RefCell<Vec<Leftovers>> = const { RefCell::new(Vec::new()) };
    }
    extern "C" fn after_the_driver() {
        for (pool, _) in DROPPED_LAST.lock().unwrap().drain(..) {
            assert!(is_lost(pool.trim()));
        }
    }
    // SAFETY: the handler is ordinary code. It is set before the driver's, so it runs after.
    unsafe { libc::atexit(after_the_driver) };

    let gpu = Gpu::take();
    for options in
        [CudaOptions::device(), CudaOptions::pinned(), CudaOptions::device().stream_ordered(true)]
    {
        let (pool, queue) = (pool_on(gpu.open(options), ""), gpu.queue());
        let [_, live] = [3 * MIB, KIB].map(|bytes| take(&pool, &queue, bytes));
        DROPPED_LAST.lock().unwrap().push((pool, live));
        DROPPED_AT_EXIT.with_borrow_mut(|all| all.push(leftovers(&gpu, options)));
    }
    let (pool, _, queue) = NEVER_DROPPED.get_or_init(|| leftovers(&gpu, CudaOptions::device()));
    let stream = pool.stream(queue).unwrap();
    let round = move || _ = (pool.allocate(4 * MIB, &stream).map(drop), pool.trim());
    let (started, wait) = std::sync::mpsc::channel();
    thread::spawn(move || {
        loop {
            round();
            let _ = started.send(());
        }
    });
    wait.recv().unwrap();
}

fn is_lost<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Backing(BackingError::Lost(_))))
}

fn a_forked_child_gets_errors_and_the_parent_goes_on() {
    let gpu = Gpu::take();
    for options in [CudaOptions::device(), CudaOptions::pinned()] {
        let (pool, buffer, queue) = leftovers(&gpu, options);
        let (stream, memory) = (pool.stream(&queue).unwrap(), pool.graph_memory());
        let host = HostBuffer::from_slice(&pool, &[7_u8], &stream).ok();
        // A thread at work, so that some forks come while it holds a lock.
        let (stop, busy) = (Arc::new(AtomicBool::new(false)), (pool.clone(), stream.clone()));
        let stopped = Arc::clone(&stop);
        let worker = thread::spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                drop((busy.0.allocate(KIB, &busy.1).unwrap(), busy.0.stats()));
            }
        });
        // The child has the last handles of two more pools, but not the sweep thread of the first.
        let plain = pool_on(gpu.open(options), "");
        let doomed = (leftovers(&gpu, options), take(&plain, &queue, KIB), plain);
        let mut owned = Some((doomed, buffer, host, memory));
        for _ in 0..20 {
            // SAFETY: the child runs ordinary code on this thread alone, and then exits.
            let child = unsafe { libc::fork() };
            if child == 0 {
                // SAFETY: it only sets a timer, so that a deadlock is a failure.
                unsafe { libc::alarm(30) };
                let (((swept, _, _queue), last, plain), buffer, host, memory) =
                    owned.take().unwrap();
                let refused = is_lost(pool.allocate(KIB, &stream))
                    && is_lost(pool.trim())
                    && is_lost(pool.pointer_info(buffer.address()))
                    && is_lost(Pool::new(pool.backing().clone(), &config("source=direct")))
                    && is_lost(buffer.use_on(&stream))
                    && is_lost(memory.capture(&stream))
                    && host.as_ref().is_none_or(|host| is_lost(host.to_vec::<u8>(..)))
                    && matches!(Cuda::new(0), Err(BackingError::Lost(_)))
                    && pool.stats().total.live.now == 0;
                drop((swept, last, plain, buffer, host, memory));
                process::exit((!refused).into());
            }
            let mut status = -1;
            // SAFETY: `status` is valid for a write.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        }
        stop.store(true, Ordering::Relaxed);
        worker.join().unwrap();
        let host = owned.and_then(|(_, _, host, _)| host);
        assert!(host.is_none_or(|host| host.to_vec::<u8>(..).unwrap() == [7]));
        take(&pool, &queue, 8 * MIB);
    }
}

fn after_a_kernels_fault_calls_give_errors_and_drops_are_quiet() {
    const TRAP: &std::ffi::CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry fault(.param .u64 a, .param .u64 b, .param .u64 c, .param .u64 d) { trap; }";
    let gpu = Gpu::take();
    let (queue, side) = (gpu.queue(), gpu.queue());
    let in_use = |(backing, source)| {
        let pool = pool_on(backing, source);
        let [_, live] = [KIB, KIB].map(|bytes| take(&pool, &queue, bytes));
        live.use_on(&pool.stream(&side).unwrap()).unwrap();
        (pool.stream(&queue).unwrap(), pool, live)
    };
    let all: Vec<_> = setups(&gpu).map(in_use).collect();
    // SAFETY: the kernel touches no memory.
    unsafe { launch(function(TRAP, c"fault"), &queue, [0; 4]) };
    assert!(queue.synchronize().is_err());

    for (stream, pool, live) in all {
        assert!(is_lost(pool.allocate(8 * MIB, &stream)));
        // These would have been a hit, and would have had nothing to do.
        assert!(is_lost(pool.allocate(KIB, &stream)) && is_lost(pool.trim_to(usize::MAX)));
        let levels = events::during(|| drop((live, pool, stream)));
        assert!(levels.iter().all(|level| *level > tracing::Level::WARN), "{levels:?}");
    }
}
