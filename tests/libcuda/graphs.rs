//! Graphs. One handle stands for a capture, its graph and its executables, and its user objects go
//! once those and their launches all have.

use crate::machine::{INVALID_VALUE, Machine, require};
use crate::streams::Work;

#[derive(Default)]
pub struct Graph {
    pub work: Vec<Work>,
    references: usize,
    objects: Vec<UserObject>,
}

#[derive(Clone, Copy)]
pub struct UserObject {
    destroy: extern "C" fn(usize),
    value: usize,
}

impl Machine {
    fn node(&self, node: u64) -> &Work {
        let index = node % (2 << 20);
        &self.graphs[&(node - index)].work[index as usize - 1]
    }

    pub fn retain_graph(&mut self, graph: u64) {
        self.graphs.entry(graph).or_default().references += 1;
    }

    /// Destructors run with the machine locked, so one that calls the driver hangs.
    pub fn release_graph(&mut self, handle: u64) {
        require(self.graphs.contains_key(&handle), "no such graph");
        let graph = self.graphs.get_mut(&handle).unwrap();
        graph.references -= 1;
        if graph.references == 0 {
            let objects = self.graphs.remove(&handle).unwrap().objects;
            objects.into_iter().for_each(|object| (object.destroy)(object.value));
        }
    }
}

driver_calls! { machine;
    fn cuUserObjectCreate(
        object: &mut u64, value: usize, destroy: extern "C" fn(usize), count: u32, flags: u32
    ) {
        require((count, flags) == (1, 1), "a user object that is not as expected");
        *object = machine.addresses(1);
        machine.user_objects.insert(*object, UserObject { destroy, value });
        Ok(())
    }

    fn cuGraphRetainUserObject(graph: u64, object: u64, count: u32, flags: u32) {
        require((count, flags) == (1, 1), "a user object that is not moved into its graph");
        require(machine.graphs.contains_key(&graph), "no such graph");
        let object = machine.user_objects.remove(&object).unwrap();
        machine.graphs.get_mut(&graph).unwrap().objects.push(object);
        Ok(())
    }

    // A node's handle is its graph's, plus one and its index.
    fn cuGraphGetNodes(graph: u64, nodes: *mut u64, count: &mut usize) {
        *count = machine.graphs[&graph].work.len();
        // SAFETY: the caller has asked for the count, and made room.
        let write = |index| unsafe { nodes.add(index).write(graph + 1 + index as u64) };
        (0..*count).filter(|_| !nodes.is_null()).for_each(write);
        Ok(())
    }

    // A fill counts as a kernel, whose one parameter is its address.
    fn cuGraphNodeGetType(node: u64, kind: &mut i32) {
        *kind = match machine.node(node) {
            Work::Fill { .. } => 0,
            Work::Copy { .. } | Work::Staged { .. } => 1,
            _ => 5,
        };
        Ok(())
    }

    fn cuGraphKernelNodeGetParams_v2(node: u64, words: &mut [usize; 9]) {
        let Work::Fill { address, .. } = machine.node(node) else { return Err(INVALID_VALUE) };
        (words[0], words[5]) = (2, Box::into_raw(Box::new(address)).expose_provenance());
        Ok(())
    }

    fn cuFuncGetParamInfo(_function: u64, index: usize, offset: &mut usize, bytes: &mut usize) {
        (*offset, *bytes) = (0, 8);
        if index == 0 && machine.version >= 12040 { Ok(()) } else { Err(INVALID_VALUE) }
    }

    fn cuGraphMemcpyNodeGetParams(node: u64, words: &mut [u64; 25]) {
        (words[6], words[17]) = match *machine.node(node) {
            Work::Copy { to, from, .. } => (from, to),
            Work::Staged { to, .. } => (0, to),
            _ => return Err(INVALID_VALUE),
        };
        Ok(())
    }

    fn cuGraphInstantiateWithFlags(runnable: &mut u64, graph: u64, _flags: u64) {
        require(machine.graphs.contains_key(&graph), "no such graph");
        machine.retain_graph(graph);
        *runnable = graph;
        Ok(())
    }

    fn cuGraphDestroy(graph: u64) {
        machine.release_graph(graph);
        Ok(())
    }

    fn cuGraphExecDestroy(runnable: u64) {
        machine.release_graph(runnable);
        Ok(())
    }

    fn cuGraphLaunch(graph: u64, stream: u64) {
        machine.retain_graph(graph);
        let work = machine.graphs[&graph].work.clone().into_iter().chain([Work::EndLaunch(graph)]);
        work.into_iter().try_for_each(|work| machine.queue(stream, work))
    }
}
