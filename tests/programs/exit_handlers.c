/* Frees from exit handlers, as C++ destructors make them. Handlers run in reverse order, so these
 * three run before ebbtide's, after it, and after the driver's. */
#include "common.h"

static CUdeviceptr ordered[3], plain[3];
static CUstream stream;

static void free_pair(int i) {
  expect_stamp(ordered[i], MiB, i, stream);
  CHECK(cuMemFreeAsync(ordered[i], stream));
  CHECK(cuMemFree(plain[i]));
  CHECK(cuMemFreeAsync(alloc_stamped(MiB, 9, stream), stream));
  CHECK(cuStreamSynchronize(stream));
}

static void runs_first(void) { free_pair(0); }

static void runs_second(void) { free_pair(1); }

static void runs_last(void) {
  CUresult results[] = {cuMemFreeAsync(ordered[2], NULL), cuMemFree(plain[2])};
  for (size_t i = 0; i < COUNT(results); i++)
    if (results[i] != CUDA_ERROR_DEINITIALIZED) CHECK(results[i]);
  puts("handlers ran");
}

static void free_at_exit(void) {
  CHECK(atexit(runs_last));
  start();
  stream = new_stream();
  CHECK(atexit(runs_second));
  for (int i = 0; i < 3; i++) {
    ordered[i] = alloc_stamped(MiB, i, stream);
    plain[i] = alloc_plain(MiB);
  }
  use_and_free(64 * MiB, stream);
  CHECK(atexit(runs_first));
}

MAIN(SCENARIO(free_at_exit))
