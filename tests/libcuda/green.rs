//! Green contexts. Each has a default stream of its own, and its work outlives it. A new one gets
//! the handle of one that was destroyed.

use crate::machine::{Machine, context_of, device_of, require};

/// `CUdevResource`, whose contents nothing here needs.
type Resource = [u32; 36];

impl Machine {
    fn green_id(&self, green: usize) -> u64 {
        require(self.greens.contains_key(&green), "a green context that is destroyed");
        self.greens[&green]
    }

    /// The handle of the green context with this id, if it is one.
    pub fn green_with(&self, id: u64) -> Option<usize> {
        self.greens.iter().find(|(_, known)| **known == id).map(|(handle, _)| *handle)
    }

    /// The id of a live context, which is also the key of its default stream.
    pub fn context_id(&self, context: usize) -> u64 {
        let device = device_of(context);
        if context == context_of(device) { device as u64 } else { self.green_id(context) }
    }
}

driver_calls! { machine;
    fn cuDeviceGetDevResource(_device: i32, _resource: &mut Resource, _kind: i32) {
        require(machine.version >= 12040, "green contexts before CUDA 12.4");
        Ok(())
    }

    fn cuDevSmResourceSplitByCount(
        _parts: &mut Resource, count: &mut u32, _whole: &Resource, _rest: usize, _flags: u32,
        _least: u32
    ) {
        *count = 1;
        Ok(())
    }

    fn cuDevResourceGenerateDesc(description: &mut u64, _parts: &Resource, _count: u32) {
        *description = machine.addresses(1);
        Ok(())
    }

    fn cuGreenCtxCreate(green: &mut usize, _description: u64, device: i32, _flags: u32) {
        let mut handles = (1..).map(|slot| context_of(device as usize) + 8 * slot);
        *green = handles.find(|handle| !machine.greens.contains_key(handle)).unwrap();
        let id = machine.addresses(1) + machine.count_of("cuGreenCtxCreate");
        machine.greens.insert(*green, id);
        Ok(())
    }

    fn cuGreenCtxDestroy(green: usize) {
        require(machine.greens.remove(&green).is_some(), "no such green context");
        let has_events = machine.event_contexts.values().any(|context| *context == green);
        require(!has_events, "an event that goes with its green context");
        Ok(())
    }

    fn cuCtxFromGreenCtx(context: &mut usize, green: usize) {
        machine.green_id(green);
        *context = green;
        Ok(())
    }

    fn cuCtxGetId(context: usize, id: &mut u64) {
        *id = machine.context_id(context);
        Ok(())
    }

    fn cuGreenCtxStreamCreate(stream: &mut u64, green: usize, _flags: u32, _priority: i32) {
        *stream = machine.addresses(1);
        machine.add_stream(*stream, green, false);
        Ok(())
    }

    fn cuStreamGetGreenCtx(stream: u64, green: &mut usize) {
        let context = machine.stream_mut(stream).context;
        *green = machine.green_with(context).unwrap_or(0);
        Ok(())
    }

    fn cuGreenCtxRecordEvent(green: usize, event: u64) {
        let id = machine.green_id(green);
        machine.record_all(event, device_of(green), |stream| stream.context == id)
    }
}
