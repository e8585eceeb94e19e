//! Operations, settings, streams, captures and faults, on the strict simulated device.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pagepool::fuzzing::program(bytes));
