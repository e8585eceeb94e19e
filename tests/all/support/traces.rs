//! Making, reading and replaying traces.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use pagepool::backing::sim::SimDevice;
use pagepool::trace::{Replay, Report, Trace};

use super::{KIB, MIB, config, random};

/// Reads a file of any format. Errors call it `t`.
pub fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, String> {
    Trace::read("t", bytes.as_ref()).map_err(|error| error.to_string())
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// A replay on the simulated device, with its checks on.
pub fn replay(trace: &Trace, settings: &str) -> Report {
    Replay::new(trace, &config(settings)).verify(true).on_sim(&SimDevice::default()).unwrap()
}

/// A short trace on two streams whose sizes grow with each step, with a step time of 10 ms.
pub fn growing_trace(seed: u64) -> String {
    let (mut below, mut text) = (random(seed), String::from("# median step 10 ms\n"));
    for step in 0..6 {
        let ids = 8 * step..8 * step + 8;
        for id in ids.clone() {
            let most = if id % 4 == 0 { 40 * KIB } else { (30 + 10 * step) * MIB };
            text += &format!("a {id} {} 0\n", 1 + below(most));
        }
        text += &format!("u {} 1\n", ids.start + 1);
        // Some stay, and stand in the way of later ones.
        text.extend(ids.filter(|id| id % 8 != 2).map(|id| format!("f {id}\n")));
        text += "s\n";
    }
    text
}
