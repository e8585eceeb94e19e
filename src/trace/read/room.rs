//! Growing by what a file holds. Where memory runs out, the file is refused and the process lives.

use std::hash::Hash;

use hashbrown::HashMap;

pub(super) trait MakeRoom {
    /// Makes room for `more` items.
    fn make_room(&mut self, more: usize) -> Result<(), String>;
}

pub(super) fn no_memory<E>(_: E) -> String {
    "there is not enough memory to read it".into()
}

impl<T> MakeRoom for Vec<T> {
    fn make_room(&mut self, more: usize) -> Result<(), String> {
        self.try_reserve(more).map_err(no_memory)
    }
}

impl<K: Eq + Hash, V> MakeRoom for HashMap<K, V> {
    fn make_room(&mut self, more: usize) -> Result<(), String> {
        self.try_reserve(more).map_err(no_memory)
    }
}

pub(super) fn try_push<T>(items: &mut Vec<T>, item: T) -> Result<(), String> {
    items.make_room(1).map(|()| items.push(item))
}
