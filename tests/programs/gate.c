/* What the hooks do for pages that move: the launch gate, pins, pointer queries and naming.
 * These run with --spill, under a limit that has room for one large block and not for two. */
#include <stdatomic.h>
#include <sys/wait.h>

#include "../gpu/stress/unhook.h"
#include "simulated.h"

#define LARGE (96 * MiB)

CUresult cuMemsetD64Async(CUdeviceptr to, uint64_t value, size_t count, CUstream stream);

static CUstream stream;
static CUmodule module;
static CUdeviceptr block;

static CUfunction kernel(const char *name) {
  CUfunction function;
  CHECK(cuModuleGetFunction(&function, module, name));
  return function;
}

static void start_with_kernels(void) {
  start();
  stream = new_stream();
  CHECK(cuModuleLoadData(&module, ""));
}

static void start_with_a_block(void) {
  start_with_kernels();
  block = alloc_stamped(LARGE, 1, stream);
}

/* Takes and frees another large block, for which the first has to leave the card if it can. */
static void press(void) {
  CHECK(cuMemFreeAsync(alloc(LARGE, stream), stream));
  trim();
}

static size_t host_bytes_in(CUdeviceptr start, size_t size) {
  size_t bytes = 0;
  for (size_t at = 0; at < size; at += 2 * MiB) bytes += 2 * MiB * ebbtide_sim_is_on_host(start + at);
  return bytes;
}

static size_t bytes_on_the_host(void) { return host_bytes_in(block, LARGE); }

static void evict(void) {
  press();
  EXPECT(bytes_on_the_host());
}

static CUdeviceptr somewhere_on_the_host(void) {
  CUdeviceptr address = block;
  while (!ebbtide_sim_is_on_host(address)) address += 2 * MiB;
  return address;
}

struct sum {
  CUdeviceptr to, from;
  uint64_t count;
  unsigned addend;
};

static void add(CUfunction function, struct sum sum, CUstream on) {
  void *each[] = {&sum.to, &sum.from, &sum.count, &sum.addend};
  CHECK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, on, each, NULL));
}

/* The gate */

static atomic_int begun, returned;
static pthread_t callers[512];
static int caller_count;

static void *call_with_zeros(void *name) {
  typedef long word;
  CUresult (*function)(word, ...) = dlsym(RTLD_DEFAULT, name);
  EXPECT(function);
  begun++;
  function(0, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L);
  returned++;
  return NULL;
}

static void make_each_call(void) {
  /* One that takes no pass shows that only the gate holds the others up. */
  join(spawn(call_with_zeros, "cuStreamQuery"));
  for (char **name = arguments; *name; name++) callers[caller_count++] = spawn(call_with_zeros, *name);
  EVENTUALLY(begun, ==, 1 + caller_count);
  nap_ms(200);
  EXPECT_THAT(returned, ==, 1);
}

static void calls_wait_for_a_move(void) {
  start_with_a_block();
  ebbtide_sim_before("cuMemUnmap", make_each_call);
  evict();
  EXPECT(caller_count);
  for (int i = 0; i < caller_count; i++) join(callers[i]);
  expect_stamp(block, LARGE, 1, stream);
}

static void an_unknown_call_stops_moves(void) {
  start_with_a_block();
  CHECK(cuMemsetD64Async(block + 8, 0x500000007, 1, stream));
  EXPECT(read_word(block + 8, stream) == 7 && read_word(block + 12, stream) == 5);
  press();
  EXPECT_THAT(bytes_on_the_host(), ==, 0);
}

#define LAUNCHERS 6
static atomic_bool done;
static atomic_int launches[LAUNCHERS];

/* Each has a word in every page. A launch that ran into a move would fault, or lose its addition. */
static void *count_up(void *index) {
  CHECK(cuCtxSetCurrent(context));
  CUstream own = (size_t)index % 2 ? CU_STREAM_PER_THREAD : new_stream();
  CUfunction function = kernel("add");
  for (CUdeviceptr first = block + 64 + 4 * (size_t)index; !done; launches[(size_t)index]++) {
    for (CUdeviceptr at = first; at < block + LARGE; at += 2 * MiB)
      add(function, (struct sum){at, at, 1, 1}, own);
    for (CUdeviceptr at = first; at < block + LARGE; at += 2 * MiB)
      EXPECT_THAT(read_word(at, own), ==, launches[(size_t)index] + 1);
  }
  return NULL;
}

/* Keeps a page between its copy and its remapping until the launchers have had time to reach it. */
static void dawdle(void) { nap_ms(20); }

static void threads_launch_while_pages_move(void) {
  start_with_a_block();
  if (given("ungated")) unhook(cuLaunchKernel), unhook(cuMemcpyDtoHAsync);
  pthread_t threads[LAUNCHERS];
  for (size_t i = 0; i < LAUNCHERS; i++) threads[i] = spawn(count_up, (void *)i);
  double end_s = now_s() + DEADLINE_S;
  for (int round = 0; (round < 8 || given("ungated")) && now_s() < end_s; round++) {
    int before = launches[round % LAUNCHERS];
    ebbtide_sim_before("cuMemUnmap", dawdle);
    press();
    read_word(block, stream);
    EVENTUALLY(launches[round % LAUNCHERS], >, before);
  }
  done = true;
  for (size_t i = 0; i < LAUNCHERS; i++) join(threads[i]);
  EXPECT(stats().moved_out_bytes && stats().moved_back_bytes);
}

