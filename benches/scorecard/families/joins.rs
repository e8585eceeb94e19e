//! A dataframe engine. Each step is one query, which scans and filters a table, joins it with others
//! by hashing, and groups the result. Recent results are kept.

use std::collections::VecDeque;

use crate::random::Random;
use crate::script::{Buffer, Script};

struct Table {
    rows: usize,
    /// The bytes of a value in each column.
    widths: Vec<usize>,
    buffers: Vec<Buffer>,
}

impl Table {
    /// Each column has its values and a mask of nulls.
    fn new(script: &mut Script, rows: usize, widths: Vec<usize>) -> Self {
        let buffers = script.take_all(widths.iter().flat_map(|width| [rows * width, rows / 8]));
        Self { rows, widths, buffers }
    }
}

pub fn run(script: &mut Script, random: &mut Random) {
    let largest = random.number(60_000_000..100_000_000);
    let stored = [1, 4, 5, 30, 40, 600].map(|shrink| largest / shrink);
    let mut kept = VecDeque::new();
    for _ in 0..500 {
        let rows = random.pick(&stored[..3]);
        let mut table = scan(script, random, rows);
        for _ in 0..random.number(0..4) {
            let rows = random.pick(&stored[1..]);
            let other = scan(script, random, rows);
            table = join(script, random, table, other);
        }
        kept.push_back(group(script, random, table));
        if kept.len() > 12 {
            let evicted = random.number(0..6);
            script.free(kept.remove(evicted).into_iter().flat_map(|table| table.buffers));
        }
        script.end_step();
    }
}

fn scan(script: &mut Script, random: &mut Random, rows: usize) -> Table {
    let widths: Vec<_> =
        (0..random.number(2..7)).map(|_| random.pick(&[1, 4, 4, 8, 8, 8, 27])).collect();
    let compressed = script.take(random.scale(rows * widths.iter().sum::<usize>(), 0.2..0.5));
    let whole = Table::new(script, rows, widths.clone());
    script.free([compressed]);

    let mask = script.take(rows);
    let filtered = Table::new(script, random.magnitude(rows / 50..rows), widths);
    script.free([mask]);
    script.free(whole.buffers);
    filtered
}

fn join(script: &mut Script, random: &mut Random, left: Table, right: Table) -> Table {
    // The smaller side is hashed, at a load of one half.
    let hashed = script.take(2 * 8 * left.rows.min(right.rows));
    let rows = random.scale(left.rows, 0.3..1.4);
    let matches = script.take_all([4 * rows; 2]);
    script.free([hashed]);
    let joined = Table::new(script, rows, [&left.widths[..], &right.widths[1..]].concat());
    script.free(matches);
    script.free(left.buffers);
    script.free(right.buffers);
    joined
}

fn group(script: &mut Script, random: &mut Random, table: Table) -> Table {
    let groups = random.magnitude(4..table.rows / 2);
    // The number of groups is not known ahead, so the hash table doubles until they fit.
    let mut slots = 1 << 16;
    let mut hashed = script.take(32 * slots);
    while slots < 2 * groups {
        slots *= 2;
        script.replace(&mut hashed, 32 * slots);
    }
    let result = Table::new(script, groups, vec![8; random.number(2..6)]);
    script.free([hashed]);
    script.free(table.buffers);
    // Sorting takes two copies of the keys and of the order.
    script.touch([8, 8, 4, 4].map(|bytes| bytes * groups));
    result
}
