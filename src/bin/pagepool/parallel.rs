//! Independent replays on all cores.

use std::thread;

use pagepool::trace::measure::replays_that_fit;
use rayon::prelude::*;

use crate::input::traces::Workload;

/// Each job replays one of the workloads, and no more run at once than the host has room for. The
/// results are in the order of the items, however many threads there were.
pub fn map<T: Sync, R: Send>(
    workloads: &[Workload],
    items: &[T],
    job: impl Fn(&T) -> R + Send + Sync,
) -> Vec<R> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let count = workloads.iter().fold(cores, |most, one| replays_that_fit(&one.trace, most));
    // rayon's global pool would panic where the system refuses to start threads.
    match rayon::ThreadPoolBuilder::new().num_threads(count).build() {
        Ok(threads) => threads.install(|| items.par_iter().with_max_len(1).map(job).collect()),
        Err(_) => items.iter().map(job).collect(),
    }
}
