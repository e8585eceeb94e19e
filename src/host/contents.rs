//! The CPU's reads and writes of bytes that the device may be using too.
//!
//! Safe code can launch a graph from any thread at any time, so no wait rules a race out. With a
//! plain copy that race would be undefined behaviour. With atomics it gives a mix of old and new
//! bytes, and any bytes make a `Pod`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

/// Copies `from` to `to`, which is as long.
pub(super) fn load(from: &[AtomicU8], to: &mut [u8]) {
    let (head, words, tail) = in_words(from);
    let (to_head, rest) = to.split_at_mut(head.len());
    let (to_words, to_tail) = rest.as_chunks_mut();
    for (from, to) in words.iter().zip(to_words) {
        *to = from.load(Relaxed).to_ne_bytes();
    }
    for (from, to) in head.iter().zip(to_head).chain(tail.iter().zip(to_tail)) {
        *to = from.load(Relaxed);
    }
}

/// Copies `from` to `to`, which is as long.
pub(super) fn store(from: &[u8], to: &[AtomicU8]) {
    let (head, words, tail) = in_words(to);
    let (from_head, rest) = from.split_at(head.len());
    let (from_words, from_tail) = rest.as_chunks();
    for (from, to) in from_words.iter().zip(words) {
        to.store(u64::from_ne_bytes(*from), Relaxed);
    }
    for (from, to) in from_head.iter().zip(head).chain(from_tail.iter().zip(tail)) {
        to.store(*from, Relaxed);
    }
}

/// The aligned words, and the bytes before and after them.
fn in_words(bytes: &[AtomicU8]) -> (&[AtomicU8], &[AtomicU64], &[AtomicU8]) {
    // SAFETY: any eight bytes make a word. Atomics of different sizes may overlap in time only if
    // both read, and the CPU writes only to a buffer that it has borrowed mutably.
    unsafe { bytes.align_to() }
}
