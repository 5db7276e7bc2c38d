// The smallest room on the card in which the allocator finishes each trace.
#include <cmath>

#include "ballast.hpp"
#include "output.hpp"
#include "player.hpp"
#include "sections.hpp"

namespace {

constexpr std::size_t step_bytes = Ballast::step_bytes;

std::size_t tolerance_steps(std::size_t steps) { return std::max<std::size_t>(1, steps / 200); }

void bisect(const Trace& trace, Allocator& allocator, std::span<const CUstream> streams,
            Ballast& ballast) {
  Player player(trace, allocator, streams);
  const auto reset = [&] {
    player.rewind();
    allocator.empty();
  };
  int tries = 0;
  const auto fits_in = [&](std::size_t steps) {
    ++tries;
    ballast.leave(steps * step_bytes);
    const bool fits = player.fits();
    reset();
    return fits;
  };

  ballast.leave(ballast.room_bytes());
  const std::size_t uncapped_bytes = player.play_sampled(driver::free_bytes()).driver_bytes;
  reset();

  const std::size_t room = ballast.room_bytes() / step_bytes;
  std::size_t low = (trace.peak_live_bytes - 1) / step_bytes;
  std::size_t high = std::min(room, std::max(low, uncapped_bytes / step_bytes) + 1);
  bool high_fits = false;
  for (std::size_t stride = 2 * tolerance_steps(high);; stride *= 2) {
    while (high - low > tolerance_steps(high)) {
      // The tolerance is a ratio, so the geometric middle needs the fewest tries.
      const auto middle = std::max(low + 1, static_cast<std::size_t>(std::sqrt(low * high)));
      if (fits_in(middle)) {
        high = middle;
        high_fits = true;
      } else {
        low = middle;
      }
    }
    // The uncapped peak is only a guess at the upper bound: a cap is reported once it has worked.
    if (high_fits || fits_in(high)) break;
    if (high == room) throw std::runtime_error("the trace does not fit the card");
    low = high;
    high = std::min(room, high + stride);
  }
  emit({
      {"peak_live_bytes", trace.peak_live_bytes},
      {"cap_bytes", high * step_bytes},
      {"uncapped_bytes", uncapped_bytes},
      {"tries", tries},
  });
}

}  // namespace

void section::cap(const Paths& paths) {
  const std::vector<Trace> traces(paths.begin(), paths.end());
  std::size_t stream_count = 1;
  for (const Trace& trace : traces) stream_count = std::max(stream_count, trace.streams);
  const auto streams = driver::streams(stream_count);
  driver::synchronize();
  // Measured before the allocator exists, so that all it ever takes counts against its cap.
  Ballast ballast;
  const auto allocator = make_allocator();
  for (const Trace& trace : traces) bisect(trace, *allocator, streams, ballast);
}
