// PyTorch's CUDA allocator, on pagepool's shared pools. Start at `tensors.h` for a tensor's way.

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <pthread.h>

#include "graphs.h"
#include "with_snapshots.h"

namespace pagepool {
namespace {

// PyTorch's parser of settings asserts that any `backend` in them is the allocator's name.
thread_local bool is_reading_settings = false;

class Allocator final : public WithSnapshots {
 public:
  std::string name() override {
    return is_reading_settings ? native->name() : "pagepool";
  }

  // The settings are read no earlier, since a script may set their variable after its imports.
  void init(int devices) override {
    const bool was_reading = std::exchange(is_reading_settings, true);
    const auto restore = c10::make_scope_exit([&] { is_reading_settings = was_reading; });
    caching::CUDAAllocatorConfig::instance();
    native.start(devices);
    has_one_device = devices == 1;
  }

  bool initialized() override {
    return native->initialized();
  }

  c10::DataPtr allocate(size_t bytes) override {
    const DeviceIndex device = current_device();
    const auto current = current_stream(device);
    const cudaStream_t stream = current ? current->stream() : nullptr;
    void* pointer = take_anywhere(bytes, device, stream);
    return with_our_deleter(pointer, device);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return &release;
  }

  void* raw_alloc(size_t bytes) override {
    return allocate(bytes).release_context();
  }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    return take_anywhere(bytes, current_device(), stream);
  }

  void raw_delete(void* pointer) override {
    release(pointer);
  }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    // A tensor may wrap memory that is not ours.
    if (data.get() == nullptr || data.get_deleter() != &release) {
      return;
    }
    const cudaStream_t handle = stream.stream();
    const DeviceIndex user = stream.device_index();
    const auto note = [&](Entry& entry) {
      entry.is_recorded |= handle != entry.stream || user != entry.device;
    };
    const auto declare = [&](DeviceIndex device, const pagepool_buffer* buffer) {
      check(
          device == user
              ? pagepool_internal_use_on(pools.of(device), buffer, handle)
              : pagepool_internal_use_abroad(pools.of(device), buffer, pools.of(user), handle));
    };
    if (!ledger.visit(data.get_context(), note, declare)) {
      native.record_stream(data, stream);
    }
  }

  void* getBaseAllocation(void* pointer, size_t* bytes) override {
    const auto entry = ledger.find(pointer);
    if (!entry) {
      return native->getBaseAllocation(pointer, bytes);
    }
    if (bytes != nullptr) {
      *bytes = entry->bytes;
    }
    return pointer;
  }

  void enable(bool is_cached) override {
    native.set_cached(is_cached);
  }

  bool isEnabled() const override {
    return native->isEnabled();
  }

  void emptyCache(MempoolId_t only) override {
    const Context context = history.gather(caching::RecordContext::ALL);
    const Cause cause(context);
    // First, as it may give segments back to the pools.
    native.empty_cache(only);
    for (int device = 0; device < PAGEPOOL_MAX_DEVICES && only == MempoolId_t{0, 0}; device++) {
      if (auto* pool = pools.existing(device)) {
        // Scripts count on the wait for the whole device that `cudaFree` has.
        if (const pagepool_stats stats = pools.stats(device); stats.cached + stats.pending > 0) {
          check(pagepool_internal_wait_for_device(pool));
        }
        check(pagepool_trim(pool, 0, nullptr));
      }
    }
  }

  // The most that cuDNN may try to take for a workspace.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    const pagepool_stats stats = pools.stats(device);
    const size_t theirs = ledger.with_counts(device, &Counts::native_reserved);
    const size_t held = stats.reserved + stats.spilled;
    const size_t in_use = held - std::min<size_t>(held, stats.cached + stats.pending) + theirs;
    const size_t reachable = stats.reserved + theirs + RunningOut::free_bytes(device);
    const size_t ceiling = std::min(stats.limit, reachable);
    *largest = std::max(*largest, ceiling - std::min(ceiling, in_use));
  }

  double getMemoryFraction(DeviceIndex device) override {
    const pagepool_stats stats = pools.stats(device);
    return std::min(1.0, static_cast<double>(stats.limit) / stats.capacity);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "the fraction must be from 0 to 1, not ", fraction);
    pools.set_fraction(device, fraction);
  }

  DeviceStats getDeviceStats(DeviceIndex device) override {
    const DeviceStats theirs = catch_up(device);
    return ledger.with_counts(device, [&](Counts& counts) { return counts.over(theirs); });
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    catch_up(device);
    ledger.with_counts(device, &Counts::reset_totals);
  }

  void resetPeakStats(DeviceIndex device) override {
    catch_up(device);
    ledger.with_counts(device, &Counts::reset_peaks);
    if (auto* pool = pools.existing(device)) {
      check(pagepool_reset_peaks(pool));
    }
    if (native.has_figures()) {
      native->resetPeakStats(device);
    }
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    running_out.attach(std::move(observer));
  }

