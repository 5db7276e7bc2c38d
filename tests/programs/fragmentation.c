/* Patterns of frees that strand memory in a pool of contiguous segments. */
#include "common.h"

static void small_block_after_a_huge_one(void) {
  start();
  CUstream stream = new_stream();
  CUdeviceptr huge = alloc_stamped(share(70), 1, stream);
  EXPECT_POOLED(==, share(70));
  EXPECT_THAT(taken_bytes(), >=, share(70) - FEW_PAGES);
  CHECK(cuMemFreeAsync(huge, stream));
  CUdeviceptr small = alloc_stamped(2 * MiB, 2, stream);
  CHECK(cuStreamSynchronize(stream));

  EVENTUALLY(taken_bytes(), <=, FEW_PAGES);
  expect_stamp(small, 2 * MiB, 2, stream);
}

static void every_other_block_freed(void) {
  start();
  CUstream stream = new_stream();
  size_t bytes = 64 * MiB, count = share(95) / bytes;
  CUdeviceptr *blocks = calloc(count, sizeof *blocks);
  for (size_t i = 0; i < count; i++) blocks[i] = alloc_stamped(bytes, i, stream);
  EXPECT_POOLED(==, count * bytes);
  for (size_t i = 0; i < count; i += 2) CHECK(cuMemFreeAsync(blocks[i], stream));
  EXPECT_THAT(free_bytes(), <, share(40));

  CUdeviceptr large = alloc_stamped(share(40), count, stream);
  EXPECT_POOLED(==, count / 2 * bytes + share(40));
  expect_stamp(large, share(40), count, stream);
  for (size_t i = 1; i < count; i += 2) expect_stamp(blocks[i], bytes, i, stream);
}

MAIN(SCENARIO(small_block_after_a_huge_one), SCENARIO(every_other_block_freed))
