// pagepool, a caching pool allocator for CUDA memory. The manual is docs/reference/c.md.
//
// Any thread may make any call. One that fails writes no result, and `pagepool_last_error` says
// why. A null pointer where an object is needed is an error; any other must be valid. A panic in
// the library becomes `PAGEPOOL_INTERNAL`. In a forked child, the parent's pools give
// `PAGEPOOL_DEVICE_LOST`. A second free goes unnoticed once a new buffer has that address.
//
// Each linked copy of the library has shared pools of its own. Pools of pinned and managed memory
// ignore a `spill` in `PAGEPOOL_CONF`.
//
// A `stream` is a `cudaStream_t` or `CUstream` in the primary context of the pool's device, which
// the pool cannot check. Where it cannot see the driver's calls, the stream must outlive the pool or
// be given to `pagepool_retire_stream`. On the simulated device any value names a stream.
//
// Generated from the library's source: `UPDATE_HEADER=1 cargo test -p pagepool-c header`.

#ifndef PAGEPOOL_H
#define PAGEPOOL_H

#include <stddef.h>
#include <stdint.h>

// Ordinary host memory. Only `pagepool_lookup` gives it.
#define PAGEPOOL_MEMORY_PAGEABLE 0

// Memory on a device.
#define PAGEPOOL_MEMORY_DEVICE 1

// Host memory that devices can reach.
#define PAGEPOOL_MEMORY_PINNED 2

// Memory that the driver moves to whichever processor touches it.
#define PAGEPOOL_MEMORY_MANAGED 3

// Managed memory where that works, and pinned memory where it does not.
#define PAGEPOOL_MEMORY_UNIFIED 4

// A pause lets the region's contents go, and so needs no time and no host memory.
#define PAGEPOOL_REGION_DISCARD 1

// Under the `spill` setting, the region's memory goes to the host in place of the rest.
#define PAGEPOOL_REGION_COLD 2

// The shared pools are for the devices below this ordinal.
#define PAGEPOOL_MAX_DEVICES 128

// The outcome of a call. Later versions may add values.
typedef enum pagepool_status {
  // It worked.
  PAGEPOOL_OK = 0,
  // The request does not fit. The pool is as usable as before.
  PAGEPOOL_OUT_OF_MEMORY = 1,
  // A null pointer, or a value that is out of range or names nothing.
  PAGEPOOL_INVALID_ARGUMENT = 2,
  // No live buffer of this pool starts there: it is freed already, or foreign.
  PAGEPOOL_UNKNOWN_POINTER = 3,
  // A setting is unknown, malformed or impossible.
  PAGEPOOL_BAD_CONFIG = 4,
  // There is no driver or no such device, or it cannot do what was asked.
  PAGEPOOL_UNAVAILABLE = 5,
  // A graph capture or its scope is in the way.
  PAGEPOOL_CAPTURING = 6,
  // This process cannot use the device again, as after a kernel's fault or a fork.
  PAGEPOOL_DEVICE_LOST = 7,
  // The `debug_memory` setting found a write outside a buffer.
  PAGEPOOL_OVERRUN = 8,
  // Any other failure of the driver or the system.
  PAGEPOOL_FAILED = 9,
  // A bug in pagepool.
  PAGEPOOL_INTERNAL = 10,
  // The region is paused.
  PAGEPOOL_PAUSED = 11,
} pagepool_status;

// A caching allocator for one kind of memory on one device.
typedef struct pagepool_pool pagepool_pool;

