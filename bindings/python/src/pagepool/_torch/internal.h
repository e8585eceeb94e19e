// The library's functions for this class alone. `bindings/c/src/internal/` describes each.

#pragma once

#include "pagepool.h"

extern "C" {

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

struct pagepool_import;

pagepool_status pagepool_internal_export(
    int device,
    const void* pointer,
    size_t bytes,
    const char** ticket,
    size_t* offset);

pagepool_status pagepool_internal_import(
    int device,
    const char* ticket,
    void** start,
    pagepool_import** import);

pagepool_status pagepool_internal_close(pagepool_import* import);
}
