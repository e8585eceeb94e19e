//! A vector index of inverted lists. Each step adds vectors and answers queries. Lists grow by
//! copying, and now and then a new index is built beside the old one, which goes on serving.

use crate::random::Random;
use crate::script::{Buffer, Script};

const LISTS: usize = 1024;
const REBUILD_EVERY: usize = 150;
/// A rebuild is spread over steps, with this many lists in each.
const LISTS_A_STEP: usize = 64;

struct List {
    vectors: usize,
    capacity: usize,
    codes: Buffer,
    ids: Buffer,
}

impl List {
    fn new(script: &mut Script, vectors: usize, code: usize) -> Self {
        Self {
            vectors,
            capacity: vectors,
            codes: script.take(vectors * code),
            ids: script.take(8 * vectors),
        }
    }

    fn add(&mut self, script: &mut Script, vectors: usize, code: usize) {
        self.vectors += vectors;
        if self.vectors > self.capacity {
            self.capacity = (self.vectors * 5 / 4).next_multiple_of(32);
            script.replace(&mut self.codes, self.capacity * code);
            script.replace(&mut self.ids, 8 * self.capacity);
        }
    }
}

pub fn run(script: &mut Script, random: &mut Random) {
    let dimensions = random.pick(&[384, 512, 768]);
    let code = dimensions / 4;
    let mut mean = random.number(25_000..40_000);
    let mut index = build(script, random, LISTS, mean, code);
    let mut next = Vec::new();
    for step in 1..=700 {
        let added = random.magnitude(20_000..300_000);
        let batch = script.take_all([4 * dimensions * added, 4 * LISTS * added, code * added]);
        for _ in 0..100 {
            // New vectors are on few topics, so they favour some lists.
            index[random.magnitude(8..LISTS + 8) - 8].add(script, added / 100, code);
        }
        script.free(batch);

        (0..random.number(4..20)).for_each(|_| search(script, random, dimensions, mean));

        if step % REBUILD_EVERY == 0 {
            // Deleted vectors are left out.
            let stored: usize = index.iter().map(|list| list.vectors).sum();
            mean = random.scale(stored / LISTS, 0.65..0.95);
            cluster(script, dimensions, mean * LISTS / 50);
        }
        if step % REBUILD_EVERY == 0 || !next.is_empty() {
            next.extend(build(script, random, LISTS_A_STEP, mean, code));
        }
        if next.len() == LISTS {
            let old = std::mem::replace(&mut index, std::mem::take(&mut next));
            script.free(old.into_iter().flat_map(|list| [list.codes, list.ids]));
        }
        script.end_step();
    }
}

fn build(
    script: &mut Script,
    random: &mut Random,
    lists: usize,
    mean: usize,
    code: usize,
) -> Vec<List> {
    (0..lists).map(|_| List::new(script, random.magnitude(mean / 4..mean * 5 / 2), code)).collect()
}

/// K-means on a sample, with the distances in tiles.
fn cluster(script: &mut Script, dimensions: usize, samples: usize) {
    let sample = script.take_all([4 * dimensions * samples, 4 * samples]);
    let mut centres = script.take(4 * dimensions * LISTS);
    for _ in 0..20 {
        script.touch([4 * LISTS * samples / 8, 8 * samples]);
        script.replace(&mut centres, 4 * dimensions * LISTS);
    }
    script.free(sample);
    script.free([centres]);
}

fn search(script: &mut Script, random: &mut Random, dimensions: usize, mean: usize) {
    let queries = random.magnitude(1..256);
    let probes = random.pick(&[4, 8, 16]);
    let held = script.take_all([4 * dimensions * queries, 12 * 100 * queries]);
    script.touch([4 * LISTS * queries]);
    script.touch([4 * queries * random.scale(probes * mean, 0.7..1.5), 1024 * probes * queries]);
    script.free(held);
}
