/* A library that ebbtide knows only by its file's name. */
#include <cuda.h>

int keep_a_block(void) {
  CUdeviceptr block;
  return cuMemAlloc(&block, 4 << 20) || !block;
}
