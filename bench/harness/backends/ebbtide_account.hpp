// ebbtide's figures and its trim, shared by the back ends that reach its pool.
#pragma once

#include <ebbtide.h>

#include "allocator.hpp"

inline void check_ebbtide(ebbtide_status status) {
  if (status == EBBTIDE_OK) [[likely]]
    return;
  const char* message = ebbtide_last_error();
  throw std::runtime_error(message ? message : "ebbtide failed, and gave no reason");
}

inline Held ebbtide_held() {
  ebbtide_stats stats{};
  check_ebbtide(ebbtide_get_stats(0, &stats, sizeof stats));
  return {stats.held_bytes, stats.peak_held_bytes};
}

inline void ebbtide_empty() { check_ebbtide(ebbtide_trim(nullptr)); }
