//! What a pool may ask of the layer that sees the driver's calls.

use std::sync::Weak;

use super::{backings, ties};
use crate::backing::cuda::driver::running;
use crate::backing::cuda::{Cuda, CudaQueue};
use crate::backing::{AllStreams, Listener, Notices, Result};

impl Notices<CudaQueue> for Cuda {
    fn subscribe(&self, listener: Weak<dyn Listener<CudaQueue>>) {
        let running = || running::all().iter().map(|seen| (seen.id, seen.origin)).collect();
        self.0.listeners.add(listener, running);
    }

    fn tie(&self, capture: u64, on_gone: Box<dyn FnOnce() + Send>) {
        ties::tie(capture, on_gone);
    }

    fn ask_for_room(&self, asker: &dyn Listener<CudaQueue>) {
        let place = |backing: &Self| (backing.context().cu_device(), backing.0.properties.kind);
        let alike = backings().into_iter().filter(|other| place(other) == place(self));
        alike.for_each(|backing| backing.0.listeners.ask_for_room(asker));
    }

    fn settle_graphs(&self) -> Result<()> {
        self.wait_for_all().map(|()| ties::await_reports())
    }

    fn await_late_graphs(&self) {
        ties::await_reports();
    }
}
