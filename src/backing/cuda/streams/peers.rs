//! The contexts whose streams may use a backing's memory, and the calls that cover them all.

use std::borrow::Cow;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::fence::CudaFence;
use super::recorder::Recorder;
use crate::backing::Result;
use crate::backing::cuda::driver::CudarcRef;
use crate::sync::Mutex;

/// The backing's own context and its peers.
#[derive(Debug)]
pub(crate) struct Peers {
    own: Arc<Recorder>,
    /// The peers. The list only grows, so a context keeps its number.
    others: Mutex<Vec<Arc<Recorder>>>,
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

    pub fn find(&self, context: &CudaContext) -> Option<Found<'_>> {
        let matches = |recorder: &Recorder| recorder.context.cu_ctx() == context.cu_ctx();
        if matches(&self.own) {
            return Some((0, Cow::Borrowed(&self.own)));
        }
        let others = self.others.lock();
        let index = others.iter().position(|recorder| matches(recorder))?;
        Some((index + 1, Cow::Owned(Arc::clone(&others[index]))))
    }

    /// Adds a peer. If two threads add the same one, the second entry is never found.
    pub fn add(&self, context: &Arc<CudaContext>) {
        let recorder = Recorder::new(CudarcRef::context(Arc::clone(context)));
        self.others.lock().push(Arc::new(recorder));
    }

    pub fn record_all(&self) -> Result<CudaFence> {
        let others = self.others();
        let own = self.own.record_all()?;
        let theirs = others.iter().map(|peer| peer.record_all()).collect::<Result<Vec<_>>>()?;
        Ok(CudaFence::of([own].into_iter().chain(theirs)))
    }

    pub fn wait_for_all(&self) -> Result<()> {
        self.others().iter().chain([&self.own]).try_for_each(|recorder| recorder.wait_for_all())
    }

    /// A copy of the list, so that no driver call is made under its lock.
    fn others(&self) -> Vec<Arc<Recorder>> {
        self.others.lock().clone()
    }
}
