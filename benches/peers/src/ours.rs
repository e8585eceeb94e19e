//! pagepool with its default config, through its public, thread-safe calls.

use pagepool::backing::cuda::Cuda;
use pagepool::backing::sim::SimDevice;
use pagepool::{Backing, Buffer, Config, Pool, Stream};

use crate::Result;
use crate::events::Events;
use crate::passes::{self, Clock, Contender, Pass, Run};

pub trait Device: Backing + Clone {
    fn stream_in(&self, pool: &Pool<Self>, number: usize) -> Result<Stream<Self>>;
    fn finish(&self) -> Result<()>;
}

impl Device for SimDevice {
    fn stream_in(&self, pool: &Pool<Self>, _: usize) -> Result<Stream<Self>> {
        Ok(pool.stream(self.new_stream())?)
    }

    fn finish(&self) -> Result<()> {
        self.synchronize();
        Ok(())
    }
}

impl Device for Cuda {
    /// The first is the default stream, as it is for the peers.
    fn stream_in(&self, pool: &Pool<Self>, number: usize) -> Result<Stream<Self>> {
        let context = self.context();
        let queue = if number == 0 { context.default_stream() } else { context.new_stream()? };
        Ok(pool.stream(&queue)?)
    }

    fn finish(&self) -> Result<()> {
        Ok(self.context().synchronize()?)
    }
}

pub struct Pagepool<D>(pub D);

impl<D: Device> Contender for Pagepool<D> {
    fn name(&self) -> &'static str {
        "pagepool"
    }

    fn start<'a>(&'a mut self, events: &'a Events) -> Result<Box<dyn Run + 'a>> {
        let pool = Pool::new(self.0.clone(), &Config::default())?;
        let streams = (0..events.streams).map(|number| self.0.stream_in(&pool, number));
        let streams = streams.collect::<Result<_>>()?;
        Ok(Box::new(PoolRun { events, streams, pool }))
    }
}

struct PoolRun<'a, D: Device> {
    events: &'a Events,
    streams: Vec<Stream<D>>,
    pool: Pool<D>,
}

impl<D: Device> Run for PoolRun<'_, D> {
    fn pass(&mut self, clock: Clock) -> Result<Pass> {
        let Self { events, streams, pool } = &*self;
        let mut held: Vec<Option<Buffer<D>>> = (0..events.slots).map(|_| None).collect();
        let before = pool.stats().driver_time;
        let nanoseconds = passes::time(events, clock, |event| {
            let slot = &mut held[event.slot as usize];
            match event.bytes {
                0 => *slot = None,
                bytes => *slot = Some(pool.allocate(bytes, &streams[event.stream as usize])?),
            }
            Ok(())
        })?;
        let in_driver = Some(pool.stats().driver_time - before);
        drop(held);
        pool.backing().finish()?;
        Ok(Pass { nanoseconds, in_driver })
    }

    fn peak_reserved(&mut self) -> Result<usize> {
        Ok(self.pool.stats().total.reserved.peak)
    }
}
