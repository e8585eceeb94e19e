//! The `pagepool` command, as scripts use it.

use crate::support::cli::{Folder, Outcome};

const TRACE: &str = "a 1 300000000 0\na 2 1000 0\nf 1\ns\n";

/// Runs in a folder that has `good.trace`, `bad.trace` and `pool.toml`, with no GPU in sight.
fn pagepool(arguments: &str, variable: &str) -> Outcome {
    let toml = "source = 'direct'\nlimit = '1GiB'\nalignment = 512";
    Folder::with(&[("good.trace", TRACE), ("bad.trace", "s\nf 1\n"), ("pool.toml", toml)])
        .pagepool_with(arguments, &[("PAGEPOOL_CONF", variable)])
}

#[test]
fn without_a_gpu_it_runs_on_the_simulated_device_and_says_so() {
    let Outcome { status, stdout, .. } = pagepool("replay good.trace --verify --buckets", "");
    assert_eq!(status, 0);
    assert!(stdout.starts_with("device          sim:0 (simulated, 80.00 GiB)\n"), "{stdout}");
    assert!(stdout.contains("peak live       286.10 MiB") && stdout.contains("bucket up to"));
}

#[test]
fn json_has_the_keys_that_scripts_depend_on() {
    let json = pagepool("replay good.trace --json --config pool.toml", "").json();
    for (key, value) in [
        ("allocations", 2),
        ("peak_live_bytes", 300_001_000),
        ("peak_reserved_bytes", 290 << 20),
        ("final_reserved_bytes", 290 << 20),
        ("driver_allocations", 2),
        ("stream_waits", 0),
        ("host_waits", 0),
    ] {
        assert_eq!(json[key], value, "{key}");
    }
    assert_eq!(json["driver_us"], 56.367);
    assert!(json["ns_per_op"].as_f64().unwrap() > 0.0);
}

#[test]
fn each_kind_of_memory_replays_on_the_simulated_device_at_its_own_price() {
    let run = |options: &str| pagepool(&format!("replay good.trace --json {options}"), "").json();
    for (options, memory, source, dear) in [
        ("--memory device", "device", "arena", false),
        ("--stream-ordered", "device", "direct", false),
        ("--memory Managed", "managed", "direct", false),
        ("--memory unified", "managed", "direct", false),
        ("--memory pinned", "pinned", "direct", true),
    ] {
        let json = run(options);
        assert_eq!([&json["memory"], &json["source"]], [memory, source]);
        assert_eq!(json["warm_up_driver_us"].as_f64().unwrap() > 100_000.0, dear);
    }
    let oversubscribed = run("--memory managed --device-memory 100MiB --set oversubscribe=1GiB");
    assert_eq!(oversubscribed["peak_live_bytes"], 300_001_000);
}

#[test]
fn doctor_says_plainly_that_there_is_no_driver_or_no_device() {
    let Outcome { status, stdout, .. } = pagepool("doctor", "");
    assert!(stdout.starts_with("There is no CUDA driver") || stdout.contains("It sees no device"));
    assert!(status == 0 && stdout.contains("--device sim"), "{stdout}");
}

#[test]
fn set_overrides_the_file_which_overrides_the_variable() {
    let shown = pagepool(
        "config --config pool.toml --set alignment=1KiB --set min_page=4KiB",
        "limit=2GiB,suspect_threshold=9",
    );
    for line in
        ["suspect_threshold = 9", "limit = \"1GiB\"", "alignment = \"1KiB\"", "min_page = \"4KiB\""]
    {
        assert!(shown.stdout.lines().any(|shown| shown == line), "{line}");
    }
}

#[test]
fn a_failed_run_exits_with_1_and_bad_input_with_2() {
    for (arguments, variable, status, message) in [
        ("good.trace --device-memory 100MiB", "", 1, "allocation 1, in step 1: out of memory"),
        ("good.trace --set limit=100MiB", "", 1, "the limit is 100.00 MiB"),
        ("good.trace --device cuda:1", "", 1, "CUDA"),
        ("good.trace --memory managed --device-memory 100MiB", "", 1, "`oversubscribe`"),
        ("good.trace --memory pinned --set source=arena", "", 2, "cannot map memory"),
        ("good.trace --memory flash", "", 2, "--memory"),
        ("bad.trace", "", 2, "bad.trace:2: buffer 1 is not live"),
        ("missing.trace", "", 2, "missing.trace"),
        (".", "", 2, "error: .:"),
        ("good.trace --set colour=red", "", 2, "`colour`"),
        ("good.trace --set limit", "", 2, "KEY=VALUE"),
        ("good.trace", "limit=-1", 2, "PAGEPOOL_CONF"),
        ("good.trace --config bad.trace", "", 2, "bad.trace: bad TOML on line 1"),
        ("good.trace --config missing.toml", "", 2, "missing.toml"),
        ("good.trace --device tpu", "", 2, "--device"),
        ("good.trace --device-memory 0", "", 2, "--device-memory"),
        ("good.trace --device-memory lots", "", 2, "--device-memory"),
        ("good.trace --device cuda --device-memory 1GiB", "", 2, "--set limit"),
    ] {
        let outcome = pagepool(&format!("replay {arguments}"), variable);
        assert_eq!((outcome.status, outcome.stdout.as_str()), (status, ""), "{arguments}");
        assert!(outcome.stderr.contains(message), "{arguments}: {}", outcome.stderr);
    }
}

#[test]
fn a_size_with_no_unit_gives_one_warning_wherever_it_stands() {
    let folder = Folder::with(&[("pool.toml", "max_cached = 2048")]);
    let variables = [("PAGEPOOL_CONF", "spill=4096")];
    let outcome = folder.pagepool_with("config --config pool.toml --set limit=8192", &variables);
    let counts = ["2048MiB", "4096MiB", "8192MiB"].map(|size| outcome.stderr.matches(size).count());
    assert_eq!((outcome.status, counts), (0, [1; 3]));
}

#[test]
#[cfg(unix)]
fn a_long_run_shows_its_progress_in_a_pipe_and_a_quick_one_is_quiet() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    let folder = Folder::with(&[("quick", "s\n")]);
    for (command, start) in
        [("compare --device sim --json", "{"), ("tune --force --out out", "Tuned")]
    {
        assert_eq!(folder.pagepool(&format!("{command} quick")).stderr, "");

        // This run lasts for as long as its trace is held back.
        let mut run = Command::new(env!("CARGO_BIN_EXE_pagepool"));
        run.args(command.split(' ')).arg("/dev/stdin").current_dir(folder.path(""));
        run.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut run = run.env_remove("PAGEPOOL_CONF").spawn().unwrap();
        let line = BufReader::new(run.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert!(line.starts_with('[') && line.ends_with(" s] reading /dev/stdin"), "{line}");
        run.stdin.take().unwrap().write_all(TRACE.as_bytes()).unwrap();
        let stdout = String::from_utf8(run.wait_with_output().unwrap().stdout).unwrap();
        assert!(stdout.starts_with(start) && !stdout.contains(" s] "), "{stdout}");
    }
}

#[test]
fn a_note_rounds_the_sizes_of_recorded_settings_and_no_other_numbers() {
    let text = format!("# pagepool: settings limit=76504170700, sweep_period=3000001\n{TRACE}");
    let notes = Folder::with(&[("trace", &text)]).pagepool("replay trace").stderr;
    assert!(notes.contains("limit=71.25GiB") && notes.contains("sweep_period=3000001"), "{notes}");
}
