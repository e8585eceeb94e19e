//! The main plot: every allocator's reserved bytes over time, and beside that their peaks as bars.

use super::svg::{BLUE, Frame, GREY, ORANGE, document, round_size, shortened, text};
use crate::compare::results::{AS_RECORDED, Row, Section};
use crate::output::text::size;

const WIDTH: usize = 1200;
/// The plotted area, and its place.
const PLOT: (f64, f64) = (660.0, 230.0);
const ORIGIN: (usize, usize) = (66, 32);
/// Where the key starts, and in each of its lines the name and the bar.
const KEY: f64 = 690.0;
const NAME: f64 = 26.0;
const BAR: f64 = 150.0;
const LONGEST_BAR: f64 = 170.0;
const LINE: usize = 22;
const NAME_LETTERS: usize = 18;

/// The plot leaves this much room above the rows that the verdict is about. A wasteful preset goes
/// off its top, rather than flatten them.
const HEADROOM: f64 = 1.2;
const OTHER_COLOURS: [&str; 7] =
    ["#2fa36b", "#a566d1", "#d4507a", "#1fa3b5", "#a8921c", "#8a6d5c", "#6c74e0"];

pub fn render(section @ Section { workload, rows, .. }: &Section) -> String {
    let histories = rows.iter().filter_map(|row| Some(row.memory()?.1));
    let live = histories.into_iter().find(|history| !history.is_empty());
    let Some(live) = live.filter(|_| workload.outline.peak_live > 0) else { return String::new() };
    // The recorded allocator, if it is known, and the pool with the trace's own settings.
    let main = 1 + usize::from(section.row(AS_RECORDED).is_some());
    let peaks = || rows.iter().map(|row| row.peak_reserved().unwrap_or(0));
    let highest = peaks().take(main).fold(workload.outline.peak_live, usize::max);
    let longest = peaks().fold(highest, usize::max);
    let top = round_size(longest.min((highest as f64 * HEADROOM) as usize));
    let frame = Frame { width: PLOT.0, height: PLOT.1, top };

    let live: Vec<_> = live.iter().map(|slice| slice.live).collect();
    let shade = format!("fill=\"{GREY}\" fill-opacity=\".3\"");
    let (mut curves, mut key) = (String::new(), String::new());
    for (index, row) in rows.iter().enumerate() {
        let (colour, thickness) = match index.checked_sub(main) {
            Some(other) => (OTHER_COLOURS[other % OTHER_COLOURS.len()], 1.0),
            None => (if index + 1 == main { BLUE } else { ORANGE }, 2.5),
        };
        let pen = format!("fill=\"none\" stroke=\"{colour}\" stroke-width=\"{thickness}\"");
        // The first rows are drawn last, on top.
        curves.insert_str(0, &curve(frame, row, &pen));
        let figure = row.peak_reserved().map_or(row.status().into(), |peak| {
            let ratio = workload.over_live(peak).unwrap_or_default();
            format!("{}, {ratio:.2}×{}", size(peak), if peak > top { " ↑" } else { "" })
        });
        let length = row.peak_reserved().unwrap_or(0) as f64 / longest as f64;
        let sample = format!("<path d=\"M0 -4h20\" {pen}/>");
        key +=
            &key_line(index, &sample, &row.name, (length, &format!("fill=\"{colour}\"")), &figure);
    }
    let sample = format!("<rect y=\"-10\" width=\"20\" height=\"12\" {shade}/>");
    let length = workload.outline.peak_live as f64 / longest as f64;
    key +=
        &key_line(rows.len(), &sample, "live", (length, &shade), &size(workload.outline.peak_live));

    // An inner `svg` clips the curves.
    let body = format!(
        "<g transform=\"translate({} {})\">{}{}<svg width=\"{}\" height=\"{}\">{curves}</svg>{}{}{key}</g>",
        ORIGIN.0,
        ORIGIN.1,
        frame.grid(size),
        frame.area(&live, &shade),
        PLOT.0,
        PLOT.1,
        frame.tick(0.0, "0"),
        frame.tick(1.0, &format!("{} events", workload.outline.events)),
    );
    let height = ORIGIN.1 + (PLOT.1 as usize + 22).max((rows.len() + 1) * LINE);
    document(
        &format!("{}: reserved memory over time, and its peak", workload.name),
        WIDTH,
        height,
        &body,
    )
}

/// A row that has only a peak is a dashed level.
fn curve(frame: Frame, row: &Row, pen: &str) -> String {
    let (values, dashes) = match row.memory() {
        None => return String::new(),
        Some((peak, [])) => (vec![peak], " stroke-dasharray=\"8 5\""),
        Some((_, history)) => (history.iter().map(|slice| slice.reserved).collect(), ""),
    };
    format!("<path d=\"{}\" {pen}{dashes}/>", frame.steps(&values))
}

/// `bar` is its share of the longest, and its style.
fn key_line(index: usize, sample: &str, name: &str, bar: (f64, &str), figure: &str) -> String {
    let (length, style) = (bar.0 * LONGEST_BAR, bar.1);
    format!(
        "<g transform=\"translate({KEY} {})\">{sample}<text x=\"{NAME}\">{}</text>\
         <rect x=\"{BAR}\" y=\"-11\" width=\"{length:.1}\" height=\"14\" {style}/>{}</g>",
        8 + index * LINE,
        shortened(name, NAME_LETTERS),
        text(BAR + length + 6.0, 0.0, "start", figure),
    )
}
