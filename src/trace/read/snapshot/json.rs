//! A snapshot that was saved with `json.dump`.

use std::fmt;
use std::io::Read;

use serde_core::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::tree::{Tree, Value};
use crate::trace::read::foreign::with_formats;
use crate::trace::read::json::{self, Piece};

pub(super) fn read(input: impl Read, tree: &mut Tree) -> Result<Value, String> {
    let piece = &Piece::new("a string");
    let root = json::read(input, piece, JsonVisitor { tree, depth: 1, piece });
    root.map_err(|error| {
        let problem = format!("cannot read it as a snapshot in JSON: {error}");
        if error.is_syntax() { with_formats(&problem) } else { problem }
    })
}

/// Reads one value into the tree.
struct JsonVisitor<'a> {
    tree: &'a mut Tree,
    depth: usize,
    piece: &'a Piece,
}

impl JsonVisitor<'_> {
    fn inner(&mut self) -> JsonVisitor<'_> {
        JsonVisitor { tree: self.tree, depth: self.depth + 1, piece: self.piece }
    }
}

impl<'de> DeserializeSeed<'de> for JsonVisitor<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        self.piece.start_next();
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for JsonVisitor<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::Number(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::text(text.as_bytes()))
    }

    fn visit_i64<E>(self, _: i64) -> Result<Value, E> {
        Ok(Value::Other)
    }

    /// Some tools write `512.0` for 512. From 2^53 on, such a number may have lost digits.
    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        let is_exact = number.fract() == 0.0 && (0.0..(1_u64 << 53) as f64).contains(&number);
        Ok(if is_exact { Value::Number(number as u64) } else { Value::Other })
    }

    fn visit_bool<E>(self, _: bool) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Value, A::Error> {
        self.tree.check_depth(self.depth).map_err(Error::custom)?;
        let list = self.tree.new_list().map_err(Error::custom)?;
        while let Some(item) = items.next_element_seed(self.inner())? {
            self.tree.append(list, item).map_err(Error::custom)?;
        }
        Ok(list)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut items: A) -> Result<Value, A::Error> {
        self.tree.check_depth(self.depth).map_err(Error::custom)?;
        let dict = self.tree.new_dict().map_err(Error::custom)?;
        while let Some(key) = items.next_key_seed(self.inner())? {
            let value = items.next_value_seed(self.inner())?;
            self.tree.set(dict, key, value).map_err(Error::custom)?;
        }
        // JSON cannot share stack frames, and each would stay behind as an empty dict.
        Ok(self.tree.drop_if_empty(dict))
    }
}
