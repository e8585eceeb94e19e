//! Sharing a buffer of a shared pool with another process.
//!
//! The sender gives out a [ticket]. With it the [receiver](receive) asks the sender's [socket](serve)
//! for a file descriptor of each chunk behind the buffer, and maps them. Unlike `pidfd_getfd` a
//! socket needs no right to debug the sender, which containers and most distributions withhold.
//!
//! ```text
//! request   the ticket's secret, 16 bytes | device, u64 | the ticket's serial, u64 | address, u64
//! answer    the chunk's size, u64, with its descriptor; or 0, and the reason up to the end
//! ```

mod receive;
mod serve;
mod ticket;

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Mutex;
use std::time::Duration;

use pagepool::backing::cuda::sharing::{self, Imported};
use pagepool::shared;

use self::ticket::Ticket;
use crate::handle::lock;
use crate::pools::ordinal;
use crate::settings::text_of;
use crate::status::{guarded, keep, pagepool_status, required};

/// How long either side waits for the other, which may be stopped.
const PATIENCE: Duration = Duration::from_secs(30);

/// Gives the ticket for a live buffer, and how far into the ticket's chunks the buffer starts. The
/// text lasts until this thread's next call. It is null for a plain allocation of the driver's.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_export(
    device: c_int,
    pointer: *const c_void,
    bytes: usize,
    ticket: Option<&mut MaybeUninit<*const c_char>>,
    offset: Option<&mut MaybeUninit<usize>>,
) -> pagepool_status {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    guarded(|| {
        let (ticket, offset) = (required(ticket, "ticket")?, required(offset, "offset")?);
        let (device, start) = (ordinal(device)?, pointer.addr() as u64);
        let pool = shared::pool(device)?.pool();
        pool.check()?;
        let Some(chunks) = sharing::chunks_behind(pool.backing(), start..start + bytes as u64)
        else {
            ticket.write(ptr::null());
            return Ok(());
        };
        let within = (start - chunks.addresses.start) as usize;
        let text = Ticket { sender: serve::sender()?, device, chunks }.to_string();
        ticket.write(keep(&TEXT, &text));
        offset.write(within);
        Ok(())
    })
}

/// Maps a ticket's chunks for `device`. Gives their start, and what `pagepool_internal_close` takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_import(
    device: c_int,
    ticket: *const c_char,
    start: Option<&mut MaybeUninit<*mut c_void>>,
    import: Option<&mut MaybeUninit<Box<Imported>>>,
) -> pagepool_status {
    guarded(|| {
        let (start, import) = (required(start, "start")?, required(import, "import")?);
        // SAFETY: the header asks for a C string.
        let ticket = unsafe { text_of(ticket) }?.parse()?;
        let imported = receive::import(shared::pool(ordinal(device)?)?.pool().backing(), &ticket)?;
        start.write(ptr::with_exposed_provenance_mut(imported.address() as usize));
        import.write(Box::new(imported));
        Ok(())
    })
}

/// Waits for the device, and unmaps what was imported. If a graph capture forbids the wait, a later
/// call does it.
///
/// # Safety
///
/// No more work on that memory is queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_close(import: Box<Imported>) -> pagepool_status {
    static UNCLOSED: Mutex<Vec<Imported>> = Mutex::new(Vec::new());
    guarded(|| {
        let mut all = std::mem::take(&mut *lock(&UNCLOSED));
        all.push(*import);
        // SAFETY: each caller has promised that.
        all.retain_mut(|imported| unsafe { imported.close() }.is_err());
        lock(&UNCLOSED).append(&mut all);
        Ok(())
    })
}
