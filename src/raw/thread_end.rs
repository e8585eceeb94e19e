//! Taking a thread's entries out of shared tables when it ends.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::shards::Shards;
use crate::sync::Process;

trait Table {
    fn remove(&self, key: u64);
}

impl<T> Table for Shards<T> {
    fn remove(&self, key: u64) {
        let mut shard = self.lock(key);
        // Dropped under the lock, so that nothing is left once `Shards::clear` has returned.
        drop(shard.remove(&key));
    }
}

struct Entry {
    table: Weak<dyn Table>,
    key: u64,
    process: Process,
}

impl Drop for Entry {
    fn drop(&mut self) {
        // In a forked child the table's locks may be held for good.
        if !self.process.is_ancestor()
            && let Some(table) = self.table.upgrade()
        {
            table.remove(self.key);
        }
    }
}

thread_local!(static ENTRIES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) });

/// Has `key` removed from `table` when this thread ends. False if it is too late for that.
pub(super) fn remove_then<T: 'static>(table: &Arc<Shards<T>>, key: u64) -> bool {
    let note = |entries: &RefCell<Vec<Entry>>| {
        let (mut entries, table) = (entries.borrow_mut(), Arc::downgrade(table));
        // A thread may outlive any number of pools.
        entries.retain(|entry| entry.table.strong_count() > 0);
        entries.push(Entry { table, key, process: Process::current() });
    };
    ENTRIES.try_with(note).is_ok()
}

#[cfg(all(test, not(feature = "loom")))]
mod tests {
    use super::*;

    #[test]
    fn an_entry_goes_with_its_thread() {
        let table = Arc::new(Shards::new());
        table.lock(1).insert(1, ());
        table.lock(2).insert(2, ());
        let theirs = Arc::clone(&table);
        assert!(std::thread::spawn(move || remove_then(&theirs, 1)).join().unwrap());
        assert!(!table.lock(1).contains_key(&1) && table.lock(2).contains_key(&2));
    }

    #[test]
    fn a_call_during_the_threads_end_leaves_no_entry() {
        struct Late(Arc<Shards<()>>);
        impl Drop for Late {
            fn drop(&mut self) {
                if remove_then(&self.0, 1) {
                    self.0.lock(1).insert(1, ());
                }
            }
        }
        thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
        let table = Arc::new(Shards::new());
        let theirs = Arc::clone(&table);
        let thread = std::thread::spawn(move || {
            // Set first, so that it is dropped last.
            LATE.set(Some(Late(Arc::clone(&theirs))));
            remove_then(&theirs, 2)
        });
        assert!(thread.join().unwrap() && table.lock(1).is_empty());
    }

    #[test]
    fn a_thread_keeps_nothing_of_tables_that_are_gone() {
        let value = Arc::new(());
        for key in 0..100 {
            let table = Arc::new(Shards::new());
            table.lock(key).insert(key, Arc::clone(&value));
            assert!(remove_then(&table, key));
        }
        assert_eq!((Arc::strong_count(&value), ENTRIES.with_borrow(Vec::len)), (1, 1));
    }
}
