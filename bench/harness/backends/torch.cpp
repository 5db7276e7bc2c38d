// PyTorch's caching allocator. PYTORCH_CUDA_ALLOC_CONF chooses expandable segments.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <string_view>

#include "allocator.hpp"

// Exported by c10_cuda, but declared in no header that PyTorch ships.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*answer)(DeviceIndex));
}

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

class Torch final : public Allocator {
 public:
  Torch() {
    // Device guards ask this. libtorch_cuda would answer, but it takes seconds to load.
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex index) { return index == 0; });
    caching::init(c10::cuda::device_count_ensure_non_zero());
    c10::cuda::set_device(0);
    c10::cuda::device_synchronize();
  }

  void* try_allocate(std::size_t bytes, CUstream stream) override {
    try {
      return caching::raw_alloc_with_stream(bytes, stream);
    } catch (const c10::Error& error) {
      // A refusal while mapping an expandable segment is a plain Error, not OutOfMemoryError.
      const std::string_view message = error.what_without_backtrace();
      if (message.find("out of memory") != std::string_view::npos) return nullptr;
      throw;
    }
  }

  void free(void* pointer, std::size_t, CUstream) override { caching::raw_delete(pointer); }

  Held held() override {
    constexpr auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const auto reserved = caching::getDeviceStats(0).reserved_bytes[all];
    return {static_cast<std::uint64_t>(reserved.current),
            static_cast<std::uint64_t>(reserved.peak)};
  }

  void empty() override { caching::emptyCache(); }
};

}  // namespace

std::unique_ptr<Allocator> make_allocator() { return std::make_unique<Torch>(); }
