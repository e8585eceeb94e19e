// One device's figures for `torch.cuda.memory_stats`, over pagepool and the native allocator.

#pragma once

#include "common.h"

namespace pagepool {

// What `memory_allocated` counts: PyTorch's rounding, which is the pool's too by default.
inline size_t rounded(size_t bytes) {
  return (bytes + 511) / 512 * 512;
}

// Both allocators change the same figures, so a peak is that of their sum.
class Counts {
 public:
  [[gnu::always_inline]] void allocated(size_t bytes) {
    change_allocated(bytes, &Stat::increase);
    change_active(bytes, &Stat::increase);
  }

  [[gnu::always_inline]] void freed(size_t bytes) {
    change_allocated(bytes, &Stat::decrease);
  }

  // Follows `freed`, once no other stream holds the memory.
  [[gnu::always_inline]] void completed(size_t bytes) {
    change_active(bytes, &Stat::decrease);
  }

  bool would_raise_active_peak(size_t bytes) const {
    const auto rises = [&](size_t kind) {
      const Stat& stat = both_.active_bytes[kind];
      return stat.current + static_cast<int64_t>(rounded(bytes)) > stat.peak;
    };
    return rises(kAll) || rises(kind_of(bytes));
  }

  // The pool does not keep small buffers apart, so all its memory counts as large.
  void pool_changed(pagepool_change change, size_t bytes) {
    const bool rises = change == PAGEPOOL_RESERVED || change == PAGEPOOL_PLACED;
    const bool is_segment = change == PAGEPOOL_PLACED || change == PAGEPOOL_UNPLACED;
    for (auto kind : {kAll, kLarge}) {
      Stat& stat = is_segment ? both_.segment[kind] : both_.reserved_bytes[kind];
      (stat.*(rises ? &Stat::increase : &Stat::decrease))(is_segment ? 1 : bytes);
    }
    (rises ? both_.num_device_alloc : both_.num_device_free) += is_segment;
  }

  // Takes in what the native allocator has done since its last figures. Its running totals are
  // never reset, so figures that a slower thread brings late are lower, and change nothing.
  void absorb(const DeviceStats& native) {
    const auto rise = [](int64_t& seen, int64_t now) {
      return now > seen ? now - std::exchange(seen, now) : 0;
    };
    for (auto figure : kFigures) {
      for (auto kind : {kAll, kSmall, kLarge}) {
        Stat &seen = (native_.*figure)[kind], &sum = (both_.*figure)[kind];
        // One call may both raise and lower a figure, in an order that is not known.
        const int64_t up = rise(seen.allocated, (native.*figure)[kind].allocated);
        const int64_t down = rise(seen.freed, (native.*figure)[kind].freed);
        sum = {sum.current + up - down, sum.peak, sum.allocated + up, sum.freed + down};
        sum.peak = std::max(sum.peak, sum.current);
      }
    }
    for (auto count : kCalls) {
      both_.*count += rise(native_.*count, native.*count);
    }
  }

  void note(int64_t DeviceStats::* event) {
    both_.*event += 1;
  }

  // The pool lends the native allocator a segment, or gets one back. Both count it as reserved.
  void change_lent(int64_t bytes) {
    lent_ += bytes;
    // The native allocator's small pool has segments of 2 MiB, and its large pool none so small.
    for (auto kind : {kAll, std::abs(bytes) <= (2 << 20) ? kSmall : kLarge}) {
      Stat& stat = both_.reserved_bytes[kind];
      stat.current -= bytes;
      (bytes > 0 ? stat.allocated : stat.freed) -= std::abs(bytes);
    }
  }

  size_t lent() const {
    return lent_;
  }

  // All that the native allocator has.
  size_t native_segments() const {
    return native_.reserved_bytes[kAll].allocated - native_.reserved_bytes[kAll].freed;
  }

  // The part of that which is not the pool's too.
  size_t native_reserved() const {
    return native_segments() - std::min(native_segments(), lent_);
  }

  size_t reserved() const {
    return both_.reserved_bytes[kAll].current;
  }

  size_t allocated() const {
    return both_.allocated_bytes[kAll].current;
  }

  // The sums, with whatever only the native allocator counts.
  DeviceStats over(DeviceStats native) const {
    for (auto figure : kFigures) {
      native.*figure = both_.*figure;
    }
    for (auto count : kCalls) {
      native.*count = both_.*count;
    }
    native.num_alloc_retries = both_.num_alloc_retries;
    native.num_ooms = both_.num_ooms;
    return native;
  }

  void reset_peaks() {
    for_each_stat(&Stat::reset_peak);
  }

  void reset_totals() {
    for_each_stat(&Stat::reset_accumulated);
    for (auto count : kCalls) {
      both_.*count = 0;
    }
    both_.num_alloc_retries = both_.num_ooms = 0;
  }

 private:
  using Stat = c10::CachingAllocator::Stat;
  using StatType = c10::CachingAllocator::StatType;
  using Change = void (Stat::*)(size_t);

  static constexpr auto kAll = static_cast<size_t>(StatType::AGGREGATE);
  static constexpr auto kSmall = static_cast<size_t>(StatType::SMALL_POOL);
  static constexpr auto kLarge = static_cast<size_t>(StatType::LARGE_POOL);

  static constexpr std::array kFigures{
      &DeviceStats::allocation,
      &DeviceStats::segment,
      &DeviceStats::active,
      &DeviceStats::inactive_split,
      &DeviceStats::allocated_bytes,
      &DeviceStats::reserved_bytes,
      &DeviceStats::active_bytes,
      &DeviceStats::inactive_split_bytes,
      &DeviceStats::requested_bytes};
  static constexpr std::array kCalls{
      &DeviceStats::num_device_alloc,
      &DeviceStats::num_device_free,
      &DeviceStats::num_sync_all_streams};

  static size_t kind_of(size_t bytes) {
    return bytes <= (1 << 20) ? kSmall : kLarge;
  }

  [[gnu::always_inline]] void change_allocated(size_t bytes, Change change) {
    for (auto kind : {kAll, kind_of(bytes)}) {
      (both_.allocation[kind].*change)(1);
      (both_.allocated_bytes[kind].*change)(rounded(bytes));
    }
  }

  [[gnu::always_inline]] void change_active(size_t bytes, Change change) {
    for (auto kind : {kAll, kind_of(bytes)}) {
      (both_.active[kind].*change)(1);
      (both_.active_bytes[kind].*change)(rounded(bytes));
      (both_.requested_bytes[kind].*change)(bytes);
    }
  }

  void for_each_stat(void (Stat::*action)()) {
    for (auto figure : kFigures) {
      for (Stat& stat : both_.*figure) {
        (stat.*action)();
      }
    }
  }

  DeviceStats both_;
  // The native allocator's running totals, as far as `both_` has them.
  DeviceStats native_;
  size_t lent_ = 0;
};

} // namespace pagepool
