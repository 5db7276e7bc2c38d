/* What the test programs share. Valid as C and as C++.
 *
 * A program is a list of scenarios, of which its first argument names one. It prints "ok" and exits
 * with 0, or says which line failed. With WITHOUT_EBBTIDE set it runs on the bare driver, which
 * shows whether a scenario asks for more than the driver promises. */
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "ebbtide.h"

#define KiB ((size_t)1 << 10)
#define MiB ((size_t)1 << 20)
#define FEW_PAGES (64 * MiB)
#define DEADLINE_S atoi(getenv("DEADLINE_S") ?: "20")
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define FAIL(format, ...) \
  (fprintf(stderr, "%s:%d: " format "\n", __FILE__, __LINE__, __VA_ARGS__), _exit(99))

#define EXPECT(condition) ((condition) ? (void)0 : FAIL("expected %s", #condition))

#define EXPECT_THAT(left, op, right)                                                               \
  do {                                                                                             \
    long long l_ = (long long)(left), r_ = (long long)(right);                                     \
    if (!(l_ op r_)) FAIL("expected %s %s %s, but got %lld and %lld", #left, #op, #right, l_, r_); \
  } while (0)

#define CHECK(call) EXPECT_THAT(call, ==, 0)

#define EVENTUALLY(left, op, right)                                               \
  do {                                                                            \
    double end_ = now_s() + DEADLINE_S;                                           \
    while (!((long long)(left)op(long long)(right)) && now_s() < end_) nap_ms(5); \
    EXPECT_THAT(left, op, right);                                                 \
  } while (0)

static inline double now_s(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static inline void nap_ms(int ms) { usleep(ms * 1000); }

static inline pthread_t spawn(void *(*body)(void *), void *argument) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, body, argument));
  return thread;
}

static inline void join(pthread_t thread) { CHECK(pthread_join(thread, NULL)); }

/* Scenarios */

struct scenario {
  const char *name;
  void (*run)(void);
};
#define SCENARIO(name) {#name, name}

static char **arguments;

/* Whether this word follows the scenario's name on the command line. */
static inline bool given(const char *word) {
  for (char **argument = arguments; *argument; argument++)
    if (!strcmp(*argument, word)) return true;
  return false;
}

#define MAIN(...)                                       \
  int main(int argc, char **argv) {                     \
    static const struct scenario all[] = {__VA_ARGS__}; \
    EXPECT(argc >= 2);                                  \
    arguments = argv + 2;                               \
    for (size_t i = 0; i < COUNT(all); i++)             \
      if (!strcmp(argv[1], all[i].name)) {              \
        all[i].run();                                   \
        return puts("ok") < 0;                          \
      }                                                 \
    FAIL("no scenario is called %s", argv[1]);          \
  }

/* ebbtide's own view, where it is preloaded */

#define FIND(library, name) ((__typeof__(&name))dlsym(library, #name))

static inline bool managed(void) { return !getenv("WITHOUT_EBBTIDE"); }

static inline ebbtide_stats stats(void) {
  ebbtide_stats figures;
  EXPECT(FIND(RTLD_DEFAULT, ebbtide_get_stats));
  CHECK(FIND(RTLD_DEFAULT, ebbtide_get_stats)(0, &figures, sizeof figures));
  return figures;
}

static inline uint64_t pooled_bytes(void) {
  ebbtide_stats figures = stats();
  return figures.live_bytes - figures.forwarded_bytes;
}

#define EXPECT_POOLED(op, bytes)                           \
  do {                                                     \
    if (managed()) EXPECT_THAT(pooled_bytes(), op, bytes); \
  } while (0)

static inline void trim(void) {
  if (managed()) CHECK(FIND(RTLD_DEFAULT, ebbtide_trim)(NULL));
}

/* The driver */

static CUcontext context;
static size_t card_bytes; /* what was free once the context existed */

static inline size_t free_bytes(void) {
  size_t available, total;
  CHECK(cuMemGetInfo(&available, &total));
  return available;
}

