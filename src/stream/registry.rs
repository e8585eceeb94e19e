//! The pages that other libraries have [registered](Registration).
//!
//! Transport libraries cache what they learn by address, and never hear of a drop. So such a page
//! keeps its addresses and its memory, and is never cut or joined. Between buffers it waits here,
//! where no sweep, move or other search for idle memory finds it.
//!
//! UCX looks a peer's mapping up by address and id without comparing sizes, and NCCL by address
//! alone. So an address must keep the range that it was once given, and no later buffer may
//! straddle that.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use super::{DroppedPage, Pending, StreamState};
use crate::backing::{Backing, Counter, Driver, Registration};
use crate::cache::{Page, Request};
use crate::heap::ZoneKind;
use crate::policy::tuning::REGISTERED_OVERSIZE;
use crate::region::RegionId;
use crate::stats::Place;
use crate::sync::{Arc, Mutex};
use crate::timeline::Marks;

#[derive_where::derive_where(Default)]
pub(crate) struct Registry<B: Backing> {
    pages: Mutex<Pages<B>>,
    /// The bytes of all the pages. While there are any, hits and drops take the slow path.
    bytes: Counter,
}

#[derive_where::derive_where(Default)]
struct Pages<B: Backing> {
    /// By the start of each page. None overlap.
    all: BTreeMap<u64, Entry>,
    /// Those with no buffer, by region, size and address. They count as cached.
    idle: BTreeMap<IdleKey, DroppedPage<B>>,
    /// The same for those with host memory, which is too slow to hand out again.
    spilled: Vec<DroppedPage<B>>,
}

type IdleKey = (RegionId, usize, u64);

struct Entry {
    registration: Arc<Registration>,
    /// Whether a drop has found it. Until then the page may have had no buffer, and may go back to
    /// its source unseen.
    has_had_buffer: bool,
}

impl Entry {
    fn end(&self) -> u64 {
        self.registration.addresses.end
    }
}

impl<B: Backing> Registry<B> {
    pub fn bytes(&self) -> usize {
        self.bytes.get() as usize
    }

    pub fn addresses(&self) -> Vec<Range<u64>> {
        self.pages.lock().all.iter().map(|(start, entry)| *start..entry.end()).collect()
    }

    /// The registration of `page`, made now if it has none. Only with guards does its buffer not
    /// `start` where it does.
    pub fn register(
        &self,
        driver: &Driver<B>,
        page: Range<u64>,
        start: Option<u64>,
    ) -> Arc<Registration> {
        let all = &mut self.pages.lock().all;
        if let Some(known) = all.get(&page.start).filter(|known| known.end() == page.end)
            && start.is_none_or(|start| start == known.registration.addresses.start)
        {
            return Arc::clone(&known.registration);
        }
        // These had no buffer, and have been cut up since.
        while let Some((&other, _)) =
            all.range(..page.end).next_back().filter(|(_, it)| it.end() > page.start)
        {
            self.remove(driver, all, other);
        }
        driver.slow_path_reasons.add(1);
        self.bytes.add(page.end - page.start);
        let new = Arc::new(Registration::new(start.unwrap_or(page.start)..page.end));
        all.insert(page.start, Entry { registration: Arc::clone(&new), has_had_buffer: false });
        new
    }

    fn remove(&self, driver: &Driver<B>, all: &mut BTreeMap<u64, Entry>, start: u64) {
        if let Some(gone) = all.remove(&start) {
            self.bytes.subtract(gone.end() - start);
            driver.slow_path_reasons.subtract(1);
        }
    }

    /// Whether the page of a dropped buffer is registered. It must then come [here](Self::keep).
    pub fn claim(&self, page: &Page) -> bool {
        if self.bytes() == 0 {
            return false;
        }
        let all = &mut self.pages.lock().all;
        let end = page.address + page.size as u64;
        let found = all.get_mut(&page.address).filter(|entry| entry.end() == end);
        found.map(|entry| entry.has_had_buffer = true).is_some()
    }

