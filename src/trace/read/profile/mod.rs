//! The Chrome traces of PyTorch's profiler. `events` takes the few events that matter from the JSON
//! as it streams by, `clock` puts one device's in order, and `timeline` makes them a trace.

mod clock;
mod events;
mod fields;
mod timeline;

use std::io::Read;

use super::Problem;
use super::capped::Capped;
use crate::trace::Trace;

/// Bounds on a profiler trace. They keep a wrong or runaway file from taking all memory or time.
#[derive(Clone, Copy)]
struct ProfileLimits {
    /// The size of the file, after unzipping.
    bytes: u64,
    /// The number of events that are kept: those of GPU memory, and steps.
    events: usize,
}

const LIMITS: ProfileLimits = ProfileLimits { bytes: 16 << 30, events: 16_000_000 };

/// Whether JSON that starts with this text is one. No snapshot has any of these keys.
pub(super) fn is_one(text: &[u8]) -> bool {
    let text: String = String::from_utf8_lossy(text).split_whitespace().collect();
    let keys = ["traceEvents", "schemaVersion", "deviceProperties", "ph"];
    keys.iter().any(|key| text.contains(&format!("\"{key}\":")))
}

pub(super) fn read(input: impl Read, device: Option<usize>) -> Result<Trace, Problem> {
    read_within(input, device, LIMITS).map_err(|problem| (None, problem))
}

fn read_within(
    input: impl Read,
    device: Option<usize>,
    limits: ProfileLimits,
) -> Result<Trace, String> {
    let input = Capped::new(input, limits.bytes, "profiler trace");
    timeline::to_trace(events::read(input, limits.events)?, device)
}

#[cfg(test)]
mod tests {
    use std::io::repeat;

    use super::*;

    #[test]
    fn each_limit_stops_an_endless_input() {
        let refusal = |bytes, start: &str, byte| {
            let (input, limits) =
                (start.as_bytes().chain(repeat(byte)), ProfileLimits { bytes, events: 2 });
            read_within(input, None, limits).unwrap_err()
        };
        let steps = format!("[{}", r#"{"name": "ProfilerStep#1", "ts": 1, "dur": 1},"#.repeat(3));
        for (message, limit) in [
            (refusal(1 << 20, "[", b' '), "at most 1.00 MiB"),
            (refusal(1 << 20, &steps, b' '), "at most 2 events of memory and steps"),
            (refusal(u64::MAX, r#"[{"name": ""#, b'x'), "an event may have at most 16 MiB"),
            (refusal(u64::MAX, r#"{"other": "#, b'['), "an event may have at most 16 MiB"),
        ] {
            assert!(message.contains(limit), "{message}");
        }
    }
}
