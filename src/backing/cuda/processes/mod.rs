//! The other processes on a device: sharing buffers with them, and idle memory.
//!
//! The `sender` of a buffer gives out a `ticket`. With it the `receiver` asks the sender's
//! socket for a file descriptor of each chunk behind the buffer, and maps them. Unlike
//! `pidfd_getfd` a socket needs no right to debug the sender, which most systems withhold.
//!
//! A chunk is slow to hand over, so the receiver keeps it mapped for later buffers. When
//! the sender releases a chunk, it recalls it from the receivers.
//!
//! A receiver without pagepool cannot be served. PyTorch's format for expandable segments needs
//! chunks of one size and an open file for each, and a copy into memory from `cudaMalloc` would
//! change the tensor's address.
//!
//! Where NVLink joins several hosts, a tensor's ticket also has fabric handles. A receiver that
//! cannot reach the sender maps those. The sender then checks nothing, and does not hear of the
//! drop.
//!
//! What is public here is for the bindings, and is free to change.

pub(crate) mod neighbours;
mod nvml;
mod receiver;
mod sender;
mod socket;
pub(crate) mod ticket;
pub(crate) mod wire;

use std::ops::Range;

pub(super) use self::receiver::imported_at;
pub use self::receiver::{Import, await_event};
pub(super) use self::sender::ticket_for;
pub use self::sender::{Offer, on_abandoned};
pub use self::ticket::is_ticket;
pub use self::wire::Receipt;
use super::Cuda;
use super::memory::mapping::Mapper;
use crate::backing::{BackingError, OtherProcess, Processes, Result};
use crate::sync::lock;

impl Processes for Cuda {
    fn ask_for_room(&self, has_room: &dyn Fn() -> bool) {
        neighbours::ask(self.context().cu_device(), has_room);
    }

    fn await_returns(&self) {
        sender::await_returns();
    }

    fn return_borrowed(&self) {
        receiver::unmap_idle(self.device_info().ordinal);
    }

    fn lent(&self) -> Vec<Range<u64>> {
        sender::lent()
    }

    fn hold_openings(&self, action: &mut dyn FnMut(&[Range<u64>])) {
        sender::hold_openings(action);
    }

    fn list(&self) -> Vec<OtherProcess> {
        nvml::other_processes(self.context().cu_device()).unwrap_or_default()
    }
}

fn mapper(device: &Cuda) -> Result<&Mapper> {
    let lacking = || BackingError::Unavailable("this device cannot map memory".into());
    device.mapper().ok_or_else(lacking)
}