// A pool's figures. Peaks are since it was made, or since `pagepool_reset_peaks`.
typedef struct pagepool_stats {
  // Bytes asked for by buffers that are not freed.
  uint64_t live;
  // Their peak.
  uint64_t peak_live;
  // Bytes taken from the driver.
  uint64_t reserved;
  // Their peak.
  uint64_t peak_reserved;
  // Reserved bytes that are idle.
  uint64_t cached;
  // Reserved bytes that wait for the device before they can be reused or released.
  uint64_t pending;
  // Reserved bytes that no buffer has, but that graph memory keeps.
  uint64_t kept_for_graphs;
  // The most that the pool may reserve now: its limit, or else `capacity`.
  uint64_t limit;
  // The bytes of the device; for pinned memory, of the host.
  uint64_t capacity;
  // Requests served from memory that the pool had ready.
  uint64_t hits;
  // Requests that needed a memory call of the driver.
  uint64_t misses;
  // Pieces of memory taken from the driver.
  uint64_t driver_allocations;
  // Pieces of memory given back to the driver.
  uint64_t driver_frees;
  // Times the arena mapped a chunk at a new address.
  uint64_t chunk_moves;
  // Sweeps run.
  uint64_t sweeps;
  // Times the pool made one stream wait for another.
  uint64_t stream_waits;
  // Times the pool blocked the host on the device.
  uint64_t host_waits;
  // Wall time in the driver's memory calls and in host waits.
  uint64_t driver_nanoseconds;
  // The graph captures that are running now, or have a scope open.
  uint64_t open_captures;
  // Host memory that stands in for the device's, by the `spill` setting. It is not `reserved`.
  uint64_t spilled;
  // Its peak.
  uint64_t peak_spilled;
  // Requests that the device had no room for, and that were served by spilling.
  uint64_t spills;
  // Bytes in the pages that other libraries have asked the driver about, which stay in place.
  uint64_t registered;
  // Bytes that pauses have given to the device. They are not `reserved`, but still `live` or `cached`.
  uint64_t paused;
  // Host memory that holds the contents of paused buffers, or is kept for the next pause.
  uint64_t backups;
} pagepool_stats;

// What lies at an address.
typedef struct pagepool_pointer_info {
  // The start of the buffer around it, or else of the page or the driver's allocation.
  void *base;
  // The bytes from `base` on; 0 for pageable memory.
  size_t bytes;
  // One of `PAGEPOOL_MEMORY_*`.
  int memory;
  // The ordinal of its device, or -1.
  int device;
  // 1 if it is this pool's memory, and else 0.
  int pooled;
  // 1 if it is in a live buffer of this pool, and else 0.
  int live;
} pagepool_pointer_info;

// Where the memory of one region is, in bytes.
typedef struct pagepool_region_stats {
  // Asked for by its buffers, wherever they lie.
  uint64_t live;
  // On the device.
  uint64_t reserved;
  // In host memory that stands in for the device's.
  uint64_t spilled;
  // What a resume has to take from the device again.
  uint64_t paused;
  // The host memory that holds its contents, or is kept for the next pause.
  uint64_t backup;
  // 1 if it is paused, and else 0.
  uint64_t is_paused;
} pagepool_region_stats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// `bytes` of uninitialised memory, which work on `stream` may use at once. Zero bytes give null.
//
// The CPU may use new pinned or managed memory at once too. After that, ordering its accesses
// against the device's is up to you.
enum pagepool_status pagepool_allocate(const struct pagepool_pool *pool,
                                       size_t bytes,
                                       void *stream,
                                       void **pointer);

// Frees a buffer behind the work queued so far on the stream that it was allocated on, and on those
// given to `pagepool_use_on`. Null is ignored.
enum pagepool_status pagepool_free(const struct pagepool_pool *pool, void *pointer);

// Declares that work on `stream` uses a buffer too, at any time before its free. Null is ignored.
//
// It does not order that use. Make `stream` wait for the buffer's own first, even if it only
// writes. On a stream that is being captured, it also makes the graph keep the memory.
enum pagepool_status pagepool_use_on(const struct pagepool_pool *pool, void *pointer, void *stream);

// `pagepool_use_on` and then `pagepool_free`, like `cudaFreeAsync`. After an error the buffer is
// still live.
enum pagepool_status pagepool_free_on(const struct pagepool_pool *pool,
                                      void *pointer,
                                      void *stream);

