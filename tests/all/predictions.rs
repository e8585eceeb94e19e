//! A recording has what a replay needs, to reserve what the live run did.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::time::Duration;

use flate2::read::GzDecoder;
use pagepool::Backing;
use pagepool::backing::sim::{Call, SimDevice};
use pagepool::trace::Replay;
use pagepool::trace::measure::Outline;
use serde_json::Value;

use crate::imports::assert_noted;
use crate::support::cli::{Folder, row};
use crate::support::traces::{growing_trace, read, replay};
use crate::support::{Bench, GIB, MIB, config, random};

const STEPS: usize = 30;

/// Records a loader on a side stream, whose host leads the device by `lead` steps. Gives the peak
/// of reserved bytes, and the comparison of the recording.
fn run(settings: &str, lead: usize) -> (usize, Value) {
    let folder = Folder::with(&[]);
    let bench = Bench::new(&format!("record={}, {settings}", folder.path("run").display()));
    let (side, _model, mut below) = (bench.lane(), bench.main.take(GIB), random(3));
    let mut ends = VecDeque::new();
    for _ in 0..STEPS {
        bench.main.read(&side.take((200 + below(100)) * MIB), &side);
        bench.pool.end_step().unwrap();
        ends.push_back([&side, &bench.main].map(|lane| bench.device.record(&lane.queue).unwrap()));
        if ends.len() > lead {
            ends.pop_front().unwrap().iter().for_each(|end| bench.device.host_wait(end).unwrap());
        }
    }
    let reserved = bench.usage().reserved.peak;
    (reserved, folder.pagepool("compare run --json").json()["traces"][0].take())
}

#[test]
fn the_prediction_is_the_live_run_whatever_the_settings_and_the_hosts_lead() {
    let mut peaks = Vec::new();
    for settings in
        ["cross_stream=grow", "source=direct, cross_stream=grow", "", "undeclared_use=true"]
    {
        for lead in [0, 3, STEPS] {
            let (live, trace) = run(settings, lead);
            let verdict = &trace["verdict"];
            assert_eq!(verdict["recorded_bytes"], live);
            let ratio = verdict["predicted_bytes"].as_f64().unwrap() / live as f64;
            assert!((ratio - 1.0).abs() <= 0.05, "{settings}, lead {lead}: {verdict}");
            assert_eq!(trace["unsynchronised_steps"], if lead == 0 { 0 } else { STEPS - 1 });
            peaks.push(live);
        }
    }
    // A replay that ignored the lead or the settings would be far off.
    assert!(peaks[1] > peaks[0] * 5 / 4 && peaks[2] > 3 * peaks[8], "{peaks:?}");
}

/// Recordings from an H100. In `offload` a mapping took a dozen times its simulated price, and one
/// replay of `splat-growth` can be 8% off.
#[test]
fn the_prediction_holds_for_runs_on_a_gpu() {
    let folder = Folder::with(&[]);
    for (name, live) in [("offload", 1742), ("splat-growth", 5782)] {
        fs::copy(format!("tests/samples/live-{name}.trace.gz"), folder.path(name)).unwrap();
        let report = folder.pagepool(&format!("compare {name} --json")).json();
        let verdict = &report["traces"][0]["verdict"];
        assert_eq!(verdict["recorded_bytes"], live * MIB);
        let ratio = verdict["predicted_bytes"].as_f64().unwrap() / (live * MIB) as f64;
        assert!((ratio - 1.0).abs() <= 0.05, "{verdict}");
        let caveats = verdict["caveats"].to_string();
        assert_eq!(caveats.contains("depends on timing"), name == "offload", "{verdict}");
        let single = row(&report["traces"][0], "default")["peak_reserved_bytes"].as_f64().unwrap();
        let is_off = (single / (live * MIB) as f64 - 1.0).abs() > 0.05;
        assert_eq!(caveats.contains("rows as a guide only"), is_off, "{verdict}");
    }
}

#[test]
fn the_presets_keep_their_rows_beside_the_recorded_settings() {
    let (live, trace) = run("source=direct", 0);
    let [own, default] = ["recorded settings", "default"].map(|name| row(&trace, name));
    assert_eq!([&own["source"], &default["source"]], ["direct", "arena"]);
    assert_eq!(own["peak_reserved_bytes"], live);
    assert!(trace["notes"].to_string().contains("its replays start from source=direct"));
}

