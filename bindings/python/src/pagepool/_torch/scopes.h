// A capture scope in the pool for each of PyTorch's graph captures.
//
// What a capture allocates is the native allocator's. The scope keeps the pool from breaking the
// capture, and keeps the pool's own memory that the graph needs: older tensors that it drops, and
// the workspaces of cuBLAS.

#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <thread>

#include "streams.h"
#include "workspaces.h"

namespace pagepool {

// Nothing calls the native allocator under its lock, as that may free tensors under its own.
class Scopes {
 public:
  void open(PoolKey key, cudaStream_t stream) {
    std::lock_guard lock(mutex_);
    close_ended(true, stream);
    TORCH_CHECK(!scopes_.count(key), "another graph is being captured into this memory pool");
    auto* pool = pools.of(key.first);
    uint64_t& memory = memories_[key][stream];
    if (memory == 0) {
      check(pagepool_create_graph_memory(pool, &memory));
    }
    check(pagepool_begin_capture(pool, memory, stream));
    scopes_[key] = {memory, stream, std::this_thread::get_id()};
    has_scopes_ = true;
    keep_workspaces(key.first, stream);
  }

  // `torch.cond` ends and begins its pool for each branch, while the capture goes on.
  void close_unless_capturing(PoolKey key) {
    std::lock_guard lock(mutex_);
    const auto found = scopes_.find(key);
    if (found != scopes_.end() && is_capturing(found->second.stream)) {
      found->second.has_begun = found->second.has_branches = true;
    } else if (found != scopes_.end()) {
      close(key);
    }
  }

  // For a pool whose last graph is gone. A launch may be queued on a stream that pagepool has never
  // seen, so the memory stays until `settle` has waited for the whole device.
  void release(PoolKey key) {
    std::lock_guard lock(mutex_);
    for (const auto [stream, memory] : memories_[key]) {
      unused_[key.first].push_back(memory);
    }
    memories_.erase(key);
  }

  // Unless that would break a capture, gives the pool the memory of graphs that are gone, after a
  // wait for the device. Without any it waits only if it `must_wait`. False if there is a capture.
  bool settle(DeviceIndex device, bool must_wait) {
    std::lock_guard lock(mutex_);
    close_ended(true, std::nullopt);
    // No scope of PyTorch's can open while we have the lock.
    if (pools.stats(device).open_captures > 0) {
      return false;
    }
    auto& unused = unused_[device];
    if (must_wait || !unused.empty()) {
      c10::cuda::CUDAGuard guard(device);
      // A capture on another device forbids the wait too, unless this thread is relaxed.
      c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      c10::cuda::device_synchronize();
    }
    for (; !unused.empty(); unused.pop_back()) {
      check(pagepool_release_graph_memory(pools.of(device), unused.back(), nullptr));
    }
    return true;
  }

  bool is_any_open() const {
    return has_scopes_.load(std::memory_order_relaxed);
  }

  // Comes before each allocation.
  void tidy() {
    if (is_any_open()) [[unlikely]] {
      std::lock_guard lock(mutex_);
      close_ended(false, std::nullopt);
    }
  }

  // The stream that stands for `stream` in the pool. A branch of `torch.cond` is a capture of its
  // own, on a stream that is destroyed afterwards, and its memory is the outer graph's.
  CUDAStream outer(CUDAStream stream) {
    if (is_any_open() && is_external(stream)) [[unlikely]] {
      std::lock_guard lock(mutex_);
      for (const auto& [key, scope] : scopes_) {
        if (scope.has_branches && key.first == stream.device_index() && is_capturing(stream)) {
          return c10::cuda::getStreamFromExternal(scope.stream, key.first);
        }
      }
    }
    return stream;
  }

 private:
  struct Scope {
    uint64_t memory;
    cudaStream_t stream;
    std::thread::id thread;
    bool has_begun = false;
    bool has_branches = false;
  };

  // Older PyTorchs do not end a capture that fails. `wanted` is about to be captured.
  void close_ended(bool is_between_captures, std::optional<cudaStream_t> wanted) {
    for (auto next = scopes_.begin(); next != scopes_.end();) {
      auto& [key, scope] = *next++;
      const bool is_ours = scope.thread == std::this_thread::get_id();
      if (is_capturing(scope.stream)) {
        scope.has_begun = true;
      } else if (scope.has_begun || scope.stream == wanted || (is_ours && is_between_captures)) {
        close(key);
      }
    }
  }

  void close(PoolKey key) {
    const uint64_t memory = scopes_.extract(key).mapped().memory;
    has_scopes_ = !scopes_.empty();
    check(pagepool_end_capture(pools.of(key.first), memory));
  }

  std::mutex mutex_;
  // The numbers of each private pool's graph memory. As with the native allocator, only graphs that
  // were captured on one stream share any.
  std::map<PoolKey, std::map<cudaStream_t, uint64_t>> memories_;
  std::map<PoolKey, Scope> scopes_;
  std::map<DeviceIndex, std::vector<uint64_t>> unused_;
  std::atomic<bool> has_scopes_{false};
};

inline Scopes& scopes = *new Scopes;

} // namespace pagepool
