//! The driver time that is paid once is given apart from that of every step.

use pagepool::backing::sim::SimDevice;
use pagepool::trace::Replay;
use pagepool::trace::measure::{Outline, SteadyBasis};
use serde_json::Value;

use crate::imports::SNAPSHOT;
use crate::support::cli::{Folder, row};
use crate::support::traces::{growing_trace, read};
use crate::support::{MIB, config};

/// A page of 2 MiB costs this many microseconds to allocate.
const PAGE: f64 = 36.0;

/// One page of weights, and two that each step takes and frees.
fn recording(steps: usize) -> String {
    let take = |id| format!("a {id} {} 0\n", 2 * MIB);
    let step = format!("{}{}f 1\nf 2\ns\n", take(1), take(2));
    format!(
        "# median step 1 ms\n# pagepool: settings source=direct\n{}{}",
        take(0),
        step.repeat(steps)
    )
}

fn costs(run: &Value) -> [Option<f64>; 2] {
    ["warm_up_driver_us", "steady_driver_us_per_step"].map(|key| run[key].as_f64())
}

#[test]
fn a_short_recording_has_the_costs_of_a_long_one() {
    let folder =
        Folder::with(&[("1", &recording(1)), ("12", &recording(12)), ("50", &recording(50))]);
    let all = folder.pagepool("compare 1 12 50 --json").json();
    let unpooled = costs(row(&all["traces"][2], "no pooling"));
    assert!(unpooled[0] == Some(PAGE) && unpooled[1] > Some(2.0 * PAGE), "{unpooled:?}");
    for (index, (name, basis)) in
        [("1", "repeated"), ("12", "repeated"), ("50", "recorded")].into_iter().enumerate()
    {
        let (trace, replay) =
            (&all["traces"][index], folder.pagepool(&format!("replay {name} --json")).json());
        assert_eq!([&trace["steady_basis"], &replay["steady_basis"]], [basis; 2]);
        assert_eq!(
            [row(trace, "recorded settings"), &replay].map(costs),
            [[Some(3.0 * PAGE), Some(0.0)]; 2]
        );
        assert_eq!(costs(row(trace, "no pooling")), unpooled, "{name}");
    }
}

#[test]
fn the_samples_growth_is_warm_up_and_each_output_says_that_it_was_repeated() {
    let folder = Folder::with(&[("one", &recording(1))]);
    std::fs::copy(SNAPSHOT, folder.path("sample")).unwrap();
    let replay = folder.pagepool("replay sample --json").json();
    let [warm_up, steady] = costs(&replay).map(Option::unwrap);
    // Its step takes 11 ms.
    assert!(steady < 110.0 && warm_up > 0.9 * replay["driver_us"].as_f64().unwrap(), "{replay}");
    let plain = Replay::new(
        &read(std::fs::read(SNAPSHOT).unwrap()).unwrap(),
        &config("alignment=512, undeclared_use=true"),
    )
    .on_sim(&SimDevice::default())
    .unwrap();
    assert_eq!(replay["peak_reserved_bytes"], plain.stats.total.reserved.peak);
    assert!(plain.to_string().contains("in all, warm-up included"), "{plain}");

    let commands = ["replay one", "compare one --html page", "tune one --out out"];
    let outputs = commands.map(|command| folder.pagepool(command).text());
    for output in outputs.into_iter().chain([folder.read("page")]) {
        let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words.contains("repeating it to 100 steps") && words.contains("108.0"), "{output}");
    }
}

#[test]
fn tune_holds_the_steady_cost_to_the_bound_and_not_the_warm_up() {
    let folder = Folder::with(&[("one", &recording(1))]);
    let printed = folder.pagepool("tune one --max-driver-time 1us --out out").text();
    let mut rows = printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let after = rows.find(|row| row.starts_with(&["one", "after"])).expect(&printed);
    assert_eq!(after[4..7], ["0.0", "0.00", "108.0"]);
}

#[test]
fn repeats_keep_what_stays_live_and_hand_on_what_each_step_replaces() {
    // Buffer 0 stays. Each step replaces one of 500 bytes, and one whose size varies.
    let text = "a 0 9000 0\na 1 500 0\na 2 70 0\ns\n\
                a 3 500 1\nf 1\nf 2\na 2 90 0\ns\n\
                a 1 500 0\nu 1 1\nf 3\nf 2\na 2 60 0\ns\nf 0\n";
    let trace = read(text).unwrap();
    let SteadyBasis::Repeated { longer, outline: Outline { steps: 100, .. } } =
        SteadyBasis::of(&trace)
    else {
        panic!()
    };
    let [before, after] = [&trace, &*longer].map(Outline::of);
    assert_eq!((after.peak_live, after.steps), (before.peak_live, 100));
    // The first step, 99 more, and the buffer of 70 bytes after each of 49 rounds.
    assert_eq!(after.allocations, 3 + 99 * 2 + 49);
    let report = Replay::new(&longer, &config("")).verify(true).on_sim(&SimDevice::default());
    assert_eq!(report.unwrap().stats.total.live.now, 9000 + 500 + 90);
}

#[test]
fn where_no_steady_cost_can_be_known_none_is_given() {
    for (text, why) in [
        (recording(3).replace("\ns\n", "\n"), "the file marks no steps"),
        (growing_trace(1), "more live than they found"),
        // It leaks in every second step.
        ((1..5).map(|id| format!("a {id} {MIB} 0\ns\ns\n")).collect(), "more live than they found"),
        ("# median step 1 ms\ns\na 1 5 0\nf 1\n".into(), "comes after its last step"),
        (recording(10) + &"a 1 5 0\nf 1\n".repeat(100), "comes after its last step"),
    ] {
        let folder = Folder::with(&[("t", &text), ("long", &recording(10))]);
        let all = folder.pagepool("compare t long --json").json();
        let replay = folder.pagepool("replay t --json").json();
        for run in [row(&all["traces"][0], "default"), &replay] {
            assert_eq!(costs(run), [None; 2]);
            assert!(run["driver_share"].is_null() && run["driver_us"].as_f64() > Some(0.0));
        }
        let means = serde_json::json!({ "rows": all["means"] });
        let [mean, long] =
            [&means, &all["traces"][1]].map(|of| &row(of, "no pooling")["driver_share"]);
        assert!(mean.is_number() && mean == long);

        let printed = ["replay t", "compare t --html page"].map(|run| folder.pagepool(run).text());
        for output in printed.into_iter().chain([folder.read("page")]) {
            let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
            assert!(
                words.contains(why) && !words.contains("% step") && !words.contains(" once"),
                "{output}"
            );
        }
    }
}

#[test]
fn ten_steps_whose_sizes_vary_are_taken_as_they_are() {
    let text: String = (1..=10).map(|size| format!("a 1 {size} 0\nf 1\ns\n")).collect();
    let basis = SteadyBasis::of(&read(text).unwrap());
    assert!(matches!(basis, SteadyBasis::Recorded { steps: 10 }), "{basis:?}");
}
