/* One stream's or thread's business must neither hold up another's nor excuse it from waiting. */
#include "delayed_copy.h"

static void *free_plain(void *block) {
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuMemFree((CUdeviceptr)block));
  return NULL;
}

static void work_queued_after_a_finished_free(void) {
  start();
  CUstream first = new_stream(), second = new_stream();
  use_and_free(share(60), first);
  CHECK(cuStreamSynchronize(first));
  CHECK(cuLaunchHostFunc(first, wait_for_release, NULL));
  CHECK(cuMemsetD8Async(alloc(share(60), second), 0, 4, second));
  CHECK(cuStreamSynchronize(second));
  EXPECT(!hold_expired);
  released = true;
}

static void calls_beside_a_waiting_free(void) {
  start();
  CUstream held = new_stream(), other = new_stream();
  CUdeviceptr block = alloc_plain(MiB);
  alloc_plain(MiB);
  CHECK(cuLaunchHostFunc(held, wait_for_release, NULL));
  pthread_t freeing = spawn(free_plain, (void *)block);
  nap_ms(200);
  if (given("capture")) {
    CUgraph graph;
    CHECK(cuStreamBeginCapture(other, CU_STREAM_CAPTURE_MODE_RELAXED));
    CHECK(cuStreamEndCapture(other, &graph));
  } else {
    enter_primary_context(0);
    CHECK(cuDevicePrimaryCtxRelease(0));
  }
  EXPECT(!hold_expired);
  released = true;
  join(freeing);
}

static void plain_free_beside_a_capture(void) {
  start();
  CUstream held = new_stream(), capturing = new_stream();
  CUdeviceptr block = alloc_plain(MiB);
  CHECK(cuLaunchHostFunc(held, wait_for_release, NULL));
  CHECK(cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  release_soon();
  join(spawn(free_plain, (void *)block));
  EXPECT(released);
}

static void cached_memory_is_needed_during_a_capture(void) {
  start();
  CUstream capturing = new_stream(), other = new_stream();
  if (given("plain_first")) CHECK(cuMemFree(alloc_plain(share(60))));
  else CHECK(cuMemFreeAsync(alloc(share(60), capturing), capturing));
  CHECK(cuCtxSynchronize());
  CUgraph graph;
  CHECK(cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_RELAXED));
  if (given("plain_second")) alloc_plain(share(60));
  else alloc(share(60), other);
  CHECK(cuStreamEndCapture(capturing, &graph));
}

static void *retain_use_and_release(void *unused) {
  for (double end = now_s() + 2; now_s() < end; usleep(rand() % 200)) {
    enter_primary_context(0);
    CUstream stream = new_stream();
    CUdeviceptr block = alloc_plain(4 * MiB);
    stamp(block, 4 * MiB, 5, stream);
    expect_stamp(block, 4 * MiB, 5, stream);
    CHECK(cuMemFree(block));
    CHECK(cuStreamDestroy(stream));
    CHECK(cuCtxSetCurrent(NULL));
    CHECK(cuDevicePrimaryCtxRelease(0));
  }
  return NULL;
}

static void retain_races_the_last_release(void) {
  CHECK(cuInit(0));
  pthread_t threads[3];
  for (size_t i = 0; i < COUNT(threads); i++) threads[i] = spawn(retain_use_and_release, NULL);
  for (size_t i = 0; i < COUNT(threads); i++) join(threads[i]);
}

MAIN(SCENARIO(work_queued_after_a_finished_free), SCENARIO(calls_beside_a_waiting_free),
     SCENARIO(plain_free_beside_a_capture), SCENARIO(cached_memory_is_needed_during_a_capture),
     SCENARIO(retain_races_the_last_release))
