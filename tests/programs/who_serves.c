/* Prints who served a stream-ordered request and a plain one: the "pool", the driver with ebbtide
 * counting ("counted"), or the driver with ebbtide absent or blind ("unseen"). */
#include "common.h"

#define BYTES (4 * MiB)

static ebbtide_stats stats_or_zeros(void) {
  ebbtide_stats figures, zeros = {0};
  __typeof__(&ebbtide_get_stats) get = FIND(RTLD_DEFAULT, ebbtide_get_stats);
  return get && get(0, &figures, sizeof figures) == EBBTIDE_OK ? figures : zeros;
}

static const char *server_of(CUdeviceptr block) {
  stamp(block, BYTES, 1, NULL);
  expect_stamp(block, BYTES, 1, NULL);
  ebbtide_stats figures = stats_or_zeros();
  if (!figures.live_bytes) return "unseen";
  EXPECT_THAT(figures.live_bytes, ==, BYTES);
  return figures.forwarded_bytes == BYTES ? "counted" : "pool";
}

static void report(void) {
  if (given("announce")) fputs("no CUDA call yet\n", stderr);
  start();
  CUdeviceptr block = alloc(BYTES, NULL);
  const char *ordered = server_of(block);
  CHECK(cuMemFreeAsync(block, NULL));
  block = alloc_plain(BYTES);
  const char *plain = server_of(block);
  CHECK(cuMemFree(block));
  EXPECT_THAT(stats_or_zeros().live_bytes, ==, 0);
  printf("stream-ordered: %s, plain: %s\n", ordered, plain);
}

MAIN(SCENARIO(report))
