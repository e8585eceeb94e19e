// A program that knows nothing of pagepool. Its argument names what it does with the driver.

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"

#define MIB ((size_t)1 << 20)

static Handle primary;

static Handle enter(int device) {
  Handle context;
  OK(cuDevicePrimaryCtxRetain(&context, device));
  OK(cuCtxSetCurrent(context));
  return context;
}

static Handle new_stream(void) {
  Handle stream;
  OK(cuStreamCreate(&stream, NON_BLOCKING));
  return stream;
}

static Address filled(size_t bytes, unsigned char value, Handle stream) {
  Address address;
  OK(cuMemAllocAsync(&address, bytes, stream));
  OK(cuMemsetD8Async(address, value, bytes, stream));
  return address;
}

static Address plain(void) {
  Address address;
  OK(cuMemAlloc_v2(&address, 1));
  return address;
}

static unsigned char byte_at(Address address, Handle stream) {
  unsigned char value;
  OK(cuMemcpyDtoHAsync_v2(&value, address, 1, stream));
  OK(cuStreamSynchronize(stream));
  return value;
}

static void pause_briefly(void *unused) {
  (void)unused;
  nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
}

// Queues a copy of one byte that a GPU gets to only after a while.
static void copy_late(Address to, Address from, Handle stream) {
  OK(cuLaunchHostFunc(stream, pause_briefly, NULL));
  OK(cuMemcpyDtoDAsync_v2(to, from, 1, stream));
}

// Writes over the memory that the stream would reuse first.
static void overwrite(size_t bytes, Handle stream) {
  OK(cuMemFreeAsync(filled(bytes, 9, stream), stream));
  OK(cuStreamSynchronize(stream));
}

static Handle default_pool(int device) {
  Handle pool;
  OK(cuDeviceGetDefaultMemPool(&pool, device));
  return pool;
}

static uint64_t attribute(int which) {
  uint64_t value;
  OK(cuMemPoolGetAttribute(default_pool(0), which, &value));
  return value;
}

static void steps(void) {
  Handle streams[] = {new_stream(), NULL, PER_THREAD};
  for (int step = 0; step < 30; step++) {
    Handle stream = streams[step % 3];
    Address small = filled(1000, 1, stream), large = filled(8 * MIB, step, stream);
    EQUAL(small % 512, 0);
    EQUAL(byte_at(large + 8 * MIB - 1, stream), step);
    OK(cuMemFreeAsync(small, stream));
    OK(cuMemFreeAsync(large, stream));
  }
}

static void other_calls(void) {
  Address address, start;
  size_t bytes;
  OK(cuMemAllocAsync(&address, 0, NULL));
  EQUAL(address, 0);
  OK(cuMemFreeAsync(0, NULL));
  OK(cuMemAllocAsync_ptsz(&address, 1000, NULL));
  OK(cuMemFreeAsync_ptsz(address, NULL));
  OK(cuMemAllocFromPoolAsync(&address, 5 * MIB, default_pool(0), NULL));
  OK(cuMemGetAddressRange_v2(&start, &bytes, address + 3 * MIB));
  EQUAL(start, address);
  EQUAL(bytes, 5 * MIB);
  OK(cuMemFreeAsync(address, NULL));
}

static void free_on_another_stream(void) {
  Handle home = new_stream(), other = new_stream();
  Address seen = plain(), buffer = filled(MIB, 1, home);
  OK(cuStreamSynchronize(home));
  copy_late(seen, buffer, other);
  OK(cuMemFreeAsync(buffer, other));
  overwrite(MIB, home);
  EQUAL(byte_at(seen, other), 1);
}

static void *read_and_free(void *addresses) {
  Address *pair = addresses;
  OK(cuCtxSetCurrent(primary));
  copy_late(pair[0], pair[1], PER_THREAD);
  OK(cuMemFreeAsync(pair[1], PER_THREAD));
  pair[1] = filled(1000, 2, PER_THREAD);
  return NULL;
}

static void free_on_another_thread(void) {
  pthread_t thread;
  Address pair[] = {plain(), filled(MIB, 1, PER_THREAD)};
  OK(cuStreamSynchronize(PER_THREAD));
  OK(pthread_create(&thread, NULL, read_and_free, pair));
  OK(pthread_join(thread, NULL));
  overwrite(MIB, PER_THREAD);
  OK(cuCtxSynchronize());
  EQUAL(byte_at(pair[0], NULL), 1);
  // Its thread has ended.
  EQUAL(byte_at(pair[1], NULL), 2);
  OK(cuMemFreeAsync(pair[1], PER_THREAD));
}

