//! The memory of CuPy's arrays.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use pagepool::shared::MAX_DEVICES;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use super::errors::without_gil;
use super::pool::{RawPool, raw};
use crate::pools::with_handle;

/// The bytes of CuPy's arrays on each device. A pool's own figures have PyTorch's too.
static USED: [AtomicUsize; MAX_DEVICES] = [const { AtomicUsize::new(0) }; MAX_DEVICES];

/// CuPy counts each array as a multiple of this.
const UNIT: usize = 512;

fn used_on(device: usize) -> PyResult<&'static AtomicUsize> {
    USED.get(device).ok_or_else(|| PyValueError::new_err(format!("there is no device {device}")))
}

/// A buffer that is freed with its last reference.
///
/// A `__del__` in Python would swallow a Ctrl-C, and in a garbage cycle it would run before other
/// finalisers that still use the array. This class has no finaliser.
#[pyclass(frozen, module = "pagepool._native")]
pub(super) struct ArrayMemory {
    #[pyo3(get)]
    address: u64,
    size: usize,
    device: usize,
    pool: Py<RawPool>,
    /// CuPy's `get_current_stream`.
    current_stream: Py<PyAny>,
}

fn stream_of(current_stream: &Bound<'_, PyAny>, device: usize) -> PyResult<usize> {
    current_stream.call1((device,))?.getattr(intern!(current_stream.py(), "ptr"))?.extract()
}

#[pymethods]
impl ArrayMemory {
    #[new]
    fn new(
        py: Python<'_>,
        pool: Py<RawPool>,
        size: usize,
        device: usize,
        current_stream: Py<PyAny>,
    ) -> PyResult<Self> {
        let used = used_on(device)?;
        let address = pool.get().allocate(py, size, stream_of(current_stream.bind(py), device)?)?;
        used.fetch_add(size.next_multiple_of(UNIT), Ordering::Relaxed);
        Ok(Self { address, size, device, pool, current_stream })
    }

    #[staticmethod]
    fn used_bytes(device: usize) -> PyResult<usize> {
        Ok(used_on(device)?.load(Ordering::Relaxed))
    }
}

impl ArrayMemory {
    fn free(&self, py: Python<'_>) -> PyResult<()> {
        used_on(self.device)?.fetch_sub(self.size.next_multiple_of(UNIT), Ordering::Relaxed);
        // The stream that is current now may be in a capture.
        let stream = raw(stream_of(self.current_stream.bind(py), self.device)?);
        let pool = Some(&*self.pool.get().0);
        // A failure is no news: the device is lost, or this is a forked child.
        let _ = without_gil(
            py,
            || with_handle!(pool, handle => handle.drop_under(self.address, stream)),
        );
        Ok(())
    }
}

impl Drop for ArrayMemory {
    fn drop(&mut self) {
        Python::attach(|py| {
            // Arrays are dropped as an exception unwinds, and no call may see that one pending.
            let [mut kind, mut value, mut traceback] = [ptr::null_mut(); 3];
            // SAFETY: this thread has the GIL, and the three are valid for a write.
            unsafe { ffi::PyErr_Fetch(&mut kind, &mut value, &mut traceback) };
            if let Err(error) = self.free(py) {
                error.write_unraisable(py, None);
            }
            // SAFETY: it has the GIL again, and gives back the references that it took above.
            unsafe { ffi::PyErr_Restore(kind, value, traceback) };
        });
    }
}
