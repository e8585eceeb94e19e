//! The sender's side: the buffers on offer, and what a receiver may ask about them.

mod loans;
mod server;

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use self::loans::Borrower;
pub(super) use self::loans::{await_returns, hold_openings, lent};
pub use self::server::on_abandoned;
use super::socket::MAX_FILES;
use super::ticket::{self, Fabric, Ticket};
use super::wire::{Layout, Piece};
use super::{lock, mapper};
use crate::backing::cuda::Cuda;
use crate::backing::cuda::backing::Inner;
use crate::backing::cuda::driver::api::{self, POSIX_DESCRIPTOR};
use crate::backing::cuda::driver::{lifetime, within};
use crate::backing::{BackingError, Registration, Result};

/// An offer stands for as long as its registration lasts.
#[derive(Clone)]
struct Offered {
    device: Weak<Inner>,
    registration: Weak<Registration>,
    buffer: Range<u64>,
}

struct Offers {
    by_token: BTreeMap<u128, Offered>,
    /// By the registration's id, so that one buffer has one ticket.
    tokens: BTreeMap<u64, u128>,
    /// How many stood at the last pruning.
    survivors: usize,
}

static OFFERS: Mutex<Offers> =
    Mutex::new(Offers { by_token: BTreeMap::new(), tokens: BTreeMap::new(), survivors: 0 });

/// The ticket for a registered page of an arena on `device`. The socket opens with the first.
pub(in crate::backing::cuda) fn ticket_for(
    device: &Cuda,
    page: &Arc<Registration>,
) -> Result<Ticket> {
    lifetime::check()?;
    let failed = |error| BackingError::Failed(format!("the sender cannot open a socket: {error}"));
    let sender = server::start().map_err(failed)?;
    mapper(device)?.before_each_release(loans::recall);
    let Offers { by_token, tokens, survivors } = &mut *lock(&OFFERS);
    if let Some(&token) = tokens.get(&page.id) {
        return Ok(Ticket { sender, token, fabric: None });
    }
    if by_token.len() > 2 * *survivors {
        by_token.retain(|_, offered| offered.stands());
        tokens.retain(|_, token| by_token.contains_key(token));
        *survivors = by_token.len();
    }
    let token = ticket::random().map_err(failed)?;
    let (device, registration) = (Arc::downgrade(&device.0), Arc::downgrade(page));
    by_token.insert(token, Offered { device, registration, buffer: page.addresses.clone() });
    tokens.insert(page.id, token);
    Ok(Ticket { sender, token, fabric: None })
}

/// A buffer that other processes can open until this is dropped. It is for a framework that keeps
/// the buffer while they have it, so the page is an ordinary one afterwards.
#[derive(Debug)]
pub struct Offer {
    _registration: Arc<Registration>,
    ticket: Vec<u8>,
}

impl Offer {
    /// `None` if the live `buffer` is a plain allocation, which the driver's own handle can share.
    ///
    /// A failure is left for the receiver to report. A queue sends on a thread that would only
    /// print it, and the receiver would then wait for ever.
    pub fn new(device: &Cuda, buffer: Range<u64>) -> Option<Self> {
        let mapper = device.mapper().filter(|mapper| mapper.has(buffer.start))?;
        let registration = Arc::new(Registration::new(buffer));
        let ticket = match ticket_for(device, &registration) {
            Ok(ticket) if mapper.has_fabric_chunks() => {
                // Without these the ticket still works on this host.
                let fabric = find(ticket.token).and_then(|offered| offered.fabric()).ok();
                Ticket { fabric, ..ticket }.to_bytes()
            }
            Ok(ticket) => ticket.to_bytes(),
            Err(error) => ticket::refusal(&error),
        };
        Some(Self { _registration: registration, ticket })
    }

    /// What a receiver needs.
    pub fn ticket(&self) -> &[u8] {
        &self.ticket
    }
}

fn stale() -> BackingError {
    BackingError::Failed(
        "the handle is not its own, or that memory has been freed or paused".into(),
    )
}

fn find(token: u128) -> Result<Offered> {
    lock(&OFFERS).by_token.get(&token).filter(|it| it.stands()).cloned().ok_or_else(stale)
}

impl Offered {
    fn stands(&self) -> bool {
        self.registration.strong_count() > 0
    }

    /// Calls `action` with the addresses and the handle of the buffer's chunks from `address` on,
    /// up to `count` of them. They stay mapped meanwhile.
    fn each_chunk<T>(
        &self,
        address: u64,
        count: usize,
        action: impl Fn(Range<u64>, u64) -> Result<T>,
    ) -> Result<Vec<T>> {
        let device = Cuda(self.device.upgrade().ok_or_else(stale)?);
        let wanted = address.max(self.buffer.start)..self.buffer.end;
        mapper(&device)?.with_chunks_in(wanted, |chunks| {
            // Only after the end of the offer can other memory come to lie there.
            if !self.stands() {
                return Err(stale());
            }
            let each = || chunks.take(count).map(|(at, chunk)| action(at, chunk)).collect();
            within(device.context(), each)
        })
    }

    fn layout(&self) -> Result<Layout> {
        let piece = |addresses, chunk| Ok(Piece { id: loans::id_of(chunk), addresses });
        Layout::new(self.buffer.clone(), self.each_chunk(0, usize::MAX, piece)?).ok_or_else(stale)
    }

    /// The id of each chunk, and a new descriptor. Kept ones would use up the open files.
    fn lend(&self, address: u64, count: u64, to: &Arc<Borrower>) -> Result<Vec<(u64, OwnedFd)>> {
        self.each_chunk(address, MAX_FILES.min(count as usize), |_, chunk| {
            let mut number = -1;
            // SAFETY: the chunk is live, and the call writes an open descriptor that nobody owns.
            let descriptor = unsafe {
                let place = (&raw mut number).cast();
                api::cuMemExportToShareableHandle(place, chunk, POSIX_DESCRIPTOR, 0)?;
                OwnedFd::from_raw_fd(number)
            };
            Ok((loans::lend(chunk, to), descriptor))
        })
    }

    fn fabric(&self) -> Result<Fabric> {
        let export = |addresses, chunk| Ok((addresses, loans::fabric_handle(chunk)?));
        let chunks: Vec<(Range<u64>, _)> = self.each_chunk(0, usize::MAX, export)?;
        let offset = self.buffer.start - chunks.first().ok_or_else(stale)?.0.start;
        let chunks = chunks.into_iter().map(|(at, handle)| (at.end - at.start, handle));
        Ok(Fabric { offset, chunks: chunks.collect() })
    }
}
