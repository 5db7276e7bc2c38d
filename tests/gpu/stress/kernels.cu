#include "pattern.h"

#define EACH_WORD(i, words) \
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (words); i += gridDim.x * blockDim.x)

__device__ unsigned reported;

static __device__ unsigned long long now_ns() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void fill(unsigned *block, size_t words, unsigned seed) {
  EACH_WORD(i, words) block[i] = PATTERN(seed, i);
}

extern "C" __global__ void check(const volatile unsigned *block, size_t words, unsigned seed,
                                 unsigned delay_ms, wrong_value *report) {
  for (auto end = now_ns() + delay_ms * 1000000ull; delay_ms && now_ns() < end;) {
  }
  EACH_WORD(i, words) {
    unsigned found = block[i];
    if (found == PATTERN(seed, i)) continue;
    if (!atomicExch(&reported, 1)) {
      report->expected = PATTERN(seed, i);
      report->found = found;
      __threadfence_system();
      report->address = (unsigned long long)(block + i);
    }
    return;
  }
}

extern "C" __global__ void spin(const volatile unsigned *flag) {
  while (!*flag) {
  }
}