#[test]
fn a_share_of_the_device_is_recorded_as_bytes_and_options_override_it() {
    let folder = Folder::with(&[]);
    Bench::new(&format!("record={}, limit=1%", folder.path("run").display())).main.touch(500 * MIB);
    assert_eq!(folder.pagepool("replay run --device-memory 1GiB").status, 0);
    assert_eq!(folder.pagepool("replay run --device-memory 1GiB --set limit=1%").status, 1);
}

#[test]
fn the_time_that_the_pool_waited_eases_its_budget_in_a_replay_too() {
    // Two streams need the same memory in turn, so each wait drains one.
    let host_waits = |remark: &str| {
        let step = format!("a 1 {GIB} 0\nf 1\na 2 {} 1\nf 2\n{remark}\ns\n", 60 * MIB);
        let text = format!("# median step 10 ms\n# pagepool: settings\n{}", step.repeat(400));
        replay(&read(text).unwrap(), "").stats.host_waits
    };
    assert!(host_waits("# pagepool: waited 2 4000") < host_waits("") / 2);
}

#[test]
fn a_replay_paces_its_moves_by_the_recorded_time_of_a_mapping() {
    let file = File::open("benches/traces/splat-growth.trace.gz").unwrap();
    let text = io::read_to_string(GzDecoder::new(file)).unwrap();
    let stats = |remark: &str| {
        let trace = read(format!("{text}# pagepool: {remark}\n")).unwrap();
        replay(&trace, "").stats
    };
    let [unsaid, quick, slow] = ["settings", "mapped 100 2000", "mapped 100 200000"].map(stats);
    assert_eq!(quick.chunk_moves, unsaid.chunk_moves);
    assert!(slow.chunk_moves < quick.chunk_moves / 2);
    assert!(slow.total.reserved.peak > quick.total.reserved.peak);
    for absurd in ["mapped 0 5".into(), format!("mapped 1 {}", u64::MAX)] {
        assert_eq!(stats(&absurd).total.live.peak, unsaid.total.live.peak);
    }
}

#[test]
fn a_recording_says_for_each_step_how_many_chunks_it_mapped_and_in_what_time() {
    let folder = Folder::with(&[]);
    let bench = Bench::new(&format!("record={}", folder.path("run").display()));
    bench.device.advance_clock(Duration::ZERO);
    let mut live = Vec::new();
    for bytes in [GIB, 0, GIB / 2] {
        live.push(bench.main.take(bytes));
        bench.pool.end_step().unwrap();
    }
    let text = fs::read_to_string(folder.path("run")).unwrap();
    let remarks = text.lines().filter_map(|line| line.strip_prefix("# pagepool: mapped "));
    let figures: Vec<u64> =
        remarks.flat_map(|r| r.split(' ')).map(|n| n.parse().unwrap()).collect();
    let [first, first_time, second, second_time] = figures[..] else { panic!("{text}") };
    assert_eq!(first + second, bench.device.calls(Call::Map));
    let all = bench.device.driver_time().as_micros() as u64;
    assert!((all / 2..=all).contains(&(first_time + second_time)), "{text}");
}

#[test]
fn the_time_to_pin_spilled_memory_is_not_recorded_as_that_of_mappings() {
    let folder = Folder::with(&[]);
    let path = folder.path("run");
    let bench = Bench::new(&format!("limit=1GiB, spill=1GiB, record={}", path.display()));
    bench.device.advance_clock(Duration::ZERO);
    let mut live = Vec::new();
    for _ in 0..2 {
        live.push(bench.main.take(GIB));
        bench.pool.end_step().unwrap();
    }
    assert_eq!(fs::read_to_string(path).unwrap().matches("mapped").count(), 1);
}

#[test]
fn a_replay_leaves_the_device_at_its_own_speed_even_if_it_fails() {
    for bytes in [MIB, 2 * GIB] {
        let text = format!("# median step 1 ms\n# pagepool: mapped 1 9000000\na 1 {bytes} 0\n");
        let (trace, device) = (read(text).unwrap(), SimDevice::new(GIB));
        assert_eq!(Replay::new(&trace, &config("")).on_sim(&device).is_ok(), bytes == MIB);
        let start = device.clock().unwrap();
        Bench::on(device.clone(), "").main.touch(MIB);
        assert!(device.clock().unwrap() - start < Duration::from_secs(1));
    }
}

#[test]
fn the_largest_share_for_moves_is_replayed_like_any_other() {
    let text = format!("# pagepool: settings max_move_time=100%\n{}", growing_trace(1));
    let report = Folder::with(&[("t", &text)]).pagepool("compare t --json").json();
    assert!(replay(&read(text).unwrap(), "").stats.chunk_moves > 0);
    assert!(!report["traces"][0]["verdict"]["caveats"].to_string().contains("ran out"));
}

