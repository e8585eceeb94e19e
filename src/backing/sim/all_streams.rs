//! The simulated device's calls on all streams at once.

use super::machine::breach;
use super::{Call, SimDevice, SimFence};
use crate::backing::{AllStreams, Result};

impl AllStreams<SimFence> for SimDevice {
    fn can_record_all(&self) -> bool {
        self.machine().devices[self.ordinal].options.context_fence
    }

    fn record_all(&self) -> Result<SimFence> {
        self.call(Call::RecordAll, |machine| {
            if !machine.devices[self.ordinal].options.context_fence {
                return breach!("a fence on all streams, which this driver does not have");
            }
            machine.captures.check_none()?;
            Ok(SimFence { device: self.clone(), step: machine.end_of_all(self.ordinal) })
        })
    }

    fn wait_for_all(&self) -> Result<()> {
        self.call(Call::WaitForDevices, |machine| {
            machine.captures.check_none()?;
            machine.wait_for_all(self.ordinal)
        })
    }
}
