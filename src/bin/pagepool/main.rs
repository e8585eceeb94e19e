//! The `pagepool` command.

mod compare;
mod doctor;
mod input;
mod output;
mod parallel;
mod replay;
mod run;
mod tune;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use pagepool::Config;

/// Run programs on the pagepool CUDA allocator, or try it on recorded allocations.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 on success, 1 if the run fails, 2 for bad input.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an unchanged program, such as one of candle's, with its allocations served by pagepool.
    #[command(
        after_help = "The exit status is the program's: 127 if it is not found, 126 if it cannot run."
    )]
    Run(run::RunArgs),
    /// Run a trace through a pool, and report memory and time.
    Replay(replay::ReplayArgs),
    /// Say what pagepool would gain on a recording, and set presets and configs side by side.
    #[command(after_long_help = compare::METHOD)]
    Compare(compare::CompareArgs),
    /// Search the settings for those that suit some traces best, and write them as TOML.
    #[command(after_long_help = tune::METHOD)]
    Tune(tune::TuneArgs),
    /// Print every setting as TOML, after applying the given ones.
    Config(input::config::ConfigArgs),
    /// Show the driver, what each device can do, and the backing that each kind of memory gets.
    Doctor,
}

/// Why the command stops, and with which status.
struct CliError {
    status: u8,
    message: String,
}

impl CliError {
    fn run(message: impl Display) -> Self {
        Self { status: 1, message: message.to_string() }
    }

    fn input(message: impl Display) -> Self {
        Self { status: 2, message: message.to_string() }
    }

    /// Escapes what could steer a terminal, since the message may quote the name of a file.
    fn printable(self) -> Self {
        Self { message: output::text::printable(&self.message), ..self }
    }
}

fn run(command: Command) -> Result<(), CliError> {
    let output = match command {
        Command::Run(arguments) => match run::run(&arguments).map_err(CliError::printable)? {},
        Command::Replay(arguments) => replay::run(&arguments)?,
        Command::Compare(arguments) => {
            return compare::run(&arguments).map_err(CliError::printable);
        }
        Command::Tune(arguments) => tune::run(&arguments).map_err(CliError::printable)?,
        Command::Config(settings) => settings.over(Config::default())?.to_toml(),
        Command::Doctor => doctor::run()?,
    };
    print(&output)
}

fn print(output: &str) -> Result<(), CliError> {
    match writeln!(io::stdout(), "{}", output.trim_end()) {
        // A reader such as `head` may leave early.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(CliError::run(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    let Err(CliError { status, message }) = run(Cli::parse().command) else {
        return ExitCode::SUCCESS;
    };
    // There is nowhere left to report a failure to write this.
    let _ = writeln!(io::stderr(), "error: {message}");
    ExitCode::from(status)
}