/* Queries and pins */

static void queries_hide_the_host(void) {
  start_with_a_block();
  evict();
  CUdeviceptr address = somewhere_on_the_host(), on_the_card = 0;
  unsigned type = 0;
  int card = -1;
  void *on_the_host = &card, *values[] = {&type, &card, &on_the_card, &on_the_host};
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
  CHECK(cuPointerGetAttributes(COUNT(asked), asked, values, address));
  EXPECT(type == CU_MEMORYTYPE_DEVICE && card == 0 && on_the_card == address && !on_the_host);
  type = 0;
  CHECK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address));
  EXPECT(type == CU_MEMORYTYPE_DEVICE && ebbtide_sim_is_on_host(address));
}

static void pins(void) {
  start_with_a_block();
  /* It must come back before it is pinned. */
  evict();
  CUdeviceptr inside = block + MiB;
  uint64_t answer[8] = {1};
  if (given("buffer_id")) CHECK(cuPointerGetAttribute(answer, CU_POINTER_ATTRIBUTE_BUFFER_ID, inside));
  if (given("sync_memops")) CHECK(cuPointerSetAttribute(answer, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, inside));
  if (given("ipc")) CHECK(cuIpcGetMemHandle((CUipcMemHandle *)answer, block));
  if (given("dma_buf"))
    CHECK(cuMemGetHandleForAddressRange(answer, inside, MiB, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
  if (given("nccl")) {
    int (*ask)(CUdeviceptr) = dlsym(dlopen(arguments[1], RTLD_NOW), "register_buffer");
    CHECK(ask(inside));
  }
  if (given("ordinary")) {
    CHECK(cuMemGetAddressRange(NULL, NULL, inside));
    CHECK(cuPointerGetAttribute(answer, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, inside));
    CHECK(cuPointerGetAttribute(answer, CU_POINTER_ATTRIBUTE_CONTEXT, inside));
  }
  press();
  EXPECT_THAT(bytes_on_the_host() > 0, ==, given("ordinary"));
  /* The pin ends with its block. */
  CHECK(cuMemFreeAsync(block, stream));
  block = alloc_stamped(LARGE, 2, stream);
  evict();
}

/* Naming */

static void use(CUdeviceptr address) {
  struct sum sum = {address, address, 1, 1};
  size_t bytes = 28;
  void *packed[] = {&sum};
  void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &sum, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, NULL};
  CUlaunchConfig launch = {1, 1, 1, 1, 1, 1, 0, stream};
  CUDA_MEMCPY2D rows = {.srcMemoryType = CU_MEMORYTYPE_DEVICE, .srcDevice = address, .WidthInBytes = 4,
                        .dstMemoryType = CU_MEMORYTYPE_DEVICE, .dstDevice = address + 4, .Height = 1};
  if (given("arguments")) add(kernel("add"), sum, stream);
  if (given("structure")) CHECK(cuLaunchKernelEx(&launch, kernel("add_packed"), packed, NULL));
  if (given("buffer")) CHECK(cuLaunchKernel(kernel("add"), 1, 1, 1, 1, 1, 1, 0, stream, NULL, extra));
  if (given("memset")) CHECK(cuMemsetD32(address, 1, 1));
  if (given("copy")) CHECK(cuMemcpy2DAsync(&rows, stream));
  if (given("download")) read_word(address, stream);
}

static void expect_it_back(void) {
  CHECK(cuCtxSynchronize());
  EXPECT_THAT(bytes_on_the_host(), ==, 0);
  expect_stamp(block, LARGE, 1, stream);
}

static void a_call_brings_its_block_back(void) {
  start_with_a_block();
  evict();
  use(alloc(KiB, stream));
  EXPECT(bytes_on_the_host());
  use(block + 64);
  expect_it_back();
}

static void so_does_a_graph(void) {
  start_with_a_block();
  CUgraph graph;
  CUgraphNode node;
  CUgraphExec executable;
  CUdeviceptr other = alloc(KiB, stream), first = given("changed") ? other : block + 64;
  struct sum sum = {first, first, 1, 1};
  void *packed[] = {&sum};
  CUDA_KERNEL_NODE_PARAMS work = {kernel("add_packed"), 1, 1, 1, 1, 1, 1, 0, packed};
  if (given("arguments")) {
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    use(first);
    CHECK(cuStreamEndCapture(stream, &graph));
  } else {
    CHECK(cuGraphCreate(&graph, 0));
    CHECK(cuGraphAddKernelNode(&node, graph, NULL, 0, &work));
  }
  CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  sum.to = sum.from = block + 64;
  if (given("changed")) CHECK(cuGraphExecKernelNodeSetParams(executable, node, &work));
  evict();
  CHECK(cuGraphLaunch(executable, stream));
  expect_it_back();
  EXPECT_THAT(read_word(block + 64, stream), ==, 1);
}

/* As XLA trains: kernels fill the arrays, and then each step is one graph with a new scratch block. */
static void weights_displace_their_state(void) {
  enum { WEIGHTS, STATE, SCRATCH };
  const size_t array_bytes = 48 * MiB;
  /* The array that each node adds 1 to. */
  const int operands[] = {WEIGHTS, SCRATCH, SCRATCH, WEIGHTS, SCRATCH, SCRATCH, STATE, WEIGHTS};
  start_with_kernels();
  /* Calls name their blocks only while memory is short. A cached block makes it so before the fills. */
  if (given("short")) use_and_free(3 * array_bytes, stream);
  CUdeviceptr arrays[3];
  for (int i = WEIGHTS; i < SCRATCH; i++) arrays[i] = alloc_stamped(array_bytes, i, stream);

  CUgraph graph;
  CUgraphNode nodes[COUNT(operands)];
  CUgraphExec executable;
  struct sum sum = {0};
  void *packed[] = {&sum};
  CUDA_KERNEL_NODE_PARAMS work = {kernel("add_packed"), 1, 1, 1, 1, 1, 1, 0, packed};
  CHECK(cuGraphCreate(&graph, 0));
  for (size_t i = 0; i < COUNT(nodes); i++) CHECK(cuGraphAddKernelNode(&nodes[i], graph, NULL, 0, &work));
  CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  for (int step = 0; step < 5; step++) {
    arrays[SCRATCH] = alloc(LARGE, stream);
    /* XLA captures its library calls, and does so again whenever one of their arrays has a new address. */
    if (given("captured")) {
      CUgraph product;
      CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
      add(kernel("add"), (struct sum){arrays[SCRATCH], arrays[WEIGHTS], 1, 1}, stream);
      CHECK(cuStreamEndCapture(stream, &product));
      CHECK(cuGraphDestroy(product));
    }
    for (size_t i = 0; i < COUNT(nodes); i++) {
      sum = (struct sum){arrays[operands[i]] + 64, arrays[operands[i]] + 64, 1, 1};
      CHECK(cuGraphExecKernelNodeSetParams(executable, nodes[i], &work));
    }
    CHECK(cuGraphLaunch(executable, stream));
    EXPECT(host_bytes_in(arrays[step ? STATE : WEIGHTS], array_bytes));
    if (step) EXPECT_THAT(host_bytes_in(arrays[WEIGHTS], array_bytes), ==, 0);
    CHECK(cuMemFreeAsync(arrays[SCRATCH], stream));
    /* The loss. */
    use_and_free(KiB, stream);
    CHECK(cuCtxSynchronize());
  }
  EXPECT(read_word(arrays[WEIGHTS] + 64, stream) == 15 && read_word(arrays[STATE] + 64, stream) == 5);
}

static void nothing_moves_in_a_capture(void) {
  start_with_a_block();
  evict();
  CUgraph graph;
  size_t before = bytes_on_the_host();
  CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  add(kernel("add"), (struct sum){block, block, 1, 1}, stream);
  CHECK(cuStreamEndCapture(stream, &graph));
  EXPECT_THAT(bytes_on_the_host(), ==, before);
}

/* A fork's only thread must not wait at a gate that another thread of its parent had closed. */
static void *fork_and_launch(void *unused) {
  pid_t child = fork();
  if (!child) _exit(cuMemsetD32(block, 1, 1) != CUDA_ERROR_NOT_INITIALIZED);
  int status;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
  returned++;
  return NULL;
}

static void fork_on_another_thread(void) { join(spawn(fork_and_launch, NULL)); }

static void a_fork_during_a_move(void) {
  start_with_a_block();
  ebbtide_sim_before("cuMemUnmap", fork_on_another_thread);
  evict();
  EXPECT(returned);
}

static void launch_at_exit(void) {
  cuMemsetD32(block, 1, 1);
  puts("ok");
}

static void *leave(void *unused) { exit(0); }

static void exit_and_hang(void) {
  spawn(leave, NULL);
  for (;;) pause();
}

static void an_exit_during_a_move_that_hangs(void) {
  atexit(launch_at_exit);
  start_with_a_block();
  ebbtide_sim_before("cuMemUnmap", exit_and_hang);
  press();
  FAIL("%s", "nothing has moved");
}

MAIN(SCENARIO(calls_wait_for_a_move), SCENARIO(an_unknown_call_stops_moves),
     SCENARIO(threads_launch_while_pages_move), SCENARIO(queries_hide_the_host), SCENARIO(pins),
     SCENARIO(a_call_brings_its_block_back), SCENARIO(so_does_a_graph),
     SCENARIO(weights_displace_their_state), SCENARIO(nothing_moves_in_a_capture),
     SCENARIO(a_fork_during_a_move), SCENARIO(an_exit_during_a_move_that_hangs))
