//! Which receivers have which chunks, and getting them back.
//!
//! A chunk's memory is free only once every process has let go of it. So its release is queued for
//! each receiver that has it, and that one's bell is rung. Ringing never blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};
use std::time::{Duration, Instant};

use crate::backing::cuda::driver::api::{self, FABRIC, Handle};
use crate::backing::cuda::processes::{Receipt, lock, socket};
use crate::backing::{Result, log_failure, poll_within};

/// A receiver that has made no progress with its recalls for this long is taken to be stopped.
const PATIENCE: Duration = Duration::from_secs(1);
/// The recalls in one answer. A receiver takes some 40 µs for each.
const RECALLS_AT_ONCE: usize = 512;

struct Loan {
    id: u64,
    borrowers: Vec<Weak<Borrower>>,
    fabric: Option<Handle>,
}

/// By the chunk's handle, which the driver uses again after a release.
static LOANS: Mutex<BTreeMap<u64, Loan>> = Mutex::new(BTreeMap::new());
static BORROWERS: Mutex<Vec<Weak<Borrower>>> = Mutex::new(Vec::new());
/// Shut while chunks are swapped, as a receiver would get the old ones or empty ones.
static DOOR: RwLock<()> = RwLock::new(());

/// One connected receiver.
pub struct Borrower {
    bell: UnixStream,
    recalls: Mutex<Recalls>,
    /// The buffers that it has open.
    pub open: Mutex<BTreeMap<Receipt, Range<u64>>>,
}

#[derive(Default)]
struct Recalls {
    /// The ids that it has not been told yet.
    queued: Vec<u64>,
    /// While it has any to see to: the time of the first, or of its last progress.
    since: Option<Instant>,
}

impl Borrower {
    pub fn new(bell: UnixStream) -> Arc<Self> {
        let new = Arc::new(Self { bell, recalls: Mutex::default(), open: Mutex::default() });
        let mut all = lock(&BORROWERS);
        all.retain(|earlier| earlier.strong_count() > 0);
        all.push(Arc::downgrade(&new));
        new
    }

    /// The next ids for it to let go of. It has let go of the earlier ones.
    pub fn next_recalls(&self) -> Vec<u64> {
        let Recalls { queued, since } = &mut *lock(&self.recalls);
        *since = (!queued.is_empty()).then(Instant::now);
        queued.split_off(queued.len().saturating_sub(RECALLS_AT_ONCE))
    }

    /// Has it ask for its recalls. With that it also tells which buffers it has closed.
    fn call(&self, recall: Option<u64>) {
        let mut recalls = lock(&self.recalls);
        recalls.queued.extend(recall);
        // One that is at work asks again by itself.
        if recalls.since.is_none() {
            recalls.since = Some(Instant::now());
            socket::ring(&self.bell);
        }
    }

    fn is_returning(&self) -> bool {
        lock(&self.recalls).since.is_some_and(|since| since.elapsed() < PATIENCE)
    }
}

/// The chunk must stay mapped meanwhile, here and in the functions that use this.
fn with_loan<T>(chunk: u64, action: impl FnOnce(&mut Loan) -> T) -> T {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let new =
        || Loan { id: NEXT.fetch_add(1, Ordering::Relaxed), borrowers: Vec::new(), fabric: None };
    action(lock(&LOANS).entry(chunk).or_insert_with(new))
}

pub fn id_of(chunk: u64) -> u64 {
    with_loan(chunk, |loan| loan.id)
}

/// Notes that a receiver is about to get the chunk, and gives its id.
pub fn lend(chunk: u64, to: &Arc<Borrower>) -> u64 {
    with_loan(chunk, |Loan { id, borrowers, .. }| {
        borrowers.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(to));
        borrowers.push(Arc::downgrade(to));
        *id
    })
}

/// The handle by which another host can map the chunk. Its device's context must be current.
pub fn fabric_handle(chunk: u64) -> Result<Handle> {
    if let Some(known) = with_loan(chunk, |loan| loan.fabric) {
        return Ok(known);
    }
    let mut handle = Handle([0; 64]);
    // SAFETY: the chunk is live, and `handle` has the size of a fabric handle.
    unsafe { api::cuMemExportToShareableHandle((&raw mut handle).cast(), chunk, FABRIC, 0) }?;
    Ok(with_loan(chunk, |loan| *loan.fabric.insert(handle)))
}

/// Comes before the release of any chunk.
pub fn recall(chunk: u64) {
    let Some(Loan { id, borrowers, .. }) = lock(&LOANS).remove(&chunk) else { return };
    borrowers.iter().filter_map(Weak::upgrade).for_each(|borrower| borrower.call(Some(id)));
}

/// The buffers that receivers have open, once they have been asked.
pub fn lent() -> Vec<Range<u64>> {
    borrowers().iter().filter(|it| !lock(&it.open).is_empty()).for_each(|it| it.call(None));
    await_returns();
    open_buffers()
}

pub fn hold_openings(action: &mut dyn FnMut(&[Range<u64>])) {
    let _closed = DOOR.write().unwrap_or_else(PoisonError::into_inner);
    action(&open_buffers());
}

/// For a receiver's thread, while it hands memory over and notes that.
pub fn may_open() -> RwLockReadGuard<'static, ()> {
    DOOR.read().unwrap_or_else(PoisonError::into_inner)
}

fn borrowers() -> Vec<Arc<Borrower>> {
    lock(&BORROWERS).iter().filter_map(Weak::upgrade).collect()
}

fn open_buffers() -> Vec<Range<u64>> {
    borrowers().iter().flat_map(|it| lock(&it.open).values().cloned().collect::<Vec<_>>()).collect()
}

/// Waits until each receiver has let go of what was recalled, has ended, or seems to be stopped.
pub fn await_returns() {
    let all = lock(&BORROWERS).clone();
    let is_returning = |one: &Weak<Borrower>| one.upgrade().is_some_and(|it| it.is_returning());
    log_failure(poll_within(5 * PATIENCE, || Ok(!all.iter().any(is_returning))));
}
