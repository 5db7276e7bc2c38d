// The cost of a call among a thousand live blocks, and among a million.
#include <array>

#include "allocator.hpp"
#include "output.hpp"
#include "sections.hpp"
#include "sizes.hpp"
#include "timer.hpp"

namespace {

constexpr std::size_t working_set_blocks = 1'000;
constexpr std::size_t batch_blocks = 100;
constexpr std::size_t warm_batches = 200, timed_batches = 1'000;
constexpr double fill_limit_ms = 6'000, phase_limit_ms = 500;

struct Cost {
  double median_ns;
  double mean_ns;
  std::size_t calls;
};

class Heap {
 public:
  explicit Heap(Allocator& allocator) : allocator_(allocator) {}

  void grow_to(std::size_t count) {
    const Ticks deadline = now() + from_ms(fill_limit_ms);
    while (blocks_.size() < count) {
      if (now() > deadline) {
        throw std::runtime_error("timed out at " + std::to_string(blocks_.size()) + " blocks");
      }
      const std::size_t bytes = next_size();
      blocks_.push_back({allocator_.allocate(bytes, nullptr), bytes});
    }
  }

  // Victims are drawn from `candidates` blocks, spread evenly over the live ones.
  Cost churn(std::size_t candidates) {
    std::vector<std::size_t> indices(candidates);
    for (std::size_t i = 0; i < candidates; ++i) indices[i] = i * blocks_.size() / candidates;
    run(indices, warm_batches);
    const std::vector<Ticks> batches = run(indices, timed_batches);
    constexpr std::size_t calls = 2 * batch_blocks;
    return {quantile_ns(batches, 0.5) / calls, mean_ns(batches) / calls, batches.size() * calls};
  }

 private:
  std::size_t next_size() { return log_uniform(random_, 256, 4 * KiB); }

  std::vector<Ticks> run(std::vector<std::size_t>& indices, std::size_t most_batches) {
    std::vector<Ticks> batches;
    const Ticks deadline = now() + from_ms(phase_limit_ms);
    do {
      batches.push_back(replace_batch(indices));
    } while (batches.size() < most_batches && now() < deadline);
    return batches;
  }

  // Victims are gathered before the clock starts, so only the allocator's cache misses count.
  Ticks replace_batch(std::vector<std::size_t>& indices) {
    std::array<Block, batch_blocks> victims, successors;
    for (std::size_t i = 0; i < batch_blocks; ++i) {
      std::swap(indices[i], indices[i + random_() % (indices.size() - i)]);
      victims[i] = blocks_[indices[i]];
      successors[i] = {nullptr, next_size()};
    }
    const Ticks ticks = ticks_of([&] {
      for (std::size_t i = 0; i < batch_blocks; ++i) {
        allocator_.free(victims[i].pointer, victims[i].bytes, nullptr);
        successors[i].pointer = allocator_.allocate(successors[i].bytes, nullptr);
      }
    });
    for (std::size_t i = 0; i < batch_blocks; ++i) blocks_[indices[i]] = successors[i];
    return ticks;
  }

  Allocator& allocator_;
  Random random_{1};
  std::vector<Block> blocks_;
};

}  // namespace

void section::scaling(const Paths&) {
  const auto allocator = make_allocator();
  Heap heap(*allocator);
  for (const std::size_t live_blocks : {1'000, 1'000'000}) {
    heap.grow_to(live_blocks);
    const Cost working_set = heap.churn(working_set_blocks), any = heap.churn(live_blocks);
    emit({
        {"live_blocks", live_blocks},
        {"working_set_ns", working_set.median_ns},
        {"working_set_mean_ns", working_set.mean_ns},
        {"working_set_calls", working_set.calls},
        {"any_block_ns", any.median_ns},
        {"any_block_mean_ns", any.mean_ns},
        {"any_block_calls", any.calls},
    });
  }
}
