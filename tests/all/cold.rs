//! Cold memory, which goes to the host in place of the rest.

use pagepool::backing::sim::{Call, Fault, SimDevice};
use pagepool::{Backing, Buffer, Region, RegionOptions};

use crate::support::{Bench, GIB, MIB, fill, holds, pause};

/// 600 MiB of cold state on a device of 1 GiB.
struct Job {
    bench: Bench,
    region: Region<SimDevice>,
    state: Vec<Buffer<SimDevice>>,
}

impl Job {
    fn new(settings: &str) -> Self {
        Self::on(SimDevice::new(GIB), settings)
    }

    fn on(device: SimDevice, settings: &str) -> Self {
        let bench = Bench::on(device, settings);
        let (region, lane) = bench.region("state", RegionOptions::default().cold(true));
        let state: Vec<_> = (0..12).map(|_| lane.take(50 * MIB)).collect();
        state.iter().zip(1..).for_each(|(buffer, value)| fill(&bench.pool, buffer, value));
        Self { bench, region, state }
    }

    /// Gives the requests that spilled.
    fn step(&self, hot_mib: usize) -> u64 {
        let before = self.bench.pool.stats().spills;
        drop((0..hot_mib / 20).map(|_| self.bench.main.take(20 * MIB)).collect::<Vec<_>>());
        self.state
            .iter()
            .for_each(|it| self.bench.main.queue.read(it.address(), it.len()).unwrap());
        self.rebalance().unwrap();
        self.bench.pool.stats().spills - before
    }

    fn rebalance(&self) -> pagepool::Result<()> {
        // SAFETY: there is one thread.
        unsafe { self.bench.pool.rebalance() }
    }

    fn cold_on_host(&self) -> usize {
        self.bench.pool.stats().regions[0].spilled / MIB
    }

    fn is_whole(&self) -> bool {
        self.state.iter().zip(1..).all(|(buffer, value)| holds(&self.bench.pool, buffer, value))
    }
}

#[test]
fn after_one_step_that_spills_as_much_is_cold_on_the_host_as_the_device_lacks() {
    for job in [Job::new("spill=1GiB"), Job::on(SimDevice::default(), "limit=1GiB, spill=1GiB")] {
        assert_eq!((job.step(400), job.cold_on_host()), (0, 0));
        assert!(job.step(600) > 0);
        let (on_host, copies) = (job.cold_on_host(), job.bench.device.calls(Call::Save));
        assert!((176..220).contains(&on_host), "{on_host}");
        assert!((0..50).all(|_| job.step(600) == 0) && job.is_whole());
        assert_eq!(job.bench.device.calls(Call::Save), copies);
        assert_eq!(job.bench.device.host_bytes(), on_host * MIB);
    }
}

#[test]
fn it_comes_back_when_the_program_has_long_needed_less() {
    let job = Job::new("spill=1GiB");
    job.step(600);
    let steps = (1..100).find(|_| job.step(200) == 0 && job.cold_on_host() == 0);
    assert_eq!((steps, job.bench.device.host_bytes()), (Some(32), 0));
    assert!(job.is_whole());
}

#[test]
fn it_comes_back_at_once_when_another_user_leaves_the_device() {
    let job = Job::new("spill=1GiB");
    let theirs = job.bench.device.allocate(300 * MIB).unwrap();
    job.step(300);
    assert!(job.step(300) == 0 && job.cold_on_host() > 170);
    // SAFETY: it is that allocation, which nothing has used.
    unsafe { job.bench.device.free(theirs, 300 * MIB) }.unwrap();
    assert_eq!((job.step(300), job.cold_on_host()), (0, 0));
}

#[test]
fn hot_buffers_that_have_spilled_trade_places_with_it() {
    let job = Job::new("spill=1GiB");
    let weights = job.bench.main.take(700 * MIB);
    fill(&job.bench.pool, &weights, 77);
    let hot_on_host = || job.bench.pool.stats().spilled.now / MIB - job.cold_on_host();
    // SAFETY: there is one thread.
    unsafe { job.region.rebalance() }.unwrap();
    assert!(hot_on_host() >= 276 && job.cold_on_host() >= 276);
    job.rebalance().unwrap();
    assert_eq!(hot_on_host(), 0);
    assert!(job.is_whole() && holds(&job.bench.pool, &weights, 77));
}

#[test]
fn it_keeps_within_spill_and_leaves_registered_buffers_alone() {
    let job = Job::new("spill=400MiB");
    let _pages: Vec<_> =
        job.state[2..].iter().map(|it| job.bench.device.register(it.address())).collect();
    job.step(760);
    assert!((60..=100).contains(&job.cold_on_host()), "{}", job.cold_on_host());
    assert!(job.bench.pool.stats().spilled.peak <= 400 * MIB);
}

#[test]
fn without_spill_nothing_moves_or_waits() {
    let job = Job::new("");
    let waits = job.bench.waits();
    job.step(400);
    assert_eq!((job.cold_on_host(), job.bench.waits()), (0, waits));
}

#[test]
fn a_failed_call_leaves_it_usable_and_whole() {
    for call in 0..400 {
        let job = Job::new("spill=1GiB");
        job.bench.main.touch(600 * MIB);
        job.bench.device.inject(Fault::on_any_call().after(call));
        let outcome = job.rebalance();
        job.bench.device.clear_faults();
        assert!(!job.region.is_paused() && job.is_whole(), "{outcome:?} at call {call}");
        job.step(600);
        assert!(job.step(600) == 0 && job.is_whole());
    }
}

#[test]
fn failures_that_leave_it_paused_lose_nothing_in_later_pauses_and_resumes() {
    for (call, strikes) in [Call::Restore, Call::Map].into_iter().flat_map(|it| [(it, 2), (it, 3)])
    {
        for pauses_again in [false, true] {
            let job = Job::new("spill=1GiB");
            job.bench.main.touch(600 * MIB);
            job.bench.device.inject(Fault::on(call).times(strikes));
            assert!(job.rebalance().is_err() && job.region.is_paused());
            if pauses_again && pause(&job.region).is_ok() {
                assert_eq!(job.bench.pool.stats().regions[0].reserved, 0);
            }
            job.region.resume().or_else(|_| job.region.resume()).unwrap();
            assert!(job.is_whole());
        }
    }
}
