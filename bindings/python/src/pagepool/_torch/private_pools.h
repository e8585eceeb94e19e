// Which requests are for a private pool: a graph's, a graph tree's, or a `torch.cuda.MemPool`.
//
// Those are the native allocator's. Only it can take a checkpoint of a pool, as the trees need, and
// a tree's pool starts as an ordinary capture.

#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>

#include <set>

#include "native.h"
#include "streams.h"

namespace pagepool {

class PrivatePools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  void begin(PoolKey key, Filter wants) {
    complete_held(key.first);
    const bool is_made = make_in_region(key);
    native->beginAllocateToPool(key.first, key.second, wants);
    if (is_made) {
      native->releasePool(key.first, key.second);
    }
    std::lock_guard lock(mutex_);
    users_[key] += 1;
    filters_.emplace(key, std::move(wants));
    has_filters_ = true;
  }

  void end(PoolKey key) {
    {
      std::lock_guard lock(mutex_);
      if (const auto found = filters_.find(key); found != filters_.end()) {
        filters_.erase(found);
      }
      has_filters_ = !filters_.empty();
    }
    native->endAllocateToPool(key.first, key.second);
  }

  // If the pool is new and this thread is in a region, makes it there with one user.
  bool make_in_region(PoolKey key) {
    const pagepool_region* region = pagepool_internal_region_for_pools();
    if (region == nullptr || !native.is_caching()) {
      return false;
    }
    if (std::lock_guard lock(mutex_); users_.contains(key)) {
      return false;
    }
#if PAGEPOOL_TORCH >= 211
    const auto segments = region_segments.allocator_for(region);
#else
    const auto segments = region_segments.allocator_for(region).get();
#endif
#if PAGEPOOL_TORCH < 210
    TORCH_CHECK(
        !caching::CUDAAllocatorConfig::expandable_segments(),
        "with PyTorch 2.9, a graph in a region needs expandable_segments:False; pagepool does not "
        "need that setting");
#endif
    native->createOrIncrefPool(key.first, key.second, segments);
    std::lock_guard lock(mutex_);
    regions_[key] = region;
    return true;
  }

  // The region of the pool that wants a request, or null.
  const pagepool_region* region_for(DeviceIndex device, cudaStream_t stream) {
    std::lock_guard lock(mutex_);
    for (const auto& [key, region] : regions_) {
      const auto [first, last] = filters_.equal_range(key);
      const auto wants = [&](const auto& filter) { return filter.second(stream); };
      if (key.first == device && std::any_of(first, last, wants)) {
        return region;
      }
    }
    return nullptr;
  }

  // A graph opens its pool just before its capture begins.
  bool is_any_open() const {
    return has_filters_;
  }

  void complete_held(DeviceIndex device) {
    if (!is_any_open()) {
      native.complete_held(device);
    }
  }

  // Follows the native allocator's own count of a pool's users.
  void add_user(PoolKey key) {
    std::lock_guard lock(mutex_);
    users_[key] += 1;
  }

  void release(PoolKey key) {
    native->releasePool(key.first, key.second);
    std::lock_guard lock(mutex_);
    if (--users_[key] <= 0) {
      users_.erase(key);
      lenders_.erase(key);
      regions_.erase(key);
    }
  }

  // Whether a pool lets other requests have its idle memory rather than run out. It says whether
  // that is granted: a tensor that borrowed from a region's pool would be paused with it.
  bool set_lends(PoolKey key, bool lends) {
    std::lock_guard lock(mutex_);
    lends &= !regions_.contains(key);
    lends ? void(lenders_.insert(key)) : void(lenders_.erase(key));
    return lends;
  }

  bool has_lender(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    return std::ranges::count(lenders_, device, &PoolKey::first) > 0;
  }

  bool want(DeviceIndex device, cudaStream_t stream) {
    if (!has_filters_.load(std::memory_order_relaxed)) [[likely]] {
      return false;
    }
    // Held meanwhile, since a graph's filter refers to the graph.
    std::lock_guard lock(mutex_);
    return std::ranges::any_of(filters_, [&](const auto& filter) {
      return filter.first.first == device && filter.second(stream);
    });
  }

 private:
  std::mutex mutex_;
  std::multimap<PoolKey, Filter> filters_;
  std::atomic<bool> has_filters_{false};
  std::map<PoolKey, int> users_;
  std::set<PoolKey> lenders_;
  std::map<PoolKey, const pagepool_region*> regions_;
};

inline PrivatePools& private_pools = *new PrivatePools;

} // namespace pagepool
