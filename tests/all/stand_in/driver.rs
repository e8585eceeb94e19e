//! Building the stand-in `libcuda`, and running a test or the command against it.

use std::ffi::{CString, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::{env, fs, thread};

use pagepool::backing::cuda::cudarc::driver::sys;

use crate::support::cli::{Folder, Outcome};

const SOURCE: &str = "tests/libcuda";
const VARIABLE: &str = "STAND_IN";
const FINISHED: &str = "finished against the stand-in";

/// Two devices that can do everything.
pub const MODERN: &str = "13000";
/// The same, with pagepool kept from seeing its calls.
pub const BLIND: &str = "13000 blind";

/// The folder with the library for `setup`, which is built once for each version of its source.
pub fn build(setup: &str) -> PathBuf {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let lacks: Vec<_> =
        ["no_pools", "no_mapping"].into_iter().filter(|l| setup.contains(l)).collect();
    let read = |entry: std::io::Result<fs::DirEntry>| fs::read(entry.unwrap().path()).unwrap();
    let mut hasher = DefaultHasher::new();
    (fs::read_dir(SOURCE).unwrap().map(read).collect::<Vec<_>>(), &lacks).hash(&mut hasher);
    let folder =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("libcuda-{:x}", hasher.finish()));
    if !folder.exists() {
        fs::create_dir_all(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let draft = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let built = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
            .args(["--edition=2024", "--crate-type=cdylib", "--cap-lints=allow"])
            .arg("-Clink-arg=-Wl,-soname,libcuda.so.1")
            .args(lacks.iter().map(|lack| format!("--cfg={lack}")))
            .args([&format!("{SOURCE}/lib.rs"), "-o"])
            .arg(draft.path().join("libcuda.so.1"))
            .status();
        assert!(built.unwrap().success());
        std::os::unix::fs::symlink("libcuda.so.1", draft.path().join("libcuda.so")).unwrap();
        // Another process may have been quicker.
        assert!(fs::rename(&draft, &folder).is_ok() || folder.exists());
    }
    folder
}

/// The environment in which a process finds the stand-in in place of any driver. `setup` is the
/// driver's version, and words for what is wrong with it.
pub fn variables(setup: &str) -> [(&'static str, String); 3] {
    [
        ("LD_LIBRARY_PATH", build(setup).display().to_string()),
        (VARIABLE, setup.into()),
        ("PAGEPOOL_WATCH_DRIVER", (!setup.contains("blind")).to_string()),
    ]
}

/// Runs the `pagepool` command against the stand-in.
pub fn pagepool(setup: &str, folder: &Folder, arguments: &str) -> Outcome {
    let variables = variables(setup);
    folder.pagepool_with(arguments, &variables.each_ref().map(|(name, value)| (*name, &**value)))
}

/// A command that starts the tests' own binary against the stand-in.
pub fn test_binary(setup: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.envs(variables(setup)).env_remove("PAGEPOOL_CONF");
    command
}

/// Runs `test` against each set-up, and checks that it gave everything back.
pub fn with(setups: &[&str], test: impl FnOnce(&str)) {
    with_leftovers(setups, |setup| {
        test(setup);
        assert_eq!(count("held"), 0, "the driver did not get everything back");
    });
}

/// Runs `test` against each set-up. A process has one driver for good, so the calling test is run
/// again in a process of its own for each.
pub fn with_leftovers(setups: &[&str], test: impl FnOnce(&str)) {
    if let Ok(setup) = env::var(VARIABLE) {
        test(&setup);
        return println!("{FINISHED}");
    }
    for setup in setups {
        let (has_passed, text) = run_again(setup);
        assert!(has_passed, "with `{setup}`:\n{text}");
    }
}

/// Runs a control, which must break the stand-in's rule with these words.
pub fn breaks(rule: &str, setup: &str, test: impl FnOnce()) {
    if env::var(VARIABLE).is_ok() {
        return test();
    }
    let (_, text) = run_again(setup);
    assert!(text.contains(&format!("was misused: {rule}")), "with `{setup}`:\n{text}");
}

/// Whether the calling test passes in a process of its own, and what it prints.
pub fn run_again(setup: &str) -> (bool, String) {
    let name = thread::current().name().unwrap().to_owned();
    let output = test_binary(setup).args(["--exact", &name, "--nocapture"]).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.success() && text.contains(FINISHED), text)
}

fn ask(function: &str, name: &str) -> u64 {
    let name = CString::new(name).unwrap();
    // SAFETY: that is the signature of both of the stand-in's own functions.
    unsafe {
        sys::culib().get::<extern "C" fn(*const c_char) -> u64>(function).unwrap()(name.as_ptr())
    }
}

/// How often the driver has seen a call, or an event that `tests/libcuda` names.
pub fn count(name: &str) -> u64 {
    ask("stand_in_count", name)
}

/// Fails the next call of this name, with the status 999 or with one that follows a space.
pub fn fail_next(call: &str) {
    ask("stand_in_fail", call);
}
