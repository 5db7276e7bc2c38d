/* Calls ebbtide.h where the driver cannot be loaded. */
#include "common.h"

static void every_call_says_so(void) {
  void *block;
  ebbtide_stats figures;
  EXPECT_THAT(ebbtide_alloc(&block, MiB, NULL), ==, EBBTIDE_NO_DRIVER);
  EXPECT(strstr(ebbtide_last_error(), "libcuda.so.1"));
  EXPECT_THAT(ebbtide_get_stats(0, &figures, sizeof figures), ==, EBBTIDE_NO_DRIVER);
  EXPECT(ebbtide_free(&figures, NULL) != EBBTIDE_OK);
}

MAIN(SCENARIO(every_call_says_so))
