/* Makes a large card small: takes all but some MiB of it, until its standard input closes. */
#include "common.h"

static void leave(void) {
  start();
  size_t left = strtoull(arguments[0], NULL, 10) * MiB;
  if (card_bytes > left) alloc_plain(card_bytes - left);
  puts("ready");
  fflush(stdout);
  while (getchar() != EOF) continue;
}

MAIN(SCENARIO(leave))
