// Calls a second from one thread and from eight, each on a stream of its own.
#include <atomic>
#include <future>
#include <thread>

#include "allocator.hpp"
#include "driver.hpp"
#include "output.hpp"
#include "sections.hpp"
#include "sizes.hpp"
#include "timer.hpp"

namespace {

constexpr std::size_t working_set_blocks = 32, script_steps = 4'096;
constexpr std::chrono::milliseconds warm_time{150}, timed_time{300};

struct Shared {
  std::atomic<int> ready{0};
  std::atomic<bool> counting{false};
  std::atomic<bool> done{false};
};

struct Step {
  std::size_t slot;
  std::size_t bytes;
};

// Returns the number of calls made while `counting` was set.
std::uint64_t work(Allocator& allocator, CUstream stream, int seed, Shared& shared) {
  driver::enter_context();
  Random random(seed);
  const auto next_size = [&] { return log_uniform(random, 256, 4 * MiB); };
  std::vector<Step> script(script_steps);
  for (Step& step : script) step = {random() % working_set_blocks, next_size()};
  std::vector<Block> blocks(working_set_blocks);
  for (Block& block : blocks) {
    block.bytes = next_size();
    block.pointer = allocator.allocate(block.bytes, stream);
  }
  ++shared.ready;

  std::uint64_t calls = 0;
  for (std::size_t i = 0; !shared.done.load(std::memory_order_relaxed); ++i) {
    const Step& step = script[i % script_steps];
    Block& block = blocks[step.slot];
    allocator.free(block.pointer, block.bytes, stream);
    block = {allocator.allocate(step.bytes, stream), step.bytes};
    if (shared.counting.load(std::memory_order_relaxed)) calls += 2;
  }
  for (const Block& block : blocks) allocator.free(block.pointer, block.bytes, stream);
  return calls;
}

double calls_per_second(Allocator& allocator, int thread_count) {
  std::vector<CUstream> streams(thread_count);
  for (CUstream& stream : streams) stream = driver::new_stream();
  alignas(64) Shared shared;
  std::vector<std::future<std::uint64_t>> workers;
  for (int i = 0; i < thread_count; ++i) {
    workers.push_back(std::async(std::launch::async,
                                 [&, i] { return work(allocator, streams[i], i + 1, shared); }));
  }
  // Only a failure ends a worker this early, and `get` below reports it.
  const auto has_ended = [](const auto& worker) {
    return worker.wait_for(std::chrono::milliseconds(1)) == std::future_status::ready;
  };
  while (shared.ready < thread_count && std::ranges::none_of(workers, has_ended)) continue;

  std::this_thread::sleep_for(warm_time);
  const Ticks ticks = ticks_of([&] {
    shared.counting = true;
    std::this_thread::sleep_for(timed_time);
    shared.done = true;
  });
  std::uint64_t calls = 0;
  for (auto& worker : workers) calls += worker.get();
  return static_cast<double>(calls) / to_ns(ticks) * 1e9;
}

}  // namespace

void section::threads(const Paths&) {
  const auto allocator = make_allocator();
  for (const int count : {1, 8}) {
    emit({{"threads", count}, {"calls_per_second", calls_per_second(*allocator, count)}});
    driver::synchronize();
    allocator->empty();
  }
}
