//! Calls that fail on purpose.

use crate::backing::BackingError;

/// A driver call, named after its method of [`Backing`](crate::Backing) or of one of the
/// optional traits beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant is its method's name")]
pub enum Call {
    FreeBytes,
    Allocate,
    Free,
    Record,
    HasPassed,
    StreamWait,
    HostWait,
    ReserveAddresses,
    ReleaseAddresses,
    CreateChunk,
    ReleaseChunk,
    Map,
    Unmap,
    AllocateOn,
    FreeOn,
    ReleaseFreed,
    Copy,
    Prefetch,
    Advise,
    WaitForDevices,
    CaptureId,
    Fill,
    Read,
    RecordAll,
    CreateHostChunk,
    CreateBackup,
    Save,
    Restore,
}

/// A failure for [`SimDevice::inject`](super::SimDevice::inject). Unless changed, it strikes the
/// next matching call, once.
///
/// ```
/// use pagepool::{BackingError, backing::sim::{Call, Fault}};
///
/// let third_allocation = Fault::on(Call::Allocate).after(2).with(BackingError::OutOfMemory);
/// let lost_device = Fault::on_any_call().times(u64::MAX);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Fault {
    call: Option<Call>,
    spared: u64,
    strikes: u64,
    error: Option<BackingError>,
}

impl Fault {
    /// Matches every kind of call.
    pub fn on_any_call() -> Self {
        Self { call: None, spared: 0, strikes: 1, error: None }
    }

    /// Matches one kind of call.
    pub fn on(call: Call) -> Self {
        Self { call: Some(call), ..Self::on_any_call() }
    }

    /// Lets this many matching calls through first.
    pub fn after(self, calls: u64) -> Self {
        Self { spared: calls, ..self }
    }

    /// Strikes this many matching calls in a row.
    pub fn times(self, calls: u64) -> Self {
        Self { strikes: calls, ..self }
    }

    /// Fails with this error, instead of a [`BackingError::Failed`] that names the call. After a
    /// [`BackingError::Lost`] every later call fails too.
    pub fn with(self, error: BackingError) -> Self {
        Self { error: Some(error), ..self }
    }

    pub(super) fn strike(&mut self, call: Call) -> Option<BackingError> {
        if self.strikes == 0 || self.call.is_some_and(|only| only != call) {
            return None;
        }
        if self.spared > 0 {
            self.spared -= 1;
            return None;
        }
        self.strikes -= 1;
        let named = || BackingError::Failed(format!("{call:?} failed: injected fault"));
        Some(self.error.clone().unwrap_or_else(named))
    }
}
