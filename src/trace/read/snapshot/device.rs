//! Chooses one of a snapshot's devices, and takes what the snapshot says about it.

use super::tree::{Tree, Value};
use super::words::Word;
use crate::trace::read::foreign::with_formats;
use crate::trace::read::history::Allocation;
use crate::trace::read::pytorch::{DeviceUse, choose_device};
use crate::trace::read::room::try_push;

pub(super) const HOW_TO_RECORD: &str = "call torch.cuda.memory._record_memory_history() before \
    the work, and torch.cuda.memory._dump_snapshot(FILE) after it, while it is still recording";

#[derive(Clone, Copy)]
pub(super) enum Action {
    Allocate(Allocation),
    RequestFree(Allocation),
    CompleteFree(Allocation),
    Reserve(u64),
    Release(u64),
    Fail,
    TakeSnapshot,
    /// An action that we do not know, as a later PyTorch may write.
    Unknown,
}

pub(super) struct HistoryEntry {
    pub action: Action,
    pub microseconds: Option<u64>,
}

#[derive(Default)]
pub(super) struct DeviceHistory {
    pub number: usize,
    /// The oldest first: PyTorch puts a ring buffer that has wrapped back in order.
    pub entries: Vec<HistoryEntry>,
    /// When each of an optimiser's steps ended, in microseconds and in order.
    pub step_ends: Vec<u64>,
    /// The buffers that PyTorch had not taken back when the snapshot was made.
    pub active: Vec<Allocation>,
    /// How many of the active buffers were already freed, and waiting for another stream.
    pub pending_frees: usize,
    /// The bytes reserved when the snapshot was made; `None` if it lists no segments.
    pub reserved: Option<u128>,
    /// What the user should know about the other devices.
    pub notes: Vec<String>,
}

impl DeviceHistory {
    pub fn choose(mut tree: Tree, root: Value, wanted: Option<usize>) -> Result<Self, String> {
        let tree = &mut tree;
        let mut histories = histories(tree, root)?;
        let (number, notes) = choice(tree, &histories, wanted)?;
        let mut device = Self { number, notes, ..Self::default() };
        for (index, entry) in histories.swap_remove(number).into_iter().enumerate() {
            let entry = read_entry(tree, entry);
            let entry = entry.map_err(|problem| at_entry(number, index as u64, &problem))?;
            try_push(&mut device.entries, entry)?;
        }
        device.reserved = tree.get(root, Word::Segments).map(|_| 0);
        for (index, segment) in tree.take_from(root, Word::Segments)?.into_iter().enumerate() {
            let added = device.add_segment(tree, segment);
            added.map_err(|problem| format!("segments[{index}]: {problem}"))?;
        }
        for annotation in tree.take_from(root, Word::Annotations)? {
            let has = |key, value| tree.get(annotation, key) == Some(value);
            if has(Word::Name, Value::Word(Word::OptimizerStep))
                && has(Word::Stage, Value::Word(Word::End))
                && has(Word::Device, Value::Number(number as u64))
                && let Some(Value::Number(time)) = tree.get(annotation, Word::Time)
            {
                try_push(&mut device.step_ends, time)?;
            }
        }
        device.step_ends.sort_unstable();
        Ok(device)
    }

    fn add_segment(&mut self, tree: &mut Tree, segment: Value) -> Result<(), String> {
        if tree.optional_number(segment, Word::Device)?.unwrap_or(0) != self.number as u64 {
            return Ok(());
        }
        let size = tree.optional_number(segment, Word::TotalSize)?;
        self.reserved = self.reserved.zip(size).map(|(sum, size)| sum + u128::from(size));
        let stream = tree.optional_number(segment, Word::Stream)?.unwrap_or(0);
        // Older snapshots give a block no address, but the blocks fill their segment in order.
        let mut next = tree.optional_number(segment, Word::Address)?;
        for block in tree.take_from(segment, Word::Blocks)? {
            let size = tree.number(block, Word::Size)?;
            let address = tree.optional_number(block, Word::Address)?.or(next);
            let address = address.ok_or("`address` is missing")?;
            next = address.checked_add(size);
            match tree.get(block, Word::State) {
                Some(Value::Word(Word::Inactive)) => continue,
                Some(Value::Word(Word::Allocated)) => {}
                Some(Value::Word(Word::PendingFree | Word::AwaitingFree)) => {
                    self.pending_frees += 1
                }
                _ => return Err("a block's `state` is missing or unknown".into()),
            }
            let bytes = tree.optional_number(block, Word::RequestedSize)?.unwrap_or(size);
            try_push(&mut self.active, Allocation { address, bytes, stream })?;
        }
        Ok(())
    }
}