// The free of a framework whose users declare no streams, made while `current` is its current
// stream. With the `undeclared_use` setting it is `pagepool_free`, but a graph that `current` is
// capturing keeps the memory. Without the setting it is `pagepool_free_on`.
enum pagepool_status pagepool_drop(const struct pagepool_pool *pool, void *pointer, void *current);

// Ends the pool's use of a stream that is about to be destroyed, for where the pool cannot see the
// driver's calls. Queue no more work on it. Its buffers stay valid, and a later stream may have the
// same handle. Default streams, and those that the pool has never been given, are ignored.
enum pagepool_status pagepool_retire_stream(const struct pagepool_pool *pool, void *stream);

// Fills the first `size` bytes of `*stats`. Give `sizeof *stats`, so that the struct can grow.
enum pagepool_status pagepool_get_stats(const struct pagepool_pool *pool,
                                        struct pagepool_stats *stats,
                                        size_t size);

// The figures of the pool and of each bucket, as a table for people. The text lasts until this
// thread's next call of this function.
enum pagepool_status pagepool_summary(const struct pagepool_pool *pool, const char **text);

// Sets each peak to its current value.
enum pagepool_status pagepool_reset_peaks(const struct pagepool_pool *pool);

// Says what lies at any address: this pool's memory, other CUDA memory, or ordinary host memory.
// Give `sizeof *info` as `size`.
enum pagepool_status pagepool_lookup(const struct pagepool_pool *pool,
                                     const void *pointer,
                                     struct pagepool_pointer_info *info,
                                     size_t size);

// Makes empty memory for graphs to share, which are launched in the order of their captures. A
// capture needs none where the pool sees the driver's calls. Its number is never 0, and never
// used again in this pool.
enum pagepool_status pagepool_create_graph_memory(const struct pagepool_pool *pool,
                                                  uint64_t *memory);

// Opens a capture scope. Begin the capture on `stream` next, with no work on it in between.
//
// What the capture allocates, frees or gives to `pagepool_use_on` stays in `memory` after its free.
enum pagepool_status pagepool_begin_capture(const struct pagepool_pool *pool,
                                            uint64_t memory,
                                            void *stream);

// Closes the scope, after the capture has ended or failed.
enum pagepool_status pagepool_end_capture(const struct pagepool_pool *pool, uint64_t memory);

// Gives 1 if `stream` is now in a capture whose graph would keep what is allocated on it, and
// else 0.
enum pagepool_status pagepool_is_in_scoped_capture(const struct pagepool_pool *pool,
                                                   void *stream,
                                                   int *answer);

// Releases graph memory once its last launch is queued, behind the work on `stream` and on every
// stream that the pool has been given. Its live buffers stay valid.
enum pagepool_status pagepool_release_graph_memory(const struct pagepool_pool *pool,
                                                   uint64_t memory,
                                                   void *stream);

// Makes a pool of one `PAGEPOOL_MEMORY_*` kind on the device with that ordinal.
//
// `settings` is null, a list such as `limit=80%, max_waste=5%`, or a TOML document. It overrides
// the `PAGEPOOL_CONF` environment variable.
enum pagepool_status pagepool_create(int device,
                                     int memory,
                                     const char *settings,
                                     struct pagepool_pool **pool);

// Makes a pool on a simulated device of `capacity` bytes, for tests without a GPU. Its addresses
// have no contents.
//
// Each allocation and use queues work, which is pending until the pool waits for it or
// `pagepool_finish_simulated_work` is called. A capture scope stands for the capture too.
enum pagepool_status pagepool_create_simulated(size_t capacity,
                                               const char *settings,
                                               struct pagepool_pool **pool);

// Synchronises a simulated device.
enum pagepool_status pagepool_finish_simulated_work(const struct pagepool_pool *pool);

