/* One workload, run in a process of its own for each of its driver calls, with that call failing.
 * ebbtide's calls count as well as the program's. It runs under a limit. */
#include <signal.h>
#include <sys/wait.h>

#include "asking.h"
#include "requests.h"
#include "simulated.h"

#define CONTEXT_BYTES (32 * MiB)
#define PAST_THE_LAST_CALL 42

static CUresult code;
static bool unjudged;
/* Which call from now is to fail, or 0 once one has. Calls that check the result do not count. */
static uint64_t countdown, calls_before;

static void expose(void) {
  calls_before = ebbtide_sim_calls(NULL);
  if (countdown) ebbtide_sim_fail(NULL, countdown, code);
}

/* Says whether the failure has come since `expose`. */
static bool shelter(void) {
  uint64_t made = ebbtide_sim_calls(NULL) - calls_before;
  if (!countdown) return false;
  if (!ebbtide_sim_clear_failures()) countdown = 0;
  /* Another thread may have made a call just before the failure was planned. */
  else countdown = made < countdown ? countdown - made : 1;
  return !countdown;
}

/* Only the call that meets the failure may fail. It changes nothing, so it can be made again. */
#define ATTEMPT(call)                \
  do {                               \
    expose();                        \
    int status_ = (call);            \
    if (!shelter()) CHECK(status_);  \
    else if (status_) CHECK(call);   \
  } while (0)

struct block {
  enum kind kind;
  CUdeviceptr address;
  size_t bytes;
};

/* Only the ends carry a word, since each read costs the simulated card a thread. */
static struct block take(enum kind kind, size_t bytes, CUstream stream) {
  struct block block = {kind, 0, bytes};
  bool exposed = countdown;
  ATTEMPT(ask(kind, &block.address, bytes, stream));
  /* A plain request that seems to have no context has no card either, so it is only forwarded. */
  unjudged |= exposed && kind == PLAIN && ebbtide_sim_last_failed("cuCtxGetCurrent");
  if (!unjudged) EXPECT_THAT(process_bytes(0), <=, LIMIT_BYTES);
  for (size_t offset = 0; kind != PAGE && offset < bytes; offset += bytes - 4)
    CHECK(cuMemsetD32Async(block.address + offset, stamp_word(bytes, offset), 1, stream));
  return block;
}

static void drop(struct block block, CUstream stream) {
  for (size_t offset = 0; block.kind != PAGE && offset < block.bytes; offset += block.bytes - 4)
    EXPECT_THAT(read_word(block.address + offset, stream), ==, stamp_word(block.bytes, offset));
  if (block.kind == PAGE) ATTEMPT(cuMemRelease(block.address));
  else if (block.kind == PLAIN) ATTEMPT(cuMemFree(block.address));
  else ATTEMPT(cuMemFreeAsync(block.address, stream));
}

static void capture_a_graph(CUstream stream, CUdeviceptr block) {
  CUgraph graph;
  CUgraphExec runnable;
  ATTEMPT(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  ATTEMPT(cuMemsetD32Async(block + 4, 9, 1, stream));
  ATTEMPT(cuStreamEndCapture(stream, &graph));
  ATTEMPT(cuGraphInstantiateWithFlags(&runnable, graph, 0));
  ATTEMPT(cuGraphLaunch(runnable, stream));
  EXPECT_THAT(read_word(block + 4, stream), ==, 9);
  ATTEMPT(cuGraphExecDestroy(runnable));
}

static void workload(void) {
  CUstream first, second;
  CUdeviceptr refused;
  size_t available, total;
  ATTEMPT(cuDevicePrimaryCtxRetain(&context, 0));
  CHECK(cuCtxSetCurrent(context));
  ATTEMPT(cuStreamCreate(&first, CU_STREAM_NON_BLOCKING));
  ATTEMPT(cuStreamCreate(&second, CU_STREAM_DEFAULT));

  struct block small = take(ORDERED, 1000, first), left = take(ORDERED, 3 * MiB, first);
  struct block kept = take(PLAIN, 2 * MiB, first);
  drop(left, first);
  /* The limit has room for each of these only once the one before has been given back. */
  drop(take(ORDERED, 8 * MiB, second), second);
  drop(take(PLAIN, 8 * MiB, first), first);
  drop(take(PAGE, 8 * MiB, first), first);

  expose();
  CUresult status = cuMemAllocAsync(&refused, LIMIT_BYTES, first);
  bool failed = shelter();
  EXPECT(status == CUDA_ERROR_OUT_OF_MEMORY || (failed && status == code));

  capture_a_graph(first, small.address);
  ATTEMPT(cuMemGetInfo(&available, &total));
  ATTEMPT((FIND(RTLD_DEFAULT, ebbtide_mark)("step"), 0));
  ATTEMPT(ask_self(WHY) != ANSWER);
  ATTEMPT(ask_self(TRIM) != ANSWER);
  CHECK(cuStreamSynchronize(first));
  drop(kept, second);
  drop(small, second);
  ATTEMPT(cuStreamSynchronize(second));
  ATTEMPT(cuStreamDestroy(first));
  ATTEMPT(cuStreamDestroy(second));
}

static void nothing_is_lost(void) {
  alarm(DEADLINE_S);
  CHECK(cuInit(0));
  workload();

  CHECK(cuCtxSynchronize());
  trim();
  EXPECT_THAT(stats().held_bytes, ==, 0);
  EXPECT_THAT(process_bytes(0), ==, CONTEXT_BYTES);
  EXPECT(ask_self(WHY) == ANSWER);
  EXPECT(could_have(ORDERED, LIMIT_BYTES - CONTEXT_BYTES));
  EXPECT(!could_have(PLAIN, LIMIT_BYTES - CONTEXT_BYTES + 2 * MiB));
}

static void fail_one_call(uint64_t nth) {
  countdown = nth;
  nothing_is_lost();
  /* With this status, the refusal just now would get its whole report. */
  if (countdown) close(STDERR_FILENO);
  exit(countdown ? PAST_THE_LAST_CALL : 0);
}

/* Its argument is the failure's code. It prints how many calls there were. */
static void each_call_in_turn(void) {
  int status = 0, wrong = 0;
  uint64_t nth = 0;
  code = atoi(arguments[0]);
  while (status != W_EXITCODE(PAST_THE_LAST_CALL, 0)) {
    nth++;
    pid_t child = fork();
    if (!child) fail_one_call(nth);
    EXPECT_THAT(waitpid(child, &status, 0), ==, child);
    if (status && status != W_EXITCODE(PAST_THE_LAST_CALL, 0)) {
      fprintf(stderr, "that was with call %lu failing: wait status %#x\n", nth, status);
      EXPECT(++wrong < 20 && status != SIGALRM);
    }
  }
  EXPECT(!wrong);
  printf("%lu\n", nth - 1);
}

MAIN(SCENARIO(nothing_is_lost), SCENARIO(each_call_in_turn))
