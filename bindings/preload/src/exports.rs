//! Two patterns of exported calls.

/// Exports calls that hand the driver's call of the same name, as a closure, to `$wrapper`.
macro_rules! wrap_calls {
    ($wrapper:ident; $(fn $name:ident($($argument:ident: $type:ty),*);)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: the program's promises are passed on.
            $wrapper(|| unsafe { driver::$name($($argument),*) })
        }
    )+};
}

/// Exports the names that calls have in a program built with `--default-stream per-thread`. The
/// stream's parameter stands between semicolons.
macro_rules! per_thread_variants {
    ($(
        $name:ident = $plain:ident(
            $($before:ident: $before_type:ty),*; $stream:ident $(; $($after:ident: $after_type:ty),+)?
        );
    )+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $($before: $before_type,)* $stream: Handle $($(, $after: $after_type)+)?
        ) -> Status {
            // SAFETY: the program's promises are passed on.
            unsafe { $plain($($before,)* $stream.or_per_thread() $($(, $after)+)?) }
        }
    )+};
}

pub(crate) use {per_thread_variants, wrap_calls};
