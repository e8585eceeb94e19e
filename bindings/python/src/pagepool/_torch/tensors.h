// The way of each tensor: `take` and `release`.

#pragma once

#include <c10/core/impl/GPUTrace.h>

#include "ipc.h"
#include "running_out.h"

namespace pagepool {

// Counts the held buffers whose work on other streams has passed as free.
inline void complete_held(DeviceIndex device) {
  if (!ledger.holds_any(device)) {
    return;
  }
  Ranges pending;
  const auto note = [](void* ranges, uint64_t address, uint64_t bytes) noexcept {
    static_cast<Ranges*>(ranges)->emplace(address, bytes);
  };
  // After a failure they count as free, which costs only the accuracy of a figure.
  pagepool_internal_visit_pending(pools.of(device), note, &pending);
  for (const auto& [address, entry] : ledger.complete(device, pending)) {
    if (history.is_wanted()) {
      history.record(
          TraceEntry::FREE_COMPLETED, device, address, entry.bytes, entry.stream, entry.context);
    }
  }
}

[[gnu::cold]] inline void tell_profiler(void* pointer, int64_t change, DeviceIndex device) {
  const auto [allocated, reserved] = ledger.with_counts(
      device, [](Counts& counts) { return std::pair(counts.allocated(), counts.reserved()); });
  c10::reportMemoryUsageToProfiler(
      pointer, change, allocated, reserved, c10::Device(c10::kCUDA, device));
}

[[gnu::cold]] inline void record_allocation(void* pointer, const Entry& entry) {
  // The free of an earlier buffer at this address has to come first.
  complete_held(entry.device);
  const uintptr_t address = address_of(pointer);
  history.record(
      TraceEntry::ALLOC, entry.device, address, entry.bytes, entry.stream, entry.context);
}

[[gnu::cold]] inline void record_free(void* pointer, const Entry& entry) {
  const Context here = history.gather(caching::RecordContext::ALL);
  const auto record = [&](TraceEntry::Action action) {
    const Context context = here ? here : entry.context;
    history.record(action, entry.device, address_of(pointer), entry.bytes, entry.stream, context);
  };
  record(TraceEntry::FREE_REQUESTED);
  if (!entry.is_recorded) {
    record(TraceEntry::FREE_COMPLETED);
  }
}

inline std::string in_mib(size_t bytes) {
  return c10::str(bytes >> 20, " MiB");
}

// A private pool stays in the region that it was begun in, whichever region its requests are in.
inline void check_region_of_pool(DeviceIndex device, cudaStream_t stream) {
  const pagepool_region* region = private_pools.region_for(device, stream);
  const pagepool_region* wanted = pagepool_internal_region_for_pools();
  if (region != nullptr) {
    check(pagepool_internal_check_region(pools.of(device), region, wanted));
  }
  if (wanted != nullptr && wanted != region) {
    TORCH_WARN_ONCE(
        "a tensor is not in the current pagepool region: it stays with its CUDA graph's pool or "
        "its MemPool, which was made in another region or in none, or PyTorch's caching is off");
  }
}

[[gnu::cold]] inline void* take_from_native(size_t bytes, DeviceIndex device, cudaStream_t stream) {
  check_region_of_pool(device, stream);
  try {
    return native.allocate(bytes, device, stream);
  } catch (const c10::OutOfMemoryError&) {
    make_room(device, stream);
    check(pagepool_trim(pools.of(device), 0, nullptr));
  }
  try {
    return native.allocate(bytes, device, stream);
  } catch (const c10::OutOfMemoryError&) {
    const pagepool_stats pool = pools.stats(device);
    const auto explanation = c10::str(
        "On GPU ", int{device}, " there is no room for ", bytes, " bytes in a private pool. ",
        "Graphs and MemPools have ", in_mib(ledger.with_counts(device, &Counts::native_reserved)),
        " and pagepool has ", in_mib(pool.reserved), ", of the ", in_mib(pool.limit),
        " that they may take together. The device has ", in_mib(RunningOut::free_bytes(device)),
        " free.");
    running_out.fail(bytes, device, stream, explanation);
  }
}

// Goes on after the pool has run out. It gives native memory, or else sets `tensor` and `pointer`.
[[gnu::cold]] inline void* try_again(Tensor& tensor, void*& pointer) {
  const auto [bytes, device, stream] = std::tuple(tensor.bytes, tensor.device, tensor.stream);
  make_room(device, stream);
  const auto status =
      pagepool_internal_allocate(pools.of(device), bytes, stream, &tensor.buffer, &pointer);
  if (status != PAGEPOOL_OUT_OF_MEMORY) {
    check(status);
    return nullptr;
  }
  auto explanation = c10::str("On GPU ", int{device}, " pagepool is ", pagepool_last_error());
  // A capture that no private pool wants is another library's, and needs the pool's graph memory.
  if (private_pools.has_lender(device) && !is_capturing(stream)) {
    try {
      return native.allocate(bytes, device, stream);
    } catch (const c10::OutOfMemoryError&) {
      native.absorb(device);
    }
  }
  if (const size_t theirs = ledger.with_counts(device, &Counts::native_reserved)) {
    explanation += c10::str(
        " Graphs and MemPools have ", in_mib(theirs), " besides, which counts against any limit.");
  }
  running_out.fail(bytes, device, stream, explanation);
}

[[gnu::always_inline]] inline void* take(size_t bytes, DeviceIndex device, cudaStream_t stream) {
  auto* pool = pools.of(device);
  ensure_context(device);
  Tensor tensor;
  tensor.bytes = bytes, tensor.stream = stream, tensor.device = device;
  std::optional<Cause> cause;
  if (history.is_wanted()) [[unlikely]] {
    tensor.context = history.gather(caching::RecordContext::STATE);
    cause.emplace(tensor.context);
  }
  void* pointer = nullptr;
  const auto status = pagepool_internal_allocate(pool, bytes, stream, &tensor.buffer, &pointer);
  if (status != PAGEPOOL_OUT_OF_MEMORY) [[likely]] {
    check(status);
  } else if (void* lent = try_again(tensor, pointer)) {
    return lent;
  }

  try {
    if (pools.are_tracked()) [[unlikely]] {
      pagepool_internal_label_tensor(&tensor.buffer);
    }
    if (cause) [[unlikely]] {
      cause.reset();
      record_allocation(pointer, tensor);
    }
    for (bool insists = false; !ledger.add(pointer, tensor, insists); insists = true) {
      complete_held(device);
    }
  } catch (...) {
    const auto no_stream = [](const void*, void**) { return false; };
    pagepool_internal_drop(pool, &tensor.buffer, no_stream, nullptr);
    throw;
  }
  if (c10::memoryProfilingEnabled()) [[unlikely]] {
    tell_profiler(pointer, rounded(bytes), device);
  }
  if (const auto* tracer = c10::impl::GPUTrace::get_trace()) [[unlikely]] {
    (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, address_of(pointer));
  }
  return pointer;
}

// Memory for `stream`, from whichever allocator it is to come from.
inline void* take_anywhere(size_t bytes, DeviceIndex device, cudaStream_t stream) {
  if (bytes == 0) {
    return nullptr;
  }
  if (native.is_uncached() || private_pools.want(device, stream)) [[unlikely]] {
    return take_from_native(bytes, device, stream);
  }
  // The native allocator runs them before it grows. Only the pool knows when it is about to, so
  // here they come before the next request.
  if (pools.have_grown()) [[unlikely]] {
    run_free_memory_callbacks();
  }
  return take(bytes, device, stream);
}

// The stream under which a tensor is dropped, unless the pool counts that anyway. The pool asks for
// it only during a capture, or without `undeclared_use`.
inline bool stream_of_drop(const void* tensor, void** stream) noexcept {
  const auto& entry = *static_cast<const Tensor*>(tensor);
  try {
    if (const auto current = current_stream(entry.device)) {
      *stream = current->stream();
      return *stream != entry.stream;
    }
  } catch (const c10::Error&) {
    // The runtime has shut down, or the device is lost.
  }
  return false;
}

inline void give_back(void* pointer, Tensor& tensor) {
  if (tensor.is_shared) [[unlikely]] {
    ipc::offers.withdraw(pointer);
  }
  if (history.is_wanted()) [[unlikely]] {
    record_free(pointer, tensor);
  }
  const auto status =
      pagepool_internal_drop(pools.of(tensor.device), &tensor.buffer, &stream_of_drop, &tensor);
  if (status != PAGEPOOL_DEVICE_LOST) {
    check(status);
  }
  if (c10::memoryProfilingEnabled()) [[unlikely]] {
    tell_profiler(pointer, -static_cast<int64_t>(rounded(tensor.bytes)), tensor.device);
  }
}

// The deleter of every tensor, the native allocator's too: PyTorch compares deleters with it.
inline void release(void* pointer) {
  if (pointer == nullptr) {
    return;
  }
  Tensor tensor;
  if (!ledger.remove(pointer, tensor)) [[unlikely]] {
    return native.free(pointer);
  }
  if (const auto* tracer = c10::impl::GPUTrace::get_trace()) [[unlikely]] {
    (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, address_of(pointer));
  }
  // Destructors call this. Memory that is not given back cannot be corrupted.
  try {
    give_back(pointer, tensor);
  } catch (const c10::Error& error) {
    TORCH_WARN_ONCE("a tensor's memory stays in use: ", error.what_without_backtrace());
  } catch (const std::exception& error) {
    TORCH_WARN_ONCE("a tensor's memory stays in use: ", error.what());
  }
}

inline c10::DataPtr with_our_deleter(void* pointer, DeviceIndex device) {
  return {pointer, pointer, &release, c10::Device(c10::kCUDA, device)};
}

} // namespace pagepool
