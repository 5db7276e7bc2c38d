/* Holds memory of every kind, or runs out of it, for the account to describe. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "common.h"

static void mark(const char *label) { CHECK(FIND(RTLD_DEFAULT, ebbtide_mark)(label)); }

/* Saves the account, as another process sees it, in the file that ACCOUNT names. */
static void save_account(void) {
  char command[256];
  snprintf(command, sizeof command, "\"$COMMAND\" why %d --json > \"$ACCOUNT\"", getpid());
  CHECK(system(command));
}

static void every_kind(void) {
  CUmemGenericAllocationHandle page;
  start();
  CUstream stream = new_stream();
  alloc(96 * MiB, stream);
  for (int i = 0; i < 100; i++) alloc(KiB, stream);
  alloc_plain(3 * MiB);
  CHECK(create_page(&page, 8 * MiB));
  CHECK(cuMemFreeAsync(alloc(64 * MiB, stream), stream));
  CHECK(cuCtxSynchronize());
  if (given("unseen")) {
    CUresult (*take)(int, uint64_t) = dlsym(RTLD_DEFAULT, "ebbtide_sim_take_unseen");
    CHECK(take(0, 40 * MiB));
  }
  save_account();
}

static void on_abort(int signal) {
  fputs("the program's own handler\n", stderr);
}

static void runs_out(void) {
  CUdeviceptr second;
  if (given("handler")) signal(SIGABRT, on_abort);
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  start();
  alloc_plain(share(55));
  for (int i = 0; i < 3; i++) {
    CUresult status = cuMemAllocAsync(&second, share(55), NULL); /* second */
    EXPECT_THAT(status, ==, CUDA_ERROR_OUT_OF_MEMORY);
  }
  if (given("exit")) exit(3);
  if (given("_exit")) _exit(3);
  if (given("abort")) abort();
  if (given("fault")) *(volatile int *)NULL = 1;
  if (given("fork")) {
    if (!fork()) _exit(1);
    wait(NULL);
  }
  alloc(share(25), NULL);
  if (given("gives_up")) exit(3);
}

static void steps(void) {
  mark("before the driver");
  start();
  if (given("small_files")) CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, 4096}));
  int decoy = -1;
  if (given("closes")) {
    char path[64], target[4096];
    for (int fd = 3; fd < 64; fd++) {
      snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
      ssize_t length = readlink(path, target, sizeof target - 1);
      target[length < 0 ? 0 : length] = 0;
      if (!strcmp(target, getenv("EBBTIDE_RECORD"))) decoy = dup2(fileno(tmpfile()), fd);
    }
    EXPECT(decoy >= 0);
  }
  for (int step = 0; step < 5; step++) {
    mark("step");
    alloc(4 * MiB, NULL);
    for (int i = 0; i < (given("many") ? 1000 : 1); i++)
      CHECK(cuMemFreeAsync(alloc(MiB, NULL), NULL));
  }
  if (given("closes")) EXPECT_THAT(lseek(decoy, 0, SEEK_END), ==, 0);
  if (given("killed")) raise(SIGKILL);
  if (given("_exit")) _exit(0);
  EXPECT_THAT(FIND(RTLD_DEFAULT, ebbtide_mark)(NULL), ==, EBBTIDE_INVALID_ARGUMENT);
}

/* Calls a stand-in for PyTorch's allocator, loaded privately as Python would. */
static void inside_a_cache(void) {
  start();
  void *library = dlopen(getenv("CACHE_LIBRARY"), RTLD_NOW | RTLD_LOCAL);
  EXPECT(library);
  CUdeviceptr (*segment)(size_t) = dlsym(library, "segment");
  void (*block)(CUdeviceptr, long) = dlsym(library, "block");
  CUdeviceptr used = segment(20 * MiB);
  block(used, 4 * MiB); /* tensor */
  CUdeviceptr idle = segment(64 * MiB);
  block(idle, 60 * MiB);
  block(idle, -60 * (long)MiB);
  EXPECT_THAT(*(int *)dlsym(library, "reports"), ==, 3);
  save_account();
}

MAIN(SCENARIO(every_kind), SCENARIO(runs_out), SCENARIO(steps), SCENARIO(inside_a_cache))
