//! What seeing the driver's calls adds to a kernel's launch, on the first GPU.
//!
//! Hooks cannot be taken off, so each process times launches before and after its first backing.
//! Every other process is the control, in which that sets no hooks.

use std::env;
use std::error::Error;
use std::ffi::CStr;
use std::process::Command;
use std::time::Instant;

use pagepool::backing::cuda::cudarc::driver::{CudaContext, CudaStream, result, sys};
use pagepool::backing::cuda::{Cuda, System};

const SWITCH: &str = "PAGEPOOL_WATCH_DRIVER";
const PROCESSES: usize = 31;
/// Few, as the time of a launch drifts by several percent within a second.
const BATCHES: usize = 41;
/// Few enough that the driver's queue does not fill.
const BATCH: u32 = 500;
const EMPTY: &CStr = c".version 6.0\n.target sm_50\n.visible .entry empty() { ret; }";

type Outcome<T> = Result<T, Box<dyn Error>>;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn nanoseconds_a_launch(kernel: sys::CUfunction, queue: &CudaStream) -> Outcome<f64> {
    let batch = |_| {
        let (start, one) = (Instant::now(), (1, 1, 1));
        for _ in 0..BATCH {
            // SAFETY: the kernel takes no arguments and touches no memory.
            unsafe { result::launch_kernel(kernel, one, one, 0, queue.cu_stream(), &mut []) }?;
        }
        let time = start.elapsed();
        queue.synchronize()?;
        Ok(time.as_secs_f64() * 1e9 / f64::from(BATCH))
    };
    (0..BATCHES).map(batch).collect::<Outcome<_>>().map(median)
}

fn before_and_after() -> Outcome<[f64; 2]> {
    let queue = CudaContext::new(0)?.new_stream()?;
    // SAFETY: the text is valid PTX, and the module is never unloaded.
    let kernel = unsafe {
        let module = result::module::load_data(EMPTY.as_ptr().cast())?;
        result::module::get_function(module, c"empty".into())?
    };
    nanoseconds_a_launch(kernel, &queue)?;
    let before = nanoseconds_a_launch(kernel, &queue)?;
    let _backing = Cuda::new(0)?;
    Ok([before, nanoseconds_a_launch(kernel, &queue)?])
}

fn in_a_process(has_hooks: bool) -> Outcome<(f64, f64)> {
    let mut command = Command::new(env::current_exe()?);
    let output = command.arg("--once").env(SWITCH, has_hooks.to_string()).output()?;
    let text = String::from_utf8(output.stdout)?;
    let (before, after) = text.trim().split_once(' ').ok_or("a process failed")?;
    Ok((before.parse()?, after.parse()?))
}

fn main() -> Outcome<()> {
    if env::args().any(|argument| argument == "--once") {
        let [before, after] = before_and_after()?;
        println!("{before} {after}");
        return Ok(());
    }
    let Ok(System { devices, blindness: None, .. }) = System::probe() else {
        println!("There is no driver whose calls can be seen, so no launch is timed.");
        return Ok(());
    };
    let mut runs = [Vec::new(), Vec::new()];
    for turn in 0..2 * PROCESSES {
        runs[turn % 2].push(in_a_process(turn % 2 == 0)?);
    }
    println!("On {}", devices.first().map_or("no device", |device| &device.name));
    println!(
        "| | Before, ns | After, ns | After / before | Least | Most |\n|---|--:|--:|--:|--:|--:|"
    );
    for (name, runs) in ["With hooks", "Control"].into_iter().zip(runs) {
        let ratios: Vec<_> = runs.iter().map(|(before, after)| after / before).collect();
        let [least, most] = [f64::min, f64::max].map(|f| ratios.iter().copied().fold(f64::NAN, f));
        let (before, after) = runs.into_iter().unzip();
        let [before, after, ratio] = [before, after, ratios].map(median);
        println!("| {name} | {before:.0} | {after:.0} | {ratio:.3} | {least:.3} | {most:.3} |");
    }
    Ok(())
}
