//! The line of Python that asks for a buffer, as its label.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::internal::tensors::Tensor;

/// The frames of these packages are passed over.
const LIBRARIES: [&str; 4] = ["pagepool", "torch", "cupy", "cupyx"];

const NO_CALLER: &str = "PyTorch's own threads, as for a backward pass";

pub(super) fn caller(py: Python<'_>) -> String {
    nearest_line(py).unwrap_or_else(|| NO_CALLER.into())
}

fn nearest_line(py: Python<'_>) -> Option<String> {
    // SAFETY: this thread has the GIL, and the call gives null or a borrowed frame.
    let mut frame = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) }?;
    while package_of(&frame).is_some_and(|package| LIBRARIES.contains(&package.as_str())) {
        frame = frame.getattr("f_back").ok().filter(|outer| !outer.is_none())?;
    }
    let file = frame.getattr("f_code").ok()?.getattr("co_filename").ok()?;
    let line: u32 = frame.getattr("f_lineno").ok()?.extract().ok()?;
    Some(format!("{}:{line}", file.cast::<PyString>().ok()?.to_string_lossy()))
}

fn package_of(frame: &Bound<'_, PyAny>) -> Option<String> {
    let name = frame.getattr("f_globals").ok()?.get_item("__name__").ok()?;
    name.extract::<&str>().ok()?.split('.').next().map(String::from)
}

/// For the class for PyTorch, on any thread and with or without the GIL.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_internal_label_tensor(tensor: &Tensor) {
    // SAFETY: any thread may make the first call, and the second once Python runs.
    if unsafe { ffi::Py_IsInitialized() == 0 || ffi::PyGILState_GetThisThreadState().is_null() } {
        return tensor.set_label(NO_CALLER);
    }
    // SAFETY: Python runs, and the release matches. `attach` alone would trust PyO3's own count of
    // who has the GIL, which misses PyTorch's releases.
    let label = unsafe {
        let state = ffi::PyGILState_Ensure();
        let label = Python::attach_unchecked(caller);
        ffi::PyGILState_Release(state);
        label
    };
    tensor.set_label(label);
}
