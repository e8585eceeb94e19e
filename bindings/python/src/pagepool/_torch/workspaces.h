// Keeping the workspaces of cuBLAS for the graphs that may use them.
//
// PyTorch frees them whatever graphs there are: from 2.12 when any graph of their stream is
// destroyed, and in every version when `torch.compile` captures. The native allocator then leaves
// the memory with its stream, where the pool would hand it on.

#pragma once

#include <dlfcn.h>

#include "pools.h"

// Their header needs those of four CUDA libraries.
namespace at::cuda {
size_t getChosenWorkspaceSize();
size_t getCUDABlasLtWorkspaceSize();
} // namespace at::cuda

namespace pagepool {

inline const void* library_of(const void* code) {
  Dl_info found{};
  return dladdr(code, &found) != 0 ? found.dli_fbase : nullptr;
}

// For a scope that has just been opened on `stream`. Call it on one thread at a time.
//
// PyTorch does not say which buffers they are. They have one of two sizes, are not on the default
// stream, which is never captured, and are asked for by libtorch_cuda itself. A new tensor is asked
// for by libtorch_cpu, so only one that was resized to such a size is kept in vain.
inline void keep_workspaces(DeviceIndex device, cudaStream_t stream) {
  const size_t plain = at::cuda::getChosenWorkspaceSize();
  const size_t light = at::cuda::getCUDABlasLtWorkspaceSize();
  const auto may_be_one = [&](const Entry& entry) {
    const bool has_its_size = entry.bytes == plain || entry.bytes == light;
    return has_its_size && entry.device == device && entry.stream != nullptr;
  };
  static const void* wanted = library_of(reinterpret_cast<void*>(at::cuda::getChosenWorkspaceSize));
  // Each lookup goes through a library's symbols.
  static auto& libraries = *new std::map<const void*, const void*>;
  for (const auto [pointer, caller] : ledger.find_all(may_be_one)) {
    if (!libraries.contains(caller)) {
      libraries[caller] = library_of(caller);
    }
    if (libraries[caller] == wanted) {
      ledger.visit(pointer, [&](DeviceIndex, const pagepool_buffer* buffer) {
        check(pagepool_internal_use_on(pools.of(device), buffer, stream));
      });
    }
  }
}

} // namespace pagepool
