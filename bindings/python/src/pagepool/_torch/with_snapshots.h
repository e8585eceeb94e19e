// The part of PyTorch's allocator interface that is about snapshots and history. Each allocator
// records its own memory.

#pragma once

#include <cstdlib>

#include "segments.h"
#include "with_private_pools.h"

namespace pagepool {

class WithSnapshots : public WithPrivatePools {
 public:
#if PAGEPOOL_TORCH >= 211
  caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
    return merged(pool, with_traces, [&] { return native->snapshot(pool, with_traces); });
  }

  void recordHistory(
      bool enabled,
      caching::CreateContextFn gather,
      size_t most_entries,
      caching::RecordContext when,
      bool clears,
      const std::vector<std::string>& skipped) override {
    History::Settings settings{enabled, gather, most_entries, when, {}};
    for (const auto& name : skipped) {
      settings.skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    }
    if (native.is_caching()) {
      native->recordHistory(enabled, gather, most_entries, when, clears, skipped);
    }
    history.configure(std::move(settings), clears);
  }
#else
  caching::SnapshotInfo snapshot(MempoolId_t pool) override {
    return merged(pool, true, [&] { return native->snapshot(pool); });
  }

  void recordHistory(
      bool enabled,
      caching::CreateContextFn gather,
      size_t most_entries,
      caching::RecordContext when,
      bool clears) override {
    if (native.is_caching()) {
      native->recordHistory(enabled, gather, most_entries, when, clears);
    }
    history.configure({enabled, gather, most_entries, when, {}}, clears);
  }
#endif

  bool isHistoryEnabled() override {
    return history.is_enabled();
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& words) override {
    if (history.is_wanted()) {
      history.annotate(words);
    }
  }

  void pushCompileContext(std::string& name) override {
    native->pushCompileContext(name);
    Notes::to_change().compiling.push_back(name);
  }

  void popCompileContext() override {
    native->popCompileContext();
    if (auto& compiling = Notes::to_change().compiling; !compiling.empty()) {
      compiling.pop_back();
    }
  }

  // ProcessGroupNCCL attaches one, and goes by it to register a `MemPool`'s new segments.
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    if (native.is_caching()) {
      native->attachAllocatorTraceTracker(tracker);
    }
    history.attach(std::move(tracker));
    if (nccl_registers_all_segments()) {
      TORCH_WARN_ONCE(
          "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK covers only graphs and MemPools under "
          "pagepool, whose own memory moves, and so snapshots leave out its segments");
    }
  }

#if PAGEPOOL_TORCH >= 210
  void setUserMetadata(const std::string& metadata) override {
    if (native.is_caching()) {
      native->setUserMetadata(metadata);
    }
    Notes::to_change().metadata = metadata;
  }

  std::string getUserMetadata() override {
    return Notes::of_thread ? Notes::of_thread->metadata : "";
  }
#endif

#if PAGEPOOL_TORCH >= 212
  Context getContextForPointer(const void* pointer) override {
    const auto entry = ledger.find(pointer);
    return entry ? entry->context : native->getContextForPointer(pointer);
  }
#endif

#if PAGEPOOL_TORCH >= 214
  bool supportsUserMetadata() override {
    return true;
  }

  void annotateMemory(const void* pointer, const std::string& metadata) override {
    const auto entry = ledger.find(pointer);
    if (!entry) {
      return native->annotateMemory(pointer, metadata);
    }
    const Context context = history.gather(caching::RecordContext::ALLOC);
    history.record(
        {TraceEntry::ANNOTATE, entry->device, address_of(pointer), entry->bytes, entry->stream,
         {0, 0}, 0, context, "N/A", metadata});
  }
#endif

 private:
  // It then registers each segment of a snapshot with the network, for good. Other chunks may come
  // to lie at a pool's addresses, and collectives would go on using the old ones.
  static bool nccl_registers_all_segments() {
    const char* value = std::getenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
    value = value ? value : std::getenv("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
    return value != nullptr && std::string_view("1tTyY").find(value[0]) != std::string_view::npos;
  }

  static caching::SnapshotInfo merged(MempoolId_t pool, bool with_traces, auto native_snapshot) {
    const bool shows_pools = pool == MempoolId_t{0, 0} && !nccl_registers_all_segments();
    std::vector<caching::SegmentInfo> segments;
    for (DeviceIndex device = 0; shows_pools && device < c10::cuda::device_count(); device++) {
      if (pools.existing(device)) {
        complete_held(device);
        std::ranges::move(segments_of(device, ledger.layout(device)), std::back_inserter(segments));
      }
    }
    auto snapshot = native.is_caching() ? native_snapshot() : caching::SnapshotInfo{};
    std::ranges::move(segments, std::back_inserter(snapshot.segments));
    std::ranges::sort(snapshot.segments, {}, [](const auto& segment) {
      return std::pair(segment.device, segment.address);
    });
    if (with_traces) {
      history.add_to(snapshot);
    }
    return snapshot;
  }
};

} // namespace pagepool
