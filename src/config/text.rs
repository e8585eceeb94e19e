//! Settings as text: single keys, lists, TOML and the environment.

use std::str::FromStr;

use toml_writer::{ToTomlValue, TomlStringBuilder};

use super::keys::{self, KEYS};
use super::{Config, ConfigError, PRESETS, migrate};
use crate::size::MIB;

const VARIABLE: &str = "PAGEPOOL_CONF";

/// Each of these changes only the settings that the text names, and none of them on an error.
/// The key `preset` names all the keys that presets set, ahead of the other keys in the same text.
///
/// A size with no unit is in bytes. Other tools count in MiB, so a bare number below 1 MiB logs a
/// warning for `limit`, `spill`, `max_cached`, `idle_allowance` and `oversubscribe`. Write `8192B`
/// if you mean it. From 1 MiB up, a number of bytes may have a fraction.
impl Config {
    /// Sets one key. Keys, words and units may be in any case, and `-` may stand for `_` in a key.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), ConfigError> {
        self.apply([(key, value)])
    }

    /// Applies a list such as `limit=80%, max_waste=25%`. Commas, semicolons or line breaks
    /// separate the settings, and `:` may stand for `=`.
    /// A path in a list can therefore have no comma or semicolon.
    pub fn apply_list(&mut self, list: &str) -> Result<(), ConfigError> {
        let mut pairs: Vec<(&str, &str)> = Vec::new();
        for item in list.split([',', ';', '\n']).map(str::trim).filter(|item| !item.is_empty()) {
            match (item.split_once(['=', ':']), pairs.last()) {
                (Some(pair), _) => pairs.push(pair),
                (None, Some((key, _))) if item.starts_with(|c: char| c.is_ascii_digit()) => {
                    return Err(ConfigError::new(key.trim(), "write numbers without commas"));
                }
                (None, _) => return Err(ConfigError::new(item, "has no value; write KEY=VALUE")),
            }
        }
        self.apply(pairs)
    }

    /// Applies the list in the `PAGEPOOL_CONF` environment variable, if it is set. The [shared
    /// pools](crate::shared) call this by themselves; [`Pool::new`](crate::Pool::new) does not.
    pub fn apply_env(&mut self) -> Result<(), ConfigError> {
        let Some(list) = std::env::var_os(VARIABLE) else { return Ok(()) };
        self.apply_list(&list.to_string_lossy()).map_err(|mut error| {
            error.problem += &format!(" (in {VARIABLE})");
            error
        })
    }

    /// Applies a TOML document whose top-level keys are settings.
    pub fn apply_toml(&mut self, document: &str) -> Result<(), ConfigError> {
        let document = document.trim_start_matches('\u{feff}');
        let table: toml::Table = document.parse().map_err(|error| bad_toml(document, &error))?;
        let pairs = table.iter().map(|(key, value)| Ok((key, of_value(key, value)?)));
        let pairs = pairs.collect::<Result<Vec<_>, _>>()?;
        self.apply(pairs.iter().map(|(key, text)| (key.as_str(), text.as_str())))
    }

    /// Applies a [TOML document](Self::apply_toml) or a [list](Self::apply_list), whichever it is.
    pub fn apply_text(&mut self, text: &str) -> Result<(), ConfigError> {
        match self.apply_toml(text) {
            // Lines with comments or quotes were meant as TOML.
            Err(_) if !(text.contains(['#', '"']) && text.contains('\n')) => {
                self.apply_list(text.trim_start_matches('\u{feff}'))
            }
            outcome => outcome,
        }
    }

    /// Every setting, as a document that [`apply_toml`](Self::apply_toml) reads.
    pub fn to_toml(&self) -> String {
        let line = |key: &keys::Key| {
            let value = match key.value(self) {
                toml::Value::String(text) => {
                    TomlStringBuilder::new(&text).as_basic().to_toml_value()
                }
                _ => (key.show)(self),
            };
            format!("{} = {value}\n", key.name)
        };
        KEYS.iter().map(line).collect()
    }

    /// The lines of [`to_toml`](Self::to_toml) that differ from those of `base`.
    #[doc(hidden)]
    pub fn changes_from(&self, base: &Self) -> Vec<String> {
        let (own, theirs) = (self.to_toml(), base.to_toml());
        let changed = own.lines().zip(theirs.lines()).filter(|(own, theirs)| own != theirs);
        changed.map(|(own, _)| own.into()).collect()
    }

    /// The same as a [list](Self::apply_list).
    #[doc(hidden)]
    pub fn list_of_changes_from(&self, base: &Self) -> String {
        self.changes_from(base).join(", ").replace(" = ", "=").replace('"', "")
    }

    /// What applying a valid list or document logs as warnings, for programs that have no logger.
    #[doc(hidden)]
    pub fn warnings_for(text: &str) -> Vec<String> {
        let lines = text.lines().filter_map(|line| line.split('#').next());
        let pairs = lines.flat_map(|line| line.split([',', ';']));
        let pairs =
            pairs.filter_map(|item| item.trim_start_matches('\u{feff}').split_once(['=', ':']));
        pairs.filter_map(|(key, value)| warning(&name(unquoted(key)), unquoted(value))).collect()
    }

    pub(super) fn apply<'a>(
        &mut self,
        pairs: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<(), ConfigError> {
        let mut pairs: Vec<_> =
            pairs.into_iter().map(|(key, value)| (name(key), unquoted(value))).collect();
        pairs.sort_by_key(|(key, _)| key != "preset");
        let mut changed = self.clone();
        for (key, value) in &pairs {
            if key == "preset" {
                changed.apply_preset(value)?;
            } else {
                let known = keys::find(key).ok_or_else(|| unknown(key))?;
                let value = migrate::successor(key, value).unwrap_or(value);
                (known.read)(&mut changed, value).map_err(|why| ConfigError::new(key, why))?;
            }
        }
        changed.validate()?;
        for warning in pairs.iter().filter_map(|(key, value)| warning(key, value)) {
            tracing::warn!("{warning}");
        }
        *self = changed;
        Ok(())
    }

    /// Resets the keys that any preset sets, so that one preset replaces another.
    fn apply_preset(&mut self, preset: &str) -> Result<(), ConfigError> {
        let Some((_, settings)) = PRESETS.iter().find(|(known, _)| *known == name(preset)) else {
            let names = Self::presets().collect::<Vec<_>>().join(", ");
            return Err(ConfigError::new("preset", format!("{preset:?} is not one of {names}")));
        };
        for (key, _) in PRESETS.iter().flat_map(|(_, settings)| *settings) {
            self.set(key, &keys::show(&Self::default(), key))?;
        }
        self.apply(settings.iter().copied())
    }
}

