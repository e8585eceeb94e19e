//! `pagepool run`: becoming a program whose allocations the preloaded library serves.

#[cfg(target_os = "linux")]
mod libraries;
#[cfg(target_os = "linux")]
mod process;

use std::ffi::OsString;

use clap::Args;

use crate::CliError;
use crate::input::config::ConfigArgs;

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    settings: ConfigArgs,
    /// Print peaks and counts on stderr when the program exits
    #[arg(long)]
    report: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// It returns only if the program could not be started.
#[cfg(target_os = "linux")]
pub fn run(arguments: &RunArgs) -> Result<std::convert::Infallible, CliError> {
    let mut config = arguments.settings.over(pagepool::Config::for_frameworks())?;
    if let Some(path) = &mut config.record {
        *path = record_path(path)?;
    }
    let mut command = std::process::Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    // The library reads both variables, in `bindings/preload/src/launch.rs`.
    command.env("PAGEPOOL_RUN_SETTINGS", config.to_toml()).env_remove("PAGEPOOL_RUN_REPORT");
    if arguments.report {
        command.env("PAGEPOOL_RUN_REPORT", std::process::id().to_string());
    }
    // NCCL would register a captured collective's buffers. That is untried on NVSwitch, where a
    // buffer that spans two chunks has hung it.
    if std::env::var_os("NCCL_GRAPH_REGISTER").is_none() {
        command.env("NCCL_GRAPH_REGISTER", "0");
    }
    let libraries = libraries::to_preload()?;
    // What fails here would fail in the program too.
    match pagepool::backing::cuda::watch::start() {
        Ok(()) => _ = command.env("LD_PRELOAD", libraries),
        Err(why) => crate::output::text::note(format!(
            "note: {why}, so the program runs alone, and nothing is served"
        )),
    }
    Err(process::replace_with(command))
}

#[cfg(not(target_os = "linux"))]
pub fn run(_: &RunArgs) -> Result<std::convert::Infallible, CliError> {
    Err(CliError::run("`pagepool run` needs Linux"))
}

/// The path of a recording, which must not depend on the folder that the program changes to. A
/// mistake in it is found now, as it would otherwise cost the whole run its pool.
#[cfg(target_os = "linux")]
fn record_path(path: &std::path::Path) -> Result<std::path::PathBuf, CliError> {
    let bad = |why: &str| CliError::input(format!("cannot record to {}: {why}", path.display()));
    let absolute = std::path::absolute(path).map_err(|error| bad(&error.to_string()))?;
    if absolute.is_dir() {
        return Err(bad("it is a folder"));
    }
    if !absolute.parent().is_some_and(|folder| folder.is_dir()) {
        return Err(bad("there is no such folder"));
    }
    absolute.to_str().map(Into::into).ok_or_else(|| bad("its whole path must be UTF-8"))
}
