//! What the plots share. A plot is one line of the page, and a whole SVG file by itself.

use crate::output::text::{markup, printable};

/// Mid tones, which read on light and dark backgrounds.
pub const BLUE: &str = "#3b82d9";
pub const ORANGE: &str = "#e0822e";
pub const GREY: &str = "#737b85";

/// The characters that fit a plot's title.
const TITLE: usize = 85;

pub fn document(title: &str, width: usize, height: usize, body: &str) -> String {
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" role=\"img\" aria-label=\"{}\" \
         width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
         font-family=\"sans-serif\" font-size=\"12\" fill=\"{GREY}\">\
         <text x=\"2\" y=\"16\" font-size=\"14\" font-weight=\"bold\">{}</text>{body}</svg>\n",
        markup(title),
        shortened(title, TITLE),
    )
}

pub fn text(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>", markup(text))
}

/// The content of a text element. One that is too long loses its middle, and shows whole as a tip.
pub fn shortened(name: &str, most: usize) -> String {
    let all: Vec<_> = printable(name).chars().collect();
    if all.len() <= most {
        return markup(name);
    }
    let kept = [&all[..most / 2], &['…'], &all[all.len() - most / 2..]].concat();
    format!("<title>{}</title>{}", markup(name), markup(&String::from_iter(kept)))
}

/// The plotted area, with its top left corner at the origin.
#[derive(Clone, Copy)]
pub struct Frame {
    pub width: f64,
    pub height: f64,
    /// The value at its top edge.
    pub top: usize,
}

impl Frame {
    /// The level lines at the bottom, the middle and the top, with their labels.
    pub fn grid(self, label: fn(usize) -> String) -> String {
        let line = |value: usize| {
            let (y, width) = (self.y(value), self.width);
            format!("<path d=\"M0 {y:.1}H{width}\" stroke=\"{GREY}\" stroke-opacity=\".4\"/>")
                + &text(-5.0, y + 4.0, "end", &label(value))
        };
        [0, self.top / 2, self.top].map(line).concat()
    }

    /// A tick and a label under it, at this share of its width.
    pub fn tick(self, share: f64, label: &str) -> String {
        let (x, anchor) = (share * self.width, if share == 1.0 { "end" } else { "middle" });
        format!("<path d=\"M{x:.1} {}v4\" stroke=\"{GREY}\"/>", self.height)
            + &text(x, self.height + 17.0, anchor, label)
    }

    fn y(self, value: usize) -> f64 {
        self.height * (1.0 - value as f64 / self.top as f64)
    }

    /// The path along the tops of equally wide columns. There must be at least one.
    pub fn steps(self, values: &[usize]) -> String {
        let (mut path, mut drawn) = (format!("M0 {:.1}", self.y(values[0])), 0);
        for run in values.chunk_by(|a, b| a == b) {
            drawn += run.len();
            let x = self.width * drawn as f64 / values.len() as f64;
            path += &format!("V{:.1}H{x:.1}", self.y(run[0]));
        }
        path
    }

    /// Those columns, filled.
    pub fn area(self, values: &[usize], style: &str) -> String {
        format!("<path d=\"{}V{}H0Z\" {style}/>", self.steps(values), self.height)
    }
}

/// A round size at or above this one, whose half is round too.
pub fn round_size(bytes: usize) -> usize {
    let unit = 1 << ((bytes / 2).max(1).ilog2() / 10 * 10);
    round_count(bytes.div_ceil(unit)).saturating_mul(unit)
}

pub fn round_count(count: usize) -> usize {
    let step = 10_usize.pow((count / 4).max(1).ilog10());
    count.max(1).next_multiple_of(2 * step)
}
