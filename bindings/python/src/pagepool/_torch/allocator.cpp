// PyTorch's CUDA allocator, on pagepool's shared pools.

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>
#include <pthread.h>

#include "graphs.h"
#include "ledger.h"
#include "pools.h"
#include "refusals.h"
#include "streams.h"

namespace pagepool {
namespace {

using c10::DeviceIndex;
using c10::cuda::CUDAStream;

// Never destroyed, since tensors are freed until the process ends.
Ledger& ledger = *new Ledger;
Graphs& graphs = *new Graphs;

// Puts the buffer's own stream behind its work on other devices, which the pool then sees.
void await_other_devices(const Entry& entry) {
  for (CUDAStream stream : entry.abroad) {
    c10::cuda::CUDAGuard guard(stream.device_index());
    cudaEvent_t event = nullptr;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    C10_CUDA_CHECK(cudaEventRecord(event, stream.stream()));
    guard.set_index(entry.device);
    C10_CUDA_CHECK(cudaStreamWaitEvent(entry.stream, event, 0));
    C10_CUDA_CHECK(cudaEventDestroy(event));
  }
}

void tell_profiler(void* pointer, int64_t change, DeviceIndex device) {
  const DeviceStats stats = ledger.stats(device);
  c10::reportMemoryUsageToProfiler(
      pointer,
      change,
      stats.allocated_bytes[0].current,
      stats.reserved_bytes[0].current,
      c10::Device(c10::kCUDA, device));
}

void give_back(void* pointer, const Entry& entry) {
  auto* pool = pagepool_find_shared(entry.device);
  await_other_devices(entry);
  // The pool decides whether the current stream counts as a user. Within a capture no memory
  // changes streams, so there it need not.
  const auto current = current_stream(entry.device);
  cudaStream_t stream = current ? handle_for_drop(*current) : entry.stream;
  const bool stays =
      stream == entry.stream || (entry.capture != 0 && entry.capture == graphs.capture_of(stream));
  auto status = stays ? pagepool_free(pool, pointer) : pagepool_drop(pool, pointer, stream);
  if (status != PAGEPOOL_DEVICE_LOST) {
    check(status);
  }
  if (C10_UNLIKELY(c10::memoryProfilingEnabled())) {
    tell_profiler(pointer, -static_cast<int64_t>(Ledger::rounded(entry.bytes)), entry.device);
  }
}

void release(void* pointer) {
  if (pointer == nullptr) {
    return;
  }
  const Entry entry = ledger.remove(pointer);
  if (const auto* tracer = c10::impl::GPUTrace::get_trace(); C10_UNLIKELY(tracer)) {
    (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
  }
  // Destructors call this. Memory that is not given back cannot be corrupted.
  try {
    give_back(pointer, entry);
  } catch (const c10::Error& error) {
    TORCH_WARN_ONCE("a tensor's memory stays in use: ", error.what_without_backtrace());
  }
}

class Allocator final : public Refusals {
 public:
  std::string name() override {
    return "pagepool";
  }

  c10::DataPtr allocate(size_t bytes) override {
    const DeviceIndex device = c10::cuda::current_device();
    const auto current = current_stream(device);
    void* pointer = take(bytes, device, current ? handle_for_use(*current) : nullptr);
    return {pointer, pointer, &release, c10::Device(c10::kCUDA, device)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return &release;
  }

  void* raw_alloc(size_t bytes) override {
    return allocate(bytes).release_context();
  }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    const DeviceIndex device = c10::cuda::current_device();
    if (const auto current = current_stream(device); current && current->stream() == stream) {
      handle_for_use(*current);
    } else if (bytes != 0) {
      // A bare handle does not say whose stream it is.
      allow_destruction(device, stream);
    }
    return take(bytes, device, stream);
  }

  void raw_delete(void* pointer) override {
    release(pointer);
  }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    // A tensor may wrap memory that is not ours.
    if (data.get() == nullptr || data.get_deleter() != &release) {
      return;
    }
    void* pointer = data.get_context();
    const DeviceIndex device = ledger.get(pointer).device;
    if (stream.device_index() != device) {
      return ledger.use_abroad(pointer, stream);
    }
    check(pagepool_use_on(pool_of(device), pointer, handle_for_use(stream)));
  }

  void* getBaseAllocation(void* pointer, size_t* bytes) override {
    const Entry entry = ledger.get(pointer);
    if (bytes != nullptr) {
      *bytes = entry.bytes;
    }
    return pointer;
  }

  void emptyCache(c10::MempoolId_t) override {
    for (int device = 0; device < PAGEPOOL_MAX_DEVICES; device++) {
      if (auto* pool = pagepool_find_shared(device)) {
        // Scripts count on the wait for the whole device that `cudaFree` has.
        const pagepool_stats stats = stats_of(device);
        graphs.settle(device, stats.cached + stats.pending > 0);
        check(pagepool_trim(pool, 0, nullptr));
      }
    }
  }

  // The most that cuDNN may try to take for a workspace.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    pool_of(device);
    const pagepool_stats stats = stats_of(device);
    const size_t in_use = stats.reserved + stats.spilled - stats.cached - stats.pending;
    const size_t ceiling = std::min(stats.limit, stats.reserved + getMemoryInfo(device).first);
    *largest = std::max(*largest, ceiling - std::min(ceiling, in_use));
  }

