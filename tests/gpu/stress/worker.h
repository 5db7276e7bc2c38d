/* One thread's random steps. Each is right by the driver's own rules of stream order. */
#pragma once

#include "work.h"

#define WORKERS 8
#define STEPS_BETWEEN_WAITS 24

struct worker {
  unsigned random;
  CUstream stream;
  bool owns_stream, may_capture;
  struct block slots[6];
  CUdeviceptr lowest, highest;
  /* For the watchdog. Null while it is not at work. */
  _Atomic(const char *) doing;
  _Atomic double since_s;
};

/* A block between two threads, or two rounds, and the event after which it may be used. */
struct parcel {
  struct block block;
  CUevent ready;
};

static struct {
  atomic_llong blocks, bytes, refusals, streams, long_kernels, handovers, plain_blocks, captures,
      broken_captures, rewrites, replays, loans, spins, rounds, rounds_with_moves;
} tally;

static size_t room_bytes;
static atomic_llong live_bytes;
static atomic_uint last_seed;
static _Atomic(struct parcel *) mailboxes[4];
/* cuMemFree waits for the whole context, which no program may do during a capture. */
static pthread_mutex_t no_capture = PTHREAD_MUTEX_INITIALIZER;

static void begin(struct worker *self, const char *doing) {
  self->since_s = now_s();
  self->doing = doing;
}

static size_t below(struct worker *self, size_t bound) { return rand_r(&self->random) % bound; }

static size_t random_words(struct worker *self) {
  size_t most = below(self, 2) ? room_bytes / 6 >> below(self, 4) : (size_t)64 << below(self, 16);
  return 1 + below(self, most / 4);
}

static unsigned random_delay_ms(struct worker *self) {
  if (below(self, 12)) return 0;
  tally.long_kernels++;
  /* A few outlast --keep, so that the background thread finds the process idle under a kernel. */
  return below(self, 40) ? 1 + below(self, 15) : 150;
}

/* Live blocks stay under three quarters of the room. What is pending and stranded fills the rest. */
static struct block take(struct worker *self, bool plain) {
  struct block block = {0, random_words(self), ++last_seed};
  long long bytes = 4 * block.words;
  if ((live_bytes += bytes) <= (long long)room_bytes / 4 * 3) {
    CUresult result = plain ? cuMemAlloc(&block.address, bytes)
                            : cuMemAllocAsync(&block.address, bytes, self->stream);
    if (result != CUDA_ERROR_OUT_OF_MEMORY) {
      CHECK(result);
      fill(block, self->stream);
      tally.blocks++;
      tally.bytes += bytes;
      return block;
    }
    tally.refusals++;
  }
  live_bytes -= bytes;
  return (struct block){0};
}

static void drop(struct block *block, unsigned delay_ms, CUstream stream) {
  if (!block->address) return;
  check(*block, delay_ms, stream);
  CHECK(cuMemFreeAsync(block->address, stream));
  live_bytes -= 4 * block->words;
  *block = (struct block){0};
}

/* A kernel's first launch loads it, and may wait for the whole context. */
static void warm_up(void) {
  struct block block = {alloc_plain(MiB), MiB / 4, ++last_seed};
  fill(block, NULL);
  check(block, 1, NULL);
  CHECK(cuMemFree(block.address));
}

static CUevent mark(CUstream stream) {
  CUevent event;
  CHECK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  CHECK(cuEventRecord(event, stream));
  return event;
}

static void follow(CUevent event, CUstream stream) {
  CHECK(cuStreamWaitEvent(stream, event, 0));
  CHECK(cuEventDestroy(event));
}

static struct block unpack(struct parcel *parcel, CUstream stream) {
  if (!parcel) return (struct block){0};
  struct block block = parcel->block;
  follow(parcel->ready, stream);
  free(parcel);
  return block;
}

static void open_stream(struct worker *self) {
  size_t kind = below(self, 12);
  self->owns_stream = kind >= 2;
  self->may_capture = kind >= 3;
  self->stream = kind ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  if (!self->owns_stream) return;
  CHECK(cuStreamCreate(&self->stream, self->may_capture ? CU_STREAM_NON_BLOCKING : 0));
  tally.streams++;
}

static void close_stream(struct worker *self) {
  if (self->owns_stream) CHECK(cuStreamDestroy(self->stream));
}

