//! RMM's logs, as written and after a spreadsheet.

use pagepool::trace::Trace;

use crate::imports::{LOG, assert_noted, assert_refused, figures};
use crate::support::traces::{read, replay};

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const TIME: usize = 1;
const POINTER: usize = 3;
const SIZE: usize = 4;

fn sample() -> String {
    std::fs::read_to_string(LOG).unwrap()
}

fn each_line(change: impl Fn(Vec<&str>) -> String) -> String {
    sample().lines().map(|line| change(line.split(',').collect()) + "\n").collect()
}

/// The sample with semicolons, and one column rewritten.
fn with_column(column: usize, change: impl Fn(&str) -> String) -> String {
    each_line(|cells| {
        let mut cells: Vec<_> = cells.into_iter().map(String::from).collect();
        if cells[0] != "Thread" {
            cells[column] = change(&cells[column]);
        }
        cells.join(";")
    })
}

/// From rows of `ACTION,POINTER,SIZE,STREAM` with spaces between.
fn log(rows: &str) -> String {
    rows.split(' ').fold(HEADER.into(), |text, row| format!("{text}1,10:00:00.0,{row}\n"))
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let (text, plain) = (sample(), Trace::open(LOG).unwrap());
    let semicolons = text.replace(',', ";");
    for saved in [
        format!("\u{feff}{}", semicolons.replace('\n', "\r\n")),
        text.replace('\n', "\r"),
        text.replace(',', "\t"),
        text.replace(',', " , "),
        text.replace('\n', ",,\n,,,\n \n\n"),
        text.to_uppercase(),
        text.trim_end().into(),
        text.replacen(HEADER, "", 1),
        format!("sep=;\n{semicolons}"),
        format!("\"Size, by time\n\n{text}"),
        each_line(|cells| format!("\"{}\"", cells.join("\",\""))),
        each_line(|cells| format!("\"{}\"", cells.join("\", \""))),
        each_line(|cells| cells.into_iter().rev().collect::<Vec<_>>().join(",")),
        each_line(|cells| cells[2..].join(",")),
        text.replacen("Stream\n", "Stream,Note\n", 1).replace(",0\n", ",0,\"a, \"\"b\"\"\n\nc\"\n"),
        with_column(TIME, |time| time[3..10].replace('.', ",")),
        with_column(TIME, |time| format!("12/25/2026 {} AM", &time[1..8])),
        with_column(TIME, |_| "########".into()),
        with_column(POINTER, |pointer| pointer.replace("0x", "0000")),
        text.replace("1099511627776", "1.09951E+12"),
    ] {
        assert_eq!(read(&saved).as_ref(), Ok(&plain), "{saved:.200}");
    }
}

#[test]
fn a_number_that_a_spreadsheet_reformatted_gets_its_line_and_the_cause() {
    let cause = "a spreadsheet has probably reformatted the number; use the log as RMM wrote it";
    let numbers = ["1.944.576", "1,944", "1 944", "1\u{a0}944", "1'944", "512,00", "1.94E+06"];
    for (column, name) in [(SIZE, "Size"), (POINTER, "Pointer")] {
        for number in numbers {
            let message = read(with_column(column, |_| number.into())).unwrap_err();
            assert!(message.starts_with(&format!("t:2: {name} must be")), "{message}");
            assert!(message.ends_with(cause), "{message}");
        }
    }
    assert_refused(log("allocate,0x2,1,668,0"), cause);
}

