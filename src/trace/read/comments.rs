//! What the comments of a trace say about its run. None of them can make a trace unreadable.
//!
//! Before the first event, a comment may give the step time as `median step 64 ms` (or in `us` or
//! `s`), and the peak of the run's own allocator as `allocator reserved BYTES`. Remarks are comments
//! too, so that a release which does not know one can still read the trace:
//!
//! - `settings LIST`: those that differ from the defaults, with shares of the device as bytes. The
//!   command starts from them, while [`Replay`](crate::trace::Replay) takes the config it is given.
//! - `reserved BYTES`: what the pool has from here on.
//! - `behind N`: the device has yet to finish the last N steps.
//! - `waited COUNT MICROSECONDS`: the pool's waits in this step, which the governor weighs.
//! - `mapped COUNT MICROSECONDS`: the chunks mapped in this step, without pinned host chunks. A
//!   replay's governor charges each move their mean time, which on a busy device can be many times
//!   the simulated price. The report still has that price.
//! - `unfenced`: some stream could not be followed in this step. It was capturing, may have been
//!   destroyed, or is not among the first 256.

use std::time::Duration;

use super::builder::Builder;
use super::{counted, quoted};
use crate::config::Config;
use crate::trace::Trace;

const REMARK: &str = "pagepool:";

#[derive(Default)]
pub(super) struct Comments {
    step_time: Option<Duration>,
    /// Why the first step time that was not taken was not.
    bad_step_time: Option<String>,
    /// The line of the first remark that could not be read, and how many there were.
    bad_remarks: Option<(u64, usize)>,
}

impl Comments {
    /// Takes the text after a `#`.
    pub fn add(&mut self, builder: &mut Builder, text: &str, line: u64) -> Result<(), String> {
        let text = text.trim().to_lowercase();
        if let Some(remark) = text.strip_prefix(REMARK) {
            let Some(outcome) = add_remark(builder, remark.trim()) else {
                self.bad_remarks.get_or_insert((line, 0)).1 += 1;
                return Ok(());
            };
            return outcome;
        }
        let text: String = text.split_whitespace().collect();
        if let Some((_, time)) = text.split_once("medianstep")
            && self.step_time.is_none()
        {
            self.step_time = read_time(time).filter(|_| builder.is_empty());
            self.bad_step_time.get_or_insert_with(|| match builder.is_empty() {
                true => format!("cannot read {} on line {line} as a step time", quoted(time)),
                false => format!("the step time on line {line} comes after the first event"),
            });
        }
        if let Some((_, bytes)) = text.split_once("allocatorreserved")
            && builder.is_empty()
        {
            let bytes = bytes.trim_end_matches("bytes").trim_end_matches('b');
            builder.recorded.peak_reserved = bytes.parse().ok();
        }
        Ok(())
    }

    pub fn finish(self, trace: &mut Trace) {
        trace.step_time = self.step_time;
        if let Some(why) = self.bad_step_time.filter(|_| self.step_time.is_none()) {
            trace.notes.push(format!(
                "{why}, so the trace has none; begin it with `# median step 64.5 ms`"
            ));
        }
        trace.notes.extend(self.bad_remarks.map(|(line, count)| {
            format!("left out {}, from line {line} on", counted(count, "unreadable remark"))
        }));
    }
}

/// `None` if the remark cannot be read, as that of a later release may not be.
fn add_remark(builder: &mut Builder, remark: &str) -> Option<Result<(), String>> {
    let words: Vec<_> = remark.split_whitespace().collect();
    Some(match words[..] {
        ["reserved", bytes] => builder.reserved(bytes.parse().ok()?),
        ["behind", steps] => builder.behind(steps.parse().ok()?),
        ["waited", count, microseconds] => {
            builder.waited(count.parse().ok()?, Duration::from_micros(microseconds.parse().ok()?))
        }
        ["mapped", count, microseconds] => {
            builder.mapped(count.parse().ok()?, microseconds.parse().ok()?);
            Ok(())
        }
        ["unfenced"] => {
            builder.recorded.has_unfenced_work = true;
            Ok(())
        }
        ["settings", ..] if builder.recorded.has_remarks => Ok(()),
        ["settings", ..] => {
            let mut config = Config::default();
            config.apply_list(&words[1..].join(" ")).ok()?;
            // A trace must not name a file to write, nor make its replays differ.
            (config.record, config.sweep_thread) = (None, false);
            builder.recorded.settings = config.list_of_changes_from(&Config::default());
            builder.recorded.has_remarks = true;
            Ok(())
        }
        _ => return None,
    })
}

/// A number and its unit, at the start of text that has no spaces.
fn read_time(text: &str) -> Option<Duration> {
    let text = text.trim_start_matches("time").trim_start_matches([':', '=']);
    let units = [("ms", 1e3), ("millis", 1e3), ("us", 1e6), ("µs", 1e6), ("s", 1.0)];
    let seconds = units.into_iter().find_map(|(unit, in_a_second)| {
        Some(text.split_once(unit)?.0.parse::<f64>().ok()? / in_a_second)
    });
    Duration::try_from_secs_f64(seconds?).ok().filter(|time| !time.is_zero())
}
