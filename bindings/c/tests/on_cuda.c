// What the C interface does only with a driver. It needs no CUDA header, so it uses the default
// streams.

#include "check.h"

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#define PER_THREAD ((void *)0x2)

static void kinds_of_memory(void) {
  pagepool_pool *other;
  OK(pagepool_create(0, PAGEPOOL_MEMORY_DEVICE, NULL, &other));
  for (int kind = PAGEPOOL_MEMORY_DEVICE; kind <= PAGEPOOL_MEMORY_MANAGED; kind++) {
    pagepool_pool *pool;
    OK(pagepool_create(0, kind, "limit=16MiB", &pool));
    char *buffer = take(pool, MIB, NULL);
    if (kind != PAGEPOOL_MEMORY_DEVICE) memset(buffer, 7, MIB);
    pagepool_pointer_info ours = lookup(pool, buffer + 5), theirs = lookup(other, buffer + 5);
    CHECK(ours.memory == kind && ours.base == buffer && ours.bytes == MIB && ours.live);
    CHECK(theirs.memory == kind && theirs.device == 0 && !theirs.pooled && !theirs.live);
    FAILS(pagepool_finish_simulated_work(pool), PAGEPOOL_INVALID_ARGUMENT, "simulated");
    OK(pagepool_destroy(pool));
  }
  CHECK(lookup(other, &other).memory == PAGEPOOL_MEMORY_PAGEABLE);
  OK(pagepool_destroy(other));
}

static void *on_own_default_stream(void *unused) {
  pagepool_pool *pool = pagepool_find_shared(0);
  OK(pagepool_free_on(pool, take(pool, MIB, PER_THREAD), NULL));
  OK(pagepool_retire_stream(pool, PER_THREAD));
  OK(pagepool_free(pool, take(pool, MIB, PER_THREAD)));
  return unused;
}

static void the_shared_pool(void) {
  pagepool_pool *pool, *again;
  OK(pagepool_configure_shared("limit=1GiB"));
  CHECK(pagepool_find_shared(0) == NULL);
  OK(pagepool_shared(0, &pool));
  OK(pagepool_shared(0, &again));
  CHECK(again == pool && pagepool_find_shared(0) == pool && stats(pool).limit == 1024 * MIB);
  OK(pagepool_configure_shared("limit=1GiB"));
  FAILS(pagepool_configure_shared("limit=2GiB"), PAGEPOOL_BAD_CONFIG, "in use already");
  FAILS(pagepool_destroy(pool), PAGEPOOL_INVALID_ARGUMENT, "shared pool");
  OK(pagepool_allow_peer(pool, 0));
  CHECK(pagepool_allow_peer(pool, 99) == PAGEPOOL_UNAVAILABLE);

  for (int round = 0; round < 2; round++) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, on_own_default_stream, NULL));
    CHECK(!pthread_join(thread, NULL));
  }
  OK(pagepool_trim(pool, 0, NULL));
  CHECK(stats(pool).hits + stats(pool).misses == 4 && stats(pool).reserved == 0);
}

typedef uint64_t counter(const char *what);

// Null with a real driver.
static counter *stand_in_count(void) {
  counter *count;
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *found = dlsym(driver, "stand_in_count");
  memcpy(&count, &found, sizeof count);
  return count;
}

static pthread_key_t last_words;

static void make_a_pair(void *pool) {
  OK(pagepool_free((pagepool_pool *)pool, take((pagepool_pool *)pool, 1000, PER_THREAD)));
}

static void warm_pairs(void) {
  counter *count = stand_in_count();
  pagepool_pool *pool = pagepool_find_shared(0);
  make_a_pair(pool);
  uint64_t hits = stats(pool).hits, calls = count ? count("any call") : 0;
  for (int round = 0; round < 100; round++) make_a_pair(pool);
  CHECK(!count || count("any call") == calls);
  CHECK(stats(pool).hits == hits + 100);
  OK(pagepool_trim(pool, 0, NULL));
}

// The key's destructor runs after the library's own thread-local data is gone.
static void *make_pairs_to_the_end(void *pool) {
  make_a_pair(pool);
  make_a_pair(pool);
  CHECK(!pthread_setspecific(last_words, pool));
  return NULL;
}

static void short_threads(void) {
  enum { THREADS = 1000 };
  pagepool_pool *pool;
  OK(pagepool_create(0, PAGEPOOL_MEMORY_DEVICE, NULL, &pool));
  // The stand-in driver cannot be called so late in a thread's life.
  int is_real = stand_in_count() == NULL;
  CHECK(!pthread_key_create(&last_words, is_real ? make_a_pair : NULL));
  for (int round = 0; round < THREADS; round++) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, make_pairs_to_the_end, pool));
    CHECK(!pthread_join(thread, NULL));
  }
  OK(pagepool_trim(pool, 0, NULL));
  CHECK(stats(pool).hits + stats(pool).misses == (is_real ? 3u : 2u) * THREADS);
  CHECK(stats(pool).reserved == 0);
  OK(pagepool_destroy(pool));
}

static void a_thread_that_outlives_its_pools(void) {
  for (int round = 0; round < 3; round++) {
    pagepool_pool *pool;
    OK(pagepool_create(0, PAGEPOOL_MEMORY_DEVICE, NULL, &pool));
    char *buffer = take(pool, MIB, PER_THREAD);
    CHECK(stats(pool).live == MIB);
    OK(pagepool_destroy(pool));
    CHECK(lookup(pagepool_find_shared(0), buffer).memory == PAGEPOOL_MEMORY_PAGEABLE);
  }
}

static void a_fork(void) {
  pagepool_pool *pool = pagepool_find_shared(0);
  char *buffer = take(pool, MIB, NULL);
  if (fork() == 0) {
    FAILS(pagepool_free(pool, buffer), PAGEPOOL_DEVICE_LOST, "forked");
    FAILS(pagepool_shared(1, &pool), PAGEPOOL_DEVICE_LOST, "forked");
    _exit(0);
  }
  int status;
  CHECK(wait(&status) > 0 && status == 0);
  OK(pagepool_free(pool, buffer));
}

int main(void) {
  kinds_of_memory();
  the_shared_pool();
  warm_pairs();
  short_threads();
  a_thread_that_outlives_its_pools();
  a_fork();
  return 0;
}
