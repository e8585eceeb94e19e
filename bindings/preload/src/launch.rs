//! What the launcher has asked for. It is read as the library is loaded, since the program may
//! change its environment.

use std::env;
use std::sync::OnceLock;

use crate::report;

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
}

pub fn settings() -> &'static str {
    static TEXT: OnceLock<String> = OnceLock::new();
    TEXT.get_or_init(|| env::var(SETTINGS).unwrap_or_default())
}
