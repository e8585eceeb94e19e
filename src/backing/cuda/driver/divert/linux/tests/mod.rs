//! Diverts functions that are written in assembly, in the shapes that drivers and compilers make.
//!
//! A diversion is for good, so each test makes functions of its own. Each doubles its argument.

/// A new [`Hook`], which appends a digit to the original's result.
macro_rules! hook {
    ($digit:literal) => {{
        static ORIGINAL: Original = Original::new();
        extern "C" fn hook(argument: u64) -> u64 {
            call_original(&ORIGINAL, argument) * 10 + $digit
        }
        (hook as Function, &ORIGINAL)
    }};
}

/// A new [`Subject`] with these instructions, which can name its `{slot}` and its `{state}`.
macro_rules! subject {
    ($($line:expr),+ $(,)?) => {{
        static SLOT: AtomicPtr<()> = AtomicPtr::new(double as *mut ());
        static STATE: AtomicU32 = AtomicU32::new(0);
        #[unsafe(naked)]
        unsafe extern "C" fn function(_: u64) -> u64 {
            naked_asm!(
                "/* {slot} {state} */ .balign 16", $($line),+, slot = sym SLOT, state = sym STATE
            )
        }
        Subject { function, slot: &SLOT, hooks: [hook!(1), hook!(2)] }
    }};
}

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::arch::naked_asm;
use std::ffi::c_void;
use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};
use std::{fs, mem, ptr, thread};

#[cfg(target_arch = "aarch64")]
use self::aarch64 as shapes;
#[cfg(target_arch = "x86_64")]
use self::x86_64 as shapes;
use super::super::{Original, divert};
use super::pages::{self, Places};

type Function = unsafe extern "C" fn(u64) -> u64;
type Hook = (Function, &'static Original);

#[derive(Clone, Copy)]
struct Subject {
    function: Function,
    slot: &'static AtomicPtr<()>,
    hooks: [Hook; 2],
}

impl Subject {
    fn call(self, argument: u64) -> u64 {
        // SAFETY: Every subject has this signature, and takes any number.
        unsafe { (self.function)(argument) }
    }

    fn divert(self, hook: usize) -> Result<(), String> {
        let (to, original) = self.hooks[hook];
        // SAFETY: The signatures match, and tests call meanwhile only where that is allowed.
        unsafe { divert(self.function as _, to as _, original) }
    }

    /// As many as UCX may move.
    fn first_bytes(self) -> [u8; shapes::UCX_PATCH] {
        // SAFETY: The function is readable, and so is the code that follows it.
        unsafe { *(self.function as *const [u8; shapes::UCX_PATCH]) }
    }
}

extern "C" fn double(argument: u64) -> u64 {
    2 * argument
}

fn call_original(original: &Original, argument: u64) -> u64 {
    // SAFETY: Hooks run only once their original is set, and it leads to a subject.
    unsafe { mem::transmute::<*const c_void, Function>(original.get())(argument) }
}

#[test]
fn the_later_diversion_runs_first() {
    for (index, subject) in shapes::wrappers!().into_iter().chain(shapes::others()).enumerate() {
        let results = || [subject.call(0), subject.call(4)];
        assert_eq!(results(), [0, 8], "shape {index}");
        assert_eq!(subject.divert(0), Ok(()), "shape {index}");
        assert_eq!(results(), [1, 81], "shape {index}");
        assert_eq!(subject.divert(1), Ok(()), "shape {index}");
        assert_eq!(results(), [12, 812], "shape {index}");
    }
}

#[test]
fn a_wrapper_keeps_its_first_bytes_and_follows_its_slot() {
    extern "C" fn triple(argument: u64) -> u64 {
        3 * argument
    }
    for subject in shapes::wrappers!() {
        let before = subject.first_bytes();
        subject.divert(0).unwrap();
        subject.divert(1).unwrap();
        assert_eq!(subject.first_bytes(), before);
        subject.slot.store(triple as _, SeqCst);
        assert_eq!(subject.call(3), 912);
    }
}

#[test]
fn a_wrapper_is_diverted_twice_at_once_while_it_is_called() {
    for subject in shapes::wrappers!() {
        let start = Barrier::new(4);
        let finished = AtomicU64::new(0);
        thread::scope(|scope| {
            for hook in 0..2 {
                let (start, finished) = (&start, &finished);
                scope.spawn(move || {
                    start.wait();
                    let result = subject.divert(hook);
                    finished.fetch_add(1, SeqCst);
                    result.unwrap();
                });
                scope.spawn(move || {
                    start.wait();
                    while finished.load(SeqCst) < 2 {
                        assert!(matches!(subject.call(4), 8 | 81 | 82 | 812 | 821));
                    }
                });
            }
        });
        assert!(matches!(subject.call(4), 812 | 821));
    }
}

#[test]
fn a_refusal_changes_nothing() {
    for (subject, reason) in shapes::refused() {
        let before = subject.first_bytes();
        assert_eq!(subject.divert(0), Err(reason.into()));
        assert_eq!(subject.first_bytes(), before);
        assert!(subject.hooks[0].1.get().is_null());
    }
}

#[test]
fn an_original_serves_once() {
    let [subject, ..] = shapes::wrappers!();
    subject.divert(0).unwrap();
    assert_eq!(subject.divert(0), Err("its replacement is already in use".into()));
    assert_eq!(subject.call(4), 81);
}

#[test]
fn only_code_is_accepted() {
    let [subject, ..] = shapes::wrappers!();
    let (hook, original) = subject.hooks[0];
    for other in [ptr::null(), ptr::from_ref(subject.slot).cast()] {
        // SAFETY: Both are refused before anything is read or written.
        unsafe {
            assert!(divert(other, hook as _, original).is_err());
            assert!(divert(subject.function as _, other, original).is_err());
        }
    }
}

#[test]
fn no_code_is_left_writable() {
    for subject in shapes::wrappers!() {
        subject.divert(0).unwrap();
    }
    // The lock keeps other tests from being halfway through a diversion.
    let mut maps = String::new();
    let mut read = || fs::read_to_string("/proc/self/maps").map(|text| maps = text);
    super::loader::exclusively(|| read().map_err(|error| error.to_string())).unwrap();
    let program = std::env::current_exe().unwrap();
    let mut ours = maps.lines().filter(|line| line.ends_with(program.to_str().unwrap()));
    assert!(!ours.any(|line| line.contains(" rwx")), "{maps}");
}

#[test]
fn a_slot_is_found_in_a_small_gap_or_not_at_all() {
    const REACH: usize = 40 << 20;
    const STEP: usize = 64 << 10;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: It only reserves new addresses.
    let taken = unsafe { libc::mmap(ptr::null_mut(), 3 * REACH, libc::PROT_NONE, flags, -1, 0) };
    assert_ne!(taken, libc::MAP_FAILED);
    let middle = (taken.addr() + REACH).next_multiple_of(STEP);
    let places = Places { instruction: middle, reach: REACH, origin: middle + 8, step: STEP };
    assert!(pages::new_slot(places, 1).is_err());

    // Another thread could map something in a gap, so there are many, none at a long stride.
    let gaps: Vec<_> = (0..100).map(|index| middle + (2 * index + 1) * STEP).collect();
    for &gap in &gaps {
        // SAFETY: The range is part of the reservation.
        unsafe { libc::munmap(gap as _, STEP) };
    }
    assert!(gaps.contains(&(pages::new_slot(places, 1).unwrap() - 8)));
}
