// A trace, as packed by suite/traces.py.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

struct Call {
  std::uint64_t time_us;
  std::uint64_t bytes;
  // Slots are reused, so the player's table of pointers stays in the cache.
  std::uint32_t slot;
  std::uint16_t stream;
  std::uint16_t is_alloc;
};
static_assert(sizeof(Call) == 24);

struct Trace {
  explicit Trace(const std::string& path);

  std::vector<Call> calls;
  std::size_t slots = 0;
  std::size_t streams = 0;
  std::uint64_t peak_live_bytes = 0;
};
