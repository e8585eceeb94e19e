//! The `tracing` events of some code.

use std::sync::{Arc, Mutex};

use tracing::{Event, Level, Metadata, Subscriber, span};

/// The level of each event that `action` emits on this thread.
pub fn during(action: impl FnOnce()) -> Vec<Level> {
    let levels = Levels::default();
    // With one subscriber only, `tracing` lets other threads mark a shared call site as unwanted.
    let _second = tracing::Dispatch::new(Levels::default());
    tracing::subscriber::with_default(levels.clone(), action);
    levels.0.lock().unwrap().clone()
}

#[derive(Clone, Default)]
struct Levels(Arc<Mutex<Vec<Level>>>);

impl Subscriber for Levels {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, event: &Event<'_>) {
        self.0.lock().unwrap().push(*event.metadata().level());
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
