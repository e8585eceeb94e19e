//! The answer to "should I switch?", for one trace.

use pagepool::trace::measure::{AsRecorded, Profile, Stop, knows_progress, ran_on_pagepool};

use super::evidence::{Evidence, is_gain};
use super::prediction::{Prediction, TOLERANCE, caveats_from_repeats, has_moves};
use crate::input::traces::Workload;
use crate::output::text::size;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Gain,
    NothingToGain,
    /// The recorded run was on pagepool.
    AlreadyPagepool,
    /// The file does not say what its allocator reserved, or supports no verdict.
    Unknown,
    /// The replay did not finish.
    Stopped,
}

pub struct Verdict {
    pub answer: Answer,
    pub recorded: Option<usize>,
    pub recorded_at_start: Option<usize>,
    /// What pagepool reserves on the simulated device with the trace's own settings, or what the
    /// recorded allocator began with if that is more.
    pub predicted: Option<usize>,
    pub smallest_device: Option<usize>,
    pub summary: String,
    pub cause: Option<String>,
    /// Why a live run may differ, a sentence each.
    pub caveats: Vec<String>,
}

impl Answer {
    pub fn key(self) -> &'static str {
        match self {
            Self::Gain => "gain",
            Self::NothingToGain => "nothing to gain",
            Self::AlreadyPagepool => "already pagepool",
            Self::Unknown => "unknown",
            Self::Stopped => "stopped",
        }
    }
}

impl Verdict {
    pub fn new(
        workload: &Workload,
        recorded: Option<&AsRecorded>,
        evidence: &Evidence,
        prediction: &Result<Prediction, Stop>,
        smallest_device: Option<usize>,
    ) -> Self {
        let mut verdict = Self {
            answer: Answer::Unknown,
            recorded: recorded.map(|recorded| recorded.peak_reserved),
            recorded_at_start: recorded.and_then(|recorded| recorded.at_start),
            predicted: None,
            smallest_device: None,
            summary: String::new(),
            cause: None,
            caveats: Vec::new(),
        };
        let earlier = verdict.recorded_at_start.unwrap_or(0);
        match (evidence, prediction) {
            (_, Err(stop)) => {
                verdict.answer = Answer::Stopped;
                verdict.summary = match stop {
                    Stop::OutOfMemory(_) => {
                        "pagepool runs out of memory on this device, or within its limit.".into()
                    }
                    stop => format!("The replay stopped: {stop}."),
                };
            }
            (Evidence::Lacking { why, advice }, Ok(_)) => {
                verdict.summary = format!("This file supports no verdict: {why}.");
                verdict.cause = Some((*advice).into());
                verdict.caveats.push("The rows cover only what the file shows.".into());
            }
            (Evidence::Bounded { theirs, start }, Ok(prediction)) => {
                let ours = prediction.run.peak_reserved;
                (verdict.answer, verdict.summary) = judge_bounded(workload, *theirs, *start, ours);
                verdict.predicted = Some(*start);
                verdict.caveats = caveats(workload, verdict.answer, recorded, prediction);
            }
            (Evidence::Silent | Evidence::Whole, Ok(prediction)) => {
                (verdict.answer, verdict.summary) = judge(workload, verdict.recorded, prediction);
                verdict.predicted = Some(prediction.run.peak_reserved);
                verdict.cause = cause(workload, verdict.answer, verdict.recorded, &prediction.run);
                verdict.caveats = caveats(workload, verdict.answer, recorded, prediction);
            }
        }
        if !matches!(evidence, Evidence::Lacking { .. }) {
            // The work before the history has to fit too.
            verdict.smallest_device = smallest_device.map(|bytes| bytes.max(earlier));
            if let Ok(Prediction { run, .. }) = prediction {
                verdict.caveats.extend(caveats_from_repeats(
                    workload,
                    run,
                    verdict.smallest_device,
                ));
            }
        }
        if let Some(bytes) = verdict.smallest_device {
            verdict.summary += &format!(" It fits a device with {} free.", size(bytes));
        }
        verdict
    }
}

/// The share by which `ours` is above `theirs`.
fn excess(ours: usize, theirs: usize) -> f64 {
    ours as f64 / theirs as f64 - 1.0
}

