//! The `record` setting.

use std::fs;
use std::path::Path;
use std::thread;

use pagepool::backing::sim::{Call, Fault, SimDevice};
use pagepool::trace::{Replay, Report, Trace};
use pagepool::{Config, Error, Pool};

use crate::support::cli::Folder;
use crate::support::{Bench, KIB, MIB, config, random};

fn recording(path: &Path, settings: &str) -> Bench {
    Bench::new(&format!("record={}, {settings}", path.display()))
}

fn events(path: &Path) -> Vec<String> {
    let text = fs::read_to_string(path).unwrap();
    text.lines().skip(2).filter(|line| !line.starts_with("# pagepool:")).map(String::from).collect()
}

fn replay(path: &Path, config: &Config) -> Report {
    let trace = Trace::open(path).unwrap();
    Replay::new(&trace, config).verify(true).on_sim(&SimDevice::default()).unwrap()
}

#[test]
fn every_event_is_written_in_order() {
    for settings in ["source=arena", "source=direct", "debug_memory=on"] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("Run.trace");
        let bench = recording(&path, &format!("limit=64MiB, {settings}"));
        let side = bench.lane();

        let first = bench.main.take(1000);
        side.read(&first, &bench.main);
        first.use_on(&side.stream).unwrap();
        first.use_on(&bench.main.stream).unwrap();
        let second = side.take(40 * MIB);
        drop(first);
        bench.pool.allocate(0, &side.stream).unwrap().use_on(&bench.main.stream).unwrap();
        bench.main.refusal(30 * MIB);
        let refusal = "# out of memory at a request for 31457280 bytes";
        let expected = ["a 0 1000 0", "u 0 1", "a 1 41943040 1", "f 0", refusal, "s", "f 1"];
        assert_eq!(events(&path), expected[..5]);
        bench.pool.end_step().unwrap();
        assert_eq!(events(&path), expected[..6]);
        drop((bench, side, second));
        assert_eq!(events(&path), expected);
    }
}

#[test]
fn a_replay_gives_the_figures_of_the_recorded_run_and_leaves_the_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.trace");
    let (bench, mut next, mut live) = (recording(&path, ""), random(5), Vec::new());
    for _ in 0..5 {
        for _ in 0..3000 {
            live.push(bench.main.take(1 + next(8 * MIB)));
            if live.len() > 100 {
                live.swap_remove(next(100));
            }
        }
        bench.device.synchronize();
        bench.pool.end_step().unwrap();
    }
    let (usage, before) = (bench.usage(), fs::read(&path).unwrap());
    let report = replay(&path, &config(&format!("record={}", path.display())));
    assert_eq!((report.allocations, report.steps, report.stats.total), (15_000, 5, usage));
    assert!(report.recorded_step_time.is_some());
    assert_eq!(fs::read(&path).unwrap(), before);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn threads_that_trade_memory_leave_a_valid_trace() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.trace");
    let bench = recording(&path, "");
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..5000).for_each(|_| drop(bench.pool.allocate(KIB, &bench.main.stream).unwrap()));
            });
        }
    });
    drop(bench);
    let report = replay(&path, &Config::default());
    assert_eq!((report.allocations, report.stats.total.live.now), (20_000, 0));
}

#[test]
fn an_allocation_that_fails_halfway_leaves_no_line() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.trace");
    let bench = recording(&path, "debug_memory=on");
    bench.device.inject(Fault::on(Call::Fill));
    assert!(bench.main.try_take(KIB).is_err());
    bench.main.touch(KIB);
    drop(bench);
    assert_eq!(events(&path), ["a 0 1024 0", "f 0"]);
}

