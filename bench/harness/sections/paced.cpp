// A trace at the pace at which it was recorded, from cold.
#include "output.hpp"
#include "player.hpp"
#include "sections.hpp"

void section::paced(const Paths& traces) {
  const Trace trace(traces.at(0));
  const auto streams = driver::streams(trace.streams);
  const auto allocator = make_allocator();
  Player player(trace, *allocator, streams);

  const std::uint64_t first_us = trace.calls.front().time_us;
  Ticks inside = 0, longest = 0;
  const Ticks start = now();
  for (const Call& call : trace.calls) {
    // The recorded program was busy between calls, and a sleeping core would slow down.
    const Ticks due = start + from_ns(1e3 * static_cast<double>(call.time_us - first_us));
    while (now() < due) continue;
    const Ticks ticks = player.play_timed(call);
    inside += ticks;
    longest = std::max(longest, ticks);
  }
  emit({
      {"duration_ms", static_cast<double>(trace.calls.back().time_us - first_us) / 1e3},
      {"inside_ms", to_ms(inside)},
      {"longest_call_ms", to_ms(longest)},
      {"peak_live_bytes", trace.peak_live_bytes},
      {"peak_held_bytes", allocator->held().peak_bytes},
  });
}