// Frees a pool with all its buffers and graph memory, and waits for their work. No other call on
// it may be under way, or come later. Null is ignored, and a shared pool is refused. In a
// forked child it leaves the parent's pool alone.
enum pagepool_status pagepool_destroy(struct pagepool_pool *pool);

// Gives back memory that no buffer or graph needs, until at most `keep` bytes are reserved, and
// waits for the work on it. `released` may be null.
enum pagepool_status pagepool_trim(const struct pagepool_pool *pool, size_t keep, size_t *released);

// Limits the pool to `bytes`, or with `SIZE_MAX` lifts that again. It never raises the pool past
// its `limit` setting. Idle memory above the limit goes back at once.
enum pagepool_status pagepool_set_limit(const struct pagepool_pool *pool, size_t bytes);

// Lets the kernels of another device use the pool's memory, present and future. Its streams still
// cannot be given to this pool.
enum pagepool_status pagepool_allow_peer(const struct pagepool_pool *pool, int device);

// Marks the end of a step in the file of the `record` setting, and brings that up to date. Without
// the setting it does nothing.
enum pagepool_status pagepool_end_step(const struct pagepool_pool *pool);

// Makes a region: a name for some of a pool's buffers. `flags` is 0, or `PAGEPOOL_REGION_*` joined
// with `|`. Making it again with the same flags does no harm. The empty name stands for the
// buffers that are in no region.
enum pagepool_status pagepool_create_region(const struct pagepool_pool *pool,
                                            const char *name,
                                            int flags);

// `pagepool_allocate`, in the region of that name.
enum pagepool_status pagepool_allocate_in(const struct pagepool_pool *pool,
                                          const char *region,
                                          size_t bytes,
                                          void *stream,
                                          void **pointer);

// Waits for all queued work, and gives the memory of a region to the device; with null, that of
// the whole pool. Addresses stay, and contents go to the host unless the region discards them.
//
// No other thread may use that memory or allocate in it during the call, and no work may use it
// until the resume. Its buffers may be freed. After an error nothing is paused or lost.
enum pagepool_status pagepool_pause(const struct pagepool_pool *pool, const char *region);

// Undoes the pause of a region, or with null of all that is paused. After an error the contents
// are whole, and the call can be tried again.
enum pagepool_status pagepool_resume(const struct pagepool_pool *pool, const char *region);

// Under the `spill` setting, puts cold memory on the host in place of the rest, and brings it back
// when there is room. Call it once in each step. It moves the memory of one region, or with null
// any, and no other thread may use that or allocate in it during the call.
enum pagepool_status pagepool_rebalance(const struct pagepool_pool *pool, const char *region);

// Whether the host memory of a pause stays after the resume, to make the next pause quicker.
enum pagepool_status pagepool_keep_backups(const struct pagepool_pool *pool, int keep);

// Fills the first `size` bytes of `*stats` for the region of that name. Give `sizeof *stats`.
enum pagepool_status pagepool_get_region_stats(const struct pagepool_pool *pool,
                                               const char *region,
                                               struct pagepool_region_stats *stats,
                                               size_t size);

// Every setting of `pool`, or for a null `pool` of the shared pools, as TOML. The text lasts until
// this thread's next call of this function.
enum pagepool_status pagepool_settings(const struct pagepool_pool *pool, const char **text);

// Changes the settings of the shared pools, which start as `alignment=512, undeclared_use=true`
// and then `PAGEPOOL_CONF`. Once one of them is made, any real change is an error.
enum pagepool_status pagepool_configure_shared(const char *settings);

// The pool of device memory that all users of this library in the process share, made now if need
// be. It lasts as long as the process.
enum pagepool_status pagepool_shared(int device, struct pagepool_pool **pool);

// The shared pool of a device if it has been made, and else null. It makes no CUDA context.
struct pagepool_pool *pagepool_find_shared(int device);

// What went wrong in this thread's last failed call. The text lasts until its next.
const char *pagepool_last_error(void);

// The library's version, such as `0.2.0`.
const char *pagepool_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PAGEPOOL_H */
