#include "trace.hpp"

#include <algorithm>
#include <fstream>
#include <stdexcept>

Trace::Trace(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::uint64_t live_bytes = 0;
  for (Call call; file.read(reinterpret_cast<char*>(&call), sizeof call);) {
    calls.push_back(call);
    slots = std::max<std::size_t>(slots, call.slot + 1);
    streams = std::max<std::size_t>(streams, call.stream + 1);
    live_bytes = call.is_alloc ? live_bytes + call.bytes : live_bytes - call.bytes;
    peak_live_bytes = std::max(peak_live_bytes, live_bytes);
  }
  if (calls.empty()) throw std::runtime_error("no calls could be read from " + path);
}
