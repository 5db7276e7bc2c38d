// Peak memory on a trace, by the driver's account. Nothing here is timed.
#include "output.hpp"
#include "player.hpp"
#include "sections.hpp"

void section::held(const Paths& traces) {
  const Trace trace(traces.at(0));
  const auto streams = driver::streams(trace.streams);
  driver::synchronize();
  const std::int64_t baseline_free_bytes = driver::free_bytes();
  const auto allocator = make_allocator();
  const SampledPeak peak = Player(trace, *allocator, streams).play_sampled(baseline_free_bytes);
  emit(
      {{"driver_peak_held_bytes", peak.driver_bytes}, {"sampled_peak_held_bytes", peak.own_bytes}});
}
