//! A receiver's mappings of one sender's chunks.
//!
//! A *window* is a range of our addresses that stands for a range of the sender's, and has each
//! chunk where the sender has it. So a chunk is mapped once, however buffers come to lie on it.
//! Each part here gives itself back to the driver at its drop.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::{api, within};
use crate::backing::cuda::processes::socket::MAX_FILES;
use crate::backing::cuda::processes::wire::{Layout, Piece};
use crate::backing::cuda::processes::{lock, mapper};
use crate::backing::{BackingError, Mapping, Result, log_failure};

/// Windows begin and end at multiples of this, so that most buffers find one.
const WINDOW: u64 = 16 << 30;

/// An imported chunk.
#[derive(Debug)]
pub struct Chunk {
    device: Cuda,
    handle: u64,
}

impl Chunk {
    /// # Safety
    ///
    /// `shared` is what `cuMemImportFromShareableHandle` takes for a handle of that `kind`.
    pub unsafe fn import(device: &Cuda, shared: usize, kind: i32) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: `handle` is valid for a write, and the caller promises the rest.
        within(device.context(), || unsafe {
            api::cuMemImportFromShareableHandle(&mut handle, shared, kind)
        })?;
        Ok(Self { device: device.clone(), handle })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: the chunk is live, and each of its mappings would have kept it.
        log_failure(within(self.device.context(), || unsafe { api::cuMemRelease(self.handle) }));
    }
}

#[derive(Debug)]
struct Window {
    device: Cuda,
    theirs: Range<u64>,
    start: u64,
    /// By the sender's address, each with its end. An entry goes only once it is unmapped.
    mapped: Mutex<BTreeMap<u64, (u64, Weak<Mapped>)>>,
}

impl Window {
    fn around(device: &Cuda, wanted: &Range<u64>) -> Result<Self> {
        let theirs = wanted.start / WINDOW * WINDOW..wanted.end.next_multiple_of(WINDOW);
        let start = mapper(device)?.reserve_addresses(theirs.clone().count())?;
        Ok(Self { device: device.clone(), theirs, start, mapped: Mutex::default() })
    }

    fn ours(&self, theirs: u64) -> u64 {
        self.start + (theirs - self.theirs.start)
    }

    /// What lies in `wanted`; `None` if that is outside, or something there is being unmapped.
    fn within(&self, wanted: &Range<u64>) -> Option<Vec<Arc<Mapped>>> {
        if wanted.start < self.theirs.start || wanted.end > self.theirs.end {
            return None;
        }
        let mapped = lock(&self.mapped);
        let below = mapped.range(..wanted.end).rev().map(|(_, entry)| entry);
        let found: Vec<_> = below.take_while(|(end, _)| *end > wanted.start).cloned().collect();
        // Unlocked first, as the drop of a mapping takes the lock.
        drop(mapped);
        found.iter().rev().map(|(_, mapped)| mapped.upgrade()).collect()
    }

    fn map(self: &Arc<Self>, piece: &Piece, chunk: Arc<Chunk>) -> Result<Arc<Mapped>> {
        let Range { start, end } = piece.addresses;
        if self.within(&piece.addresses).is_none_or(|there| !there.is_empty()) {
            return Err(BackingError::Failed("an earlier chunk could not be unmapped".into()));
        }
        // SAFETY: the chunk is live, and the addresses are a vacant part of our reservation. The
        // driver refuses a size that is not the chunk's, and then has mapped nothing.
        unsafe {
            mapper(&self.device)?.map(self.ours(start), chunk.handle, (end - start) as usize)
        }?;
        let new = Arc::new(Mapped { window: Arc::clone(self), piece: piece.clone(), chunk });
        lock(&self.mapped).insert(start, (end, Arc::downgrade(&new)));
        Ok(new)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if lock(&self.mapped).is_empty() {
            let bytes = self.theirs.clone().count();
            // SAFETY: it is our whole reservation, and nothing is mapped in it.
            let release = |it: &dyn Mapping| unsafe { it.release_addresses(self.start, bytes) };
            log_failure(mapper(&self.device).and_then(|mapper| release(mapper)));
        }
    }
}

/// A chunk in a window. Whoever queues work on it keeps it until that work has passed.
#[derive(Debug)]
pub struct Mapped {
    window: Arc<Window>,
    piece: Piece,
    chunk: Arc<Chunk>,
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let (Range { start, end }, window) = (self.piece.addresses.clone(), &self.window);
        // SAFETY: it is a whole mapping, and no work is left that uses it.
        let unmap =
            |it: &dyn Mapping| unsafe { it.unmap(window.ours(start), (end - start) as usize) };
        let unmapped = mapper(&window.device).and_then(|mapper| unmap(mapper));
        log_failure(unmapped.map(|()| lock(&window.mapped).remove(&start)));
    }
}

