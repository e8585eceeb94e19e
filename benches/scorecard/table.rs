//! The scores as a Markdown table.

use crate::score::Score;

pub fn print(scores: &[Score]) {
    println!(
        "| Trace | Reserved / live | Driver time | Smallest device / live \
         | Smallest device / live, no pooling | Spread | Beaten by |"
    );
    println!("|---|--:|--:|--:|--:|--:|---|");
    for Score { name, default, fit, unpooled_fit, spread, beaten_by } in scores {
        let rival = beaten_by.map_or(String::new(), |(setting, cost)| {
            format!("`{setting}` ({:.3}, {})", cost.reserved, percent(cost.driver_share))
        });
        println!(
            "| {name} | {:.3} | {} | {fit:.3} | {unpooled_fit:.3} | {spread:.3} | {rival} |",
            default.reserved,
            percent(default.driver_share),
        );
    }
    // Driver time and spread can be zero, so they have no useful geometric mean.
    println!(
        "| Geometric mean | {:.3} | | {:.3} | {:.3} | | |",
        geometric_mean(scores, |score| score.default.reserved),
        geometric_mean(scores, |score| score.fit),
        geometric_mean(scores, |score| score.unpooled_fit),
    );
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn geometric_mean(scores: &[Score], figure: impl Fn(&Score) -> f64) -> f64 {
    let sum: f64 = scores.iter().map(|score| figure(score).ln()).sum();
    (sum / scores.len() as f64).exp()
}
