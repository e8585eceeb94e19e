//! PyTorch's memory snapshots. `pickle` and `json` read a file into a `tree`, `device` takes one
//! device's part of that, and `timeline` makes it a trace.

mod device;
mod json;
mod pickle;
mod timeline;
mod tree;
mod words;

use std::io::Read;

use self::device::DeviceHistory;
use self::tree::{Tree, Value};
use super::Problem;
use super::capped::Capped;
use crate::trace::Trace;

/// Bounds on a snapshot. They keep a wrong or runaway file from taking all memory or time.
#[derive(Clone, Copy)]
struct SnapshotLimits {
    /// The size of the file, after unzipping.
    bytes: u64,
    /// The number of values held in memory. A reference to a shared stack frame does not count.
    values: usize,
    /// How many of those may be lists, which take the most memory. An entry has one.
    lists: usize,
    depth: u8,
}

const LIMITS: SnapshotLimits =
    SnapshotLimits { bytes: 16 << 30, values: 100_000_000, lists: 16_000_000, depth: 32 };

pub(super) fn from_pickle(input: impl Read, device: Option<usize>) -> Result<Trace, Problem> {
    read(pickle::read, input, device, &LIMITS).map_err(|problem| (None, problem))
}

pub(super) fn from_json(input: impl Read, device: Option<usize>) -> Result<Trace, Problem> {
    read(json::read, input, device, &LIMITS).map_err(|problem| (None, problem))
}

fn read<R: Read>(
    decode: fn(Capped<R>, &mut Tree) -> Result<Value, String>,
    input: R,
    device: Option<usize>,
    limits: &SnapshotLimits,
) -> Result<Trace, String> {
    let mut tree = Tree::new(limits);
    let root = decode(Capped::new(input, limits.bytes, "snapshot"), &mut tree)?;
    timeline::to_trace(DeviceHistory::choose(tree, root, device)?)
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn each_limit_stops_an_endless_input() {
        let limits = SnapshotLimits { bytes: 1 << 20, values: 1000, lists: 100, depth: 8 };
        let pickled = |start: &'static [u8], byte| {
            read(pickle::read, start.chain(io::repeat(byte)), None, &limits).unwrap_err()
        };
        let json = |start: &'static [u8], byte| {
            read(json::read, start.chain(io::repeat(byte)), None, &limits).unwrap_err()
        };
        let list = format!("[{}", "1,".repeat(2000));
        for (message, limit) in [
            (pickled(b"\x8d\0\0\0\0\0\0\0\x70", b'x'), "at most 1.00 MiB"),
            (json(b"[", b' '), "at most 1.00 MiB"),
            (json(b"[\"", b'x'), "at most 1.00 MiB"),
            // The stack, the memo, and containers.
            (pickled(b"", b'N'), "at most 1000 values"),
            (pickled(b"N", 0x94), "at most 1000 values"),
            (pickled(b"", b'}'), "at most 1000 values"),
            (read(json::read, list.as_bytes(), None, &limits).unwrap_err(), "at most 1000 values"),
            (pickled(b"", b']'), "at most 100 lists"),
            // Marks, and tuples of tuples.
            (pickled(b"", b'('), "at most 8 levels"),
            (pickled(b"N", 0x85), "at most 8 levels"),
            (json(b"", b'['), "at most 8 levels"),
        ] {
            assert!(message.contains(limit), "{message}");
        }
        let (_, message) = from_json(b"[\"".chain(io::repeat(b'x')), None).unwrap_err();
        assert!(message.contains("a string may have at most 16 MiB"), "{message}");
    }
}
