// RMM's pool over cudaMalloc, growing from nothing.
#include <rmm/cuda_device.hpp>
#include <rmm/error.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include <algorithm>
#include <optional>

#include "allocator.hpp"

namespace {

class Rmm final : public Allocator {
 public:
  Rmm() {
    // librmm and the code inlined from its headers each have a CUDA runtime to start.
    static_cast<void>(rmm::available_device_memory());
    RMM_CUDA_TRY(cudaSetDevice(0));
    empty();
  }

  void* try_allocate(std::size_t bytes, CUstream stream) override {
    try {
      return pool_->allocate(cuda::stream_ref{stream}, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
    } catch (const rmm::out_of_memory&) {
      return nullptr;
    }
  }

  void free(void* pointer, std::size_t bytes, CUstream stream) override {
    pool_->deallocate(cuda::stream_ref{stream}, pointer, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

  // RMM keeps no peak, but with room to spare its pool only grows.
  Held held() override {
    peak_bytes_ = std::max(peak_bytes_, pool_->pool_size());
    return {pool_->pool_size(), peak_bytes_};
  }

  // The pool has no trim.
  void empty() override { pool_.emplace(rmm::mr::cuda_memory_resource{}, 0); }

 private:
  std::optional<rmm::mr::pool_memory_resource> pool_;
  std::size_t peak_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Allocator> make_allocator() { return std::make_unique<Rmm>(); }
