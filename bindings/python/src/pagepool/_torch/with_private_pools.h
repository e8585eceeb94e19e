// The part of PyTorch's allocator interface that is about private pools.

#pragma once

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "tensors.h"

namespace pagepool {

// The base refuses, by name, any call that a later PyTorch adds.
struct WithPrivatePools : torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
  WithPrivatePools() : CUDAPluggableAllocator(nullptr, nullptr) {}

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, PrivatePools::Filter wants)
      override {
    private_pools.begin({device, id}, std::move(wants));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    private_pools.end({device, id});
  }

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    private_pools.release({device, id});
  }

#if PAGEPOOL_TORCH >= 211
  using Custom = std::shared_ptr<caching::CUDAAllocator>;
#else
  using Custom = caching::CUDAAllocator*;
#endif

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, Custom allocator) override {
    if (allocator || !private_pools.make_in_region({device, id})) {
      native->createOrIncrefPool(device, id, std::move(allocator));
    }
    private_pools.add_user({device, id});
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    return native->getPoolUseCount(device, id);
  }

#if PAGEPOOL_TORCH >= 211
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool lends) override {
    native->setUseOnOOM(device, id, private_pools.set_lends({device, id}, lends));
  }
#else
  void setUseOnOOM(DeviceIndex device, MempoolId_t id) override {
    if (private_pools.set_lends({device, id}, true)) {
      native->setUseOnOOM(device, id);
    }
  }
#endif

  bool checkPoolLiveAllocations(
      DeviceIndex device,
      MempoolId_t id,
      const std::unordered_set<void*>& expected) override {
    return native->checkPoolLiveAllocations(device, id, expected);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id)
      override {
    return native->getCheckpointState(device, id);
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device,
      std::shared_ptr<caching::AllocatorState> state) override {
    auto delta = native->setCheckpointPoolState(device, std::move(state));
    for (c10::DataPtr& data : delta.dataptrs_allocd) {
      data = with_our_deleter(data.release_context(), device);
    }
    native.absorb(device);
    return delta;
  }

#if PAGEPOOL_TORCH >= 210
  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    native->setNoSplit(device, id);
  }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native->getExpandableSegmentSizes(device);
  }
#endif

#if PAGEPOOL_TORCH >= 213
  void markCaptureBegin(DeviceIndex device) override {
    native->markCaptureBegin(device);
  }

  void markCaptureEnd(DeviceIndex device) override {
    native->markCaptureEnd(device);
  }

  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override {
    const DeviceIndex device = c10::cuda::current_device();
    TORCH_CHECK_NOT_IMPLEMENTED(
        private_pools.want(device, c10::cuda::getCurrentCUDAStream(device)),
        "pagepool cannot put a tensor at a chosen address, except in a graph's pool or a MemPool");
    auto data =
        with_our_deleter(native->allocateWithAddress(bytes, address).release_context(), device);
    native.absorb(device);
    return data;
  }
#endif

#if PAGEPOOL_TORCH >= 216
  bool isCaptureContext(DeviceIndex device) override {
    return native->isCaptureContext(device);
  }

  void restoreExpandableSegment(
      DeviceIndex device,
      cudaStream_t stream,
      MempoolId_t id,
      bool is_small,
      size_t address,
      size_t reserved,
      size_t step,
      caching::Expandable_Segments_Handle_Type handles,
      const std::vector<std::pair<size_t, size_t>>& mapped) override {
    native->restoreExpandableSegment(
        device, stream, id, is_small, address, reserved, step, handles, mapped);
    native.absorb(device);
  }
#endif
};

} // namespace pagepool
