// cudaMallocAsync on the default pool.
#pragma once

#include <cuda_runtime_api.h>

#include <limits>

#include "allocator.hpp"

class CudaAsync : public Allocator {
 public:
  CudaAsync() {
    check(cudaSetDevice(0));
    check(cudaDeviceGetDefaultMemPool(&pool_, 0));
    // By default the pool gives its memory back at each synchronisation, and is never warm.
    std::uint64_t threshold = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &threshold));
  }

  void* try_allocate(std::size_t bytes, CUstream stream) override {
    void* pointer;
    const cudaError_t error = cudaMallocAsync(&pointer, bytes, stream);
    if (error == cudaErrorMemoryAllocation) return nullptr;
    check(error);
    return pointer;
  }

  void free(void* pointer, std::size_t, CUstream stream) override {
    check(cudaFreeAsync(pointer, stream));
  }

  Held held() override {
    Held held{};
    check(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemCurrent, &held.bytes));
    check(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemHigh, &held.peak_bytes));
    return held;
  }

  void empty() override { check(cudaMemPoolTrimTo(pool_, 0)); }

 private:
  static void check(cudaError_t error) {
    if (error != cudaSuccess) [[unlikely]]
      throw std::runtime_error(cudaGetErrorString(error));
  }

  cudaMemPool_t pool_;
};
