/* The driver's pool API. ebbtide stands in for the default pool, and leaves the others alone. */
#include "common.h"

#define BYTES (128 * MiB)

static cuuint64_t attribute(CUmemoryPool pool, CUmemPool_attribute which) {
  cuuint64_t value;
  CHECK(cuMemPoolGetAttribute(pool, which, &value));
  return value;
}

static void expect_served_by(CUmemoryPool pool, CUdeviceptr block, CUstream stream) {
  EXPECT_POOLED(==, pool == default_pool() ? BYTES : 0);
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), ==, BYTES);
  stamp(block, BYTES, 1, stream);
  expect_stamp(block, BYTES, 1, stream);
  CHECK(cuMemFreeAsync(block, stream));
  CHECK(cuStreamSynchronize(stream));
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), ==, 0);
}

static void named_pool(void) {
  start();
  CUstream stream = new_stream();
  CUmemoryPool pools[] = {new_pool(), default_pool()};
  for (size_t i = 0; i < COUNT(pools); i++) {
    CUdeviceptr block;
    CHECK(cuMemAllocFromPoolAsync(&block, BYTES, pools[i], stream));
    expect_served_by(pools[i], block, stream);
  }
}

static void current_pool(void) {
  start();
  CUstream stream = new_stream();
  CUmemoryPool pools[] = {default_pool(), new_pool(), default_pool()};
  for (size_t i = 0; i < COUNT(pools); i++) {
    CHECK(cuDeviceSetMemPool(0, pools[i]));
    expect_served_by(pools[i], alloc(BYTES, stream), stream);
  }
}

static void destroyed_current_pool(void) {
  start();
  CUstream stream = new_stream();
  CUmemoryPool pool = new_pool();
  CHECK(cuDeviceSetMemPool(0, pool));
  CHECK(cuMemPoolDestroy(pool));
  expect_served_by(default_pool(), alloc(BYTES, stream), stream);
}

static void attributes(void) {
  start();
  CUstream stream = new_stream();
  CUmemoryPool pool = default_pool();
  cuuint64_t threshold = UINT64_MAX, zero = 0;
  CHECK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
  EXPECT(attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) == threshold);

  alloc(BYTES, stream);
  use_and_free(2 * BYTES, stream);
  CHECK(cuStreamSynchronize(stream));
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), ==, BYTES);
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), ==, 3 * BYTES);
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), >=, 3 * BYTES);

  CHECK(cuMemPoolTrimTo(pool, 0));
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), >=, BYTES);
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), <=, BYTES + FEW_PAGES);
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), >=, 3 * BYTES);

  CHECK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero));
  CHECK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero));
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), <=, BYTES);
  EXPECT_THAT(attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), <=, BYTES + FEW_PAGES);
}

static void trim_to(void) {
  start();
  CUstream stream = new_stream();
  use_and_free(4 * BYTES, stream);
  CHECK(cuStreamSynchronize(stream));
  CHECK(cuMemPoolTrimTo(default_pool(), 2 * BYTES));
  EXPECT_THAT(attribute(default_pool(), CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), >=, 2 * BYTES);
  EXPECT_THAT(taken_bytes(), <=, 2 * BYTES + FEW_PAGES);
  CHECK(cuMemPoolTrimTo(default_pool(), 0));
  EXPECT_THAT(taken_bytes(), <=, FEW_PAGES);
}

MAIN(SCENARIO(named_pool), SCENARIO(current_pool), SCENARIO(destroyed_current_pool),
     SCENARIO(attributes), SCENARIO(trim_to))
