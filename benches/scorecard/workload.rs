//! The traces to score. They are kept as text, so that they can be written out and scaled.

use std::fmt::Write;
use std::fs::{self, File};
use std::io;

use flate2::read::GzDecoder;
use pagepool::trace::Trace;

use crate::{Result, families};

const BUNDLED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/traces");

pub struct Workload {
    pub name: String,
    pub text: String,
}

impl Workload {
    /// The recorded traces, in order of name.
    pub fn bundled() -> Result<Vec<Self>> {
        let mut workloads = Vec::new();
        for entry in fs::read_dir(BUNDLED)? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".trace.gz") {
                let text = io::read_to_string(GzDecoder::new(File::open(entry.path())?))?;
                workloads.push(Self { name: name.into(), text });
            }
        }
        workloads.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(workloads)
    }

    /// One trace of each family.
    pub fn made_up(seed: u64) -> impl Iterator<Item = Self> {
        let all = families::ALL.iter();
        all.map(move |family| Self { name: family.name.into(), text: family.text(seed) })
    }

    pub fn trace(&self) -> Result<Trace> {
        Ok(Trace::read(&self.name, self.text.as_bytes())?)
    }

    /// The trace with every size multiplied by `factor`.
    pub fn scaled(&self, factor: f64) -> Result<Trace> {
        let mut text = String::with_capacity(self.text.len());
        for line in self.text.lines() {
            if let ["a", id, bytes, stream] = line.split_whitespace().collect::<Vec<_>>()[..] {
                let bytes = (bytes.parse::<f64>()? * factor) as usize;
                writeln!(text, "a {id} {bytes} {stream}")?;
            } else {
                writeln!(text, "{line}")?;
            }
        }
        Ok(Trace::read(&self.name, text.as_bytes())?)
    }
}
