//! Patching AArch64 code. Every patch replaces one instruction with one other.
//!
//! The architecture promises a running thread the old instruction or the new only for a few kinds,
//! such as branches. We rely on cores fetching any aligned instruction whole, as UCX does.

mod entry;
mod wrapper;

use std::ffi::c_char;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use super::Patch;

/// What one store can change.
pub type Word = u32;

/// Makes the slot or stub that sends the function at the start of `code` to `to`.
pub fn prepare(code: &[u8], to: usize) -> Result<Patch, String> {
    let start = code.as_ptr().addr();
    let words = code.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
    let mut code = (start..).step_by(4).zip(words).map(|(at, word)| Instruction { at, word });
    match wrapper::dispatch(code.clone()) {
        _ if !start.is_multiple_of(4) => Err("its address is misaligned".into()),
        Some(dispatch) => wrapper::redirect(dispatch, to),
        None => entry::redirect(code.next().ok_or("it has no room for a jump")?, to),
    }
}

/// # Safety
///
/// The word at `at` is writable, and the code is sound both with the old word and the new.
pub unsafe fn store(at: usize, word: Word) {
    // SAFETY: The caller vouches for it, and instructions are aligned.
    unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(at)) }
        .store(word, Ordering::SeqCst);
}

/// Drops the old code from the instruction cache of every core.
pub fn flush(at: usize, len: usize) {
    unsafe extern "C" {
        /// From the C compiler's runtime, which Rust links.
        fn __clear_cache(start: *mut c_char, end: *mut c_char);
    }
    // SAFETY: The range is mapped, and its contents do not change.
    unsafe { __clear_cache(at as _, (at + len) as _) };
}

#[derive(Clone, Copy)]
struct Instruction {
    at: usize,
    word: u32,
}

impl Instruction {
    fn is(self, mask: u32, bits: u32) -> bool {
        self.word & mask == bits
    }

    /// The number of the register that is named from this bit on.
    fn register(self, shift: u32) -> u32 {
        self.word >> shift & 31
    }

    /// The signed number in `width` bits from the bit `shift` on.
    fn signed(self, shift: u32, width: u32) -> isize {
        ((self.word << (32 - shift - width)).cast_signed() >> (32 - width)) as isize
    }

    /// The address that this puts in its register, if it is `adr` or `adrp`.
    fn computed_address(self) -> Option<usize> {
        let distance = self.signed(5, 19) << 2 | (self.word >> 29 & 3) as isize;
        match self.word & 0x9f00_0000 {
            ADR => Some(self.at.wrapping_add_signed(distance)),
            ADRP => Some((self.at & !0xfff).wrapping_add_signed(distance << 12)),
            _ => None,
        }
    }
}

const ADR: u32 = 0x1000_0000;
const ADRP: u32 = 0x9000_0000;
