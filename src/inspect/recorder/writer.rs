//! The lines of a recording. What is no event is a *remark*: a comment that starts with `pagepool:`.

use std::fmt::{self, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::file::TraceFile;
use crate::backing::{Change, Properties};
use crate::error::{Error, Result};
use crate::region::{RegionId, RegionState};
use crate::sync::{Process, lock};

/// Lines are written in batches of about this many bytes.
const BATCH: usize = 64 << 10;

/// The step time in the header is the median of this many of the latest steps.
const STEPS_KEPT: usize = 255;

/// Pools in statics and in other languages are never dropped, so the exit writes their last lines.
static RUNNING: Mutex<Vec<Weak<Writer>>> = Mutex::new(Vec::new());

pub(crate) struct Writer {
    /// A forked child shares the file, and must leave it alone.
    process: Process,
    state: Mutex<State>,
}

struct State {
    /// After a failed write, what went wrong.
    file: Result<TraceFile, String>,
    /// Whole lines that are not yet written.
    lines: String,
    /// The live buffers, by address.
    buffers: HashMap<u64, Recorded>,
    allocations: u64,
    last_step: Option<Instant>,
    step_times: Vec<Duration>,
    steps: usize,
    reserved: Reserved,
    /// The arguments of the last [`Writer::step`].
    totals: [(u64, Duration); 2],
}

/// A paused buffer takes nothing of the device. So a pause is written as its free, and a resume as
/// a new allocation.
struct Recorded {
    /// The id in its last `a` line.
    id: u64,
    is_paused: bool,
    bytes: usize,
    stream: u64,
    region: RegionId,
}

/// The pool's reserved bytes: now, at their highest since the last remark, and in that remark.
#[derive(Default)]
struct Reserved {
    now: usize,
    highest: usize,
    written: usize,
}

impl Writer {
    pub fn new() -> Arc<Self> {
        let state = State {
            file: Err("it has not begun".into()),
            lines: String::new(),
            buffers: HashMap::new(),
            allocations: 0,
            last_step: None,
            step_times: Vec::new(),
            steps: 0,
            reserved: Reserved::default(),
            totals: Default::default(),
        };
        Arc::new(Self { process: Process::current(), state: Mutex::new(state) })
    }

    pub fn begin(self: &Arc<Self>, path: &Path, device: &Properties, settings: &str) -> Result<()> {
        let (name, kind, process) = (device.name.escape_debug(), device.kind, std::process::id());
        let comments = format!(
            "# Recorded by pagepool: {kind} memory on {name}, process {process}\n\
             # pagepool: settings {settings}\n"
        );
        let file = TraceFile::create(path, &comments).map_err(Error::Recording)?;
        lock(&self.state).file = Ok(file);
        write_at_exit(self);
        Ok(())
    }

    pub fn allocated(&self, address: u64, bytes: usize, stream: u64, region: RegionId) {
        let Some(mut state) = self.state() else { return };
        state.note_reserved();
        let id = state.note_allocation(bytes, stream);
        state.buffers.insert(address, Recorded { id, is_paused: false, bytes, stream, region });
    }

    pub fn used(&self, address: u64, stream: u64) {
        if let Some(mut state) = self.state()
            && let Some(&Recorded { id, is_paused: false, .. }) = state.buffers.get(&address)
        {
            state.note(format_args!("u {id} {stream}"));
        }
    }

    /// It comes before the page goes back, or another buffer could have that address already.
    pub fn freed(&self, address: u64) {
        if let Some(mut state) = self.state()
            && let Some(Recorded { id, is_paused: false, .. }) = state.buffers.remove(&address)
        {
            state.note(format_args!("f {id}"));
        }
    }

    /// Follows the pause or the resume of a region.
    pub fn swapped(&self, region: &RegionState) {
        let Some(mut state) = self.state() else { return };
        let is_paused = region.is_paused();
        state.note_reserved();
        state.note(format_args!(
            "# {} {:?}",
            if is_paused { "pause" } else { "resume" },
            region.name
        ));
        let is_changed = |it: &mut Recorded| it.region == region.id && it.is_paused != is_paused;
        let mut changed: Vec<_> = state.buffers.extract_if(|_, it| is_changed(it)).collect();
        changed.sort_unstable_by_key(|(_, buffer)| buffer.id);
        for (address, mut buffer) in changed {
            if is_paused {
                state.note(format_args!("f {}", buffer.id));
            } else {
                buffer.id = state.note_allocation(buffer.bytes, buffer.stream);
            }
            state.buffers.insert(address, Recorded { is_paused, ..buffer });
        }
    }

    /// Written at once, as the program may well abort next.
    pub fn refused(&self, bytes: usize) {
        let Some(mut state) = self.state() else { return };
        state.note_reserved();
        state.note(format_args!("# out of memory at a request for {bytes} bytes"));
        state.write();
    }

    /// It writes nothing, as the pool's locks are held.
    pub fn changed(&self, change: &Change) {
        let Some(mut state) = self.state() else { return };
        let Reserved { now, highest, .. } = &mut state.reserved;
        match change {
            Change::Reserved(bytes) => *now += bytes,
            Change::Released(bytes) => *now = now.saturating_sub(*bytes),
            Change::Placed(_) | Change::Unplaced(_) => {}
        }
        *highest = (*highest).max(*now);
    }

    pub fn behind(&self, steps: usize) {
        let Some(mut state) = self.state() else { return };
        state.note(format_args!("# pagepool: behind {steps}"));
    }

    /// Some stream's work in this step cannot be followed.
    pub fn unfenced(&self) {
        let Some(mut state) = self.state() else { return };
        state.note(format_args!("# pagepool: unfenced"));
    }

    /// Takes the count and the time of all the pool's bounded waits and mappings so far.
    pub fn step(&self, waits: (u64, Duration), mappings: (u64, Duration)) -> Result<()> {
        let Some(mut state) = self.state() else { return Ok(()) };
        let median = state.time_step();
        state.note_reserved();
        let [waited, mapped] = std::mem::replace(&mut state.totals, [waits, mappings]);
        for (word, before, now) in [("waited", waited, waits), ("mapped", mapped, mappings)] {
            if let microseconds @ 1.. = now.1.saturating_sub(before.1).as_micros() {
                let count = now.0.saturating_sub(before.0);
                state.note(format_args!("# pagepool: {word} {count} {microseconds}"));
            }
        }
        state.lines.push_str("s\n");
        state.write();
        let file = state.file.as_mut().map_err(|problem| Error::Recording(problem.clone()))?;
        median.into_iter().for_each(|time| file.set_step_time(time));
        Ok(())
    }

    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (!self.process.is_ancestor()).then(|| lock(&self.state))
    }

    fn finish(&self) {
        self.state().iter_mut().for_each(|state| state.write());
    }
}

