/* Pooled blocks in host memory. SPILL repeats the value of --spill. */
#include "requests.h"

#define SPILL (512 * MiB)
#define BLOCK (128 * MiB)

static CUdeviceptr stamped(enum kind kind, size_t bytes, unsigned seed) {
  CUdeviceptr block;
  CHECK(ask(kind, &block, bytes, NULL));
  stamp(block, bytes, seed, NULL);
  return block;
}

/* Leaves less room on the card than a BLOCK. */
static CUdeviceptr fill_the_card(enum kind kind) {
  CUdeviceptr block = stamped(kind, card_bytes - FEW_PAGES, 1);
  EXPECT_THAT(stats().spilled_bytes, ==, 0);
  return block;
}

/* Only what does not fit is on the host, give or take a few pages and what goes ahead of need. */
static void expect_in_all(size_t bytes) {
  ebbtide_stats figures = stats();
  EXPECT_THAT(figures.live_bytes + figures.spilled_bytes, ==, bytes);
  EXPECT_THAT(figures.live_bytes, >=, card_bytes - card_bytes / 64 - FEW_PAGES);
  EXPECT_THAT(figures.live_bytes, <=, figures.held_bytes);
  EXPECT_THAT(figures.held_bytes, <=, card_bytes);
}

static void data_and_statistics(void) {
  start();
  enum kind kind = given_kind();
  CUdeviceptr resident = fill_the_card(kind);
  CUdeviceptr first = stamped(kind, BLOCK, 2), second = stamped(kind, BLOCK + 4, 3);
  expect_in_all(card_bytes - FEW_PAGES + 2 * BLOCK + 4);

  trim();
  expect_stamp(resident, card_bytes - FEW_PAGES, 1, NULL);
  expect_stamp(first, BLOCK, 2, NULL);
  expect_stamp(second, BLOCK + 4, 3, NULL);
  CHECK(cuMemcpyDtoDAsync(resident, first, BLOCK, NULL));
  expect_stamp(resident, BLOCK, 2, NULL);

  give_back(kind, first, NULL);
  give_back(kind, second, NULL);
  give_back(kind, resident, NULL);
  CHECK(cuCtxSynchronize());
  EVENTUALLY(stats().spilled_bytes, ==, 0);
}

static void cap(void) {
  start();
  fill_the_card(ORDERED);
  EXPECT(!could_have(ORDERED, SPILL + BLOCK));
  EXPECT_THAT(stats().spilled_bytes, ==, 0);
  CUdeviceptr blocks[SPILL / BLOCK];
  /* The second step needs the host pages that the first has only just freed. */
  for (int step = 0; step < 2; step++) {
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = stamped(ORDERED, BLOCK, i);
    EXPECT(!could_have(ORDERED, BLOCK));
    EXPECT_THAT(stats().spilled_bytes, <=, SPILL);
    for (size_t i = 0; i < COUNT(blocks); i++) {
      expect_stamp(blocks[i], BLOCK, i, NULL);
      give_back(ORDERED, blocks[i], NULL);
    }
  }
}

static void the_old_block_goes(void) {
  start();
  CUdeviceptr old = fill_the_card(ORDERED), new = stamped(ORDERED, BLOCK, 2);
  EXPECT_THAT(stats().spilled_bytes, >=, BLOCK - FEW_PAGES);
  give_back(ORDERED, old, NULL);
  EXPECT_THAT(stats().spilled_bytes, ==, 0);
  expect_stamp(new, BLOCK, 2, NULL);
}

/* A real driver refuses the last of what it reports as free, and the whole block cannot spill. */
static void as_large_as_the_card(void) {
  start();
  CUdeviceptr small = stamped(ORDERED, 32 * MiB, 1), large = stamped(ORDERED, card_bytes, 2);
  expect_stamp(small, 32 * MiB, 1, NULL);
  expect_stamp(large, card_bytes, 2, NULL);
}

/* The driver serves the request, and pooled blocks make room for it. */
static void forwarded(void) {
  CUdeviceptr block;
  start();
  CUdeviceptr resident = fill_the_card(ORDERED);
  EXPECT(granted(given_kind(), &block, BLOCK, NULL));
  EXPECT_THAT(stats().forwarded_bytes, ==, BLOCK);
  expect_in_all(card_bytes - FEW_PAGES + BLOCK);
  expect_stamp(resident, card_bytes - FEW_PAGES, 1, NULL);
}

