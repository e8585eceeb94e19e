//! The tables of `pagepool compare` for the bundled traces, on the simulated device.

use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let entries = std::fs::read_dir("benches/traces")?;
    let mut traces = entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    traces.sort();
    // The command itself, so that the two cannot drift apart.
    let mut command = Command::new(env!("CARGO_BIN_EXE_pagepool"));
    let status = command.args(["compare", "--device", "sim"]).args(traces).status()?;
    if status.success() { Ok(()) } else { Err(format!("pagepool compare: {status}").into()) }
}
