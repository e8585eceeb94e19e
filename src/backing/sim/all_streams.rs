//! The simulated device's calls on all streams at once.

use super::machine::breach;
use super::{Call, SimDevice, SimFence};
use crate::backing::{AllStreams, Result};

impl AllStreams<SimFence> for SimDevice {
    fn can_record_all(&self) -> bool {
        self.options.context_fence
    }

    fn record_all(&self) -> Result<SimFence> {
        self.call(Call::RecordAll, |machine| {
            if !self.options.context_fence {
                return breach!("a fence on all streams, which this driver does not have");
            }
            machine.captures.check_none()?;
            Ok(self.fence(machine.end_of_all(self.ordinal)))
        })
    }

    fn wait_for_all(&self) -> Result<()> {
        self.call(Call::WaitForDevices, |machine| machine.wait_for_all(self.ordinal))
    }
}
