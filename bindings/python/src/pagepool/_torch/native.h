// The *native* allocator: the one that PyTorch had before, which goes on serving private pools.
//
// It may take the GIL and free tensors under its own lock, so it is called under none of ours.

#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include "region_segments.h"

namespace pagepool {

class Native {
 public:
  // It guards the uncached tensors. Public, to be held across a fork.
  std::mutex mutex;

  void adopt(caching::CUDAAllocator* allocator) {
    allocator_ = allocator;
    is_caching_ = allocator->name() == "native";
  }

  // It reads its variable once, and so this waits for the start of CUDA.
  void start(int devices) {
    allocator_->init(devices);
    // While it is disabled it gives the deleter of uncached memory.
    const bool was_enabled = allocator_->isEnabled();
    allocator_->enable(true);
    deleter_ = allocator_->raw_deleter();
    allocator_->enable(was_enabled);
    is_never_cached_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    is_uncached_ = is_never_cached_ || !was_enabled;
  }

  caching::CUDAAllocator* operator->() const {
    return allocator_;
  }

  // It is not if `backend:cudaMallocAsync` or a plug-in came first. Those have no running totals,
  // snapshots or history, and nothing else that `MemPool` and the graph trees need.
  bool is_caching() const {
    return is_caching_;
  }

  bool has_figures() const {
    return is_caching_ && allocator_->initialized();
  }

  // Whether each tensor is to have an allocation of its own from the driver, for a memory checker.
  bool is_uncached() const {
    return is_uncached_.load(std::memory_order_relaxed);
  }

  void set_cached(bool is_cached) {
    allocator_->enable(is_cached);
    is_uncached_ = is_never_cached_ || !is_cached;
  }

  void* allocate(size_t bytes, DeviceIndex device, cudaStream_t stream) {
    if (is_uncached()) {
      // It has a deleter of its own, which has to outlast a change of that setting.
      c10::DataPtr data = allocator_->allocate(bytes);
      void* pointer = data.get();
      std::lock_guard lock(mutex);
      uncached_.emplace(pointer, std::move(data));
      return pointer;
    }
    keep_within_limit(device);
    RegionSegments::stream = stream;
    void* pointer = allocator_->raw_alloc_with_stream(bytes, stream);
    absorb(device);
    return pointer;
  }

  // Checkpoints make blocks unseen, so any pointer that pagepool does not know comes here.
  void free(void* pointer) {
    std::unique_lock lock(mutex);
    const auto uncached = uncached_.extract(pointer);
    lock.unlock();
    if (!uncached) {
      TORCH_CHECK(deleter_ != nullptr, "invalid device pointer: ", pointer);
      deleter_(pointer);
      absorb_all();
    }
  }

  void record_stream(const c10::DataPtr& data, CUDAStream stream) {
    if (std::lock_guard lock(mutex); uncached_.contains(data.get())) {
      return;
    }
    // It ignores memory that has another deleter than its own.
    c10::DataPtr own(data.get(), data.get(), deleter_, data.device());
    const auto disown = c10::make_scope_exit([&] { own.release_context(); });
    allocator_->recordStream(own, stream);
  }

  // It looks at the streams that `record_stream` has named only in a request outside any private
  // pool, and gets no others. So while it holds a block for them, this makes one.
  void complete_held(DeviceIndex device) {
    const DeviceStats now = stats(device);
    if (now.active[0].current > now.allocation[0].current && !is_uncached()) {
      c10::cuda::CUDAGuard guard(device);
      c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      try {
        free(allocate(1, device, nullptr));
      } catch (const c10::OutOfMemoryError&) {
        // It has looked before it ran out.
        absorb(device);
      }
    }
  }

  void empty_cache(MempoolId_t pool) {
    // In this mode a free does not break a capture that another thread has just begun.
    std::optional<c10::cuda::CUDAStreamCaptureModeGuard> relaxed;
    if (last_device_ >= 0) {
      relaxed.emplace(cudaStreamCaptureModeRelaxed);
    }
    allocator_->emptyCache(pool);
    absorb_all();
  }

  // Its figures, which the ledger has taken in.
  DeviceStats stats(DeviceIndex device) {
    DeviceStats stats;
    stats.max_split_size = -1;
    if (has_figures()) {
      stats = allocator_->getDeviceStats(device);
      ledger.with_counts(device, [&](Counts& counts) { counts.absorb(stats); });
    }
    return stats;
  }

  // Brings the ledger and the pool's part of the limit up to date.
  void absorb(DeviceIndex device) {
    for (int last = last_device_; last < device;) {
      last_device_.compare_exchange_weak(last, device);
    }
    stats(device);
    share_limit(device);
  }

 private:
  void absorb_all() {
    for (int device = 0; device <= last_device_; device++) {
      if (ledger.with_counts(device, &Counts::native_segments) > 0) {
        absorb(device);
      }
    }
  }

  // Gives the limit of both allocators. A free comes here too, so a lost device is no error.
  size_t share_limit(DeviceIndex device) {
    size_t limit = SIZE_MAX;
    // Another thread may have absorbed later figures, and have told the pool before this one did.
    for (size_t told = SIZE_MAX, now = 0;
         told != (now = ledger.with_counts(device, &Counts::native_reserved));
         told = now) {
      pagepool_internal_share_limit(pagepool_find_shared(device), now, &limit);
    }
    return limit;
  }

  // Allows it what the pool leaves of the limit.
  void keep_within_limit(DeviceIndex device) {
    pools.of(device);
    const size_t limit = share_limit(device);
    const auto [pooled, lent] = ledger.with_counts(device, [](Counts& counts) {
      return std::pair(counts.reserved() - counts.native_reserved(), counts.lent());
    });
    const size_t room = limit == SIZE_MAX ? SIZE_MAX : limit - std::min(limit, pooled) + lent;
    if (is_caching_ && rooms_[device].exchange(room) != room) {
      // Half a byte more, as it rounds down.
      const double fraction = (room + 0.5) / pools.stats(device).capacity;
      allocator_->setMemoryFraction(std::min(1.0, fraction), device);
    }
  }

  caching::CUDAAllocator* allocator_ = nullptr;
  c10::DeleterFnPtr deleter_ = nullptr;
  bool is_caching_ = false;
  bool is_never_cached_ = false;
  std::atomic<bool> is_uncached_{false};
  // The highest on which it has allocated.
  std::atomic<int> last_device_{-1};
  // What it has been allowed on each device; at first a value that no limit leaves.
  struct Room : std::atomic<size_t> {
    Room() : atomic(SIZE_MAX - 1) {}
  };
  std::array<Room, PAGEPOOL_MAX_DEVICES> rooms_;
  std::unordered_map<void*, c10::DataPtr> uncached_;
};

inline Native& native = *new Native;

} // namespace pagepool
