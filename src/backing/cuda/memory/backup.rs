//! Backups: ordinary host memory, which several threads fill through small pinned buffers.
//!
//! The driver copies to ordinary memory at a tenth of the link's speed, and new pinned memory takes
//! ten times as long to make as the copy. This way pins only the lanes. A backup that is to serve
//! again is pinned once it has been filled, when that is quick, and then needs no lanes.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, Weak};
use std::thread;

use cudarc::driver::CudaContext;
use memmap2::MmapMut;

use super::host_room;
use crate::backing::cuda::driver::{CudarcRef, api, lifetime, resets, within};
use crate::backing::cuda::streams::own_stream::OwnStream;
use crate::backing::{BackingError, Backup, BackupPart, Result};
use crate::size::MIB;
use crate::sync::Mutex;

/// What a lane copies at a time. With smaller pieces the calls cost a third more time.
const PIECE: usize = 8 * MIB;
/// Enough threads to fill the link, even while they touch new pages.
const MAX_LANES: usize = 12;

/// The lanes that are not in use. They last as long as any backup of their device does.
type Lanes = Mutex<Vec<Lane>>;

#[derive(Debug, Default)]
pub(super) struct Backups(Mutex<Weak<Lanes>>);

impl Backups {
    pub fn create(&self, context: &CudarcRef<CudaContext>, bytes: usize) -> Result<HostBackup> {
        if host_room::for_chunks().is_ok_and(|room| room < bytes) {
            return Err(BackingError::OutOfMemory);
        }
        let memory = MmapMut::map_anon(bytes).map_err(|_| BackingError::OutOfMemory)?;
        // Both only save time: small pages are slow to touch, and so are those that a child shares.
        #[cfg(target_os = "linux")]
        for advice in [memmap2::Advice::HugePage, memmap2::Advice::DontFork] {
            _ = memory.advise(advice);
        }
        let mut known = self.0.lock();
        let lanes = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&lanes);
        Ok(HostBackup {
            memory: ManuallyDrop::new(memory),
            lanes,
            context: context.clone(),
            pinned: None,
        })
    }
}

pub(super) struct HostBackup {
    memory: ManuallyDrop<MmapMut>,
    lanes: Arc<Lanes>,
    context: CudarcRef<CudaContext>,
    /// Once it is pinned: a stream for its copies, and the [count](resets::count) of that time.
    pinned: Option<(OwnStream, u64)>,
}

impl HostBackup {
    /// `None` unless it is pinned. A reset ends that.
    fn direct_stream(&self) -> Option<&OwnStream> {
        let (stream, resets) = self.pinned.as_ref()?;
        (*resets == resets::count(&self.context)).then_some(stream)
    }
}

impl Backup for HostBackup {
    unsafe fn save(&mut self, parts: &[BackupPart]) -> Result<()> {
        let start = self.memory.as_mut_ptr().expose_provenance();
        if let Some(stream) = self.direct_stream() {
            // SAFETY: the memory is pinned and ours, and the caller vouches for the parts.
            return unsafe { copy(stream, start, parts, TO_HOST) };
        }
        let pieces = self.memory.chunks_mut(PIECE);
        share_out(&self.context, &self.lanes, pieces, parts, |lane, piece, parts| {
            // SAFETY: each part lies within a piece, and the caller vouches for its addresses.
            unsafe { copy(&lane.stream, lane.staging, parts, TO_HOST) }?;
            let end = parts.last().map_or(0, |part| part.offset + part.bytes);
            piece[..end].copy_from_slice(&lane.staging()[..end]);
            Ok(())
        })
    }

    unsafe fn restore(&self, parts: &[BackupPart]) -> Result<()> {
        if let Some(stream) = self.direct_stream() {
            // SAFETY: as in `save`.
            return unsafe {
                copy(stream, self.memory.as_ptr().expose_provenance(), parts, TO_DEVICE)
            };
        }
        let pieces = self.memory.chunks(PIECE);
        share_out(&self.context, &self.lanes, pieces, parts, |lane, piece, parts| {
            let end = parts.last().map_or(0, |part| part.offset + part.bytes);
            lane.staging()[..end].copy_from_slice(&piece[..end]);
            // SAFETY: as in `save`.
            unsafe { copy(&lane.stream, lane.staging, parts, TO_DEVICE) }
        })
    }

    fn prepare_for_reuse(&mut self) -> Result<()> {
        if self.direct_stream().is_none() {
            let (start, bytes) = (self.memory.as_mut_ptr().cast(), self.memory.len());
            // SAFETY: the memory is ours, and the drop unpins it before it goes.
            within(&self.context, || unsafe { api::cuMemHostRegister_v2(start, bytes, 0) })?;
            self.pinned =
                Some((OwnStream::apart(self.context.clone()), resets::count(&self.context)));
        }
        Ok(())
    }
}

