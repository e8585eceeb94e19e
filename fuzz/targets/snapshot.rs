//! The reader of PyTorch's memory snapshots, and the replay of what it accepts.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pagepool::fuzzing::snapshot(bytes));
