// The time of a warm allocation and free through the C interface, beside the driver's own
// stream-ordered allocator. It needs a GPU and no CUDA toolkit:
//
//   cargo build --release -p pagepool-c
//   cc -O2 bindings/c/benches/pairs.c -Ibindings/c/include target/release/libpagepool.a -lm -o pairs
//   ./pairs

#define _POSIX_C_SOURCE 200809L

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "pagepool.h"

enum { ROUNDS = 21, PAIRS = 10000 };
enum { OWN_POOL, SHARED_POOL, DRIVER, ALLOCATORS };
// As in cuda.h.
enum { CU_STREAM_NON_BLOCKING = 1, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4 };
#define CU_STREAM_LEGACY ((void *)0x1)
#define CU_STREAM_PER_THREAD ((void *)0x2)

static int (*cuInit)(unsigned flags);
static int (*cuDeviceGet)(int *device, int ordinal);
static int (*cuDeviceGetName)(char *name, int length, int device);
static int (*cuDevicePrimaryCtxRetain)(void **context, int device);
static int (*cuCtxSetCurrent)(void *context);
static int (*cuCtxSynchronize)(void);
static int (*cuStreamCreate)(void **stream, unsigned flags);
static int (*cuDeviceGetDefaultMemPool)(void **pool, int device);
static int (*cuMemPoolSetAttribute)(void *pool, int attribute, void *value);
static int (*cuMemAllocAsync)(uint64_t *address, size_t bytes, void *stream);
static int (*cuMemFreeAsync)(uint64_t address, void *stream);

static pagepool_pool *pools[DRIVER];

// Both libraries give 0 for success.
#define OK(call) check((int)(call), #call)
#define LOAD(library, name) OK((*(void **)&name = dlsym(library, #name)) == NULL)

static void check(int status, const char *call) {
  if (status != 0) {
    fprintf(stderr, "%s gave %d. %s\n", call, status, pagepool_last_error());
    exit(1);
  }
}

static void load_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == NULL) {
    fprintf(stderr, "%s\n", dlerror());
    exit(1);
  }
  LOAD(library, cuInit);
  LOAD(library, cuDeviceGet);
  LOAD(library, cuDeviceGetName);
  LOAD(library, cuDevicePrimaryCtxRetain);
  LOAD(library, cuCtxSetCurrent);
  LOAD(library, cuCtxSynchronize);
  LOAD(library, cuStreamCreate);
  LOAD(library, cuDeviceGetDefaultMemPool);
  LOAD(library, cuMemPoolSetAttribute);
  LOAD(library, cuMemAllocAsync);
  LOAD(library, cuMemFreeAsync);
}

static void start_device(void) {
  int device;
  char name[256];
  void *context, *driver_pool;
  OK(cuInit(0));
  OK(cuDeviceGet(&device, 0));
  OK(cuDeviceGetName(name, sizeof name, device));
  OK(cuDevicePrimaryCtxRetain(&context, device));
  OK(cuCtxSetCurrent(context));
  // Or the driver would give its memory back at each synchronisation.
  uint64_t keep = UINT64_MAX;
  OK(cuDeviceGetDefaultMemPool(&driver_pool, device));
  OK(cuMemPoolSetAttribute(driver_pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep));
  printf("On %s: ns for a pair, the median of %d rounds of %d\n\n", name, ROUNDS, PAIRS);
}

static double nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

static void make_pairs(int allocator, size_t bytes, void *stream, int count) {
  for (int i = 0; i < count; i++) {
    if (allocator == DRIVER) {
      uint64_t address;
      OK(cuMemAllocAsync(&address, bytes, stream));
      OK(cuMemFreeAsync(address, stream));
    } else {
      void *pointer;
      OK(pagepool_allocate(pools[allocator], bytes, stream, &pointer));
      OK(pagepool_free(pools[allocator], pointer));
    }
  }
}

static double time_pair(int allocator, size_t bytes, void *stream) {
  OK(cuCtxSynchronize());
  make_pairs(allocator, bytes, stream, PAIRS / 100);
  double start = nanoseconds();
  make_pairs(allocator, bytes, stream, PAIRS);
  return (nanoseconds() - start) / PAIRS;
}

static int ascending(const void *a, const void *b) {
  double left = *(const double *)a, right = *(const double *)b;
  return (left > right) - (left < right);
}

static void compare(const char *name, void *stream, size_t bytes) {
  double times[ALLOCATORS][ROUNDS], medians[ALLOCATORS];
  for (int round = 0; round < ROUNDS; round++) {
    // Each goes first in turn, so that a drift of the clock rate favours none.
    for (int turn = 0; turn < ALLOCATORS; turn++) {
      int allocator = (round + turn) % ALLOCATORS;
      times[allocator][round] = time_pair(allocator, bytes, stream);
    }
  }
  for (int allocator = 0; allocator < ALLOCATORS; allocator++) {
    qsort(times[allocator], ROUNDS, sizeof(double), ascending);
    medians[allocator] = times[allocator][ROUNDS / 2];
  }
  printf("| %s | %zu | %.0f | %.0f | %.0f | %.1f, %.1f |\n", name, bytes >> 10, medians[OWN_POOL],
         medians[SHARED_POOL], medians[DRIVER], medians[DRIVER] / medians[OWN_POOL],
         medians[DRIVER] / medians[SHARED_POOL]);
}

int main(void) {
  void *created;
  load_driver();
  start_device();
  OK(cuStreamCreate(&created, CU_STREAM_NON_BLOCKING));
  OK(pagepool_create(0, PAGEPOOL_MEMORY_DEVICE, NULL, &pools[OWN_POOL]));
  OK(pagepool_shared(0, &pools[SHARED_POOL]));
  puts("| Stream | KiB | Own pool | Shared pool | cuMemAllocAsync | Times faster |");
  puts("|---|--:|--:|--:|--:|--:|");
  for (size_t bytes = 4 << 10; bytes <= 1 << 20; bytes <<= 8) {
    compare("per-thread", CU_STREAM_PER_THREAD, bytes);
    compare("legacy", CU_STREAM_LEGACY, bytes);
    compare("created", created, bytes);
  }
  OK(pagepool_destroy(pools[OWN_POOL]));
  return 0;
}
