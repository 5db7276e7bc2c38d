/* Requests and frees that are refused, or that race, for a recording to get right. */
#include "requests.h"

/* Like a framework, it asks again before it gives up. */
static void refuse(enum kind kind, size_t bytes) {
  CUdeviceptr block;
  for (int i = 0; i < (given("retries") ? 3 : 1); i++) EXPECT(!granted(kind, &block, bytes, NULL));
}

/* There is cached memory to reclaim first, and it is not enough. */
static void two_failures(void) {
  start();
  alloc(512 * MiB, NULL);
  use_and_free(128 * MiB, NULL);
  refuse(given_kind(), 1024 * MiB);
  EXPECT(could_have(given_kind(), 64 * MiB));
  refuse(given_kind(), 1024 * MiB);
}

static void spills(void) {
  CUdeviceptr block;
  start();
  alloc(stats().limit_bytes - stats().context_bytes - 64 * MiB, NULL);
  for (int i = 0; i < 2; i++) EXPECT(granted(given_kind(), &block, 128 * MiB, NULL));
  EXPECT_THAT(stats().spilled_bytes, >=, 192 * MiB);
  EXPECT_THAT(stats().spilled_bytes, <, 256 * MiB);
}

/* A graph can free only what it has allocated. */
static void free_in_a_capture(void) {
  CUdeviceptr block;
  CUgraph graph;
  start();
  CUstream stream = new_stream();
  EXPECT(granted(given_kind(), &block, 4 * MiB, stream));
  CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT((given("plain") ? cuMemFree(block) : cuMemFreeAsync(block, stream)) != CUDA_SUCCESS);
  /* Whether the refusal has invalidated the capture is the driver's affair. */
  cuStreamEndCapture(stream, &graph);
  stamp(block, 4 * MiB, 1, stream);
  expect_stamp(block, 4 * MiB, 1, stream);
}

static CUstream shared;

/* On one stream, a freed address is the next that any thread gets. */
static void *allocate_and_free(void *unused) {
  CUdeviceptr block;
  CHECK(cuCtxSetCurrent(context));
  for (int i = 0; i < 2000; i++) {
    EXPECT(granted(given_kind(), &block, 4 * KiB, shared));
    give_back(given_kind(), block, shared);
  }
  return NULL;
}

static void threads_reuse_addresses(void) {
  pthread_t threads[4];
  start();
  shared = new_stream();
  for (size_t i = 0; i < COUNT(threads); i++) threads[i] = spawn(allocate_and_free, NULL);
  for (size_t i = 0; i < COUNT(threads); i++) join(threads[i]);
}

MAIN(SCENARIO(two_failures), SCENARIO(spills), SCENARIO(free_in_a_capture),
     SCENARIO(threads_reuse_addresses))
