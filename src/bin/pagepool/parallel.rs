//! Independent jobs on all cores.

use rayon::prelude::*;

/// The results are in the order of the items, however many threads there were.
pub fn map<T: Sync, R: Send>(items: &[T], job: impl Fn(&T) -> R + Send + Sync) -> Vec<R> {
    // rayon's global pool would panic where the system refuses to start threads.
    match rayon::ThreadPoolBuilder::new().build() {
        Ok(threads) => threads.install(|| items.par_iter().with_max_len(1).map(job).collect()),
        Err(_) => items.iter().map(job).collect(),
    }
}
