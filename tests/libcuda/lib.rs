//! A stand-in for the CUDA driver's library, with two devices, which `tests/all/stand_in` builds.
//!
//! Memory has contents, and work stays queued until something waits for it, so a missing wait shows
//! as wrong bytes. What would be undefined with the real driver aborts the process. Polling an
//! event counts as a wait once it has gone on for long enough.
//!
//! Only the calls for context fences and green contexts are younger than CUDA 11.4.
//! `--cfg no_pools` and `--cfg no_mapping` take older symbols away.
//!
//! The variable `STAND_IN` has the driver's version, and then words for what is wrong with it.

#![allow(non_snake_case)]

/// Exports driver calls. Each body gets the machine as `$machine`, and gives a `Status`. Callers
/// keep the C function's rules, so outputs can be references.
macro_rules! driver_calls {
    ($machine:ident; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> i32 {
            $crate::lifetime::check(stringify!($name));
            $crate::captures::linger_in(stringify!($name));
            let mut guard = $crate::machine::MACHINE.lock().unwrap();
            let $machine = &mut *guard;
            $machine.count(stringify!($name));
            $machine.count("any call");
            let mut call = || -> $crate::machine::Status {
                $machine.check_capture_mode(stringify!($name));
                $machine.fail_if_asked(stringify!($name))?;
                $body
            };
            let status = call().err().unwrap_or(0);
            $machine.publish_usage(stringify!($name));
            status
        }
    )+};
}

mod captures;
mod devices;
mod graphs;
mod green;
mod lifetime;
mod machine;
#[cfg(not(no_mapping))]
mod mapping;
mod memory;
#[cfg(not(no_pools))]
mod pools;
mod sharing;
mod storage;
mod streams;
