// The lock of the path that every tensor takes.

#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace pagepool {

// It costs one atomic exchange where a mutex costs two. An unlock wakes nobody, so waiters poll:
// briefly at full speed, then asleep, which lets a holder of lower priority run.
class SpinLock {
 public:
  [[gnu::always_inline]] void lock() {
    if (is_locked_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      wait();
    }
  }

  void unlock() {
    is_locked_.store(false, std::memory_order_release);
  }

 private:
  [[gnu::cold]] void wait() {
    for (size_t round = 0; is_locked_.load(std::memory_order_relaxed) ||
         is_locked_.exchange(true, std::memory_order_acquire);
         round++) {
      if (round > 1020) {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      } else if (round > 1000) {
        std::this_thread::yield();
      }
    }
  }

  std::atomic<bool> is_locked_{false};
};

} // namespace pagepool
