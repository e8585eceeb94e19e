// The C interface on the simulated device. It is valid as C99 and as C++.

#include "check.h"

#include <sys/wait.h>
#include <unistd.h>

#define MAIN ((void *)0x10)
#define SIDE ((void *)0x20)

static pagepool_pool *create(const char *settings) {
  pagepool_pool *pool;
  OK(pagepool_create_simulated(1024 * MIB, settings, &pool));
  return pool;
}

static void reuse_stats_and_trim(void) {
  pagepool_pool *pool = create(NULL);
  char *first = take(pool, 3 * MIB, MAIN);
  CHECK(stats(pool).live == 3 * MIB && stats(pool).misses == 1);
  OK(pagepool_free(pool, first));
  CHECK(take(pool, 3 * MIB, MAIN) == first && stats(pool).hits == 1);
  OK(pagepool_free(pool, first));

  const char *table;
  OK(pagepool_summary(pool, &table));
  CHECK(strstr(table, "3.00 MiB") != NULL);

  size_t released, reserved = stats(pool).reserved;
  OK(pagepool_trim(pool, reserved, NULL));
  OK(pagepool_trim(pool, 0, &released));
  CHECK(released == reserved && stats(pool).reserved == 0 && stats(pool).peak_live == 3 * MIB);
  OK(pagepool_reset_peaks(pool));
  CHECK(stats(pool).peak_live == 0 && stats(pool).peak_reserved == 0);
  OK(pagepool_destroy(pool));
}

static void structs_of_older_and_newer_headers(void) {
  pagepool_pool *pool = create(NULL);
  take(pool, 5, MAIN);
  struct { pagepool_stats known; uint64_t newer; } both;
  memset(&both, 0xFF, sizeof both);
  OK(pagepool_get_stats(pool, &both.known, sizeof(uint64_t)));
  CHECK(both.known.live == 5 && both.known.peak_live == UINT64_MAX);
  OK(pagepool_get_stats(pool, (pagepool_stats *)&both, sizeof both));
  CHECK(both.known.peak_live == 5 && both.newer == 0);
  OK(pagepool_destroy(pool));
}

static void misuse(void) {
  pagepool_pool *pool = create(NULL), *other = create(NULL);
  char *buffer = take(pool, 1000, MAIN), local = 0;
  FAILS(pagepool_free(pool, buffer + 1), PAGEPOOL_UNKNOWN_POINTER, "no live buffer");
  FAILS(pagepool_free(pool, &local), PAGEPOOL_UNKNOWN_POINTER, "no live buffer");
  FAILS(pagepool_free(other, buffer), PAGEPOOL_UNKNOWN_POINTER, "no live buffer");
  CHECK(stats(pool).live == 1000);
  OK(pagepool_free(pool, buffer));
  FAILS(pagepool_free(pool, buffer), PAGEPOOL_UNKNOWN_POINTER, "freed already");
  FAILS(pagepool_free_on(pool, buffer, SIDE), PAGEPOOL_UNKNOWN_POINTER, "freed already");
  FAILS(pagepool_use_on(pool, buffer, SIDE), PAGEPOOL_UNKNOWN_POINTER, "freed already");

  CHECK(take(pool, 0, MAIN) == NULL);
  OK(pagepool_free_on(pool, NULL, SIDE));
  void *untouched = &local;
  FAILS(pagepool_allocate(pool, SIZE_MAX, MAIN, &untouched), PAGEPOOL_OUT_OF_MEMORY, "larger than");
  FAILS(pagepool_allocate(NULL, 1, MAIN, &untouched), PAGEPOOL_INVALID_ARGUMENT, "`pool` is null");
  FAILS(pagepool_allocate(pool, 1, MAIN, NULL), PAGEPOOL_INVALID_ARGUMENT, "`pointer` is null");
  FAILS(pagepool_get_stats(pool, NULL, 8), PAGEPOOL_INVALID_ARGUMENT, "null");
  FAILS(pagepool_allow_peer(pool, 1), PAGEPOOL_INVALID_ARGUMENT, "simulated");
  CHECK(untouched == &local && stats(pool).live == 0);
  OK(pagepool_destroy(pool));
  OK(pagepool_destroy(other));
  OK(pagepool_destroy(NULL));

  FAILS(pagepool_create_simulated(0, NULL, &pool), PAGEPOOL_INVALID_ARGUMENT, "capacity");
  FAILS(pagepool_create(0, 99, NULL, &pool), PAGEPOOL_INVALID_ARGUMENT, "kind of memory");
  FAILS(pagepool_create(-1, PAGEPOOL_MEMORY_DEVICE, NULL, &pool), PAGEPOOL_INVALID_ARGUMENT, "-1");
  CHECK(pagepool_create(99, PAGEPOOL_MEMORY_DEVICE, NULL, &pool) == PAGEPOOL_UNAVAILABLE);
  CHECK(pagepool_shared(99, &pool) == PAGEPOOL_UNAVAILABLE && pagepool_find_shared(99) == NULL);
  CHECK(pagepool_shared(PAGEPOOL_MAX_DEVICES, &pool) == PAGEPOOL_INVALID_ARGUMENT);
}

