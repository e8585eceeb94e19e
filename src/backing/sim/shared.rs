//! The lock around a simulated machine, which a forked child must leave alone.

use super::SimStream;
use super::machine::Machine;
use crate::backing::{BackingError, Listeners, Result};
use crate::sync::{Mutex, MutexGuard, Process};

/// At a fork another thread may hold the lock, halfway through a change. That thread does not come
/// along, so the child neither locks the machine nor drops it.
pub(super) struct SharedMachine {
    process: Process,
    machine: Mutex<Machine>,
    pub listeners: Listeners<SimStream>,
}

impl SharedMachine {
    pub fn new() -> Self {
        Self {
            process: Process::current(),
            machine: Mutex::default(),
            listeners: Listeners::default(),
        }
    }

    pub fn check_process(&self) -> Result<()> {
        if self.process.is_ancestor() { Err(BackingError::forked()) } else { Ok(()) }
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, Machine>> {
        self.check_process().map(|()| self.machine.lock())
    }
}

impl Drop for SharedMachine {
    fn drop(&mut self) {
        if self.process.is_ancestor() {
            std::mem::forget(std::mem::take(&mut self.machine));
            std::mem::forget(std::mem::take(&mut self.listeners));
        }
    }
}
