//! Puts a jump at a function's entry, and moves the instructions that were there to a stub.

use super::super::Patch;
use super::super::pages;
use super::decode::{Instruction, Kind, decode};
use super::{REACH, address, displacement, patch, wrapper};

/// Marks where an indirect call may land, so it has to stay.
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const JMP: u8 = 0xe9;
const JMP_LEN: usize = 5;
const FAR_JUMP_LEN: usize = 14;

/// How much code is searched for a loop that begins among the displaced instructions.
const LONGEST_LOOP: usize = 4096;

// A stub has the slot for `Original`, the jump to the replacement, and the displaced instructions.
const TO_REPLACEMENT: usize = 8;
const DISPLACED: usize = TO_REPLACEMENT + FAR_JUMP_LEN;

pub fn redirect(code: &[u8], to: usize) -> Result<Patch, String> {
    let code = code.strip_prefix(&ENDBR64).unwrap_or(code);
    let displaced = first_instructions(code)?;
    // A lone instruction is replaced whole. Between several, a thread may stand or a jump may land.
    if let [_, later @ ..] = &displaced[..]
        && !later.is_empty()
    {
        if wrapper::is_of_the_driver(code) {
            return Err("this driver's code has an unknown shape".into());
        }
        if may_jump_to(code, later) {
            return Err("a loop begins in its first bytes".into());
        }
    }
    let stub = pages::new_stub(address(code), REACH - pages::STUB_SIZE, |stub| {
        assemble(stub, to, &displaced)
    })?;
    patch(code, &[JMP], stub + TO_REPLACEMENT, stub)
}

/// The instructions that the jump covers, wholly or in part.
fn first_instructions(code: &[u8]) -> Result<Vec<Instruction<'_>>, String> {
    let mut instructions = Vec::new();
    let mut len = 0;
    while len < JMP_LEN {
        let instruction = decode(&code[len..]).ok_or("it begins with an unknown instruction")?;
        len += instruction.bytes.len();
        if len < JMP_LEN && matches!(instruction.kind, Kind::Jump { .. } | Kind::Leave) {
            return Err("it has no room for a jump".into());
        }
        instructions.push(instruction);
    }
    Ok(instructions)
}

/// Past an unknown instruction, any byte may begin one, so this errs towards yes.
fn may_jump_to(code: &[u8], instructions: &[Instruction]) -> bool {
    let mut offset = 0;
    let mut in_step = true;
    while offset < code.len().min(LONGEST_LOOP) {
        let instruction = decode(&code[offset..]);
        if let Some(Instruction { kind, .. }) = instruction
            && let Kind::Jump { target } | Kind::Branch { target, .. } = kind
            && instructions.iter().any(|displaced| address(displaced.bytes) == target)
        {
            return true;
        }
        in_step &= instruction.is_some();
        offset += instruction.filter(|_| in_step).map_or(1, |known| known.bytes.len());
    }
    false
}

fn assemble(stub: usize, to: usize, displaced: &[Instruction]) -> Option<Vec<u8>> {
    let mut out = (stub + DISPLACED).to_le_bytes().to_vec();
    far_jump(&mut out, to);
    for instruction in displaced {
        match instruction.kind {
            Kind::Plain | Kind::Leave => out.extend(instruction.bytes),
            Kind::Relative { field, target } => {
                let field = out.len() + field;
                out.extend(instruction.bytes);
                let distance = displacement(stub + out.len(), target)?;
                out[field..field + 4].copy_from_slice(&distance);
            }
            Kind::Jump { target } => {
                far_jump(&mut out, target);
                return Some(out);
            }
            Kind::Branch { condition, target } => {
                out.extend([0x0f, 0x80 | condition]);
                out.extend(displacement(stub + out.len() + 4, target)?);
            }
        }
    }
    let rest = displaced.last()?.bytes.as_ptr_range().end.addr();
    out.push(JMP);
    out.extend(displacement(stub + out.len() + 4, rest)?);
    Some(out)
}

/// `jmp [rip]` and then the address, which reaches anywhere and changes no register.
fn far_jump(out: &mut Vec<u8>, target: usize) {
    out.extend([0xff, 0x25, 0, 0, 0, 0]);
    out.extend(target.to_le_bytes());
}
