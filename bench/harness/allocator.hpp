// What the sections need from an allocator. Each executable links exactly one back end.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

inline constexpr std::size_t KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30;

struct Block {
  void* pointer;
  std::size_t bytes;
};

struct Held {
  std::uint64_t bytes;
  std::uint64_t peak_bytes;
};

class Allocator {
 public:
  virtual ~Allocator() = default;

  // Null means out of memory. Any other failure throws.
  virtual void* try_allocate(std::size_t bytes, CUstream stream) = 0;
  virtual void free(void* pointer, std::size_t bytes, CUstream stream) = 0;
  // The allocator's own account of what it has taken from the driver.
  virtual Held held() = 0;
  // Gives everything back. No block is live, and the GPU is idle.
  virtual void empty() = 0;

  void* allocate(std::size_t bytes, CUstream stream) {
    void* pointer = try_allocate(bytes, stream);
    if (!pointer) [[unlikely]] {
      throw std::runtime_error("out of memory, asking for " + std::to_string(bytes) + " bytes");
    }
    return pointer;
  }
};

// Starts the back end's libraries, so that no section times that. Allocates nothing.
std::unique_ptr<Allocator> make_allocator();
