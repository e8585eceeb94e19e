//! A map with a lock for each part, so that threads seldom meet.

use hashbrown::HashMap;

use crate::sync::{ShortGuard, ShortLock};

const BITS: u32 = 6;

#[repr(align(128))]
struct Shard<T>(ShortLock<HashMap<u64, T>>);

pub(super) struct Shards<T>(Box<[Shard<T>]>);

impl<T> Shards<T> {
    pub fn new() -> Self {
        Self((0..1 << BITS).map(|_| Shard(ShortLock::new(HashMap::new()))).collect())
    }

    /// The part that `key` belongs in.
    #[inline]
    pub fn lock(&self, key: u64) -> ShortGuard<'_, HashMap<u64, T>> {
        // Addresses differ in their middle bits, which this spreads to the top.
        let index = key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - BITS);
        self.0[index as usize].0.lock()
    }

    pub fn for_each(&self, mut action: impl FnMut(&T)) {
        self.0.iter().for_each(|shard| shard.0.lock().values().for_each(&mut action));
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|shard| shard.0.lock().clear());
    }
}
