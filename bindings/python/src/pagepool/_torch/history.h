// What `torch.cuda.memory._record_memory_history` records of pagepool's memory.

#pragma once

#include <c10/util/ApproximateClock.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "common.h"

namespace pagepool {

#if PAGEPOOL_TORCH >= 211
using c10::CachingDeviceAllocator::AnnotationEntry;
#else
using caching::AnnotationEntry;
#endif

// What a thread has asked to have noted in its entries.
struct Notes {
  std::vector<std::string> compiling;
  std::string metadata;

  // They are made on demand and never destroyed, since a thread that is ending still frees tensors.
  static inline thread_local Notes* of_thread = nullptr;

  static Notes& to_change() {
    return *(of_thread = of_thread ? of_thread : new Notes);
  }
};

// While it lasts, the segments that the pool maps or unmaps on this thread are put down to
// `context`. The pool reports them under its locks, where no stack can be gathered.
class Cause {
 public:
  explicit Cause(const Context& context) : outer_(std::exchange(of_thread_, &context)) {}
  Cause(const Cause&) = delete;

  ~Cause() {
    of_thread_ = outer_;
  }

  static Context current() {
    return of_thread_ ? *of_thread_ : nullptr;
  }

 private:
  static inline thread_local const Context* of_thread_ = nullptr;
  const Context* outer_;
};

class History {
 public:
  // Public, to be held across a fork. Nothing calls a pool under it.
  std::mutex mutex;

  struct Settings {
    bool is_enabled = false;
    caching::CreateContextFn gather = nullptr;
    size_t most_entries = 1;
    caching::RecordContext when = caching::RecordContext::NEVER;
    std::vector<TraceEntry::Action> skipped;
  };

  // Whether anyone wants entries. It is all that a tensor pays otherwise.
  bool is_wanted() const {
    return is_wanted_.load(std::memory_order_relaxed);
  }

  bool is_enabled() {
    std::lock_guard lock(mutex);
    return settings_.is_enabled;
  }

  void configure(Settings settings, bool clears) {
    std::lock_guard lock(mutex);
    settings_ = std::move(settings);
    settings_.most_entries = std::max<size_t>(settings_.most_entries, 1);
    if (clears || !settings_.is_enabled) {
      entries_.clear();
      annotations_.clear();
    }
    is_wanted_ = settings_.is_enabled || !trackers_.empty();
  }

  void attach(caching::AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex);
    trackers_.push_back(std::move(tracker));
    is_wanted_ = true;
  }

  // The caller's stack, if stacks are kept at this `level`. It may take the GIL, so hold no lock.
  Context gather(caching::RecordContext level) {
    std::unique_lock lock(mutex);
    const auto gather =
        settings_.is_enabled && settings_.when >= level ? settings_.gather : nullptr;
    lock.unlock();
    return gather ? gather() : nullptr;
  }

  void record(
      TraceEntry::Action action,
      DeviceIndex device,
      uintptr_t address,
      size_t bytes,
      cudaStream_t stream = nullptr,
      Context context = nullptr) {
    const Notes* notes = Notes::of_thread;
    TraceEntry entry(action, device, address, bytes, stream, {0, 0}, 0, std::move(context));
    entry.compile_context_ = notes && !notes->compiling.empty() ? notes->compiling.back() : "N/A";
#if PAGEPOOL_TORCH >= 210
    entry.user_metadata_ = notes ? notes->metadata : "";
#endif
    record(std::move(entry));
  }

  void record(TraceEntry entry) {
    std::lock_guard lock(mutex);
    entry.time_.t_ = now();
    if (settings_.when < caching::RecordContext::ALLOC) {
      entry.context_ = nullptr;
    }
    for (const auto& tracker : trackers_) {
      tracker(entry);
    }
    if (settings_.is_enabled && !std::ranges::count(settings_.skipped, entry.action_)) {
      auto& ring = entries_[entry.device_];
      push(ring, std::move(entry));
    }
  }

  // They are kept here, and not by the native allocator, so that they share the entries' clock.
  void annotate(const std::vector<std::pair<std::string, std::string>>& words) {
    AnnotationEntry annotation(c10::cuda::current_device(), 0);
    for (const auto& [name, value] : words) {
      annotation.recordUserMetadata(name, value);
    }
    std::lock_guard lock(mutex);
    annotation.time_.t_ = now();
    if (settings_.is_enabled) {
      push(annotations_, std::move(annotation));
    }
  }

  // Merges the entries into the native allocator's, by time.
  void add_to(caching::SnapshotInfo& snapshot) {
    std::lock_guard lock(mutex);
    snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
    auto& traces = snapshot.device_traces;
    traces.resize(std::max<size_t>(traces.size(), c10::cuda::device_count()));
    for (size_t device = 0; device < traces.size(); device++) {
      // The native allocator runs out before the pool has been trimmed for it, which is no failure.
      std::erase_if(traces[device], [](auto& entry) { return entry.action_ == TraceEntry::OOM; });
      const auto time = [](const TraceEntry& entry) { return entry.time_.t_; };
      std::vector<TraceEntry> both;
      std::ranges::merge(
          entries_[device], traces[device], std::back_inserter(both), {}, time, time);
      traces[device].assign(both.end() - std::min(both.size(), settings_.most_entries), both.end());
    }
  }

 private:
  // In microseconds, and never earlier than before, whatever is done to the system's clock.
  time_t now() {
    return latest_ = std::max(latest_, c10::getTime() / 1000);
  }

  template <class T>
  void push(std::deque<T>& ring, T entry) {
    ring.push_back(std::move(entry));
    while (ring.size() > settings_.most_entries) {
      ring.pop_front();
    }
  }

  std::atomic<bool> is_wanted_{false};
  Settings settings_;
  time_t latest_ = 0;
  std::map<DeviceIndex, std::deque<TraceEntry>> entries_;
  std::deque<AnnotationEntry> annotations_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
};

inline History& history = *new History;

} // namespace pagepool
