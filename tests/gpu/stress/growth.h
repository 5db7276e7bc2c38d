/* What the process holds between rounds, and whether that grows. */
#pragma once

#include <dirent.h>

#include "../../programs/common.h"
#include "tap.h"

static struct tap_counts *tapped;

#ifdef TAP_PATH
/* Hands libebbtide.so the tap when it opens the driver, by its name or by its path. */
void *dlopen(const char *name, int flags) {
  void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
  Dl_info caller;
  bool is_driver = name && (strstr(name, "libcuda.so") || strstr(name, "libebbtide_sim.so"));
  if (!is_driver || !dladdr(__builtin_return_address(0), &caller) ||
      !strstr(caller.dli_fname, "libebbtide.so"))
    return real(name, flags);
  void *tap = real(TAP_PATH, RTLD_NOW | RTLD_LOCAL);
  if (!tap) FAIL("%s", dlerror());
  tapped = dlsym(tap, "tap_counts");
  return tap;
}
#endif

static long long status_figure(const char *key) {
  FILE *status = fopen("/proc/self/status", "r");
  EXPECT(status);
  long long figure = -1;
  for (char line[256]; fgets(line, sizeof line, status);)
    if (!strncmp(line, key, strlen(key))) figure = atoll(line + strlen(key));
  fclose(status);
  EXPECT_THAT(figure, >=, 0);
  return figure;
}

static long long open_descriptors(void) {
  DIR *folder = opendir("/proc/self/fd");
  EXPECT(folder);
  long long count = 0;
  for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
  closedir(folder);
  return count;
}

#define MOST_ROUNDS 60

struct gauge {
  const char *name;
  long long allowance, readings[MOST_ROUNDS];
};

static struct gauge gauges[8];

/* `span_bytes` is the distance between the ends of the large blocks of the round. It goes by chance,
 * where addresses that were never used again would add up to many times `room_bytes` a round.
 * A move that is under way may have reserved `scratch_bytes` of addresses. */
static void read_gauges(int round, long long span_bytes, long long room_bytes,
                        long long scratch_bytes) {
  struct {
    const char *name;
    long long allowance, reading;
  } now[COUNT(gauges)] = {
      {"host_bytes", 8 * MiB, status_figure("RssAnon:") * KiB},
      {"host_address_bytes", 256 * MiB + scratch_bytes, status_figure("VmSize:") * KiB},
      {"reserved_bytes", scratch_bytes, tapped ? tapped->reserved_bytes : 0},
      {"span_bytes", 8 * room_bytes, tapped ? span_bytes : 0},
      /* The lanes of threads that have ended are swept in batches. */
      {"events", 64, tapped ? tapped->events : 0},
      {"descriptors", 1, open_descriptors()},
      {"threads", 4, status_figure("Threads:")},
      {"context_bytes", FEW_PAGES, managed() ? stats().context_bytes : 0},
  };
  printf("round %d:", round);
  for (size_t i = 0; i < COUNT(gauges); i++) {
    gauges[i].name = now[i].name;
    gauges[i].allowance = now[i].allowance;
    gauges[i].readings[round] = now[i].reading;
    printf(" %s=%lld", now[i].name, now[i].reading);
  }
  puts("");
}

/* A figure has grown if all of its last third lies above all of its first, past the allowance. */
static bool report_growth(int rounds) {
  bool grown = false;
  for (struct gauge *gauge = gauges; gauge < gauges + COUNT(gauges); gauge++) {
    long long early = gauge->readings[0], late = gauge->readings[rounds - 1];
    for (int i = 1; i < rounds / 3; i++) {
      if (gauge->readings[i] > early) early = gauge->readings[i];
      if (gauge->readings[rounds - 1 - i] < late) late = gauge->readings[rounds - 1 - i];
    }
    if (late <= early + gauge->allowance) continue;
    fprintf(stderr, "growth in %s: from %lld to %lld\n", gauge->name, early, late);
    grown = true;
  }
  return grown;
}
