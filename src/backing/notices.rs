//! The optional ability to say what the rest of the program does with the device.

use std::fmt;
use std::sync::Weak;

use super::Registration;
use crate::sync::{Arc, Mutex};

/// Something that any library in the process does, and that a pool has to know of. `S` is the
/// backing's [stream](super::Backing::Stream).
#[non_exhaustive]
pub enum Notice<'a, S> {
    /// A graph capture is about to begin. It is the last chance for the fences that it rules out.
    CaptureNear,
    /// A capture has begun. The same one may be reported twice.
    CaptureBegan {
        /// Its [number](super::Backing::capture_id).
        capture: u64,
        /// The [id](super::StreamInfo::id) of the stream that it began on.
        origin: u64,
    },
    /// A capture is about to end.
    CaptureEnding {
        /// Its number.
        capture: u64,
        /// What its graph may have built in as addresses, in ascending order.
        addresses: &'a [u64],
    },
    /// The capture with this number has ended, or failed for good.
    CaptureEnded(u64),
    /// The stream with this [id](super::StreamInfo::id) is about to be destroyed.
    StreamEnding(u64),
    /// A context is about to be reset.
    Reset {
        /// Whether a stream goes with it.
        ends: &'a dyn Fn(&S) -> bool,
        /// Whether it is this backing's, whose allocations then go too. Mapped chunks stay.
        is_own: bool,
    },
    /// Another library's call has found no memory. The listener gives up what it can spare, and
    /// calls this to have the call made again.
    NoRoom(&'a dyn Fn()),
    /// Another library asks which allocation an address lies in, and may rely on the answer.
    Registering {
        /// Any address.
        address: u64,
        /// For the listener that has a page there to call.
        answer: &'a dyn Fn(Arc<Registration>),
    },
}

/// Hears [notices](Notice), on the thread that causes them.
pub trait Listener<S>: Send + Sync {
    /// It may call the backing.
    fn hear(&self, notice: &Notice<'_, S>);
}

/// With these calls a capture needs no scope, and a stream need not be retired.
pub trait Notices<S>: Send + Sync {
    /// Reports the running captures to `listener`, and then every notice for as long as it lives.
    /// Listeners hear a notice in the order in which they came.
    fn subscribe(&self, listener: Weak<dyn Listener<S>>);

    /// Calls `on_gone` once the graph of this capture, its copies and their launches are all gone,
    /// or at once if the capture has ended. If that cannot be known, it leaks `on_gone`.
    ///
    /// `on_gone` runs on any thread. It must neither block nor call the backing.
    fn tie(&self, capture: u64, on_gone: Box<dyn FnOnce() + Send>);

    /// Tells the listeners of this device's memory, all but `asker`, that there is
    /// [no room](Notice::NoRoom).
    fn ask_for_room(&self, asker: &dyn Listener<S>);

    /// Waits for the launches of graphs that have been destroyed, and for their `on_gone`.
    fn settle_graphs(&self) -> Result<(), super::BackingError>;

    /// Waits a moment for any `on_gone` that is due already, where those can come late.
    fn await_late_graphs(&self) {}
}

impl<S> fmt::Debug for Notice<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CaptureNear => write!(f, "CaptureNear"),
            Self::CaptureBegan { capture, origin } => {
                write!(f, "CaptureBegan({capture}, {origin})")
            }
            Self::CaptureEnding { capture, .. } => write!(f, "CaptureEnding({capture})"),
            Self::CaptureEnded(capture) => write!(f, "CaptureEnded({capture})"),
            Self::StreamEnding(id) => write!(f, "StreamEnding({id})"),
            Self::Reset { is_own, .. } => write!(f, "Reset {{ is_own: {is_own} }}"),
            Self::NoRoom(_) => write!(f, "NoRoom"),
            Self::Registering { address, .. } => write!(f, "Registering({address:#x})"),
        }
    }
}

/// The listeners of one backing.
#[derive_where::derive_where(Debug, Default)]
pub(crate) struct Listeners<S>(Mutex<Vec<Weak<dyn Listener<S>>>>);

impl<S> Listeners<S> {
    /// `running` gives the number and the origin of each running capture. It is asked under the
    /// lock, so the end of one of those cannot be reported before its beginning.
    pub fn add(&self, listener: Weak<dyn Listener<S>>, running: impl FnOnce() -> Vec<(u64, u64)>) {
        let Some(live) = listener.upgrade() else { return };
        let mut all = self.0.lock();
        for (capture, origin) in running() {
            live.hear(&Notice::CaptureBegan { capture, origin });
        }
        all.retain(|earlier| earlier.strong_count() > 0);
        all.push(listener);
    }

    /// A copy, so that no lock is held while they listen.
    pub fn all(&self) -> Vec<Arc<dyn Listener<S>>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn ask_for_room(&self, asker: &dyn Listener<S>) {
        let others = self.all().into_iter().filter(|it| !std::ptr::addr_eq(&**it, asker));
        others.for_each(|listener| listener.hear(&Notice::NoRoom(&|| ())));
    }

    pub fn tell(&self, notice: &Notice<'_, S>) {
        self.all().iter().for_each(|listener| listener.hear(notice));
    }
}