// The driver takes a created stream's context from the stream.
static void no_current_context(void) {
  Address buffer;
  Handle stream = new_stream();
  OK(cuCtxSetCurrent(NULL));
  OK(cuMemAllocAsync(&buffer, MIB, stream));
  OK(cuMemFreeAsync(buffer, stream));
}

// Under a limit with room for one such buffer.
static void undeclared_use(void) {
  Handle home = new_stream(), reader = new_stream();
  Address seen = plain(), buffer = filled(48 * MIB, 1, home);
  OK(cuStreamSynchronize(home));
  copy_late(seen, buffer, reader);
  OK(cuMemFreeAsync(buffer, home));
  overwrite(48 * MIB, new_stream());
  EQUAL(byte_at(seen, reader), 1);
}

static void own_pool(void) {
  int properties[32] = {1, 0, 1, 0};
  Handle pool;
  Address named, current;
  OK(cuMemFreeAsync(filled(MIB, 1, NULL), NULL));
  OK(cuMemPoolCreate(&pool, properties));
  OK(cuMemAllocFromPoolAsync(&named, MIB, pool, NULL));
  OK(cuDeviceSetMemPool(0, pool));
  current = filled(MIB, 1, NULL);
  OK(cuMemFreeAsync(named, NULL));
  OK(cuMemFreeAsync(current, NULL));
  OK(cuMemFree_v2(plain()));
  OK(cuCtxSynchronize());
  OK(cuMemPoolDestroy(pool));
  OK(cuMemFreeAsync(filled(MIB, 1, NULL), NULL));
}

static void plain_and_bad_frees(void) {
  Address first = filled(4 * MIB, 1, NULL), second = filled(4 * MIB, 2, NULL);
  OK(cuCtxSynchronize());
  EQUAL(cuMemFreeAsync(first + 512, NULL), INVALID_VALUE);
  OK(cuMemFree_v2(first));
  // The driver's own count lags behind this free, and pagepool's does not.
  const char *preloaded = getenv("LD_PRELOAD");
  if (preloaded && strstr(preloaded, "pagepool")) EQUAL(attribute(USED_NOW), 4 * MIB);
  EQUAL(cuMemFree_v2(first), INVALID_VALUE);
  EQUAL(cuMemFreeAsync(first, NULL), INVALID_VALUE);
  EQUAL(byte_at(second, NULL), 2);
}

static void destroyed_streams(void) {
  for (int round = 0; round < 20; round++) {
    Handle stream = new_stream();
    Address kept = filled(20 * MIB, round, stream);
    OK(cuMemFreeAsync(filled(20 * MIB, 99, stream), stream));
    OK(cuStreamDestroy_v2(stream));
    OK(cuCtxSynchronize());
    EQUAL(byte_at(kept, NULL), round);
    OK(cuMemFreeAsync(kept, NULL));
  }
}

// Under a limit with room for one buffer of 48 MiB.
static void capture(void) {
  Handle captured = new_stream(), busy = new_stream(), graph, runnable;
  Address result = filled(MIB, 0, captured), scratch;
  OK(cuMemFreeAsync(filled(48 * MIB, 1, busy), busy));
  OK(cuStreamBeginCapture_v2(captured, RELAXED));
  scratch = filled(MIB, 7, captured);
  OK(cuMemcpyDtoDAsync_v2(result, scratch, 1, captured));
  OK(cuMemFreeAsync(scratch, captured));
  EQUAL(cuMemFreeAsync(result, captured), INVALID_VALUE);
  OK(cuMemFreeAsync(filled(48 * MIB, 2, busy), busy));
  // This would fence the whole context, if it were not for the capture.
  OK(cuMemPoolTrimTo(default_pool(0), 0));
  OK(cuStreamEndCapture(captured, &graph));

  OK(cuGraphInstantiateWithFlags(&runnable, graph, 0));
  OK(cuGraphLaunch(runnable, captured));
  EQUAL(byte_at(result, captured), 7);
  OK(cuMemFreeAsync(result, captured));
  overwrite(48 * MIB, captured);
}

