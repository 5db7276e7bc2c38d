#include "cuda_async.hpp"

std::unique_ptr<Allocator> make_allocator() { return std::make_unique<CudaAsync>(); }
