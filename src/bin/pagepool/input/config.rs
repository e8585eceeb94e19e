//! The options that choose the pool's settings.

use std::path::{Path, PathBuf};

use clap::Args;
use pagepool::Config;

use crate::CliError;
use crate::output::text::note;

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
    /// `config` with `PAGEPOOL_CONF`, the file and the single keys applied.
    pub fn over(&self, mut config: Config) -> Result<Config, CliError> {
        config.apply_env().map_err(CliError::input)?;
        note_bare_sizes(&std::env::var("PAGEPOOL_CONF").unwrap_or_default());
        if let Some(path) = &self.config {
            config.apply_toml(&read_file(path)?).map_err(CliError::input)?;
        }
        config.apply_list(&join_keys(&self.set)?).map_err(CliError::input)?;
        Ok(config)
    }
}

/// The values of `--set` as one checked list.
pub fn join_keys(keys: &[String]) -> Result<String, CliError> {
    let list = keys.join("\n");
    Config::default().apply_list(&list).map_err(CliError::input)?;
    note_bare_sizes(&list);
    Ok(list)
}

fn note_bare_sizes(settings: &str) {
    Config::warnings_for(settings).iter().for_each(|warning| note(format!("warning: {warning}")));
}

/// Warns that `PAGEPOOL_CONF` is ignored, by commands whose figures depend on arguments alone.
pub fn note_ignored_variable() {
    if std::env::var_os("PAGEPOOL_CONF").is_some_and(|list| !list.is_empty()) {
        note("note: this command ignores PAGEPOOL_CONF");
    }
}

/// The checked TOML of a config file.
pub fn read_file(path: &Path) -> Result<String, CliError> {
    let text = Config::read_file(path).map_err(CliError::input)?;
    note_bare_sizes(&text);
    Ok(text)
}
