//! The options that choose the pool's settings.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;
use pagepool::Config;

use crate::CliError;
use crate::output::text::note;

const MAX_CONFIG_BYTES: u64 = 1 << 20;

#[derive(Args)]
pub struct ConfigArgs {
    /// Read settings from a TOML file; they override PAGEPOOL_CONF
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Set one key, such as limit=80% or preset=low_memory; it overrides the file
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl ConfigArgs {
    pub fn load(&self) -> Result<Config, CliError> {
        let mut config = Config::default();
        config.apply_env().map_err(CliError::input)?;
        self.over(config)
    }

    /// `config` with the file and the single keys applied.
    pub fn over(&self, mut config: Config) -> Result<Config, CliError> {
        if let Some(path) = &self.config {
            apply_file(&mut config, path)?;
        }
        config.apply_list(&self.set.join("\n")).map_err(CliError::input)?;
        Ok(config)
    }
}

/// Warns that `PAGEPOOL_CONF` is ignored, by commands whose figures depend on arguments alone.
pub fn note_ignored_variable() {
    if std::env::var_os("PAGEPOOL_CONF").is_some_and(|list| !list.is_empty()) {
        note("note: this command ignores PAGEPOOL_CONF");
    }
}

pub fn apply_file(config: &mut Config, path: &Path) -> Result<(), CliError> {
    read_toml(config, path).map_err(|error| CliError::input(format!("{}: {error}", path.display())))
}

fn read_toml(config: &mut Config, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_CONFIG_BYTES {
        return Err("a config file may have at most 1 MiB".into());
    }
    let text = String::from_utf8(bytes).map_err(|_| "a TOML file must be saved as UTF-8")?;
    Ok(config.apply_toml(&text)?)
}
