//! A check of the statistics against the structures that they describe.

use super::{Pool, SourceLock};
use crate::backing::Backing;
use crate::stream::StreamState;
use crate::sync::Arc;

impl<B: Backing> Pool<B> {
    pub(crate) fn check_invariants(&self) {
        let (core, lock) = (self.core(), SourceLock::new(self.core()));
        // First, as it takes back the memory of graphs that are gone.
        let stats = self.stats();
        let idle: usize = core
            .streams
            .all()
            .iter()
            .chain([&core.streams.common])
            .map(|s| s.cache.lock().check_invariants())
            .sum::<usize>()
            + core.registry.idle_bytes();
        let kept = stats.kept_for_graphs.now;
        let (free, leaving) = lock.state.source.check_invariants(kept);

        let total = stats.total;
        assert_eq!(total.cached.now, idle + free);
        let batch =
            |s: &Arc<StreamState<B>>| s.cache.lock().batch.iter().map(|p| p.size).sum::<usize>();
        let waiting = core.pending.bytes() + core.streams.all().iter().map(batch).sum::<usize>();
        assert_eq!(total.pending.now, waiting + core.unscoped.bytes() + leaving);
        assert!(
            total.live.now + total.cached.now + total.pending.now + kept
                <= total.reserved.now + stats.spilled.now + stats.paused
        );
        let buckets = || stats.buckets.iter().map(|bucket| bucket.usage);
        assert_eq!(buckets().map(|usage| usage.cached.now).sum::<usize>(), idle);
        assert_eq!(buckets().map(|usage| usage.live.now).sum::<usize>(), stats.total.live.now);
        let spilled = stats.spilled;
        for usage in buckets().chain([stats.total]) {
            assert!(
                usage.live.now + usage.cached.now + usage.pending.now
                    <= usage.reserved.now + spilled.now + stats.paused
            );
            // Buffers that take turns on the device are all live at once.
            let most = usage.reserved.peak + spilled.peak;
            assert!(usage.cached.peak.max(usage.live.peak) <= most || !stats.regions.is_empty());
        }
    }
}
