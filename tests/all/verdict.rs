//! What `pagepool compare` says about switching.

use serde_json::Value;

use crate::imports::SNAPSHOT;
use crate::support::MIB;
use crate::support::cli::{Folder, row};

/// 128 MiB are live at most.
const EVENTS: &str = "a 1 134217728 0\nf 1\n";

const FROM_THE_START: &str = "# pagepool: reserved 0\n";

fn compare(text: &str, options: &str) -> Value {
    let folder = Folder::with(&[("trace", text)]);
    folder.pagepool(&format!("compare trace --json{options}")).json()["traces"][0].take()
}

fn says(value: &Value, words: &str) -> bool {
    value.to_string().contains(words)
}

#[test]
fn a_snapshot_gets_the_same_verdict_first_in_the_terminal_the_json_and_the_page() {
    let folder = Folder::with(&[]);
    std::fs::copy(SNAPSHOT, folder.path("snapshot")).unwrap();
    let json = folder.pagepool("compare snapshot --json").json();
    let (trace, verdict) = (&json["traces"][0], &json["traces"][0]["verdict"]);
    assert_eq!(verdict["answer"], "gain");
    assert_eq!(
        [&verdict["recorded_bytes"], &row(trace, "as recorded")["peak_reserved_bytes"]],
        [720 * MIB; 2]
    );
    let replay = folder.pagepool("replay snapshot --json").json();
    assert_eq!(verdict["predicted_bytes"], replay["peak_reserved_bytes"]);
    let fits = format!("replay snapshot --device-memory {}", verdict["smallest_device_bytes"]);
    assert_eq!(folder.pagepool(&fits).status, 0);

    let [summary, cause] = ["summary", "cause"].map(|key| verdict[key].as_str().unwrap());
    let text = folder.pagepool("compare snapshot --html page").text();
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.starts_with(&format!("snapshot {summary} {cause}")), "{text}");
    let page = folder.read("page");
    let (start, rest) = page.split_once("<svg").unwrap();
    assert!(start.contains(summary) && start.contains(cause));
    assert!(rest.lines().next().unwrap().contains(">as recorded<"));
    assert!(rest.contains("<li>found 3 optimiser steps"));
}

#[test]
fn the_answer_follows_what_the_file_says_of_its_allocator() {
    let reserved =
        |mebibytes: usize| format!("# allocator reserved {}\n{FROM_THE_START}", mebibytes * MIB);
    for (header, options, answer, words) in [
        (reserved(256), "", "gain", "50.0% less"),
        (reserved(130), "", "nothing to gain", "1.5% less"),
        (reserved(128), "", "nothing to gain", "the same"),
        (reserved(256), " --device-memory 64MiB", "stopped", "runs out of memory"),
        (String::new(), "", "unknown", "does not say"),
        (format!("# pagepool: settings\n{}", reserved(128)), "", "already pagepool", "the same"),
    ] {
        let verdict = &compare(&format!("{header}{EVENTS}"), options)["verdict"];
        assert!(verdict["answer"] == answer && says(&verdict["summary"], words), "{verdict}");
        assert_eq!(verdict["smallest_device_bytes"], 128 * MIB);
    }
}

#[test]
fn memory_that_each_stream_kept_is_named_as_the_cause() {
    let on = |stream| {
        let text = format!(
            "# allocator reserved {}\n{FROM_THE_START}{EVENTS}s\na 2 134217728 {stream}\n",
            256 * MIB
        );
        says(&compare(&text, "")["verdict"]["cause"], "each stream keeps its own")
    };
    assert_eq!([on(0), on(1)], [false, true]);
}

#[test]
fn a_caveat_says_what_the_file_cannot_tell() {
    let ours = |mebibytes| {
        format!("# pagepool: settings\n# pagepool: reserved {}\n{EVENTS}", mebibytes * MIB)
    };
    for (text, words) in [
        ("a 1 5 0\na 2 5 1\n".into(), "how far the host ran ahead"),
        (ours(140), "over 5% from the live run"),
    ] {
        assert!(says(&compare(&text, "")["verdict"]["caveats"], words), "{words}");
    }
    assert_eq!(compare(&ours(130), "")["verdict"]["caveats"], serde_json::json!([]));
}

#[test]
fn a_trace_with_no_steps_has_no_figures_for_a_step_and_no_empty_columns() {
    let timed = format!("# median step 5 ms\n{EVENTS}");
    let folder =
        Folder::with(&[("one", &timed), ("two", EVENTS), ("steps", &format!("{timed}s\n"))]);
    let all = |traces: &str, trace: &str| {
        let commands = [
            format!("compare {traces} --html page"),
            format!("replay {trace}"),
            format!("tune {trace} --out out --force"),
        ];
        commands.map(|command| folder.pagepool(&command).text()).concat() + &folder.read("page")
    };
    let [without, with] = [all("one two", "one"), all("steps two", "steps")];
    for words in ["a step", "/step", "% step", "recorded step"] {
        assert!(!without.contains(words) && with.contains(words), "{words}: {without}");
    }
    assert!(!without.contains("pending") && !without.contains("as recorded"), "{without}");
}
