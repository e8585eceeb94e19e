// The memory of private pools that are begun in a region. The native allocator still cuts their
// tensors, but it gets its segments from pagepool, and so a pause covers them.

#pragma once

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "pools.h"

namespace pagepool {

class RegionSegments {
 public:
  using Allocator = torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator;

  // The stream of the request that the native allocator is serving, which it does not pass on.
  static inline thread_local cudaStream_t stream = nullptr;

  // One for each region. None is destroyed, as older versions of PyTorch keep a bare pointer.
  std::shared_ptr<Allocator> allocator_for(const pagepool_region* region) {
    std::lock_guard lock(mutex_);
    auto& allocator = allocators_[region];
    if (!allocator) {
      const auto take_one = [region](size_t bytes, int device, cudaStream_t) {
        return take(region, bytes, device);
      };
      allocator = std::make_shared<Allocator>(take_one, &give_back);
    }
    return allocator;
  }

 private:
  // Null if there is no room.
  static void* take(const pagepool_region* region, size_t bytes, DeviceIndex device) {
    void* pointer = nullptr;
    const auto status =
        pagepool_internal_allocate_in(pools.of(device), region, bytes, stream, &pointer);
    if (status != PAGEPOOL_OUT_OF_MEMORY) {
      check(status);
      ledger.lend(device, address_of(pointer), bytes);
    }
    return pointer;
  }

  // A destructor may call this. After a failure the memory stays in use.
  static void give_back(void* pointer, size_t, int device, cudaStream_t) {
    ledger.end_loan(device, address_of(pointer));
    // The native allocator counts on the wait that `cudaFree` has.
    if (pagepool_internal_wait_for_device(pools.of(device)) == PAGEPOOL_OK) {
      pagepool_free(pools.of(device), pointer);
    }
  }

  std::mutex mutex_;
  std::map<const pagepool_region*, std::shared_ptr<Allocator>> allocators_;
};

inline RegionSegments& region_segments = *new RegionSegments;

} // namespace pagepool
