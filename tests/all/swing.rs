//! Sweeps that learn how long a step is.

use crate::support::{Bench, GIB, KIB, MIB};

const PERIOD: usize = 100;

/// Makes as many small allocations as this many sweep periods have.
fn pass(bench: &Bench, periods: usize) {
    for _ in 0..periods * PERIOD {
        bench.main.touch(4 * KIB);
        bench.device.synchronize();
    }
}

/// Runs a test on a pool whose steps of six periods have each ended with a GiB.
fn after_long_steps(test: impl Fn(&Bench)) {
    Bench::for_each_source(&format!("sweep_period={PERIOD}, max_waste=none"), |bench| {
        for _ in 0..4 {
            pass(&bench, 6);
            bench.main.touch(GIB);
        }
        test(&bench);
    });
}

fn periods_until(bench: &Bench, reserved: usize) -> usize {
    let is_drained = |_: &usize| {
        pass(bench, 1);
        bench.reserved() <= reserved
    };
    (1..200).find(is_drained).unwrap()
}

#[test]
fn memory_that_was_wanted_again_stays_from_then_on() {
    after_long_steps(|bench| {
        let taken = bench.usage().driver_allocations;
        for _ in 0..40 {
            pass(bench, 6);
            bench.main.touch(GIB);
        }
        assert_eq!(bench.usage().driver_allocations, taken);
    });
}

#[test]
fn a_buffer_that_is_never_wanted_again_drains_as_soon_as_ever() {
    after_long_steps(|bench| {
        drop([bench.main.take(GIB), bench.main.take(3 * GIB)]);
        assert!(periods_until(bench, GIB + 256 * MIB) <= 3);
        assert!(bench.reserved() > GIB - 256 * MIB);
    });
}

#[test]
fn what_the_steps_needed_drains_within_a_few_steps_once_they_stop() {
    after_long_steps(|bench| assert!(periods_until(bench, 4 * MIB) <= 6 * 6));
}

#[test]
fn sweeps_by_time_or_on_demand_are_no_more_patient() {
    // The first finds the memory used.
    after_long_steps(|bench| assert!(bench.sweeps_until_release() <= 1 + 5));
}

#[test]
fn memory_that_comes_back_only_much_later_teaches_nothing() {
    Bench::for_each_source(&format!("sweep_period={PERIOD}"), |bench| {
        for _ in 0..3 {
            bench.main.touch(GIB);
            assert!(periods_until(&bench, 4 * MIB) <= 3);
            pass(&bench, 40);
        }
    });
}
