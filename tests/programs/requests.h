/* Every way of asking for a card's memory, behind one pair of calls. */
#pragma once

#include "common.h"

enum kind { ORDERED, PLAIN, PITCHED, PAGE, OWN_POOL, KINDS };

static inline enum kind given_kind(void) {
  static const char *names[KINDS] = {"ordered", "plain", "pitched", "page", "own_pool"};
  for (int kind = 0; kind < KINDS; kind++)
    if (given(names[kind])) return kind;
  FAIL("no kind of request follows %s", arguments[-1]);
}

static CUmemoryPool own_pool;

static inline void create_own_pool(void) { own_pool = new_pool(); }

static inline CUresult ask(enum kind kind, CUdeviceptr *block, size_t bytes, CUstream stream) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  size_t pitch;
  switch (kind) {
    case ORDERED: return cuMemAllocAsync(block, bytes, stream);
    case PLAIN: return cuMemAlloc(block, bytes);
    /* Padding makes each row twice as wide as asked. */
    case PITCHED: return cuMemAllocPitch(block, &pitch, 256, bytes / 512, 4);
    case PAGE: return create_page(block, (bytes + 2 * MiB - 1) / (2 * MiB) * 2 * MiB);
    default:
      CHECK(pthread_once(&once, create_own_pool));
      return cuMemAllocFromPoolAsync(block, bytes, own_pool, stream);
  }
}

/* Whether the request was granted. The only other answer allowed is out-of-memory. */
static inline bool granted(enum kind kind, CUdeviceptr *block, size_t bytes, CUstream stream) {
  CUresult status = ask(kind, block, bytes, stream);
  if (status != CUDA_ERROR_OUT_OF_MEMORY) CHECK(status);
  return status == CUDA_SUCCESS;
}

static inline void give_back(enum kind kind, CUdeviceptr block, CUstream stream) {
  if (kind == PAGE) CHECK(cuMemRelease(block));
  else if (kind == PLAIN || kind == PITCHED) CHECK(cuMemFree(block));
  else CHECK(cuMemFreeAsync(block, stream));
}

static inline bool could_have(enum kind kind, size_t bytes) {
  CUdeviceptr block;
  if (!granted(kind, &block, bytes, NULL)) return false;
  give_back(kind, block, NULL);
  return true;
}
