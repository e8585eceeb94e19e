//! The launcher as a command: the process that it becomes, its settings, and its errors.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use super::{installed, launcher, stderr, succeed};
use crate::stand_in::driver::{self, MODERN};
use crate::support::cli::Folder;

fn shell(options: &[&str], script: &str) -> Command {
    let mut command = launcher(Some(MODERN), options);
    command.args(["sh", "-c", script]).arg(installed("opened"));
    command
}

#[test]
fn the_program_has_the_launchers_process_arguments_exit_status_and_signals() {
    let mut command = shell(&[], r#"printf '%s|' $$ "$@"; exit 42"#);
    let child = command.args(["--report", "a b", ""]).stdout(Stdio::piped()).spawn().unwrap();
    let (process, output) = (child.id(), child.wait_with_output().unwrap());
    assert_eq!(output.stdout, format!("{process}|--report|a b||").as_bytes());
    assert_eq!(output.status.code(), Some(42));
    for (name, number) in [("TERM", 15), ("PIPE", 13)] {
        let status = shell(&["--report"], &format!("kill -{name} $$")).status().unwrap();
        assert_eq!(status.signal(), Some(number));
    }
}

#[test]
fn an_ignored_sigpipe_stays_ignored() {
    let script = r#"trap '' PIPE; exec "$0" run sh -c 'kill -PIPE $$'"#;
    let mut command = Command::new("sh");
    command.args(["-c", script]).arg(installed("bin/pagepool")).envs(driver::variables(MODERN));
    succeed(&mut command);
}

#[test]
fn it_is_silent_without_report() {
    assert_eq!(succeed(&mut shell(&[], r#""$0" steps; ls"#)), "");
}

#[test]
fn the_report_says_once_that_nothing_was_served_however_the_program_ends() {
    // A shell calls `_exit`, and `ls` closes stderr first.
    for script in ["ls; ls; exit 0", "exec ls", "(exit 0); exec true"] {
        let report = succeed(&mut shell(&["--report"], script));
        assert_eq!(report.matches("nothing was served").count(), 1, "{script}: {report}");
    }
}

#[test]
fn children_are_served_and_report_by_themselves() {
    let report = succeed(&mut shell(&["--report"], r#""$0" steps && "$0" steps && true"#));
    assert_eq!(report.matches("pagepool: \"opened\", process ").count(), 2, "{report}");
    assert_eq!(report.matches("60 allocations").count(), 2, "{report}");
}

#[test]
fn a_child_that_was_forked_before_cuda_started_reports_too() {
    let report = succeed(&mut shell(&["--report"], r#"FORK_FIRST=1 exec "$0" steps"#));
    assert_eq!(report.matches("60 allocations").count(), 1, "{report}");
}

#[test]
fn a_child_starts_without_the_search_path_on_which_the_driver_was_found() {
    assert_eq!(succeed(&mut shell(&[], "env -u LD_LIBRARY_PATH ls")), "");
}

#[test]
fn nccl_registers_no_graph_buffers_unless_the_user_says_so() {
    let mut command = shell(&[], "echo $NCCL_GRAPH_REGISTER");
    assert_eq!(command.env_remove("NCCL_GRAPH_REGISTER").output().unwrap().stdout, b"0\n");
    assert_eq!(command.env("NCCL_GRAPH_REGISTER", "1").output().unwrap().stdout, b"1\n");
}

#[test]
fn the_users_own_preloads_stay_first() {
    let output = shell(&[], "echo $LD_PRELOAD").env("LD_PRELOAD", "libm.so.6").output().unwrap();
    assert!(output.stdout.starts_with(b"libm.so.6:/"));
}

#[test]
fn settings_come_from_the_variable_then_the_file_then_set() {
    let folder = Folder::with(&[("pool.toml", "\u{feff}limit = '1GiB'\r\n")]);
    let config = format!("--config={}", folder.path("pool.toml").display());
    let runs_out = |options: &[&str]| {
        let mut command = shell(options, r#"exec "$0" run_out"#);
        command.env("PAGEPOOL_CONF", "limit=64MiB").output().unwrap().status.success()
    };
    assert!(runs_out(&[]));
    assert!(!runs_out(&[&config]));
    assert!(runs_out(&[&config, "--set=limit=64MiB"]));
}

#[test]
fn a_recording_lies_where_it_was_asked_for_has_steps_and_can_be_compared() {
    let folder = Folder::with(&[("pool.toml", "record = 'a, b.trace'")]);
    let mut command = shell(&["--config=pool.toml"], r#"cd /; exec "$0" steps"#);
    succeed(command.current_dir(folder.path("")));
    fs::rename(folder.path("a, b.trace"), folder.path("run.trace")).unwrap();
    let replay = folder.pagepool("replay run.trace --json").json();
    assert_eq!((&replay["allocations"], &replay["steps"]), (&60.into(), &30.into()));
    assert!(folder.pagepool("compare run.trace").text().contains("low_memory"));
}

#[test]
fn mistakes_stop_it_before_the_program_starts() {
    let failure = |options: &[&str], program: &str| {
        let output = launcher(Some(MODERN), options).arg(program).output().unwrap();
        (output.status.code().unwrap(), stderr(&output))
    };
    for ((status, message), expected, words) in [
        (failure(&["--set=limt=1"], "true"), 2, "setting `limt`: unknown"),
        (failure(&["--set=record=no/run.trace"], "true"), 2, "no/run.trace: there is no such"),
        (failure(&["--set=record=src"], "true"), 2, "src: it is a folder"),
        (failure(&[], "no-such-program"), 127, "cannot run no-such-program"),
        (failure(&[], "./Cargo.toml"), 126, "cannot run ./Cargo.toml"),
    ] {
        assert!(status == expected && message.contains(words), "{status}: {message}");
    }
}

#[test]
fn a_library_that_is_missing_or_cannot_be_preloaded_is_explained() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let bin = folder.path().join("my bin");
    fs::create_dir(&bin).unwrap();
    let message_with = |file: &str| {
        let file = installed(file);
        fs::hard_link(&file, bin.join(file.file_name().unwrap())).unwrap();
        let output = Command::new(bin.join("pagepool")).args(["run", "true"]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        stderr(&output)
    };
    assert!(message_with("bin/pagepool").contains("Run `./install` in a checkout"));
    assert!(message_with("lib/libpagepool_preload.so").contains("its path has a space"));
}

#[test]
fn without_a_driver_the_program_runs_alone() {
    // The loader stops at a file that is no library, so this hides a real driver too.
    let folder = Folder::with(&[("libcuda.so.1", &"no library ".repeat(100))]);
    let mut command = launcher(None, &[]);
    let note = succeed(command.arg("ls").env("LD_LIBRARY_PATH", folder.path("")));
    assert!(note.contains("there is no CUDA driver"), "{note}");
}
