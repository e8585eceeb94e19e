//! The calls behind `pagepool.Pool`, which describes them and checks their numbers.

use std::ffi::c_int;
use std::sync::Arc;
use std::{mem, ptr};

use pagepool::raw::RawStream;
use pagepool::{Backing, Holder, Pool, Region};
use pyo3::prelude::*;

use super::caller::caller;
use super::errors::without_gil;
use super::regions::RawRegion;
use crate::figures::{pagepool_stats, stats_of};
use crate::internal::regions::Current;
use crate::internal::tensors::pagepool_internal_is_tracked;
use crate::pools::{self, pagepool_pool, with_handle};
use crate::regions::pagepool_region_stats;
use crate::settings::utf8;
use crate::status::Outcome;
use crate::{buffers, shared};

#[pyclass(frozen, module = "pagepool._native")]
pub(super) struct RawPool(pub Arc<pagepool_pool>);

/// Only a simulated pool ever ends here. That waits for no device, so it keeps the GIL.
impl Drop for RawPool {
    fn drop(&mut self) {
        if self.0.is_inherited() {
            mem::forget(Arc::clone(&self.0));
        }
    }
}

/// Evaluates `$body` with the pool's handle and without the GIL.
macro_rules! call {
    ($py:expr, $pool:expr, $handle:ident => $body:expr) => {
        without_gil($py, || Ok(with_handle!(Some(&*$pool.0), $handle => $body)))
    };
}

pub(super) fn raw(stream: usize) -> RawStream {
    // SAFETY: `pagepool.Pool` asks its callers for a live stream of the pool's device.
    unsafe { RawStream::new(ptr::with_exposed_provenance_mut(stream)) }
}

fn all_of<B: Backing>(regions: &[RawRegion], pool: &Pool<B>) -> Outcome<Vec<Region<B>>> {
    regions.iter().map(|region| region.0.of(pool)).collect()
}

#[pymethods]
impl RawPool {
    /// Gives the warnings about the settings too.
    #[staticmethod]
    fn simulated(py: Python<'_>, capacity: usize, text: &[u8]) -> PyResult<(Self, Vec<String>)> {
        let (pool, warnings) = without_gil(py, || pools::simulated(capacity, utf8(text)?))?;
        Ok((Self(Arc::new(pool)), warnings))
    }

    #[staticmethod]
    fn shared(py: Python<'_>, device: c_int) -> PyResult<Self> {
        without_gil(py, || shared::pool(device).cloned().map(Self))
    }

    #[staticmethod]
    fn find_shared(device: c_int) -> Option<Self> {
        shared::find(device).cloned().map(Self)
    }

    pub fn allocate(&self, py: Python<'_>, size: usize, stream: usize) -> PyResult<u64> {
        let label = pagepool_internal_is_tracked(&self.0).then(|| caller(py));
        call!(py, self, handle => {
            let address = match Current::get().buffers {
                Some(region) => handle.allocate_in(&region.of(handle.pool())?, size, raw(stream))?,
                None => handle.allocate(size, raw(stream))?,
            };
            if let Some(label) = label {
                handle.raw.set_label(address, label)?;
            }
            address
        })
    }

    fn use_on(&self, py: Python<'_>, address: u64, stream: usize) -> PyResult<()> {
        without_gil(py, || buffers::use_on(&self.0, address, raw(stream)))
    }

    fn free(&self, py: Python<'_>, address: u64) -> PyResult<()> {
        without_gil(py, || buffers::free(&self.0, address))
    }

    fn retire_stream(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        call!(py, self, handle => handle.raw.retire(raw(stream))?)
    }

    fn create_graph_memory(&self, py: Python<'_>) -> PyResult<u64> {
        call!(py, self, handle => handle.new_graph_memory())
    }

    fn begin_capture(&self, py: Python<'_>, memory: u64, stream: usize) -> PyResult<()> {
        call!(py, self, handle => handle.open_scope(memory, raw(stream))?)
    }

