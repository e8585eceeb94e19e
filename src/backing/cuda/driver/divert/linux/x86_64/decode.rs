//! Finds the length of a common instruction, and what about it depends on its address.

use std::iter;

use super::address;

#[derive(Clone, Copy)]
pub struct Instruction<'a> {
    pub bytes: &'a [u8],
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Does the same at any address.
    Plain,
    /// A return, or a jump or call to a computed address. It too does the same anywhere.
    Leave,
    /// Reads, writes or calls `target`, by the 32-bit displacement at the offset `field`.
    Relative { field: usize, target: usize },
    /// Always jumps to `target`.
    Jump { target: usize },
    /// Jumps to `target` on the `condition`, which is the low half of the opcode.
    Branch { condition: u8, target: usize },
}

/// Whether the opcode is followed by a ModRM byte, which names a register or memory.
const MODRM: bool = true;
const BARE: bool = false;

/// The instructions at the start of `code`, up to the first that we do not know.
pub fn instructions(mut code: &[u8]) -> impl Iterator<Item = Instruction<'_>> {
    iter::from_fn(move || decode(code).inspect(|known| code = &code[known.bytes.len()..]))
}

/// The instruction at the start of `code`, unless it is one that we do not know.
pub fn decode(code: &[u8]) -> Option<Instruction<'_>> {
    let is_prefix = |byte: &&u8| matches!(byte, 0x2e | 0x3e | 0x64 | 0x66 | 0xf0 | 0xf2 | 0xf3);
    let mut len = code.iter().take(4).take_while(is_prefix).count();
    let is_16_bit = code[..len].contains(&0x66);
    let rex = code.get(len).filter(|byte| matches!(byte, 0x40..=0x4f));
    let is_64_bit = rex.is_some_and(|rex| rex & 8 != 0);
    len += usize::from(rex.is_some());

    let (opcode, opcode_len) = match code[len..] {
        [0x0f, second, ..] => (0x0f00 | u16::from(second), 2),
        [first, ..] => (first.into(), 1),
        [] => return None,
    };
    len += opcode_len;
    // Some opcodes stand for a group, and these bits of the ModRM byte choose from it.
    let choice = code.get(len).map_or(0, |modrm| modrm >> 3 & 7);
    let full = if is_16_bit && !is_64_bit { 2 } else { 4 };

    let (has_modrm, immediate) = match opcode {
        // add, or, adc, sbb, and, sub, xor, cmp
        0x00..=0x3f if opcode & 7 < 4 => (MODRM, 0),
        0x00..=0x3f if opcode & 7 == 4 => (BARE, 1),
        0x00..=0x3f if opcode & 7 == 5 => (BARE, full),
        // push, pop, nop, sign extensions, ret, leave
        0x50..=0x5f | 0x90 | 0x98 | 0x99 | 0xc3 | 0xc9 => (BARE, 0),
        // push, test and mov of a constant
        0x6a | 0xa8 | 0xb0..=0xb7 => (BARE, 1),
        0xb8..=0xbf if is_64_bit => (BARE, 8),
        0x68 | 0xa9 | 0xb8..=0xbf => (BARE, full),
        // movsxd, test, xchg, mov, lea, shifts, and the group of inc, dec, call, jmp and push
        0x63 | 0x84..=0x8b | 0x8d | 0xd0..=0xd3 | 0xfe | 0xff => (MODRM, 0),
        // Arithmetic with a constant
        0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 => (MODRM, 1),
        0x69 | 0x81 => (MODRM, full),
        // mov and test of memory with a constant; not, neg, mul, div
        0xc6 | 0xf6 if choice == 0 => (MODRM, 1),
        0xc7 | 0xf7 if choice == 0 => (MODRM, full),
        0xf6 | 0xf7 if choice >= 2 => (MODRM, 0),
        // Vector moves and xor
        0x0f10 | 0x0f11 | 0x0f28 | 0x0f29 | 0x0f57 | 0x0f6e | 0x0f6f => (MODRM, 0),
        0x0f7e | 0x0f7f | 0x0fd6 | 0x0fef => (MODRM, 0),
        // endbr64, nop, cmov, set, imul, cmpxchg, movzx, movsx, xadd
        0x0f1e | 0x0f1f | 0x0f40..=0x0f4f | 0x0f90..=0x0f9f | 0x0faf..=0x0fb1 => (MODRM, 0),
        0x0fb6 | 0x0fb7 | 0x0fbe..=0x0fc1 => (MODRM, 0),
        // Jumps and calls
        0x70..=0x7f | 0xeb if !is_16_bit => (BARE, 1),
        0xe8 | 0xe9 | 0x0f80..=0x0f8f if full == 4 => (BARE, 4),
        _ => return None,
    };

    let operand = len;
    if has_modrm {
        len += modrm_len(&code[operand..])?;
    }
    let bytes = code.get(..len + immediate)?;
    let end = address(bytes) + bytes.len();
    let target = |field: usize, size: usize| {
        let distance = match bytes[field..field + size] {
            [a, b, c, d] => i32::from_le_bytes([a, b, c, d]),
            _ => bytes[field].cast_signed().into(),
        };
        end.wrapping_add_signed(distance as isize)
    };

    let kind = match opcode {
        0x70..=0x7f | 0x0f80..=0x0f8f => {
            Kind::Branch { condition: opcode as u8 & 0xf, target: target(operand, immediate) }
        }
        0xe9 | 0xeb => Kind::Jump { target: target(operand, immediate) },
        0xe8 => Kind::Relative { field: operand, target: target(operand, 4) },
        _ if has_modrm && bytes[operand] & 0xc7 == 0x05 => {
            Kind::Relative { field: operand + 1, target: target(operand + 1, 4) }
        }
        0xc3 => Kind::Leave,
        0xff if matches!(choice, 2..=5) => Kind::Leave,
        _ => Kind::Plain,
    };
    Some(Instruction { bytes, kind })
}

/// The length of a ModRM byte with the index byte and the displacement that it may call for.
fn modrm_len(code: &[u8]) -> Option<usize> {
    let modrm = code.first()?;
    let mode = modrm >> 6;
    let has_index = mode != 3 && modrm & 7 == 4;
    let base = if has_index { code.get(1)? & 7 } else { modrm & 7 };
    let displacement = match (mode, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    Some(1 + usize::from(has_index) + displacement)
}
