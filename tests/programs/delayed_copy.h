/* A copy behind a host function that blocks. It stands in for a long kernel that reads a block.
 *
 * A real card runs all host functions on one thread and may put two streams in one queue. So only
 * one stream is held at a time, and nothing waits without a deadline for another stream meanwhile.
 */
#pragma once

#include <stdatomic.h>

#include "common.h"

static atomic_bool released, hold_expired;

static inline void CUDA_CB wait_for_release(void *unused) {
  for (double end = now_s() + DEADLINE_S; !released; nap_ms(1))
    if (now_s() > end) {
      hold_expired = true;
      return;
    }
}

static inline void *release_after_a_nap(void *unused) {
  nap_ms(300);
  released = true;
  return NULL;
}

/* For scenarios whose next call is allowed to wait for the copy. */
static inline void release_soon(void) { CHECK(pthread_detach(spawn(release_after_a_nap, NULL))); }

struct delayed_copy {
  CUdeviceptr source, result;
  size_t bytes;
};

static inline struct delayed_copy prepare_copy(CUdeviceptr source, size_t bytes, CUstream stream) {
  struct delayed_copy copy = {source, alloc(bytes, stream), bytes};
  /* A driver may load code at the first copy or fill of a kind, and wait for the card to do so. */
  CHECK(cuMemsetD8Async(copy.result, 0, 4 * KiB, stream));
  CHECK(cuMemcpyDtoDAsync(source, copy.result, 4 * KiB, stream));
  stamp(source, bytes, 1, stream);
  CHECK(cuStreamSynchronize(stream));
  return copy;
}

static inline void launch_copy(struct delayed_copy copy, CUstream stream) {
  CHECK(cuLaunchHostFunc(stream, wait_for_release, NULL));
  CHECK(cuMemcpyDtoDAsync(copy.result, copy.source, copy.bytes, stream));
}

/* Leaves `stream` held, with a copy to come from a pooled block that the caller should free. */
static inline struct delayed_copy delay_copy(size_t bytes, CUstream stream) {
  struct delayed_copy copy = prepare_copy(alloc(bytes, stream), bytes, stream);
  EXPECT_POOLED(>=, 2 * bytes);
  launch_copy(copy, stream);
  return copy;
}

/* Fills a block, and gives the fill time to land unless it is rightly ordered after the copy. */
static inline void overwrite(CUdeviceptr block, size_t bytes, CUstream stream) {
  CHECK(cuMemsetD8Async(block, 0xEE, bytes, stream));
  for (double end = now_s() + 0.3; now_s() < end; nap_ms(1))
    if (cuStreamQuery(stream) != CUDA_ERROR_NOT_READY) return;
}

static inline void expect_copy_intact(struct delayed_copy copy) {
  EXPECT(!hold_expired);
  released = true;
  CHECK(cuCtxSynchronize());
  expect_stamp(copy.result, copy.bytes, 1, NULL);
}