    /// Ends the registrations of pages that had no buffer, and are gone. `is_page` is called with
    /// no lock held.
    pub fn prune(&self, driver: &Driver<B>, is_page: impl Fn(Range<u64>) -> bool) {
        if self.bytes() == 0 {
            return;
        }
        let pages = self.pages.lock();
        let doubtful = pages.all.iter().filter(|(_, entry)| !entry.has_had_buffer);
        let mut gone: Vec<_> =
            doubtful.map(|(at, it)| (*at..it.end(), it.registration.id)).collect();
        drop(pages);
        gone.retain(|(page, _)| !is_page(page.clone()));
        let all = &mut self.pages.lock().all;
        for (page, id) in gone {
            if all.get(&page.start).is_some_and(|it| it.registration.id == id && !it.has_had_buffer)
            {
                self.remove(driver, all, page.start);
            }
        }
    }

    /// Ends the registration of a page that is not idle here, if it has one.
    pub fn forget(&self, driver: &Driver<B>, page: &Page) {
        if self.bytes() > 0 {
            self.remove(driver, &mut self.pages.lock().all, page.address);
        }
    }

    /// Takes in a page that it has [claimed](Self::claim).
    pub fn keep(&self, dropped: DroppedPage<B>, from: Place) {
        dropped.home.cache.count_move(&dropped.page, from, Place::Bucket);
        let zone = dropped.home.cache.lock().zone_of(&dropped.page);
        let mut pages = self.pages.lock();
        if zone.kind() == ZoneKind::Spill {
            pages.spilled.push(dropped);
        } else {
            pages.idle.insert((zone.region(), dropped.page.size, dropped.page.address), dropped);
        }
    }

    /// Takes out the closest fit for `request` of those that are `wanted`.
    pub fn take(
        &self,
        request: Request,
        wanted: impl Fn(&DroppedPage<B>) -> bool,
    ) -> Option<DroppedPage<B>> {
        let idle = &mut self.pages.lock().idle;
        idle.extract_if(fits(request), |_, dropped| wanted(dropped))
            .next()
            .map(|(_, dropped)| dropped)
    }

    /// The size for a new page, where no idle one has served a request. If it has just
    /// outgrown one, it may be sent in its turn and then outgrown too. So it gets room to spare,
    /// and the pages that such a run leaves behind come to a few times the last.
    pub fn size_with_room(&self, Request { size, region, .. }: Request) -> usize {
        if self.bytes() == 0 {
            return size;
        }
        let idle = &self.pages.lock().idle;
        let outgrown = idle.range((region, 0, 0)..(region, size, 0)).next_back();
        let outgrown = outgrown.map_or(0, |((_, size, _), _)| *size);
        size.max(outgrown + outgrown / 2)
    }

    /// The work that keeps `stream` from the pages that fit `request`.
    pub fn users_of_fits(&self, request: Request, stream: &StreamState<B>) -> Marks<B> {
        let mut users = Marks::default();
        for (_, DroppedPage { page, home, marks }) in self.pages.lock().idle.range(fits(request)) {
            users.merge(marks);
            if home.serial() != stream.serial() {
                users.add(&home.users, page.epoch);
            }
        }
        users
    }

    /// Makes ordinary pages of the idle ones, and says whether there were any.
    pub fn release(&self, driver: &Driver<B>, pending: &Pending<B>) -> bool {
        if self.bytes() == 0 {
            return false;
        }
        let mut pages = self.pages.lock();
        let mut idle = std::mem::take(&mut pages.spilled);
        idle.extend(std::mem::take(&mut pages.idle).into_values());
        idle.iter().for_each(|dropped| self.remove(driver, &mut pages.all, dropped.page.address));
        drop(pages);
        let had_any = !idle.is_empty();
        idle.into_iter().for_each(|dropped| pending.push(dropped, Place::Bucket));
        had_any
    }

    #[cfg(any(test, fuzzing))]
    pub fn idle_bytes(&self) -> usize {
        let Pages { idle, spilled, .. } = &*self.pages.lock();
        idle.values().chain(spilled).map(|dropped| dropped.page.size).sum()
    }
}

fn fits(Request { size, region, .. }: Request) -> RangeInclusive<IdleKey> {
    (region, size, 0)..=(region, size.saturating_mul(REGISTERED_OVERSIZE), u64::MAX)
}
