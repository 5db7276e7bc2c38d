// cudaMallocAsync, served by ebbtide's hooks under `ebbtide run`.
#include "cuda_async.hpp"
#include "ebbtide_account.hpp"

namespace {

class Hooked final : public CudaAsync {
 public:
  // Asked only after an allocation, so a peak of nothing means that the driver's pool served it.
  Held held() override {
    const Held held = ebbtide_held();
    if (held.peak_bytes == 0) throw std::runtime_error("the hooks did not see cudaMallocAsync");
    return held;
  }

  void empty() override { ebbtide_empty(); }
};

}  // namespace

std::unique_ptr<Allocator> make_allocator() { return std::make_unique<Hooked>(); }
