// Keeping the tensors that a graph uses, whenever they are dropped.
//
// The native allocator leaves their memory with its stream, so a graph can go on using it by luck.
// PyTorch itself counts on that: it frees the workspaces of cuBLAS whatever graphs there are.

#pragma once

#include <algorithm>

#include "private_pools.h"

namespace pagepool {

// For a capture that is about to end, whoever's it is.
inline void
keep_for_graph(size_t device, uint64_t capture, const uint64_t* addresses, size_t count) noexcept {
  // PyTorch's graph trees outlive the weights that they were recorded with, and must not hold
  // those. Nothing that is dropped on the default stream stays untouched for long anyway.
  const bool spares_default_stream = private_pools.is_any_open();
  const auto is_used = [&](void* pointer, const Entry& entry) {
    const uint64_t* next = std::lower_bound(addresses, addresses + count, address_of(pointer));
    return next != addresses + count && *next - address_of(pointer) < entry.bytes &&
        entry.device == static_cast<DeviceIndex>(device) &&
        !(spares_default_stream && entry.stream == nullptr);
  };
  for (void* pointer : ledger.find_all(is_used)) {
    ledger.visit(pointer, [&](DeviceIndex, const pagepool_buffer* buffer) {
      pagepool_internal_keep_if_named(buffer, capture, addresses, count);
    });
  }
}

} // namespace pagepool