/// A buffer at our addresses, with the mappings under it.
pub type View = (Range<u64>, Vec<Arc<Mapped>>);

/// One thread at a time may [open](Self::open) a buffer.
#[derive(Debug)]
pub struct Mirror {
    pub device: Cuda,
    windows: Mutex<Vec<Weak<Window>>>,
    /// What is kept for later buffers, by the chunk's id.
    kept: Mutex<HashMap<u64, Kept>>,
}

/// A chunk, and its latest mapping unless that has had to make way.
type Kept = (Arc<Chunk>, Option<Arc<Mapped>>);

/// Mappings by their chunks' ids.
type InPlace = HashMap<u64, Arc<Mapped>>;

impl Mirror {
    pub fn new(device: Cuda) -> Self {
        Self { device, windows: Mutex::default(), kept: Mutex::default() }
    }

    /// Maps what is not mapped yet. `fetch` is given the pieces from the first whose chunk is
    /// lacking to the last such in a row, and gives at least one chunk.
    pub fn open(
        &self,
        Layout { buffer, pieces }: &Layout,
        mut fetch: impl FnMut(&[Piece]) -> Result<Vec<Chunk>>,
    ) -> Result<View> {
        let (window, mut there) = self.window_for(pieces)?;
        let mut all = Vec::with_capacity(pieces.len());
        let mut fetched = Vec::new().into_iter();
        for (index, piece) in pieces.iter().enumerate() {
            if let Some(mapped) = there.remove(&piece.id) {
                all.push(mapped);
                continue;
            }
            let kept = |piece: &Piece| lock(&self.kept).get(&piece.id).map(|it| Arc::clone(&it.0));
            let chunk = match fetched.next().map(Arc::new).or_else(|| kept(piece)) {
                Some(chunk) => chunk,
                None => {
                    let is_lacking =
                        |it: &&Piece| !there.contains_key(&it.id) && kept(it).is_none();
                    let more =
                        pieces[index + 1..].iter().take(MAX_FILES - 1).take_while(is_lacking);
                    fetched = fetch(&pieces[index..=index + more.count()])?.into_iter();
                    let none = || BackingError::Failed("the sender gave no chunk".into());
                    Arc::new(fetched.next().ok_or_else(none)?)
                }
            };
            let mapped = window.map(piece, chunk)?;
            let kept = (Arc::clone(&mapped.chunk), Some(Arc::clone(&mapped)));
            lock(&self.kept).insert(piece.id, kept);
            all.push(mapped);
        }
        Ok((window.ours(buffer.start)..window.ours(buffer.end), all))
    }

    /// A window with room for the pieces, and those that it has already.
    fn window_for(&self, pieces: &[Piece]) -> Result<(Arc<Window>, InPlace)> {
        let wanted = pieces[0].addresses.start..pieces[pieces.len() - 1].addresses.end;
        let is_in_place = |mapped: &Arc<Mapped>| {
            let start = mapped.piece.addresses.start;
            let index = pieces.binary_search_by_key(&start, |piece| piece.addresses.start);
            index.is_ok_and(|index| pieces[index] == mapped.piece)
        };
        let mut windows = lock(&self.windows);
        windows.retain(|window| window.strong_count() > 0);
        for window in windows.iter().filter_map(Weak::upgrade) {
            let Some(there) = window.within(&wanted) else { continue };
            let (right, wrong): (Vec<_>, Vec<_>) = there.into_iter().partition(is_in_place);
            if wrong.into_iter().all(|mapped| self.evict(mapped)) {
                return Ok((window, right.into_iter().map(|it| (it.piece.id, it)).collect()));
            }
        }
        let window = Arc::new(Window::around(&self.device, &wanted)?);
        windows.push(Arc::downgrade(&window));
        Ok((window, HashMap::new()))
    }

    /// Unmaps a chunk that the sender has moved away, unless a buffer here still lies on it.
    fn evict(&self, mapped: Arc<Mapped>) -> bool {
        if let Some((_, kept)) = lock(&self.kept).get_mut(&mapped.piece.id) {
            kept.take_if(|kept| Arc::ptr_eq(kept, &mapped));
        }
        Arc::into_inner(mapped).is_some()
    }

    /// Lets go of these chunks, at once or with the last buffer that lies on them.
    pub fn forget(&self, ids: &[u64]) {
        ids.iter().for_each(|id| drop(lock(&self.kept).remove(id)));
    }

    pub fn forget_all(&self) {
        let all = std::mem::take(&mut *lock(&self.kept));
        drop(all);
    }
}
