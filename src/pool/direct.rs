//! The direct source: each page is one driver allocation.

use super::allocations::Allocation;
use super::books::Place;
use super::bucket::Page;
use super::lane::Lane;
use super::slow::Slow;
use crate::backing::{Backing, BackingError, Properties, if_room, unless_capturing};
use crate::sync::Arc;
use crate::timeline::{Epoch, Marks, Timeline};

pub(super) struct Direct<B: Backing> {
    /// Pages on their way to the driver, each with the stream that its epoch refers to. They stay
    /// here, booked as pending, if a call fails.
    condemned: Vec<(Page, Arc<Timeline<B>>)>,
    /// Covers the frees that were queued on streams, until their memory has been released.
    queued_frees: Marks<B>,
    /// Set once a large allocation has come back less aligned than the granule.
    always_pad: bool,
}

impl<B: Backing> Direct<B> {
    pub fn new() -> Self {
        Self { condemned: Vec::new(), queued_frees: Marks::new(), always_pad: false }
    }

    /// Queues a stream's idle pages to be freed.
    pub fn condemn(&mut self, pages: Vec<Page>, user: &Arc<Timeline<B>>) {
        self.condemned.extend(pages.into_iter().map(|page| (page, Arc::clone(user))));
    }

    pub fn condemned_bytes(&self) -> usize {
        self.condemned.iter().map(|(page, _)| page.size).sum()
    }

    /// The work that may still use the condemned pages.
    fn users(&self) -> Marks<B> {
        let mut users = Marks::new();
        self.condemned.iter().for_each(|(page, user)| users.add(user, page.epoch));
        users
    }

    /// The bytes to ask for so that an aligned page of `size` is sure to lie within them.
    fn padded(&self, properties: &Properties, size: usize, alignment: usize) -> usize {
        let owns_granules = size > properties.granule / 2 && !self.always_pad;
        let given = properties.alignment.max(if owns_granules { properties.granule } else { 1 });
        size + alignment.saturating_sub(given)
    }
}

