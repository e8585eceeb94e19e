//! The direct source: each page is one driver allocation.

use hashbrown::HashMap;

use super::books::Place;
use super::bucket::Page;
use super::slow::Slow;
use crate::backing::{Backing, Properties};
use crate::driver::if_room;
use crate::error::BackingError;
use crate::timeline::Marks;

/// What the driver handed out, which for a padded page starts before the page.
#[derive(Clone, Copy)]
struct Allocation {
    base: u64,
    bytes: usize,
}

pub(super) struct Direct<B: Backing> {
    /// By the address of the page.
    allocations: HashMap<u64, Allocation>,
    /// The bytes we have in each of the blocks that the driver packs small allocations into.
    blocks: HashMap<u64, usize>,
    /// Pages on their way to the driver. They stay here, booked as pending, if a call fails.
    condemned: Vec<Page>,
    /// The work that may still use them.
    condemned_users: Marks<B>,
    /// Set once a large allocation has come back less aligned than the granule.
    always_pad: bool,
}

impl<B: Backing> Direct<B> {
    pub fn new() -> Self {
        Self {
            allocations: HashMap::new(),
            blocks: HashMap::new(),
            condemned: Vec::new(),
            condemned_users: Marks::new(),
            always_pad: false,
        }
    }

    /// Queues idle pages for [`Slow::free_condemned`]; `users` covers the work on them.
    pub fn condemn(&mut self, pages: Vec<Page>, users: &Marks<B>) {
        self.condemned.extend(pages);
        self.condemned_users.merge(users);
    }

    #[cfg(test)]
    pub fn condemned_bytes(&self) -> usize {
        self.condemned.iter().map(|page| page.size).sum()
    }

    /// The bytes to ask for so that an aligned page of `size` is sure to lie within them.
    fn padded(&self, properties: &Properties, size: usize, alignment: usize) -> usize {
        let owns_granules = size > properties.granule / 2 && !self.always_pad;
        let given = properties.alignment.max(if owns_granules { properties.granule } else { 1 });
        size + alignment.saturating_sub(given)
    }

    /// The least that an allocation of `bytes` can take from the device.
    fn least_cost(&self, granule: usize, bytes: usize) -> usize {
        let may_pack =
            bytes <= granule / 2 && self.blocks.values().any(|used| used + bytes <= granule);
        if may_pack { 0 } else { bytes.next_multiple_of(granule) }
    }

    /// Notes an allocation, and returns what it took from the device.
    fn enter(&mut self, granule: usize, Allocation { base, bytes }: Allocation) -> usize {
        if bytes > granule / 2 {
            return bytes.next_multiple_of(granule);
        }
        let used = self.blocks.entry(base / granule as u64).or_default();
        *used += bytes;
        if *used == bytes { granule } else { 0 }
    }

    /// Notes a free, and returns what it gave back to the device.
    fn leave(&mut self, granule: usize, Allocation { base, bytes }: Allocation) -> usize {
        if bytes > granule / 2 {
            return bytes.next_multiple_of(granule);
        }
        let block = base / granule as u64;
        let used = self.blocks.entry(block).or_default();
        *used -= bytes;
        if *used > 0 {
            return 0;
        }
        self.blocks.remove(&block);
        granule
    }
}

impl<B: Backing> Slow<'_, B> {
    /// A new page of `size` bytes, or `None` if the limit or the device has no room for it.
    /// The page itself is left for the caller to book.
    pub fn allocate_page(
        &mut self,
        bucket: u16,
        size: usize,
    ) -> Result<Option<Page>, BackingError> {
        let (shared, direct) = (self.shared, &mut self.state.direct);
        let (driver, granule) = (&shared.driver, shared.driver.properties.granule);
        let alignment = shared.policy.layout.alignment;
        let bytes = direct.padded(&driver.properties, size, alignment);
        let headroom = shared.policy.headroom(shared.reserved());
        if bytes.next_multiple_of(granule) > headroom
            && direct.least_cost(granule, bytes) > headroom
        {
            return Ok(None);
        }
        let Some(base) = if_room(driver.timed(|| driver.backing.allocate(bytes)))? else {
            return Ok(None);
        };
        let allocation = Allocation { base, bytes };
        let address = base.next_multiple_of(alignment as u64);
        let misaligned = address - base > (bytes - size) as u64;
        let cost = direct.enter(granule, allocation);
        tracing::debug!(bytes, address, "driver allocation");
        let page = shared.new_page(if misaligned { base } else { address }, size, bucket);
        direct.allocations.insert(page.address, allocation);
        let mut totals = shared.ledger.open();
        totals.books.total.reserved.raise(cost);
        totals.books.count(bucket, |account| &mut account.driver_allocations);
        if cost <= headroom && !misaligned {
            return Ok(Some(page));
        }

        // The driver did not pack or align it as it usually does.
        totals.books.shift(&page, Place::Driver, Place::Pending);
        drop(totals);
        direct.condemned.push(page);
        self.free_condemned()?;
        if !misaligned {
            return Ok(None);
        }
        if std::mem::replace(&mut self.state.direct.always_pad, true) {
            let problem = format!("the backing gave {base:#x}, less aligned than it promises");
            return Err(BackingError::Failed(problem));
        }
        self.allocate_page(bucket, size)
    }

    /// Frees the condemned pages as one batch, since the first free waits for the whole device.
    pub fn free_condemned(&mut self) -> Result<(), BackingError> {
        let (shared, direct) = (self.shared, &mut self.state.direct);
        let driver = &shared.driver;
        if direct.condemned.is_empty() {
            return Ok(());
        }
        tracing::debug!(pages = direct.condemned.len(), "driver frees");
        if !direct.condemned_users.host_wait(driver)? && driver.properties.free_waits {
            driver.host_waits.add(1);
        }
        direct.condemned_users = Marks::new();
        let mut outcome = Ok(());
        for page in std::mem::take(&mut direct.condemned) {
            let allocation = direct.allocations[&page.address];
            // SAFETY: the table holds exactly what `allocate` took and gave, until it is freed
            // here. No buffer has the page, since we own it, and the work on it was waited for
            // above.
            match driver.timed(|| unsafe { driver.backing.free(allocation.base, allocation.bytes) })
            {
                Ok(()) => {
                    direct.allocations.remove(&page.address);
                    let returned = direct.leave(driver.properties.granule, allocation);
                    let books = &mut shared.ledger.open().books;
                    books.total.reserved.lower(returned);
                    books.shift(&page, Place::Pending, Place::Driver);
                    books.count(page.bucket, |account| &mut account.driver_frees);
                }
                Err(error) => {
                    direct.condemned.push(page);
                    outcome = outcome.and(Err(error));
                }
            }
        }
        outcome
    }
}
