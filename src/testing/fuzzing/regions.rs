//! The model's regions: it uses no paused memory, and expects all contents to outlast a swap.

use std::collections::BTreeMap;

use super::model::Model;
use super::program::Swap;
use crate::backing::sim::SimDevice;
use crate::{Backing, BackingError, Buffer, Error, Pool, Region, RegionOptions};

#[derive(Default)]
pub(super) struct Regions {
    /// Empty for a program without any. Otherwise the rest comes first.
    pub all: Vec<Region<SimDevice>>,
    /// The region of each live buffer that is not empty, by its address.
    of_buffer: BTreeMap<u64, usize>,
    /// The value in the first and last byte of a buffer, by its address.
    marks: BTreeMap<u64, u8>,
}

impl Regions {
    pub fn new(pool: &Pool<SimDevice>) -> Self {
        let plain = RegionOptions::default();
        let all = [
            ("", plain),
            ("kept", plain),
            ("lost", plain.discard(true)),
            ("cold", plain.cold(true)),
        ];
        let all = all.map(|(name, options)| pool.region(name, options).unwrap());
        Self { all: all.into(), ..Self::default() }
    }

    pub fn is_any_paused(&self) -> bool {
        self.all.iter().any(Region::is_paused)
    }

    pub fn note_new(&mut self, buffer: &Buffer<SimDevice>, region: usize) {
        self.of_buffer.insert(buffer.address(), region);
        self.marks.remove(&buffer.address());
    }

    /// Follows work that may have written to any buffer.
    pub fn forget_marks(&mut self) {
        self.marks.clear();
    }
}

fn ends(buffer: &Buffer<SimDevice>) -> [u64; 2] {
    [buffer.address(), buffer.address() + buffer.len() as u64 - 1]
}

impl Model {
    fn usable(&self) -> impl Iterator<Item = &Buffer<SimDevice>> {
        let all = self.live.iter().map(|(buffer, _)| buffer);
        all.filter(|buffer| !buffer.is_empty() && !buffer.is_paused())
    }

    pub fn mark(&mut self) {
        self.device.synchronize();
        let mut marks = std::mem::take(&mut self.regions.marks);
        for (buffer, value) in self.usable().zip((1..=u8::MAX).cycle()) {
            // SAFETY: the buffer is live, and the device is idle.
            let fill = |at| unsafe { self.device.fill(at, 1, value) }.is_ok();
            match ends(buffer).into_iter().all(fill) {
                true => marks.insert(buffer.address(), value),
                false => marks.remove(&buffer.address()),
            };
        }
        self.regions.marks = marks;
    }

    pub fn swap(&mut self, action: Swap, index: Option<usize>) {
        let (pool, region) = (&self.pool, index.map(|index| &self.regions.all[index]));
        let were_paused: Vec<_> = self.regions.all.iter().map(Region::is_paused).collect();
        // SAFETY: the model has one thread, and queues no work on what is paused.
        let outcome = unsafe {
            match action {
                Swap::Pause => region.map_or_else(|| pool.pause(), |region| region.pause()),
                Swap::Resume => region.map_or_else(|| pool.resume(), Region::resume),
                Swap::Rebalance => region.map_or_else(|| pool.rebalance(), |it| it.rebalance()),
            }
        };
        for (number, region) in self.regions.all.iter().enumerate() {
            let is_asked = index.is_none_or(|index| index == number) && outcome.is_ok();
            let expected = match action {
                Swap::Pause if is_asked => true,
                Swap::Resume if is_asked => false,
                _ => were_paused[number],
            };
            assert!(region.is_paused() == expected || self.faulted && outcome.is_err());
        }
        match outcome {
            Err(Error::Backing(BackingError::Capturing)) => assert!(self.graphs.is_any_running()),
            Err(Error::HostFull { .. }) => assert!(self.faulted),
            // A graph keeps a registered page.
            Err(Error::Region(_)) => assert!(self.pool.stats().registered > 0),
            outcome => _ = self.expect(outcome),
        }
        let Regions { all, of_buffer, marks } = &mut self.regions;
        if let Swap::Pause = action {
            let is_lost = |region: usize| {
                all[region].options().discard && index.is_none_or(|it| it == region)
            };
            marks.retain(|address, _| !is_lost(of_buffer[address]));
        }
        self.check_marks();
    }

    fn check_marks(&self) {
        for buffer in self.usable() {
            let Some(value) = self.regions.marks.get(&buffer.address()) else { continue };
            for at in ends(buffer) {
                let mut found = [0];
                // SAFETY: the buffer is live, and not paused.
                assert!(unsafe { self.device.read(at, &mut found) }.is_err() || found == [*value]);
            }
        }
    }

    pub fn check_regions(&self) {
        let stats = self.pool.stats();
        for (number, region) in (1..).zip(&stats.regions) {
            let all = self.live.iter().map(|(buffer, _)| buffer).filter(|it| !it.is_empty());
            let own = all.filter(|buffer| self.regions.of_buffer[&buffer.address()] == number);
            assert_eq!(region.live, own.map(Buffer::len).sum::<usize>());
            assert!(region.live <= region.reserved + region.spilled + region.paused);
            assert!(region.is_paused || region.paused + region.backup == 0);
            assert!(!region.is_paused || region.reserved == 0 || self.has_faulted());
        }
    }
}
