//! A folder to run the command in, with files that last from one run to the next.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::{KIB, MIB, random};

pub struct Folder(TempDir);

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| std::fs::write(folder.path(name), text).unwrap());
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn file_count(&self) -> usize {
        std::fs::read_dir(&self.0).unwrap().count()
    }

    /// With no GPU in sight. Spaces separate the arguments.
    pub fn pagepool(&self, arguments: &str) -> Outcome {
        self.pagepool_with(arguments, "")
    }

    pub fn pagepool_with(&self, arguments: &str, variable: &str) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pagepool"));
        command.envs([("PAGEPOOL_CONF", variable), ("CUDA_VISIBLE_DEVICES", "")]);
        self.run(command, arguments)
    }

    pub fn run(&self, mut command: Command, arguments: &str) -> Outcome {
        let output = command.args(arguments.split(' ')).current_dir(&self.0).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        Outcome { status: output.status.code().expect(&stderr), stdout, stderr }
    }
}

impl Outcome {
    /// What a run that succeeded printed.
    pub fn text(self) -> String {
        assert_eq!(self.status, 0, "{}", self.stderr);
        self.stdout
    }

    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }
}

/// The row of that name, for one trace in the JSON of a comparison.
pub fn row<'a>(trace: &'a Value, name: &str) -> &'a Value {
    trace["rows"].as_array().unwrap().iter().find(|row| row["name"] == name).expect(name)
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
