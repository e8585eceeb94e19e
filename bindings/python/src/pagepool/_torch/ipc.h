// The handles by which `torch.multiprocessing` shares the pools' tensors between processes.

#pragma once

#include <c10/cuda/CUDAException.h>

#include "ledger.h"

namespace pagepool::ipc {

// PyTorch's own allocator takes the first byte for a version that it does not know, and refuses the
// handle. It takes any handle of 64 bytes for the driver's, so these are longer. `ipc.py` knows the
// mark too.
inline constexpr std::string_view kMark = "\x7fpagepool ";
inline constexpr std::string_view kRefusal =
    "refusal: the sender could not share its CUDA tensor: ";

inline caching::ShareableHandle share(void* pointer, const Entry& entry) {
  const char* ticket = nullptr;
  size_t offset = 0;
  if (pagepool_internal_export(entry.device, pointer, entry.bytes, &ticket, &offset) !=
      PAGEPOOL_OK) {
    // A queue pickles on a thread that only prints an exception, and its receiver would wait for
    // ever. So the receiver is the one to raise it.
    return {0, c10::str(kMark, kRefusal, pagepool_last_error(), " ")};
  }
  if (ticket != nullptr) {
    return {static_cast<ptrdiff_t>(offset), c10::str(kMark, ticket)};
  }
  // A direct pool's pages are plain allocations, which any receiver can open.
  const uintptr_t base = ledger.base_of(entry.device, pointer);
  cudaIpcMemHandle_t handle{};
  C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(base)));
  return {static_cast<ptrdiff_t>(address_of(pointer) - base), {handle.reserved, sizeof handle}};
}

// The memory that other processes have shared, for as long as any tensor lies in it.
class Imports {
 public:
  std::shared_ptr<void> open(const std::string& handle) {
    const std::string ticket = handle.substr(kMark.size());
    TORCH_CHECK(!ticket.starts_with(kRefusal), "pagepool: ", ticket.substr(ticket.find(' ') + 1));
    const Key key{c10::cuda::current_device(), ticket};
    if (std::lock_guard lock(mutex_); open_.contains(key)) {
      if (auto known = open_[key].lock()) {
        return known;
      }
    }
    void* start = nullptr;
    pagepool_import* import = nullptr;
    TORCH_CHECK(
        pagepool_internal_import(key.first, ticket.c_str(), &start, &import) == PAGEPOOL_OK,
        "pagepool cannot receive a CUDA tensor: ",
        pagepool_last_error());
    std::shared_ptr<void> memory(start, [this, key, import](void*) {
      pagepool_internal_close(import);
      std::lock_guard lock(mutex_);
      if (open_[key].expired()) {
        open_.erase(key);
      }
    });
    std::lock_guard lock(mutex_);
    open_[key] = memory;
    return memory;
  }

 private:
  using Key = std::pair<DeviceIndex, std::string>;

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<void>> open_;
};

inline Imports& imports = *new Imports;

} // namespace pagepool::ipc
