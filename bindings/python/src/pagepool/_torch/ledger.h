// The buffers that PyTorch has from the pools, which also have other libraries'.

#pragma once

#include <c10/util/flat_hash_map.h>

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "counts.h"
#include "spin_lock.h"

namespace pagepool {

struct Entry {
  size_t bytes;
  cudaStream_t stream;
  DeviceIndex device;
  // Whether `record_stream` has named another stream of its device.
  bool is_recorded = false;

  // What few buffers have.
  struct Extras {
    Context context;
    // The streams of other devices that use it, which the pool cannot be told about.
    std::vector<CUDAStream> abroad;
  };
  std::shared_ptr<Extras> extras;

  Context context() const {
    return extras ? extras->context : nullptr;
  }
};

// Sizes by address.
using Ranges = std::map<uintptr_t, size_t>;

// The start of the range that `address` lies in.
inline std::optional<uintptr_t> start_around(const Ranges& ranges, uintptr_t address) {
  auto above = ranges.upper_bound(address);
  if (above == ranges.begin() || address - std::prev(above)->first >= std::prev(above)->second) {
    return std::nullopt;
  }
  return std::prev(above)->first;
}

// What a snapshot shows of one device's pool.
struct Layout {
  Ranges placed;
  std::map<uintptr_t, Entry> live, held;
};

// The pools report to it with their locks held, so nothing calls a pool under its own lock.
class Ledger {
 public:
  // Public, to be held across a fork.
  SpinLock lock;

  // Moves `entry` in, unless buffers that are held might give a false peak. Then `complete` those
  // first, and insist.
  bool add(void* pointer, Entry& entry, bool insists) {
    std::lock_guard guard(lock);
    Device& device = devices_[entry.device];
    if (!insists && !device.held.empty() && device.counts.would_raise_active_peak(entry.bytes)) {
      return false;
    }
    device.counts.allocated(entry.bytes);
    entries_.emplace(pointer, std::move(entry));
    return true;
  }

  // A buffer that was recorded is *held* from now on, until it is known to be complete.
  std::optional<Entry> remove(void* pointer) {
    std::lock_guard guard(lock);
    const auto found = entries_.find(pointer);
    if (found == entries_.end()) {
      return std::nullopt;
    }
    std::optional<Entry> entry = std::move(found->second);
    entries_.erase(found);
    Device& device = devices_[entry->device];
    device.counts.freed(entry->bytes);
    if (entry->is_recorded) [[unlikely]] {
      hold(device, address_of(pointer), *entry);
    } else {
      device.counts.completed(entry->bytes);
    }
    return entry;
  }

  bool holds_any(DeviceIndex device) {
    std::lock_guard guard(lock);
    return !devices_[device].held.empty();
  }

  // Takes out the held buffers that lie in none of the pool's `pending` pages.
  std::map<uintptr_t, Entry> complete(DeviceIndex index, const Ranges& pending) {
    std::map<uintptr_t, Entry> done;
    std::lock_guard guard(lock);
    Device& device = devices_[index];
    for (auto next = device.held.begin(); next != device.held.end();) {
      if (const auto held = next++; !start_around(pending, held->first)) {
        device.counts.completed(held->second.bytes);
        done.insert(device.held.extract(held));
      }
    }
    return done;
  }

  std::optional<Entry> find(const void* pointer) {
    std::lock_guard guard(lock);
    const auto found = entries_.find(const_cast<void*>(pointer));
    return found == entries_.end() ? std::nullopt : std::optional(found->second);
  }

  // The buffers of a device that are `wanted`.
  std::vector<void*> find_all(DeviceIndex device, auto wanted) {
    std::vector<void*> found;
    std::lock_guard guard(lock);
    for (const auto& [pointer, entry] : entries_) {
      if (entry.device == device && wanted(entry)) {
        found.push_back(pointer);
      }
    }
    return found;
  }

  // Notes that `stream` uses a buffer, and gives the buffer's device if it is one of these.
  std::optional<DeviceIndex> record(void* pointer, CUDAStream stream) {
    const cudaStream_t handle = stream.stream();
    std::lock_guard guard(lock);
    const auto found = entries_.find(pointer);
    if (found == entries_.end()) {
      return std::nullopt;
    }
    Entry& entry = found->second;
    if (stream.device_index() == entry.device) {
      entry.is_recorded |= handle != entry.stream;
      return entry.device;
    }
    entry.extras = entry.extras ? entry.extras : std::make_shared<Entry::Extras>();
    auto& abroad = entry.extras->abroad;
    if (std::find(abroad.begin(), abroad.end(), stream) == abroad.end()) {
      abroad.push_back(stream);
    }
    return entry.device;
  }

  void pool_changed(DeviceIndex index, pagepool_change change, uintptr_t address, size_t bytes) {
    std::lock_guard guard(lock);
    Device& device = devices_[index];
    device.counts.pool_changed(change, bytes);
    if (change == PAGEPOOL_PLACED) {
      device.placed[address] = bytes;
    } else if (change == PAGEPOOL_UNPLACED) {
      device.placed.erase(address);
    }
  }

  // The start of the chunk, or of the driver's allocation, in which a live buffer starts.
  uintptr_t base_of(DeviceIndex device, void* pointer) {
    std::lock_guard guard(lock);
    return start_around(devices_[device].placed, address_of(pointer)).value_or(address_of(pointer));
  }

  Layout layout(DeviceIndex device) {
    std::lock_guard guard(lock);
    Layout layout{devices_[device].placed, {}, devices_[device].held};
    for (const auto& [pointer, entry] : entries_) {
      if (entry.device == device) {
        layout.live.emplace(address_of(pointer), entry);
      }
    }
    return layout;
  }

  auto with_counts(DeviceIndex device, auto action) {
    std::lock_guard guard(lock);
    return std::invoke(action, devices_[device].counts);
  }

 private:
  struct Device {
    Counts counts;
    // Freed, but perhaps still in use on a stream that `record_stream` has named.
    std::map<uintptr_t, Entry> held;
    // The addresses where the pool has memory.
    Ranges placed;
  };

  [[gnu::noinline]] static void hold(Device& device, uintptr_t address, const Entry& entry) {
    // An earlier buffer at this address was complete before this one could have it.
    if (const auto earlier = device.held.extract(address)) {
      device.counts.completed(earlier.mapped().bytes);
    }
    device.held.emplace(address, entry);
  }

  ska::flat_hash_map<void*, Entry> entries_;
  std::array<Device, PAGEPOOL_MAX_DEVICES> devices_;
};

// Never destroyed, like the other parts, since tensors are freed until the process ends.
inline Ledger& ledger = *new Ledger;

} // namespace pagepool
