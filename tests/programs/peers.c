/* Card 1 reads card 0's pooled memory. On the simulated card cuMemcpyDtoDAsync needs peer access,
 * as a kernel does. A real card would stage the copy through the host. */
#include "delayed_copy.h"

#define BYTES (16 * MiB)

static CUcontext peer;

static void start_both(void) {
  start();
  peer = enter_primary_context(1);
  CHECK(cuCtxSetCurrent(context));
}

static void grant_access(void) {
  if (given("plain")) {
    CHECK(cuCtxSetCurrent(peer));
    CHECK(cuCtxEnablePeerAccess(context, 0));
    CHECK(cuCtxSetCurrent(context));
  } else {
    CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 1},
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK(cuMemPoolSetAccess(default_pool(), &access, 1));
  }
}

static CUdeviceptr new_block(size_t bytes) {
  CUdeviceptr block = given("plain") ? alloc_plain(bytes) : alloc(bytes, NULL);
  EXPECT_POOLED(>=, bytes);
  stamp(block, bytes, 1, NULL);
  CHECK(cuCtxSynchronize());
  return block;
}

static CUresult read_from_the_peer(CUdeviceptr block, size_t bytes) {
  CHECK(cuCtxSetCurrent(peer));
  CUdeviceptr result = alloc(bytes, NULL);
  CUresult outcome = cuMemcpyDtoDAsync(result, block, bytes, NULL);
  if (outcome == CUDA_SUCCESS) outcome = cuStreamSynchronize(NULL);
  if (outcome == CUDA_SUCCESS) expect_stamp(result, bytes, 1, NULL);
  CHECK(cuCtxSetCurrent(context));
  return outcome;
}

static void without_access(void) {
  start_both();
  EXPECT_THAT(read_from_the_peer(new_block(BYTES), BYTES), ==, CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void access_before_allocation(void) {
  start_both();
  grant_access();
  CHECK(read_from_the_peer(new_block(BYTES), BYTES));
}

static void access_after_allocation(void) {
  start_both();
  CUdeviceptr block = new_block(BYTES);
  grant_access();
  CHECK(read_from_the_peer(block, BYTES));
}

static void access_to_pages_that_moved(void) {
  start_both();
  CUdeviceptr blocks[4];
  for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = new_block(2 * BYTES);
  CHECK(cuMemFree(blocks[0]));
  grant_access();
  CHECK(cuMemFree(blocks[2]));
  CHECK(read_from_the_peer(new_block(5 * BYTES), 5 * BYTES));
}

static void free_during_a_peers_copy(void) {
  start_both();
  grant_access();
  CUdeviceptr source = new_block(BYTES);
  CHECK(cuCtxSetCurrent(peer));
  CUstream held = new_stream();
  struct delayed_copy copy = prepare_copy(source, BYTES, held);
  launch_copy(copy, held);
  CHECK(cuMemFreeAsync(source, held));

  CHECK(cuCtxSetCurrent(context));
  nap_ms(300);
  overwrite(alloc(BYTES, NULL), BYTES, NULL);
  CHECK(cuCtxSetCurrent(peer));
  expect_copy_intact(copy);
}

MAIN(SCENARIO(without_access), SCENARIO(access_before_allocation),
     SCENARIO(access_after_allocation), SCENARIO(access_to_pages_that_moved),
     SCENARIO(free_during_a_peers_copy))
