//! Settings in any serde format: a map with the keys and values that TOML has.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde::ser::{Serialize, Serializer};

use super::keys::{self, KEYS};
use super::{Config, Source, text};

/// Writes every key. A format that is not for people gets each value as a string.
impl Serialize for Config {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_map(KEYS.iter().map(|key| (key.name, key.value(self))))
        } else {
            serializer.collect_map(KEYS.iter().map(|key| (key.name, (key.show)(self))))
        }
    }
}

/// Applies the keys that are there to the defaults, with the errors of [`Config::apply_toml`]. A
/// null stands for the `None` of a field that has one.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let is_human_readable = deserializer.is_human_readable();
        deserializer.deserialize_map(Settings { is_human_readable })
    }
}

struct Settings {
    is_human_readable: bool,
}

impl<'de> Visitor<'de> for Settings {
    type Value = Config;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of pagepool's settings")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Config, A::Error> {
        let mut pairs = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            let value = if !self.is_human_readable {
                map.next_value()?
            } else if let Some(value) = map.next_value::<Option<Scalar>>()? {
                value.text(&key).map_err(de::Error::custom)?
            } else {
                keys::find(&text::name(&key)).and_then(|key| key.none).unwrap_or("null").into()
            };
            pairs.push((key, value));
        }
        let mut config = Config::default();
        config
            .apply(pairs.iter().map(|(key, value)| (&**key, &**value)))
            .map_err(de::Error::custom)?;
        Ok(config)
    }
}

/// A setting's value. TOML's own type would refuse a whole number above `i64::MAX`.
#[derive(serde::Deserialize)]
#[serde(untagged)]
enum Scalar {
    Whole(u64),
    Other(toml::Value),
}

impl Scalar {
    fn text(&self, key: &str) -> Result<String, super::ConfigError> {
        match self {
            Self::Whole(number) => Ok(number.to_string()),
            Self::Other(value) => text::of_value(key, value),
        }
    }
}

/// As its word in a config, such as `arena`.
impl Serialize for Source {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
