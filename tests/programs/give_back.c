/* When cached pages return to the driver. */
#include "common.h"

#define BYTES (512 * MiB)

static void *use_and_free_on_a_new_stream(void *unused) {
  CHECK(cuCtxSetCurrent(context));
  use_and_free(BYTES, new_stream());
  return NULL;
}

static void quiet(void) {
  start();
  use_and_free(BYTES, new_stream());
  EVENTUALLY(taken_bytes(), <=, FEW_PAGES);
  EVENTUALLY(stats().held_bytes, ==, 0);
}

static void freed_by_a_thread_that_ended(void) {
  start();
  join(spawn(use_and_free_on_a_new_stream, NULL));
  EVENTUALLY(taken_bytes(), <=, FEW_PAGES);
}

static long long taken_bytes_after_a_step(CUstream stream) {
  use_and_free(MiB, stream);
  return taken_bytes();
}

static void busy(void) {
  start();
  CUstream stream = new_stream();
  use_and_free(BYTES, stream);
  EVENTUALLY(taken_bytes_after_a_step(stream), <=, FEW_PAGES);
}

static void only_when_trimmed(void) {
  start();
  CUstream stream = new_stream();
  use_and_free(BYTES, stream);
  CHECK(cuCtxSynchronize());
  nap_ms(1500); /* longer than the default --keep */
  EXPECT_THAT(taken_bytes(), >=, BYTES - FEW_PAGES);
  EXPECT_THAT(stats().held_bytes, >=, BYTES);
  trim();
  EXPECT_THAT(taken_bytes(), <=, FEW_PAGES);
  use_and_free(BYTES, stream);
}

MAIN(SCENARIO(quiet), SCENARIO(freed_by_a_thread_that_ended), SCENARIO(busy),
     SCENARIO(only_when_trimmed))
