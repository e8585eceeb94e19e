//! The reader of RMM's logs, and the replay of what it accepts.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pagepool::fuzzing::rmm_log(bytes));
