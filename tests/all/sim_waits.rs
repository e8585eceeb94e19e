//! The simulated device's calls on all streams, its bounded waits and its stalls.

use std::time::Duration;

use pagepool::backing::sim::{Call, SimDevice, SimOptions, SimStream};
use pagepool::backing::{AllStreams, HostMemory};
use pagepool::{Backing, BackingError, MemoryKind};

use crate::support::{KIB, device_with};

fn busy_stream(device: &SimDevice) -> SimStream {
    let stream = device.new_stream();
    stream.write(0, 0).unwrap();
    stream
}

fn is_idle(device: &SimDevice, stream: &SimStream) -> bool {
    device.has_passed(&device.record(stream).unwrap()).unwrap()
}

fn is_breach<T>(outcome: Result<T, BackingError>, rule: &str) -> bool {
    matches!(outcome, Err(BackingError::Failed(text)) if text.contains(rule))
}

#[test]
fn a_fence_on_all_streams_covers_destroyed_streams_but_no_later_work() {
    let device = SimDevice::default();
    let address = device.allocate(KIB).unwrap();
    let (gone, waiter) = (device.new_stream(), device.new_stream());
    gone.write(address, KIB).unwrap();
    gone.destroy();
    let (fence, later) = (device.record_all().unwrap(), busy_stream(&device));
    assert!(!device.has_passed(&fence).unwrap() && is_idle(&device, &waiter));

    device.stream_wait(&waiter, &fence).unwrap();
    waiter.write(address, KIB).unwrap();
    device.host_wait(&fence).unwrap();
    assert!(!is_idle(&device, &later) && !is_idle(&device, &waiter));
    device.wait_for_all().unwrap();
    assert!(is_idle(&device, &later) && is_idle(&device, &waiter));
    assert_eq!([Call::RecordAll, Call::WaitForDevices].map(|call| device.calls(call)), [1, 1]);
}

#[test]
fn all_streams_are_those_that_can_reach_the_memory() {
    for (memory, reaches) in [(MemoryKind::Device, false), (MemoryKind::Pinned, true)] {
        let owner = device_with(|options| options.memory = memory);
        let other = owner.add_device(&SimOptions::default());
        let stream = busy_stream(&other);
        assert_eq!(owner.has_passed(&owner.record_all().unwrap()), Ok(!reaches));
        owner.wait_for_all().unwrap();
        assert_eq!(is_idle(&other, &stream), reaches);
    }
}

#[test]
fn a_capture_rules_out_a_fence_on_all_streams_but_not_a_wait() {
    let device = SimDevice::default();
    let stream = device.new_stream();
    let both = || [device.record_all().map(drop), device.wait_for_all()];
    device.expect_capture(&stream, true);
    assert_eq!(both(), [Err(BackingError::Capturing), Ok(())]);
    device.expect_capture(&stream, false);
    stream.begin_capture().unwrap();
    assert_eq!(both(), [Err(BackingError::Capturing), Ok(())]);
    stream.end_capture().unwrap();
    assert_eq!((both(), device.breaches().len()), ([Ok(()), Ok(())], 0));
}

#[test]
fn an_older_driver_can_wait_for_all_streams_but_not_record_on_them() {
    let device = device_with(|options| options.context_fence = false);
    let (all, stream) = (device.all_streams().unwrap(), busy_stream(&device));
    assert!(!all.can_record_all() && is_breach(all.record_all(), "does not have"));
    all.wait_for_all().unwrap();
    assert!(is_idle(&device, &stream) && device.breaches().len() == 1);
}

#[test]
fn a_bounded_wait_gives_up_on_stalled_work_only() {
    let device = SimDevice::default();
    let (stream, behind) = (busy_stream(&device), device.new_stream());
    let (before, stall) = (device.record(&stream).unwrap(), stream.stall());
    behind.wait_for(&stream).unwrap();
    let after = [device.record(&stream), device.record(&behind), device.record_all()];
    let after = after.map(Result::unwrap);
    let wait = |fence| device.host_wait_within(fence, Duration::MAX).unwrap();
    assert_eq!(after.each_ref().map(wait), [None; 3]);
    assert_eq!(wait(&before), Some(Duration::ZERO));
    drop(stall);
    assert_eq!(after.each_ref().map(wait), [Some(Duration::ZERO); 3]);
    assert!(is_idle(&device, &behind));
    assert_eq!((device.calls(Call::HostWait), device.breaches()), (7, vec![]));
}

#[test]
fn an_unbounded_wait_for_stalled_work_is_a_deadlock_that_changes_nothing() {
    let device = SimDevice::default();
    let address = device.allocate(KIB).unwrap();
    let (stream, other) = (device.new_stream(), busy_stream(&device));
    let _stall = stream.stall();
    let waits = [
        device.host_wait(&device.record(&stream).unwrap()),
        device.wait_for_all(),
        device.wait_for_devices(),
        // SAFETY: the simulated device has no memory to misuse.
        unsafe { device.free(address, KIB) },
    ];
    assert!(waits.into_iter().all(|outcome| is_breach(outcome, "deadlock")));
    assert!(device.breaches().len() == 4 && device.used_bytes() > 0 && !is_idle(&device, &other));
    device.synchronize();
    assert!(is_idle(&device, &other) && !is_idle(&device, &stream));
}

#[test]
fn a_send_may_wait_for_a_later_receive_unless_that_is_behind_it() {
    let device = SimDevice::default();
    let address = device.allocate(KIB).unwrap();
    let (sender, receiver) = (device.new_stream(), device.new_stream());
    let send = sender.stall();
    receiver.write(address, KIB).unwrap();
    send.end_after(&receiver).unwrap();
    sender.write(address, KIB).unwrap();
    sender.synchronize();
    assert!(is_idle(&device, &receiver));

    let send = sender.stall();
    receiver.wait_for(&sender).unwrap();
    assert!(is_breach(send.end_after(&receiver), "deadlock"));
    assert_eq!((device.wait_for_all(), device.breaches().len()), (Ok(()), 1));
}

#[test]
fn a_stall_refuses_streams_that_are_destroyed_capturing_or_foreign() {
    let device = SimDevice::default();
    let [stream, gone, capturing] = [(); 3].map(|()| device.new_stream());
    gone.destroy();
    capturing.begin_capture().unwrap();
    let _refused = [gone.stall(), capturing.stall()];
    let foreign = SimDevice::default().new_stream();
    for (other, rule) in [(&gone, "destroyed"), (&capturing, "capturing"), (&foreign, "machine")] {
        assert!(is_breach(stream.stall().end_after(other), rule));
    }
    capturing.end_capture().unwrap();
    assert_eq!((device.wait_for_all(), device.breaches().len()), (Ok(()), 5));
}
