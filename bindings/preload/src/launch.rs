//! Setting the hooks, and reading what the launcher has asked for. Both happen as the library is
//! loaded, since the program may change its environment.

use std::env;
use std::sync::OnceLock;

use pagepool::backing::cuda::watch;

use crate::{allocate, default_pool, free, report, steps};

/// Every setting, as TOML.
const SETTINGS: &str = "PAGEPOOL_RUN_SETTINGS";
/// With `--report`, the id of the process that the launcher has become.
const REPORT: &str = "PAGEPOOL_RUN_REPORT";

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    settings();
    report::prepare(env::var(REPORT).ok().and_then(|process| process.parse().ok()));
    // The launcher has said so if the driver's calls cannot be seen. Allocations come last, so
    // that none is served unless it can be freed.
    let hooks = free::hooks().chain(default_pool::hooks()).chain(steps::hooks());
    if watch::start().is_ok()
        && let Err(why) = watch::install(hooks.chain(allocate::hooks()))
    {
        report::warn(format_args!("allocations are left to the driver: {why}"));
    }
}

pub fn settings() -> &'static str {
    static TEXT: OnceLock<String> = OnceLock::new();
    TEXT.get_or_init(|| env::var(SETTINGS).unwrap_or_default())
}
