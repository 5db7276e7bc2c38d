// What a process holds once it has allocated 1 KiB.
#include <chrono>
#include <thread>

#include "allocator.hpp"
#include "driver.hpp"
#include "output.hpp"
#include "sections.hpp"

void section::tiny(const Paths&) {
  driver::synchronize();
  const std::int64_t baseline_free_bytes = driver::free_bytes();
  const auto allocator = make_allocator();
  allocator->allocate(KiB, nullptr);
  driver::synchronize();
  // Anything taken ahead by a background thread counts too.
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  emit({
      {"held_bytes", allocator->held().bytes},
      {"driver_held_bytes", baseline_free_bytes - driver::free_bytes()},
  });
}
