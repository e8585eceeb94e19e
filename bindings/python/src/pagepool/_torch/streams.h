// PyTorch's streams as the pools get them. Another library's may be destroyed at any time.

#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <optional>

#include "pools.h"

namespace pagepool {

// PyTorch never destroys its own streams. Another library's has its handle for an id.
inline bool is_external(CUDAStream stream) {
  return stream.id() > 2 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream());
}

inline bool is_capturing(cudaStream_t stream) {
  auto status = cudaStreamCaptureStatusNone;
  // The legacy stream never is, and asking about it can fail during another's capture.
  if (stream != nullptr && stream != cudaStreamLegacy) {
    C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  }
  return status != cudaStreamCaptureStatusNone;
}

inline void warn_of_external_streams() {
  TORCH_WARN_ONCE(
      "pagepool may use an external stream until the process ends. Keep it alive, or call "
      "pagepool.shared_pool(device).retire_stream(handle) before it is destroyed.");
}

// Says whether it worked. A repeat is a lookup, and the pool alone knows when a handle was retired.
inline bool allow_destruction(DeviceIndex device, cudaStream_t stream) {
  // It depends on the driver and the settings, which all the shared pools have in common.
  static std::atomic<bool> is_unavailable{false};
  if (is_unavailable.load(std::memory_order_relaxed)) {
    return false;
  }
  const auto status = pagepool_allow_destruction(pools.of(device), stream);
  if (status == PAGEPOOL_UNAVAILABLE) {
    is_unavailable.store(true, std::memory_order_relaxed);
    return false;
  }
  check(status);
  return true;
}

// The handle of a stream that the pool is about to remember.
inline cudaStream_t handle_for_use(CUDAStream stream) {
  if (C10_UNLIKELY(is_external(stream)) &&
      !allow_destruction(stream.device_index(), stream.stream())) {
    warn_of_external_streams();
  }
  return stream.stream();
}

// The handle for `pagepool_drop`, which remembers the stream unless use may be undeclared.
inline cudaStream_t handle_for_drop(CUDAStream stream) {
  if (C10_UNLIKELY(is_external(stream))) {
    static const bool is_remembered = [] {
      const char* settings = nullptr;
      check(pagepool_settings(nullptr, &settings));
      return std::strstr(settings, "\nundeclared_use = false") != nullptr;
    }();
    if (is_remembered) {
      warn_of_external_streams();
    }
  }
  return stream.stream();
}

// Set when CUDA starts.
inline std::atomic<bool> has_one_device{false};

// `cudaGetDevice` takes a lock of the driver's, and costs nearly as much as the pool's hit.
inline DeviceIndex current_device() {
  if (has_one_device.load(std::memory_order_relaxed)) {
    return 0;
  }
  DeviceIndex device = -1;
  if (const auto status = c10::cuda::GetDevice(&device); status != cudaSuccess) [[unlikely]] {
    C10_CUDA_CHECK(status);
  }
  return device;
}

// Nothing once the thread is ending, when PyTorch's table of its streams is gone.
inline std::optional<CUDAStream> current_stream(DeviceIndex device) {
  thread_local bool is_ending = false;
  if (is_ending) {
    return std::nullopt;
  }
  const auto stream = c10::cuda::getCurrentCUDAStream(device);
  // Made after that table, and so destroyed before it.
  thread_local struct Watch {
    ~Watch() {
      is_ending = true;
    }
  } watch;
  return stream;
}

// Like `handle_for_use`, for a bare handle, which does not say whose stream it is.
inline void announce_handle(DeviceIndex device, cudaStream_t stream) {
  if (stream == nullptr) {
    return;
  }
  if (const auto current = current_stream(device); current && current->stream() == stream) {
    handle_for_use(*current);
  } else {
    allow_destruction(device, stream);
  }
}

// A thread's first `cudaMalloc` leaves a context current, and code that calls the driver counts on
// it. One that is current already stays, as it may be a green context. Call it once a pool is made.
inline void ensure_context(DeviceIndex device) {
  thread_local DeviceIndex checked = -1;
  if (checked != device) [[unlikely]] {
    // The runtime has no such call, and the pool has loaded the driver.
    static const auto get_current = reinterpret_cast<int (*)(void**)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuCtxGetCurrent"));
    void* context = nullptr;
    if (get_current == nullptr || get_current(&context) != 0 || context == nullptr) {
      C10_CUDA_CHECK(cudaSetDevice(device));
    }
    checked = device;
  }
}

} // namespace pagepool
