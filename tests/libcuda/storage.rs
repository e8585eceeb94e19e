//! The host memory that holds the contents of any of the driver's.

use std::alloc::{self, Layout};
use std::ptr;
use std::sync::{Arc, OnceLock};

use crate::machine::require;

unsafe extern "C" {
    fn mmap(at: usize, len: usize, access: i32, flags: i32, file: i32, offset: i64) -> isize;
    fn munmap(at: usize, len: usize) -> i32;
    fn shmget(key: i32, len: usize, flags: i32) -> i32;
    fn shmat(segment: i32, at: usize, flags: i32) -> isize;
    fn shmctl(segment: i32, command: i32, argument: usize) -> i32;
}

const READ_AND_WRITE: i32 = 3;
const PRIVATE_AND_ANONYMOUS: i32 = 0x22;
const CREATE_FOR_ANYONE: i32 = 0o1666;
const REPLACE_MAPPING: i32 = 0o40000;
const REMOVE_WHEN_UNUSED: i32 = 0;

pub struct Storage {
    pub start: usize,
    layout: Layout,
    /// Whether it is a mapping of its own, as a chunk's is.
    is_mapped: bool,
    segment: OnceLock<i32>,
}

pub type Bytes = Arc<Storage>;

impl Storage {
    fn at(start: usize, len: usize, is_mapped: bool) -> Bytes {
        Arc::new(Self { start, layout: layout_of(len), is_mapped, segment: OnceLock::new() })
    }

    pub fn new(len: usize) -> Bytes {
        // SAFETY: the size is above zero.
        Self::at(unsafe { alloc::alloc(layout_of(len)) }.expose_provenance(), len, false)
    }

    pub fn len(&self) -> usize {
        self.layout.size()
    }

    pub fn for_chunk(len: usize) -> Bytes {
        // SAFETY: it makes a new mapping.
        let start = unsafe { mmap(0, len, READ_AND_WRITE, PRIVATE_AND_ANONYMOUS, -1, 0) };
        require(start != -1, "a chunk that the host has no room for");
        Self::at(start as usize, len, true)
    }

    /// Moves a chunk's contents to a segment that other processes can attach, and gives its number.
    pub fn share(&self) -> i32 {
        // SAFETY: the segment has the storage's length, and replaces only the storage's own
        // mapping. The caller has the machine, so no work touches that meanwhile.
        *self.segment.get_or_init(|| unsafe {
            let segment = shmget(0, self.len(), CREATE_FOR_ANYONE);
            let copy = Self::attach(segment, self.len()).expect("a new segment");
            shmctl(segment, REMOVE_WHEN_UNUSED, 0);
            let [from, to] = [self.start, copy.start].map(ptr::with_exposed_provenance_mut::<u8>);
            to.copy_from(from, self.len());
            shmat(segment, self.start, REPLACE_MAPPING);
            segment
        })
    }

    pub fn attach(segment: i32, len: usize) -> Option<Bytes> {
        // SAFETY: it makes a new mapping.
        let start = unsafe { shmat(segment, 0, 0) };
        (start != -1).then(|| Self::at(start as usize, len, true))
    }
}

fn layout_of(len: usize) -> Layout {
    require(len > 0, "an allocation of no bytes");
    Layout::from_size_align(len, if len > 1 << 20 { 2 << 20 } else { 512 }).unwrap()
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: it was made in this way, with this layout.
        unsafe {
            if self.is_mapped {
                munmap(self.start, self.len());
            } else {
                alloc::dealloc(ptr::with_exposed_provenance_mut(self.start), self.layout);
            }
        }
    }
}