static uint64_t limit_with(const char *settings) {
  pagepool_pool *pool = create(settings);
  uint64_t limit = stats(pool).limit;
  OK(pagepool_destroy(pool));
  return limit;
}

static void settings(void) {
  CHECK(limit_with("") == 1024 * MIB);
  CHECK(limit_with("max_waste=5%, limit=25%") == 256 * MIB);
  CHECK(limit_with("# From a file, with a comma\r\nlimit = \"64MiB\"\r\n") == 64 * MIB);
  setenv("PAGEPOOL_CONF", "limit=50%", 1);
  CHECK(limit_with(NULL) == 512 * MIB && limit_with("limit=1MiB") == MIB);
  unsetenv("PAGEPOOL_CONF");

  pagepool_pool *pool;
  FAILS(pagepool_create_simulated(MIB, "limt=1", &pool), PAGEPOOL_BAD_CONFIG, "`limt`: unknown");
  FAILS(pagepool_create_simulated(MIB, "#\nlimit = 1 GiB", &pool), PAGEPOOL_BAD_CONFIG, "line 2");
  FAILS(pagepool_create_simulated(MIB, "\xFF", &pool), PAGEPOOL_INVALID_ARGUMENT, "UTF-8");

  const char *text;
  OK(pagepool_configure_shared("limit=80%"));
  OK(pagepool_configure_shared("source=direct"));
  OK(pagepool_settings(NULL, &text));
  CHECK(strstr(text, "\"80%\"") && strstr(text, "\"direct\"") && strstr(text, "alignment = 512"));
}

static void limits(void) {
  pagepool_pool *pool = create(NULL);
  void *pointer;
  take(pool, 60 * MIB, MAIN);
  OK(pagepool_set_limit(pool, 100 * MIB));
  FAILS(pagepool_allocate(pool, 60 * MIB, MAIN, &pointer), PAGEPOOL_OUT_OF_MEMORY, "limit is 100");
  OK(pagepool_set_limit(pool, SIZE_MAX));
  OK(pagepool_allocate(pool, 60 * MIB, MAIN, &pointer));
  OK(pagepool_destroy(pool));
}

static void other_streams(void) {
  for (int at_free = 0; at_free < 2; at_free++) {
    pagepool_pool *pool = create("source=direct");
    char *shared = take(pool, 8 * MIB, MAIN);
    OK(at_free ? pagepool_free_on(pool, shared, SIDE) : pagepool_use_on(pool, shared, SIDE));
    OK(pagepool_free(pool, at_free ? NULL : shared));
    CHECK(stats(pool).pending == 8 * MIB && take(pool, 8 * MIB, MAIN) != shared);
    OK(pagepool_finish_simulated_work(pool));
    CHECK(take(pool, 8 * MIB, MAIN) == shared);
    OK(pagepool_destroy(pool));
  }
}

static void a_handle_that_comes_again(void) {
  pagepool_pool *pool = create("source=direct");
  char *old = take(pool, 8 * MIB, SIDE);
  OK(pagepool_retire_stream(pool, SIDE));
  OK(pagepool_retire_stream(pool, SIDE));
  OK(pagepool_free(pool, old));
  // The new stream is not ordered after the old one's work.
  CHECK(take(pool, 8 * MIB, SIDE) != old);
  OK(pagepool_destroy(pool));
}

