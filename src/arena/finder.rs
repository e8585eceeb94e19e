//! Finding the block at an address, without an index for hits and drops to keep up.
//!
//! Blocks are chained by address, so a search can walk from any block below. Searches leave
//! signposts for later ones, and a signpost is checked when it is used, not when its block changes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::blocks::{Block, BlockId, Use};
use super::holding::Holding;

/// The blocks between two signposts, and so the most that one hold of the lock visits.
const STRIDE: usize = 32;

#[derive(Default)]
pub(super) struct Finder {
    /// Blocks by where they once started.
    signposts: BTreeMap<usize, BlockId>,
}

impl Finder {
    /// The owner's block that `address` lies in.
    pub fn find(&mut self, holding: &Holding, address: usize) -> Option<Range<usize>> {
        loop {
            let held = holding.lock();
            let ranges = &held.ranges;
            let (first, blocks) = (ranges.foreign_below(address)?, ranges.most_blocks());
            let nearest = self.signposts.range(ranges.block(first).start..=address).next_back();
            let from = match nearest {
                None => first,
                Some((&start, &id)) if ranges.get(id).is_some_and(|b| b.start == start) => id,
                Some((&start, _)) => {
                    drop(held);
                    self.signposts.remove(&start);
                    continue;
                }
            };
            let onward = |id: &BlockId| {
                let block = ranges.block(*id);
                block.right.filter(|_| block.range().end <= address)
            };
            let id = std::iter::successors(Some(from), onward).take(STRIDE + 1).last()?;
            let reached: Block = *ranges.block(id);
            drop(held);
            if address < reached.range().end {
                return (reached.state != Use::Foreign).then(|| reached.range());
            }
            // Stale signposts that no search comes by would pile up.
            if self.signposts.len() > blocks {
                self.signposts.clear();
            }
            self.signposts.insert(reached.start, id);
        }
    }
}