fn judge(workload: &Workload, theirs: Option<usize>, prediction: &Prediction) -> (Answer, String) {
    let ours = prediction.run.peak_reserved;
    let (live, predicted) = (size(workload.outline.peak_live), size(ours));
    let Some(theirs) = theirs else {
        let summary = format!(
            "pagepool would reserve {predicted} for {live} live. The file does not say what its own \
             allocator reserved, so compare this with a figure from your own run."
        );
        return (Answer::Unknown, summary);
    };
    let (share, recorded) = (excess(ours, theirs), size(theirs));
    let difference = match ours.cmp(&theirs) {
        std::cmp::Ordering::Equal => "the same".into(),
        order => {
            format!("{:.1}% {}", 100.0 * share.abs(), if order.is_lt() { "less" } else { "more" })
        }
    };
    let both = format!("the recorded run reserved {recorded} for {live} live, and");
    if ran_on_pagepool(&workload.trace) {
        let replay = if prediction.spread.is_some() { "median replay" } else { "replay" };
        let summary =
            format!("This is pagepool already: {both} its {replay} {predicted}, {difference}.");
        return (Answer::AlreadyPagepool, summary);
    }
    let (answer, start) = match is_gain(ours, theirs) {
        true => (Answer::Gain, "There is memory to gain"),
        false => (Answer::NothingToGain, "There is nothing to gain in memory"),
    };
    (answer, format!("{start}: {both} pagepool would reserve {predicted}, {difference}."))
}

/// For a file whose allocator held `start` before the history, which is more than `ours`.
fn judge_bounded(
    workload: &Workload,
    theirs: usize,
    start: usize,
    ours: usize,
) -> (Answer, String) {
    let (recorded, live) = (size(theirs), size(workload.outline.peak_live));
    let shown = format!("the recorded run reserved {recorded} for {live} live");
    if !is_gain(ours, theirs) {
        let summary = format!(
            "There is nothing to gain in memory: {shown}, and pagepool would reserve about as much."
        );
        return (Answer::NothingToGain, summary);
    }
    let summary = format!(
        "There is memory to gain: {shown}. It held {} before the history began, for work that the \
         file does not show. If pagepool needs all of that too, it still reserves {:.1}% less.",
        size(start),
        -100.0 * excess(start, theirs)
    );
    (Answer::Gain, summary)
}

fn cause(
    workload: &Workload,
    answer: Answer,
    theirs: Option<usize>,
    run: &Profile,
) -> Option<String> {
    let outline = &workload.outline;
    let beyond_live = |bytes: usize| bytes.saturating_sub(outline.peak_live);
    let (waste, ours) = (run.waste?, beyond_live(run.peak_reserved));
    let parts = [
        (waste.rounding, "rounding"),
        (waste.idle_pages, "idle pages in its buckets"),
        (waste.chunk_edges, "free space in its chunks"),
        (waste.pending, "memory that waits for queued work"),
    ];
    let (_, main) = parts.into_iter().max_by_key(|(bytes, _)| *bytes)?;
    let own = match ours {
        0 => "pagepool holds no more than the live peak".into(),
        _ => format!("pagepool holds {} beyond the live peak, mainly {main}", size(ours)),
    };
    let Some(theirs) = theirs.map(beyond_live).filter(|_| answer != Answer::AlreadyPagepool) else {
        return Some(format!("{own}."));
    };
    let held = format!("The recorded allocator held {} beyond the live peak", size(theirs));
    Some(if answer != Answer::Gain {
        format!("{own}, and the recorded allocator held {}.", size(theirs))
    } else if beyond_live(outline.stream_peaks) >= theirs / 2 {
        format!(
            "{held}, mostly as each stream keeps its own memory; pagepool passes it between them."
        )
    } else {
        format!(
            "{held}, in free blocks that it kept and did not reuse; pagepool moves such memory to \
             the requests that need it."
        )
    })
}

fn caveats(
    workload: &Workload,
    answer: Answer,
    recorded: Option<&AsRecorded>,
    Prediction { run, first_peak, spread, is_marginal }: &Prediction,
) -> Vec<String> {
    let is_off = |live: &AsRecorded| {
        [run.peak_reserved, *first_peak]
            .iter()
            .any(|peak| excess(*peak, live.peak_reserved).abs() > TOLERANCE)
    };
    let all = [
        (
            *is_marginal,
            "With slightly other timing a replay ran out of memory, so leave more room.",
        ),
        (
            has_moves(run) && workload.step_time().is_none(),
            "The file has no step time, so the replay moves memory as if that were free. A live run \
             with little time between its requests reserves more.",
        ),
        (
            workload.outline.streams > 1 && !knows_progress(&workload.trace),
            "The file does not say how far the host ran ahead of its streams. A live run that \
             seldom waits for the device reserves more.",
        ),
        (
            answer == Answer::AlreadyPagepool && recorded.is_some_and(is_off),
            "A replay is over 5% from the live run, so take the rows as a guide only. The \
             pool trades memory for time, and a recording has no time for each kernel or driver call.",
        ),
    ];
    let spread = spread.iter().map(|peaks| {
        format!(
            "The peak depends on timing: with up to a fifth more or less time for moves, replays \
             reserve from {} to {}. The prediction is their median, and each row is one replay.",
            size(*peaks.start()),
            size(*peaks.end())
        )
    });
    spread.chain(all.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into())).collect()
}
