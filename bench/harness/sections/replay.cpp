// A trace at full speed: from cold, once warm, and call by call.
#include "output.hpp"
#include "player.hpp"
#include "sections.hpp"

void section::replay(const Paths& traces) {
  const Trace trace(traces.at(0));
  const auto streams = driver::streams(trace.streams);
  const auto allocator = make_allocator();
  Player player(trace, *allocator, streams);
  const auto pass_ms = [&] {
    const Ticks ticks = ticks_of([&] {
      for (const Call& call : trace.calls) player.play(call);
    });
    player.rewind();
    return to_ms(ticks);
  };

  const double cold_ms = pass_ms();
  const Held cold = allocator->held();
  pass_ms();  // Some allocators still grow on the second pass.
  const double warm_ms = pass_ms();

  std::vector<Ticks> all(trace.calls.size()), allocs, frees;
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = player.play_timed(trace.calls[i]);
  const double overhead_ns = timer_overhead_ns();
  for (std::size_t i = 0; i < all.size(); ++i) {
    (trace.calls[i].is_alloc ? allocs : frees).push_back(all[i]);
  }
  emit({
      {"calls", all.size()},
      {"peak_live_bytes", trace.peak_live_bytes},
      {"peak_held_bytes", cold.peak_bytes},
      {"warm_peak_held_bytes", allocator->held().peak_bytes},
      {"cold_ms", cold_ms},
      {"warm_ms", warm_ms},
      {"timer_overhead_ns", overhead_ns},
      {"median_ns", quantile_ns(all, 0.5) - overhead_ns},
      {"mean_ns", mean_ns(all) - overhead_ns},
      {"p99_ns", quantile_ns(all, 0.99) - overhead_ns},
      {"alloc_median_ns", quantile_ns(allocs, 0.5) - overhead_ns},
      {"free_median_ns", quantile_ns(frees, 0.5) - overhead_ns},
  });
}