#[test]
fn a_remark_never_makes_a_trace_unreadable_or_names_a_file() {
    let folder =
        Folder::with(&[("t", "# pagepool: settings record=made, alignment=1KiB\na 1 5 0\n")]);
    let outcome = folder.pagepool("compare t");
    assert!(outcome.status == 0 && outcome.stderr.contains("start from alignment=1KiB\n"));
    assert_eq!(folder.file_count(), 1);

    let remarks =
        "# pagepool: settings colour=red\na 1 5 0\n# pagepool: behind -1\n# pagepool: new 1";
    assert_noted(&read(remarks).unwrap(), "left out 3 unreadable remarks, from line 1 on");
}

#[test]
fn a_step_lags_even_if_another_thread_allocates_before_the_remark() {
    let unsynchronised = |text: &str| Outline::of(&read(text).unwrap()).unsynchronised_steps;
    assert_eq!(unsynchronised("s\ns\na 1 5 0\n# pagepool: behind 1\na 2 5 1\ns"), 1);
    assert_eq!(unsynchronised("s\n# pagepool: behind 1\ns\ns\n# pagepool: behind 3\ns"), 3);
}

#[test]
fn a_mark_breaks_no_capture_and_a_stream_that_it_cannot_follow_gives_a_caveat() {
    for is_captured in [false, true] {
        let folder = Folder::with(&[]);
        let settings = format!("record={}, undeclared_use=true", folder.path("run").display());
        let bench = Bench::new(&settings);
        let side = bench.lane();
        let _live = [&bench.main, &side].map(|lane| lane.take(MIB));
        let queue = if is_captured { side.queue.clone() } else { bench.device.new_stream() };
        queue.begin_capture().unwrap();
        bench.pool.end_step().unwrap();
        queue.end_capture().unwrap();
        let _next = bench.main.take(MIB);
        bench.pool.end_step().unwrap();

        let trace = folder.pagepool("compare run --json").json()["traces"][0].take();
        assert_eq!(trace["unsynchronised_steps"], 1);
        let caveats = trace["verdict"]["caveats"].to_string();
        assert_eq!(caveats.contains("how far the host ran ahead"), is_captured);
    }
}

#[test]
fn a_host_whose_waits_drain_the_device_is_let_further_ahead() {
    let pending_peak = |remark: &str| {
        let step = format!("a 1 {} 1\nu 1 0\nf 1\n{remark}\n# pagepool: behind 9\ns\n", 128 * MIB);
        let model = format!("# median step 5 ms\n# pagepool: settings\na 0 {} 0\n", 4 * GIB);
        replay(&read(model + &step.repeat(200)).unwrap(), "").stats.total.pending.peak
    };
    assert_eq!(pending_peak(""), 128 * MIB);
    assert_eq!(pending_peak("# pagepool: waited 1 4000"), 256 * MIB);
}

#[test]
fn a_recording_that_names_a_value_which_is_gone_keeps_its_settings() {
    let folder = Folder::with(&[]);
    let predicted = |settings: &str| {
        let steps = format!("a 1 {GIB} 1\nu 1 0\nf 1\n").repeat(3);
        let text = format!("# pagepool: settings {settings}\n{steps}s\n");
        assert_eq!(read(&text).unwrap().notes(), [""; 0]);
        fs::write(folder.path("old"), text).unwrap();
        folder.pagepool("compare old --json").json()["traces"][0]["verdict"]["predicted_bytes"]
            .clone()
    };
    assert_eq!(predicted("cross_stream=wait"), GIB);
    assert_eq!(predicted("cross_stream=poll"), 3 * GIB);
}

#[test]
fn the_verdict_says_where_timing_decides() {
    let mut text = String::from("# pagepool: settings undeclared_use=true, max_move_time=0.1%\n");
    let sample = fs::File::open("tests/samples/live-splat-growth.trace.gz").unwrap();
    text += &std::io::read_to_string(flate2::read::GzDecoder::new(sample)).unwrap();
    let folder = Folder::with(&[]);
    fs::write(folder.path("tight"), text).unwrap();
    let report = folder.pagepool("compare tight --json").json();
    let verdict = &report["traces"][0]["verdict"];
    assert!(verdict["caveats"].to_string().contains("depends on timing"), "{verdict}");
}