impl<B: Backing> Slow<'_, B> {
    /// A new page of `size` bytes for `lane`, or `None` if the limit or the device has no room for
    /// it. The page itself is left for the caller to book.
    pub fn allocate_page(
        &mut self,
        lane: &Lane<B>,
        bucket: u16,
        size: usize,
    ) -> Result<Option<Page>, BackingError> {
        let headroom = self.headroom()?;
        let (shared, direct) = (self.shared, &mut self.state.direct);
        let (driver, granule) = (&shared.driver, shared.driver.properties.granule);
        let alignment = shared.policy.layout.alignment;
        let bytes = direct.padded(&driver.properties, size, alignment);
        if bytes.next_multiple_of(granule) > headroom
            && shared.allocations.lock().least_cost(bytes) > headroom
        {
            return Ok(None);
        }
        // With the epoch from which the memory is there.
        let allocate = || {
            let ordered = driver.stream_order().zip(lane.timeline.stream().ok());
            match ordered.map(|(ordered, stream)| ordered.allocate_on(bytes, stream)) {
                None | Some(Err(BackingError::Capturing)) => {
                    Ok((driver.backing.allocate(bytes)?, Epoch::PAST))
                }
                Some(base) => Ok((base?, lane.timeline.now())),
            }
        };
        let Some((base, epoch)) = if_room(driver.timed(allocate))? else { return Ok(None) };
        let address = base.next_multiple_of(alignment as u64);
        let misaligned = address - base > (bytes - size) as u64;
        tracing::debug!(bytes, address, "driver allocation");
        let page = shared.new_page(if misaligned { base } else { address }, size, bucket);
        let allocation = Allocation { base, bytes, page_size: size };
        let cost = shared.allocations.lock().enter(page.address, allocation);
        let mut totals = shared.ledger.open();
        totals.books.total.reserved.raise(cost);
        totals.books.count(bucket, |account| &mut account.driver_allocations);
        if cost <= headroom && !misaligned {
            return Ok(Some(page));
        }

        // The driver did not pack or align it as it usually does.
        totals.books.shift(&page, Place::Driver, Place::Pending);
        drop(totals);
        direct.condemn(vec![Page { epoch, ..page }], &lane.timeline);
        self.free_condemned()?;
        if !misaligned {
            return Ok(None);
        }
        if std::mem::replace(&mut self.state.direct.always_pad, true) {
            let problem = format!("the backing gave {base:#x}, less aligned than it promises");
            return Err(BackingError::Failed(problem));
        }
        self.allocate_page(lane, bucket, size)
    }

    /// Waits for the work on the condemned pages, and frees them. That is one batch, since the
    /// first free may wait for the whole device.
    pub fn free_condemned(&mut self) -> Result<(), BackingError> {
        let (driver, direct) = (&self.shared.driver, &mut self.state.direct);
        if direct.condemned.is_empty() {
            return Ok(());
        }
        if !direct.users().wait_for_reachable(driver)? && driver.properties.free_waits {
            driver.counts.host_waits.add(1);
        }
        self.free_passed()
    }

    fn free_passed(&mut self) -> Result<(), BackingError> {
        let backing = &self.shared.driver.backing;
        // SAFETY: `free_each` passes live allocations that no buffer has, here only those whose
        // work has passed.
        self.free_each(Timeline::passed, |base, bytes| unsafe { backing.free(base, bytes) })
    }

    /// Like [`free_condemned`](Self::free_condemned), for callers that nobody asked to block. Where
    /// a free need not block, the pages are left for a later call until their work has passed.
    pub fn free_condemned_in_time(&mut self) -> Result<(), BackingError> {
        if !self.driver.frees_without_blocking() {
            return self.free_condemned();
        }
        self.state.direct.users().poll(&self.driver)?;
        self.free_passed()
    }

    /// Frees the condemned pages to make room for an allocation on `lane`. With a stream-ordered
    /// backing that allocation can have their memory at once, and the host does not wait.
    pub fn free_condemned_for(&mut self, lane: &Lane<B>) -> Result<(), BackingError> {
        let (driver, timeline) = (&self.shared.driver, &lane.timeline);
        let direct = &self.state.direct;
        let Some(ordered) = driver.stream_order().filter(|_| !direct.condemned.is_empty()) else {
            return self.free_condemned();
        };
        let users = direct.users();
        if !self.policy.may_wait && !users.are_behind(timeline) {
            return self.free_condemned_in_time();
        }
        users.order_reachable(driver, timeline)?;
        // SAFETY: `free_each` passes live allocations that no buffer has, here only those whose
        // work the stream is behind.
        let free = |base, bytes| unsafe { ordered.free_on(base, bytes, timeline.stream()?) };
        let outcome = self.free_each(|user| user.behind(timeline), free);
        self.state.direct.queued_frees.add(timeline, timeline.now());
        unless_capturing(outcome)?.map_or_else(|| self.free_condemned(), Ok)
    }

    /// Has the driver let go of what was freed in stream order, if those frees have taken place or
    /// `wait` says to wait for them.
    pub fn release_queued_frees(&mut self, wait: bool) -> Result<(), BackingError> {
        let (driver, frees) = (&self.shared.driver, &mut self.state.direct.queued_frees);
        let Some(ordered) = driver.stream_order().filter(|_| frees.streams() > 0) else {
            return Ok(());
        };
        if wait {
            frees.wait_for_reachable(driver)?;
        }
        frees.poll(driver)?;
        if frees.have_passed() {
            driver.timed(|| ordered.release_freed())?;
            *frees = Marks::new();
        }
        Ok(())
    }

    /// Calls `free` with the address and size of each condemned page's allocation, if the page's
    /// epoch is no later than what `safe` gives for its stream.
    fn free_each(
        &mut self,
        safe: impl Fn(&Timeline<B>) -> Epoch,
        free: impl Fn(u64, usize) -> Result<(), BackingError>,
    ) -> Result<(), BackingError> {
        let (shared, direct) = (self.shared, &mut self.state.direct);
        let ready = direct.condemned.extract_if(.., |(page, user)| page.epoch <= safe(user));
        let ready: Vec<_> = ready.collect();
        if !ready.is_empty() {
            tracing::debug!(pages = ready.len(), "driver frees");
        }
        let mut outcome = Ok(());
        for (page, user) in ready {
            let Some(allocation) = shared.allocations.lock().hide(page.address) else { continue };
            match shared.driver.timed(|| free(allocation.base, allocation.bytes)) {
                Ok(()) => {
                    let returned = shared.allocations.lock().leave(page.address);
                    let books = &mut shared.ledger.open().books;
                    books.total.reserved.lower(returned);
                    books.shift(&page, Place::Pending, Place::Driver);
                    books.count(page.bucket, |account| &mut account.driver_frees);
                }
                Err(error) => {
                    direct.condemned.push((page, user));
                    outcome = outcome.and(Err(error));
                }
            }
        }
        outcome
    }
}
