//! The readers of settings, and a pool with what they accept.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pagepool::fuzzing::config(bytes));
