//! Declaring hooks, and setting them.

use std::ffi::c_void;

pub use crate::backing::cuda::driver::divert::Original;
use crate::backing::cuda::driver::{divert, library, lifetime, sight};
use crate::backing::cuda::streams::queue::PER_THREAD;

/// What is to run in place of one of the driver's functions.
#[derive(Debug)]
pub struct Hook {
    /// The function's symbol.
    pub name: &'static str,
    /// A function with its signature.
    pub to: *const c_void,
    /// Where that finds the driver's.
    pub original: &'static Original,
}

/// The call that a hook has been given.
#[derive(Debug)]
pub struct Call<F> {
    /// Makes it as it was meant, and gives the driver's status.
    pub original: F,
    /// Whether it is the version for programs built with `--default-stream per-thread`.
    pub is_per_thread: bool,
}

impl<F: Fn() -> u32> Call<F> {
    /// Passes it on. It may be made again.
    #[inline]
    pub fn pass(&self) -> u32 {
        (self.original)()
    }

    /// The handle by which other calls name the stream that this one was given.
    #[inline]
    pub fn stream(&self, handle: usize) -> usize {
        if handle == 0 && self.is_per_thread { PER_THREAD } else { handle }
    }
}

/// An iterator of [`Hook`]s. Each entry has the symbols, their parameters, a name for the [`Call`],
/// and a body that gives the status. A pointer or a handle that it does not read may be a `usize`.
#[macro_export]
#[doc(hidden)]
macro_rules! driver_hooks {
    ($([$($name:ident),+] $parameters:tt |$call:ident| $body:expr;)+) => {
        [$($($crate::driver_hooks!(@one $name $parameters $call $body)),+),+].into_iter()
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $call:ident $body:expr) => {{
        use $crate::backing::cuda::watch::{Call, Hook, Original, is_for_hooks};
        static ORIGINAL: Original = Original::new();
        unsafe extern "C" fn hook($($argument: $type),*) -> u32 {
            type Function = unsafe extern "C" fn($($type),*) -> u32;
            // SAFETY: that is its signature in `cuda.h`, and the arguments are the caller's own.
            let original = || unsafe {
                ::std::mem::transmute::<*const ::std::ffi::c_void, Function>(ORIGINAL.get())($($argument),*)
            };
            let is_per_thread = const { matches!(stringify!($name).as_bytes(), [.., b's', b'z']) };
            let $call = Call { original, is_per_thread };
            if is_for_hooks() { $body } else { $call.pass() }
        }
        Hook { name: stringify!($name), to: hook as *const _, original: &ORIGINAL }
    }};
}

/// Whether the calling thread's driver call is another library's, and the pools are this process's.
/// Hooks still run during the exit, when a free must not give the driver an address of ours.
#[inline]
pub fn is_for_hooks() -> bool {
    !sight::is_own_call() && !lifetime::is_in_child()
}

/// Sets the hooks of the functions that this driver has. Each comes before any earlier one. After
/// an error some may be set. Call it once for each.
pub fn install(hooks: impl IntoIterator<Item = Hook>) -> Result<(), String> {
    let mut done = Vec::new();
    for Hook { name, to, original } in hooks {
        // Two names may stand for one function.
        if let Some(function) = library::symbol(name).filter(|found| !done.contains(found)) {
            // SAFETY: `driver_hooks` has given `to` the function's signature, and has it call what
            // `original` gives. The driver is never unloaded.
            let diverted = unsafe { divert::divert(function, to, original) };
            diverted.map_err(|why| format!("{name} cannot be diverted, as {why}"))?;
            done.push(function);
        }
    }
    Ok(())
}
