//! The reader of traces, and the replay of what it accepts.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pagepool::fuzzing::trace(bytes));
