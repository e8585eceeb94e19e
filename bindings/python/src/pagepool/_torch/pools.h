// The shared pools, each watched by the ledger and the history from its first use.

#pragma once

#include "history.h"
#include "ledger.h"

namespace pagepool {

class Pools {
 public:
  // The part of each device that PyTorch's settings allow.
  std::function<double(DeviceIndex)> first_fraction;
  // Told of each capture that ends, with a device, the capture and the addresses in its graph.
  void (*on_capture)(size_t, uint64_t, const uint64_t*, size_t) = nullptr;

  // Makes the pool, and a CUDA context, if need be.
  [[gnu::always_inline]] pagepool_pool* of(DeviceIndex device) {
    pagepool_pool* pool = device < 0 ? nullptr : pools_[device].load(std::memory_order_acquire);
    return pool ? pool : attach(device);
  }

  // Null unless some library has made it.
  pagepool_pool* existing(DeviceIndex device) {
    return pagepool_find_shared(device) ? of(device) : nullptr;
  }

  pagepool_stats stats(DeviceIndex device) {
    return stats(of(device));
  }

  void set_fraction(DeviceIndex device, double fraction) {
    set_fraction(of(device), fraction);
  }

  // Whether they keep a list of their buffers. All have the same settings.
  static bool are_tracked() {
    return are_tracked_.load(std::memory_order_relaxed);
  }

  // Whether a pool has taken or moved memory since this last said so.
  bool have_grown() {
    return have_grown_.load(std::memory_order_relaxed) && have_grown_.exchange(false);
  }

 private:
  static pagepool_stats stats(pagepool_pool* pool) {
    pagepool_stats stats{};
    check(pagepool_get_stats(pool, &stats, sizeof stats));
    return stats;
  }

  static void set_fraction(pagepool_pool* pool, double fraction) {
    const auto bytes = static_cast<size_t>(fraction * stats(pool).capacity);
    check(pagepool_set_limit(pool, fraction < 1 ? bytes : SIZE_MAX));
  }

  [[gnu::cold]] pagepool_pool* attach(DeviceIndex device) {
    pagepool_pool* pool = nullptr;
    check(pagepool_shared(device, &pool));
    const double fraction = first_fraction(device);
    std::lock_guard lock(attaching_);
    if (pools_[device] == nullptr) {
      if (fraction < 1) {
        set_fraction(pool, fraction);
      }
      check(pagepool_internal_watch(pool, &watch, device));
      check(pagepool_internal_on_capture(pool, on_capture, device));
      are_tracked_ = pagepool_internal_is_tracked(pool);
      pools_[device] = pool;
    }
    return pool;
  }

  static void watch(size_t device, pagepool_change change, uint64_t at, uint64_t bytes) noexcept {
    ledger.pool_changed(device, change, at, bytes);
    const bool is_placed = change == PAGEPOOL_PLACED;
    if (is_placed) {
      have_grown_ = true;
    }
    if (history.is_wanted() && (is_placed || change == PAGEPOOL_UNPLACED)) {
      const auto action = is_placed ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP;
      history.record(action, device, at, bytes, nullptr, Cause::current());
    }
  }

  static inline std::atomic<bool> have_grown_{false}, are_tracked_{false};
  std::mutex attaching_;
  std::array<std::atomic<pagepool_pool*>, PAGEPOOL_MAX_DEVICES> pools_{};
};

inline Pools& pools = *new Pools;

} // namespace pagepool
