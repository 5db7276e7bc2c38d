/* Questions about a pooled block, which the driver would answer for the page under it. */
#include "common.h"

static void expect_described(CUdeviceptr address, CUdeviceptr block, size_t bytes) {
  CUdeviceptr base = 0;
  size_t size = 0;
  CHECK(cuMemGetAddressRange(&base, &size, address));
  EXPECT_THAT(base, ==, block);
  EXPECT_THAT(size, ==, bytes);
  CHECK(cuMemGetAddressRange(NULL, &size, address));
  CHECK(cuMemGetAddressRange(&base, NULL, address));

  base = size = 0;
  CHECK(cuPointerGetAttribute(&base, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address));
  CHECK(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, address));
  EXPECT_THAT(base, ==, block);
  EXPECT_THAT(size, ==, bytes);

  base = size = 0;
  unsigned type = 0;
  int card = -1;
  CUdeviceptr on_card = 0;
  CUpointer_attribute which[] = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
      CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
      CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void *answers[] = {&type, &card, &on_card, &base, &size};
  CHECK(cuPointerGetAttributes(COUNT(which), which, answers, address));
  EXPECT_THAT(type, ==, CU_MEMORYTYPE_DEVICE);
  EXPECT_THAT(card, ==, 0);
  EXPECT_THAT(on_card, ==, address);
  EXPECT_THAT(base, ==, block);
  EXPECT_THAT(size, ==, bytes);
}

static void range_and_attributes(void) {
  start();
  size_t sizes[] = {512, 4 * KiB, 3 * MiB, 100 * MiB}, total = 0;
  for (size_t i = 0; i < COUNT(sizes); i++) {
    CUdeviceptr block = given("all") ? alloc_plain(sizes[i]) : alloc(sizes[i], NULL);
    total += sizes[i];
    EXPECT_POOLED(==, total);
    EXPECT_THAT(block % 256, ==, 0);
    CHECK(cuCtxSynchronize());
    expect_described(block, block, sizes[i]);
    expect_described(block + sizes[i] - 1, block, sizes[i]);
  }
}

static void share_a_pooled_block(void) {
  start();
  CUdeviceptr block = given("all") ? alloc_plain(4 * MiB) : alloc(4 * MiB, NULL);
  EXPECT_POOLED(==, 4 * MiB);
  CUipcMemHandle handle;
  EXPECT(cuIpcGetMemHandle(&handle, block) != CUDA_SUCCESS);
  use_and_free(MiB, NULL);
}

static void share_a_plain_block(void) {
  start();
  CUipcMemHandle handle;
  CHECK(cuIpcGetMemHandle(&handle, alloc_plain(4 * MiB)));
}

MAIN(SCENARIO(range_and_attributes), SCENARIO(share_a_pooled_block), SCENARIO(share_a_plain_block))
