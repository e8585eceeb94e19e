//! Graphs. One handle stands for a capture, its graph and its executables, and its user objects go
//! once those and their launches all have.

use crate::machine::{Machine, require};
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
