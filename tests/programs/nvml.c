/* A libnvidia-ml.so.1 for the simulated card. NVML_SEES says what it lists: `process`, `card` (no
 * process, as in a container) or `no_figure` (the process without its memory, as under WSL). */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int ebbtide_sim_usage(int card, uint64_t *process, uint64_t *used, uint64_t *total);

enum { SUCCESS, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, UNKNOWN = 999 };
#define NOT_AVAILABLE UINT64_MAX

struct memory {
  uint64_t total, free, used;
};
struct memory_v2 {
  unsigned version;
  uint64_t total, reserved, free, used;
};
struct process {
  unsigned pid;
  uint64_t used;
  unsigned gpu_instance, compute_instance;
};

static int sees(const char *what) { return !strcmp(getenv("NVML_SEES") ?: "process", what); }

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

/* A simulated card's UUID is "ebbtide-sim-car" and its ordinal. A handle is the ordinal plus 1. */
int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *device) {
  static const char prefix[] = "GPU-65626274-6964-652d-7369-6d2d636172";
  if (strncmp(uuid, prefix, strlen(prefix))) return NOT_FOUND;
  *device = strtoul(uuid + strlen(prefix), NULL, 16) + 1;
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(uintptr_t device, struct memory *memory) {
  if (ebbtide_sim_usage(device - 1, NULL, &memory->used, &memory->total)) return UNKNOWN;
  memory->free = memory->total - memory->used;
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(uintptr_t device, struct memory_v2 *memory) {
  struct memory old = {0};
  int status = nvmlDeviceGetMemoryInfo(device, &old);
  *memory = (struct memory_v2){memory->version, old.total, 0, old.free, old.used};
  return status;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t device, unsigned *count,
                                            struct process *processes) {
  uint64_t used;
  if (ebbtide_sim_usage(device - 1, &used, NULL, NULL)) return UNKNOWN;
  unsigned room = *count;
  *count = used > 0 && !sees("card");
  if (room < *count) return INSUFFICIENT_SIZE;
  if (*count) *processes = (struct process){getpid(), sees("process") ? used : NOT_AVAILABLE};
  return SUCCESS;
}
