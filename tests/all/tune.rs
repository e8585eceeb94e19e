//! `pagepool tune`.

use pagepool::{Config, Size};

use crate::support::cli::Folder;
use crate::support::traces::growing_trace;
use crate::support::{MIB, config};

fn folder() -> Folder {
    let plain = growing_trace(3).replace("# median step 10 ms\n", "").replace("s\n", "");
    Folder::with(&[("one", &growing_trace(1)), ("two", &growing_trace(2)), ("plain", &plain)])
}

#[derive(Clone, Copy, Debug)]
struct Figures {
    live: usize,
    reserved: usize,
    microseconds: f64,
    host_waits: u64,
}

fn replay(folder: &Folder, arguments: &str) -> Figures {
    let json = folder.pagepool(&format!("replay {arguments} --json")).json();
    let mean = json["driver_us"].as_f64().unwrap() / json["steps"].as_f64().unwrap().max(1.0);
    Figures {
        live: json["peak_live_bytes"].as_u64().unwrap() as usize,
        reserved: json["peak_reserved_bytes"].as_u64().unwrap() as usize,
        microseconds: json["steady_driver_us_per_step"].as_f64().unwrap_or(mean),
        host_waits: json["host_waits"].as_u64().unwrap(),
    }
}

/// Before and after by replay, having checked that `printed` says the same.
fn before_and_after(folder: &Folder, trace: &str, printed: &str) -> [Figures; 2] {
    [("before", ""), ("after", " --config out.toml")].map(|(label, options)| {
        let figures = replay(folder, &format!("{trace}{options}"));
        let mut rows = printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows.find(|row| row.starts_with(&[trace, label])).expect(printed);
        assert_eq!(row[2], format!("{}.0", figures.reserved / MIB), "{printed}");
        assert_eq!(row[4], format!("{:.1}", figures.microseconds), "{printed}");
        figures
    })
}

fn written(folder: &Folder) -> Config {
    let mut config = Config::default();
    config.apply_toml(&folder.read("out.toml")).unwrap();
    config
}

#[test]
fn no_trace_gets_worse_and_the_file_gives_the_printed_figures() {
    let folder = folder();
    let printed = folder.pagepool("tune one two plain --out out.toml").text();
    for (trace, one_percent) in [("one", 100.0), ("two", 100.0), ("plain", 0.0)] {
        let [before, after] = before_and_after(&folder, trace, &printed);
        assert!(after.reserved <= before.reserved && after.host_waits <= before.host_waits);
        assert!(after.microseconds <= before.microseconds.max(one_percent), "{printed}");
    }
}

#[test]
fn it_finds_less_memory_where_time_allows_and_the_same_in_every_run() {
    let folder = folder();
    let command = "tune one --max-driver-time 50% --out out.toml --force";
    let printed = folder.pagepool(command).text();
    let [before, after] = before_and_after(&folder, "one", &printed);
    assert!(after.reserved < before.reserved && after.microseconds <= 5000.0, "{printed}");

    let first = folder.read("out.toml");
    let again = folder.pagepool_with(command, &[("PAGEPOOL_CONF", "source=direct")]);
    assert!(again.stderr.contains("ignores PAGEPOOL_CONF"));
    assert_eq!((again.text(), folder.read("out.toml")), (printed, first));
}

#[test]
fn the_file_has_only_what_changed_from_the_recorded_settings() {
    let recorded = "alignment=1KiB, undeclared_use=true, patience=1s";
    let folder =
        Folder::with(&[("one", &format!("# pagepool: settings {recorded}\n{}", growing_trace(1)))]);
    let printed = folder.pagepool("tune one --max-driver-time 50% --out out.toml").text();
    before_and_after(&folder, "one", &printed);
    let (mut config, file) = (config(recorded), folder.read("out.toml"));
    let lines: Vec<_> = file.lines().filter(|line| !line.starts_with('#')).collect();
    assert!(
        !lines.is_empty() && lines.iter().all(|line| !config.to_toml().contains(line)),
        "{file}"
    );
    config.apply_toml(&file).unwrap();
    assert_eq!(
        (config.alignment, config.undeclared_use, config.patience.as_secs()),
        (1024, true, 1)
    );
}