/// Names the entry as Python would reach it.
pub(super) fn at_entry(device: usize, index: u64, problem: &str) -> String {
    format!("device_traces[{device}][{index}]: {problem}")
}

/// The entries of each device.
fn histories(tree: &mut Tree, root: Value) -> Result<Vec<Vec<Value>>, String> {
    let is_snapshot = match root {
        // `torch.cuda.memory_snapshot()` gives the segments alone.
        Value::List(_) => {
            let segments = tree.take(root, "the snapshot")?;
            segments.iter().all(|segment| tree.get(*segment, Word::Blocks).is_some())
        }
        _ => tree.get(root, Word::Segments).or(tree.get(root, Word::DeviceTraces)).is_some(),
    };
    if !is_snapshot {
        return Err(with_formats(
            "this is no PyTorch memory snapshot: it has neither `segments` nor `device_traces`",
        ));
    }
    let lists = tree.take_from(root, Word::DeviceTraces)?.into_iter().enumerate();
    lists.map(|(device, list)| tree.take(list, &format!("device_traces[{device}]"))).collect()
}

/// The device to take, and notes on the others.
fn choice(
    tree: &Tree,
    histories: &[Vec<Value>],
    wanted: Option<usize>,
) -> Result<(usize, Vec<String>), String> {
    let mut devices = Vec::new();
    for (number, entries) in histories.iter().enumerate().filter(|(_, all)| !all.is_empty()) {
        let mut device = DeviceUse { number, ..DeviceUse::default() };
        for entry in entries {
            let Some(Value::Word(action)) = tree.get(*entry, Word::Action) else { continue };
            device.allocations += usize::from(action == Word::Alloc);
            device.has_history |=
                matches!(action, Word::Alloc | Word::FreeRequested | Word::FreeCompleted);
            device.ran_out |= action == Word::Oom;
        }
        try_push(&mut devices, device)?;
    }
    choose_device(&devices, wanted, "snapshot").unwrap_or_else(|| {
        Err(format!("the snapshot has no history of allocations; {HOW_TO_RECORD}"))
    })
}

fn read_entry(tree: &Tree, entry: Value) -> Result<HistoryEntry, String> {
    let size = || tree.number(entry, Word::Size);
    let block = || {
        let stream = tree.optional_number(entry, Word::Stream)?.unwrap_or(0);
        Ok::<_, String>(Allocation {
            address: tree.number(entry, Word::Addr)?,
            bytes: size()?,
            stream,
        })
    };
    let action = match tree.get(entry, Word::Action).ok_or("`action` is missing")? {
        Value::Word(Word::Alloc) => Action::Allocate(block()?),
        Value::Word(Word::FreeRequested) => Action::RequestFree(block()?),
        Value::Word(Word::FreeCompleted) => Action::CompleteFree(block()?),
        Value::Word(Word::SegmentAlloc | Word::SegmentMap) => Action::Reserve(size()?),
        Value::Word(Word::SegmentFree | Word::SegmentUnmap) => Action::Release(size()?),
        Value::Word(Word::Oom) => Action::Fail,
        Value::Word(Word::Snapshot) => Action::TakeSnapshot,
        _ => Action::Unknown,
    };
    // A replay can do without the time, whatever is there.
    Ok(HistoryEntry {
        action,
        microseconds: tree.optional_number(entry, Word::Time).unwrap_or(None),
    })
}
