// Makes a trace's calls on an allocator.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "allocator.hpp"
#include "driver.hpp"
#include "timer.hpp"
#include "trace.hpp"

struct SampledPeak {
  std::uint64_t own_bytes = 0;
  std::int64_t driver_bytes = 0;
};

class Player {
 public:
  Player(const Trace& trace, Allocator& allocator, std::span<const CUstream> streams)
      : trace_(trace), allocator_(allocator), streams_(streams), blocks_(trace.slots) {}

  void play(const Call& call) {
    make(call, [](auto&& work) { work(); });
  }

  // The player's own loads and stores stay outside the timed span.
  Ticks play_timed(const Call& call) {
    Ticks ticks = 0;
    make(call, [&](auto&& work) { ticks = ticks_of(work); });
    return ticks;
  }

  // Stops at the first refusal.
  bool fits() {
    for (const Call& call : trace_.calls) {
      if (!call.is_alloc) {
        play(call);
        continue;
      }
      const CUstream stream = streams_[call.stream];
      void* pointer = allocator_.try_allocate(call.bytes, stream);
      if (!pointer) return false;
      blocks_[call.slot] = {pointer, call.bytes, stream};
    }
    return true;
  }

  // Asking the driver costs as much as dozens of calls, so it is asked after each allocation slow
  // enough to have taken memory, and at intervals for growth in the background.
  SampledPeak play_sampled(std::int64_t baseline_free_bytes) {
    const Ticks slow = from_ns(3'000);
    constexpr std::size_t interval_calls = 256;
    SampledPeak peak;
    std::size_t calls_left = trace_.calls.size();
    for (const Call& call : trace_.calls) {
      const bool may_have_grown = play_timed(call) > slow && call.is_alloc;
      if (--calls_left % interval_calls != 0 && !may_have_grown) continue;
      peak.driver_bytes = std::max(peak.driver_bytes, baseline_free_bytes - driver::free_bytes());
      peak.own_bytes = std::max(peak.own_bytes, allocator_.held().bytes);
    }
    return peak;
  }

  // Frees what the pass left live, ready for the next.
  void rewind() {
    for (Block& block : blocks_) {
      if (block.pointer) allocator_.free(block.pointer, block.bytes, block.stream);
      block = {};
    }
    driver::synchronize();
  }

 private:
  struct Block {
    void* pointer = nullptr;
    std::size_t bytes = 0;
    CUstream stream = nullptr;
  };

  template <class Around>
  void make(const Call& call, Around around) {
    Allocator& allocator = allocator_;
    Block& block = blocks_[call.slot];
    const CUstream stream = streams_[call.stream];
    const std::size_t bytes = call.bytes;
    void* pointer = block.pointer;
    if (call.is_alloc) {
      around([&] { pointer = allocator.allocate(bytes, stream); });
      block = {pointer, bytes, stream};
    } else {
      around([&] { allocator.free(pointer, bytes, stream); });
      block.pointer = nullptr;
    }
  }

  const Trace& trace_;
  Allocator& allocator_;
  std::span<const CUstream> streams_;
  std::vector<Block> blocks_;
};
