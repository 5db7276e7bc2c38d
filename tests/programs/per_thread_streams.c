/* One handle, null or CU_STREAM_PER_THREAD, names a different stream on each thread. */
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include "delayed_copy.h"

#define BYTES (32 * MiB)

static struct delayed_copy copy;
static atomic_bool freed;

static CUstream own_stream(void) { return given("null") ? NULL : CU_STREAM_PER_THREAD; }

static void *free_early(void *unused) {
  CHECK(cuCtxSetCurrent(context));
  copy = delay_copy(BYTES, own_stream());
  CHECK(cuMemFreeAsync(copy.source, own_stream()));
  freed = true;
  return NULL;
}

static void *free_early_and_stay(void *unused) {
  free_early(NULL);
  EVENTUALLY(released, ==, true);
  CHECK(cuStreamSynchronize(own_stream()));
  return NULL;
}

static void allocate_on_another_thread(void) {
  start();
  CHECK(cuStreamSynchronize(own_stream()));
  pthread_t thread = spawn(free_early_and_stay, NULL);
  EVENTUALLY(freed, ==, true);
  overwrite(alloc(BYTES, own_stream()), BYTES, own_stream());
  expect_copy_intact(copy);
  join(thread);
}

static void idle_after_the_thread_ends(void) {
  start();
  pthread_t thread = spawn(free_early, NULL);
  EVENTUALLY(freed, ==, true);
  nap_ms(500);
  expect_copy_intact(copy);
  join(thread);
  CHECK(cuMemFreeAsync(copy.result, own_stream()));
  if (managed()) EVENTUALLY(stats().held_bytes, ==, 0);
}

MAIN(SCENARIO(allocate_on_another_thread), SCENARIO(idle_after_the_thread_ends))
