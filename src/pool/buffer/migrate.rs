//! Moving a buffer's contents to another pool.

use super::Buffer;
use crate::backing::{Backing, BackingError};
use crate::error::Result;
use crate::graph;
use crate::pool::{Pool, Stream};

impl<B: Backing<Stream: Clone>> Buffer<B> {
    /// Makes this a buffer of `pool`, as if allocated on `stream`, with the same contents at a new
    /// address. After an error it is the buffer that it was.
    ///
    /// The copy is queued on `stream`, behind the work queued so far on the buffer's own stream and
    /// on those given to [`use_on`](Self::use_on). The old memory is reused once the copy is done.
    /// Both pools must accept the stream, which for another device's takes peer access. It
    /// becomes known to both, so one that needs to be [retired](Stream::retire) needs that in both.
    ///
    /// Between two devices with no peer access, migrate through a pool of pinned memory. The driver
    /// blocks the host for a copy from pinned to pinned memory.
    ///
    /// It cannot be part of a graph capture. A buffer that a graph used as a
    /// [`HostBuffer`](crate::HostBuffer) first waits for the device. With a driver before CUDA
    /// 12.5, so does one whose stream was destroyed in a capture.
    ///
    /// ```
    /// use pagepool::{Config, MemoryKind, Pool, backing::sim::{SimDevice, SimOptions}};
    ///
    /// let (gpu, mut options) = (SimDevice::default(), SimOptions::default());
    /// options.memory = MemoryKind::Pinned;
    /// let host = Pool::new(gpu.add_device(&options), &Config::default())?;
    /// let (queue, device) = (gpu.new_stream(), Pool::new(gpu, &Config::default())?);
    ///
    /// let mut weights = device.allocate(1 << 20, &device.stream(queue.clone())?)?;
    /// weights.migrate(&host, &host.stream(queue)?)?;
    /// assert_eq!((device.stats().total.live.now, host.stats().total.live.now), (0, 1 << 20));
    /// # Ok::<(), pagepool::Error>(())
    /// ```
    #[track_caller]
    pub fn migrate(&mut self, pool: &Pool<B>, stream: &Stream<B>) -> Result<()> {
        stream.check_usable(pool.core())?;
        self.check_not_paused()?;
        let (core, driver, queue) = (self.core(), self.driver(), stream.timeline().stream()?);
        // The same stream, as the buffer's present pool knows it.
        let here = Stream::register(&self.home.core, queue.clone())?;
        if here.timeline().is_capturing(driver)? {
            return Err(BackingError::Capturing.into());
        }
        if let Some(wait) = self.extra(|extras| extras.wait_for_graphs) {
            graph::wait_for_device(core.env(), wait)?;
        }
        let target = pool.allocate(self.len(), stream)?;
        if !self.is_empty() {
            for user in self.timelines() {
                user.order_all_before(driver, here.timeline())?;
            }
            self.use_on(&here)?;
            let (from, to, queue) = (self.address(), target.address(), here.timeline().stream()?);
            // SAFETY: these are two buffers of this length. Both pools know of the stream, and keep
            // the memory for its work. It comes after all the work on the source, which we have to
            // ourselves, and the target is new.
            driver.call(|| unsafe { driver.backing.copy(from, to, self.len(), queue) })?;
        }
        if let Some(label) = core.tracker.as_ref().and_then(|tracker| tracker.label(self.address()))
        {
            target.set_label(label);
        }
        *self = target;
        Ok(())
    }
}
