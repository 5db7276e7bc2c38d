/* A pool of the program's own keeps what it has freed, and that counts against the limit. */
#include "requests.h"
#include "simulated.h"

static void counts_against_the_limit(void) {
  CUdeviceptr block;
  start();
  EXPECT(could_have(OWN_POOL, LIMIT_BYTES / 4 * 3));
  EXPECT_THAT(process_bytes(0), >, LIMIT_BYTES / 4 * 3);
  EXPECT(granted(PAGE, &block, LIMIT_BYTES / 2, NULL));
  EXPECT_THAT(process_bytes(0), <=, LIMIT_BYTES);
}

MAIN(SCENARIO(counts_against_the_limit))
