/* Takes ebbtide's hook off a driver function, so that its calls skip the launch gate with no switch in
 * the product. No other thread may be calling the function. */
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include "../../programs/common.h"

/* A hook changes no more than this, at the function's start. */
#define HOOK_BYTES 8

static void read_from_its_file(const char *code, char original[HOOK_BYTES]) {
  FILE *maps = fopen("/proc/self/maps", "r");
  char line[4200], path[4096];
  for (size_t first, end, offset, at = (size_t)code; fgets(line, sizeof line, maps);) {
    if (sscanf(line, "%zx-%zx %*s %zx %*s %*s %4095[^\n]", &first, &end, &offset, path) != 4 ||
        at < first || at >= end)
      continue;
    int file = open(path, O_RDONLY);
    EXPECT(pread(file, original, HOOK_BYTES, at - first + offset) == HOOK_BYTES);
    CHECK(close(file) | fclose(maps));
    return;
  }
  FAIL("no file is mapped at %p", code);
}

static void unhook(void *function) {
  char original[HOOK_BYTES];
  read_from_its_file(function, original);
  EXPECT(memcmp(function, original, HOOK_BYTES));
  void *page = (void *)((size_t)function & -(size_t)getpagesize());
  CHECK(mprotect(page, getpagesize(), PROT_READ | PROT_WRITE | PROT_EXEC));
  memcpy(function, original, HOOK_BYTES);
}
