//! The error for a bad setting.

use std::fmt;

/// A setting that is unknown, malformed or impossible.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{problem}", key.as_ref().map(|key| format!("setting `{key}`: ")).unwrap_or_default())]
pub struct ConfigError {
    pub(crate) key: Option<String>,
    pub(crate) problem: String,
}

impl ConfigError {
    pub(crate) fn new(key: &str, problem: impl fmt::Display) -> Self {
        Self { key: Some(key.into()), problem: problem.to_string() }
    }

    /// The setting at fault, or `None` if the text could not be split into settings.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }
}
