//! What we need of the dynamic loader: where code ends, that it stays loaded, and a lock.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use libc::{PF_R, PF_W, PF_X, PT_LOAD, RTLD_LAZY, RTLD_NODELETE, RTLD_NOLOAD, dl_phdr_info};

/// A library, or the program itself. It stays loaded while this lives.
pub struct Library {
    name: CString,
    handle: NonNull<c_void>,
    code: *const [u8],
}

impl Library {
    /// The library that has read-only code at `address`.
    pub fn with_code_at(address: usize) -> Option<Self> {
        let mut found = None;
        visit_until(&mut |library| {
            // SAFETY: The loader's name for a library is a C string, empty for the program.
            let name = || unsafe { CStr::from_ptr(library.dlpi_name) }.to_owned();
            found = code_from(address, library).map(|code| (name(), code));
            found.is_some()
        });
        let (name, code) = found?;
        Some(Self { handle: reopen(&name, 0)?, name, code })
    }

    /// The code from that address to the end of its segment.
    pub fn code(&self) -> &[u8] {
        // SAFETY: The segment is readable, and `handle` keeps it mapped.
        unsafe { &*self.code }
    }

    /// Keeps it loaded for good, however often others close it.
    pub fn pin(self) {
        reopen(&self.name, RTLD_NODELETE);
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: The handle is our own, and is closed once.
        unsafe { libc::dlclose(self.handle.as_ptr()) };
    }
}

/// Runs `work`, which must not open or close a library, while no other thread runs any.
///
/// A mutex of ours would not keep out a copy of this module in another library. But glibc has one
/// lock for the process, which it holds while it lists the libraries.
pub fn exclusively(mut work: impl FnMut() -> Result<(), String>) -> Result<(), String> {
    let mut result = Err("the loader lists no library".into());
    visit_until(&mut |_| {
        result = work();
        true
    });
    result
}

fn reopen(name: &CStr, flags: c_int) -> Option<NonNull<c_void>> {
    let name = if name.is_empty() { ptr::null() } else { name.as_ptr() };
    // SAFETY: The name is a C string, or null for the program. Nothing new is loaded.
    NonNull::new(unsafe { libc::dlopen(name, RTLD_LAZY | RTLD_NOLOAD | flags) })
}

fn code_from(address: usize, library: &dl_phdr_info) -> Option<*const [u8]> {
    // SAFETY: The loader describes that many segments there.
    let segments = unsafe { slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
    segments.iter().find_map(|segment| {
        let access = segment.p_flags & (PF_R | PF_W | PF_X);
        let start = library.dlpi_addr.wrapping_add(segment.p_vaddr) as usize;
        let end = start.wrapping_add(segment.p_memsz as usize);
        (segment.p_type == PT_LOAD && access == PF_R | PF_X && (start..end).contains(&address))
            .then(|| {
                ptr::slice_from_raw_parts(ptr::with_exposed_provenance(address), end - address)
            })
    })
}

type Visitor<'a> = &'a mut dyn FnMut(&dl_phdr_info) -> bool;

/// Shows each loaded library to `visit`, until it returns true.
fn visit_until(mut visit: Visitor) {
    unsafe extern "C" fn each(library: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: The loader passes a valid description, and the pointer that it was given below.
        unsafe { (*visit.cast::<Visitor>())(&*library) }.into()
    }
    // SAFETY: `each` expects this pointer, and is not called after the return.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}
