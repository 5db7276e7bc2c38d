/* Under `ulimit -v`, where the addresses of a card count as the program's own memory does. */
#include <sys/resource.h>

#include "common.h"

static size_t limit_bytes(void) {
  struct rlimit limit;
  CHECK(getrlimit(RLIMIT_AS, &limit));
  EXPECT(limit.rlim_cur != RLIM_INFINITY);
  return limit.rlim_cur;
}

/* In pieces, since the kernel refuses a single request for more than the machine's memory. */
static void expect_malloc(size_t bytes) {
  for (size_t got = 0; got < bytes; got += 64 * MiB) {
    void *volatile piece = malloc(64 * MiB);
    EXPECT(piece);
  }
}

static void use_the_pool(CUdevice card) {
  ebbtide_stats figures;
  enter_primary_context(card);
  CUdeviceptr small = alloc_stamped(KiB, 1, NULL), large = alloc_stamped(128 * MiB, 2, NULL);
  expect_stamp(small, KiB, 1, NULL);
  expect_stamp(large, 128 * MiB, 2, NULL);
  CHECK(FIND(RTLD_DEFAULT, ebbtide_get_stats)(card, &figures, sizeof figures));
  EXPECT_THAT(figures.live_bytes - figures.forwarded_bytes, ==, KiB + 128 * MiB);
}

static void one_card(void) {
  start();
  use_the_pool(0);
  expect_malloc(limit_bytes() / 2);
}

static void two_cards(void) {
  start();
  use_the_pool(0);
  use_the_pool(1);
  expect_malloc(limit_bytes() / 8);
}

static void spill(void) {
  start();
  CUdeviceptr old = alloc_stamped(share(90), 2, NULL);
  size_t bytes = share(20);
  expect_stamp(alloc_stamped(bytes, 1, NULL), bytes, 1, NULL);
  EXPECT_THAT(stats().spilled_bytes, >=, share(9));
  EXPECT_THAT(stats().live_bytes + stats().spilled_bytes, ==, share(90) + bytes);
  expect_stamp(old, share(90), 2, NULL);
  expect_malloc(limit_bytes() / 8);
}

/* Every other array is freed, and most of the unused memory is asked for in one block. */
static void compaction(void) {
  CUdeviceptr blocks[512];
  size_t sizes[COUNT(blocks)], count = 0, taken = 0, kept = 0;
  start();
  use_and_free(share(90), NULL);
  for (; taken < share(88); taken += sizes[count++]) {
    sizes[count] = (6 + count * 7 % 17) * MiB + 4 * KiB;
    blocks[count] = alloc_stamped(sizes[count], count, NULL);
  }
  for (size_t i = 0; i < count; i++)
    if (i % 2) kept += sizes[i];
    else CHECK(cuMemFreeAsync(blocks[i], NULL));
  CUdeviceptr large = alloc((card_bytes - kept) / 100 * 85, NULL);
  EXPECT_THAT(stats().compacted_bytes, >, 0);
  EXPECT_THAT(stats().forwarded_bytes, ==, 0);
  CHECK(cuMemFreeAsync(large, NULL));
  for (size_t i = 1; i < count; i += 2) {
    expect_stamp(blocks[i], sizes[i], i, NULL);
    CHECK(cuMemFreeAsync(blocks[i], NULL));
  }
  trim();
  EXPECT_THAT(stats().held_bytes, ==, 0);
  /* The addresses of the divided pages serve again. */
  use_and_free(share(90), NULL);
}

/* Free pages lie between live ones, and there are too few addresses to map them a second time. */
static void among_holes(void) {
  CUdeviceptr blocks[12];
  size_t bytes = limit_bytes() / 16;
  start();
  for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = alloc_stamped(bytes, i, NULL);
  for (size_t i = 0; i < COUNT(blocks); i += 2) CHECK(cuMemFreeAsync(blocks[i], NULL));
  expect_stamp(alloc_stamped(6 * bytes, 1, NULL), 6 * bytes, 1, NULL);
  EXPECT_POOLED(==, 12 * bytes);
  for (size_t i = 1; i < COUNT(blocks); i += 2) expect_stamp(blocks[i], bytes, i, NULL);
}

/* Something else has the addresses that the pool would take next. */
static void beside_a_stranger(void) {
  CUdeviceptr stranger;
  start();
  CUdeviceptr first = alloc(2 * MiB, NULL);
  CHECK(cuMemAddressReserve(&stranger, 32 * MiB, 0, first + 32 * MiB, 0));
  EXPECT_THAT(stranger, ==, first + 32 * MiB);
  expect_stamp(alloc_stamped(40 * MiB, 1, NULL), 40 * MiB, 1, NULL);
  CHECK(cuMemAddressFree(stranger, 32 * MiB));
}

/* The card has room for it, and the limit has not. */
static void more_than_the_limit(void) {
  CUdeviceptr block;
  start();
  EXPECT_THAT(limit_bytes(), <, card_bytes);
  CUresult result = given("plain") ? cuMemAlloc(&block, limit_bytes())
                                   : cuMemAllocAsync(&block, limit_bytes(), NULL);
  EXPECT_THAT(result, ==, CUDA_ERROR_OUT_OF_MEMORY);
  use_and_free(MiB, NULL);
}

/* One block that needs most of the addresses. */
static void most_of_the_limit(void) {
  size_t bytes = limit_bytes() / 8 * 7;
  start();
  if (given("after_a_small_one")) alloc(KiB, NULL);
  if (given("plain")) {
    CUdeviceptr block;
    use_and_free(bytes, NULL);
    CHECK(cuMemAlloc(&block, bytes));
    return;
  }
  expect_stamp(alloc_stamped(bytes, 1, NULL), bytes, 1, NULL);
  EXPECT_POOLED(>=, bytes);
}

MAIN(SCENARIO(one_card), SCENARIO(two_cards), SCENARIO(spill), SCENARIO(compaction),
     SCENARIO(among_holes),
     SCENARIO(beside_a_stranger), SCENARIO(more_than_the_limit), SCENARIO(most_of_the_limit))
