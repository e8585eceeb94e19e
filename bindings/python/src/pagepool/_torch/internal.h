// The library's functions for this class alone. `bindings/c/src/internal/` describes each.

#pragma once

#include "pagepool.h"

extern "C" {

// It owns its memory until it is dropped, and moves by a copy of its bytes.
struct pagepool_buffer {
  uint64_t opaque[8];
};

pagepool_status pagepool_internal_allocate(
    const pagepool_pool* pool,
    size_t bytes,
    void* stream,
    pagepool_buffer* buffer,
    void** pointer);

pagepool_status
pagepool_internal_use_on(const pagepool_pool*, const pagepool_buffer*, void* stream);

pagepool_status pagepool_internal_use_abroad(
    const pagepool_pool* pool,
    const pagepool_buffer* buffer,
    const pagepool_pool* theirs,
    void* stream);

void pagepool_internal_keep_if_named(
    const pagepool_buffer* buffer,
    uint64_t capture,
    const uint64_t* addresses,
    size_t count);

pagepool_status pagepool_internal_on_capture(
    const pagepool_pool* pool,
    void (*function)(size_t context, uint64_t capture, const uint64_t* addresses, size_t count),
    size_t context);

pagepool_status pagepool_internal_wait_for_device(const pagepool_pool* pool);

pagepool_status pagepool_internal_drop(
    const pagepool_pool* pool,
    pagepool_buffer* buffer,
    bool (*current)(const void* context, void** stream),
    const void* context);

using pagepool_visit = void (*)(void* context, const pagepool_buffer* buffer);

void pagepool_internal_set_finder(void (*finder)(void* pointer, pagepool_visit, void* context));

enum pagepool_change { PAGEPOOL_RESERVED, PAGEPOOL_RELEASED, PAGEPOOL_PLACED, PAGEPOOL_UNPLACED };

pagepool_status pagepool_internal_watch(
    const pagepool_pool* pool,
    void (*watcher)(size_t context, pagepool_change change, uint64_t address, uint64_t bytes),
    size_t context);

pagepool_status pagepool_internal_visit_pending(
    const pagepool_pool* pool,
    void (*visit)(void* context, uint64_t address, uint64_t bytes),
    void* context);

pagepool_status pagepool_internal_share_limit(const pagepool_pool*, size_t bytes, size_t* limit);

bool pagepool_internal_is_tracked(const pagepool_pool* pool);

// With the line of Python that asks for it. This one is in `bindings/c/src/python/caller.rs`.
void pagepool_internal_label_tensor(const pagepool_buffer* buffer);

// The library takes it as 64 opaque bytes.
struct pagepool_receipt {
  uint32_t counter;
  char file[60];
};

struct pagepool_offer;
struct pagepool_import;

void pagepool_internal_set_give_back(void (*function)(const pagepool_receipt*));

pagepool_status pagepool_internal_offer(
    const pagepool_pool* pool,
    const void* pointer,
    size_t bytes,
    pagepool_offer** offer);

const char* pagepool_internal_ticket(const pagepool_offer* offer, size_t* len);

void pagepool_internal_withdraw(pagepool_offer* offer);

pagepool_status pagepool_internal_open(
    int device,
    const char* ticket,
    size_t len,
    const pagepool_receipt* receipt,
    void** start,
    pagepool_import** import);

pagepool_status pagepool_internal_close(pagepool_import* import, const pagepool_receipt* receipt);
}
