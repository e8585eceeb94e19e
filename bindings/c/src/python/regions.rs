//! The regions of `pagepool.region`.

use pagepool::RegionOptions;
use pyo3::prelude::*;

use crate::internal::regions::{Current, pagepool_region};

/// Python makes one for each name, and no more than a pool can have. They are never freed, as
/// PyTorch's private pools refer to them.
#[pyclass(frozen, from_py_object, module = "pagepool._native")]
#[derive(Clone, Copy)]
pub(super) struct RawRegion(pub &'static pagepool_region);

#[pymethods]
impl RawRegion {
    #[new]
    fn new(name: String, discard: bool, cold: bool) -> Self {
        let options = RegionOptions::default().discard(discard).cold(cold);
        Self(Box::leak(Box::new(pagepool_region { name, options })))
    }

    /// The calling thread's regions: for its buffers, and for PyTorch's new private pools.
    #[staticmethod]
    fn current() -> (Option<Self>, Option<Self>) {
        let Current { buffers, pools } = Current::get();
        (buffers.map(Self), pools.map(Self))
    }

    #[staticmethod]
    fn make_current(buffers: Option<Self>, pools: Option<Self>) {
        Current { buffers: buffers.map(|it| it.0), pools: pools.map(|it| it.0) }.set();
    }
}
