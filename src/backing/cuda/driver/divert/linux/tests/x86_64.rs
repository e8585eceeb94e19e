//! The shapes of x86-64 functions.

use super::*;

pub const UCX_PATCH: usize = 12;

/// New wrappers, as drivers have them.
macro_rules! wrappers {
    () => {
        [
            // Drivers 470 to 550
            subject!(
                "cmp dword ptr [rip + {state}], 0x321cba00; je 2f; jmp [rip + {slot}]",
                "2: mov eax, 4; ret",
            ),
            // 575 and 590
            subject!(
                "push rbp; mov rbp, rsp; push r12; sub rsp, 8",
                "cmp dword ptr [rip + {state}], 0x321cba00; je 2f; call [rip + {slot}]",
                "2: mov r12, [rbp - 8]; leave; ret",
            ),
            // 595, with arguments on the stack. The displacement's last byte begins a block.
            subject!(
                "cmp dword ptr [rip + {state}], 0x321cba00; je 2f",
                "push rbp; mov rbp, rsp; sub rsp, 16; mov eax, [rbp + 8]; push rax; push [rbp + 8]",
                "call [rip + {slot}]; leave",
                "2: ret",
            ),
        ]
    };
}
pub(super) use wrappers;

pub fn others() -> Vec<Subject> {
    vec![
        // As rustc makes them, without -O and with it
        subject!("sub rsp, 200; mov [rsp + 8], rdi; call [rip + {slot}]; add rsp, 200; ret"),
        subject!(
            "push rbp; push r15; push r14; call [rip + {slot}]; pop r14; pop r15; pop rbp; ret"
        ),
        // As gcc does. The bytes of the store to the frame could be taken for a jump back.
        subject!(
            "push rbp; mov rbp, rsp; sub rsp, 16; mov [rbp - 8], rdi",
            "lea rax, [rdi + rdi]; leave; ret",
        ),
        subject!("endbr64; jmp [rip + {slot}]"),
        subject!("endbr64; push rbx; mov rax, [rip + {slot}]; call rax; pop rbx; ret"),
        subject!("test rdi, rdi; je 2f; jmp [rip + {slot}]", "2: xor eax, eax; ret"),
        subject!("push rax; call 2f; pop rcx; ret", "2: lea rax, [rdi + rdi]; ret"),
        subject!("lea rax, [rdi + rdi]; ret"),
        // A constant comes after the displacement.
        subject!("cmp dword ptr [rip + {state}], 0; jne 2f; jmp [rip + {slot}]", "2: ud2"),
        // As UCX leaves them, with its hook near and far
        subject!("jmp 2f; .fill 200, 1, 0xcc", "2: jmp [rip + {slot}]"),
        subject!("movabs rax, 0x100000002; mov eax, eax; imul rax, rdi; ret"),
        // Not a wrapper, as it changes an argument
        subject!(
            "cmp dword ptr [rip + {state}], 0x321cba00; je 2f; shr rdi, 1",
            "push rax; call [rip + {slot}]; pop rcx; add rax, rax",
            "2: ret",
        ),
    ]
}

pub fn refused() -> Vec<(Subject, &'static str)> {
    vec![
        (subject!("xor eax, eax; ret"), "it has no room for a jump"),
        // UCX, in the middle of patching
        (subject!("2: jmp 2b"), "it has no room for a jump"),
        // A debugger's breakpoint
        (subject!("push rbp; int3; pop rbp; ret"), "it begins with an unknown instruction"),
        (
            subject!("xor eax, eax", "2: add rax, 2; dec rdi; jg 2b; ret"),
            "a loop begins in its first bytes",
        ),
        (
            subject!("xor eax, eax", "2: add rax, 2; vzeroupper; .fill 200, 1, 0x90; jg 2b; ret"),
            "a loop begins in its first bytes",
        ),
        (
            subject!(
                "push rbp; mov rbp, rsp; push r12; cmp dword ptr [rip + {state}], 0x321cba00",
                "mov edi, 7; call [rip + {slot}]; leave; ret",
            ),
            "this driver's code has an unknown shape",
        ),
    ]
}

#[test]
fn a_change_to_a_wrapper_stays_within_one_block() {
    for subject in wrappers!() {
        // SAFETY: The function is readable, and so is the code that follows it.
        let blocks = || unsafe { *(subject.function as *const [[u8; 16]; 3]) };
        let before = blocks();
        subject.divert(0).unwrap();
        assert_eq!(before.iter().zip(blocks()).filter(|(old, new)| *old != new).count(), 1);
    }
}
