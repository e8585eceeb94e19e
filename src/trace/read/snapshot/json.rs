//! A snapshot that was saved with `json.dump`.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_core::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::tree::{Tree, Value};

/// serde_json holds each string in memory whole, so their length needs a limit.
const MAX_STRING_MIB: usize = 16;

pub(super) fn read(input: impl Read, tree: &mut Tree) -> Result<Value, String> {
    let text = DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(input);
    let pending = &Cell::new(0);
    let text = ValueLimit { text, pending };
    let mut json = serde_json::Deserializer::from_reader(BufReader::with_capacity(1 << 16, text));
    let root = JsonVisitor { tree, depth: 1, pending }.deserialize(&mut json);
    let root = root.and_then(|root| json.end().map(|()| root));
    root.map_err(|error| format!("cannot read it as a snapshot in JSON: {error}"))
}

/// A reader that fails once a single JSON value has taken more than `MAX_STRING_MIB`.
struct ValueLimit<'a, R> {
    text: R,
    /// The bytes read since a value last started.
    pending: &'a Cell<usize>,
}

impl<R: Read> Read for ValueLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.pending.get() > MAX_STRING_MIB << 20 {
            let problem = format!("a string may have at most {MAX_STRING_MIB} MiB");
            return Err(io::Error::other(problem));
        }
        self.text.read(buffer).inspect(|read| self.pending.update(|pending| pending + read))
    }
}

/// Reads one value into the tree.
struct JsonVisitor<'a> {
    tree: &'a mut Tree,
    depth: usize,
    pending: &'a Cell<usize>,
}

impl JsonVisitor<'_> {
    fn inner(&mut self) -> JsonVisitor<'_> {
        JsonVisitor { tree: self.tree, depth: self.depth + 1, pending: self.pending }
    }
}

impl<'de> DeserializeSeed<'de> for JsonVisitor<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        self.pending.set(0);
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

    fn visit_f64<E>(self, _: f64) -> Result<Value, E> {
        Ok(Value::Other)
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
