//! Work on several streams, to be asked about or waited for as one.

use std::time::Duration;

use derive_where::derive_where;
use smallvec::SmallVec;

use super::{Epoch, Timeline};
use crate::backing::{Backing, Driver, Result, unless_capturing};
use crate::sync::Arc;

/// The work queued on one stream up to some moment.
#[derive_where(Clone)]
struct Mark<B: Backing> {
    timeline: Arc<Timeline<B>>,
    epoch: Epoch,
}

/// How a wait with a time limit has ended. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Waited {
    /// The work had passed already.
    No,
    /// It passed after this long.
    For(Duration),
    /// No fence can cover the last of it now. The rest has passed.
    OutOfReach,
    /// It made no progress.
    InVain,
}

/// The latest of many marks for each stream, so that each stream is asked only once.
#[derive_where(Clone, Default)]
pub(crate) struct Marks<B: Backing>(SmallVec<[Mark<B>; 2]>);

impl<B: Backing> Marks<B> {
    pub fn add(&mut self, timeline: &Arc<Timeline<B>>, epoch: Epoch) {
        match self.0.iter_mut().find(|mark| Arc::ptr_eq(&mark.timeline, timeline)) {
            Some(mark) => mark.epoch = mark.epoch.max(epoch),
            None => self.0.push(Mark { timeline: Arc::clone(timeline), epoch }),
        }
    }

    pub fn one(timeline: &Arc<Timeline<B>>, epoch: Epoch) -> Self {
        Self::from_iter([(timeline, epoch)])
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|mark| self.add(&mark.timeline, mark.epoch));
    }

    pub fn streams(&self) -> usize {
        self.0.len()
    }

    /// A number that rises whenever more is known to have passed on any of the streams.
    pub fn progress(&self) -> u128 {
        self.0.iter().map(|mark| u128::from(mark.timeline.passed().0)).sum()
    }

    /// It goes by what is known already, and does not ask the driver.
    pub fn have_passed(&self) -> bool {
        self.0.iter().all(|mark| mark.epoch <= mark.timeline.passed())
    }

    /// The work that these streams have queued so far.
    pub fn now<'a>(timelines: impl IntoIterator<Item = &'a Arc<Timeline<B>>>) -> Self {
        let mut marks = Self::default();
        timelines.into_iter().for_each(|timeline| marks.add(timeline, timeline.now()));
        marks
    }

    /// Records the fences that the marks need, and says whether every mark now has one.
    pub fn fence(&self, driver: &Driver<B>) -> Result<bool> {
        let fence = |all, mark: &Mark<B>| {
            Ok(all & (mark.timeline.fence(driver, mark.epoch)? == mark.epoch))
        };
        self.0.iter().try_fold(true, fence)
    }

    /// Brings what is known of each stream up to date.
    pub fn poll(&self, driver: &Driver<B>) -> Result<()> {
        self.0.iter().try_for_each(|mark| mark.timeline.has_passed(driver, mark.epoch).map(drop))
    }

    /// The epoch that is marked on `timeline`, or one that has passed if there is no mark.
    pub fn epoch_of(&self, timeline: &Timeline<B>) -> Epoch {
        let mark = self.0.iter().find(|mark| std::ptr::eq(&*mark.timeline, timeline));
        mark.map_or(Epoch::PAST, |mark| mark.epoch)
    }

    /// Whether new work on `waiter` is already sure to come after all of them.
    pub fn are_before(&self, waiter: &Timeline<B>) -> bool {
        self.0.iter().all(|mark| mark.epoch <= mark.timeline.latest_before(waiter))
    }

    /// The part of the marked work that new work on `waiter` is sure to come after.
    pub fn awaited_by(&self, waiter: &Timeline<B>) -> Self {
        let mut awaited = self.clone();
        awaited.0.iter_mut().for_each(|m| m.epoch = m.epoch.min(m.timeline.latest_before(waiter)));
        awaited
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|mark| mark.epoch <= self.epoch_of(&mark.timeline))
    }

    pub fn order_before(&self, driver: &Driver<B>, waiter: &Timeline<B>) -> Result<()> {
        self.0.iter().try_for_each(|mark| mark.timeline.order_before(driver, mark.epoch, waiter))
    }

    /// Like [`order_before`](Self::order_before), but it skips what a capture keeps out of reach.
    pub fn order_reachable_before(&self, driver: &Driver<B>, waiter: &Timeline<B>) -> Result<()> {
        let order = |mark: &Mark<B>| mark.timeline.order_before(driver, mark.epoch, waiter);
        self.0.iter().try_for_each(|mark| unless_capturing(order(mark)).map(drop))
    }

    /// Blocks until all have passed that no capture keeps out of reach, and says whether that took
    /// a wait. Look at what [has passed](Self::have_passed) afterwards.
    pub fn wait_for_reachable(&self, driver: &Driver<B>) -> Result<bool> {
        self.0.iter().try_fold(false, |waited, Mark { timeline, epoch }| {
            Ok(timeline.wait_for_reachable(driver, *epoch)? | waited)
        })
    }

    /// Blocks until all have passed that are within reach, or one has stood still for `patience`.
    /// That one is then added to `stalled`.
    pub fn wait_within(
        &self,
        driver: &Driver<B>,
        patience: Duration,
        stalled: &mut Self,
    ) -> Result<Waited> {
        let mut waited = Waited::No;
        for Mark { timeline, epoch } in &self.0 {
            waited = waited.max(timeline.wait_within(driver, *epoch, patience)?);
            if waited == Waited::InVain {
                stalled.add(timeline, Epoch(timeline.passed().0.saturating_add(1)));
                break;
            }
        }
        Ok(waited)
    }

    /// Whether any of the work comes after some of `other` that has not passed.
    pub fn are_behind(&self, other: &Self) -> bool {
        let mut unfinished = other.0.iter().filter(|mark| mark.epoch > mark.timeline.passed());
        unfinished.any(|first| {
            let shares_clock =
                |mark: &&Mark<B>| Arc::ptr_eq(&mark.timeline.clock, &first.timeline.clock);
            self.0.iter().filter(shares_clock).any(|mark| mark.epoch >= first.epoch)
        })
    }

    pub fn forget_passed(&mut self) {
        self.0.retain(|mark| mark.epoch > mark.timeline.passed());
    }
}

/// For timelines that all differ.
impl<'a, B: Backing> FromIterator<(&'a Arc<Timeline<B>>, Epoch)> for Marks<B> {
    fn from_iter<I: IntoIterator<Item = (&'a Arc<Timeline<B>>, Epoch)>>(marks: I) -> Self {
        let mark = |(timeline, epoch)| Mark { timeline: Arc::clone(timeline), epoch };
        Self(marks.into_iter().map(mark).collect())
    }
}