    fn end_capture(&self, py: Python<'_>, memory: u64) -> PyResult<()> {
        call!(py, self, handle => handle.close_scope(memory)?)
    }

    fn release_graph_memory(&self, py: Python<'_>, memory: u64, stream: usize) -> PyResult<()> {
        call!(py, self, handle => handle.release_graph_memory(memory, raw(stream))?)
    }

    fn trim(&self, py: Python<'_>, keep: usize) -> PyResult<usize> {
        call!(py, self, handle => handle.pool().trim_to(keep)?)
    }

    fn set_limit(&self, py: Python<'_>, size: Option<usize>) -> PyResult<()> {
        call!(py, self, handle => handle.limit.set(handle.pool(), size.unwrap_or(usize::MAX))?)
    }

    /// The pool's figures and each region's, from one snapshot.
    fn stats(
        &self,
        py: Python<'_>,
    ) -> PyResult<(pagepool_stats, Vec<(String, pagepool_region_stats)>)> {
        call!(py, self, handle => {
            let stats = handle.pool().stats();
            let regions = stats.regions.iter().map(|it| (it.name.clone(), it.into())).collect();
            (stats_of(handle, &stats), regions)
        })
    }

    /// With no list it is for the whole pool, here and below.
    fn pause(&self, py: Python<'_>, regions: Option<Vec<RawRegion>>) -> PyResult<()> {
        // SAFETY: `pagepool.pause` asks its callers for what a pause needs.
        call!(py, self, handle => unsafe {
            match &regions {
                Some(regions) => handle.pool().pause_only(&all_of(regions, handle.pool())?)?,
                None => handle.pool().pause()?,
            }
        })
    }

    fn resume(&self, py: Python<'_>, regions: Option<Vec<RawRegion>>) -> PyResult<()> {
        call!(py, self, handle => match &regions {
            Some(regions) => handle.pool().resume_only(&all_of(regions, handle.pool())?)?,
            None => handle.pool().resume()?,
        })
    }

    fn rebalance(&self, py: Python<'_>, region: Option<RawRegion>) -> PyResult<()> {
        // SAFETY: `pagepool.rebalance` asks its callers for what that needs.
        call!(py, self, handle => unsafe {
            match region {
                Some(region) => region.0.of(handle.pool())?.rebalance()?,
                None => handle.pool().rebalance()?,
            }
        })
    }

    fn keep_backups(&self, py: Python<'_>, keep: bool) -> PyResult<()> {
        call!(py, self, handle => handle.pool().set_keep_backups(keep)?)
    }

    fn summary(&self, py: Python<'_>) -> PyResult<String> {
        call!(py, self, handle => handle.pool().stats().to_string())
    }

    fn live_buffers(&self, py: Python<'_>) -> PyResult<Vec<(u64, usize, f64, String)>> {
        let buffers = call!(py, self, handle => handle.pool().live_buffers()?)?.into_iter();
        let rows = buffers
            .map(|it| (it.address, it.bytes, it.age.as_secs_f64(), it.label.unwrap_or_default()));
        Ok(rows.collect())
    }

    fn holders(&self, py: Python<'_>) -> PyResult<Vec<(usize, usize, String)>> {
        let all = call!(py, self, handle => Holder::largest_of(&handle.pool().live_buffers()?))?;
        Ok(all.into_iter().map(|it| (it.bytes, it.buffers, it.name)).collect())
    }

    fn other_processes(&self, py: Python<'_>) -> PyResult<Vec<(u32, usize)>> {
        let all = call!(py, self, handle => handle.pool().other_processes())?;
        Ok(all.into_iter().map(|it| (it.pid, it.bytes)).collect())
    }

    fn reset_peaks(&self, py: Python<'_>) -> PyResult<()> {
        call!(py, self, handle => handle.pool().reset_peaks())
    }

    fn end_step(&self, py: Python<'_>) -> PyResult<()> {
        call!(py, self, handle => handle.pool().end_step()?)
    }
}