static void replace_block(struct worker *self, struct block *slot) {
  drop(slot, random_delay_ms(self), self->stream);
  *slot = take(self, false);
  /* Small blocks have a zone of their own, far from the rest. */
  if (4 * slot->words < 2 * MiB) return;
  CUdeviceptr end = slot->address + 4 * slot->words;
  if (!self->lowest || slot->address < self->lowest) self->lowest = slot->address;
  if (end > self->highest) self->highest = end;
}

/* The old stream ends with a kernel and a free still queued, for which the new one does not wait. */
static void replace_stream(struct worker *self, struct block *slot) {
  CUevent handed_over = mark(self->stream);
  drop(slot, 1 + below(self, 10), self->stream);
  close_stream(self);
  open_stream(self);
  follow(handed_over, self->stream);
}

static void hand_over(struct worker *self, struct block *slot) {
  struct parcel *parcel = malloc(sizeof *parcel);
  *parcel = (struct parcel){*slot, mark(self->stream)};
  *slot = unpack(atomic_exchange(&mailboxes[below(self, COUNT(mailboxes))], parcel), self->stream);
  tally.handovers++;
}

static void use_a_plain_block(struct worker *self, struct block *unused) {
  struct block block = take(self, true);
  if (!block.address) return;
  CHECK(pthread_mutex_lock(&no_capture));
  check(block, 5, self->stream);
  CHECK(cuMemFree(block.address));
  CHECK(pthread_mutex_unlock(&no_capture));
  live_bytes -= 4 * block.words;
  tally.plain_blocks++;
}

static void replay_twice(CUgraph graph, CUstream stream) {
  CUgraphExec executable;
  CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  for (int i = 0; i < 2; i++) CHECK(cuGraphLaunch(executable, stream));
  CHECK(cuStreamSynchronize(stream));
  CHECK(cuGraphExecDestroy(executable));
  CHECK(cuGraphDestroy(graph));
}

/* The graph gives the block a new pattern, which a later check finds only if the graph has run. */
static void capture(struct worker *self, struct block *slot) {
  if (!self->may_capture || !slot->address || pthread_mutex_trylock(&no_capture)) return;
  struct block renewed = {slot->address, slot->words, ++last_seed};
  CUstreamCaptureMode mode = below(self, 3);
  CHECK(cuStreamBeginCapture(self->stream, mode));
  fill(renewed, self->stream);
  if (!below(self, 4)) {
    struct block inside = {alloc(MiB, self->stream), MiB / 4, ++last_seed};
    fill(inside, self->stream);
    check(inside, 0, self->stream);
    CHECK(cuMemFreeAsync(inside.address, self->stream));
  }
  nap_ms(below(self, 20) ? below(self, 4) : 60);
  CUgraph graph;
  CUresult ended = cuStreamEndCapture(self->stream, &graph);
  if (ended == CUDA_SUCCESS) {
    replay_twice(graph, self->stream);
    *slot = renewed;
    tally.captures++;
  } else {
    fprintf(stderr, "a capture in mode %d ended with error %d\n", mode, ended);
    tally.broken_captures++;
  }
  CHECK(pthread_mutex_unlock(&no_capture));
}

static void step(struct worker *self) {
#define STEP(weight, name) {weight, #name, name}
  static const struct {
    size_t per_thousand;
    const char *name;
    void (*run)(struct worker *, struct block *);
  } steps[] = {STEP(840, replace_block), STEP(80, hand_over), STEP(60, replace_stream),
               STEP(16, capture), STEP(4, use_a_plain_block)};
  size_t i = 0;
  for (size_t lot = below(self, 1000); lot >= steps[i].per_thousand; i++)
    lot -= steps[i].per_thousand;
  begin(self, steps[i].name);
  steps[i].run(self, &self->slots[below(self, COUNT(self->slots))]);
}

/* Or else this thread's waits would invalidate other threads' global captures. */
static void relax(void) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  CHECK(cuThreadExchangeStreamCaptureMode(&mode));
}

static void work_until(struct worker *self, double end_s) {
  CHECK(cuCtxSetCurrent(context));
  relax();
  self->lowest = self->highest = 0;
  open_stream(self);
  /* However busy the machine, a round has enough steps to mean something. */
  for (int waits = 0; waits < 3 || now_s() < end_s; waits++) {
    for (int i = 0; i < STEPS_BETWEEN_WAITS; i++) step(self);
    begin(self, "waiting for its stream");
    CHECK(cuStreamSynchronize(self->stream));
  }
  begin(self, "ending");
  for (size_t i = 0; i < COUNT(self->slots); i++)
    drop(&self->slots[i], random_delay_ms(self), self->stream);
  close_stream(self);
}