#[test]
fn it_picks_nothing_that_can_hang_or_that_the_program_turned_off() {
    // A direct pool would take the least time, and moves the least memory.
    let text = format!("# pagepool: settings move_chunks=false\n{}", growing_trace(1));
    let folder = Folder::with(&[("one", &text)]);
    for aim in ["--max-memory 40GiB", "--max-driver-time 100%"] {
        folder.pagepool(&format!("tune one {aim} --out out.toml --force")).text();
        let file = folder.read("out.toml");
        for key in ["source", "cross_stream", "move_chunks"] {
            assert!(!file.contains(&format!("\n{key} =")), "{file}");
        }
    }
}

#[test]
fn it_finds_less_driver_time_within_a_size_and_sets_that_as_the_limit_where_it_is_free() {
    let folder = folder();
    let printed = folder.pagepool("tune one --max-memory 1GiB --out out.toml").text();
    let [before, after] = before_and_after(&folder, "one", &printed);
    assert!(after.microseconds < before.microseconds && after.reserved <= 1024 * MIB, "{printed}");

    let folder = Folder::with(&[("small", "a 1 1000 0\ns\n")]);
    folder.pagepool("tune small --max-memory 1GiB --out out.toml").text();
    assert_eq!(written(&folder).limit, Some(Size::Bytes(1024 * MIB)));
}

#[test]
fn it_meets_a_size_or_a_time_that_the_default_does_not() {
    let folder = folder();
    let default = replay(&folder, "one");
    let (size, time) = (default.reserved - 2 * MIB, default.microseconds.floor() - 1.0);
    folder.pagepool(&format!("tune one --max-memory {size} --out out.toml")).text();
    assert!(replay(&folder, "one --config out.toml").reserved <= size);
    folder.pagepool(&format!("tune one --max-driver-time {time}us --out out.toml --force")).text();
    assert!(replay(&folder, "one --config out.toml").microseconds <= time);
}

#[test]
fn a_key_that_is_held_stays_and_a_default_that_cannot_be_bettered_too() {
    let folder = folder();
    folder.pagepool("tune one --set chunk_size=10MiB --set alignment=1KiB --out out.toml").text();
    assert_eq!((written(&folder).chunk_size, written(&folder).alignment), (10 * MIB, 1024));

    let folder = Folder::with(&[("idle\n", "s\ns\n")]);
    let printed = folder.pagepool("tune idle\n --set source=arena --out out.toml").text();
    assert!(printed.contains("No config that was tried does better"), "{printed}");
    assert_eq!(written(&folder), config("source=arena"));
}

#[test]
fn what_cannot_be_met_is_an_error_and_nothing_is_written() {
    let folder = folder();
    std::fs::write(folder.path("kept.toml"), "# mine").unwrap();
    let just_live = format!("one --max-memory {}", replay(&folder, "one").live);
    for (arguments, status, message) in [
        ("one --max-memory 10MiB", 1, "live, so no config fits 10 MiB"),
        (&just_live, 1, "found no config"),
        ("plain --max-driver-time 1us", 1, "on plain the nearest takes"),
        ("one --device-memory 10MiB", 1, "raise --device-memory"),
        ("one --max-memory 0", 2, "above zero"),
        ("one --max-memory 1TiB", 2, "raise --device-memory"),
        ("one plain --max-driver-time 1%", 2, "plain has no step time"),
        ("one --max-driver-time 5", 2, "--max-driver-time"),
        ("one --max-driver-time 1e99s", 2, "--max-driver-time"),
        ("one --max-driver-time 1% --max-memory 1GiB", 2, "cannot be used with"),
        ("one --set colour=red", 2, "`colour`"),
        ("missing", 2, "missing"),
    ] {
        for out in ["new.toml", "kept.toml --force"] {
            let outcome = folder.pagepool(&format!("tune {arguments} --out {out}"));
            assert_eq!((outcome.status, outcome.stdout.as_str()), (status, ""), "{arguments}");
            assert!(outcome.stderr.contains(message), "{arguments}: {}", outcome.stderr);
        }
    }
    assert_eq!((folder.file_count(), folder.read("kept.toml").as_str()), (4, "# mine"));
}

#[test]
fn a_bad_place_for_the_file_is_found_before_the_search() {
    let folder = folder();
    let long = "x".repeat(300);
    for (out, message) in [
        ("two", "exists already"),
        ("./one --force", "one of the inputs"),
        ("missing/out.toml", "cannot write missing/out.toml"),
        ("missing/", "cannot write missing/"),
        (". --force", "cannot write ."),
        (&long, "cannot write x"),
    ] {
        let outcome = folder.pagepool(&format!("tune one --out {out}"));
        assert_eq!(outcome.status, 2, "{out}");
        assert!(outcome.stderr.starts_with("error") && outcome.stderr.contains(message), "{out}");
    }
    assert_eq!([folder.read("one"), folder.read("two")], [1, 2].map(growing_trace));
    assert_eq!(folder.file_count(), 3);
}

