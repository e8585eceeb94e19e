//! What the simulated device tells its pools of captures, graphs and streams.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Weak;

use super::machine::Machine;
use super::queues::Step;
use super::{Call, SimDevice, SimStream};
use crate::backing::{Listener, Notice, Notices, Registration, Result};
use crate::sync::Arc;

/// The graphs that something is tied to, by the number of their capture.
#[derive(Default)]
pub(super) struct Ties(BTreeMap<u64, Tied>);

#[derive(Default)]
struct Tied {
    on_gone: Vec<Box<dyn FnOnce() + Send>>,
    launches: Vec<Step>,
    is_destroyed: bool,
}

impl Ties {
    pub fn note_launch(&mut self, capture: u64, end: Step) {
        self.0.get_mut(&capture).into_iter().for_each(|tied| tied.launches.push(end));
    }
}

/// Shared by the clones of a graph.
#[derive(Debug)]
pub(super) struct GraphLife {
    device: SimDevice,
    pub capture: u64,
}

impl GraphLife {
    pub fn new(device: &SimDevice, capture: u64) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), capture })
    }
}

impl Drop for GraphLife {
    fn drop(&mut self) {
        self.device.with_machine(|machine| {
            machine.ties.0.get_mut(&self.capture).map(|tied| tied.is_destroyed = true)
        });
        self.device.report_gone_graphs();
    }
}

impl SimDevice {
    /// Asks which allocation `address` lies in, as a transport library asks the driver. That
    /// registers the page, if a pool has one there.
    pub fn register(&self, address: u64) -> Option<Arc<Registration>> {
        let found = Cell::new(None);
        self.tell(&Notice::Registering { address, answer: &|page| found.set(Some(page)) });
        found.take()
    }

    pub(super) fn tell(&self, notice: &Notice<'_, SimStream>) {
        if self.machine.check_process().is_ok() {
            self.machine.listeners.tell(notice);
        }
    }

    /// Reports the destroyed graphs whose launches have finished.
    pub(super) fn report_gone_graphs(&self) {
        let gone: Vec<_> = self.with_machine(|Machine { ties, queues, .. }| {
            let is_gone = |_: &u64, tied: &mut Tied| {
                tied.is_destroyed && tied.launches.iter().all(|end| queues.is_done(*end))
            };
            ties.0.extract_if(.., is_gone).flat_map(|(_, tied)| tied.on_gone).collect()
        });
        gone.into_iter().for_each(|on_gone| on_gone());
    }
}

impl Notices<SimStream> for SimDevice {
    fn subscribe(&self, listener: Weak<dyn Listener<SimStream>>) {
        if self.machine.check_process().is_ok() {
            self.machine.listeners.add(listener, || self.with_machine(|all| all.captures.all()));
        }
    }

    fn tie(&self, capture: u64, on_gone: Box<dyn FnOnce() + Send>) {
        let Ok(mut machine) = self.machine() else { return std::mem::forget(on_gone) };
        if machine.captures.is_running(capture) {
            return machine.ties.0.entry(capture).or_default().on_gone.push(on_gone);
        }
        drop(machine);
        on_gone();
    }

    fn ask_for_room(&self, asker: &dyn Listener<SimStream>) {
        if self.machine.check_process().is_ok() {
            self.machine.listeners.ask_for_room(asker);
        }
    }

    fn settle_graphs(&self) -> Result<()> {
        self.call(Call::HostWait, |Machine { ties, queues, .. }| {
            let destroyed = ties.0.values().filter(|tied| tied.is_destroyed);
            destroyed.flat_map(|tied| &tied.launches).try_for_each(|&end| {
                queues.stalls.check_host_wait(end).map(|()| queues.finish(end))
            })
        })?;
        self.report_gone_graphs();
        Ok(())
    }
}
