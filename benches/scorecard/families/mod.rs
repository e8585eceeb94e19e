//! Made-up programs. A seed sets both a program's dimensions and its inputs.

mod diffusion;
mod experts;
mod joins;
mod mesh;
mod pipeline;
mod rlhf;
mod transformer;
mod vector_index;
mod video;

use crate::random::Random;
use crate::script::Script;

pub struct Family {
    pub name: &'static str,
    step_ms: usize,
    program: fn(&mut Script, &mut Random),
}

pub const ALL: &[Family] = &[
    Family { name: "diffusion", step_ms: 2000, program: diffusion::run },
    Family { name: "experts", step_ms: 300, program: experts::run },
    Family { name: "joins", step_ms: 250, program: joins::run },
    Family { name: "mesh", step_ms: 200, program: mesh::run },
    Family { name: "pipeline", step_ms: 1800, program: pipeline::run },
    Family { name: "rlhf", step_ms: 10_000, program: rlhf::run },
    Family { name: "vector-index", step_ms: 150, program: vector_index::run },
    Family { name: "video", step_ms: 33, program: video::run },
];

impl Family {
    /// The family's trace for this seed.
    pub fn text(&self, seed: u64) -> String {
        let title = format!("Made up: the family {}, seed {seed}", self.name);
        let mut script = Script::new(&title, self.step_ms);
        (self.program)(&mut script, &mut Random::new(seed));
        script.into_text()
    }
}
