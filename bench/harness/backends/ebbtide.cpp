// ebbtide, through the shipped library's C ABI.
#include "ebbtide_account.hpp"

namespace {

class Ebbtide final : public Allocator {
 public:
  void* try_allocate(std::size_t bytes, CUstream stream) override {
    void* pointer;
    const ebbtide_status status = ebbtide_alloc(&pointer, bytes, stream);
    if (status == EBBTIDE_OUT_OF_MEMORY) return nullptr;
    check_ebbtide(status);
    return pointer;
  }

  void free(void* pointer, std::size_t, CUstream stream) override {
    check_ebbtide(ebbtide_free(pointer, stream));
  }

  Held held() override { return ebbtide_held(); }
  void empty() override { ebbtide_empty(); }
};

}  // namespace

std::unique_ptr<Allocator> make_allocator() { return std::make_unique<Ebbtide>(); }
