/* What else runs while pages move: rewrites of long-lived blocks, graphs that outlive the moves, a
 * second process that shares blocks, and a kernel that ends only once a later launch has returned. */
#pragma once

#include <errno.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "worker.h"

static struct block rewritten[4], replayed;
/* Each gives `replayed` a pattern of its own. */
static struct {
  CUgraphExec executable;
  unsigned seed;
} graphs[2];
static CUstream spinning_stream;
static volatile unsigned *spin_flag;
static unsigned *ignored_word;
static pid_t guest_pid;
static int guest_socket;

struct loan {
  CUipcMemHandle handle;
  size_t words;
  unsigned seed, next_seed;
};

/* Checks and rewrites each block that comes on its standard input. */
static void guest(void) {
  start();
  prepare_work(arguments[0]);
  warm_up();
  EXPECT(write(0, "", 1) == 1);
  for (struct loan loan; recv(0, &loan, sizeof loan, MSG_WAITALL) == sizeof loan;) {
    struct block block = {0, loan.words, loan.seed};
    CHECK(cuIpcOpenMemHandle(&block.address, loan.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    /* If the owner moved the pages meanwhile, the new pattern would not reach it. */
    check(block, 20, NULL);
    block.seed = loan.next_seed;
    fill(block, NULL);
    CHECK(cuCtxSynchronize());
    expect_no_wrong_value();
    CHECK(cuIpcCloseMemHandle(block.address));
    EXPECT(write(0, "", 1) == 1);
  }
  exit(0);
}

static void await_guest(void) { EXPECT(read(guest_socket, &(char){0}, 1) == 1); }

static void start_guest(char *kernels) {
  int ends[2];
  posix_spawn_file_actions_t actions;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
  CHECK(posix_spawn_file_actions_init(&actions));
  CHECK(posix_spawn_file_actions_adddup2(&actions, ends[1], 0));
  char *words[] = {program_invocation_name, "guest", kernels, NULL};
  CHECK(posix_spawn(&guest_pid, words[0], &actions, NULL, words, environ));
  CHECK(close(ends[1]));
  guest_socket = ends[0];
  /* Its context needs room under the limit, which the workers would not leave. */
  await_guest();
}

static void lend(struct worker *self) {
  struct block block = take(self, false);
  if (!block.address) return;
  /* Time for it to leave the card before it is exported. */
  nap_ms(below(self, 40));
  CHECK(cuStreamSynchronize(self->stream));
  struct loan loan = {.words = block.words, .seed = block.seed, .next_seed = ++last_seed};
  CHECK(cuIpcGetMemHandle(&loan.handle, block.address));
  EXPECT(write(guest_socket, &loan, sizeof loan) == sizeof loan);
  await_guest();
  block.seed = loan.next_seed;
  drop(&block, 0, self->stream);
  tally.loans++;
}

static void replay(struct worker *self) {
  size_t which = replayed.seed == graphs[0].seed;
  CHECK(cuGraphLaunch(graphs[which].executable, self->stream));
  replayed.seed = graphs[which].seed;
  check(replayed, 0, self->stream);
  tally.replays++;
}

static void ask_about_a_pointer(struct worker *self) {
  struct block block = rewritten[below(self, COUNT(rewritten))];
  CUdeviceptr inside = block.address + 4 * below(self, block.words);
  unsigned type;
  CHECK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, inside));
  EXPECT_THAT(type, ==, CU_MEMORYTYPE_DEVICE);
}

/* Calls that skip the gate name no block either, so without this the blocks would move only once. */
static void name_the_rewritten_blocks(struct worker *self) {
  for (size_t i = 0; i < COUNT(rewritten); i++)
    CHECK(cuMemcpyAsync((CUdeviceptr)ignored_word, rewritten[i].address, 4, self->stream));
}

/* A move that begins meanwhile holds this thread at the gate, and must give up for it to go on. */
static void spin(struct worker *self) {
  /* The driver may hold up all launches while cuMemFree waits for the kernel. */
  CHECK(pthread_mutex_lock(&no_capture));
  *spin_flag = 0;
  spin_until_set(spin_flag, spinning_stream);
  nap_ms(200);
  replay(self);
  *spin_flag = 1;
  CHECK(pthread_mutex_unlock(&no_capture));
  CHECK(cuStreamSynchronize(spinning_stream));
  tally.spins++;
}

static void share_and_replay_until(struct worker *self, double end_s, bool spins) {
  do {
    begin(self, "lending a block");
    lend(self);
    begin(self, "replaying a graph");
    replay(self);
    for (int i = 0; i < 100; i++) ask_about_a_pointer(self);
    name_the_rewritten_blocks(self);
    begin(self, "spinning");
    if (spins) spin(self);
    spins = false;
    /* However short the run and busy the machine, pages go both ways in it. */
  } while (now_s() < end_s + (stats().moved_back_bytes ? 0 : DEADLINE_S));
}

/* It never allocates, so nothing but the gate keeps its launches out of a move. */
static void rewrite_until(struct worker *self, atomic_bool *done) {
  CHECK(cuCtxSetCurrent(context));
  relax();
  while (!*done) {
    begin(self, "rewriting");
    struct block *block = &rewritten[below(self, COUNT(rewritten))];
    check(*block, 0, self->stream);
    block->seed = ++last_seed;
    fill(*block, self->stream);
    CHECK(cuStreamSynchronize(self->stream));
    tally.rewrites++;
  }
  begin(self, NULL);
}

static struct block lasting_block(CUstream stream) {
  size_t bytes = room_bytes / 48;
  struct block block = {alloc(bytes, stream), bytes / 4, ++last_seed};
  live_bytes += 4 * block.words;
  fill(block, stream);
  return block;
}

static void prepare_moving(struct worker *director, struct worker *rewriter) {
  relax();
  CUstream stream = director->stream = new_stream();
  rewriter->stream = new_stream();
  spinning_stream = new_stream();
  ignored_word = pinned_zeros(sizeof *ignored_word);
  spin_flag = pinned_zeros(sizeof *spin_flag);
  /* Loads the kernel, which may wait for the whole context. */
  *spin_flag = 1;
  spin_until_set(spin_flag, spinning_stream);
  for (size_t i = 0; i < COUNT(rewritten); i++) rewritten[i] = lasting_block(stream);
  replayed = lasting_block(stream);
  for (size_t i = 0; i < COUNT(graphs); i++) {
    CUgraph graph;
    graphs[i].seed = ++last_seed;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    fill((struct block){replayed.address, replayed.words, graphs[i].seed}, stream);
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&graphs[i].executable, graph, 0));
    CHECK(cuGraphDestroy(graph));
  }
  CHECK(cuCtxSynchronize());
}

static void finish_moving(void) {
  for (size_t i = 0; i < COUNT(graphs); i++) CHECK(cuGraphExecDestroy(graphs[i].executable));
  for (size_t i = 0; i < COUNT(rewritten); i++) drop(&rewritten[i], 0, NULL);
  drop(&replayed, 0, NULL);
  int status;
  CHECK(close(guest_socket));
  EXPECT(waitpid(guest_pid, &status, 0) == guest_pid);
  CHECK(status);
}
