// A pool's memory as the segments and blocks of a snapshot.

#pragma once

#include "ledger.h"

namespace pagepool {

// Adds a block at the end of those that a segment has, after an idle one for any gap before it.
inline void add_block(
    caching::SegmentInfo& segment,
    uintptr_t& covered,
    uintptr_t start,
    caching::BlockInfo block) {
  if (start > covered) {
    segment.blocks.emplace_back().size = start - covered;
  }
  covered = start + block.size;
  if (block.size > 0) {
    segment.allocated_size += block.allocated ? block.size : 0;
    segment.active_size += block.size;
    segment.requested_size += block.requested_size;
    segment.blocks.push_back(std::move(block));
  }
}

// Where the pool has memory, less what the native allocator shows as its own segments.
inline Ranges own_memory(const Layout& layout) {
  Ranges own;
  auto loan = layout.lent.begin();
  for (const auto [address, bytes] : layout.placed) {
    for (uintptr_t at = address, end = address + bytes; at < end;) {
      while (loan != layout.lent.end() && loan->first + loan->second <= at) {
        ++loan;
      }
      const uintptr_t stop = loan == layout.lent.end() ? end : std::clamp(loan->first, at, end);
      if (stop > at) {
        own[at] = stop - at;
      }
      at = stop < end ? loan->first + loan->second : end;
    }
  }
  return own;
}

// A segment is a run of addresses with memory behind them, as with PyTorch's expandable segments.
// Streams share it, and so it is given as the default stream's.
inline std::vector<caching::SegmentInfo> segments_of(DeviceIndex device, const Layout& layout) {
  std::vector<caching::SegmentInfo> segments;
  for (const auto [address, bytes] : own_memory(layout)) {
    if (segments.empty() || segments.back().address + segments.back().total_size != address) {
      auto& segment = segments.emplace_back();
      segment.device = device;
      segment.address = address;
      segment.is_large = segment.is_expandable = true;
    }
    segments.back().total_size += bytes;
  }

  auto active = layout.live;
  active.insert(layout.held.begin(), layout.held.end());
  for (auto& segment : segments) {
    const uintptr_t end = segment.address + segment.total_size;
    uintptr_t covered = segment.address;
    for (auto next = active.lower_bound(covered); next != active.end() && next->first < end;) {
      const auto& [start, entry] = *next++;
      // Blocks must tile the segment. The pool may round less than PyTorch does, and another thread
      // may have reused a held buffer's memory a moment ago.
      const uintptr_t bound = next == active.end() ? end : std::min(end, next->first);
      caching::BlockInfo block;
      block.size = std::min(rounded(entry.bytes), bound - start);
      block.requested_size = std::min(entry.bytes, block.size);
      block.allocated = layout.live.contains(start);
      block.active = true;
      block.context_when_allocated = entry.context;
      add_block(segment, covered, start, std::move(block));
    }
    add_block(segment, covered, end, {});
  }
  return segments;
}

} // namespace pagepool
