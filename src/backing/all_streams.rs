//! The optional ability to cover the work of every stream, even those that no pool knows.

use crate::backing::BackingError;

/// Calls on all the streams that could use a backing's memory, past and present. A pool needs them
/// for [`undeclared_use`](crate::Config::undeclared_use), and uses them for streams that can vanish.
///
/// Like a backing's other calls they must break no graph capture. One that would, or that might
/// while a capture is [expected](super::Backing::expect_capture), answers
/// [`BackingError::Capturing`].
pub trait AllStreams<F>: Send + Sync {
    /// Whether [`record_all`](Self::record_all) works. The answer must not change.
    fn can_record_all(&self) -> bool;

    /// A fence behind all the work queued so far. It holds no stream back.
    fn record_all(&self) -> Result<F, BackingError>;

    /// Blocks until all the work queued so far is done.
    fn wait_for_all(&self) -> Result<(), BackingError>;
}
