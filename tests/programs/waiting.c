/* Which calls wait for a held stream, and which must not. A call that wrongly waits outlasts the
 * hold's deadline, so no scenario depends on how fast the machine is. */
#include "delayed_copy.h"

static void memory_to_spare(void) {
  start();
  CUstream streams[] = {new_stream(), new_stream(), new_stream()};
  struct delayed_copy copy = delay_copy(32 * MiB, streams[0]);
  CHECK(cuMemFreeAsync(copy.source, streams[0]));
  for (size_t bytes = 256; bytes <= 128 * MiB; bytes *= 2)
    for (size_t i = 0; i < COUNT(streams); i++) {
      CHECK(cuMemFreeAsync(alloc(bytes, streams[i]), streams[i]));
      EXPECT_POOLED(==, copy.bytes);
      nap_ms(2);
    }
  EXPECT_THAT(cuStreamQuery(streams[0]), ==, CUDA_ERROR_NOT_READY);
  expect_copy_intact(copy);
}

#define LARGE (128 * MiB)

static struct delayed_copy leave_only_pending_room(CUstream stream) {
  struct delayed_copy copy = prepare_copy(alloc(LARGE, stream), LARGE, stream);
  EXPECT_POOLED(==, 2 * LARGE);
  trim();
  CUmemGenericAllocationHandle filler;
  CHECK(create_page(&filler, (free_bytes() - LARGE / 2) / (2 * MiB) * 2 * MiB));
  EXPECT_THAT(free_bytes(), <, LARGE);
  launch_copy(copy, stream);
  CHECK(cuMemFreeAsync(copy.source, stream));
  release_soon();
  return copy;
}

static void stream_ordered_request_on_a_full_card(void) {
  start();
  CUstream other = new_stream();
  struct delayed_copy copy = leave_only_pending_room(new_stream());
  CUdeviceptr block = alloc_stamped(LARGE, 2, other);
  expect_stamp(block, LARGE, 2, other);
  expect_copy_intact(copy);
}

static void plain_request_on_a_full_card(void) {
  start();
  CUstream other = new_stream();
  struct delayed_copy copy = leave_only_pending_room(new_stream());
  CUdeviceptr block = alloc_plain(LARGE);
  EXPECT(released);
  stamp(block, LARGE, 2, other);
  expect_stamp(block, LARGE, 2, other);
  expect_copy_intact(copy);
}

static void plain_free(void) {
  start();
  CUstream held = new_stream(), other = new_stream();
  struct delayed_copy copy = prepare_copy(alloc_plain(32 * MiB), 32 * MiB, held);
  EXPECT_POOLED(==, given("all") ? 2 * copy.bytes : copy.bytes);
  launch_copy(copy, held);
  release_soon();
  CHECK(cuMemFree(copy.source));
  EXPECT_THAT(cuStreamQuery(held), ==, CUDA_SUCCESS);
  overwrite(alloc_plain(copy.bytes), copy.bytes, other);
  expect_copy_intact(copy);
}

MAIN(SCENARIO(memory_to_spare), SCENARIO(stream_ordered_request_on_a_full_card),
     SCENARIO(plain_request_on_a_full_card), SCENARIO(plain_free))
