// The library's functions for this class alone. `bindings/c/src/` describes each.
//
// Generated from the library's source: `UPDATE_HEADER=1 cargo test -p pagepool-c header`.

#pragma once

#include "pagepool.h"

// It owns its memory until it is dropped, and moves by a copy of its bytes.
struct pagepool_buffer {
  uint64_t opaque[8];
};

// The library takes it as 64 opaque bytes.
struct pagepool_receipt {
  uint32_t counter;
  char file[60];
};

struct pagepool_offer;
struct pagepool_import;

typedef enum {
  PAGEPOOL_RESERVED,
  PAGEPOOL_RELEASED,
  PAGEPOOL_PLACED,
  PAGEPOOL_UNPLACED,
} pagepool_change;

typedef struct pagepool_region pagepool_region;

typedef void (*pagepool_ending)(size_t context,
                                uint64_t capture,
                                const uint64_t *addresses,
                                size_t count);

typedef void (*pagepool_visit)(void *context, const pagepool_buffer *tensor);

typedef void (*pagepool_finder)(uint64_t address, pagepool_visit visit, void *context);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

pagepool_status pagepool_internal_watch(const pagepool_pool *pool,
                                        void (*watcher)(size_t context,
                                                        pagepool_change change,
                                                        uint64_t address,
                                                        uint64_t bytes),
                                        size_t context);

pagepool_status pagepool_internal_on_capture(const pagepool_pool *pool,
                                             pagepool_ending function,
                                             size_t context);

pagepool_status pagepool_internal_wait_for_device(const pagepool_pool *pool);

pagepool_status pagepool_internal_visit_pending(const pagepool_pool *pool,
                                                void (*visit)(void *context,
                                                              uint64_t address,
                                                              uint64_t bytes),
                                                void *context);

pagepool_status pagepool_internal_share_limit(const pagepool_pool *pool,
                                              size_t bytes,
                                              size_t *limit);

void pagepool_internal_set_give_back(void (*function)(const pagepool_receipt*));

pagepool_status pagepool_internal_offer(const pagepool_pool *pool,
                                        uint64_t address,
                                        uint64_t bytes,
                                        pagepool_offer **offer);

const char *pagepool_internal_ticket(const pagepool_offer *offer, size_t *len);

void pagepool_internal_withdraw(pagepool_offer *offer);

pagepool_status pagepool_internal_open(int device,
                                       const char *ticket,
                                       size_t len,
                                       const pagepool_receipt *receipt,
                                       void **start,
                                       pagepool_import **import);

pagepool_status pagepool_internal_close(pagepool_import *import, const pagepool_receipt *receipt);

const pagepool_region *pagepool_internal_region_for_pools(void);

pagepool_status pagepool_internal_check_region(const pagepool_pool *pool,
                                               const pagepool_region *region,
                                               const pagepool_region *wanted);

pagepool_status pagepool_internal_allocate_in(const pagepool_pool *pool,
                                              const pagepool_region *region,
                                              size_t bytes,
                                              void *stream,
                                              void **pointer);

void pagepool_internal_set_finder(pagepool_finder finder);

pagepool_status pagepool_internal_allocate(const pagepool_pool *pool,
                                           size_t bytes,
                                           void *stream,
                                           pagepool_buffer *tensor,
                                           void **pointer);

bool pagepool_internal_is_tracked(const pagepool_pool *pool);

pagepool_status pagepool_internal_use_on(const pagepool_pool *pool,
                                         const pagepool_buffer *tensor,
                                         void *stream);

pagepool_status pagepool_internal_use_abroad(const pagepool_pool *pool,
                                             const pagepool_buffer *tensor,
                                             const pagepool_pool *theirs,
                                             void *stream);

void pagepool_internal_keep_if_named(const pagepool_buffer *tensor,
                                     uint64_t capture,
                                     const uint64_t *addresses,
                                     size_t count);

pagepool_status pagepool_internal_drop(const pagepool_pool *pool,
                                       pagepool_buffer *tensor,
                                       bool (*current)(const void *context, void **stream),
                                       const void *context);

void pagepool_internal_label_tensor(const pagepool_buffer *tensor);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
