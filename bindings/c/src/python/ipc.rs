//! Receiving a tensor, for `_torch/ipc.py`.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use pagepool::backing::cuda::processes::{self, Receipt};
use pyo3::prelude::*;

use super::errors::without_gil;
use crate::pools::ordinal;

/// Another process's buffer. It stays mapped until `close`, as work may use it at the exit.
#[pyclass(module = "pagepool._native")]
pub(super) struct Import(Option<ManuallyDrop<processes::Import>>);

#[pymethods]
impl Import {
    #[new]
    fn new(py: Python<'_>, device: c_int, ticket: &[u8], receipt: Receipt) -> PyResult<Self> {
        let open = || Ok(processes::Import::open(ordinal(device)?, ticket, Some(receipt))?);
        Ok(Self(Some(ManuallyDrop::new(without_gil(py, open)?))))
    }

    /// Closes it behind the work queued so far.
    fn close(&mut self, py: Python<'_>) -> PyResult<()> {
        let Some(import) = self.0.take() else { return Ok(()) };
        without_gil(py, || {
            ManuallyDrop::into_inner(import).close_later(|| {});
            Ok(())
        })
    }

    /// Waits a while for an event of a ticket's sender, and says whether it has passed.
    #[staticmethod]
    fn await_event(
        py: Python<'_>,
        device: c_int,
        ticket: &[u8],
        event: [u8; 64],
        receipt: Receipt,
    ) -> PyResult<bool> {
        without_gil(py, || Ok(processes::await_event(ordinal(device)?, ticket, event, receipt)?))
    }
}