  double getMemoryFraction(DeviceIndex device) override {
    pool_of(device);
    const pagepool_stats stats = stats_of(device);
    return std::min(1.0, static_cast<double>(stats.limit) / stats.capacity);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "the fraction must be from 0 to 1, not ", fraction);
    auto* pool = pool_of(device);
    const auto bytes = static_cast<size_t>(fraction * stats_of(device).capacity);
    check(pagepool_set_limit(pool, fraction < 1 ? bytes : SIZE_MAX));
  }

  DeviceStats getDeviceStats(DeviceIndex device) override {
    return ledger.stats(valid(device));
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    ledger.reset_totals(valid(device));
  }

  void resetPeakStats(DeviceIndex device) override {
    ledger.reset_peaks(valid(device));
    if (auto* pool = pagepool_find_shared(device)) {
      check(pagepool_reset_peaks(pool));
    }
  }

  void beginAllocateToPool(
      DeviceIndex device,
      c10::MempoolId_t id,
      std::function<bool(cudaStream_t)> wants) override {
    // A graph calls this just before it begins to capture the current stream, and wants nothing
    // until then. Any other caller wants memory that is private outside a capture.
    cudaStream_t stream = handle_for_use(c10::cuda::getCurrentCUDAStream(device));
    if (wants(stream)) {
      refuse_private_pools();
    }
    graphs.begin({device, id}, stream);
  }

  void endAllocateToPool(DeviceIndex device, c10::MempoolId_t id) override {
    graphs.end({device, id});
  }

  void releasePool(DeviceIndex device, c10::MempoolId_t id) override {
    graphs.release({device, id});
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    Refusals::enablePeerAccess(user, owner);
    check(pagepool_allow_peer(pool_of(owner), user));
  }

  // Without peer access only the second call can copy mapped memory between devices.
  cudaError_t memcpyAsync(
      void* to,
      int to_device,
      const void* from,
      int from_device,
      size_t bytes,
      cudaStream_t stream,
      bool are_peers) override {
    return are_peers || to_device == from_device
        ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)
        : cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

 private:
  static DeviceIndex valid(DeviceIndex device) {
    TORCH_CHECK(0 <= device && device < c10::cuda::device_count(), "Invalid device ", int{device});
    return device;
  }

  void* take(size_t bytes, DeviceIndex device, cudaStream_t stream) {
    if (bytes == 0) {
      return nullptr;
    }
    // A first `cudaMalloc` leaves a context current, and code that calls the driver counts on it.
    thread_local DeviceIndex started = -1;
    if (C10_UNLIKELY(started != device)) {
      C10_CUDA_CHECK(cudaSetDevice(device));
      started = device;
    }
    graphs.tidy();
    const uint64_t capture = graphs.capture_of(stream);
    auto* pool = pool_of(device);
    void* pointer = nullptr;
    auto status = pagepool_allocate(pool, bytes, stream, &pointer);
    if (status == PAGEPOOL_OUT_OF_MEMORY && graphs.settle(device, false)) {
      ledger.note(device, &DeviceStats::num_alloc_retries);
      status = pagepool_allocate(pool, bytes, stream, &pointer);
    }
    if (status == PAGEPOOL_OUT_OF_MEMORY) {
      run_out(bytes, device, pagepool_last_error());
    }
    check(status);
    ledger.add(pointer, {bytes, device, stream, capture, {}});
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) {
      tell_profiler(pointer, Ledger::rounded(bytes), device);
    }
    if (const auto* tracer = c10::impl::GPUTrace::get_trace(); C10_UNLIKELY(tracer)) {
      (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
    }
    return pointer;
  }

  [[noreturn]] void run_out(size_t bytes, DeviceIndex device, const std::string& explanation) {
    ledger.note(device, &DeviceStats::num_ooms);
    const pagepool_stats stats = stats_of(device);
    c10::reportOutOfMemoryToProfiler(
        bytes, stats.live, stats.reserved, c10::Device(c10::kCUDA, device));
    std::unique_lock lock(observers_mutex_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) {
      observer(device, bytes, stats.limit, getMemoryInfo(device).first);
    }
    // Libraries that retry with a smaller batch look for the first sentence.
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        false,
        "CUDA out of memory. On GPU ",
        int{device},
        " pagepool is ",
        explanation);
  }

  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

} // namespace
} // namespace pagepool

// Null if it worked, and else why not. Call it once.
extern "C" const char* pagepool_torch_install() {
  static std::string problem;
  try {
    auto* allocator = new pagepool::Allocator;
    torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator({allocator, [](auto*) {}});
    // `torch.accelerator` looks here instead.
    c10::SetAllocator(c10::kCUDA, allocator, 0);
    // A data loader's forked workers free the tensors that they inherit.
    auto unlock = [] { pagepool::ledger.mutex.unlock(); };
    pthread_atfork([] { pagepool::ledger.mutex.lock(); }, unlock, unlock);
    return nullptr;
  } catch (const c10::Error& error) {
    problem = error.what_without_backtrace();
  } catch (const std::exception& error) {
    problem = error.what();
  }
  return problem.c_str();
}
