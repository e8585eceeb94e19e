// Keeping the workspaces of cuBLAS for the graphs that may use them.
//
// PyTorch frees them whatever graphs there are: from 2.12 when any graph of their stream is
// destroyed, and in every version when `torch.compile` captures. The native allocator then leaves
// the memory with its stream, where the pool would hand it on.

#pragma once

#include <dlfcn.h>

#include "private_pools.h"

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

inline bool is_in_torch_cuda(const void* code) {
  static const void* wanted = library_of(reinterpret_cast<void*>(at::cuda::getChosenWorkspaceSize));
  // Each lookup goes through a library's symbols.
  static auto& answers = *new std::map<const void*, bool>;
  static auto& mutex = *new std::mutex;
  std::lock_guard lock(mutex);
  const auto known = answers.find(code);
  return known != answers.end() ? known->second : answers[code] = library_of(code) == wanted;
}

// For a capture that has just begun on `origin`, whoever's it is.
//
// PyTorch does not say which buffers they are. They have one of two sizes, are not on the default
// stream, which is never captured, and are asked for by libtorch_cuda itself. A new tensor is asked
// for by libtorch_cpu, so only one that was resized to such a size is kept in vain.
inline void keep_workspaces(size_t device, uint64_t origin) noexcept try {
  auto found = ledger.find_all([&](const Entry& entry) {
    return entry.device == static_cast<DeviceIndex>(device) && entry.stream != nullptr;
  });
  std::erase_if(found, [](const Ledger::Found& it) { return !is_in_torch_cuda(it.caller); });
  // Another library's capture runs PyTorch's cuBLAS only on a stream where that has run before.
  const auto is_on_origin = [&](const Ledger::Found& it) { return address_of(it.stream) == origin; };
  if (!private_pools.is_any_open() && std::ranges::none_of(found, is_on_origin)) {
    return;
  }
  for (const Ledger::Found& it : found) {
    if (it.bytes == at::cuda::getChosenWorkspaceSize() ||
        it.bytes == at::cuda::getCUDABlasLtWorkspaceSize()) {
      ledger.visit(it.pointer, [](DeviceIndex, const pagepool_buffer* buffer) {
        pagepool_internal_keep_for_captures(buffer);
      });
    }
  }
} catch (const std::exception& error) {
  TORCH_WARN_ONCE("a graph does not keep the workspaces of cuBLAS: ", error.what());
}

} // namespace pagepool