/* PyTorch gets a graph's pool this way. No page can move during a capture. */
static void in_a_capture(void) {
  CUgraph graph;
  CUgraphExec executable;
  CUdeviceptr block;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  start();
  CUstream stream = new_stream();
  fill_the_card(ORDERED);
  CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CHECK(cuThreadExchangeStreamCaptureMode(&mode));
  CHECK(cuMemAlloc(&block, BLOCK));
  CHECK(cuThreadExchangeStreamCaptureMode(&mode));
  stamp(block, BLOCK, 2, stream);
  CHECK(cuStreamEndCapture(stream, &graph));
  EXPECT_THAT(stats().spilled_bytes, >, 0);
  CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  CHECK(cuGraphLaunch(executable, stream));
  expect_stamp(block, BLOCK, 2, stream);
}

#define COPIED (48 * MiB)
#define CROWD (card_bytes - COPIED / 2)

static CUDA_MEMCPY3D linear_copy(CUdeviceptr to, CUdeviceptr from) {
  return (CUDA_MEMCPY3D){.srcMemoryType = CU_MEMORYTYPE_DEVICE, .srcDevice = from,
                         .dstMemoryType = CU_MEMORYTYPE_DEVICE, .dstDevice = to,
                         .WidthInBytes = COPIED, .Height = 1, .Depth = 1};
}

/* A block of which some lies on the host, as do all before it. */
static CUdeviceptr pushed_out(unsigned seed) {
  CUdeviceptr block = stamped(ORDERED, COPIED, seed), other = stamped(ORDERED, CROWD, 9);
  give_back(ORDERED, other, NULL);
  CHECK(cuCtxSynchronize());
  EXPECT_THAT(stats().spilled_bytes, >, 0);
  return block;
}

/* XLA does this at each step. */
static void a_copy_node_is_updated(void) {
  CUgraph graph;
  CUgraphNode node;
  CUgraphExec executable;
  CUcontext context;
  start();
  CHECK(cuCtxGetCurrent(&context));
  CUdeviceptr first = pushed_out(2), target = stamped(ORDERED, COPIED, 1);
  CUDA_MEMCPY3D copy = linear_copy(target, first);
  CHECK(cuGraphCreate(&graph, 0));
  CHECK(cuGraphAddMemcpyNode(&node, graph, NULL, 0, &copy, context));
  CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  for (unsigned seed = 3; seed < 6; seed++) {
    copy = linear_copy(target, seed == 3 ? stamped(ORDERED, COPIED, seed) : pushed_out(seed));
    /* Now and then the ends must displace something. */
    CUdeviceptr crowd = seed == 5 ? stamped(ORDERED, CROWD, 9) : 0;
    CHECK(cuGraphExecMemcpyNodeSetParams(executable, node, &copy, context));
    CHECK(cuGraphLaunch(executable, NULL));
    expect_stamp(target, COPIED, seed, NULL);
    if (crowd) expect_stamp(crowd, CROWD, 9, NULL);
  }
}

static CUgraph captured_copy(CUdeviceptr to, CUdeviceptr from, CUstream stream) {
  CUgraph graph;
  CHECK(cuCtxSynchronize());
  CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CHECK(cuMemcpyDtoDAsync(to, from, COPIED, stream));
  CHECK(cuStreamEndCapture(stream, &graph));
  return graph;
}

static void a_captured_copy_is_updated(void) {
  CUgraphExec executable;
  CUgraphExecUpdateResultInfo outcome;
  start();
  CUstream stream = new_stream();
  CUdeviceptr target = stamped(ORDERED, COPIED, 1), first = stamped(ORDERED, COPIED, 2);
  CHECK(cuGraphInstantiateWithFlags(&executable, captured_copy(target, first, stream), 0));
  CHECK(cuGraphExecUpdate(executable, captured_copy(target, pushed_out(3), stream), &outcome));
  CHECK(cuGraphLaunch(executable, stream));
  expect_stamp(target, COPIED, 3, stream);
}

static void freed_memory_is_used_first(void) {
  start();
  use_and_free(share(90), new_stream());
  stamped(ORDERED, share(20), 1);
  stamped(PLAIN, share(70), 2);
  EXPECT_THAT(stats().spilled_bytes, ==, 0);
}

static void refused(void) {
  start();
  CUdeviceptr block;
  EXPECT(granted(given_kind(), &block, card_bytes - FEW_PAGES, NULL));
  EXPECT(!could_have(given_kind(), BLOCK));
  EXPECT_THAT(stats().spilled_bytes, ==, 0);
}

MAIN(SCENARIO(data_and_statistics), SCENARIO(cap), SCENARIO(the_old_block_goes), SCENARIO(forwarded),
     SCENARIO(freed_memory_is_used_first), SCENARIO(in_a_capture), SCENARIO(refused),
     SCENARIO(a_copy_node_is_updated), SCENARIO(a_captured_copy_is_updated),
     SCENARIO(as_large_as_the_card))
