//! What simulated memory holds: the bytes that fills have set, and real memory behind an
//! allocation, made when the CPU first asks for it.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use super::machine::{DeviceState, Machine, breach};
use super::memory::ALIGNMENT;
use crate::backing::{BackingError, Result};

#[derive(Default)]
pub(super) struct Contents(Option<(NonNull<u8>, Layout)>);

// SAFETY: it owns the memory, and only hands out raw pointers to it.
unsafe impl Send for Contents {}

impl Contents {
    /// A pointer to the byte at `offset`. The first call allocates `size` bytes, so `size` must be
    /// the same at every call, and above `offset`.
    fn at(&mut self, offset: usize, size: usize) -> Result<NonNull<u8>> {
        if self.0.is_none() {
            let layout = Layout::from_size_align(size.max(1), ALIGNMENT).ok();
            // SAFETY: the size is above zero.
            let new =
                |layout| Some((NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?, layout));
            self.0 = layout.and_then(new);
        }
        let (start, _) = self.0.ok_or(BackingError::OutOfMemory)?;
        Ok(start.map_addr(|start| start.saturating_add(offset)))
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        if let Some((start, layout)) = self.0 {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(start.as_ptr(), layout) };
        }
    }
}

impl DeviceState {
    pub fn host_pointer(&mut self, address: u64, bytes: usize) -> Result<NonNull<u8>> {
        if !self.options.host_visible {
            return breach!("the CPU cannot reach {address:#x}");
        }
        let Some((start, region)) = self.allocation(address, bytes) else {
            let problem = "lies in no allocation; only a direct pool has simulated contents";
            return breach!("{address:#x} {problem}");
        };
        let (is_new, end) = (region.contents.0.is_none(), start + region.bytes as u64);
        let pointer = region.contents.at((address - start) as usize, region.bytes)?;
        if is_new {
            let fills = self.filled.overlapping(start..end);
            let fills: Vec<_> = fills.map(|(range, value)| (range.clone(), *value)).collect();
            for (range, value) in fills {
                self.set_contents(start, range.start.max(start)..range.end.min(end), value);
            }
        }
        Ok(pointer)
    }

    /// Where `address` lies in the contents of the allocation at `start`, if that has any.
    fn contents_at(&self, start: u64, address: u64) -> Option<NonNull<u8>> {
        let (contents, _) = self.regions.get(&start)?.contents.0?;
        Some(contents.map_addr(|contents| contents.saturating_add((address - start) as usize)))
    }

    fn set_contents(&self, start: u64, range: Range<u64>, value: u8) {
        if let Some(pointer) = self.contents_at(start, range.start) {
            // SAFETY: the range lies in the allocation. Either its contents are new, or the caller
            // of `Backing::fill` has promised that nothing else uses it.
            unsafe { pointer.write_bytes(value, (range.end - range.start) as usize) };
        }
    }
}

impl Machine {
    pub fn fill(&mut self, ordinal: usize, at: u64, bytes: usize, value: u8) -> Result<()> {
        let (extents, device) = (self.extents(ordinal, at, bytes)?, &mut self.devices[ordinal]);
        if extents.iter().any(|(_, bytes)| device.accesses.is_busy(&self.queues, bytes.clone())) {
            return breach!("a fill races with queued work for the memory at {at:#x}");
        }
        for (start, physical) in extents {
            device.set_contents(start, physical.clone(), value);
            device.filled.insert(physical, value);
        }
        Ok(())
    }

    /// Bytes that work has written, or that nothing has, read as zero.
    pub fn read(&self, ordinal: usize, at: u64, target: &mut [u8]) -> Result<()> {
        let (extents, device) = (self.extents(ordinal, at, target.len())?, &self.devices[ordinal]);
        let places =
            extents.into_iter().flat_map(|(start, bytes)| bytes.map(move |at| (start, at)));
        for (byte, (start, physical)) in target.iter_mut().zip(places) {
            // SAFETY: the byte lies in the contents, which are initialised, and the caller of
            // `Backing::read` has promised that the CPU does not write it meanwhile.
            let written = device.contents_at(start, physical).map(|byte| unsafe { byte.read() });
            *byte = device.filled.get(&physical).map_or(0, |value| written.unwrap_or(*value));
        }
        Ok(())
    }
}
