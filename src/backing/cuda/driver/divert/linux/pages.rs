//! Memory for our slots and stubs, which has to lie within reach of the patched instruction.

use std::ffi::c_int;
use std::ptr;
use std::sync::Mutex;

use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};

use super::arch;
use crate::sync::lock;

/// The room that each stub has. Its first word is never zero.
pub const STUB_SIZE: usize = 64;

const DATA: c_int = PROT_READ | PROT_WRITE;
const CODE: c_int = PROT_READ | PROT_EXEC;

/// The address and protection of each page of ours. None is ever unmapped.
static PAGES: Mutex<Vec<(usize, c_int)>> = Mutex::new(Vec::new());

/// The addresses that an instruction can be made to refer to: those that are less than `reach` from
/// the `instruction`, and a multiple of `step`, a power of two, from `origin`.
#[derive(Clone, Copy)]
pub struct Places {
    pub instruction: usize,
    pub reach: usize,
    pub origin: usize,
    pub step: usize,
}

impl Places {
    fn reaches(&self, address: usize) -> bool {
        address.abs_diff(self.instruction) < self.reach
    }

    fn in_page(self, page: usize) -> impl Iterator<Item = usize> {
        let first = page + self.origin.wrapping_sub(page) % self.step;
        (first..page + page_size()).step_by(self.step).filter(move |&place| self.reaches(place))
    }

    /// Those `stride` apart, downwards and then upwards. Heaps and stacks grow in the room above.
    fn outwards(self, stride: usize) -> impl Iterator<Item = usize> {
        let distances = (stride..2 * self.reach).step_by(stride);
        let below = distances.clone().filter_map(move |distance| self.origin.checked_sub(distance));
        let above = distances.map(move |distance| self.origin + distance);
        below.chain(above).filter(move |&place| self.reaches(place))
    }
}

/// Makes a slot that holds `to`, at one of the places.
pub fn new_slot(places: Places, to: usize) -> Result<usize, String> {
    if !places.origin.is_multiple_of(align_of::<usize>()) {
        return Err("it calls through a misaligned pointer".into());
    }
    let slot = vacancy(places, DATA)?;
    // SAFETY: The slot is aligned, in a writable page of ours, and nothing refers to it yet.
    unsafe { ptr::with_exposed_provenance_mut::<usize>(slot).write(to) };
    Ok(slot)
}

/// Makes a stub less than `reach` from `instruction`. `assemble` is told its address.
pub fn new_stub(
    instruction: usize,
    reach: usize,
    assemble: impl FnOnce(usize) -> Option<Vec<u8>>,
) -> Result<usize, String> {
    let origin = instruction - instruction % STUB_SIZE;
    let stub = vacancy(Places { instruction, reach, origin, step: STUB_SIZE }, CODE)?;
    let bytes = assemble(stub).filter(|bytes| bytes.len() <= STUB_SIZE);
    let bytes = bytes.ok_or("its first instructions cannot be moved")?;
    let start = ptr::with_exposed_provenance_mut::<u8>(stub);
    // SAFETY: The bytes fit in the stub, which is in a code page of ours, and is not yet in use.
    unsafe { while_writable(stub, bytes.len(), || start.copy_from(bytes.as_ptr(), bytes.len())) }?;
    Ok(stub)
}

/// Lets `change` write to code, which other threads can go on running meanwhile.
///
/// # Safety
///
/// The range is read-only code, and no other thread is changing the protection of its pages.
pub unsafe fn while_writable(at: usize, len: usize, change: impl FnOnce()) -> Result<(), String> {
    let page = at - at % page_size();
    // SAFETY: The pages stay readable and executable, which is all that their users need.
    let protect = |access| unsafe { libc::mprotect(page as _, at + len - page, access) };
    if protect(CODE | PROT_WRITE) != 0 {
        return Err("the system forbids changing its code".into());
    }
    change();
    arch::flush(at, len);
    // If this fails the pages stay writable, and the change works all the same.
    protect(CODE);
    Ok(())
}

/// One of the places that is still zero, in a page of ours with this protection.
fn vacancy(places: Places, protection: c_int) -> Result<usize, String> {
    let mut pages = lock(&PAGES);
    let ours = pages.iter().filter(|page| page.1 == protection);
    // SAFETY: The place is aligned, and in a readable page of ours.
    let is_vacant = |&place: &usize| unsafe { *ptr::with_exposed_provenance::<usize>(place) == 0 };
    if let Some(place) = ours.flat_map(|page| places.in_page(page.0)).find(is_vacant) {
        return Ok(place);
    }

    // Long strides soon get past the libraries. Short ones find the gaps in a crowded process.
    let strides = [16 << 20, places.step.max(64 << 10)];
    for place in strides.into_iter().flat_map(|stride| places.outwards(stride)) {
        let page = place - place % page_size();
        if map(page, protection) {
            pages.push((page, protection));
            return Ok(place);
        }
    }
    Err("the system gives no memory near its code".into())
}

fn map(page: usize, protection: c_int) -> bool {
    if page == 0 {
        return false;
    }
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    // SAFETY: With these flags no mapping is replaced.
    let mapped = unsafe { libc::mmap(page as _, page_size(), protection, flags, -1, 0) };
    // Older kernels take the address as a mere hint.
    if mapped != libc::MAP_FAILED && mapped.addr() != page {
        // SAFETY: The mapping was made just now, and nothing uses it.
        unsafe { libc::munmap(mapped, page_size()) };
    }
    mapped.expose_provenance() == page
}

fn page_size() -> usize {
    // SAFETY: The call has no preconditions, and Linux always has this value.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
