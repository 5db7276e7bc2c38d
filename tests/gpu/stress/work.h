/* Writing and checking a block's pattern, in stream order. Kernels do every word. With none, as on
 * the simulated card, memsets and copies do the two ends and the first word of every 2 MiB. */
#pragma once

#include <stdatomic.h>

#include "../../programs/common.h"
#include "pattern.h"

struct block {
  CUdeviceptr address;
  size_t words;
  unsigned seed;
};

struct sample {
  CUdeviceptr address;
  unsigned expected, found;
};

/* Far more than can be queued at once, since every thread keeps waiting for its stream. */
#define SAMPLES 32768

static CUfunction fill_kernel, check_kernel, spin_kernel;
static struct wrong_value *wrong_value;
static struct sample *samples;

static void *pinned_zeros(size_t bytes) {
  void *memory;
  CHECK(cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP));
  return memset(memory, 0, bytes);
}

static void prepare_work(const char *kernels) {
  wrong_value = pinned_zeros(sizeof *wrong_value);
  if (!kernels) {
    samples = pinned_zeros(SAMPLES * sizeof *samples);
    return;
  }
  /* By name, since the simulated driver that stands in at link time has no modules. */
  CUmodule module;
  CHECK(FIND(RTLD_DEFAULT, cuModuleLoad)(&module, kernels));
  CHECK(FIND(RTLD_DEFAULT, cuModuleGetFunction)(&fill_kernel, module, "fill"));
  CHECK(FIND(RTLD_DEFAULT, cuModuleGetFunction)(&check_kernel, module, "check"));
  CHECK(FIND(RTLD_DEFAULT, cuModuleGetFunction)(&spin_kernel, module, "spin"));
}

/* The grid is small, so that every thread's kernel can run at once. */
static void launch(CUfunction kernel, CUstream stream, void **parameters) {
  CHECK(FIND(RTLD_DEFAULT, cuLaunchKernel)(kernel, 32, 1, 1, 256, 1, 1, 0, stream, parameters, 0));
}

/* Goes by addresses, so that two blocks which overlap sample the same words. */
static size_t next_sample(struct block block, size_t index) {
  CUdeviceptr boundary = ((block.address + 4 * index) | (2 * MiB - 1)) + 1;
  size_t next = (boundary - block.address) / 4, last = block.words - 1;
  return index == last ? block.words : next < last ? next : last;
}

static void fill(struct block block, CUstream stream) {
  if (fill_kernel) {
    launch(fill_kernel, stream, (void *[]){&block.address, &block.words, &block.seed});
    return;
  }
  for (size_t i = 0; i < block.words; i = next_sample(block, i))
    CHECK(cuMemsetD32Async(block.address + 4 * i, PATTERN(block.seed, i), 1, stream));
}

static void CUDA_CB linger(void *delay_ms) { nap_ms((uintptr_t)delay_ms); }

static void CUDA_CB compare(void *data) {
  static atomic_flag reported;
  struct sample *sample = data;
  if (sample->found == sample->expected || atomic_flag_test_and_set(&reported)) return;
  wrong_value->expected = sample->expected;
  wrong_value->found = sample->found;
  wrong_value->address = sample->address;
}

/* Reads the block only after the delay, by when its owner may long have freed it. */
static void check(struct block block, unsigned delay_ms, CUstream stream) {
  static atomic_uint taken;
  if (check_kernel) {
    void *parameters[] = {&block.address, &block.words, &block.seed, &delay_ms, &wrong_value};
    launch(check_kernel, stream, parameters);
    return;
  }
  if (delay_ms) CHECK(cuLaunchHostFunc(stream, linger, (void *)(uintptr_t)delay_ms));
  for (size_t i = 0; i < block.words; i = next_sample(block, i)) {
    struct sample *sample = &samples[taken++ % SAMPLES];
    *sample = (struct sample){block.address + 4 * i, PATTERN(block.seed, i)};
    CHECK(cuMemcpyDtoHAsync(&sample->found, sample->address, 4, stream));
    CHECK(cuLaunchHostFunc(stream, compare, sample));
  }
}

static inline void CUDA_CB await_flag(void *flag) {
  while (!*(volatile unsigned *)flag) nap_ms(1);
}

/* The flag is in pinned host memory. */
static inline void spin_until_set(volatile unsigned *flag, CUstream stream) {
  if (spin_kernel)
    CHECK(FIND(RTLD_DEFAULT, cuLaunchKernel)(spin_kernel, 1, 1, 1, 1, 1, 1, 0, stream,
                                             (void *[]){&flag}, 0));
  else
    CHECK(cuLaunchHostFunc(stream, await_flag, (void *)flag));
}

static void expect_no_wrong_value(void) {
  if (wrong_value->address)
    FAIL("wrong value at %#llx: %#x in place of %#x", wrong_value->address, wrong_value->found,
         wrong_value->expected);
}