static void captures(void) {
  pagepool_pool *pool = create(NULL);
  uint64_t memory;
  OK(pagepool_create_graph_memory(pool, &memory));
  OK(pagepool_begin_capture(pool, memory, MAIN));
  char *scratch = take(pool, 8 * MIB, MAIN);
  OK(pagepool_free_on(pool, scratch, MAIN));
  CHECK(take(pool, 8 * MIB, MAIN) == scratch && stats(pool).open_captures == 1);
  OK(pagepool_free(pool, scratch));
  int inside, outside;
  OK(pagepool_is_in_scoped_capture(pool, MAIN, &inside));
  OK(pagepool_is_in_scoped_capture(pool, SIDE, &outside));
  CHECK(inside == 1 && outside == 0);
  FAILS(pagepool_begin_capture(pool, memory, SIDE), PAGEPOOL_CAPTURING, "already");
  FAILS(pagepool_release_graph_memory(pool, memory, MAIN), PAGEPOOL_CAPTURING, "end that first");
  FAILS(pagepool_retire_stream(pool, MAIN), PAGEPOOL_CAPTURING, "capture");
  OK(pagepool_end_capture(pool, memory));
  FAILS(pagepool_end_capture(pool, memory), PAGEPOOL_INVALID_ARGUMENT, "no open capture");

  OK(pagepool_trim(pool, 0, NULL));
  CHECK(stats(pool).kept_for_graphs == 8 * MIB);
  OK(pagepool_release_graph_memory(pool, memory, SIDE));
  FAILS(pagepool_release_graph_memory(pool, memory, SIDE), PAGEPOOL_INVALID_ARGUMENT, "released");
  OK(pagepool_trim(pool, 0, NULL));
  CHECK(stats(pool).reserved == 0);
  OK(pagepool_destroy(pool));
}

static void drops(void) {
  for (int undeclared = 0; undeclared < 2; undeclared++) {
    pagepool_pool *pool = create(undeclared ? "undeclared_use=true" : NULL);
    char *first = take(pool, 8 * MIB, MAIN);
    OK(pagepool_drop(pool, first, SIDE));
    FAILS(pagepool_drop(pool, first, SIDE), PAGEPOOL_UNKNOWN_POINTER, "freed already");
    OK(pagepool_drop(pool, NULL, SIDE));
    CHECK(stats(pool).pending == (undeclared ? 0 : 8 * MIB));
    CHECK(!undeclared || take(pool, 8 * MIB, MAIN) == first);

    char *inside = take(pool, 8 * MIB, MAIN), *outside = take(pool, 4 * MIB, MAIN), other = 0;
    uint64_t memory;
    OK(pagepool_create_graph_memory(pool, &memory));
    OK(pagepool_begin_capture(pool, memory, SIDE));
    OK(pagepool_drop(pool, inside, SIDE));
    OK(pagepool_drop(pool, outside, &other));
    OK(pagepool_end_capture(pool, memory));
    CHECK(stats(pool).kept_for_graphs == 8 * MIB);
    OK(pagepool_destroy(pool));
  }
}

static void lookups(void) {
  pagepool_pool *pool = create(NULL);
  char *buffer = take(pool, 1000, MAIN);
  pagepool_pointer_info info = lookup(pool, buffer + 999);
  CHECK(info.base == buffer && info.bytes == 1000 && info.live && info.pooled);
  CHECK(info.memory == PAGEPOOL_MEMORY_DEVICE && info.device == 0);
  CHECK(!lookup(pool, buffer + 1000).live && lookup(pool, buffer + 1000).pooled);
  OK(pagepool_free(pool, buffer));
  CHECK(!lookup(pool, buffer).live);
  info = lookup(pool, NULL);
  CHECK(info.memory == PAGEPOOL_MEMORY_PAGEABLE && info.device == -1 && !info.pooled);
  OK(pagepool_destroy(pool));
}

static void *churn(void *pool) {
  char stream = 0;
  for (size_t round = 1; round <= 500; round++) {
    char *buffer = take((pagepool_pool *)pool, round * 1000, &stream);
    OK(pagepool_free_on((pagepool_pool *)pool, buffer, round % 50 ? (void *)&stream : MAIN));
  }
  return NULL;
}

