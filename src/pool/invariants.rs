//! A check of the books against the structures that they describe.

use super::Pool;
use super::bucket::Bucket;
use crate::backing::Backing;

impl<B: Backing> Pool<B> {
    pub(crate) fn check_invariants(&self) {
        let slow = self.owner.shared.slow();
        let in_lane =
            |buckets: &[Bucket]| buckets.iter().map(Bucket::check_invariants).sum::<usize>();
        let idle: usize =
            slow.lane_list().iter().map(|lane| in_lane(&lane.cache.lock().buckets)).sum();
        let parked: usize = slow.pending.lock().parked.iter().map(|parked| parked.page.size).sum();
        let stranded: usize = slow.stranded.lock().iter().map(|s| s.parked.page.size).sum();
        let stats = self.stats();
        let kept = stats.kept_for_graphs.now;
        let ((free, detached), leaving) =
            match slow.arena.as_ref().zip(slow.state.workshop.as_ref()) {
                Some((arena, shop)) => (arena.check_invariants(shop), shop.tally().loose),
                None => ((0, kept), slow.state.direct.condemned_bytes()),
            };

        let total = stats.total;
        assert_eq!((total.cached.now, kept), (idle + free, detached));
        assert_eq!(total.pending.now, parked + stranded + leaving);
        assert!(total.live.now + total.cached.now + total.pending.now + kept <= total.reserved.now);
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
