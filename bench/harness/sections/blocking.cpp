// The longest call while another stream, which has frees pending, runs a long kernel.
#include "allocator.hpp"
#include "driver.hpp"
#include "output.hpp"
#include "sections.hpp"
#include "sizes.hpp"
#include "timer.hpp"

namespace {

constexpr std::uint64_t kernel_ns = 1'000'000'000;
constexpr int rounds = 8, blocks_per_round = 32;

constexpr char spin_ptx[] = R"(
.version 6.3
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 duration_ns) {
  .reg .u64 %end, %time;
  .reg .pred %early;
  ld.param.u64 %end, [duration_ns];
  mov.u64 %time, %globaltimer;
  add.u64 %end, %end, %time;
again:
  mov.u64 %time, %globaltimer;
  setp.lt.u64 %early, %time, %end;
  @%early bra again;
  ret;
}
)";

CUfunction load_spin_kernel() {
  CUmodule module;
  DRIVER_CALL(cuModuleLoadData, &module, spin_ptx);
  CUfunction kernel;
  DRIVER_CALL(cuModuleGetFunction, &kernel, module, "spin");
  return kernel;
}

void launch(CUfunction kernel, CUstream stream, std::uint64_t duration_ns) {
  void* arguments[] = {&duration_ns};
  DRIVER_CALL(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
}

}  // namespace

void section::blocking(const Paths&) {
  const CUstream busy = driver::new_stream(), other = driver::new_stream();
  const CUfunction kernel = load_spin_kernel();
  launch(kernel, busy, 0);
  driver::synchronize();

  const auto allocator = make_allocator();
  Random random(1);
  std::vector<Ticks> calls;
  const auto allocate = [&](std::size_t most_bytes, CUstream stream) {
    Block block{nullptr, log_uniform(random, KiB, most_bytes)};
    calls.push_back(ticks_of([&] { block.pointer = allocator->allocate(block.bytes, stream); }));
    return block;
  };
  const auto free = [&](const Block& block, CUstream stream) {
    calls.push_back(ticks_of([&] { allocator->free(block.pointer, block.bytes, stream); }));
  };

  std::vector<Block> blocks;
  for (int i = 0; i < blocks_per_round; ++i) blocks.push_back(allocate(64 * MiB, busy));
  driver::synchronize();
  const std::uint64_t held_before_bytes = allocator->held().bytes;
  calls.clear();

  launch(kernel, busy, kernel_ns);
  for (const Block& block : blocks) free(block, busy);
  // Sizes rise while every other block stays live, so holes are left that later blocks outgrow.
  std::vector<Block> kept;
  for (int round = 1; round <= rounds; ++round) {
    blocks.clear();
    for (int i = 0; i < blocks_per_round; ++i) {
      (i % 2 ? kept : blocks).push_back(allocate(round * 32 * MiB, other));
    }
    for (const Block& block : blocks) free(block, other);
  }
  for (const Block& block : kept) free(block, other);
  const bool kernel_running = driver::is_busy(busy);

  // A call can return at once and still make its stream wait for the kernel.
  const Ticks patience = now() + from_ms(100);
  while (driver::is_busy(other) && now() < patience) continue;
  const bool stream_waited = driver::is_busy(other);

  emit({
      {"calls", calls.size()},
      {"longest_call_ms", quantile_ns(calls, 1.0) / 1e6},
      {"inside_ms", mean_ns(calls) * calls.size() / 1e6},
      {"kernel_running", kernel_running},
      {"stream_waited", stream_waited},
      {"grown_bytes", allocator->held().peak_bytes - held_before_bytes},
  });
  driver::synchronize();
}
