//! Tensors between processes. [`processes`] has the means.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::{ptr, slice};

use pagepool::backing::cuda::processes::{self, Import, Offer, Receipt};

use super::tensors::on_cuda;
use crate::pools::{ordinal, pagepool_pool};
use crate::status::{guarded, pagepool_status};

static GIVE_BACK: OnceLock<extern "C" fn(&Receipt)> = OnceLock::new();

fn give_back(receipt: &Receipt) {
    GIVE_BACK.get().inspect(|give_back| give_back(receipt));
}

/// Sets the function that tells a tensor's sender that its receiver has finished. It is called on
/// any thread, in either process, and may be called twice for one receipt.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_set_give_back(function: extern "C" fn(&Receipt)) {
    GIVE_BACK.get_or_init(|| function);
    processes::on_abandoned(give_back);
}

/// Lets other processes open a live buffer. It gives null for a plain allocation of the driver's.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_offer(
    pool: &pagepool_pool,
    address: u64,
    bytes: u64,
    offer: &mut MaybeUninit<Option<Box<Offer>>>,
) -> pagepool_status {
    guarded(|| {
        let pool = on_cuda(pool)?.pool();
        pool.check()?;
        offer.write(Offer::new(pool.backing(), address..address + bytes).map(Box::new));
        Ok(())
    })
}

/// What a receiver needs. It lasts as long as the offer.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_ticket(
    offer: &Offer,
    len: &mut MaybeUninit<usize>,
) -> *const c_char {
    len.write(offer.ticket().len());
    offer.ticket().as_ptr().cast()
}

/// Ends an offer, before its buffer is freed.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_withdraw(offer: Box<Offer>) {
    drop(offer);
}

/// Maps a ticket's buffer for `device`. Gives its start, and what `pagepool_internal_close` takes.
///
/// # Safety
///
/// `ticket` has `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagepool_internal_open(
    device: c_int,
    ticket: *const c_char,
    len: usize,
    receipt: Option<&Receipt>,
    start: &mut MaybeUninit<*mut c_void>,
    import: &mut MaybeUninit<Box<Import>>,
) -> pagepool_status {
    // SAFETY: the caller promises that.
    let ticket = unsafe { slice::from_raw_parts(ticket.cast(), len) };
    guarded(|| {
        let opened = Import::open(ordinal(device)?, ticket, receipt.copied())?;
        start.write(ptr::with_exposed_provenance_mut(opened.address() as usize));
        import.write(Box::new(opened));
        Ok(())
    })
}

/// Closes an import behind the work queued so far, and then gives any `receipt` back.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_close(
    import: Box<Import>,
    receipt: Option<&Receipt>,
) -> pagepool_status {
    let receipt = receipt.copied();
    guarded(|| {
        import.close_later(move || receipt.iter().for_each(give_back));
        Ok(())
    })
}
