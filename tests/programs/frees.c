/* Frees that do not mirror their allocation. */
#include "common.h"

#define BYTES (4 * MiB)

static CUstream stream;

static void expect_live(size_t bytes) {
  if (managed()) EXPECT_THAT(stats().live_bytes, ==, bytes);
}

static void with_the_other_call(void) {
  start();
  stream = new_stream();
  CUdeviceptr ordered = alloc(BYTES, stream), plain = alloc_plain(2 * BYTES);
  CHECK(cuStreamSynchronize(stream));
  expect_live(3 * BYTES);
  CHECK(cuMemFree(ordered));
  expect_live(2 * BYTES);
  CHECK(cuMemFreeAsync(plain, stream));
  CHECK(cuStreamSynchronize(stream));
  expect_live(0);
}

static void *free_both(void *argument) {
  CUdeviceptr *blocks = argument;
  CHECK(cuMemFreeAsync(blocks[0], stream));
  CHECK(cuMemFree(blocks[1]));
  CUcontext current;
  CHECK(cuCtxGetCurrent(&current));
  EXPECT(!current);
  return NULL;
}

static void with_no_current_context(void) {
  start();
  stream = new_stream();
  CUdeviceptr blocks[] = {alloc(BYTES, stream),
                          given("all") ? alloc_plain(BYTES) : alloc(BYTES, stream)};
  CHECK(cuStreamSynchronize(stream));
  EXPECT_POOLED(==, 2 * BYTES);
  join(spawn(free_both, blocks));
  expect_live(0);
  if (managed()) EVENTUALLY(stats().held_bytes, ==, 0);
}

static void of_what_is_no_block(void) {
  start();
  stream = new_stream();
  CUdeviceptr kept = alloc_stamped(BYTES, 1, stream), gone = alloc(BYTES, stream);
  CHECK(cuMemFreeAsync(gone, stream));

  CHECK(cuMemFree(0));
  CUdeviceptr wrong[] = {gone, kept + 512};
  for (size_t i = 0; i < COUNT(wrong); i++) {
    EXPECT_THAT(cuMemFreeAsync(wrong[i], stream), ==, CUDA_ERROR_INVALID_VALUE);
    EXPECT_THAT(cuMemFree(wrong[i]), ==, CUDA_ERROR_INVALID_VALUE);
  }
  expect_live(BYTES);
  use_and_free(BYTES, stream);
  expect_stamp(kept, BYTES, 1, stream);
}

MAIN(SCENARIO(with_the_other_call), SCENARIO(with_no_current_context),
     SCENARIO(of_what_is_no_block))
