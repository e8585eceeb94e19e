//! How host memory grows with live buffers, and time with the length of a trace.

#[path = "../tests/all/support/heap.rs"]
#[allow(dead_code, reason = "only bytes are counted here")]
mod heap;
#[path = "../tests/all/support/host_memory.rs"]
mod host_memory;

use std::error::Error;
use std::fmt::Write;
use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use flate2::read::GzDecoder;
use pagepool::Config;
use pagepool::backing::sim::SimDevice;
use pagepool::trace::{Replay, Trace};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The trace `times` over, with the buffers that it leaves live freed in between.
fn repeated(text: &str, times: usize) -> Result<String> {
    let mut live = std::collections::BTreeSet::new();
    for line in text.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["a", id, ..] => live.insert(id),
            ["f", id] => live.remove(id),
            _ => continue,
        };
    }
    let mut once = text.to_owned();
    live.into_iter().try_for_each(|id| writeln!(once, "f {id}"))?;
    Ok(once.repeat(times))
}

/// Mixed sizes of which a third stay, so that a longer trace has more live buffers and holes too.
fn piling_up(times: usize) -> Result<String> {
    let mut text = String::new();
    for id in 0..30_000 * times {
        writeln!(text, "a {id} {} 0", 512 << ((id.wrapping_mul(0x9E37_79B9) >> 16) % 11))?;
        if id >= 100 && id % 3 != 0 {
            writeln!(text, "f {}", id - 100)?;
        }
        if id % 1000 == 0 {
            writeln!(text, "s")?;
        }
    }
    Ok(text)
}

/// Reading and replaying, at its fastest of three.
fn time(text: &str) -> Result<Duration> {
    let mut best = Duration::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        let trace = Trace::read("trace", text.as_bytes())?;
        Replay::new(&trace, &Config::default()).on_sim(&SimDevice::default())?;
        best = best.min(start.elapsed());
    }
    Ok(best)
}

fn print_row(name: &str, text: impl Fn(usize) -> Result<String>) -> Result<()> {
    let (once, tenfold) = (time(&text(1)?)?, time(&text(10)?)?);
    let ratio = tenfold.div_duration_f64(once);
    println!("| {name} | {} | {} | {ratio:.1} |", once.as_millis(), tenfold.as_millis());
    Ok(())
}

fn main() -> Result<()> {
    println!("| Buffers | Host bytes for each |\n|---|--:|");
    for case in host_memory::CASES {
        println!("| {} | {} |", case.name, host_memory::bytes_per_live_buffer(case, 100_000)?);
    }

    println!("\n| Trace | Once, ms | Ten times as long | Ratio |\n|---|--:|--:|--:|");
    let entries = std::fs::read_dir("benches/traces")?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        let text = io::read_to_string(GzDecoder::new(File::open(&path)?))?;
        let name = path.file_prefix().unwrap_or_default().to_string_lossy();
        print_row(&name, |times| repeated(&text, times))?;
    }
    print_row("Buffers that pile up", piling_up)
}
