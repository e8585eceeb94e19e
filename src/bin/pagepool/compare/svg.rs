//! Drawing a sheet of small plots. A sheet is one line of the page, and a whole SVG file by itself.

use crate::output::text::{markup, printable};

/// Mid tones, which read on light and dark backgrounds.
pub const BLUE: &str = "#3b82d9";
pub const ORANGE: &str = "#e0822e";
const GREY: &str = "#737b85";

const COLUMNS: usize = 4;
const CELL: (usize, usize) = (250, 185);
const HEADER: usize = 34;
/// The plotted area of a panel, and its place in the cell.
const WIDTH: f64 = 168.0;
const HEIGHT: f64 = 116.0;
const ORIGIN: (usize, usize) = (58, 30);
/// The characters that fit a panel's title and a sheet's.
const PANEL_TITLE: usize = 20;
const SHEET_TITLE: usize = 85;

pub struct Panel {
    pub name: String,
    /// Shown at the right of the name.
    pub remark: String,
    /// Pairs of values, drawn as equally wide columns. The second of a pair is in front.
    pub columns: Vec<[usize; 2]>,
    /// What a pointer on each column shows, if anything.
    pub tips: Vec<String>,
    /// The labels under the plot, each with its position as a share of the width.
    pub labels: Vec<(f64, String)>,
}

pub struct Sheet {
    pub title: String,
    /// The name and colour of the series behind, and of that in front.
    pub series: [(&'static str, &'static str); 2],
    /// The label of a value on the upright axis.
    pub label: fn(usize) -> String,
    /// A round value at or above this one, whose half is round too.
    pub ceiling: fn(usize) -> usize,
    pub panels: Vec<Panel>,
}

impl Sheet {
    pub fn render(&self) -> String {
        if self.panels.is_empty() {
            return String::new();
        }
        let (width, height) =
            (COLUMNS * CELL.0, HEADER + self.panels.len().div_ceil(COLUMNS) * CELL.1);
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" role=\"img\" aria-label=\"{}\" \
             width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
             font-family=\"sans-serif\" font-size=\"12\" fill=\"{GREY}\">\
             <text x=\"2\" y=\"18\" font-size=\"15\" font-weight=\"bold\">{}</text>",
            markup(&self.title),
            shortened(&self.title, SHEET_TITLE),
        );
        for ((name, colour), x) in self.series.iter().zip([width - 190, width - 90]) {
            svg +=
                &format!("<rect x=\"{x}\" y=\"7\" width=\"12\" height=\"12\" fill=\"{colour}\"/>");
            svg += &format!("<text x=\"{}\" y=\"18\" font-size=\"14\">{name}</text>", x + 17);
        }
        for (index, panel) in self.panels.iter().enumerate() {
            let x = index % COLUMNS * CELL.0 + ORIGIN.0;
            let y = HEADER + index / COLUMNS * CELL.1 + ORIGIN.1;
            svg += &format!("<g transform=\"translate({x} {y})\">{}</g>", self.panel(panel));
        }
        svg + "</svg>\n"
    }

    fn panel(&self, panel: &Panel) -> String {
        let mut svg = format!(
            "<text x=\"{}\" y=\"-13\" font-size=\"13\" font-weight=\"bold\">{}</text>",
            2 - ORIGIN.0 as isize,
            shortened(&panel.name, PANEL_TITLE)
        );
        let Some(highest) = panel.columns.iter().flatten().max() else {
            return svg + &text(WIDTH / 2.0, HEIGHT / 2.0, "middle", &panel.remark);
        };
        svg += &text(WIDTH, -13.0, "end", &panel.remark);
        let top = (self.ceiling)(*highest);
        for (value, y) in [(0, HEIGHT), (top / 2, HEIGHT / 2.0), (top, 0.0)] {
            svg += &format!("<path d=\"M0 {y}H{WIDTH}\" stroke=\"{GREY}\" stroke-opacity=\".4\"/>");
            svg += &text(-5.0, y + 4.0, "end", &(self.label)(value));
        }
        for (index, (_, colour)) in self.series.iter().enumerate() {
            let heights = panel.columns.iter().map(|pair| pair[index] as f64 / top as f64);
            svg +=
                &format!("<path d=\"{}\" fill=\"{colour}\"/>", steps(&heights.collect::<Vec<_>>()));
        }
        let step = WIDTH / panel.columns.len() as f64;
        for (index, tip) in panel.tips.iter().enumerate() {
            svg += &format!(
                "<rect x=\"{:.2}\" width=\"{step:.2}\" height=\"{HEIGHT}\" opacity=\"0\">\
                 <title>{}</title></rect>",
                index as f64 * step,
                markup(tip)
            );
        }
        for (share, label) in &panel.labels {
            let anchor = if *share == 1.0 { "end" } else { "middle" };
            svg += &format!("<path d=\"M{:.1} {HEIGHT}v4\" stroke=\"{GREY}\"/>", share * WIDTH);
            svg += &text(share * WIDTH, HEIGHT + 17.0, anchor, label);
        }
        svg
    }
}

fn text(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y}\" text-anchor=\"{anchor}\">{}</text>", markup(text))
}

/// The content of a text element. One that is too long loses its middle, and shows whole as a tip.
fn shortened(name: &str, most: usize) -> String {
    let all: Vec<_> = printable(name).chars().collect();
    if all.len() <= most {
        return markup(name);
    }
    let kept = [&all[..most / 2], &['…'], &all[all.len() - most / 2..]].concat();
    format!("<title>{}</title>{}", markup(name), markup(&String::from_iter(kept)))
}

/// The outline of columns with these heights, from 0 to 1.
fn steps(heights: &[f64]) -> String {
    let (mut path, mut drawn) = (format!("M0 {HEIGHT}"), 0);
    for run in heights.chunk_by(|a, b| a == b) {
        drawn += run.len();
        let (x, y) = (WIDTH * drawn as f64 / heights.len() as f64, HEIGHT * (1.0 - run[0]));
        path += &format!("V{y:.1}H{x:.1}");
    }
    path + &format!("V{HEIGHT}Z")
}
