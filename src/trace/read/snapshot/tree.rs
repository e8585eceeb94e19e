//! The part of a snapshot's data that a replay needs.
//!
//! Containers refer to each other by index, so sharing copies nothing, a cycle is harmless, and
//! nothing recurses. A dict keeps only known words and their values, and a list drops the dicts
//! that this leaves empty. So stack frames, which are most of a file, take next to no memory.

use super::SnapshotLimits;
use super::words::Word;
use crate::trace::read::room::{LiveCount, no_memory, try_push};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Value {
    Number(u64),
    Word(Word),
    /// A list or a tuple, by its index in the tree.
    List(u32),
    Dict(u32),
    /// A finished dict of which nothing is kept.
    EmptyDict,
    /// Any other string, number or constant.
    Other,
}

impl Value {
    pub fn text(text: &[u8]) -> Self {
        Word::of(text).map_or(Self::Other, Self::Word)
    }
}

struct Container<T> {
    items: Vec<T>,
    depth: u8,
    taken: bool,
}

impl<T> Container<T> {
    const EMPTY: Self = Self { items: Vec::new(), depth: 1, taken: false };
}

pub(super) struct Tree {
    lists: Vec<Container<Value>>,
    dicts: Vec<Container<(Word, Value)>>,
    values: usize,
    limits: SnapshotLimits,
    /// By the entries so far, and by the blocks of the segments.
    live: LiveCount,
    active: LiveCount,
}

impl Tree {
    pub fn new(limits: &SnapshotLimits) -> Self {
        Self {
            lists: Vec::new(),
            dicts: Vec::new(),
            values: 0,
            limits: *limits,
            live: LiveCount::default(),
            active: LiveCount::default(),
        }
    }

    /// Counts values that are held, here or by a reader, against the limit.
    pub fn hold(&mut self, values: usize) -> Result<(), String> {
        self.values = self.values.saturating_add(values);
        check_count(self.values, self.limits.values, "values")
    }

    pub fn check_depth(&self, depth: usize) -> Result<(), String> {
        if depth > self.limits.depth.into() {
            return Err(format!("a snapshot may nest at most {} levels", self.limits.depth));
        }
        Ok(())
    }

    pub fn new_list(&mut self) -> Result<Value, String> {
        self.hold(1)?;
        check_count(self.lists.len() + 1, self.limits.lists, "lists")?;
        try_push(&mut self.lists, Container::EMPTY)?;
        Ok(Value::List(self.lists.len() as u32 - 1))
    }

    pub fn new_dict(&mut self) -> Result<Value, String> {
        self.hold(1)?;
        try_push(&mut self.dicts, Container::EMPTY)?;
        Ok(Value::Dict(self.dicts.len() as u32 - 1))
    }

    /// For a finished dict that nothing refers to yet: takes it back if it is empty and the newest.
    pub fn drop_if_empty(&mut self, dict: Value) -> Value {
        let newest = dict == Value::Dict((self.dicts.len() as u32).wrapping_sub(1));
        if self.dicts.pop_if(|last| newest && last.items.is_empty()).is_none() {
            return dict;
        }
        self.values -= 1;
        Value::EmptyDict
    }

    pub fn append(&mut self, list: Value, item: Value) -> Result<(), String> {
        let Value::List(list) = list else { return Err("an item is added to no list".into()) };
        let depth = self.depth_around(item)?;
        let kept = match item {
            Value::Dict(dict) => !self.dicts[dict as usize].items.is_empty(),
            item => item != Value::EmptyDict,
        };
        let list = &mut self.lists[list as usize];
        list.depth = list.depth.max(depth);
        if kept {
            try_push(&mut list.items, item)?;
        }
        self.hold(kept.into())
    }

    pub fn set(&mut self, dict: Value, key: Value, value: Value) -> Result<(), String> {
        let Value::Dict(dict) = dict else { return Err("a key is set in no dict".into()) };
        let depth = self.depth_around(value)?;
        let dict = &mut self.dicts[dict as usize];
        dict.depth = dict.depth.max(depth);
        let Value::Word(key) = key else { return Ok(()) };
        match (key, value) {
            (Word::Action, Value::Word(Word::Alloc)) => self.live.allocated()?,
            (Word::Action, Value::Word(Word::FreeRequested | Word::FreeCompleted)) => {
                self.live.freed()
            }
            (Word::State, Value::Word(Word::Allocated)) => self.active.allocated()?,
            _ => {}
        }
        dict.items.retain(|(other, _)| *other != key);
        // Other names are dropped: every stack frame has one, and frames must end up empty.
        if key == Word::Name && value != Value::Word(Word::OptimizerStep) {
            return Ok(());
        }
        // There are millions of dicts, and doubling would waste a third of the memory.
        if dict.items.len() == dict.items.capacity() {
            dict.items.try_reserve_exact(5).map_err(no_memory)?;
        }
        dict.items.push((key, value));
        self.hold(1)
    }

    /// The depth of a container that holds `value`.
    fn depth_around(&self, value: Value) -> Result<u8, String> {
        let depth = 1 + match value {
            Value::List(list) => self.lists[list as usize].depth,
            Value::Dict(dict) => self.dicts[dict as usize].depth,
            _ => 0,
        };
        self.check_depth(depth.into()).map(|()| depth)
    }

    pub fn get(&self, dict: Value, key: Word) -> Option<Value> {
        let Value::Dict(dict) = dict else { return None };
        self.dicts[dict as usize].items.iter().find(|item| item.0 == key).map(|item| item.1)
    }

    pub fn optional_number(&self, dict: Value, key: Word) -> Result<Option<u64>, String> {
        match self.get(dict, key) {
            None => Ok(None),
            Some(Value::Number(number)) => Ok(Some(number)),
            Some(_) => Err(format!("`{}` must be a whole number from 0 to 2^64 - 1", key.text())),
        }
    }

    pub fn number(&self, dict: Value, key: Word) -> Result<u64, String> {
        self.optional_number(dict, key)?.ok_or_else(|| format!("`{}` is missing", key.text()))
    }

    /// Takes the items of a list. A second take fails, since a small file with shared lists could
    /// otherwise take any time to walk.
    pub fn take(&mut self, list: Value, name: &str) -> Result<Vec<Value>, String> {
        let Value::List(list) = list else { return Err(format!("{name} must be a list")) };
        let list = &mut self.lists[list as usize];
        if list.taken {
            return Err(format!("{name} is a list that the snapshot has in another place too"));
        }
        list.taken = !list.items.is_empty();
        Ok(std::mem::take(&mut list.items))
    }

    /// The items of the list under `key`, or none if there is no such key.
    pub fn take_from(&mut self, dict: Value, key: Word) -> Result<Vec<Value>, String> {
        self.get(dict, key)
            .map_or(Ok(Vec::new()), |list| self.take(list, &format!("`{}`", key.text())))
    }
}

fn check_count(count: usize, most: usize, noun: &str) -> Result<(), String> {
    if count > most {
        return Err(format!(
            "a snapshot may have at most {most} {noun}; record it with a lower max_entries"
        ));
    }
    Ok(())
}
