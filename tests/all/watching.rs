//! What the class for PyTorch learns of a pool: its memory as that changes, and its pending pages.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use pagepool::backing::Change;
use pagepool::backing::sim::SimDevice;

use crate::support::{KIB, MIB, SOURCES, pool_on};

#[derive(Default)]
struct Seen {
    reserved: usize,
    /// The end of each range, by its start.
    placed: BTreeMap<u64, u64>,
}

impl Seen {
    fn note(&mut self, change: Change) {
        match change {
            Change::Reserved(bytes) => self.reserved += bytes,
            Change::Released(bytes) => self.reserved -= bytes,
            Change::Placed(range) => assert_eq!(self.placed.insert(range.start, range.end), None),
            Change::Unplaced(range) => {
                assert_eq!(self.placed.remove(&range.start), Some(range.end))
            }
        }
    }

    fn covers(&self, address: u64) -> bool {
        self.placed.range(..=address).next_back().is_some_and(|(_, end)| address < *end)
    }
}

#[test]
fn a_watcher_that_comes_late_follows_the_pool_down_to_nothing() {
    for source in SOURCES {
        let pool = pool_on(SimDevice::default(), source);
        let stream = pool.stream(pool.backing().new_stream()).unwrap();
        let mut live = vec![pool.allocate(5 * MIB, &stream).unwrap()];
        let seen = Arc::new(Mutex::new(Seen::default()));
        let theirs = Arc::clone(&seen);
        pool.watch(move |change| theirs.lock().unwrap().note(change)).unwrap();
        for round in 1..30 {
            live.extend([round * 3 * MIB, 9 * KIB].map(|n| pool.allocate(n, &stream).unwrap()));
            // Each hole is too small for any later request.
            live.drain(..live.len().saturating_sub(5));
            pool.backing().synchronize();
            let seen = seen.lock().unwrap();
            assert_eq!(seen.reserved, pool.stats().total.reserved.now);
            assert!(live.iter().all(|b| seen.covers(b.address() + b.len() as u64 - 1)));
        }
        assert_eq!(pool.stats().chunk_moves > 0, source.contains("arena"));
        live.clear();
        pool.trim().unwrap();
        let seen = seen.lock().unwrap();
        assert_eq!((seen.reserved, seen.placed.len()), (0, 0));
    }
}

#[test]
fn a_page_is_pending_until_the_other_streams_work_has_passed() {
    let pool = pool_on(SimDevice::default(), "");
    let [home, other] = [(); 2].map(|()| pool.stream(pool.backing().new_stream()).unwrap());
    let buffer = pool.allocate(MIB, &home).unwrap();
    let addresses = buffer.address()..buffer.address() + MIB as u64;
    buffer.use_on(&other).unwrap();
    other.queue().read(buffer.address(), MIB).unwrap();
    drop(buffer);
    assert_eq!(pool.pending_pages().unwrap(), [addresses]);
    pool.backing().synchronize();
    assert_eq!(pool.pending_pages().unwrap(), []);
}
