//! What the fuzz targets and the property tests run. Each function takes any bytes, and panics if
//! it finds a bug. No ordinary build has this module.
//!
//! The targets are far faster with `-s none --no-trace-compares`, and `program` also with
//! `-max_len=600` after the `--`. For more random programs than `cargo test` tries, run
//! `PROPTEST_CASES=50000 PROPTEST_RNG_SEED=7 cargo test --lib any_program`.

mod graphs;
mod model;
mod parsers;
mod program;
mod regions;
#[cfg(target_os = "linux")]
mod socket;

pub use self::model::program;
pub use self::parsers::{config, rmm_log, snapshot, trace};
#[cfg(target_os = "linux")]
pub use self::socket::socket;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// The same cases every time, unless `PROPTEST_RNG_SEED` asks for others.
    fn seeded() -> ProptestConfig {
        let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
        if config.rng_seed == RngSeed::Random {
            config.rng_seed = RngSeed::Fixed(1);
        }
        config
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_program_keeps_its_memory_apart_and_accounted_for(
            bytes in prop::collection::vec(any::<u8>(), 0..2000),
        ) {
            super::program(&bytes);
        }

        #[cfg(target_os = "linux")]
        #[test]
        fn any_change_to_what_a_socket_carries_is_refused_or_sound(
            name in prop::sample::select(&["ticket", "requests", "layout"]),
            changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        ) {
            let mut bytes = std::fs::read(format!("tests/inputs/socket/{name}")).unwrap();
            changes.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
            super::socket(&bytes);
        }
    }

    #[test]
    fn the_inputs_that_fuzzing_starts_from_or_has_found_pass() {
        let targets =
            [super::program, super::trace, super::snapshot, super::rmm_log, super::config];
        let names = ["program", "trace", "snapshot", "rmm_log", "config"];
        for (name, run) in names.into_iter().zip(targets) {
            let files = std::fs::read_dir(format!("tests/inputs/{name}")).unwrap();
            let paths = files.map(|file| file.unwrap().path());
            let paths = paths.inspect(|path| println!("{}", path.display()));
            assert_ne!(paths.map(|path| run(&std::fs::read(path).unwrap())).count(), 0);
        }
    }
}
