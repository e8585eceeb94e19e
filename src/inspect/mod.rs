//! The settings that watch a pool's buffers: `track_buffers`, `debug_memory` and `record`.

mod guards;
mod recorder;
mod tracker;

pub(crate) use self::guards::Guards;
pub(crate) use self::recorder::Recording;
pub(crate) use self::tracker::{Caller, Tracker};
