/* The functions of ebbtide.h. Built with LINKED, it calls them directly. Otherwise it opens the
 * library that OPEN_LIBRARY names, or finds them in the one that is preloaded. Valid as C++ too. */
#include "common.h"

#ifdef LINKED
#define API(name) name
#else
static void *library(void) {
  const char *path = getenv("OPEN_LIBRARY");
  void *opened = path ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : RTLD_DEFAULT;
  EXPECT(opened || !path);
  return opened;
}
#define API(name) FIND(library(), name)
#endif

#define EXPECT_ERROR(call, status, text)                                           \
  do {                                                                             \
    EXPECT_THAT(call, ==, status);                                                 \
    const char *message = API(ebbtide_last_error)();                               \
    if (!message || !strcasestr(message, text))                                    \
      FAIL("%s: \"%s\" does not say \"%s\"", #call, message ? message : "", text); \
  } while (0)

static ebbtide_stats account(void) {
  ebbtide_stats now;
  CHECK(API(ebbtide_get_stats)(0, &now, sizeof now));
  EXPECT_THAT(now.live_bytes + now.pending_bytes + now.cached_bytes + now.stranded_bytes, ==,
              now.held_bytes);
  EXPECT_THAT(now.peak_live_bytes, >=, now.live_bytes);
  EXPECT_THAT(now.peak_held_bytes, >=, now.held_bytes);
  return now;
}

static char *take(size_t bytes, CUstream stream) {
  void *block = NULL;
  CHECK(API(ebbtide_alloc)(&block, bytes, stream));
  return (char *)block;
}

static void allocate_free_and_trim(void) {
  start();
  CUstream stream = new_stream();
  EXPECT(!take(0, stream));
  CHECK(API(ebbtide_free)(NULL, stream));

  size_t sizes[] = {4, 1000, 3 * MiB + 4, 200 * MiB}, live = 0;
  char *blocks[COUNT(sizes)];
  for (size_t i = 0; i < COUNT(sizes); i++) {
    blocks[i] = take(sizes[i], stream);
    stamp((CUdeviceptr)blocks[i], sizes[i], i, stream);
    live += sizes[i];
    EXPECT_THAT(account().live_bytes, ==, live);
  }
  size_t peak = live;
  for (size_t i = 0; i < COUNT(sizes); i++) {
    expect_stamp((CUdeviceptr)blocks[i], sizes[i], i, stream);
    CHECK(API(ebbtide_free)(blocks[i], stream));
    live -= sizes[i];
    EXPECT_THAT(account().live_bytes, ==, live);
  }

  uint64_t held = account().held_bytes, released = 0;
  CHECK(API(ebbtide_trim)(&released));
  EXPECT_THAT(released, ==, held);
  EXPECT_THAT(account().held_bytes, ==, 0);
  EXPECT_THAT(account().peak_live_bytes, ==, peak);
  EXPECT_THAT(account().driver_calls, >, 0);
}

static void held_is_the_drivers_figure(void) {
  start();
  /* A real driver takes page tables and loads code, which are not ours to count. */
  const long long overhead = 4 * MiB;
  CUdeviceptr warm_up = alloc_plain(KiB);
  stamp(warm_up, KiB, 1, NULL);
  CHECK(cuMemFree(warm_up));
  card_bytes = free_bytes();

  stamp((CUdeviceptr)take(KiB, NULL), KiB, 1, NULL);
  EXPECT_THAT(account().held_bytes, <=, 4 * MiB);
  EXPECT_THAT(taken_bytes(), <=, account().held_bytes + overhead);

  char *gone = take(100 * MiB, NULL);
  take(70 * MiB + 1, NULL);
  CHECK(API(ebbtide_free)(gone, NULL));
  EXPECT_THAT(llabs(taken_bytes() - (long long)account().held_bytes), <=, overhead);
}

static void expect_free_refused(void *pointer) {
  char address[32];
  snprintf(address, sizeof address, "%p", pointer);
  EXPECT_ERROR(API(ebbtide_free)(pointer, NULL), EBBTIDE_INVALID_ARGUMENT, address);
}

static void bad_pointers(void) {
  start();
  char *kept = take(MiB, NULL), *gone = take(MiB, NULL), on_the_host;
  stamp((CUdeviceptr)kept, MiB, 1, NULL);
  CHECK(API(ebbtide_free)(gone, NULL));

  expect_free_refused(gone);
  expect_free_refused(kept + 512);
  expect_free_refused(kept + 1);
  expect_free_refused(&on_the_host);

  EXPECT_THAT(account().live_bytes, ==, MiB);
  expect_stamp((CUdeviceptr)kept, MiB, 1, NULL);
}

static void the_drivers_pointer(void) {
  start();
  take(MiB, NULL);
  CUdeviceptr foreign = alloc_plain(MiB);
  expect_free_refused((void *)foreign);
  CHECK(cuMemFree(foreign));
}

static void bad_arguments(void) {
  start();
  void *block;
  ebbtide_stats figures;
  EXPECT_ERROR(API(ebbtide_alloc)(NULL, MiB, NULL), EBBTIDE_INVALID_ARGUMENT, "null");
  EXPECT_ERROR(API(ebbtide_alloc)(&block, SIZE_MAX - 5, NULL), EBBTIDE_OUT_OF_MEMORY, "EiB");
  EXPECT_ERROR(API(ebbtide_get_stats)(0, NULL, sizeof figures), EBBTIDE_INVALID_ARGUMENT, "null");
  EXPECT_ERROR(API(ebbtide_get_stats)(99, &figures, sizeof figures), EBBTIDE_INVALID_ARGUMENT,
               "99");
  EXPECT_ERROR(API(ebbtide_get_stats)(-1, &figures, sizeof figures), EBBTIDE_INVALID_ARGUMENT,
               "-1");

  CHECK(cuCtxSetCurrent(NULL));
  EXPECT(API(ebbtide_alloc)(&block, MiB, NULL) != EBBTIDE_OK);
  EXPECT(strcasestr(API(ebbtide_last_error)(), "context"));

  CHECK(cuCtxSetCurrent(context));
  take(MiB, NULL);
  EXPECT_THAT(account().live_bytes, ==, MiB);
}

/* A program built against an older header has a shorter structure. */
static void shorter_statistics(void) {
  start();
  take(MiB, NULL);
  ebbtide_stats figures;
  figures.pending_bytes = 12345;
  CHECK(API(ebbtide_get_stats)(0, &figures, sizeof figures.live_bytes));
  EXPECT_THAT(figures.live_bytes, ==, MiB);
  EXPECT_THAT(figures.pending_bytes, ==, 12345);
}

MAIN(SCENARIO(allocate_free_and_trim), SCENARIO(held_is_the_drivers_figure), SCENARIO(bad_pointers),
     SCENARIO(the_drivers_pointer), SCENARIO(bad_arguments), SCENARIO(shorter_statistics))