#[test]
fn a_broken_row_gets_its_line_and_the_cause() {
    for (row, cause) in [
        ("allocate,0x2,1.5,0", "Size must be a whole number of bytes, not \"1.5\""),
        ("allocate,0x2,-5,0", "Size must be a whole number"),
        ("allocate,0x2,1e999,0", "Size must be a whole number"),
        ("allocate,0x2,18446744073709551616,0", "Size must be a whole number"),
        ("allocate,0x2,,0", "Size must be a whole number"),
        ("allocate,0x2,1,668,0", "the header has 6 cells and this row 7; if a cell"),
        ("allocate,0x2", "the header has 6 cells and this row 4; is it cut short"),
        ("allocate,1.40029E+14,5,0", "Pointer must be an address"),
        ("allocate,#VALUE!,5,0", "Pointer must be an address"),
        ("allocate,0,5,0", "Pointer is null"),
        ("allocate,0x2,5,", "Stream must be an address"),
        ("allocate,0x1,5,0", "0x1 is allocated while it is live; were rows deleted"),
        ("resize,0x2,5,0", "Action must be allocate, free, deallocate or allocate failure"),
        ("allocate,\"0x2,5,0", "a quote is never closed"),
    ] {
        assert_refused(
            log(&format!("allocate,0x1,5,0 {row} free,0x1,5,0")),
            &format!("t:3: {cause}"),
        );
    }
    assert_refused(log("free,0x1,5,0 free,0x1,5,0"), "t:3: 0x1 is freed twice");
    assert_refused(sample().repeat(2), "t:203: a second header");
    assert_refused(HEADER, "t: the log has no allocations");
    assert_refused("title\nThread,Time,Action,Size,Stream", "t:2: the Pointer column is missing");
    assert_refused("Action,Pointer,Size,Stream,size", "t:1: two columns are called Size");
}

#[test]
fn sorted_rows_are_noticed_and_midnight_is_not_taken_for_them() {
    let text = sample();
    let mut rows: Vec<_> = text.lines().skip(1).collect();
    rows.reverse();
    assert_refused(format!("{HEADER}{}", rows.join("\n")), "t:3: Time goes back");
    rows.reverse();
    rows.sort_by_key(|row| row.split(',').nth(SIZE));
    assert_refused(format!("{HEADER}{}", rows.join("\n")), "as if they were sorted");

    let two = |first, second| {
        read(format!("{HEADER}{first},allocate,0x1,5,0\n{second},free,0x1,5,0")).unwrap()
    };
    let plain = two("1,10:00:00.0", "1,10:00:00.1");
    assert_eq!(two("1,23:59:59.9", "1,00:00:00.1"), plain);
    assert_eq!(two("1,10:00:00.000020", "2,10:00:00.000010"), plain);
    assert_noted(&two("1,03:00:00.0", "1,02:00:00.1"), "Time goes back at line 3");
}

#[test]
fn a_log_may_start_mid_run_and_end_mid_row() {
    let trace = read(log("allocate,0x1,5,0 free,0x2,300,0 allocate,0x2,20,0 allocate,0x")).unwrap();
    assert_eq!(figures(&trace), (3, 305, 25));
    assert_noted(&trace, "1 buffer (300 B) live before it");
    assert_noted(&trace, "left out line 5, which is cut short");
}

#[test]
fn empty_buffers_share_the_null_pointer() {
    let trace = read(log("allocate,(nil),0,0 allocate,0x0,0,0 free,(nil),0,0 free,0,0,0"));
    assert_eq!(figures(&trace.unwrap()), (2, 0, 0));
}

#[test]
fn a_free_on_another_stream_is_a_use_there() {
    let waits = |stream| {
        let rows = format!(
            "allocate,0x1,900000000,0 free,0x1,900000000,{stream} allocate,0x1,900000000,0"
        );
        let report = replay(&read(log(&rows)).unwrap(), "");
        report.stats.stream_waits + report.stats.host_waits
    };
    assert_eq!((waits("0"), waits("0x1"), waits("0x70")), (0, 0, 1));
}

#[test]
fn each_thread_has_its_own_per_thread_stream() {
    let rows = "7,0,allocate,0x1,5,0x2\n8,0,allocate,0x2,5,0x2\n7,0,free,0x1,5,0x2";
    assert_eq!(
        format!("{:?}", read(format!("{HEADER}{rows}")).unwrap()),
        "Trace(3 events on 2 streams)"
    );
}

#[test]
fn deallocate_is_a_free() {
    let text = sample().replace(",free,", ",deallocate,");
    assert_ne!(text, sample());
    assert_eq!(read(&text), read(sample()));
    let without_header = text.lines().skip_while(|line| !line.contains(",deallocate,"));
    assert!(read(without_header.collect::<Vec<_>>().join("\n")).is_ok());
}
