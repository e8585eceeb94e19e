//! A check of the books against the structures that they describe.

use super::Pool;
use super::bucket::Bucket;
use crate::backing::Backing;

impl<B: Backing> Pool<B> {
    pub(super) fn check_invariants(&self) {
        let slow = self.owner.shared.slow();
        let in_lane =
            |buckets: &[Bucket]| buckets.iter().map(Bucket::check_invariants).sum::<usize>();
        let idle: usize =
            slow.lane_list().iter().map(|lane| in_lane(&lane.cache.lock().buckets)).sum();
        let parked: usize = slow.pending.lock().parked.iter().map(|parked| parked.page.size).sum();
        let (free, leaving) = match slow.arena.as_ref().zip(slow.state.workshop.as_ref()) {
            Some((arena, shop)) => (arena.check_invariants(shop).0, shop.tally().loose),
            None => (0, slow.state.direct.condemned_bytes()),
        };

        let stats = self.stats();
        assert_eq!(stats.total.cached.now, idle + free);
        assert_eq!(stats.total.pending.now, parked + leaving);
        let buckets = || stats.buckets.iter().map(|bucket| bucket.usage);
        assert_eq!(buckets().map(|usage| usage.cached.now).sum::<usize>(), idle);
        assert_eq!(buckets().map(|usage| usage.live.now).sum::<usize>(), stats.total.live.now);
        for usage in buckets().chain([stats.total]) {
            assert!(usage.live.now + usage.cached.now + usage.pending.now <= usage.reserved.now);
            assert!(
                usage.cached.peak <= usage.reserved.peak && usage.live.peak <= usage.reserved.peak
            );
        }
    }
}
