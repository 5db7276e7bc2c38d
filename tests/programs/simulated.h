/* The simulated card's own figures, which no hook changes, and its planned failures. */
#pragma once

#include "common.h"

CUresult ebbtide_sim_usage(int card, uint64_t *process, uint64_t *used, uint64_t *total);
CUresult ebbtide_sim_process(int card, size_t nth, unsigned *pid, uint64_t *bytes);
CUresult ebbtide_sim_take_unseen(int card, uint64_t bytes);
void ebbtide_sim_fail(const char *name, uint64_t nth, CUresult code);
void ebbtide_sim_before(const char *name, void (*action)(void));
bool ebbtide_sim_is_on_host(CUdeviceptr address);
size_t ebbtide_sim_clear_failures(void);
bool ebbtide_sim_last_failed(const char *name);
uint64_t ebbtide_sim_calls(const char *name);

/* The limit that those figures are held against. The test repeats --limit in this variable. */
#define LIMIT_BYTES (atoll(getenv("LIMIT_MIB")) * MiB)

/* What the process has of a card, its context included. */
static inline uint64_t process_bytes(int card) {
  uint64_t bytes;
  CHECK(ebbtide_sim_usage(card, &bytes, NULL, NULL));
  return bytes;
}
