//! Waiting for the sender's work on a buffer.
//!
//! A stream that waits for another process's event hangs for good if that process is killed first.
//! So the host waits instead, where it can see the sender end.

use std::ptr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::backing;
use super::link::Link;
use crate::backing::cuda::driver::api::{self, Handle};
use crate::backing::cuda::driver::within;
use crate::backing::cuda::processes::ticket::Ticket;
use crate::backing::cuda::processes::wire::Receipt;
use crate::backing::cuda::streams::fence::query_result;
use crate::backing::{Result, poll_within};

/// The sender's work may in turn wait for what this thread is yet to do.
const PATIENCE: Duration = Duration::from_secs(2);

/// Waits for an event of the ticket's sender, and fails if that ends first. After `false` the event
/// may not have passed, and the caller must have its stream wait for it.
pub fn await_event(
    ordinal: usize,
    ticket: &[u8],
    event: [u8; 64],
    receipt: Receipt,
) -> Result<bool> {
    let (ticket, device) = (Ticket::from_bytes(ticket)?, backing(ordinal)?);
    let Some(link) = Link::to(&ticket, &device)? else { return Ok(false) };
    let (context, mut opened) = (device.context(), ptr::null_mut());
    // SAFETY: `opened` is valid for a write, and the driver checks the handle.
    if within(context, || unsafe { api::cuIpcOpenEventHandle(&mut opened, Handle(event)) }).is_err()
    {
        return link.check().map(|()| false);
    }
    let has_passed = || {
        // Asked first, so that work which was done just before the end still counts.
        let lives = link.check();
        // SAFETY: the event is live.
        let has_passed = within(context, || query_result(unsafe { api::cuEventQuery(opened) }))?;
        if has_passed { Ok(true) } else { lives.map(|()| false) }
    };
    let wait = || {
        if has_passed()? {
            return Ok(true);
        }
        // This process too may be killed meanwhile.
        link.announce(ticket.token, receipt)?;
        Ok(!link.is_stalled.load(Ordering::Relaxed) && poll_within(PATIENCE, has_passed)?.is_some())
    };
    let waited: Result<bool> = wait();
    // SAFETY: the event is ours, and is not used again.
    within(context, || unsafe { api::cuEventDestroy_v2(opened) })?;
    let has_passed = waited?;
    link.is_stalled.store(!has_passed, Ordering::Relaxed);
    Ok(has_passed)
}
