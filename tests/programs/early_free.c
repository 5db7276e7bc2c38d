/* A block is freed while a copy has yet to read it. Whatever happens next, the copy is right. */
#include "delayed_copy.h"

#define BYTES (32 * MiB)

static CUstream held, other;

static struct delayed_copy start_and_free_early(void) {
  start();
  held = new_stream();
  other = new_stream();
  struct delayed_copy copy = delay_copy(BYTES, held);
  CHECK(cuMemFreeAsync(copy.source, held));
  return copy;
}

static void allocate_on_the_same_stream(void) {
  struct delayed_copy copy = start_and_free_early();
  CUdeviceptr again = alloc(BYTES, held);
  EXPECT_THAT(again, ==, copy.source);
  overwrite(again, BYTES, held);
  expect_copy_intact(copy);
}

static void allocate_on_another_stream(void) {
  struct delayed_copy copy = start_and_free_early();
  overwrite(alloc(BYTES, other), BYTES, other);
  expect_copy_intact(copy);
}

static void allocate_on_the_stream_that_first_had_it(void) {
  start();
  held = new_stream();
  other = new_stream();
  struct delayed_copy copy = prepare_copy(alloc(BYTES, other), BYTES, other);
  EXPECT_POOLED(==, 2 * BYTES);
  launch_copy(copy, held);
  CHECK(cuMemFreeAsync(copy.source, held));
  overwrite(alloc(BYTES, other), BYTES, other);
  expect_copy_intact(copy);
}

/* No hole is large enough, so pages move. The source's old address must outlive the copy. */
static void move_pages(CUstream *asking) {
  start();
  held = new_stream();
  other = new_stream();
  CUdeviceptr blocks[6];
  for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = alloc_stamped(BYTES, 10 + i, held);
  struct delayed_copy copy = prepare_copy(blocks[2], BYTES, held);
  EXPECT_POOLED(==, 7 * BYTES);
  CHECK(cuMemFreeAsync(blocks[0], held));
  CHECK(cuMemFreeAsync(blocks[4], held));
  CHECK(cuStreamSynchronize(held));
  launch_copy(copy, held);
  CHECK(cuMemFreeAsync(copy.source, held));

  overwrite(alloc(3 * BYTES, *asking), 3 * BYTES, *asking);
  expect_copy_intact(copy);
  for (size_t i = 1; i < COUNT(blocks); i += 2) expect_stamp(blocks[i], BYTES, 10 + i, held);
}

static void move_pages_for_the_same_stream(void) { move_pages(&held); }

static void move_pages_for_another_stream(void) { move_pages(&other); }

static void trim_ebbtide(void) {
  struct delayed_copy copy = start_and_free_early();
  release_soon();
  trim();
  expect_copy_intact(copy);
}

static void trim_the_default_pool(void) {
  struct delayed_copy copy = start_and_free_early();
  release_soon();
  CHECK(cuMemPoolTrimTo(default_pool(), 0));
  expect_copy_intact(copy);
}

static void idle(void) {
  struct delayed_copy copy = start_and_free_early();
  nap_ms(500);
  expect_copy_intact(copy);
}

static void destroy_the_stream_and_idle(void) {
  struct delayed_copy copy = start_and_free_early();
  CHECK(cuStreamDestroy(held));
  nap_ms(500);
  expect_copy_intact(copy);
  CHECK(cuMemFreeAsync(copy.result, other));
  if (managed()) EVENTUALLY(stats().held_bytes, ==, 0);
}

/* Whether the driver hands out the old handle again is up to it, so give it several chances. */
static void destroy_the_stream_and_create_others(void) {
  struct delayed_copy copy = start_and_free_early();
  CHECK(cuStreamDestroy(held));
  for (int i = 0; i < 3; i++) {
    CUstream successor = new_stream();
    overwrite(alloc(BYTES, successor), BYTES, successor);
  }
  expect_copy_intact(copy);
}

/* The legacy stream is ordered after every blocking stream, and every blocking stream after it. */
static void free_on_the_legacy_stream(bool allocate_on_it_too) {
  start();
  CHECK(cuStreamCreate(&held, CU_STREAM_DEFAULT));
  CHECK(cuStreamCreate(&other, CU_STREAM_DEFAULT));
  struct delayed_copy copy = delay_copy(BYTES, held);
  CHECK(cuMemFreeAsync(copy.source, NULL));
  overwrite(alloc(BYTES, allocate_on_it_too ? NULL : other), BYTES, other);
  expect_copy_intact(copy);
}

static void legacy_free_then_allocate_on_a_blocking_stream(void) {
  free_on_the_legacy_stream(false);
}

static void legacy_free_and_allocate_then_write_on_a_blocking_stream(void) {
  free_on_the_legacy_stream(true);
}

MAIN(SCENARIO(allocate_on_the_same_stream), SCENARIO(allocate_on_another_stream),
     SCENARIO(allocate_on_the_stream_that_first_had_it), SCENARIO(move_pages_for_the_same_stream),
     SCENARIO(move_pages_for_another_stream), SCENARIO(trim_ebbtide),
     SCENARIO(trim_the_default_pool), SCENARIO(idle), SCENARIO(destroy_the_stream_and_idle),
     SCENARIO(destroy_the_stream_and_create_others),
     SCENARIO(legacy_free_then_allocate_on_a_blocking_stream),
     SCENARIO(legacy_free_and_allocate_then_write_on_a_blocking_stream))
