//! The contexts whose streams a backing's pool may be given, and the calls that cover them all.

use std::borrow::Cow;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::fence::CudaFence;
use super::recorder::Recorder;
use crate::backing::Result;
use crate::backing::cuda::driver::{CudarcRef, resets};
use crate::sync::Mutex;

/// How a context stands to a backing's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// Its work counts only where it has been declared, as a copy through the host may be.
    Guest,
    /// It has access, so any of its work may use the memory.
    Peer,
}

/// The backing's own context and the others.
#[derive(Debug)]
pub(crate) struct Peers {
    own: Arc<Recorder>,
    /// The list only grows, so a context keeps its number.
    others: Mutex<Vec<(Arc<Recorder>, Standing)>>,
}

/// A context's number, with the backing's own as 0, and its recorder. The own one is borrowed, so
/// that threads do not contend for its reference count.
pub(crate) type Found<'a> = (usize, Cow<'a, Arc<Recorder>>);

impl Peers {
    pub fn new(own: CudarcRef<CudaContext>) -> Self {
        Self { own: Arc::new(Recorder::new(own)), others: Mutex::default() }
    }

    pub fn own(&self) -> &CudarcRef<CudaContext> {
        &self.own.context
    }

    /// The context, if it has at least that standing.
    pub fn find(&self, context: &CudaContext, least: Standing) -> Option<Found<'_>> {
        if self.own.is_of(context) {
            return Some((0, Cow::Borrowed(&self.own)));
        }
        let others = self.others.lock();
        let index = others.iter().position(|(other, is)| other.is_of(context) && *is >= least)?;
        Some((index + 1, Cow::Owned(Arc::clone(&others[index].0))))
    }

    pub fn add(&self, context: &Arc<CudaContext>, standing: Standing) {
        let new = Arc::new(Recorder::new(CudarcRef::context(Arc::clone(context))));
        let mut others = self.others.lock();
        match others.iter_mut().find(|(other, _)| other.is_of(context)) {
            Some((_, had)) => *had = standing.max(*had),
            None => others.push((new, standing)),
        }
    }

    pub fn record_all(&self) -> Result<CudaFence> {
        let peers = self.at_work(Standing::Peer)?;
        let events = [&self.own].into_iter().chain(&peers).map(|recorder| recorder.record_all());
        Ok(CudaFence::of(events.collect::<Result<Vec<_>>>()?))
    }

    /// Calls `wait` for each context that may have work.
    pub fn wait_for_all(&self, wait: impl Fn(&Recorder) -> Result<()>) -> Result<()> {
        self.at_work(Standing::Guest)?.iter().chain([&self.own]).try_for_each(|each| wait(each))
    }

    fn at_work(&self, least: Standing) -> Result<Vec<Arc<Recorder>>> {
        // A copy of the list, so that no driver call is made under its lock.
        let (others, mut found) = (self.others.lock().clone(), Vec::new());
        for (other, standing) in others {
            if standing >= least && !resets::is_dormant(&other.context)? {
                found.push(other);
            }
        }
        Ok(found)
    }
}
