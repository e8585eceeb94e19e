//! The state of the stand-in, and what tests can ask of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;
use std::sync::{LazyLock, Mutex, Weak};

use crate::graphs::{Graph, UserObject};
use crate::memory::Region;
use crate::streams::{Mark, Stream};

pub type Status = Result<(), i32>;

pub const INVALID_VALUE: i32 = 1;
pub const OUT_OF_MEMORY: i32 = 2;
pub const NOT_INITIALIZED: i32 = 3;
const ILLEGAL_ADDRESS: i32 = 700;
pub const NOT_SUPPORTED: i32 = 801;

pub const DEVICES: usize = 2;
pub const CAPACITY: usize = 1 << 30;

pub static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
    let setup = std::env::var("STAND_IN").expect("STAND_IN is set");
    let words: Vec<_> = setup.split(' ').map(String::from).collect();
    Mutex::new(Machine { version: words[0].parse().unwrap(), words, ..Machine::default() })
});

thread_local! {
    /// The thread's stack of contexts. Each device has its primary one, and any green ones.
    /// It is never dropped, as exit handlers make calls too.
    pub static CONTEXTS: RefCell<ManuallyDrop<Vec<usize>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

#[derive(Default)]
pub struct Machine {
    pub version: i32,
    words: Vec<String>,
    counts: HashMap<String, u64>,
    failing: Option<String>,
    /// The status of the failure that was asked for.
    failure: i32,
    /// The calls left before one fails.
    countdown: Option<u64>,
    /// Once a kernel has faulted.
    pub lost: bool,
    next_handle: u64,
    pub started: bool,
    pub retained: [usize; DEVICES],
    /// Whether each primary context has been reset, and not retained since.
    pub dormant: [bool; DEVICES],
    /// Whether each device's context may use the other's plain allocations.
    pub peer_enabled: [bool; DEVICES],
    pub regions: BTreeMap<u64, Region>,
    pub streams: HashMap<u64, Stream>,
    pub events: HashMap<u64, (usize, Option<Mark>)>,
    /// How often each event has been queried since work was last queued.
    pub polls: HashMap<u64, u32>,
    /// The key of the latest created stream with each handle, and the handles that are to be reused.
    pub stream_keys: HashMap<u64, u64>,
    pub free_stream_handles: Vec<u64>,
    /// The id of each live green context, by its handle.
    pub greens: HashMap<usize, u64>,
    /// The context in which each live event was made.
    pub event_contexts: HashMap<u64, usize>,
    /// The key of the stream that each running capture began on.
    pub captures: HashMap<u64, u64>,
    pub graphs: HashMap<u64, Graph>,
    /// Those that no graph has yet.
    pub user_objects: HashMap<u64, UserObject>,
    pub pools: HashMap<u64, crate::memory::Pool>,
    /// What each device allocates from in place of its default pool.
    pub chosen_pools: [Option<u64>; DEVICES],
    /// Lengths by start.
    pub reservations: BTreeMap<u64, usize>,
    /// Each with its device, or `None` if it lies on the host.
    pub chunks: HashMap<u64, (Option<usize>, crate::memory::Bytes)>,
    /// The kinds of handle that each chunk was made for.
    pub handle_types: HashMap<u64, i32>,
    pub context_flags: [u32; DEVICES],
    /// The chunks that no device can be given access to.
    pub closed_chunks: Vec<Weak<crate::memory::Storage>>,
}

pub fn require(holds: bool, rule: &str) {
    if !holds {
        eprintln!("the stand-in driver was misused: {rule}");
        std::process::abort();
    }
}

pub fn context_of(device: usize) -> usize {
    0x1000 * (device + 1)
}

pub fn device_of(context: usize) -> usize {
    context / 0x1000 - 1
}

impl Machine {
    pub fn is(&self, word: &str) -> bool {
        self.words.iter().any(|known| known == word)
    }

    pub fn count(&mut self, what: &str) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    pub fn count_of(&self, what: &str) -> u64 {
        self.counts.get(what).copied().unwrap_or(0)
    }

    pub fn fail_if_asked(&mut self, call: &str) -> Status {
        // These cannot fail on a thread that is set up, or leave nothing that a caller could do.
        let spared = ["Error", "Current", "Destroy", "CaptureMode", "CtxRelease"];
        if spared.iter().any(|part| call.contains(part)) {
            return Ok(());
        }
        if self.lost {
            return Err(ILLEGAL_ADDRESS);
        }
        let is_due = self.countdown == Some(0);
        self.countdown = self.countdown.and_then(|left| left.checked_sub(1));
        if is_due || self.failing.take_if(|name| name == call).is_some() {
            self.count("failure");
            return Err(self.failure);
        }
        Ok(())
    }

    /// A handle, which is also the start of `bytes` of addresses that the CPU cannot reach.
    pub fn addresses(&mut self, bytes: usize) -> u64 {
        let start = (1 << 60) + self.next_handle;
        self.next_handle += bytes.next_multiple_of(2 << 20) as u64;
        start
    }

    pub fn current_context(&self) -> usize {
        let context = CONTEXTS.with_borrow(|stack| stack.last().copied());
        require(context.is_some(), "a call without a current context");
        let context = context.unwrap();
        require(self.retained[device_of(context)] > 0, "a call in a context that is gone");
        require(!self.dormant[device_of(context)], "a call in a context that was reset");
        self.context_id(context);
        context
    }

    /// The device of the current context.
    pub fn current(&self) -> usize {
        device_of(self.current_context())
    }
}

fn text(name: *const c_char) -> String {
    // SAFETY: tests pass a string that ends in a null.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
}

/// How often a call was made or something else happened; for `held`, what is yet to be given back.
#[unsafe(no_mangle)]
extern "C" fn stand_in_count(name: *const c_char) -> u64 {
    let (machine, name) = (MACHINE.lock().unwrap(), text(name));
    let Machine { regions, events, pools, reservations, chunks, .. } = &*machine;
    match name.as_str() {
        "held" => {
            (regions.len() + events.len() + pools.len() + reservations.len() + chunks.len()) as u64
        }
        _ => machine.count_of(&name),
    }
}

/// Makes the next call of this name fail, or for a number, the call after that many. The status
/// is 999, unless another follows a space.
#[unsafe(no_mangle)]
extern "C" fn stand_in_fail(name: *const c_char) -> u64 {
    let (mut machine, name) = (MACHINE.lock().unwrap(), text(name));
    let (name, status) = name.split_once(' ').unwrap_or((&name, "999"));
    machine.countdown = name.parse().ok();
    (machine.failing, machine.failure) = (Some(name.into()), status.parse().unwrap());
    0
}