impl State {
    fn note(&mut self, line: fmt::Arguments<'_>) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.lines, "{line}");
        if self.lines.len() > BATCH {
            self.write();
        }
    }

    /// Gives the new id.
    fn note_allocation(&mut self, bytes: usize, stream: u64) -> u64 {
        let id = self.allocations;
        self.allocations += 1;
        self.note(format_args!("a {id} {bytes} {stream}"));
        id
    }

    fn note_reserved(&mut self) {
        let Reserved { now, highest, mut written } = self.reserved;
        for bytes in [highest, now] {
            if std::mem::replace(&mut written, bytes) != bytes {
                self.note(format_args!("# pagepool: reserved {bytes}"));
            }
        }
        self.reserved = Reserved { now, highest: now, written };
    }

    fn write(&mut self) {
        if let Ok(file) = &mut self.file
            && let Err(problem) = file.append(&self.lines)
        {
            tracing::warn!("the recording ends here: {problem}");
            self.file = Err(problem);
        }
        self.lines.clear();
    }

    /// The median time of a step, once one has both its ends marked.
    fn time_step(&mut self) -> Option<Duration> {
        let time = self.last_step.replace(Instant::now())?.elapsed();
        match self.step_times.get_mut(self.steps % STEPS_KEPT) {
            Some(oldest) => *oldest = time,
            None => self.step_times.push(time),
        }
        self.steps += 1;
        let middle = self.step_times.len() / 2;
        Some(*self.step_times.clone().select_nth_unstable(middle).1)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.finish();
    }
}

fn write_at_exit(writer: &Arc<Writer>) {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> i32;
    }
    extern "C" fn finish_all() {
        // Not waited for: in a forked child its holder may be gone.
        if let Ok(all) = RUNNING.try_lock() {
            all.iter().filter_map(Weak::upgrade).for_each(|writer| writer.finish());
        }
    }
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| _ = atexit(finish_all));
    let mut all = lock(&RUNNING);
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(writer));
}