static void threads(void) {
  pagepool_pool *pool = create(NULL);
  pthread_t all[4];
  for (int i = 0; i < 4; i++) CHECK(pthread_create(&all[i], NULL, churn, pool) == 0);
  for (int i = 0; i < 4; i++) CHECK(pthread_join(all[i], NULL) == 0);
  CHECK(stats(pool).live == 0 && stats(pool).hits + stats(pool).misses == 2000);
  OK(pagepool_destroy(pool));
}

static void forks_beside_a_busy_thread(void) {
  pagepool_pool *pool = create(NULL);
  pthread_t busy;
  CHECK(pthread_create(&busy, NULL, churn, pool) == 0);
  for (int round = 0; round < 20; round++) {
    if (fork() == 0) {
      void *pointer;
      alarm(10);
      FAILS(pagepool_allocate(pool, 1000, MAIN, &pointer), PAGEPOOL_DEVICE_LOST, "forked");
      FAILS(pagepool_finish_simulated_work(pool), PAGEPOOL_DEVICE_LOST, "forked");
      OK(pagepool_destroy(pool));
      _exit(0);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
  }
  CHECK(pthread_join(busy, NULL) == 0);
  OK(pagepool_destroy(pool));
}

static void recording(void) {
  pagepool_pool *pool = create("record=run.trace");
  char *buffer = take(pool, 1000, MAIN);
  OK(pagepool_end_step(pool));
  OK(pagepool_free_on(pool, buffer, SIDE));
}

static void regions(void) {
  pagepool_pool *pool = create("limit=100MiB, spill=100MiB");
  pagepool_region_stats figures;
  void *weights, *other;
  FAILS(pagepool_pause(pool, "model"), PAGEPOOL_INVALID_ARGUMENT, "no region \"model\"");
  FAILS(pagepool_create_region(pool, NULL, 0), PAGEPOOL_INVALID_ARGUMENT, "null");
  FAILS(pagepool_create_region(pool, "model", 4), PAGEPOOL_INVALID_ARGUMENT, "flags");
  OK(pagepool_create_region(pool, "model", PAGEPOOL_REGION_COLD));
  FAILS(pagepool_create_region(pool, "model", 0), PAGEPOOL_FAILED, "cold=true");
  OK(pagepool_allocate_in(pool, "model", 60 * MIB, MAIN, &weights));

  OK(pagepool_keep_backups(pool, 1));
  OK(pagepool_pause(pool, "model"));
  OK(pagepool_get_region_stats(pool, "model", &figures, sizeof figures));
  CHECK(figures.is_paused && figures.live == 60 * MIB && figures.backup == 60 * MIB);
  CHECK(stats(pool).reserved == 0 && stats(pool).paused == figures.paused);
  FAILS(pagepool_allocate_in(pool, "model", 1, MAIN, &other), PAGEPOOL_PAUSED, "resume");
  other = take(pool, 80 * MIB, MAIN);
  FAILS(pagepool_resume(pool, NULL), PAGEPOOL_OUT_OF_MEMORY, "are paused");
  OK(pagepool_free(pool, other));
  OK(pagepool_resume(pool, NULL));
  CHECK(stats(pool).backups == 60 * MIB);
  OK(pagepool_use_on(pool, weights, MAIN));

  OK(pagepool_free(pool, take(pool, 60 * MIB, MAIN)));
  OK(pagepool_rebalance(pool, NULL));
  OK(pagepool_get_region_stats(pool, "model", &figures, sizeof figures));
  CHECK(!figures.is_paused && figures.spilled >= 20 * MIB);
  OK(pagepool_destroy(pool));
}

int main(void) {
  CHECK(strchr(pagepool_version(), '.') && !*pagepool_last_error());
  reuse_stats_and_trim();
  structs_of_older_and_newer_headers();
  misuse();
  settings();
  limits();
  other_streams();
  a_handle_that_comes_again();
  captures();
  drops();
  lookups();
  threads();
  forks_beside_a_busy_thread();
  regions();
  recording();
  return 0;
}
