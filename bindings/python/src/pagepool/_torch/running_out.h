// Making room in one allocator for the other, and reporting that there is none.

#pragma once

#include "private_pools.h"

namespace pagepool {

// They give back tensors that other processes have finished with, and whatever else has registered.
inline void run_free_memory_callbacks() {
  auto* registry = c10::FreeCudaMemoryCallbacksRegistry();
  for (const auto& name : registry->Keys()) {
    registry->Create(name)->Execute();
  }
}

// Frees what neither allocator would find by itself, before a second try.
inline void make_room(DeviceIndex device, cudaStream_t stream) {
  ledger.with_counts(device, [](Counts& counts) { counts.note(&DeviceStats::num_alloc_retries); });
  run_free_memory_callbacks();
  // During a capture of PyTorch's own, the native allocator refuses.
  if ((pools.stats(device).open_captures == 0 || !private_pools.is_any_open()) &&
      !is_capturing(stream)) {
    native.empty_cache({0, 0});
  }
}

class RunningOut {
 public:
  void attach(caching::OutOfMemoryObserver observer) {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  // Tells all who want to know, and throws. `explanation` follows "CUDA out of memory. ", which
  // libraries look for that retry with a smaller batch.
  [[noreturn]] void fail(
      size_t bytes,
      DeviceIndex device,
      cudaStream_t stream,
      const std::string& explanation) {
    const Counts counts = ledger.with_counts(device, [](Counts& counts) {
      counts.note(&DeviceStats::num_ooms);
      return counts;
    });
    const size_t free = free_bytes(device), limit = pools.stats(device).limit;
    if (history.is_wanted()) {
      const Context context = history.gather(caching::RecordContext::STATE);
      history.record(TraceEntry::OOM, device, free, bytes, stream, context);
    }
    c10::reportOutOfMemoryToProfiler(
        bytes, counts.allocated(), counts.reserved(), c10::Device(c10::kCUDA, device));
    std::unique_lock lock(mutex_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) {
      observer(device, bytes, limit, free);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. ", explanation);
  }

  static size_t free_bytes(DeviceIndex device) {
    c10::cuda::CUDAGuard guard(device);
    size_t free = 0, total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    return free;
  }

 private:
  std::mutex mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

inline RunningOut& running_out = *new RunningOut;

} // namespace pagepool