#[test]
#[cfg(unix)]
fn a_link_is_followed_to_an_input_or_to_the_file_to_replace() {
    let folder = Folder::with(&[("trace", "a 1 1 0\n"), ("out.toml", "old")]);
    for (link, target) in [("to-trace", "trace"), ("to-out", "out.toml")] {
        std::os::unix::fs::symlink(target, folder.path(link)).unwrap();
    }
    assert_eq!(folder.pagepool("tune trace --out to-trace --force").status, 2);
    folder.pagepool("tune trace --out to-out --force").text();
    assert!(folder.path("to-out").is_symlink() && folder.read("out.toml").starts_with("# Written"));
}

#[test]
fn a_trace_that_its_settings_do_not_fit_gets_a_config_that_does_and_its_price() {
    // A direct pool needs 2 MiB for each of these, and only a preset changes the source.
    let (take, free) = (|id| format!("a {id} {} 0\n", 5 * MIB / 4), |id| format!("f {id}\n"));
    let step: String = (0..16).map(take).chain((0..16).map(free)).chain(["s\n".into()]).collect();
    let header = "# median step 1 ms\n# pagepool: settings source=direct\n";
    let direct = format!("{header}{}", step.repeat(12));
    // This one fits only by moving memory in each step, for far more than the default allowance.
    let [first, small, last] = [60 * MIB, 5 * MIB / 2, 100 * MIB];
    let step = format!(
        "a 1 {first} 0\na 2 {small} 0\na 3 {small} 0\nf 1\na 4 {last} 0\nf 2\nf 3\nf 4\ns\n"
    );
    let moving = format!("{header}{}", step.repeat(12));
    let folder = Folder::with(&[("direct", &direct), ("moving", &moving)]);
    for (trace, size) in [("direct", 24 * MIB), ("moving", 106 * MIB)] {
        for option in ["--device-memory", "--max-memory"] {
            let printed = folder
                .pagepool(&format!(
                    "tune {trace} {option} {size} --set max_bucket_page=0 --out out.toml --force"
                ))
                .text();
            assert!(printed.contains("The settings before do not fit. These do"), "{printed}");
            let device = if option == "--max-memory" { 80 << 30 } else { size };
            let after =
                replay(&folder, &format!("{trace} --config out.toml --device-memory {device}"));
            assert!(after.reserved <= size, "{printed}");
            assert!(printed.contains(&format!(" {:.1} ", after.microseconds)), "{printed}");
            assert_eq!(after.microseconds > 10.0, trace == "moving", "{printed}");
        }
    }
}

#[test]
fn a_config_that_runs_out_once_the_steps_repeat_does_not_count_as_fitting() {
    let take = |id: usize, mib: usize| format!("a {id} {} 0\n", mib * MIB);
    let steps = "a0=8 a1=26 f1 a2=38 f2 a3=7 f3 a4=18 a5=50 f4 a6=2 f0 f5 s \
                 a7=56 a8=52 f6 a9=7 a10=28 a11=26 f9 a12=37 f11 f7 f10 f8 f12 s";
    let line = |word: &str| match word[1..].split_once('=') {
        Some((id, mib)) => take(id.parse().unwrap(), mib.parse().unwrap()),
        None => format!("{} {}\n", &word[..1], &word[1..]),
    };
    let events: String = steps.split(' ').map(line).collect();
    let folder = Folder::with(&[("short", &format!("# median step 50 ms\n{events}"))]);
    let printed = folder.pagepool("tune short --device-memory 200MiB --out out.toml").text();
    assert!(printed.contains("The settings before do not fit. These do"), "{printed}");
    let after = folder.pagepool("replay short --device-memory 200MiB --config out.toml --json");
    assert!(after.json()["steady_driver_us_per_step"].is_number(), "{printed}");
}

#[test]
#[cfg(target_os = "linux")]
fn the_file_that_takes_the_commands_own_output_is_not_replaced() {
    let folder = Folder::with(&[("trace", "a 1 1 0\n"), ("log", "precious\n")]);
    let script = r#"exec "$0" tune trace --force --out /dev/stdout >> log"#;
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_pagepool")]).current_dir(folder.path(""));
    assert_eq!(shell.output().unwrap().status.code(), Some(2));
    assert_eq!(folder.read("log"), "precious\n");
}
