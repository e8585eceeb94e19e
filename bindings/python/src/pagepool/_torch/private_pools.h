// Which requests are for a private pool: a graph's, a graph tree's, or a `torch.cuda.MemPool`.
//
// Those are the native allocator's. Only it can take a checkpoint of a pool, as the trees need, and
// a tree's pool starts as an ordinary capture.

#pragma once

#include <set>

#include "native.h"
#include "streams.h"

namespace pagepool {

class PrivatePools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  void begin(PoolKey key, Filter wants) {
    complete_held(key.first);
    native->beginAllocateToPool(key.first, key.second, wants);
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
    }
  }

  // Whether a pool lets other requests have its idle memory rather than run out.
  void set_lends(PoolKey key, bool lends) {
    std::lock_guard lock(mutex_);
    lends ? void(lenders_.insert(key)) : void(lenders_.erase(key));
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
};

inline PrivatePools& private_pools = *new PrivatePools;

} // namespace pagepool