static void free_beside_a_capture(void) {
  Handle captured = new_stream(), other = new_stream(), graph;
  Address buffer = filled(40 * MIB, 1, captured);
  OK(cuStreamSynchronize(captured));
  OK(cuStreamBeginCapture_v2(captured, RELAXED));
  OK(cuMemFreeAsync(buffer, other));
  OK(cuStreamEndCapture(captured, &graph));
  OK(cuCtxSynchronize());
  OK(cuMemPoolTrimTo(default_pool(0), 0));
  EQUAL(attribute(RESERVED_NOW), 0);
}

static void trim(void) {
  uint64_t zero = 0;
  Address buffer = filled(40 * MIB, 1, NULL);
  EQUAL(attribute(USED_NOW), 40 * MIB);
  EQUAL(attribute(RESERVED_NOW) >= 40 * MIB, 1);
  OK(cuMemFreeAsync(buffer, NULL));
  OK(cuCtxSynchronize());
  OK(cuMemPoolTrimTo(default_pool(0), 0));
  EQUAL(attribute(RESERVED_NOW), 0);
  EQUAL(attribute(USED_PEAK), 40 * MIB);
  OK(cuMemPoolSetAttribute(default_pool(0), USED_PEAK, &zero));
  EQUAL(attribute(USED_PEAK), 0);
}

static size_t reserved_after_a_look(void) {
  size_t free, total;
  OK(cuCtxSynchronize());
  OK(cuMemGetInfo_v2(&free, &total));
  return attribute(RESERVED_NOW);
}

static void release_threshold(void) {
  uint64_t all = UINT64_MAX;
  overwrite(40 * MIB, NULL);
  EQUAL(reserved_after_a_look(), 0);
  OK(cuMemPoolSetAttribute(default_pool(0), RELEASE_THRESHOLD, &all));
  overwrite(40 * MIB, NULL);
  EQUAL(reserved_after_a_look() >= 40 * MIB, 1);
}

static void wait_at(void *gate) {
  OK(pthread_mutex_lock(gate));
  OK(pthread_mutex_unlock(gate));
}

static void trim_while_the_device_waits_for_the_host(void) {
  static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
  Handle stream = new_stream();
  Address buffer = filled(40 * MIB, 1, stream);
  alarm(60);
  OK(pthread_mutex_lock(&gate));
  OK(cuLaunchHostFunc(stream, wait_at, &gate));
  OK(cuMemFreeAsync(buffer, stream));
  OK(cuMemPoolTrimTo(default_pool(0), 0));
  OK(pthread_mutex_unlock(&gate));
  OK(cuStreamSynchronize(stream));
}

// The driver may give a new stream the handle of one that was destroyed with work still queued.
static void stream_destroyed_while_busy(void) {
  for (int round = 0; round < 4; round++) {
    Handle stream = new_stream();
    Address seen = plain(), buffer = filled(MIB, 1, stream);
    OK(cuStreamSynchronize(stream));
    copy_late(seen, buffer, stream);
    OK(cuMemFreeAsync(buffer, stream));
    OK(cuStreamDestroy_v2(stream));
    overwrite(MIB, new_stream());
    OK(cuCtxSynchronize());
    EQUAL(byte_at(seen, NULL), 1);
  }
}

static Address kept_to_the_end;

static void free_what_was_kept(void) {
  if (cuMemFreeAsync(kept_to_the_end, NULL) != SUCCESS) _exit(1);
  if (cuStreamSynchronize(NULL) != SUCCESS) _exit(1);
}

// The handler runs after any that the first allocation registers.
static void free_at_exit(void) {
  OK(atexit(free_what_was_kept));
  kept_to_the_end = filled(MIB, 1, NULL);
}

// Under a limit of 64 MiB.
static void run_out(void) {
  Address first = filled(48 * MIB, 1, NULL), second;
  EQUAL(cuMemAllocAsync(&second, 48 * MIB, NULL), OUT_OF_MEMORY);
  OK(cuMemFreeAsync(first, NULL));
  overwrite(48 * MIB, NULL);
}

