//! The fields of one event of a profiler trace. Any other is skipped, whatever it holds.

use std::fmt;

use serde_core::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use smallvec::SmallVec;

/// The start of a string, as bytes: the profiler writes names that are not valid UTF-8.
#[derive(Default)]
pub(super) struct Name(pub SmallVec<[u8; NAME_BYTES]>);

/// No name needs more than this to be recognised.
const NAME_BYTES: usize = 24;

#[derive(Default)]
pub(super) struct Fields {
    pub name: Name,
    pub category: Name,
    /// In microseconds, as is the duration.
    pub time: Number,
    pub duration: Number,
    pub args: Args,
}

#[derive(Default)]
pub(super) struct Args {
    pub device_type: Number,
    pub device: Number,
    pub address: Number,
    /// Below zero for a free.
    pub bytes: Number,
    pub total_allocated: Number,
    pub total_reserved: Number,
    pub index: Number,
}

/// A field that should hold a number. Other tools' events have anything under the same keys.
#[derive(Clone, Copy, Default)]
pub(super) enum Number {
    Whole(i128),
    Fraction(f64),
    #[default]
    Missing,
}

impl Number {
    pub fn whole<T: TryFrom<i128>>(self) -> Option<T> {
        match self {
            Self::Whole(number) => number.try_into().ok(),
            Self::Fraction(number) if number.fract() == 0.0 => (number as i128).try_into().ok(),
            _ => None,
        }
    }

    /// For a number of microseconds.
    pub fn nanoseconds(self) -> Option<i64> {
        match self {
            Self::Whole(number) => (number * 1000).try_into().ok(),
            Self::Fraction(number) => Some((number * 1e3).round() as i64),
            Self::Missing => None,
        }
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_bytes(Self::default())
    }
}

impl Visitor<'_> for Name {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, text: &[u8]) -> Result<Self, E> {
        Ok(Self(text[..text.len().min(NAME_BYTES)].into()))
    }
}

/// A visitor's methods for values of the wrong type, which leave it as it is: empty.
macro_rules! lenient {
    ($($method:ident: $value:ty),*) => {
        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("any value")
        }

        $(fn $method<E>(self, _: $value) -> Result<Self, E> {
            Ok(self)
        })*

        fn visit_unit<E>(self) -> Result<Self, E> {
            Ok(self)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
            IgnoredAny.visit_seq(items).map(|_| self)
        }
    };
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(Self::Missing)
    }
}

impl<'de> Visitor<'de> for Number {
    type Value = Self;

    lenient!(visit_bool: bool, visit_str: &str);

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self::Whole(number.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self, E> {
        Ok(Self::Whole(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self, E> {
        Ok(Self::Fraction(number))
    }

    fn visit_map<A: MapAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(items).map(|_| self)
    }
}

impl<'de> Deserialize<'de> for Args {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Args {
    type Value = Self;

    lenient!(visit_bool: bool, visit_str: &str, visit_u64: u64, visit_i64: i64, visit_f64: f64);

    fn visit_map<A: MapAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Name(key)) = items.next_key()? {
            match &key[..] {
                b"Device Type" => self.device_type = items.next_value()?,
                b"Device Id" => self.device = items.next_value()?,
                b"Addr" => self.address = items.next_value()?,
                b"Bytes" => self.bytes = items.next_value()?,
                b"Total Allocated" => self.total_allocated = items.next_value()?,
                b"Total Reserved" => self.total_reserved = items.next_value()?,
                b"Ev Idx" => self.index = items.next_value()?,
                _ => _ = items.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an event, in braces")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Name(key)) = items.next_key()? {
            match &key[..] {
                b"name" => self.name = items.next_value()?,
                b"cat" => self.category = items.next_value()?,
                b"ts" => self.time = items.next_value()?,
                b"dur" => self.duration = items.next_value()?,
                b"args" => self.args = items.next_value()?,
                _ => _ = items.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}
