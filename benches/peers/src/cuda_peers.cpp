// Runs events through PyTorch's allocator or cudaMallocAsync, for cuda_peers.rs.
//
// The argument is "pytorch" or "async". After "pytorch" may come Python's library, pagepool's, and
// its class for PyTorch, which then takes the place of PyTorch's allocator.
//
// Commands come on stdin, and each gets a line back:
//   load SLOTS STREAMS COUNT, then COUNT times BYTES SLOT STREAM
//   pass BATCH   the nanoseconds of each BATCH events
//   fits BYTES   1 if a pass from empty survives that cap, else 0; for "pytorch" only
//   peak         the most bytes reserved
//   empty        gives all memory back
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace {

namespace torch_cache = c10::cuda::CUDACachingAllocator;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void install_pagepool(const char* python, const char* library, const char* allocator) {
  // The package's library is a Python module, and needs Python's symbols even with no interpreter.
  const bool has_library = dlopen(python, RTLD_NOW | RTLD_GLOBAL) && dlopen(library, RTLD_NOW);
  void* loaded = has_library ? dlopen(allocator, RTLD_NOW) : nullptr;
  void* install = loaded ? dlsym(loaded, "pagepool_torch_install") : nullptr;
  const char* problem = install ? reinterpret_cast<const char* (*)()>(install)() : dlerror();
  if (problem != nullptr) throw std::runtime_error(problem);
}

struct PyTorch {
  PyTorch() { torch_cache::init(c10::cuda::device_count()); }

  void* allocate(size_t bytes, cudaStream_t stream) {
    return torch_cache::raw_alloc_with_stream(bytes, stream);
  }

  void free(void* address, cudaStream_t) { torch_cache::raw_delete(address); }

  uint64_t peak() { return torch_cache::getDeviceStats(0).reserved_bytes[0].peak; }

  void cap(uint64_t bytes) {
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total));
    if (bytes > free) throw std::runtime_error("the cap is more than the device has free");
    torch_cache::setMemoryFraction(static_cast<double>(bytes) / total, 0);
  }

  void empty() {
    torch_cache::emptyCache();
    torch_cache::resetPeakStats(0);
  }
};

struct Async {
  cudaMemPool_t pool = nullptr;

  Async() {
    check(cudaDeviceGetDefaultMemPool(&pool, 0));
    // By default it would give everything back at each synchronisation.
    set(cudaMemPoolAttrReleaseThreshold, UINT64_MAX);
  }

  void set(cudaMemPoolAttr attribute, uint64_t value) {
    check(cudaMemPoolSetAttribute(pool, attribute, &value));
  }

  void* allocate(size_t bytes, cudaStream_t stream) {
    void* address = nullptr;
    check(cudaMallocAsync(&address, bytes, stream));
    return address;
  }

  void free(void* address, cudaStream_t stream) { check(cudaFreeAsync(address, stream)); }

  uint64_t peak() {
    uint64_t bytes = 0;
    check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &bytes));
    return bytes;
  }

  void empty() {
    check(cudaMemPoolTrimTo(pool, 0));
    set(cudaMemPoolAttrReservedMemHigh, 0);
  }
};

struct Event {
  size_t bytes;
  uint32_t slot, stream;
};

struct Held {
  void* address;
  cudaStream_t stream;
};

struct Replay {
  std::vector<Event> events;
  std::vector<Held> held;
  std::vector<cudaStream_t> streams{nullptr};

  void load() {
    size_t slots = 0, stream_count = 0, count = 0;
    std::cin >> slots >> stream_count >> count;
    held.assign(slots, {});
    while (streams.size() < stream_count) streams.push_back(c10::cuda::getStreamFromPool());
    events.resize(count);
    for (Event& event : events) std::cin >> event.bytes >> event.slot >> event.stream;
  }

  template <class Allocator>
  std::vector<std::chrono::nanoseconds> pass(Allocator& allocator, size_t batch) {
    std::vector<std::chrono::nanoseconds> times(events.size() / batch);
    auto event = events.begin();
    for (auto& time : times) {
      const auto start = std::chrono::steady_clock::now();
      for (const auto end = event + batch; event != end; ++event) {
        Held& slot = held[event->slot];
        if (event->bytes > 0) {
          slot.stream = streams[event->stream];
          slot.address = allocator.allocate(event->bytes, slot.stream);
        } else {
          allocator.free(slot.address, slot.stream);
          slot.address = nullptr;
        }
      }
      time = std::chrono::steady_clock::now() - start;
    }
    free_the_rest(allocator);
    return times;
  }

  bool fits(PyTorch& allocator, uint64_t bytes) {
    allocator.empty();
    allocator.cap(bytes);
    try {
      pass(allocator, events.size());
      return true;
    } catch (const c10::OutOfMemoryError&) {
      free_the_rest(allocator);
      return false;
    }
  }

  template <class Allocator>
  void free_the_rest(Allocator& allocator) {
    for (Held& slot : held) {
      if (slot.address != nullptr) allocator.free(slot.address, slot.stream);
      slot = {};
    }
    check(cudaDeviceSynchronize());
  }
};

template <class Allocator>
void serve() {
  Allocator allocator;
  Replay replay;
  for (std::string command; std::cin >> command; std::cout << std::endl) {
    if (size_t batch = 0; command == "pass" && std::cin >> batch) {
      for (auto time : replay.pass(allocator, batch)) std::cout << time.count() << ' ';
    } else if (uint64_t bytes = 0; command == "fits" && std::cin >> bytes) {
      if constexpr (std::is_same_v<Allocator, PyTorch>) std::cout << replay.fits(allocator, bytes);
    } else if (command == "load") {
      replay.load();
    } else if (command == "peak") {
      std::cout << allocator.peak();
    } else if (command == "empty") {
      allocator.empty();
    } else {
      throw std::runtime_error("unknown command " + command);
    }
  }
}

}  // namespace

int main(int count, char** arguments) try {
  std::ios::sync_with_stdio(false);
  check(cudaFree(nullptr));
  if (count == 5) install_pagepool(arguments[2], arguments[3], arguments[4]);
  count >= 2 && std::string(arguments[1]) == "pytorch" ? serve<PyTorch>() : serve<Async>();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
