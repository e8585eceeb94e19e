// Tensors between processes. `ipc.py` is the other half.

#pragma once

#include <c10/cuda/CUDAException.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "pools.h"

namespace pagepool::ipc {

// How a ticket begins, and what `ipc.py` puts before one, with a receipt.
inline constexpr std::string_view kMark = "\x7fpagepool";
inline constexpr std::string_view kWithReceipt = "\x7freceipt";

// In PyTorch's file of counters, they follow a header of this many bytes.
inline constexpr size_t kCountersStart = 64;

// Zeroes PyTorch's count of a tensor's receivers. No other tensor ever has the same counter.
//
// The sender may be removing the file just now. `at::RefcountedMapAllocator` would then remove it a
// second time, and abort the process for failing to.
inline void give_back(const pagepool_receipt* receipt) noexcept {
  const std::string name(receipt->file, strnlen(receipt->file, sizeof receipt->file));
  const int file = name.starts_with("/torch_") ? shm_open(name.c_str(), O_RDWR, 0) : -1;
  if (file < 0) {
    return;
  }
  const size_t bytes = kCountersStart + (size_t{receipt->counter} + 1) * sizeof(int64_t);
  if (lseek(file, 0, SEEK_END) >= static_cast<off_t>(bytes)) {
    if (void* all = mmap(nullptr, bytes, PROT_WRITE, MAP_SHARED, file, 0); all != MAP_FAILED) {
      static_cast<int64_t*>(all)[bytes / sizeof(int64_t) - 1] = 0;
      munmap(all, bytes);
    }
  }
  close(file);
}

// The tensors that other processes may open, each until it is freed.
class Offers {
 public:
  caching::ShareableHandle share(void* pointer, const Entry& entry) {
    std::lock_guard lock(mutex_);
    pagepool_offer*& offer = all_[pointer];
    if (offer == nullptr) {
      auto* pool = pools.of(entry.device);
      check(pagepool_internal_offer(pool, address_of(pointer), entry.bytes, &offer));
    }
    if (offer != nullptr) {
      size_t bytes = 0;
      const char* ticket = pagepool_internal_ticket(offer, &bytes);
      caching::ShareableHandle handle{0, {ticket, bytes}};
      // A refusal in place of a ticket is not kept, as its cause may pass.
      if (ticket[kMark.size()] == 0) {
        pagepool_internal_withdraw(std::exchange(offer, nullptr));
      }
      return handle;
    }
    // A direct pool's pages are plain allocations, which any receiver can open.
    const uintptr_t base = ledger.base_of(entry.device, pointer);
    cudaIpcMemHandle_t handle{};
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(base)));
    return {static_cast<ptrdiff_t>(address_of(pointer) - base), {handle.reserved, sizeof handle}};
  }

  [[gnu::cold]] void withdraw(void* pointer) {
    // In a forked child the lock may be held for good.
    if (ledger.is_inherited) {
      return;
    }
    std::lock_guard lock(mutex_);
    if (const auto found = all_.extract(pointer); found && found.mapped() != nullptr) {
      pagepool_internal_withdraw(found.mapped());
    }
  }

 private:
  std::mutex mutex_;
  std::map<void*, pagepool_offer*> all_;
};

inline Offers& offers = *new Offers;

inline bool is_ours(std::string_view handle) {
  return handle.starts_with(kMark) || handle.starts_with(kWithReceipt);
}

// PyTorch is about to wait for this stream. With that done first, the sender mostly has its tensor
// back by the time that the drop returns.
inline void wait_for_current_stream(DeviceIndex device) noexcept {
  try {
    C10_CUDA_CHECK(cudaStreamSynchronize(c10::cuda::getCurrentCUDAStream(device).stream()));
  } catch (const std::exception&) {
    // PyTorch's own wait reports it.
  }
}

inline std::shared_ptr<void> open(std::string_view handle) {
  std::optional<pagepool_receipt> receipt;
  if (const size_t head = kWithReceipt.size() + sizeof *receipt;
      handle.starts_with(kWithReceipt) && handle.size() >= head) {
    std::memcpy(&receipt.emplace(), handle.data() + kWithReceipt.size(), sizeof *receipt);
    handle.remove_prefix(head);
  }
  const DeviceIndex device = c10::cuda::current_device();
  // Its trims let go of what is kept mapped.
  pools.of(device);
  void* start = nullptr;
  pagepool_import* import = nullptr;
  const auto status = pagepool_internal_open(
      device, handle.data(), handle.size(), receipt ? &*receipt : nullptr, &start, &import);
  TORCH_CHECK(
      status == PAGEPOOL_OK, "pagepool cannot receive a CUDA tensor: ", pagepool_last_error());
  return {start, [import, receipt, device](void*) {
            if (receipt) {
              wait_for_current_stream(device);
            }
            pagepool_internal_close(import, receipt ? &*receipt : nullptr);
          }};
}

} // namespace pagepool::ipc
