//! Reading traces, and what a replay reports.

use std::time::Duration;

use pagepool::backing::sim::SimDevice;
use pagepool::trace::{Replay, ReplayError, Report};

use crate::support::traces::{self, gzip, read};
use crate::support::{MIB, config};

const PLAIN: &str = "# median step 2.5 ms\na 0 100 0\na 1 200 1\nu 0 1\nf 0\ns\na 2 0 0\nf 1\n";

fn replay(text: &str, settings: &str) -> Report {
    traces::replay(&read(text).unwrap(), settings)
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let plain = read(PLAIN).unwrap();
    assert_eq!(plain.step_time(), Some(Duration::from_micros(2500)));
    let sparse = "# median step 2.5 ms\na 18446744073709551615 100 94000000000000\na 7 200 3\n\
                  u 18446744073709551615 3\nf 18446744073709551615\ns\na 18446744073709551615 0 94000000000000\nf 7";
    for text in [
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace(' ', "\t"),
        PLAIN.replace('\n', "  \n\n \t"),
        PLAIN.replace("\nf 0", "\nf 0 # gone"),
        PLAIN.to_uppercase(),
        format!("\u{feff}{PLAIN}"),
        format!("\u{feff}# Two files, joined\n\u{feff}{PLAIN}"),
        sparse.into(),
    ] {
        assert_eq!(read(&text).as_ref(), Ok(&plain), "{text:?}");
        assert_eq!(read(gzip(&text)).as_ref(), Ok(&plain), "{text:?}");
    }
    assert_eq!(read([gzip(&PLAIN[..30]), gzip(&PLAIN[30..])].concat()).as_ref(), Ok(&plain));
    assert_eq!(read([b"# caf\xe9\n", PLAIN.as_bytes()].concat()), Ok(plain));
}

#[test]
fn a_broken_trace_gets_its_name_its_line_and_the_cause() {
    for (line, cause) in [
        ("x 1", "unknown event \"x\""),
        ("a 2 5", "STREAM is missing; the form is `a ID BYTES STREAM`"),
        ("a 2 -5 0", "BYTES must be a whole number"),
        ("a 2 1.5 0", "BYTES must be a whole number"),
        ("a 2 18446744073709551616 0", "BYTES must be a whole number"),
        ("a 1 5 0", "buffer 1 is allocated again"),
        ("f 2", "buffer 2 is not live"),
        ("u 2 0", "buffer 2 is not live"),
        ("s 1", "unexpected \"1\""),
        (&"#".repeat(70_000), "cannot read on: the line is longer than 64.00 KiB"),
    ] {
        let message = read(format!("a 1 5 0\r\n\r\n{line}\r\n")).unwrap_err();
        assert!(message.starts_with(&format!("t:3: {cause}")), "{message}");
    }
    assert_eq!(read("# nothing\n").unwrap_err(), "t: the trace has no events");
    assert_eq!(read(b"s\n\x80\x04").unwrap_err(), "t:2: this is not UTF-8 text");
    let zipped = gzip(PLAIN);
    assert!(read(&zipped[..zipped.len() - 3]).unwrap_err().contains("cannot read on"));
}

#[test]
fn a_replay_reports_the_pool_before_any_clean_up() {
    let report = replay(PLAIN, "source=direct");
    let usage = report.stats.total;
    assert_eq!((report.allocations, report.steps), (3, 1));
    assert_eq!((usage.live.peak, usage.reserved.now, usage.driver_allocations), (300, 2 * MIB, 2));
}

#[test]
fn steady_driver_time_is_the_mean_over_the_second_half_of_the_steps() {
    let steady = |steps: &[&str]| {
        let grow = |(id, end)| format!("a {id} {} 0\n{end}\n", 2 * MIB);
        replay(&steps.iter().enumerate().map(grow).collect::<String>(), "source=direct")
            .steady_driver_time
    };
    let one_page = Duration::from_micros(36);
    assert_eq!(steady(&["", "", "s", "s", "", "s", "s", ""]), one_page * 3 / 2);
    assert_eq!(steady(&["", ""]), one_page * 2);
}

#[test]
fn work_finishes_at_the_end_of_a_step_and_not_before() {
    let waits = |between| {
        replay(&format!("a 0 900000000 0\nf 0\n{between}\na 1 900000000 1"), "").stats.host_waits
    };
    assert_eq!((waits(""), waits("s")), (1, 0));
}

#[test]
fn a_replay_fails_if_the_device_saw_a_breach() {
    let device = SimDevice::default();
    device.new_stream().write(1, 1).unwrap_err();
    let outcome = Replay::new(&read(PLAIN).unwrap(), &config("")).on_sim(&device);
    assert!(matches!(outcome, Err(ReplayError::Corrupted(_))));
}

#[test]
fn a_step_time_is_read_as_people_write_it_or_gets_a_note() {
    let with = |comment: &str| read(format!("# {comment}\na 1 5 0\ns\n")).unwrap();
    for comment in [
        "median step 64.5 ms",
        "Median Step Time: 64.5ms",
        "median step = 0.0645 s",
        "median step 64500 µs",
    ] {
        let trace = with(comment);
        assert_eq!(
            (trace.step_time().map(|time| time.as_micros()), trace.notes().len()),
            (Some(64_500), 0)
        );
    }
    let late = read("a 1 5 0\n# median step 5 ms\ns\n").unwrap();
    for trace in ["64,5 ms", "64", "-1 ms", "0 ms"]
        .map(|time| with(&format!("median step {time}")))
        .into_iter()
        .chain([late])
    {
        assert!(
            trace.step_time().is_none() && trace.notes()[0].contains("step time"),
            "{:?}",
            trace.notes()
        );
    }
}
