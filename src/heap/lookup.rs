//! Finding a heap's blocks by address, without an index for hits and drops to keep up.
//!
//! Blocks are chained by address, so a search can walk from any block below. Searches leave
//! signposts for later ones, and a signpost is checked when it is used, not when its block changes.

use std::ops::ControlFlow;

use super::{Block, BlockId, BlockState, Heap};

/// The blocks between two signposts, and so the most that one step of a search visits.
const STRIDE: usize = 32;

impl Heap {
    /// The blocks in address order, from `first` on.
    pub fn walk(&self, first: Option<BlockId>) -> impl Iterator<Item = BlockId> {
        std::iter::successors(first, |id| self.blocks[*id].right)
    }

    /// One step of the search for the heap's block at `address`. Call it until it breaks, and let
    /// go of the heap's lock in between, so that a long search does not hold hits up.
    pub fn seek(&mut self, address: usize) -> ControlFlow<Option<BlockId>> {
        let Some(mut from) = self.foreign_below(address) else { return ControlFlow::Break(None) };
        let nearest = self.signposts.range(self.blocks[from].start..=address).next_back();
        if let Some((&start, &id)) = nearest {
            if self.blocks[id].state == BlockState::Vacant || self.blocks[id].start != start {
                self.signposts.remove(&start);
                return ControlFlow::Continue(());
            }
            from = id;
        }
        let ahead = self.walk(Some(from)).take(STRIDE + 1);
        let id = ahead.take_while(|id| self.blocks[*id].start <= address).last().unwrap_or(from);
        let block = &self.blocks[id];
        // The last block is foreign, and takes in every address above it.
        if address < block.range().end || block.right.is_none() {
            return ControlFlow::Break((block.state != BlockState::Foreign).then_some(id));
        }
        // Stale signposts that no search comes by would pile up.
        if self.signposts.len() > self.blocks.slots() {
            self.signposts.clear();
        }
        self.signposts.insert(block.start, id);
        ControlFlow::Continue(())
    }

    /// The last foreign block that starts at or below `address`.
    pub(super) fn foreign_below(&self, address: usize) -> Option<BlockId> {
        self.foreign.range(..=address).next_back().map(|(_, id)| *id)
    }

    /// The heap's block that has `address`, given that the address `beside` it is foreign.
    pub fn across_border(&self, address: usize, beside: usize) -> Option<BlockId> {
        let foreign = &self.blocks[self.foreign_below(beside)?];
        let id = if beside < address { foreign.right } else { foreign.left };
        id.filter(|id| self.blocks[*id].range().contains(&address))
    }

    /// Whether the next block up or down is foreign.
    pub fn is_at_border(&self, id: BlockId, upwards: bool) -> bool {
        let Block { left, right, .. } = self.blocks[id];
        self.blocks[if upwards { right } else { left }].state == BlockState::Foreign
    }
}
