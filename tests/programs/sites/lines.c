/* Keeps blocks from several lines, each of a size of its own, and then fails to get one more. */
#include "../common.h"

#define NOINLINE __attribute__((noinline))

static CUdeviceptr block;

NOINLINE void load_plain(void) {
  CHECK(cuMemAlloc(&block, 100 * MiB)); /* plain */
}

NOINLINE void load_pooled(void) {
  CHECK(cuMemAllocAsync(&block, 90 * MiB, NULL)); /* pooled */
}

NOINLINE void load_through_the_abi(void) {
  void *pointer;
  CHECK(FIND(RTLD_DEFAULT, ebbtide_alloc)(&pointer, 80 * MiB, NULL)); /* through the ABI */
}

/* Its frame is of another size at each call. */
NOINLINE void load_under_an_array(int length) {
  volatile char array[length];
  array[0] = 0;
  CHECK(cuMemAllocAsync(&block, 10 * MiB + array[0], NULL)); /* under an array */
}

NOINLINE void *load_in_a_thread(void *unused) {
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuMemAlloc(&block, 60 * MiB)); /* in a thread */
  return NULL;
}

int main(int argc, char **argv) {
  start();
  load_plain();
  load_pooled();
  load_through_the_abi();
  for (int i = 0; i < 7; i++) load_under_an_array(1 + i * i * 1000);
  join(spawn(load_in_a_thread, NULL));
  arguments = argv + 1;
  if (given("fail")) return cuMemAlloc(&block, card_bytes);
  return puts("ok") < 0;
}
