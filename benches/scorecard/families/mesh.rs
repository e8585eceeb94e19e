//! A fluid solver on an adaptive mesh. The refined region swells and shrinks, and every few steps
//! some of its patches are replaced by ones of other shapes.

use std::f64::consts::PI;

use crate::random::Random;
use crate::script::{Buffer, Script};

const STEPS: usize = 160;
/// The layers of ghost cells on each side of a patch.
const GHOSTS: usize = 4;

struct Patch {
    sides: [usize; 3],
    /// The state at the old time and at the new one.
    states: Vec<Buffer>,
}

impl Patch {
    fn new(script: &mut Script, sides: [usize; 3], cell: usize) -> Self {
        Self { sides, states: script.take_all([cell * with_ghosts(sides); 2]) }
    }
}

fn with_ghosts(sides: [usize; 3]) -> usize {
    sides.iter().map(|side| side + 2 * GHOSTS).product()
}

pub fn run(script: &mut Script, random: &mut Random) {
    let cell = 8 * random.number(5..11);
    let swells = random.real(1.5..3.0);
    let coarse = (0..27).map(|_| Patch::new(script, [96; 3], cell)).collect();
    let mut levels: [Vec<Patch>; 3] = [coarse, Vec::new(), Vec::new()];
    for step in 0..STEPS {
        let time = step as f64 / STEPS as f64;
        let refined = 0.25 + (0.4 + 0.35 * time) * (PI * swells * time).sin().powi(2);
        for (level, period, most) in [(1, 8, 120.0), (2, 4, 240.0)] {
            if step % period == 0 {
                regrid(script, random, &mut levels[level], (refined * most) as usize, cell);
            }
        }
        levels.iter().for_each(|patches| advance(script, patches, cell));
        if step % 25 == 24 {
            // A plot file gathers each level into one buffer.
            for patches in &levels {
                script
                    .touch([patches.iter().map(|patch| cell / 2 * with_ghosts(patch.sides)).sum()]);
            }
        }
        script.end_step();
    }
}

/// The new patches are filled from the old ones, so both are live at once.
fn regrid(
    script: &mut Script,
    random: &mut Random,
    patches: &mut Vec<Patch>,
    count: usize,
    cell: usize,
) {
    let mut old = Vec::new();
    for _ in 0..patches.len() * 2 / 5 {
        old.push(patches.swap_remove(random.number(0..patches.len())));
    }
    let tags = script.take_all(old.iter().map(|patch| with_ghosts(patch.sides)));
    script.free(tags);
    while patches.len() < count {
        patches.push(Patch::new(script, [(); 3].map(|()| 16 * random.number(2..9)), cell));
    }
    script.free(old.into_iter().flat_map(|patch| patch.states));
}

fn advance(script: &mut Script, patches: &[Patch], cell: usize) {
    let cells = |patch: &Patch| patch.sides.iter().product::<usize>();
    let ghosts: usize = patches.iter().map(|patch| with_ghosts(patch.sides) - cells(patch)).sum();
    // The buffers that send and receive a quarter of the ghost cells.
    script.touch([cell * ghosts / 4; 2]);
    let mut fluxes = Vec::new();
    for patch in patches {
        let primitives = script.take(cell * with_ghosts(patch.sides));
        let faces = patch.sides.iter().map(|side| cells(patch) / side).sum::<usize>();
        script.touch([cell * (3 * cells(patch) + faces)]);
        // The fluxes through the patch's surface wait for the end of the level.
        fluxes.push(script.take(2 * cell * faces));
        script.free([primitives]);
    }
    script.free(fluxes);
}
