//! What other allocators record, as traces.

mod history;
mod rmm;
mod snapshot;

pub(super) use self::rmm::{Layout, rmm_log};
pub(super) use self::snapshot::{json_snapshot, pickled_snapshot};

/// As in `1 buffer` and `2 buffers`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
