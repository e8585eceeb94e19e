// As much of the CUDA runtime as PyTorch's allocators need, on the stand-in driver of tests/libcuda.
// It is preloaded, and hides the real runtime's functions. Kernels do nothing; copies are real.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#undef cuStreamGetCaptureInfo
CUresult cuStreamGetCaptureInfo(CUstream, CUstreamCaptureStatus*, cuuint64_t*);

#define CALL(name, parameters, body) \
  cudaError_t name parameters { return is_unloading ? cudaErrorCudartUnloading : (ready(), (cudaError_t)(body)); }

// The real runtime refuses calls from destructors that run after its own.
static int is_unloading;
static void unload(void) { is_unloading = 1; }

static CUcontext primary(int device) {
  static CUcontext contexts[2];
  if (!contexts[device]) {
    cuInit(0);
    atexit(unload);
    cuDevicePrimaryCtxRetain(&contexts[device], device);
  }
  return contexts[device];
}

static CUcontext current(void) {
  CUcontext context;
  cuCtxGetCurrent(&context);
  return context;
}

static void ready(void) {
  if (!current()) cuCtxSetCurrent(primary(0));
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = getenv("ONE_DEVICE") ? 1 : 2, cuInit(0); }
cudaError_t cudaGetDevice(int* device) { return *device = 0, !is_unloading && current() ? cuCtxGetDevice(device) : 0; }
cudaError_t cudaSetDevice(int device) { return cuCtxSetCurrent(primary(device)); }
cudaError_t cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
cudaError_t cudaGetLastError(void) { return 0; }
cudaError_t cudaPeekAtLastError(void) { return 0; }
const char* cudaGetErrorString(cudaError_t error) { return error == cudaErrorMemoryAllocation ? "out of memory" : "refused"; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Stand-in", .major = 9, .warpSize = 32, .multiProcessorCount = 8,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxGridSize = {1 << 30, 1 << 15, 1 << 15}};
  return cuDeviceTotalMem(&properties->totalGlobalMem, device);
}

CALL(cudaDeviceSynchronize, (void), cuCtxSynchronize())
CALL(cudaDeviceGetStreamPriorityRange, (int* least, int* most), (*least = 0, *most = -1, 0))
CALL(cudaDeviceCanAccessPeer, (int* can, int device, int peer), cuDeviceCanAccessPeer(can, device, peer))
CALL(cudaDeviceEnablePeerAccess, (int owner, unsigned flags), cuCtxEnablePeerAccess(primary(owner), flags))

CALL(cudaMemGetInfo, (size_t* free, size_t* total), cuMemGetInfo(free, total))
CALL(cudaMalloc, (void** at, size_t bytes), bytes ? cuMemAlloc((CUdeviceptr*)at, bytes) : (*at = 0, 0))
CALL(cudaFree, (void* at), at ? cuMemFree((CUdeviceptr)at) : 0)

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t on) {
  ready();
  if (kind == cudaMemcpyHostToDevice) return cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, on);
  if (kind == cudaMemcpyDeviceToHost) return cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, on);
  return cuMemcpyDtoDAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, on);
}

CALL(cudaStreamCreateWithPriority, (cudaStream_t* made, unsigned flags, int priority), cuStreamCreate(made, flags))
CALL(cudaStreamCreateWithFlags, (cudaStream_t* made, unsigned flags), cuStreamCreate(made, flags))
CALL(cudaStreamDestroy, (cudaStream_t stream), cuStreamDestroy(stream))
CALL(cudaStreamSynchronize, (cudaStream_t stream), cuStreamSynchronize(stream))
CALL(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags), cuStreamWaitEvent(stream, event, flags))

CALL(cudaEventCreateWithFlags, (cudaEvent_t* made, unsigned flags), cuEventCreate(made, flags))
CALL(cudaEventDestroy, (cudaEvent_t event), cuEventDestroy(event))
CALL(cudaEventRecord, (cudaEvent_t event, cudaStream_t on), cuEventRecord(event, on))
CALL(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t on, unsigned flags), cuEventRecord(event, on))
CALL(cudaEventQuery, (cudaEvent_t event), cuEventQuery(event))
CALL(cudaEventSynchronize, (cudaEvent_t event), cuEventSynchronize(event))

CALL(cudaIpcOpenMemHandle, (void** at, cudaIpcMemHandle_t handle, unsigned flags), cuIpcOpenMemHandle((CUdeviceptr*)at, *(CUipcMemHandle*)&handle, flags))
CALL(cudaIpcCloseMemHandle, (void* at), cuIpcCloseMemHandle((CUdeviceptr)at))

// An event that has crossed to another process has passed.
CALL(cudaIpcGetEventHandle, (cudaIpcEventHandle_t* handle, cudaEvent_t event), (memset(handle, 1, sizeof *handle), cuEventSynchronize(event)))
CALL(cudaIpcOpenEventHandle, (cudaEvent_t* event, cudaIpcEventHandle_t handle), cuEventCreate(event, 0))

CALL(cudaThreadExchangeStreamCaptureMode, (enum cudaStreamCaptureMode* mode), cuThreadExchangeStreamCaptureMode((void*)mode))
CALL(cudaStreamBeginCapture, (cudaStream_t stream, enum cudaStreamCaptureMode mode), cuStreamBeginCapture(stream, (int)mode))
CALL(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t* graph), cuStreamEndCapture(stream, graph))
CALL(cudaStreamIsCapturing, (cudaStream_t stream, enum cudaStreamCaptureStatus* status), cuStreamIsCapturing(stream, (void*)status))
CALL(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count), (*count = 1, 0))
CALL(cudaGraphInstantiateWithFlags, (cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long flags), cuGraphInstantiateWithFlags(made, graph, flags))
CALL(cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t on), cuGraphLaunch(graph, on))
CALL(cudaGraphDestroy, (cudaGraph_t graph), cuGraphDestroy(graph))
CALL(cudaGraphExecDestroy, (cudaGraphExec_t graph), cuGraphExecDestroy(graph))
CALL(cudaLaunchKernel, (const void* kernel, dim3 blocks, dim3 threads, void** arguments, size_t shared, cudaStream_t on), 0)

// These differ between CUDA's versions, but not in the arguments that matter here.
#define HIDE(name, function) __asm__(".globl " name "\n.type " name ", @function\n.set " name ", " #function);

int capture_info(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id) {
  cuuint64_t unwanted;
  return ready(), cuStreamGetCaptureInfo(stream, status, id ? id : &unwanted);
}
HIDE("cudaStreamGetCaptureInfo", capture_info)
HIDE("cudaStreamGetCaptureInfo_v2", capture_info)

int succeed(void) { return 0; }
HIDE("__cudaLaunchKernel", succeed)
HIDE("__cudaGetKernel", succeed)
