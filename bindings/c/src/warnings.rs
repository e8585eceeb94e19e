//! Warnings about settings. C has no logger, so they go to standard error.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use pagepool::Config;

use crate::status::keep;

thread_local! {
    /// This thread's warnings as lines, while it keeps them.
    static KEPT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Warns of what is doubtful in settings that were just applied, and once in `PAGEPOOL_CONF`.
pub(crate) fn warn_about(settings: &str) {
    static SAW_VARIABLE: AtomicBool = AtomicBool::new(false);
    let is_first = !SAW_VARIABLE.swap(true, Ordering::Relaxed);
    let variable = std::env::var("PAGEPOOL_CONF").ok().filter(|_| is_first);
    for warning in variable.as_deref().into_iter().chain([settings]).flat_map(Config::warnings_for)
    {
        let add = |lines: &mut String| *lines += &format!("{warning}\n");
        if KEPT.try_with(|kept| kept.borrow_mut().as_mut().map(add)).ok().flatten().is_none() {
            // There is nowhere to report a failure to write this.
            let _ = writeln!(io::stderr(), "pagepool: warning: {warning}");
        }
    }
}

/// For the Python package, which has warnings of its own. It gives the lines that were kept, and
/// says whether this thread keeps its next ones in place of printing them.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_keep_warnings(keeps: bool) -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let lines = KEPT.try_with(|kept| kept.replace(keeps.then(String::new)));
    keep(&TEXT, &lines.ok().flatten().unwrap_or_default())
}
