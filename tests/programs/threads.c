/* Eight threads on their own streams, some of whose blocks another thread checks and frees. */
#include <stdatomic.h>

#include "common.h"

struct block {
  CUdeviceptr address;
  size_t bytes;
  unsigned word;
};

static _Atomic(struct block *) mailbox;
static atomic_uint serial;

/* Filled whole, so that an overlap at any offset shows in one of the two blocks' ends. */
static struct block *new_block(unsigned *seed, CUstream stream) {
  struct block *block = malloc(sizeof *block);
  size_t most = (size_t)256 << rand_r(seed) % 15;
  block->bytes = 4 * (1 + rand_r(seed) % (most / 4));
  block->address = alloc(block->bytes, stream);
  block->word = ++serial;
  CHECK(cuMemsetD32Async(block->address, block->word, block->bytes / 4, stream));
  return block;
}

static void check_and_free(struct block *block, CUstream stream) {
  if (!block) return;
  EXPECT_THAT(read_word(block->address, stream), ==, block->word);
  EXPECT_THAT(read_word(block->address + block->bytes - 4, stream), ==, block->word);
  /* Still queued at the free, so that it lands on the next owner if reuse comes too early. */
  CHECK(cuMemsetD32Async(block->address, 0, block->bytes / 4, stream));
  CHECK(cuMemFreeAsync(block->address, stream));
  free(block);
}

static void *work(void *index) {
  unsigned seed = (uintptr_t)index;
  CHECK(cuCtxSetCurrent(context));
  CUstream stream = new_stream();
  struct block *slots[16] = {0};
  for (int step = 0; step < 300; step++) {
    struct block **slot = &slots[rand_r(&seed) % COUNT(slots)];
    if (step % 4 == 0) {
      CHECK(cuStreamSynchronize(stream));
      *slot = atomic_exchange(&mailbox, *slot);
    }
    check_and_free(*slot, stream);
    *slot = new_block(&seed, stream);
    if (index == 0 && step % 100 == 50) trim();
  }
  EXPECT_POOLED(>, 0);
  for (size_t i = 0; i < COUNT(slots); i++) check_and_free(slots[i], stream);
  CHECK(cuStreamDestroy(stream));
  return NULL;
}

static void eight_threads(void) {
  start();
  pthread_t threads[8];
  for (uintptr_t i = 0; i < COUNT(threads); i++) threads[i] = spawn(work, (void *)i);
  for (size_t i = 0; i < COUNT(threads); i++) join(threads[i]);
  check_and_free(mailbox, NULL);
  EXPECT_POOLED(==, 0);
  if (managed()) EVENTUALLY(stats().held_bytes, ==, 0);
}

MAIN(SCENARIO(eight_threads))
