//! The module `pagepool._native`, which `_native.pyi` declares. It is part of the C library, so
//! Python, the class for PyTorch and any C code in the process have the same shared pools.
//!
//! Two rules hold throughout:
//!
//! - Each call into a pool releases the GIL. It may wait for the device, or for a thread that needs
//!   the GIL.
//! - Nothing here runs bytecode. That would run signal handlers, and at the interpreter's exit it
//!   could end a daemon thread under our frames, which aborts the process. So the package's Python
//!   makes the dataclasses and gives the warnings.

mod arrays;
mod caller;
mod errors;
mod ipc;
mod pool;
mod regions;

use std::path::PathBuf;

use pagepool::backing::cuda::watch;
use pagepool::{Config, shared};
use pyo3::prelude::*;

use self::errors::without_gil;
use crate::settings::utf8;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    errors::import(module.py());
    // The pools that come later then know of every capture and peer grant, and report any failure.
    let _ = module.py().detach(watch::start);
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("MAX_DEVICES", shared::MAX_DEVICES)?;
    module.add_class::<pool::RawPool>()?;
    module.add_class::<regions::RawRegion>()?;
    module.add_class::<arrays::ArrayMemory>()?;
    module.add_class::<ipc::Import>()?;
    module.add_function(wrap_pyfunction!(configure, module)?)?;
    module.add_function(wrap_pyfunction!(read_config, module)?)?;
    module.add_function(wrap_pyfunction!(may_spill, module)?)?;
    module.add_function(wrap_pyfunction!(settings_toml, module)?)?;
    module.add_function(wrap_pyfunction!(settings, module)?)
}

/// Applies a list or a TOML document to the shared pools, and gives the warnings about it.
#[pyfunction]
fn configure(py: Python<'_>, text: &[u8]) -> PyResult<Vec<String>> {
    without_gil(py, || crate::shared::configure(utf8(text)?))
}

/// The checked TOML in a config file, read as the command reads it.
#[pyfunction]
fn read_config(py: Python<'_>, path: PathBuf) -> PyResult<String> {
    without_gil(py, || Ok(Config::read_file(&path)?))
}

/// Whether the `spill` setting is above zero.
#[pyfunction]
fn may_spill(py: Python<'_>) -> PyResult<bool> {
    without_gil(py, || Ok(shared::config()?.spill.of(1 << 40) > 0))
}

#[pyfunction]
fn settings_toml(py: Python<'_>) -> PyResult<String> {
    without_gil(py, || Ok(shared::config()?.to_toml()))
}

/// The value of each of the shared pools' settings, by its key.
#[pyfunction]
fn settings(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    let config = without_gil(py, || Ok(shared::config()?))?;
    Ok(pythonize::pythonize(py, &config)?)
}
