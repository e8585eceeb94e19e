//! Recognizes a wrapper of the driver's, and makes it call through a slot of ours.

use super::super::Patch;
use super::super::pages::{self, Places};
use super::{ADRP, Instruction};

/// `adrp` counts in steps of this size, whatever the system's pages are.
const STEP: usize = 1 << 12;
const REACH: usize = (1 << 32) - 2 * STEP;

/// The `adrp` that finds the page of a wrapper's slot.
pub struct Dispatch {
    adrp: Instruction,
    slot: usize,
}

/// Finds the dispatch, if all that comes before it is the check and the making of a stack frame.
pub fn dispatch(code: impl Iterator<Item = Instruction>) -> Option<Dispatch> {
    let mut code = code.take(32).filter(|&instruction| !makes_frame(instruction));

    let mut has_check = false;
    let branch = code.find(|&instruction| {
        // movk with the upper half of the state of a driver that has shut down
        let is_state = instruction.is(!31, 0x72a6_4380);
        has_check |= is_state;
        !is_state && !may_be_in_check(instruction)
    })?;
    // b.eq
    if !has_check || !branch.is(0xff00_001f, 0x5400_0000) {
        return None;
    }

    // adrp xN, page; ldr xN, [xN, offset]; perhaps mov x16, xN; and then br or blr. The load
    // overwrites the page's address, so nothing else can depend on it.
    let adrp = code.next().filter(|adrp| adrp.is(0x9f00_0000, ADRP) && adrp.register(0) <= 17)?;
    let mut register = adrp.register(0);
    let load =
        code.next().filter(|ldr| ldr.is(0xffc0_03ff, 0xf940_0000 | register << 5 | register))?;
    let mut call = code.next()?;
    if call.word == 0xaa00_03f0 | register << 16 {
        register = 16;
        call = code.next()?;
    }
    let slot = adrp.computed_address()? + (load.word >> 10 & 0xfff) as usize * 8;
    call.is(0xffdf_ffff, 0xd61f_0000 | register << 5).then_some(Dispatch { adrp, slot })
}

/// Compilers mix these in among the others. They use no register that is below x19.
fn makes_frame(instruction: Instruction) -> bool {
    let is_saved = |shift| instruction.register(shift) >= 19;
    // A hint, such as bti or paciasp
    instruction.is(0xffff_f01f, 0xd503_201f)
        // sub sp, sp, n; add x29, sp, n
        || instruction.is(0xffc0_03ff, 0xd100_03ff)
        || instruction.is(0xffc0_03ff, 0x9100_03fd)
        // stp and str to the stack
        || instruction.is(0xff40_03e0, 0xa900_03e0) && is_saved(0) && is_saved(10)
        || instruction.is(0xffc0_03e0, 0xf900_03e0) && is_saved(0)
        || instruction.is(0xffe0_0fe0, 0xf800_0fe0) && is_saved(0)
}

fn may_be_in_check(instruction: Instruction) -> bool {
    let is_in_place = instruction.register(0) == instruction.register(5);
    instruction.is(0x9f00_0000, ADRP)
        // mov with the lower half of the state; ldr of 32 bits; cmp
        || instruction.is(!31, 0x5297_4000)
        || instruction.is(0xffc0_0000, 0xb940_0000)
        || instruction.is(0xffe0_fc1f, 0x6b00_001f)
        // and, which widens an argument of 8 or 16 bits
        || instruction.is(0xffff_dc00, 0x1200_1c00) && is_in_place
}

pub fn redirect(Dispatch { adrp, slot }: Dispatch, to: usize) -> Result<Patch, String> {
    let places = Places { instruction: adrp.at, reach: REACH, origin: slot, step: STEP };
    let steps = (pages::new_slot(places, to)? / STEP).wrapping_sub(adrp.at / STEP) as u32;
    let word = ADRP | (steps & 3) << 29 | (steps >> 2 & 0x7_ffff) << 5 | adrp.register(0);
    Ok(Patch { at: adrp.at, word, original_slot: slot })
}