/// The defaults with a list or a TOML document [applied](Config::apply_text).
impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let mut config = Self::default();
        config.apply_text(text).map(|()| config)
    }
}

/// A value of a document, as it would stand in a list.
pub(super) fn of_value(key: &str, value: &toml::Value) -> Result<String, ConfigError> {
    match value {
        toml::Value::String(text) => Ok(text.clone()),
        toml::Value::Integer(number) => Ok(number.to_string()),
        toml::Value::Float(number) => Ok(format!("{number:?}")),
        toml::Value::Boolean(flag) => Ok(flag.to_string()),
        other => {
            let problem =
                format!("is a TOML {}; settings are plain top-level values", other.type_str());
            Err(ConfigError::new(key, problem))
        }
    }
}

pub(super) fn name(text: &str) -> String {
    text.trim().to_lowercase().replace('-', "_")
}

fn unquoted(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'')
}

fn warning(key: &str, value: &str) -> Option<String> {
    migrate::warning(key, value).or_else(|| bare_size(key, value))
}

/// A warning, if a key that takes large sizes has a small number with no unit. Other tools count
/// such numbers in MiB.
fn bare_size(key: &str, value: &str) -> Option<String> {
    let is_large =
        ["limit", "spill", "max_cached", "idle_allowance", "oversubscribe"].contains(&key);
    let number: f64 = value.replace('_', "").parse().ok()?;
    (is_large && (1.0..MIB as f64).contains(&number)).then(|| {
        format!(
            "setting `{key}`: {number} has no unit, and so means bytes; for another write \
             {number}MiB or {number}GiB"
        )
    })
}

fn unknown(key: &str) -> ConfigError {
    let names = KEYS.iter().map(|key| key.name).collect::<Vec<_>>().join(", ");
    ConfigError::new(key, format!("unknown; the keys are preset, {names}"))
}

fn bad_toml(document: &str, error: &toml::de::Error) -> ConfigError {
    let before = document.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
    let index = before.matches('\n').count();
    let pair = document.lines().nth(index).and_then(|line| line.split_once('='));
    let hint = match pair {
        Some((_, value))
            if value.trim().parse::<toml::Value>().is_err() && !value.contains(['"', '\'']) =>
        {
            "; words and sizes need quotes, as in \"512MiB\""
        }
        _ => "",
    };
    ConfigError {
        key: pair.map(|(key, _)| name(key)),
        problem: format!("bad TOML on line {}: {}{hint}", index + 1, error.message().trim()),
    }
}
