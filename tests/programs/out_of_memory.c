/* Requests that the driver refuses, rightly or only because the pool has cached the card. */
#include "common.h"

static void start_and_cache_the_whole_card(void) {
  static CUdeviceptr blocks[4096];
  size_t count = 0;
  start();
  CUstream stream = new_stream();
  for (size_t bytes = 512 * MiB; bytes >= 2 * MiB; bytes /= 4) {
    CUresult result;
    while ((result = cuMemAllocAsync(&blocks[count], bytes, stream)) == CUDA_SUCCESS)
      EXPECT(++count < COUNT(blocks));
    EXPECT_THAT(result, ==, CUDA_ERROR_OUT_OF_MEMORY);
  }
  EXPECT_POOLED(>=, card_bytes - 2 * FEW_PAGES);
  while (count) CHECK(cuMemFreeAsync(blocks[--count], stream));
  EXPECT_THAT(free_bytes(), <, FEW_PAGES);
}

static void plain_request(void) {
  start_and_cache_the_whole_card();
  CUdeviceptr block = alloc_plain(share(70));
  EXPECT_THAT(stats().forwarded_bytes, ==, share(70));
  stamp(block, share(70), 1, NULL);
  expect_stamp(block, share(70), 1, NULL);
}

static void physical_memory_request(void) {
  start_and_cache_the_whole_card();
  CUmemGenericAllocationHandle page;
  CHECK(create_page(&page, share(70)));
  CHECK(cuMemRelease(page));
}

static void new_context(void) {
  start_and_cache_the_whole_card();
  CHECK(create_context(&context));
  use_and_free(MiB, new_stream());
}

static void impossible_requests(void) {
  start();
  CUstream stream = new_stream();
  CUdeviceptr kept = alloc_stamped(MiB, 1, stream), block;
  use_and_free(128 * MiB, stream);
  ebbtide_stats before = stats();
  size_t total;
  CHECK(cuDeviceTotalMem(&total, 0));

  size_t sizes[] = {SIZE_MAX, SIZE_MAX - 255, SIZE_MAX - 2 * MiB, SIZE_MAX / 2 + 1, 2 * total};
  for (size_t i = 0; i < COUNT(sizes); i++) {
    EXPECT_THAT(cuMemAllocAsync(&block, sizes[i], stream), ==, CUDA_ERROR_OUT_OF_MEMORY);
    CUresult plain = cuMemAlloc(&block, sizes[i]);
    /* What the driver calls a forwarded size that it cannot round up is its own affair. */
    if (given("all") || plain != CUDA_ERROR_INVALID_VALUE)
      EXPECT_THAT(plain, ==, CUDA_ERROR_OUT_OF_MEMORY);
  }

  ebbtide_stats after = stats();
  EXPECT_THAT(after.live_bytes, ==, before.live_bytes);
  EXPECT_THAT(after.held_bytes, ==, before.held_bytes);
  EXPECT_THAT(after.driver_calls, ==, before.driver_calls);
  expect_stamp(kept, MiB, 1, stream);
  use_and_free(128 * MiB, stream);
}

MAIN(SCENARIO(plain_request), SCENARIO(physical_memory_request), SCENARIO(new_context),
     SCENARIO(impossible_requests))