#if PAGEPOOL_TORCH >= 212
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    native->attachOomRejectionObserver(std::move(observer));
  }
#endif

  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    std::optional<Entry> entry;
    const auto note = [&](Entry& found) { found.is_shared = true, entry = found; };
    ledger.visit(pointer, note, [](DeviceIndex, const pagepool_buffer*) {});
    return entry ? ipc::offers.share(pointer, *entry) : native->shareIpcHandle(pointer);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return ipc::is_ours(handle) ? ipc::open(handle) : native->getIpcDevPtr(handle);
  }

  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    native->enablePeerAccess(user, owner);
    // The pool sees a grant on the context, but other allocators may make none.
    if (!native.is_caching()) {
      check(pagepool_allow_peer(pools.of(owner), user));
    }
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
  // Brings the ledger up to date, and gives the native allocator's own figures.
  static DeviceStats catch_up(DeviceIndex device) {
    TORCH_CHECK(0 <= device && device < c10::cuda::device_count(), "Invalid device ", int{device});
    if (pools.existing(device)) {
      complete_held(device);
      private_pools.complete_held(device);
    }
    return native.stats(device);
  }
};

} // namespace
} // namespace pagepool

// Null if it worked, and else why not. Call it once.
extern "C" const char* pagepool_torch_install() {
  using namespace pagepool;
  caching::CUDAAllocator* previous = caching::get();
  if (previous->initialized()) {
    return "it has started its own allocator already";
  }
  native.adopt(previous);
  pools.first_fraction = [](DeviceIndex device) {
    // In 2.9 the question changes the current device.
    c10::cuda::CUDAGuard guard(device);
    return native.has_figures() ? native->getMemoryFraction(device) : 1.0;
  };
  pools.on_capture = &keep_for_graph;
  pagepool_internal_set_give_back(&ipc::give_back);
  pagepool_internal_set_finder([](uint64_t address, pagepool_visit visit, void* context) {
    const auto show = [&](DeviceIndex, const pagepool_buffer* buffer) { visit(context, buffer); };
    ledger.visit(reinterpret_cast<void*>(address), show);
  });
  auto* allocator = new Allocator;
  caching::allocator = allocator;
  // `torch.accelerator` looks here instead. The priority to match differs between versions.
  for (int priority = 0; priority <= UINT8_MAX; priority++) {
    c10::SetAllocator(c10::kCUDA, allocator, priority);
    if (c10::GetAllocator(c10::kCUDA) == allocator) {
      break;
    }
  }
  // A data loader's forked workers free the tensors that they inherit.
  const auto lock = [] { history.mutex.lock(), native.mutex.lock(), ledger.lock.lock(); };
  static constexpr auto unlock = [] {
    ledger.lock.unlock(), native.mutex.unlock(), history.mutex.unlock();
  };
  pthread_atfork(lock, unlock, [] { ledger.is_inherited = true, unlock(); });
  return nullptr;
}

// While this thread has it on, the allocator goes by the native one's name.
extern "C" void pagepool_torch_reading_settings(bool is_on) {
  pagepool::is_reading_settings = is_on;
}

// What graphs and MemPools have that is not from the pools, and so cannot be paused.
extern "C" size_t pagepool_torch_bytes_outside_pools() {
  size_t bytes = 0;
  for (int device = 0; device < PAGEPOOL_MAX_DEVICES; device++) {
    bytes += pagepool::ledger.with_counts(device, &pagepool::Counts::native_reserved);
  }
  return bytes;
}
