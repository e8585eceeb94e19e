// The driver's calls that the programs make, and their checks. With OPEN_AT_RUN_TIME they are found
// as cudarc's dynamic loading does, with AS_THE_RUNTIME as the CUDA runtime does, and else linked.

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t Address;
typedef void *Handle;
typedef struct {
  char bytes[64];
} IpcHandle;

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2 };
enum { RELEASE_THRESHOLD = 4, RESERVED_NOW = 5, USED_NOW = 7, USED_PEAK = 8 };
enum { NON_BLOCKING = 1, RELAXED = 2 };
#define PER_THREAD ((Handle)2)

#define CALLS(X)                                                     \
  X(cuCtxFromGreenCtx, Handle *, Handle)                             \
  X(cuCtxSetCurrent, Handle)                                         \
  X(cuCtxSynchronize, void)                                          \
  X(cuDevResourceGenerateDesc, Handle *, void *, unsigned)           \
  X(cuDeviceGetDefaultMemPool, Handle *, int)                        \
  X(cuDeviceGetDevResource, int, void *, int)                        \
  X(cuDevicePrimaryCtxReset_v2, int)                                 \
  X(cuDevicePrimaryCtxRetain, Handle *, int)                         \
  X(cuDeviceSetMemPool, int, Handle)                                 \
  X(cuEventCreate, Handle *, unsigned)                               \
  X(cuEventDestroy_v2, Handle)                                       \
  X(cuEventRecord, Handle, Handle)                                   \
  X(cuGraphInstantiateWithFlags, Handle *, Handle, uint64_t)         \
  X(cuGraphLaunch, Handle, Handle)                                   \
  X(cuGreenCtxCreate, Handle *, Handle, int, unsigned)               \
  X(cuInit, unsigned)                                                \
  X(cuIpcCloseMemHandle, Address)                                    \
  X(cuIpcGetMemHandle, IpcHandle *, Address)                         \
  X(cuIpcOpenMemHandle_v2, Address *, IpcHandle, unsigned)           \
  X(cuLaunchHostFunc, Handle, void (*)(void *), void *)              \
  X(cuMemAllocAsync, Address *, size_t, Handle)                      \
  X(cuMemAllocAsync_ptsz, Address *, size_t, Handle)                 \
  X(cuMemAllocFromPoolAsync, Address *, size_t, Handle, Handle)      \
  X(cuMemAlloc_v2, Address *, size_t)                                \
  X(cuMemFreeAsync, Address, Handle)                                 \
  X(cuMemFreeAsync_ptsz, Address, Handle)                            \
  X(cuMemFree_v2, Address)                                           \
  X(cuMemGetAddressRange_v2, Address *, size_t *, Address)           \
  X(cuMemGetInfo_v2, size_t *, size_t *)                             \
  X(cuMemPoolCreate, Handle *, const void *)                         \
  X(cuMemPoolDestroy, Handle)                                        \
  X(cuMemPoolGetAttribute, Handle, int, uint64_t *)                  \
  X(cuMemPoolSetAccess, Handle, const int *, size_t)                 \
  X(cuMemPoolSetAttribute, Handle, int, const uint64_t *)            \
  X(cuMemPoolTrimTo, Handle, size_t)                                 \
  X(cuMemcpyDtoDAsync_v2, Address, Address, size_t, Handle)          \
  X(cuMemcpyDtoHAsync_v2, void *, Address, size_t, Handle)           \
  X(cuMemcpyHtoDAsync_v2, Address, const void *, size_t, Handle)     \
  X(cuMemsetD8Async, Address, unsigned char, size_t, Handle)         \
  X(cuStreamBeginCapture_v2, Handle, int)                            \
  X(cuStreamCreate, Handle *, unsigned)                              \
  X(cuStreamDestroy_v2, Handle)                                      \
  X(cuStreamEndCapture, Handle, Handle *)                            \
  X(cuStreamSynchronize, Handle)                                     \
  X(cuStreamWaitEvent, Handle, Handle, unsigned)

#if defined AS_THE_RUNTIME
// It names a call without its suffix, and says which version and default stream it wants.
static void look_up(const char *symbol, void **found) {
  int (*get)(const char *, void **, int, uint64_t);
  char name[64] = {0};
  memcpy(name, symbol, strcspn(symbol, "_"));
  *(void **)&get = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuGetProcAddress");
  get(name, found, 12040, strstr(symbol, "_ptsz") ? 2 : 1);
}
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
#define FIND(name, ...) look_up(#name, (void **)&name);
#elif defined OPEN_AT_RUN_TIME
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
#define FIND(name, ...) *(void **)&name = dlsym(dlopen("libcuda.so", RTLD_LAZY), #name);
#else
#define DECLARE(name, ...) int name(__VA_ARGS__);
#define FIND(name, ...)
#endif

CALLS(DECLARE)

static void find_calls(void) { CALLS(FIND) }

#define EQUAL(value, expected) equal((value), (expected), #value, __LINE__)
#define OK(call) EQUAL(call, SUCCESS)

static void equal(uint64_t value, uint64_t expected, const char *text, int line) {
  if (value != expected) {
    fprintf(stderr, "line %d: %s is %lu, not %lu\n", line, text, value, expected);
    exit(1);
  }
}
