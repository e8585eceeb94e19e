//! `pagepool compare`, on the simulated device.

use pagepool::Config;
use pagepool::trace::measure::Allocator;
use serde_json::{Value, json};

use crate::support::cli::{Folder, row};
use crate::support::traces::{growing_trace, read};
use crate::support::{GIB, KIB, MIB, config};

fn folder() -> Folder {
    Folder::with(&[
        ("one.trace", &growing_trace(1)),
        ("two.trace", &growing_trace(2)),
        ("bare.trace", "a 1 3000000 0\na 2 1000 0\nf 1\na 3 0 0\nf 3\n"),
        ("mine.toml", "chunk_size = '4MiB'"),
        ("tight.toml", "limit = '50MiB'"),
    ])
}

pub fn pool(settings: &str) -> Allocator {
    Allocator::Pool(Box::new(config(settings)))
}

#[test]
fn each_pool_has_a_row_with_the_figures_of_its_replay() {
    let folder = folder();
    let all = folder.pagepool("compare one.trace --config mine.toml --json").json();
    let presets = Config::presets().map(|name| (name, format!("--set preset={name}")));
    let others = [("source=direct", "--set source=direct"), ("mine.toml", "--config mine.toml")];
    for (name, options) in presets.chain(others.map(|(name, options)| (name, options.into()))) {
        let replay = folder.pagepool(&format!("replay one.trace --json {options}")).json();
        let row = row(&all["traces"][0], name);
        for key in ["source", "peak_reserved_bytes", "driver_us", "host_waits"] {
            assert_eq!(row[key], replay[key], "{key} of {name}");
        }
        let calls = ["driver_allocations", "driver_frees", "chunk_moves"];
        assert_eq!(
            row["driver_calls"],
            calls.map(|key| replay[key].as_u64().unwrap()).iter().sum::<u64>()
        );
        assert_eq!(all["traces"][0]["peak_live_bytes"], replay["peak_live_bytes"]);
    }
    let text = folder.pagepool("compare one.trace").text();
    assert!(text.contains("\nexclusive_pages ") && !text.contains("cuMemAllocAsync"), "{text}");
}

#[test]
fn no_pooling_calls_the_driver_for_each_buffer_and_unknown_figures_are_null() {
    let all = folder().pagepool("compare bare.trace --json").json();
    let row = row(&all["traces"][0], "no pooling");
    assert_eq!([&row["peak_reserved_bytes"], &row["smallest_device_bytes"]], [6 * MIB; 2]);
    assert_eq!([&row["driver_calls"], &row["host_waits"]], [3, 1]);
    assert_eq!(row["at_peak"]["rounding_bytes"], 6 * MIB - 3_001_000);
    assert!(row["ns_per_op"].is_null() && row["driver_share"].is_null());
}

#[test]
fn the_parts_add_up_to_the_peak() {
    let all = folder().pagepool("compare one.trace two.trace bare.trace --json").json();
    for row in all["traces"].as_array().unwrap().iter().flat_map(|t| t["rows"].as_array().unwrap())
    {
        let parts = row["at_peak"].as_object().unwrap().values();
        assert_eq!(
            row["peak_reserved_bytes"],
            parts.map(|part| part.as_u64().unwrap()).sum::<u64>()
        );
    }
}

#[test]
fn each_kind_of_waste_is_put_in_its_own_part() {
    let parts = |settings, lines: String| {
        let trace = read(lines).unwrap();
        let waste = pool(settings).on_sim(&trace, GIB).unwrap().waste.unwrap();
        [waste.live, waste.rounding, waste.idle_pages, waste.chunk_edges, waste.pending]
    };
    let [idle, busy, last] = [4 * MIB, 16 * MIB, 64 * MIB - 1000];
    let lines = format!("a 1 {idle} 0\na 2 {busy} 0\nu 2 1\nf 1\nf 2\na 3 {last} 0\nf 3\n");
    assert_eq!(parts("preset=exclusive_pages", lines), [last, 1000, idle, 0, busy]);
    let lines = format!("a 1 {} 0\n", 512 * KIB);
    assert_eq!(parts("chunk_size=2MiB", lines), [512 * KIB, 0, 0, 1536 * KIB, 0]);
}

#[test]
fn a_spike_of_one_event_survives_in_the_history() {
    let calm = "a 1 1000 0\nf 1\n".repeat(1001);
    let lines = format!("{calm}a 2 {} 0\nf 2\n{calm}", 100 * MIB);
    let trace = read(lines).unwrap();
    for allocator in [pool(""), pool("source=direct, max_cached=0"), Allocator::NoPooling] {
        let run = allocator.on_sim(&trace, GIB).unwrap();
        assert!(run.history.len() < 1000);
        assert_eq!(run.history.iter().filter(|slice| slice.live == 100 * MIB).count(), 1);
        assert_eq!(run.history.iter().map(|slice| slice.reserved).max(), Some(run.peak_reserved));
    }
}

#[test]
fn the_smallest_device_fits_and_the_next_smaller_does_not() {
    let folder = folder();
    let all = folder.pagepool("compare one.trace --json").json();
    for name in Config::presets() {
        let size = row(&all["traces"][0], name)["smallest_device_bytes"].as_u64().unwrap();
        let replay = |size| format!("replay one.trace --set preset={name} --device-memory {size}");
        let statuses =
            [size, size - 2 * MIB as u64].map(|size| folder.pagepool(&replay(size)).status);
        assert_eq!(statuses, [0, 1], "{name}");
    }
}

