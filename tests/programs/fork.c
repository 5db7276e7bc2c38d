/* Forks while other threads, ebbtide's among them, may hold its locks. */
#include <stdatomic.h>
#include <sys/wait.h>

#include "common.h"

static atomic_bool done;

static void *churn(void *unused) {
  CHECK(cuCtxSetCurrent(context));
  CUstream stream = new_stream();
  for (unsigned round = 0; !done; round++) {
    use_and_free((1 + round % 5 * 8) * MiB, stream);
    usleep(round % 7 * 200);
  }
  return NULL;
}

static void be_the_child(int round, CUdeviceptr parents_block) {
  alarm(DEADLINE_S);
  if (managed()) {
    void *block;
    EXPECT(FIND(RTLD_DEFAULT, ebbtide_alloc)(&block, MiB, NULL) != EBBTIDE_OK);
    /* These may answer what they like, if they return and leave the parent's memory alone. */
    FIND(RTLD_DEFAULT, ebbtide_free)((void *)parents_block, NULL);
    FIND(RTLD_DEFAULT, ebbtide_trim)(NULL);
  }
  if (round % 2) exit(7);
  execlp("sh", "sh", "-c", "exit 7", (char *)NULL);
  _exit(98);
}

static void fork_while_busy(void) {
  start();
  CUstream stream = new_stream();
  CUdeviceptr block = alloc_stamped(16 * MiB, 1, stream);
  CHECK(cuStreamSynchronize(stream));
  pthread_t threads[] = {spawn(churn, NULL), spawn(churn, NULL)};
  for (int round = 0; round < 20; round++) {
    nap_ms(3);
    pid_t child = fork();
    EXPECT(child >= 0);
    if (!child) be_the_child(round, block);
    int status;
    EXPECT_THAT(waitpid(child, &status, 0), ==, child);
    EXPECT_THAT(status, ==, W_EXITCODE(7, 0));
  }
  done = true;
  for (size_t i = 0; i < COUNT(threads); i++) join(threads[i]);

  expect_stamp(block, 16 * MiB, 1, stream);
  CHECK(cuMemFreeAsync(block, stream));
  if (managed()) EVENTUALLY(stats().held_bytes, ==, 0);
}

MAIN(SCENARIO(fork_while_busy))