#[test]
fn pools_with_one_setting_get_a_file_each_and_overwrite_none() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let older = ["a.b.trace", "a.b.1.trace"];
    older.iter().for_each(|name| fs::write(path(name), name).unwrap());
    thread::scope(|scope| {
        for bytes in 1..=8 {
            scope.spawn(move || recording(&path("a.b.trace"), "").main.touch(bytes));
        }
    });
    recording(&path("a.b.trace"), "").main.touch(9);

    assert_eq!(events(&path("a.b.trace"))[0], "a 0 9 0");
    let read = |file: std::io::Result<fs::DirEntry>| fs::read_to_string(file.unwrap().path());
    let all: Vec<_> = fs::read_dir(&folder).unwrap().map(|file| read(file).unwrap()).collect();
    let newer = (1..=9).map(|bytes| format!("a 0 {bytes} 0\nf 0\n"));
    for ending in newer.chain(older.map(String::from)) {
        assert!(all.iter().any(|text| text.ends_with(&ending)), "{ending}");
    }
    assert_eq!(all.len(), 11);
}

#[test]
#[cfg(target_os = "linux")]
fn of_pools_that_record_together_the_busiest_has_the_name_in_whatever_order_they_come_and_go() {
    for (busy, first_dropped) in (0..3).flat_map(|busy| (0..3).map(move |first| (busy, first))) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.trace");
        let mut pools: Vec<_> = (0..3).map(|_| recording(&path, "")).collect();
        pools.iter().for_each(|pool| _ = pool.main.touch(KIB));
        (0..99).for_each(|_| _ = pools[busy].main.touch(KIB));
        pools.rotate_left(first_dropped);
        drop(pools);
        let names = ["run.trace", "run.1.trace", "run.2.trace"];
        assert_eq!(names.map(|name| events(&folder.path().join(name)).len()), [200, 2, 2]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_busy_pool_takes_its_name_back_at_its_next_step() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.trace");
    let (busy, _quiet) = (recording(&path, ""), recording(&path, ""));
    busy.main.touch(KIB);
    busy.pool.end_step().unwrap();
    assert_eq!(events(&path), ["a 0 1024 0", "f 0", "s"]);
}

#[test]
fn a_file_that_cannot_be_made_is_an_error_that_names_it() {
    let made = Pool::new(SimDevice::default(), &config("record=no/such/folder/run.trace"));
    assert!(matches!(made, Err(Error::Recording(text)) if text.starts_with("no/such/folder/run")));
    for path in ["", "..", "run.trace.gz", "True"] {
        assert_eq!(Config::default().set("record", path).unwrap_err().key(), Some("record"));
    }
    assert_eq!(config("record=run.trace, record=off"), Config::default());
}

#[test]
fn a_pool_that_fails_to_open_leaves_the_folder_as_it_was() {
    let folder = Folder::with(&[("old.trace", "a 1 5 0\n")]);
    for name in ["old.trace", "new.trace"] {
        let config = config("source=direct, spill=1GiB").with_record(folder.path(name));
        assert!(matches!(Pool::new(SimDevice::default(), &config), Err(Error::Config(_))));
        assert_eq!((folder.file_count(), &*folder.read("old.trace")), (1, "a 1 5 0\n"));
    }
}

#[test]
fn odd_paths_survive_toml() {
    for path in ["C:\\runs\\a \"b\", c.trace", "1.50", "é\u{7}.trace"] {
        let (mut written, mut read) = (Config::default(), Config::default());
        written.record = Some(path.into());
        read.apply_toml(&written.to_toml()).unwrap();
        assert_eq!(read, written);
    }
}

#[test]
#[cfg(unix)]
fn after_a_failed_write_the_pool_goes_on_and_each_step_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    let reader = fs::File::options().read(true).write(true).open(&path).unwrap();
    let bench = recording(&path, "");
    bench.pool.end_step().unwrap();
    drop(reader);
    // Another test's child process may have the pipe open for a moment, between fork and exec.
    let failure = (0..5000).find_map(|_| {
        thread::sleep(std::time::Duration::from_millis(1));
        bench.pool.end_step().err()
    });
    assert!(failure.unwrap().to_string().contains("pipe: Broken pipe"));
    assert_eq!(bench.main.take(KIB).len(), KIB);
    assert!(matches!(bench.pool.end_step(), Err(Error::Recording(_))));
}
