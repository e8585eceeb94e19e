//! Warnings about settings.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use pagepool::Config;

/// What is doubtful in settings that were just applied, and the first time in `PAGEPOOL_CONF`.
pub(crate) fn about(settings: &str) -> Vec<String> {
    static SAW_VARIABLE: AtomicBool = AtomicBool::new(false);
    let is_first = !SAW_VARIABLE.swap(true, Ordering::Relaxed);
    let variable = std::env::var("PAGEPOOL_CONF").ok().filter(|_| is_first);
    variable.as_deref().into_iter().chain([settings]).flat_map(Config::warnings_for).collect()
}

/// C has no logger, so they go to standard error.
pub(crate) fn print(warnings: &[String]) {
    for warning in warnings {
        // There is nowhere to report a failure to write this.
        let _ = writeln!(io::stderr(), "pagepool: warning: {warning}");
    }
}
