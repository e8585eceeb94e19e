//! What a live buffer costs the host.

use crate::support::host_memory::{CASES, bytes_per_live_buffer};

#[test]
fn a_live_buffer_takes_at_most_200_bytes_of_host_memory() {
    for case in CASES {
        let bytes = bytes_per_live_buffer(case, 20_000).unwrap();
        assert!((64..=200).contains(&bytes), "{}: {bytes}", case.name);
    }
}