impl Drop for HostBackup {
    fn drop(&mut self) {
        let start = self.memory.as_mut_ptr().cast();
        // SAFETY: it was pinned at this address, and no copy outlasts its call.
        let unpin = |_| within(&self.context, || unsafe { api::cuMemHostUnregister(start) });
        // A forked child has no such memory, and may have other things at its addresses. And the
        // driver must not take other memory for this.
        if !lifetime::is_in_child() && self.direct_stream().map_or(Ok(()), unpin).is_ok() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}

/// From a part's addresses on the device and on the host, the source and the target of its copy.
type Direction = fn(u64, u64) -> (u64, u64);
const TO_HOST: Direction = |device, host| (device, host);
const TO_DEVICE: Direction = |device, host| (host, device);

/// Copies each part between the device and its offset from `host`, and waits.
///
/// # Safety
///
/// Both ends of each part are the caller's alone, the one mapped and the other pinned.
unsafe fn copy(
    stream: &OwnStream,
    host: usize,
    parts: &[BackupPart],
    direction: Direction,
) -> Result<()> {
    let mut queued = Ok(());
    // It waits after a failure too, for the copies before that.
    let waited = stream.run(|stream| {
        queued = parts.iter().try_for_each(|part| {
            let (from, to) = direction(part.address, (host + part.offset) as u64);
            // SAFETY: the stream is live, and the caller vouches for both ranges.
            unsafe { api::cuMemcpyAsync(to, from, part.bytes, stream) }
        });
        Ok(())
    });
    queued.and(waited)
}

/// Has threads with a lane each do the `job` for the `pieces` of a backup. Each call gets what lies in its
/// piece of the `parts`, with offsets from the start of the piece.
fn share_out<P>(
    context: &CudarcRef<CudaContext>,
    lanes: &Lanes,
    pieces: impl Iterator<Item = P> + Send,
    parts: &[BackupPart],
    job: impl Fn(&mut Lane, P, &[BackupPart]) -> Result<()> + Sync,
) -> Result<()> {
    let jobs = pieces.enumerate().map(|(index, piece)| (piece, within_piece(parts, index * PIECE)));
    let jobs = Mutex::new(jobs.filter(|(_, parts)| !parts.is_empty()));
    let next_job = || jobs.lock().next();
    let work = || {
        let known = lanes.lock().pop().filter(Lane::is_usable);
        let mut lane = known.map_or_else(|| Lane::new(context), Ok)?;
        while let Some((piece, parts)) = next_job() {
            job(&mut lane, piece, &parts)?;
        }
        lanes.lock().push(lane);
        Ok(())
    };
    // A lane takes as long to make as some pieces do to copy.
    let worth = parts.iter().map(|part| part.bytes).sum::<usize>() / (4 * PIECE);
    let count = thread::available_parallelism().map_or(1, usize::from).min(MAX_LANES).min(worth);
    thread::scope(|scope| {
        let spawn =
            |_| thread::Builder::new().name("pagepool-copy".into()).spawn_scoped(scope, work);
        // This thread takes the share of any that does not start.
        let helpers: Vec<_> = (1..count).flat_map(spawn).collect();
        let panicked = |_| Err(BackingError::Failed("a thread that copies has panicked".into()));
        let own = work();
        helpers.into_iter().map(|it| it.join().unwrap_or_else(panicked)).fold(own, Result::and)
    })
}

fn within_piece(parts: &[BackupPart], start: usize) -> Vec<BackupPart> {
    let first = parts.partition_point(|part| part.offset + part.bytes <= start);
    let clip = |part: &BackupPart| {
        let (from, to) = (part.offset.max(start), (part.offset + part.bytes).min(start + PIECE));
        let address = part.address + (from - part.offset) as u64;
        BackupPart { address, offset: from - start, bytes: to - from }
    };
    parts[first..].iter().take_while(|part| part.offset < start + PIECE).map(clip).collect()
}

/// A stream, and a piece of pinned memory for its copies.
#[derive(Debug)]
struct Lane {
    context: CudarcRef<CudaContext>,
    stream: OwnStream,
    staging: usize,
    /// The [count](resets::count) at which it was made. A reset frees pinned memory.
    resets: u64,
}

impl Lane {
    fn new(context: &CudarcRef<CudaContext>) -> Result<Self> {
        let mut staging = ptr::null_mut::<c_void>();
        // SAFETY: `staging` is valid for a write, and then for that of a piece.
        within(context, || unsafe {
            api::cuMemHostAlloc(&mut staging, PIECE, 0).map(|()| staging.write_bytes(0, PIECE))
        })?;
        Ok(Self {
            context: context.clone(),
            stream: OwnStream::apart(context.clone()),
            staging: staging.expose_provenance(),
            resets: resets::count(context),
        })
    }

    fn is_usable(&self) -> bool {
        self.resets == resets::count(&self.context)
    }

    fn staging(&mut self) -> &mut [u8] {
        // SAFETY: it is this lane's own memory and initialised, and no copy outlasts its call.
        unsafe {
            std::slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.staging), PIECE)
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.is_usable() {
            let staging = ptr::with_exposed_provenance_mut(self.staging);
            // If this fails the context is lost, and the memory with it.
            // SAFETY: the memory is ours, and the call waits for any copy that still uses it.
            _ = within(&self.context, || unsafe { api::cuMemFreeHost(staging) });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_is_cut_at_the_edges_of_pieces() {
        let part = |address, offset, bytes| BackupPart { address, offset, bytes };
        let parts = [part(1 << 40, 0, 100), part(2 << 40, 100, 2 * PIECE)];
        let step = PIECE as u64;
        assert_eq!(within_piece(&parts, 0), [parts[0], part(2 << 40, 100, PIECE - 100)]);
        assert_eq!(within_piece(&parts, PIECE), [part((2 << 40) + step - 100, 0, PIECE)]);
        assert_eq!(within_piece(&parts, 2 * PIECE), [part((2 << 40) + 2 * step - 100, 0, 100)]);
        assert_eq!(within_piece(&parts, 3 * PIECE), []);
    }
}
