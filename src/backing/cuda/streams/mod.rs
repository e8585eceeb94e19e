//! Streams, the fences that are recorded on them, and the contexts that they may belong to.

pub mod fence;
pub mod own_stream;
pub mod peers;
pub mod queue;