#[test]
fn a_row_that_runs_out_of_memory_says_so_and_has_no_mean() {
    let folder = folder();
    let command = "compare one.trace bare.trace --config tight.toml";
    let all = folder.pagepool(&format!("{command} --json")).json();
    let [stopped, fitted] = [0, 1].map(|trace| row(&all["traces"][trace], "tight.toml"));
    assert_eq!([&stopped["status"], &fitted["status"]], ["out of memory", "ok"]);
    assert!(stopped["peak_reserved_bytes"].is_null() && stopped["smallest_device_bytes"].is_null());

    let means = json!({ "rows": all["means"] });
    assert!(row(&means, "tight.toml")["reserved_over_live"].is_null());
    let of_default = |trace: &Value, key| row(trace, "default")[key].as_f64().unwrap();
    let [a, b] = [0, 1].map(|trace| of_default(&all["traces"][trace], "reserved_over_live"));
    assert!((of_default(&means, "reserved_over_live") - (a * b).sqrt()).abs() < 1e-9);

    let text = folder.pagepool(command).text();
    assert!(text.contains("the limit is 50.00 MiB") && text.contains("geometric mean"), "{text}");
}

#[test]
fn a_device_that_is_too_small_still_tells_the_size_that_would_do() {
    let all = folder().pagepool("compare one.trace --device-memory 50MiB --json").json();
    for row in all["traces"][0]["rows"].as_array().unwrap() {
        assert_eq!(row["status"], "out of memory");
        assert!(row["smallest_device_over_live"].as_f64().unwrap() >= 1.0);
    }
}

#[test]
fn traces_with_nothing_or_too_much_live_give_a_table_and_a_page() {
    let huge = format!("a 1 {0} 0\na 2 {0} 0\n", u64::MAX);
    let folder = Folder::with(&[("none", "s\n"), ("empty", "a 1 0 0\n"), ("huge", &huge)]);
    let text = folder.pagepool("compare none empty huge --html page.html").text();
    assert!(text.contains("out of memory"), "{text}");
    assert!(!(text + &folder.read("page.html")).contains("NaN"));
}

#[test]
fn the_variable_changes_nothing_and_is_said_to_be_ignored() {
    let outcome = folder().pagepool_with(
        "compare one.trace --config mine.toml --json",
        &[("PAGEPOOL_CONF", "limit=1MiB")],
    );
    assert!(outcome.stderr.contains("ignores PAGEPOOL_CONF"));
    let rows = &outcome.json()["traces"][0]["rows"];
    assert!(rows.as_array().unwrap().iter().all(|row| row["status"] == "ok"));
}

#[test]
#[cfg(unix)]
fn names_stay_text_and_the_page_needs_nothing_else() {
    let (trace, settings) = ("<script>\"&|\u{1b}[31m\n", "<img>'\u{202e}.toml");
    let files = [(trace, "a 1 5000 0\n"), ("b", "s\n"), (settings, ""), ("cuMemAllocAsync", "")];
    let folder = Folder::with(&files);
    let command =
        format!("compare {trace} b --config {settings} --config cuMemAllocAsync --html p");
    let outcome = folder.pagepool(&command);
    let (text, stderr, page) = (outcome.text(), outcome.stderr, folder.read("p"));
    for output in [&stderr, &text, &page] {
        assert!(!output.contains(['\u{1b}', '\u{202e}']), "{output}");
    }
    assert!(text.contains(r#"| <script>"&\|\u{1b}[31m\n |"#), "{text}");
    assert!(text.contains("\n./cuMemAllocAsync "), "{text}");
    assert!(page.contains("&lt;script&gt;&quot;&amp;") && page.contains("&lt;img&gt;&#39;"));
    for part in ["<script", "<img", "href", "src=", "url("] {
        assert!(!page.contains(part), "{part}");
    }
    // Three for the trace that has buckets, none for the one with no buffers, and each can be cut out as a line.
    let plots =
        page.lines().filter(|line| line.starts_with("<svg xmlns") && line.ends_with("</svg>"));
    assert_eq!(plots.count(), 3);
}

#[test]
fn a_page_replaces_an_earlier_page_and_nothing_else() {
    let folder = folder();
    folder.pagepool("compare bare.trace --html page.html").text();
    folder.pagepool("compare one.trace --html page.html").text();
    assert!(folder.read("page.html").contains("<h2>one</h2>"));
    let files = folder.file_count();
    for (arguments, message) in [
        ("--html two.trace one.trace", "exists already"),
        ("one.trace --html ./one.trace --force", "one of the inputs"),
        ("one.trace --config mine.toml --html mine.toml --force", "one of the inputs"),
        ("one.trace --html missing/page.html", "cannot write missing/page.html"),
        ("one.trace missing.trace --html new.html", "missing.trace"),
        ("one.trace --config one.trace", "one.trace: bad TOML"),
        ("one.trace --device cuda --device-memory 1GiB", "`limit` in a config"),
        ("--json", "TRACE"),
    ] {
        let outcome = folder.pagepool(&format!("compare {arguments}"));
        assert_eq!((outcome.status, outcome.stdout.as_str()), (2, ""), "{arguments}");
        assert!(outcome.stderr.contains(message), "{arguments}: {}", outcome.stderr);
    }
    assert_eq!((folder.read("two.trace"), folder.file_count()), (growing_trace(2), files));
}
