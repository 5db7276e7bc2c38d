// Caps an allocator by taking the rest of the card, so that the driver itself refuses.
#pragma once

#include <vector>

#include "allocator.hpp"
#include "driver.hpp"

class Ballast {
 public:
  static constexpr std::size_t step_bytes = 2 * MiB;

  // Fills the card to find its room: the driver reports as free a little that it never hands out.
  Ballast() {
    for (std::size_t bytes = GiB; bytes >= step_bytes; bytes /= 2) {
      while (add(bytes)) continue;
    }
    room_bytes_ = taken_bytes_;
    leave(room_bytes_);
  }

  std::size_t room_bytes() const { return room_bytes_; }

  // `cap_bytes` is a multiple of `step_bytes`, and at most `room_bytes()`.
  void leave(std::size_t cap_bytes) {
    const std::size_t wanted_bytes = room_bytes_ - cap_bytes;
    // Small pieces go too, or they would pile up over many tries.
    while (!pieces_.empty() && (taken_bytes_ > wanted_bytes || pieces_.back().bytes < GiB)) {
      DRIVER_CALL(cuMemRelease, pieces_.back().handle);
      taken_bytes_ -= pieces_.back().bytes;
      pieces_.pop_back();
    }
    for (std::size_t bytes = GiB; bytes >= step_bytes; bytes /= 2) {
      while (taken_bytes_ + bytes <= wanted_bytes && add(bytes)) continue;
    }
    if (taken_bytes_ != wanted_bytes) {
      throw std::runtime_error("no room for the ballast: something else holds the card's memory");
    }
  }

 private:
  struct Piece {
    CUmemGenericAllocationHandle handle;
    std::size_t bytes;
  };

  bool add(std::size_t bytes) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemGenericAllocationHandle handle;
    const CUresult result = DRIVER_ENTRY(cuMemCreate)(&handle, bytes, &properties, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return false;
    driver::check(result, "cuMemCreate");
    pieces_.push_back({handle, bytes});
    taken_bytes_ += bytes;
    return true;
  }

  std::vector<Piece> pieces_;
  std::size_t taken_bytes_ = 0;
  std::size_t room_bytes_ = 0;
};
