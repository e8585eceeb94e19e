// The names that every part uses, and the library's errors as PyTorch's exceptions.
//
// `PAGEPOOL_TORCH` is PyTorch's version, as 211 for 2.11.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include "internal.h"

namespace pagepool {

namespace caching = c10::cuda::CUDACachingAllocator;

using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;
using caching::DeviceStats;
using caching::TraceEntry;

// Where a tensor was made or freed: a stack, which only PyTorch can read.
using Context = std::shared_ptr<c10::GatheredContext>;

// A device, and one of PyTorch's private pools there.
using PoolKey = std::pair<DeviceIndex, MempoolId_t>;

[[noreturn, gnu::cold]] inline void fail() {
  TORCH_CHECK(false, "pagepool: ", pagepool_last_error());
}

inline void check(pagepool_status status) {
  if (status != PAGEPOOL_OK) [[unlikely]] {
    fail();
  }
}

inline uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

} // namespace pagepool