// On a device of 1 GiB.
static void make_room(void) {
  Address cached, direct;
  OK(cuMemAllocAsync(&cached, 700 * MIB, NULL));
  OK(cuMemFreeAsync(cached, NULL));
  OK(cuMemAlloc_v2(&direct, 700 * MIB));
  EQUAL(cuMemAllocAsync(&cached, 700 * MIB, NULL), OUT_OF_MEMORY);
}

static void open_to(int owner, int user) {
  OK(cuMemPoolSetAccess(default_pool(owner), (int[]){1, user, 3}, 1));
}

static void two_devices(void) {
  Handle home = new_stream(), other;
  Address seen, theirs, buffer = filled(MIB, 1, home);
  OK(cuStreamSynchronize(home));
  open_to(0, 1);
  open_to(1, 0);

  enter(1);
  other = new_stream();
  seen = plain();
  theirs = filled(2 * MIB, 2, other);
  OK(cuStreamSynchronize(other));
  copy_late(seen, buffer, other);
  OK(cuMemFreeAsync(buffer, other));
  enter(0);
  overwrite(MIB, home);
  EQUAL(byte_at(theirs, home), 2);
  enter(1);
  EQUAL(byte_at(seen, other), 1);
}

static void green_context(void) {
  Handle description, green, context, home = new_stream();
  uint64_t resource[128] = {0};
  Address seen = plain(), buffer = filled(MIB, 1, home);
  OK(cuStreamSynchronize(home));
  OK(cuDeviceGetDevResource(0, resource, 1));
  OK(cuDevResourceGenerateDesc(&description, resource, 1));
  OK(cuGreenCtxCreate(&green, description, 0, 1));
  OK(cuCtxFromGreenCtx(&context, green));

  OK(cuCtxSetCurrent(context));
  OK(cuMemFreeAsync(filled(MIB, 5, NULL), NULL));
  copy_late(seen, buffer, NULL);
  OK(cuMemFreeAsync(buffer, NULL));
  OK(cuCtxSetCurrent(primary));
  overwrite(MIB, home);
  OK(cuCtxSetCurrent(context));
  EQUAL(byte_at(seen, NULL), 1);
}

static void reset(void) {
  Handle first = new_stream(), second = new_stream();
  Address kept = filled(MIB, 1, NULL), late;
  OK(cuMemFreeAsync(filled(MIB, 2, first), second));
  OK(cuCtxSynchronize());
  // It outlives its stream. In a recording it also begins a step, whose end would put an event on
  // the default stream.
  OK(cuMemAllocAsync(&late, MIB, first));
  OK(cuDevicePrimaryCtxReset_v2(0));
  enter(0);
  first = new_stream();
  OK(cuMemFreeAsync(kept, first));
  OK(cuMemFreeAsync(late, first));
  overwrite(MIB, first);
  OK(cuStreamSynchronize(first));
  OK(cuStreamDestroy_v2(first));
}

// The child has nothing to report, and the exit status is the program's own.
static void forks(void) {
  int status;
  overwrite(MIB, NULL);
  if (fork() == 0) _exit(3);
  wait(&status);
  EQUAL(WEXITSTATUS(status), 3);
}

int main(int count, char **arguments) {
#define CASE(name) {#name, name}
  struct {
    const char *name;
    void (*run)(void);
  } cases[] = {CASE(steps),
               CASE(other_calls),
               CASE(free_on_another_stream),
               CASE(free_on_another_thread),
               CASE(no_current_context),
               CASE(undeclared_use),
               CASE(own_pool),
               CASE(plain_and_bad_frees),
               CASE(destroyed_streams),
               CASE(capture),
               CASE(free_beside_a_capture),
               CASE(trim),
               CASE(release_threshold),
               CASE(trim_while_the_device_waits_for_the_host),
               CASE(stream_destroyed_while_busy),
               CASE(free_at_exit),
               CASE(run_out),
               CASE(make_room),
               CASE(two_devices),
               CASE(green_context),
               CASE(reset),
               CASE(forks)};
  // As a server does that starts its workers before CUDA.
  if (getenv("FORK_FIRST") && fork() != 0) return wait(NULL) < 0;
  find_calls();
  OK(cuInit(0));
  primary = enter(0);
  for (size_t index = 0; count == 2 && index < sizeof cases / sizeof *cases; index++) {
    if (strcmp(cases[index].name, arguments[1]) == 0) {
      cases[index].run();
      return 0;
    }
  }
  return 2;
}
