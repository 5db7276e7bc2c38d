// The time-stamp counter, and statistics over its readings.
#pragma once

#include <emmintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <numeric>
#include <vector>

using Ticks = std::uint64_t;

// The fences keep the timed call's instructions between the two readings.
inline Ticks now() {
  _mm_lfence();
  const Ticks ticks = __builtin_ia32_rdtsc();
  _mm_lfence();
  return ticks;
}

inline double ns_per_tick() {
  static const double rate = [] {
    using Clock = std::chrono::steady_clock;
    Clock::now();  // The first call binds the symbol and faults its page in.
    const auto start = Clock::now();
    const Ticks first = now();
    std::chrono::duration<double, std::nano> elapsed;
    do {
      elapsed = Clock::now() - start;
    } while (elapsed < std::chrono::milliseconds(10));
    return elapsed.count() / static_cast<double>(now() - first);
  }();
  return rate;
}

inline double to_ns(Ticks ticks) { return static_cast<double>(ticks) * ns_per_tick(); }
inline double to_ms(Ticks ticks) { return to_ns(ticks) / 1e6; }
inline Ticks from_ns(double ns) { return static_cast<Ticks>(ns / ns_per_tick()); }
inline Ticks from_ms(double ms) { return from_ns(ms * 1e6); }

template <class Work>
Ticks ticks_of(Work&& work) {
  const Ticks start = now();
  work();
  return now() - start;
}

inline double quantile_ns(std::vector<Ticks> samples, double share) {
  const auto rank = samples.begin() + static_cast<std::ptrdiff_t>(share * (samples.size() - 1));
  std::nth_element(samples.begin(), rank, samples.end());
  return to_ns(*rank);
}

inline double mean_ns(const std::vector<Ticks>& samples) {
  return to_ns(std::accumulate(samples.begin(), samples.end(), Ticks{0})) / samples.size();
}

inline double timer_overhead_ns() {
  std::vector<Ticks> samples(20'000);
  for (Ticks& sample : samples) sample = ticks_of([] {});
  return quantile_ns(samples, 0.5);
}
