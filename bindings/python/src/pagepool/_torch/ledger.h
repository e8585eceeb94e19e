// The buffers that PyTorch has from the pools, which also have other libraries'.
//
// The class keeps this table itself, so that one lock covers a tensor's entry and PyTorch's counts.
// A pointer that is not in it is the native allocator's.

#pragma once

#include <c10/util/ScopeExit.h>

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "counts.h"
#include "spin_lock.h"
#include "table.h"

namespace pagepool {

struct Entry {
  size_t bytes;
  cudaStream_t stream;
  DeviceIndex device;
  // Whether `record_stream` has named another stream.
  bool is_recorded = false;
  // Whether other processes have been offered it.
  bool is_shared = false;
  // Where it was made, while history is on.
  Context context;
};

// An entry with its memory.
struct Tensor : Entry {
  pagepool_buffer buffer;
  // The threads that are using `buffer` with the ledger unlocked.
  int visitors = 0;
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
  Ranges placed, lent;
  std::map<uintptr_t, Entry> live, held;
};

// The pools report to it with their locks held, so nothing calls a pool under its own lock.
class Ledger {
 public:
  // Public, to be held across a fork.
  SpinLock lock;
  // Set in a forked child, which lacks the threads that were visiting tensors.
  bool is_inherited = false;

  // Moves `tensor` in, unless buffers that are held might give a false peak. Then `complete` those
  // first, and insist.
  [[gnu::always_inline]] bool add(void* pointer, Tensor& tensor, bool insists) {
    std::lock_guard guard(lock);
    Device& device = devices_[tensor.device];
    if (!insists && !device.held.empty() && device.counts.would_raise_active_peak(tensor.bytes)) {
      return false;
    }
    device.counts.allocated((tensors_.insert(pointer) = std::move(tensor)).bytes);
    return true;
  }

  // Moves a tensor out, if it is one of these. One that was recorded is *held* from now on, until
  // it is known to be complete.
  [[gnu::always_inline]] bool remove(void* pointer, Tensor& tensor) {
    std::lock_guard guard(lock);
    auto* slot = tensors_.unlink(pointer);
    if (slot == nullptr) {
      return false;
    }
    if (slot->value.visitors > 0) [[unlikely]] {
      await_visitors(slot->value);
    }
    tensor = std::move(slot->value);
    tensors_.vacate(slot);
    Device& device = devices_[tensor.device];
    device.counts.freed(tensor.bytes);
    if (tensor.is_recorded) [[unlikely]] {
      hold(device, address_of(pointer), tensor);
    } else {
      device.counts.completed(tensor.bytes);
    }
    return true;
  }

  // Calls `edit` with a tensor's entry, and then with no lock held `action` with its device and its
  // buffer, which no thread frees meanwhile. False if there is no such tensor.
  bool visit(void* pointer, auto edit, auto action) {
    std::unique_lock guard(lock);
    Tensor* tensor = tensors_.find(pointer);
    if (tensor == nullptr) {
      return false;
    }
    edit(*tensor);
    tensor->visitors += 1;
    guard.unlock();
    const auto leave = c10::make_scope_exit([&] { guard.lock(), tensor->visitors -= 1; });
    action(tensor->device, &tensor->buffer);
    return true;
  }

  bool visit(void* pointer, auto action) {
    return visit(pointer, [](Entry&) {}, action);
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
    const Tensor* tensor = tensors_.find(pointer);
    return tensor ? std::optional<Entry>(*tensor) : std::nullopt;
  }

  std::vector<void*> find_all(auto wanted) {
    std::vector<void*> found;
    std::lock_guard guard(lock);
    tensors_.for_each([&](void* pointer, const Tensor& tensor) {
      if (wanted(pointer, tensor)) {
        found.push_back(pointer);
      }
    });
    return found;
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

  void lend(DeviceIndex device, uintptr_t address, size_t bytes) {
    std::lock_guard guard(lock);
    devices_[device].lent[address] = bytes;
    devices_[device].counts.change_lent(bytes);
  }

  void end_loan(DeviceIndex device, uintptr_t address) {
    std::lock_guard guard(lock);
    if (const auto loan = devices_[device].lent.extract(address)) {
      devices_[device].counts.change_lent(-static_cast<int64_t>(loan.mapped()));
    }
  }

  // The start of the chunk, or of the driver's allocation, in which a live buffer starts.
  uintptr_t base_of(DeviceIndex device, void* pointer) {
    std::lock_guard guard(lock);
    return start_around(devices_[device].placed, address_of(pointer)).value_or(address_of(pointer));
  }

  Layout layout(DeviceIndex device) {
    std::lock_guard guard(lock);
    Layout layout{devices_[device].placed, devices_[device].lent, {}, devices_[device].held};
    tensors_.for_each([&](void* pointer, const Entry& entry) {
      if (entry.device == device) {
        layout.live.emplace(address_of(pointer), entry);
      }
    });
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
    // The pool's buffers that are segments of the native allocator.
    Ranges lent;
  };

  [[gnu::cold]] void await_visitors(const Tensor& tensor) {
    while (tensor.visitors > 0 && !is_inherited) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    }
  }

  [[gnu::noinline]] static void hold(Device& device, uintptr_t address, const Entry& entry) {
    // An earlier buffer at this address was complete before this one could have it.
    if (const auto earlier = device.held.extract(address)) {
      device.counts.completed(earlier.mapped().bytes);
    }
    device.held.emplace(address, entry);
  }

  Table<Tensor> tensors_;
  std::array<Device, PAGEPOOL_MAX_DEVICES> devices_;
};

// Never destroyed, like the other parts, since tensors are freed until the process ends.
inline Ledger& ledger = *new Ledger;

} // namespace pagepool
