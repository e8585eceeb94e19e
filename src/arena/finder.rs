//! Finding the block at an address, without an index for hits and drops to keep up.
//!
//! Blocks are chained by address, so a search can walk from any block below. Searches leave
//! signposts for later ones, and a signpost is checked when it is used, not when its block changes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::ranges::{BlockId, Ranges, Span, State};
use crate::sync::ShortLock;

/// The blocks between two signposts, and so the most that one hold of the lock visits.
const STRIDE: usize = 32;

#[derive(Default)]
pub(super) struct Finder {
    /// Blocks by where they once started.
    signposts: BTreeMap<usize, BlockId>,
}

impl Finder {
    /// The mapped block that `address` lies in.
    pub fn find(&mut self, ranges: &ShortLock<Ranges>, address: usize) -> Option<Range<usize>> {
        loop {
            let ranges = ranges.lock();
            let (first, blocks) = (ranges.first_block_for(address)?, ranges.len());
            let nearest = self.signposts.range(first.start..=address).next_back();
            let from = match nearest.map(|(&start, &id)| (start, ranges.get(id))) {
                None => first,
                Some((start, Some(span))) if span.start == start => span,
                Some((start, _)) => {
                    drop(ranges);
                    self.signposts.remove(&start);
                    continue;
                }
            };
            let onward = |span: &Span| ranges.after(span.id).filter(|_| span.end <= address);
            let reached = std::iter::successors(Some(from), onward).take(STRIDE + 1).last()?;
            drop(ranges);
            if address < reached.end {
                return (reached.state != State::Gap).then_some(reached.start..reached.end);
            }
            // Stale signposts that no search comes by would pile up.
            if self.signposts.len() > blocks {
                self.signposts.clear();
            }
            self.signposts.insert(reached.start, reached.id);
        }
    }
}
