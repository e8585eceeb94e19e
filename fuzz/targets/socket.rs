//! The tickets, requests and answers by which processes share buffers.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pagepool::fuzzing::socket(bytes));
