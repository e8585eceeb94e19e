//! Settings as C gives and gets them.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;

use pagepool::{Config, shared};

use crate::pools::{pagepool_pool, with_handle};
use crate::status::{Outcome, guarded, invalid, keep, pagepool_status, required};

/// The defaults with `PAGEPOOL_CONF` applied.
pub(crate) fn from_environment() -> Outcome<Config> {
    let mut config = Config::default();
    config.apply_env()?;
    Ok(config)
}

/// The text of a `settings` argument, which is empty for null.
///
/// # Safety
///
/// `settings` is null, or a C string that outlives the result.
pub(crate) unsafe fn text_of<'a>(settings: *const c_char) -> Outcome<&'a str> {
    if settings.is_null() {
        return Ok("");
    }
    // SAFETY: the caller promises a C string.
    utf8(unsafe { CStr::from_ptr(settings) }.to_bytes())
}

pub(crate) fn utf8(settings: &[u8]) -> Outcome<&str> {
    str::from_utf8(settings).map_err(|_| invalid("`settings` is not UTF-8"))
}

/// Every setting of `pool`, or for a null `pool` of the shared pools, as TOML. The text lasts until
/// this thread's next call of this function.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_settings(
    pool: Option<&pagepool_pool>,
    text: Option<&mut MaybeUninit<*const c_char>>,
) -> pagepool_status {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    guarded(|| {
        let document = match pool {
            Some(_) => with_handle!(pool, handle => handle.pool().config().to_toml()),
            None => shared::config()?.to_toml(),
        };
        required(text, "text")?.write(keep(&TEXT, &document));
        Ok(())
    })
}
