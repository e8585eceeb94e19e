//! The readers of traces, snapshots, logs and settings, and what a pool does with the result.

use crate::backing::sim::SimDevice;
use crate::size::{GIB, MIB};
use crate::trace::{Replay, ReplayError, Trace, TraceError};
use crate::{Config, Error, Pool};

/// A trace is refused with its name, or replays until it is done or out of memory.
pub fn trace(bytes: &[u8]) {
    replay(Trace::read("input", bytes));
}

/// As [`trace`], for the busiest device of a snapshot or a profiler trace, and for a chosen one.
pub fn snapshot(bytes: &[u8]) {
    // Whatever is not JSON goes to the reader of pickles.
    let start: &[u8] = if bytes.starts_with(b"{") { b"" } else { b"\x80\x04" };
    let bytes = [start, bytes].concat();
    for device in [None, Some(1)] {
        replay(Trace::read_device("input", &bytes[..], device));
    }
}

/// As [`trace`], and a log reads the same as UTF-16 with Windows line ends.
pub fn rmm_log(bytes: &[u8]) {
    let read = Trace::read("input", bytes);
    // With longer line ends, its header must still lie near enough to the start.
    if let Ok(text) = str::from_utf8(bytes)
        && text.starts_with("Thread,Time,Action,")
        && !text.contains('\r')
        && text.len() < 10_000
    {
        let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let saved: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(Trace::read("input", &saved[..]), read);
    }
    replay(read);
}

fn replay(read: Result<Trace, TraceError>) {
    let trace = match read {
        Ok(trace) => trace,
        Err(error) => return assert!(error.to_string().starts_with("input:")),
    };
    for preset in ["default", "exclusive_pages"] {
        let (device, config) = (SimDevice::new(GIB), Config::preset(preset).unwrap());
        match Replay::new(&trace, &config).verify(true).on_sim(&device) {
            Ok(_) | Err(ReplayError::Allocation { error: Error::OutOfMemory(_), .. }) => {}
            Err(error) => panic!("{error}"),
        }
        assert_eq!((device.used_bytes(), device.breaches()), (0, vec![]));
    }
}

/// Settings are refused and change nothing, or survive being written out and make a working pool.
pub fn config(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for apply in [Config::apply_toml, Config::apply_list] {
        let mut config = Config::default();
        if let Err(error) = apply(&mut config, &text) {
            assert!(config == Config::default() && !error.to_string().is_empty());
            continue;
        }
        let mut again = Config::default();
        again.apply_toml(&config.to_toml()).unwrap();
        assert_eq!(again, config);

        // Random input must not name files.
        config.record = None;
        let device = SimDevice::new(8 * GIB);
        let pool = Pool::new(device.clone(), &config).unwrap();
        let stream = pool.stream(device.new_stream()).unwrap();
        let buffers = [1, 70_000, 30 * MIB].map(|bytes| match pool.allocate(bytes, &stream) {
            Err(Error::OutOfMemory(_)) => None,
            other => Some(other.unwrap()),
        });
        drop((buffers, stream, pool));
        assert_eq!((device.used_bytes(), device.breaches()), (0, vec![]));
    }
}
