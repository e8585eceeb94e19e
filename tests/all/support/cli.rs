//! The one way in which tests start the `pagepool` command: in a folder of their own.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A temporary folder, whose files last from one run of the command to the next.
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

    /// Runs the command with no GPU in sight. Spaces separate the arguments.
    pub fn pagepool(&self, arguments: &str) -> Outcome {
        self.pagepool_with(arguments, &[])
    }

    /// Like [`pagepool`](Self::pagepool), with these environment variables set.
    pub fn pagepool_with(&self, arguments: &str, variables: &[(&str, &str)]) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pagepool"));
        command.env_remove("PAGEPOOL_CONF").env("CUDA_VISIBLE_DEVICES", "");
        command.envs(variables.iter().copied());
        let output = command.args(arguments.split(' ')).current_dir(&self.0).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        Outcome { status: output.status.code().expect(&stderr), stdout, stderr }
    }
}

impl Outcome {
    /// What a run that succeeded printed.
    pub fn text(&self) -> String {
        assert_eq!(self.status, 0, "{}", self.stderr);
        self.stdout.clone()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }
}

/// The row of that name, for one trace in the JSON of a comparison.
pub fn row<'a>(trace: &'a Value, name: &str) -> &'a Value {
    trace["rows"].as_array().unwrap().iter().find(|row| row["name"] == name).expect(name)
}
