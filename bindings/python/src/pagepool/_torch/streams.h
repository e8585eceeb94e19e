// The calling thread's device, stream and context.

#pragma once

#include <dlfcn.h>

#include <atomic>
#include <optional>

#include "pools.h"

namespace pagepool {

inline bool is_capturing(cudaStream_t stream) {
  auto status = cudaStreamCaptureStatusNone;
  // The legacy stream never is, and asking about it can fail during another's capture.
  if (stream != nullptr && stream != cudaStreamLegacy) {
    C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  }
  return status != cudaStreamCaptureStatusNone;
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
