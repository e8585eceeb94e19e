//! The `record` setting: a pool's traffic as a trace. `writer` writes the lines, and `progress`
//! follows the device, so that a replay knows how far the host ran ahead.
//!
//! Lines reach the file at each end of a step, in batches between them, when memory runs out, and
//! when the pool goes or the process exits. Each allocation and drop takes the writer's lock. Buffers
//! of a graph capture appear as ordinary ones. Empty buffers, trims and limits do not appear, nor
//! does a typed buffer's use on a stream that has no handle.

mod file;
mod names;
mod progress;
mod writer;

use std::path::Path;
use std::sync::Arc;

use self::progress::Progress;
use self::writer::Writer;
use crate::backing::{Backing, Driver};
use crate::config::Config;
use crate::error::Result;
use crate::sync::Mutex;
use crate::timeline::Timeline;

pub(crate) struct Recording<B: Backing> {
    pub writer: Arc<Writer>,
    /// Held while its lines are written, so that they are in order with the ends of steps.
    progress: Mutex<Progress<B>>,
}

impl<B: Backing> Recording<B> {
    /// It touches no file until [`begin`](Self::begin).
    pub fn new(driver: &Driver<B>) -> Self {
        let writer = Writer::new();
        let watcher = Arc::clone(&writer);
        driver.watchers.add(Box::new(move |change| watcher.changed(&change)));
        Self { writer, progress: Mutex::new(Progress::default()) }
    }

    /// Makes the file. That moves an earlier recording aside, so it is the last step in opening a
    /// pool.
    pub fn begin(&self, path: &Path, driver: &Driver<B>, config: &Config) -> Result<()> {
        let settings = config.for_replays(driver.properties.capacity);
        let settings = settings.list_of_changes_from(&Config::default());
        self.writer.begin(path, &driver.properties, &settings)
    }

    /// It comes before each request, since the request itself may wait for the device.
    pub fn follow_device(&self, driver: &Driver<B>) {
        // Whoever has the lock is looking too.
        if let Some(mut progress) = self.progress.try_lock()
            && let Some(steps) = progress.poll(driver)
        {
            self.writer.behind(steps);
        }
    }

    /// `streams` are those to follow, and `are_all` says whether the pool has no others.
    pub fn end_step(
        &self,
        driver: &Driver<B>,
        streams: &[crate::sync::Arc<Timeline<B>>],
        are_all: bool,
    ) -> Result<()> {
        let fences: Vec<_> = streams.iter().map(|stream| stream.exact_fence(driver)).collect();
        if !are_all || fences.iter().any(|fence| fence.is_err()) {
            self.writer.unfenced();
        }
        let fences = fences.into_iter().flatten().flatten().collect();
        let mut progress = self.progress.lock();
        progress.end_step(fences);
        self.writer.step(driver.counts.bounded_waits.get(), driver.counts.mappings.get())
    }
}
