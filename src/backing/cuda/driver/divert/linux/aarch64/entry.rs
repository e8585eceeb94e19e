//! Puts a jump at a function's entry, and moves the instruction that was there to a stub.
//!
//! The page loses its guard against stray indirect branches (BTI) when it is made writable, so the
//! entry need not stay a landing pad. Other pages keep theirs, so a stub goes back by direct jumps.

use super::super::{Patch, pages};
use super::Instruction;

const B: u32 = 0x1400_0000;
const REACH: usize = 1 << 27;

/// Loads a register from the address that is two instructions on.
const LDR_AHEAD: u32 = 0x5800_0040;
/// Any function may overwrite x16, and any landing pad accepts a jump through it.
const BR_X16: u32 = 0xd61f_0200;

// A stub has the slot for `Original`, the jump to the replacement, and the displaced instruction.
const TO_REPLACEMENT: usize = 8;
const DISPLACED: usize = 24;

pub fn redirect(first: Instruction, to: usize) -> Result<Patch, String> {
    let stub = pages::new_stub(first.at, REACH - pages::STUB_SIZE, |start| {
        let mut stub = Stub { start, bytes: Vec::new() };
        stub.address(start + DISPLACED);
        stub.word(LDR_AHEAD | 16);
        stub.word(BR_X16);
        stub.address(to);
        stub.displace(first)?;
        Some(stub.bytes)
    })?;
    let word = jump(first.at, stub + TO_REPLACEMENT).ok_or("our code is out of its reach")?;
    Ok(Patch { at: first.at, word, original_slot: stub })
}

fn jump(from: usize, to: usize) -> Option<u32> {
    (from.abs_diff(to) < REACH).then_some(B | (to.wrapping_sub(from) >> 2) as u32 & 0x3ff_ffff)
}

struct Stub {
    start: usize,
    bytes: Vec<u8>,
}

impl Stub {
    /// Adds what does the same as `first`, and then goes on with the function.
    fn displace(&mut self, first: Instruction) -> Option<()> {
        let rest = first.at + 4;
        let target = |shift, width| first.at.wrapping_add_signed(first.signed(shift, width) * 4);
        let register = first.register(0);

        if let Some(address) = first.computed_address() {
            self.constant(register, address);
        } else if first.is(0xff00_0000, 0x5800_0000) && register != 31 {
            // ldr of a constant that lies in the code, which is how UCX's patch begins
            self.constant(register, target(5, 19));
            self.word(0xf940_0000 | register << 5 | register);
        } else if first.is(0xfc00_0000, B) && first.word != B {
            return self.jump(target(0, 26));
        } else if let Some(width) = branch_width(first) {
            // The same test, to skip one instruction
            self.word(first.word & !(((1 << width) - 1) << 5) | 2 << 5);
            self.jump(rest)?;
            return self.jump(target(5, width));
        } else if can_be_copied(first) {
            self.word(first.word);
        } else {
            return None;
        }
        self.jump(rest)
    }

    fn constant(&mut self, register: u32, value: usize) {
        self.word(LDR_AHEAD | register);
        // Over the value
        self.word(B | 3);
        self.address(value);
    }

    fn jump(&mut self, to: usize) -> Option<()> {
        jump(self.start + self.bytes.len(), to).map(|word| self.word(word))
    }

    fn word(&mut self, word: u32) {
        self.bytes.extend(word.to_le_bytes());
    }

    fn address(&mut self, address: usize) {
        self.bytes.extend(address.to_le_bytes());
    }
}

/// How many bits the distance has, if this is `cbz`, `cbnz`, `tbz` or `tbnz`.
fn branch_width(instruction: Instruction) -> Option<u32> {
    match instruction.word & 0x7e00_0000 {
        0x3400_0000 => Some(19),
        0x3600_0000 => Some(14),
        _ => None,
    }
}

/// Whether an instruction other than `adr` and `adrp` does the same at any address.
fn can_be_copied(instruction: Instruction) -> bool {
    // Arithmetic with a constant, on registers, and on vectors
    instruction.is(0x1c00_0000, 0x1000_0000)
        || instruction.is(0x0e00_0000, 0x0a00_0000)
        || instruction.is(0x0e00_0000, 0x0e00_0000)
        // Loads and stores, of one register or two, at an address that is in another
        || instruction.is(0x2a00_0000, 0x2800_0000)
        // A hint, such as bti or paciasp; mrs; ret
        || instruction.is(0xffff_f01f, 0xd503_201f)
        || instruction.is(0xfff0_0000, 0xd530_0000)
        || instruction.word == 0xd65f_03c0
}
