// Seeded request sizes: every allocator sees the same sequence.
#pragma once

#include <cmath>
#include <cstddef>
#include <random>

using Random = std::mt19937_64;

// Each doubling between the bounds is equally likely, as in real programs' mixes.
inline std::size_t log_uniform(Random& random, std::size_t least, std::size_t most) {
  std::uniform_real_distribution<double> exponent(std::log2(least), std::log2(most));
  return static_cast<std::size_t>(std::exp2(exponent(random)));
}
