//! The steps of a diversion, in an order that leaves the function whole if any of them fails.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod loader;
mod pages;
#[cfg(all(test, not(feature = "loom")))]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::ptr;
use std::sync::atomic::Ordering;

#[cfg(target_arch = "aarch64")]
use self::aarch64 as arch;
use self::loader::Library;
#[cfg(target_arch = "x86_64")]
use self::x86_64 as arch;
use super::Original;

/// A change to a function that is ready but for one store.
struct Patch {
    at: usize,
    word: arch::Word,
    /// Where to read the address of what the function did before.
    original_slot: usize,
}

/// # Safety
///
/// As for [`super::divert`].
pub unsafe fn install(function: usize, to: usize, original: &Original) -> Result<(), String> {
    let library = Library::with_code_at(function).ok_or("it is not in a library's code")?;
    let ours = Library::with_code_at(to).ok_or("its replacement is not in a library's code")?;

    loader::exclusively(|| {
        if !original.slot.load(Ordering::Relaxed).is_null() {
            return Err("its replacement is already in use".into());
        }
        let patch = arch::prepare(library.code(), to)?;
        let change = || {
            let slot = ptr::with_exposed_provenance_mut(patch.original_slot);
            original.slot.store(slot, Ordering::SeqCst);
            // SAFETY: The word is writable here, and leads to a slot or stub that is complete. The
            // caller vouches for `to`, and for the threads that are in the function.
            unsafe { arch::store(patch.at, patch.word) };
        };
        // SAFETY: The word is in the library's code, and other copies of this module are kept out.
        unsafe { pages::while_writable(patch.at, size_of::<arch::Word>(), change) }
    })?;

    library.pin();
    ours.pin();
    Ok(())
}
