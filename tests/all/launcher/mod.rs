//! `pagepool run`, on a program that reaches the driver in each of three ways.
//!
//! The program links the driver, opens it, or looks its calls up as the CUDA runtime does. On a GPU
//! it also runs alone, as the control.

mod contract;
mod process;
mod sharing;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;

use crate::stand_in::driver::{self, MODERN};

const LIBRARY: &str = "libpagepool_preload.so";

/// The names of `program.c` in its ways of reaching the driver, and the flag for each.
const PROGRAMS: [&str; 3] = ["linked", "opened", "as-runtime"];
const FLAGS: [&str; 3] = ["-lcuda", "-DOPEN_AT_RUN_TIME", "-DAS_THE_RUNTIME"];

/// The name of `legacy_ipc.c`, which reaches the driver as the runtime does.
const LEGACY_IPC: &str = "legacy_ipc";

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// What a command that must succeed writes to stderr.
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, stderr(&output));
    stderr(&output)
}

/// A file in a folder that is laid out as by `./install`, and has the programs too.
fn installed(name: &str) -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let install = || {
        let (scratch, command) =
            (Path::new(env!("CARGO_TARGET_TMPDIR")), env!("CARGO_BIN_EXE_pagepool"));
        let (target, folder) = (scratch.parent().unwrap(), scratch.join("installed"));
        // Cargo builds no shared library for a test.
        let build = ["build", "--offline", "-p", "pagepool-preload", "--target-dir"];
        succeed(Command::new(env!("CARGO")).args(build).arg(target));
        let draft = tempfile::tempdir_in(scratch).unwrap();
        let builds = PROGRAMS.into_iter().zip(FLAGS).map(|(name, flag)| (name, "program", flag));
        for (program, source, flag) in builds.chain([(LEGACY_IPC, LEGACY_IPC, FLAGS[2])]) {
            succeed(
                Command::new("cc")
                    .args(["-std=c99", "-O1", "-Wall", "-Wextra", "-Werror"])
                    .arg(format!("tests/all/launcher/{source}.c"))
                    .args([flag, "-lpthread", "-ldl", "-L"])
                    .args([driver::build(MODERN), "-o".into(), draft.path().join(program)]),
            );
        }
        // Links, as a file that a forked thread still has open for writing cannot be run.
        fs::hard_link(command, draft.path().join("pagepool")).unwrap();
        fs::hard_link(target.join("debug").join(LIBRARY), draft.path().join(LIBRARY)).unwrap();
        // Each file is replaced in one step, as tests in other processes may be using it.
        let programs = PROGRAMS.into_iter().chain([LEGACY_IPC]).map(|name| ("", name));
        for (place, name) in [("bin", "pagepool"), ("lib", LIBRARY)].into_iter().chain(programs) {
            fs::create_dir_all(folder.join(place)).unwrap();
            fs::rename(draft.path().join(name), folder.join(place).join(name)).unwrap();
        }
        folder
    };
    FOLDER.get_or_init(install).join(name)
}

/// `pagepool run` up to its `--`, on the stand-in driver with that set-up, or on the real one.
fn launcher(setup: Option<&str>, options: &[&str]) -> Command {
    let mut command = Command::new(installed("bin/pagepool"));
    command.envs(setup.into_iter().flat_map(driver::variables)).env_remove("PAGEPOOL_CONF");
    command.arg("run").args(options).arg("--");
    command
}
