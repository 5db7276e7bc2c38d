/* Stands in for NCCL within one process, where it maps no shared-memory file. */
#include <cuda.h>

int communicate(void) {
  CUdeviceptr buffer;
  return cuMemAlloc(&buffer, 1 << 20) || cuMemFree(buffer);
}

int register_buffer(CUdeviceptr buffer) {
  size_t bytes;
  return cuMemGetAddressRange(&buffer, &bytes, buffer) || !bytes;
}
