//! The shapes of AArch64 functions.

use super::*;

pub const UCX_PATCH: usize = 16;

/// New wrappers, as drivers have them.
macro_rules! wrappers {
    () => {
        [
            // Driver 470
            subject!(
                "adrp x3, {state}; mov w2, 0xba00; movk w2, 0x321c, lsl 16",
                "ldr w3, [x3, :lo12:{state}]; cmp w3, w2; b.eq 2f",
                "adrp x2, {slot}; ldr x2, [x2, :lo12:{slot}]; br x2",
                "2: ret",
            ),
            // 535 and 550
            subject!(
                "adrp x3, {state}; mov w2, 0xba00; and w1, w1, 0xff; movk w2, 0x321c, lsl 16",
                "ldr w3, [x3, :lo12:{state}]; cmp w3, w2; b.eq 2f",
                "adrp x2, {slot}; ldr x2, [x2, :lo12:{slot}]; mov x16, x2; br x16",
                "2: ret",
            ),
            // With a frame, as later drivers have on x86-64
            subject!(
                "paciasp; stp x29, x30, [sp, -32]!; adrp x3, {state}; mov w2, 0xba00",
                "movk w2, 0x321c, lsl 16; ldr w3, [x3, :lo12:{state}]; str x19, [sp, 16]",
                "cmp w3, w2; b.eq 2f",
                "adrp x2, {slot}; mov x29, sp; ldr x2, [x2, :lo12:{slot}]; blr x2",
                "2: ldp x29, x30, [sp], 32; autiasp; ret",
            ),
        ]
    };
}
pub(super) use wrappers;

pub fn others() -> Vec<Subject> {
    vec![
        subject!("sub sp, sp, 32; add x0, x0, x0; add sp, sp, 32; ret"),
        subject!("stp x29, x30, [sp, -16]!; add x0, x0, x0; ldp x29, x30, [sp], 16; ret"),
        subject!("add x0, x0, x0; ret"),
        subject!("bti c; add x0, x0, x0; ret"),
        subject!("paciasp; add x0, x0, x0; autiasp; ret"),
        subject!("adrp x16, {slot}; ldr x16, [x16, :lo12:{slot}]; br x16"),
        subject!("adr x1, 2f; br x1; udf 0", "2: add x0, x0, x0; ret"),
        subject!("b 2f; udf 0", "2: add x0, x0, x0; ret"),
        subject!("cbnz x0, 2f; ret", "2: add x0, x0, x0; ret"),
        subject!("tbz x0, 2, 2f; mov x0, 8; ret", "2: mov x0, 0; ret"),
        // It begins as UCX leaves them.
        subject!("ldr x15, 2f; mul x0, x0, x15; ret", "2: .quad 2"),
        // Not a wrapper, as it changes an argument
        subject!(
            "adrp x3, {state}; mov w2, 0xba00; movk w2, 0x321c, lsl 16",
            "ldr w3, [x3, :lo12:{state}]; cmp w3, w2; b.eq 2f; lsr x0, x0, 1; str x30, [sp, -16]!",
            "adrp x2, {slot}; ldr x2, [x2, :lo12:{slot}]; blr x2",
            "add x0, x0, x0; ldr x30, [sp], 16",
            "2: ret",
        ),
    ]
}

pub fn refused() -> Vec<(Subject, &'static str)> {
    let subjects = [
        // UCX, in the middle of patching
        subject!("2: b 2b"),
        // A debugger's breakpoint
        subject!("brk 0; ret"),
        subject!("bl 2f", "2: ret"),
        subject!("ldr d0, 2f; ret", "2: .quad 0"),
    ];
    subjects.map(|subject| (subject, "its first instructions cannot be moved")).into()
}