/* What has left the card since `start`, by the driver's own figure. */
static inline long long taken_bytes(void) {
  return (long long)card_bytes - (long long)free_bytes();
}

static inline size_t share(int percent) { return card_bytes / 100 * percent / (2 * MiB) * 2 * MiB; }

static inline CUcontext enter_primary_context(CUdevice card) {
  CUcontext primary;
  CHECK(cuDevicePrimaryCtxRetain(&primary, card));
  CHECK(cuCtxSetCurrent(primary));
  return primary;
}

static inline CUresult create_context(CUcontext *created) {
#if CUDA_VERSION >= 13000
  return cuCtxCreate(created, NULL, 0, 0);
#else
  return cuCtxCreate(created, 0, 0);
#endif
}

static inline void start(void) {
  CHECK(cuInit(0));
  context = enter_primary_context(0);
  card_bytes = free_bytes();
}

static inline CUstream new_stream(void) {
  CUstream stream;
  CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

static inline CUmemoryPool default_pool(void) {
  CUmemoryPool pool;
  CHECK(cuDeviceGetDefaultMemPool(&pool, 0));
  return pool;
}

static inline CUmemoryPool new_pool(void) {
  CUmemPoolProps properties;
  memset(&properties, 0, sizeof properties);
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUmemoryPool pool;
  CHECK(cuMemPoolCreate(&pool, &properties));
  return pool;
}

static inline CUdeviceptr alloc(size_t bytes, CUstream stream) {
  CUdeviceptr block;
  CHECK(cuMemAllocAsync(&block, bytes, stream));
  return block;
}

static inline CUdeviceptr alloc_plain(size_t bytes) {
  CUdeviceptr block;
  CHECK(cuMemAlloc(&block, bytes)); /* the plain request */
  return block;
}

static inline CUresult create_page(CUmemGenericAllocationHandle *page, size_t bytes) {
  CUmemAllocationProp properties;
  memset(&properties, 0, sizeof properties);
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  return cuMemCreate(page, bytes, &properties, 0);
}

/* Patterns. A stamp is one word in every 2 MiB and one at the end, each different. That reaches
 * every page, and costs the simulated card little host memory. */

static inline size_t next_stamp(size_t offset, size_t bytes) {
  size_t last = bytes / 4 * 4 - 4;
  return offset == last ? bytes : offset + 2 * MiB < last ? offset + 2 * MiB : last;
}

static inline unsigned stamp_word(unsigned seed, size_t offset) {
  return seed * 2654435761u + (unsigned)(offset / 4);
}

static inline void stamp(CUdeviceptr block, size_t bytes, unsigned seed, CUstream stream) {
  for (size_t offset = 0; offset < bytes; offset = next_stamp(offset, bytes))
    CHECK(cuMemsetD32Async(block + offset, stamp_word(seed, offset), 1, stream));
}

static inline unsigned read_word(CUdeviceptr address, CUstream stream) {
  unsigned word;
  CHECK(cuMemcpyDtoHAsync(&word, address, sizeof word, stream));
  CHECK(cuStreamSynchronize(stream));
  return word;
}

static inline void expect_stamp(CUdeviceptr block, size_t bytes, unsigned seed, CUstream stream) {
  for (size_t offset = 0; offset < bytes; offset = next_stamp(offset, bytes))
    EXPECT_THAT(read_word(block + offset, stream), ==, stamp_word(seed, offset));
}

static inline CUdeviceptr alloc_stamped(size_t bytes, unsigned seed, CUstream stream) {
  CUdeviceptr block = alloc(bytes, stream);
  stamp(block, bytes, seed, stream);
  return block;
}

/* Allocates, uses and frees a block, which leaves its pages cached. */
static inline void use_and_free(size_t bytes, CUstream stream) {
  CUdeviceptr block = alloc_stamped(bytes, 77, stream);
  EXPECT_POOLED(>=, bytes);
  expect_stamp(block, bytes, 77, stream);
  CHECK(cuMemFreeAsync(block, stream));
}
