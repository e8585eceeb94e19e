//! The addresses that a graph has built in.
//!
//! Nothing says which of a kernel's arguments are pointers, so every word of them counts as one.
//! A word that only looks like a buffer's address keeps that buffer's memory for longer.

use std::ffi::c_void;
use std::ptr;

use hashbrown::HashMap;

use crate::backing::Result;
use crate::backing::cuda::driver::api::{self, KernelNode};

/// The values of `CUgraphNodeType` that can name memory.
const KERNEL: i32 = 0;
const MEMCPY: i32 = 1;
const MEMSET: i32 = 2;
const CHILD: i32 = 4;
/// The keys of a launch's `extra` list, which ends with 0.
const BUFFER_POINTER: usize = 1;
const BUFFER_SIZE: usize = 2;

#[derive(Default)]
struct Scan {
    words: Vec<u64>,
    /// The sizes of each kernel's parameters.
    sizes: HashMap<[usize; 2], Vec<usize>>,
}

/// In ascending order. A driver before CUDA 12.4 does not say what kernels are given.
///
/// # Safety
///
/// The graph is live, no thread changes it meanwhile, and its context is current.
pub(super) unsafe fn of(graph: usize) -> Result<Vec<u64>> {
    let mut scan = Scan::default();
    // SAFETY: the caller's promise is passed on.
    unsafe { scan.graph(graph) }?;
    scan.words.sort_unstable();
    scan.words.dedup();
    Ok(scan.words)
}

impl Scan {
    /// # Safety
    ///
    /// As for [`of`].
    unsafe fn graph(&mut self, graph: usize) -> Result<()> {
        let mut count = 0;
        // SAFETY: the graph and its nodes are live, and `nodes` has room for `count`.
        unsafe {
            api::cuGraphGetNodes(graph, ptr::null_mut(), &mut count)?;
            let mut nodes = vec![0; count];
            if count > 0 {
                api::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)?;
            }
            // The driver may refuse to describe a node, and the others still count.
            nodes.into_iter().for_each(|node| _ = self.node(node));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// It is a node of such a graph.
    unsafe fn node(&mut self, node: usize) -> Result<()> {
        let (mut kind, mut child, mut kernel) = (0, 0, KernelNode::default());
        // Room for a `CUDA_MEMCPY3D`, which is the larger.
        let mut words = [0; 32];
        // SAFETY: the node is live, and each output is valid for a write of its struct.
        unsafe {
            api::cuGraphNodeGetType(node, &mut kind)?;
            match kind {
                MEMCPY => api::cuGraphMemcpyNodeGetParams(node, &mut words)?,
                MEMSET => api::cuGraphMemsetNodeGetParams(node, &mut words)?,
                KERNEL => api::cuGraphKernelNodeGetParams_v2(node, &mut kernel)?,
                CHILD => api::cuGraphChildGraphNodeGetGraph(node, &mut child)?,
                _ => {}
            }
            self.words.extend(words.into_iter().filter(|word| *word != 0));
            self.arguments(&kernel);
            if child == 0 { Ok(()) } else { self.graph(child) }
        }
    }

    /// # Safety
    ///
    /// It is empty, or the driver's description of a live node, which owns what it points to.
    unsafe fn arguments(&mut self, node: &KernelNode) {
        let mut add = |start: *const c_void, bytes: usize| {
            // SAFETY: the node has that many bytes there.
            let word = |index| unsafe { start.cast::<u64>().add(index).read_unaligned() };
            self.words.extend((0..bytes / 8).map(word).filter(|word| *word != 0));
        };
        // SAFETY: one list has a pointer for each parameter, and the other pairs of a key and a
        // value. The handles are live.
        unsafe {
            if !node.parameters.is_null() {
                let entry = self.sizes.entry([node.function, node.kernel]);
                let sizes = entry.or_insert_with(|| sizes_of(node)).iter().enumerate();
                sizes.for_each(|(index, &bytes)| add(*node.parameters.add(index), bytes));
            } else if !node.extra.is_null() {
                let pairs = (0..).map(|index| node.extra.add(2 * index));
                let pairs = pairs.take_while(|key| !key.read().is_null());
                let value = |wanted| {
                    let key = pairs.clone().find(|key| key.read().addr() == wanted);
                    key.map(|key| key.add(1).read()).filter(|value| !value.is_null())
                };
                if let (Some(start), Some(bytes)) = (value(BUFFER_POINTER), value(BUFFER_SIZE)) {
                    add(start, bytes.cast::<usize>().read());
                }
            }
        }
    }
}

/// # Safety
///
/// The node's function, or without one its kernel, is live.
unsafe fn sizes_of(&KernelNode { function, kernel, .. }: &KernelNode) -> Vec<usize> {
    let size = |index| {
        let mut bytes = 0;
        // SAFETY: the outputs are valid for a write. An index past the last is refused.
        let asked = unsafe {
            match function {
                0 => api::cuKernelGetParamInfo(kernel, index, &mut 0, &mut bytes),
                _ => api::cuFuncGetParamInfo(function, index, &mut 0, &mut bytes),
            }
        };
        asked.ok().map(|()| bytes)
    };
    (0..).map_while(size).collect()
}
