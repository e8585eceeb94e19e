//! The receiver's side: another process's buffers at addresses of our own.

mod closing;
mod event;
mod link;
mod mirror;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex};

pub use self::event::await_event;
use self::link::{Link, explain};
use self::mirror::{Chunk, Mapped, Mirror, View};
use super::lock;
use super::ticket::{Fabric, Ticket};
use super::wire::{Layout, Piece, Receipt};
use crate::backing::cuda::Cuda;
use crate::backing::cuda::driver::api::FABRIC;
use crate::backing::cuda::driver::lifetime;
use crate::backing::{Registration, Result};

/// The open buffers, by their starts and ids.
static OPEN: Mutex<BTreeMap<(u64, u64), Arc<Registration>>> = Mutex::new(BTreeMap::new());

/// The open buffer that `address` lies in.
pub(in crate::backing::cuda) fn imported_at(address: u64) -> Option<Arc<Registration>> {
    let open = lock(&OPEN);
    let (_, nearest) = open.range(..=(address, u64::MAX)).next_back()?;
    nearest.addresses.contains(&address).then(|| Arc::clone(nearest))
}

/// Unmaps the chunks that no open buffer on that device lies on.
pub(super) fn unmap_idle(ordinal: usize) {
    link::on_device(ordinal).iter().for_each(|link| link.mirror.forget_all());
}

/// The backing that maps imports for a device, which need not have a pool. Like any other, it opens
/// its mappings to the device's peers.
fn backing(ordinal: usize) -> Result<Cuda> {
    static BACKINGS: Mutex<BTreeMap<usize, Cuda>> = Mutex::new(BTreeMap::new());
    // In a forked child the locks here may be held for good.
    lifetime::check()?;
    let mut all = lock(&BACKINGS);
    let backing = all.get(&ordinal).cloned().map_or_else(|| Cuda::new(ordinal), Ok)?;
    Ok(all.entry(ordinal).or_insert(backing).clone())
}

/// Another process's buffer. A drop may unmap it, so [close](Self::close_later) one that has
/// had work.
#[derive(Debug)]
pub struct Import {
    device: Cuda,
    registration: Arc<Registration>,
    _mappings: Vec<Arc<Mapped>>,
    /// `None` for a buffer of another host.
    link: Option<Arc<Link>>,
    receipt: Option<Receipt>,
}

impl Import {
    /// Maps a ticket's buffer for the device with this ordinal. Should this process end with it
    /// open, the sender gets the [receipt](super::on_abandoned).
    pub fn open(ordinal: usize, ticket: &[u8], receipt: Option<Receipt>) -> Result<Self> {
        let (ticket, device) = (Ticket::from_bytes(ticket)?, backing(ordinal)?);
        let link = Link::to(&ticket, &device)?;
        let (addresses, _mappings) = match &link {
            Some(link) => link.open(ticket.token, receipt)?,
            None => open_over_fabric(&device, &ticket.fabric.unwrap_or_default())?,
        };
        let registration = Arc::new(Registration::new(addresses));
        let key = (registration.addresses.start, registration.id);
        lock(&OPEN).insert(key, Arc::clone(&registration));
        Ok(Self { device, registration, _mappings, link, receipt })
    }

    /// Where the buffer starts.
    pub fn address(&self) -> u64 {
        self.registration.addresses.start
    }

    pub(in crate::backing::cuda) fn end(&self) -> u64 {
        self.registration.addresses.end
    }

    pub(in crate::backing::cuda) fn device(&self) -> &Cuda {
        &self.device
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        lock(&OPEN).remove(&(self.address(), self.registration.id));
        if let Some((link, receipt)) = self.link.as_ref().zip(self.receipt) {
            link.settle(receipt);
        }
    }
}

/// Nothing can be recalled from another host, so nothing is kept for later.
fn open_over_fabric(device: &Cuda, Fabric { offset, chunks }: &Fabric) -> Result<View> {
    let mut end = 0_u64;
    let piece = |(id, (bytes, _)): (u64, &(u64, _))| {
        let start = end;
        end = start.saturating_add(*bytes);
        Piece { id, addresses: start..end }
    };
    let pieces = (0..).zip(chunks).map(piece).collect();
    let layout = Layout::new(*offset..end, pieces);
    let layout = layout.ok_or_else(|| explain(ErrorKind::InvalidData.into()))?;
    Mirror::new(device.clone()).open(&layout, |pieces| {
        let handle = std::ptr::from_ref(&chunks[pieces[0].id as usize].1).expose_provenance();
        // SAFETY: for this kind the driver takes the address of the handle's 64 bytes.
        Ok(vec![unsafe { Chunk::import(device, handle, FABRIC) }?])
    })
}
