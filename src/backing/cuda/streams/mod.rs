//! Streams, the fences that are recorded on them, and the contexts that they may belong to.

pub mod events;
pub mod fence;
pub mod green;
pub mod own_stream;
pub mod peers;
pub mod queue;
pub mod recorder;
