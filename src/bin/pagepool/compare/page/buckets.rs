//! The plots of each pool's buckets: a small panel for each pool, all on one scale.

use pagepool::{BucketStats, Usage};

use super::svg::{BLUE, Frame, ORANGE, document, round_count, round_size, shortened};
use crate::compare::results::Section;
use crate::output::text::{markup, size};

const COLUMNS: usize = 4;
const CELL: (usize, usize) = (300, 165);
const HEADER: usize = 26;
/// The plotted area of a panel, and its place in the cell.
const PLOT: (f64, f64) = (216.0, 106.0);
const ORIGIN: (usize, usize) = (66, 30);
const NAME_LETTERS: usize = 30;

/// One figure of the buckets, as two series.
struct Sheet {
    title: &'static str,
    /// The series behind, and that in front.
    series: [&'static str; 2],
    values: fn(&Usage) -> [usize; 2],
    label: fn(usize) -> String,
    round: fn(usize) -> usize,
}

const SHEETS: [Sheet; 2] = [
    Sheet {
        title: "peak memory of each bucket",
        series: ["reserved", "live"],
        values: |usage| [usage.reserved.peak, usage.live.peak],
        label: size,
        round: round_size,
    },
    Sheet {
        title: "requests to each bucket",
        series: ["misses", "hits"],
        values: |usage| [usage.hits + usage.misses, usage.hits].map(|count| count as usize),
        label: |count| count.to_string(),
        round: round_count,
    },
];

/// A pool's name, and those of its buckets that had a request. There is at least one.
type Pool<'a> = (&'a str, &'a [BucketStats]);

pub fn render(Section { workload, rows, .. }: &Section) -> String {
    let pools =
        rows.iter().filter_map(|row| Some((&*row.name, &*row.profile()?.stats.as_ref()?.buckets)));
    let pools: Vec<Pool<'_>> = pools.filter(|(_, buckets)| !buckets.is_empty()).collect();
    SHEETS.iter().filter_map(|sheet| sheet.render(&workload.name, &pools)).collect()
}

impl Sheet {
    fn render(&self, trace: &str, pools: &[Pool<'_>]) -> Option<String> {
        let buckets = pools.iter().flat_map(|(_, buckets)| *buckets);
        let highest = buckets.flat_map(|bucket| (self.values)(&bucket.usage)).max()?;
        let frame = Frame { width: PLOT.0, height: PLOT.1, top: (self.round)(highest) };
        let (width, height) = (COLUMNS * CELL.0, HEADER + pools.len().div_ceil(COLUMNS) * CELL.1);
        let mut body = String::new();
        for ((name, colour), x) in
            self.series.iter().zip([ORANGE, BLUE]).zip([width - 190, width - 90])
        {
            body +=
                &format!("<rect x=\"{x}\" y=\"5\" width=\"12\" height=\"12\" fill=\"{colour}\"/>");
            body += &format!("<text x=\"{}\" y=\"16\">{name}</text>", x + 17);
        }
        for (index, pool) in pools.iter().enumerate() {
            let x = index % COLUMNS * CELL.0 + ORIGIN.0;
            let y = HEADER + index / COLUMNS * CELL.1 + ORIGIN.1;
            body +=
                &format!("<g transform=\"translate({x} {y})\">{}</g>", self.panel(frame, *pool));
        }
        Some(document(&format!("{trace}: {}, by page size", self.title), width, height, &body))
    }

    fn panel(&self, frame: Frame, (name, buckets): Pool<'_>) -> String {
        let mut svg = format!(
            "<text y=\"-10\" font-weight=\"bold\">{}</text>",
            shortened(name, NAME_LETTERS)
        );
        svg += &frame.grid(self.label);
        for (index, colour) in [ORANGE, BLUE].into_iter().enumerate() {
            let values = buckets.iter().map(|bucket| (self.values)(&bucket.usage)[index]);
            svg += &frame.area(&values.collect::<Vec<_>>(), &format!("fill=\"{colour}\""));
        }
        let (count, last) = (buckets.len() as f64, buckets.len() - 1);
        for (index, bucket) in buckets.iter().enumerate() {
            svg += &format!(
                "<rect x=\"{:.2}\" width=\"{:.2}\" height=\"{}\" opacity=\"0\"><title>{}</title></rect>",
                index as f64 * frame.width / count,
                frame.width / count,
                frame.height,
                markup(&tip(bucket))
            );
            if [0, last / 2, last].contains(&index) {
                svg += &frame.tick((index as f64 + 0.5) / count, &short_size(bucket.max_bytes));
            }
        }
        svg
    }
}

fn tip(BucketStats { max_bytes, usage, .. }: &BucketStats) -> String {
    let [top, live, reserved] = [*max_bytes, usage.live.peak, usage.reserved.peak].map(size);
    let Usage { hits, misses, .. } = usage;
    format!("up to {top}: {live} live, {reserved} reserved, {hits} hits, {misses} misses")
}

/// As in `1.50G`.
fn short_size(bytes: usize) -> String {
    size(bytes).replace("iB", "").replace(' ', "")
}
