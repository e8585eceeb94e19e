//! Patching x86-64 code.

mod decode;
mod entry;
mod wrapper;

use std::arch::asm;

use super::Patch;

/// What one store can change.
pub type Word = [u8; 8];

/// How far a 32-bit displacement reaches, less the length of any instruction.
const REACH: usize = (1 << 31) - 16;

/// Makes the slot or stub that sends the function at the start of `code` to `to`.
pub fn prepare(code: &[u8], to: usize) -> Result<Patch, String> {
    match wrapper::dispatch(code) {
        Some(dispatch) => wrapper::redirect(dispatch, to),
        None => entry::redirect(code, to),
    }
}

/// # Safety
///
/// The word at `at` is writable, and the code is sound both with the old word and the new.
pub unsafe fn store(at: usize, word: Word) {
    let word = u64::from_le_bytes(word);
    // SAFETY: The caller vouches for it. Rust has no unaligned store that is sure to be one move.
    unsafe { asm!("mov [{}], {}", in(reg) at, in(reg) word, options(nostack, preserves_flags)) };
}

/// These processors keep their instruction caches up to date themselves.
pub fn flush(_at: usize, _len: usize) {}

fn address(code: &[u8]) -> usize {
    code.as_ptr().addr()
}

/// The displacement that leads to `target` from an instruction that ends at `end`.
fn displacement(end: usize, target: usize) -> Option<[u8; 4]> {
    i32::try_from(target.wrapping_sub(end) as isize).ok().map(i32::to_le_bytes)
}

/// The patch that gives `code` the first bytes `opcode`, and then a displacement to `target`.
fn patch(code: &[u8], opcode: &[u8], target: usize, original_slot: usize) -> Result<Patch, String> {
    let at = address(code);
    let len = opcode.len() + 4;
    let distance = displacement(at + len, target).ok_or("our code is out of its reach")?;
    let mut word = *code.first_chunk().ok_or("it is at the very end of its library's code")?;
    word[..opcode.len()].copy_from_slice(opcode);
    word[opcode.len()..len].copy_from_slice(&distance);
    Ok(Patch { at, word, original_slot })
}
