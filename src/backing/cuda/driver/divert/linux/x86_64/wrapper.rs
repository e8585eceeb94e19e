//! Recognizes a wrapper of the driver's, and makes it call through a slot of ours.

use super::super::Patch;
use super::super::pages::{self, Places};
use super::decode::{Instruction, Kind, instructions};
use super::{REACH, address, patch};

/// What a wrapper compares the driver's state with, to see whether it has shut down.
const SHUT_DOWN: [u8; 4] = 0x321c_ba00_u32.to_le_bytes();

/// A wrapper's `call [rip + slot]` or `jmp [rip + slot]`.
pub struct Dispatch<'a> {
    code: &'a [u8],
    opcode: &'a [u8],
    slot: usize,
}

/// Whether the function looks like the driver's, even if [`dispatch`] does not know its shape.
pub fn is_of_the_driver(code: &[u8]) -> bool {
    instructions(code)
        .take(12)
        .take_while(|instruction| matches!(instruction.kind, Kind::Plain | Kind::Relative { .. }))
        .any(|instruction| is_check(instruction.bytes))
}

/// Finds the dispatch, if all that comes before it is the check and the passing on of arguments.
pub fn dispatch(code: &[u8]) -> Option<Dispatch<'_>> {
    let mut has_check = false;
    for Instruction { bytes, kind } in instructions(code) {
        match (bytes, kind) {
            ([0xff, 0x15 | 0x25, ..], Kind::Relative { target, .. }) if has_check => {
                let code = &code[address(bytes) - address(code)..];
                return Some(Dispatch { code, opcode: &bytes[..2], slot: target });
            }
            (_, Kind::Branch { .. }) if has_check => {}
            _ if is_check(bytes) => has_check = true,
            _ if keeps_arguments(bytes) => {}
            _ => break,
        }
    }
    None
}

/// `cmp [rip + state], SHUT_DOWN`
fn is_check(instruction: &[u8]) -> bool {
    instruction.starts_with(&[0x81, 0x3d]) && instruction.ends_with(&SHUT_DOWN)
}

fn keeps_arguments(instruction: &[u8]) -> bool {
    match instruction {
        // endbr64; mov rbp, rsp; sub rsp, n
        [0xf3, 0x0f, 0x1e, 0xfa] | [0x48, 0x89, 0xe5] | [0x48, 0x83, 0xec, _] => true,
        // push a register; push [rbp + n]; mov eax, [rbp + n]
        [0x50..=0x57] | [0x41, 0x50..=0x57] | [0xff, 0x75, _] | [0x8b, 0x45, _] => true,
        // movzx of esi or edx onto itself
        [0x0f, 0xb6 | 0xb7, 0xd2] | [0x0f, 0xb7, 0xf6] | [0x40, 0x0f, 0xb6, 0xf6] => true,
        _ => false,
    }
}

pub fn redirect(Dispatch { code, opcode, slot }: Dispatch, to: usize) -> Result<Patch, String> {
    // A processor fetches code in aligned blocks of 16 bytes or more, so it could see half of a
    // change that spans two. The distance between the slots decides which bytes change: the upper
    // two of the displacement, or only the last if that begins a block.
    let last_byte = address(code) + 5;
    let step = if last_byte.is_multiple_of(16) { 1 << 24 } else { 1 << 16 };
    let places = Places { instruction: address(code), reach: REACH, origin: slot, step };
    patch(code, opcode, pages::new_slot(places, to)?, slot)
}
