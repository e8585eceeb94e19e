//! The key of each setting, and how its value reads and prints.

use std::fmt;
use std::time::Duration;

use super::{Config, CrossStream, Source, WasteBudget};
use crate::size::Size;

pub(super) struct Key {
    pub name: &'static str,
    pub read: fn(&mut Config, &str) -> Result<(), String>,
    pub show: fn(&Config) -> String,
    /// The word for `None`, if the field is an `Option`.
    #[cfg_attr(not(feature = "serde"), expect(dead_code, reason = "only serde has nulls"))]
    pub none: Option<&'static str>,
}

impl Key {
    /// The value as a number or a flag where it is one, and else as a string.
    pub fn value(&self, config: &Config) -> toml::Value {
        let text = (self.show)(config);
        let is_exact = |number: f64| number.abs() < 1e15;
        let is_bare = text.parse().is_ok_and(is_exact) || text.parse::<bool>().is_ok();
        let bare = text.parse().ok().filter(|_| is_bare && self.name != "record");
        bare.unwrap_or(toml::Value::String(text))
    }
}

/// The key of a field. With `or`, the field is an `Option` and that word stands for `None`.
macro_rules! key {
    ($field:ident) => {
        Key {
            name: stringify!($field),
            read: |config, text| {
                Value::read(&text.to_lowercase()).map(|value| config.$field = value)
            },
            show: |config| config.$field.show(),
            none: None,
        }
    };
    ($field:ident or $none:literal) => {
        Key {
            name: stringify!($field),
            read: |config, text| {
                let text = text.to_lowercase();
                config.$field = (text != $none).then(|| Value::read(&text)).transpose()?;
                Ok(())
            },
            show: |config| config.$field.as_ref().map_or_else(|| $none.into(), Value::show),
            none: Some($none),
        }
    };
}

pub(super) const KEYS: &[Key] = &[
    key!(source),
    key!(limit or "none"),
    key!(spill),
    key!(max_cached or "none"),
    key!(max_waste),
    Key {
        name: "max_move_time",
        read: |config, text| {
            let problem = || format!("{text:?} is not a share such as 2% or 0.02");
            config.max_move_time = read_share(text, 1.0).ok_or_else(problem)?;
            Ok(())
        },
        show: |config| config.max_move_time.show(),
        none: None,
    },
    key!(idle_allowance),
    key!(cross_stream),
    key!(patience),
    key!(undeclared_use),
    key!(alignment),
    key!(min_page),
    key!(buckets_per_doubling or "auto"),
    key!(average_weight),
    key!(suspect_threshold),
    key!(sweep_period or "none"),
    key!(sweep_interval),
    key!(sweep_thread),
    key!(chunk_size),
    key!(move_chunks),
    key!(max_bucket_page),
    key!(oversubscribe),
    key!(prefetch),
    key!(debug_memory),
    key!(track_buffers),
    Key {
        name: "record",
        read: |config, text| {
            config.record = match text.to_lowercase().as_str() {
                "none" => None,
                word => match bool::read(word) {
                    Ok(true) => return Err("takes a file's name, such as run.trace".into()),
                    Ok(false) => None,
                    Err(_) => Some(text.into()),
                },
            };
            Ok(())
        },
        show: |config| config.record.as_ref().map_or("none".into(), |p| p.display().to_string()),
        none: Some("none"),
    },
];

pub(super) fn find(name: &str) -> Option<&'static Key> {
    KEYS.iter().find(|key| key.name == name)
}

pub(super) fn show(config: &Config, name: &str) -> String {
    find(name).map(|key| (key.show)(config)).unwrap_or_default()
}

/// A type of setting. `read` gets trimmed lower-case text, and takes whatever `show` gives.
trait Value: Sized {
    fn read(text: &str) -> Result<Self, String>;
    fn show(&self) -> String;
}

/// A type with a few values, each with its word.
macro_rules! words {
    ($type:ty: $($word:literal => $variant:ident),+) => {
        impl Value for $type {
            fn read(text: &str) -> Result<Self, String> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(format!("{text:?} is not one of {}", [$($word),+].join(", "))),
                }
            }

            fn show(&self) -> String {
                match self { $(Self::$variant => $word,)+ }.into()
            }
        }
    };
}

words!(Source: "auto" => Auto, "direct" => Direct, "arena" => Arena);
words!(CrossStream: "throttle" => Throttle, "grow" => Grow);

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.show())
    }
}

macro_rules! whole_numbers {
    ($($type:ty),+) => {$(
        impl Value for $type {
            fn read(text: &str) -> Result<Self, String> {
                text.replace('_', "").parse().map_err(|error: std::num::ParseIntError| {
                    match error.kind() {
                        std::num::IntErrorKind::PosOverflow => format!("{text} is too large"),
                        _ => format!("{text:?} is not a positive whole number"),
                    }
                })
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }
    )+};
}

whole_numbers!(u8, u32, u64);

impl Value for bool {
    fn read(text: &str) -> Result<Self, String> {
        match text {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(format!("{text:?} is not true or false")),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for f64 {
    fn read(text: &str) -> Result<Self, String> {
        text.trim().parse().map_err(|_| format!("{text:?} is not a number such as 0.5"))
    }

    fn show(&self) -> String {
        format!("{self:?}")
    }
}

impl Value for Size {
    fn read(text: &str) -> Result<Self, String> {
        text.parse::<Self>().map_err(|error| error.to_string())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

/// A byte count that does not depend on the device.
impl Value for usize {
    fn read(text: &str) -> Result<Self, String> {
        match Size::read(text)? {
            Size::Bytes(bytes) => Ok(bytes),
            Size::Percent(_) => Err(format!("takes bytes, not a share such as {text}")),
        }
    }

    fn show(&self) -> String {
        Size::Bytes(*self).to_string()
    }
}

/// A share such as `50%` or `0.5`, in units of which `whole` make 100%.
fn read_share(text: &str, whole: f64) -> Option<f64> {
    match text.strip_suffix('%') {
        Some(number) => f64::read(number).ok().map(|percent| percent / (100.0 / whole)),
        // A bare 50 could mean half or fifty times, so only shares up to 1 go without a sign.
        None => f64::read(text).ok().filter(|share| *share <= 1.0).map(|share| share * whole),
    }
}

impl Value for WasteBudget {
    fn read(text: &str) -> Result<Self, String> {
        let problem = || format!("{text:?} is not auto, none or a share such as 50% or 0.5");
        match text {
            "auto" => Ok(Self::Auto),
            "none" => Ok(Self::Unlimited),
            _ => read_share(text, 100.0).map(Self::Percent).ok_or_else(problem),
        }
    }

    fn show(&self) -> String {
        match self {
            Self::Auto => "auto".into(),
            Self::Unlimited => "none".into(),
            Self::Percent(percent) => format!("{percent}%"),
        }
    }
}

impl Value for Duration {
    fn read(text: &str) -> Result<Self, String> {
        // `humantime` panics on sums near 2^64 seconds, which text this short cannot reach.
        if text.len() > 64 || text.split(char::is_alphabetic).any(|n| n.trim().len() > 9) {
            return Err(format!("{text:?} has too many digits"));
        }
        humantime::parse_duration(text)
            .map_err(|_| format!("{text:?} is not a time such as 500ms, 10s or 2min"))
    }

    fn show(&self) -> String {
        humantime::format_duration(*self).to_string()
    }
}
