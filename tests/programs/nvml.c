/* A libnvidia-ml.so.1 for the simulated card.
 *
 * NVML_SEES says what it lists: `process`, `card` (no process, as in a container), `no_figure`
 * (processes without their memory, as under WSL), `graphics` (each process as a graphics one),
 * `both` (each as both kinds), `no_card` or `no_driver`.
 * NVML_PIDS, such as `7:9001,8:9002`, lists some processes under other ids, as a host knows those of
 * a container. NVML_RESERVED_MIB is what the driver keeps of each card for itself.
 * NVML_DRIVER is the driver's version. It hangs while the file NVML_HANGS_WHILE exists. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int ebbtide_sim_usage(int card, uint64_t *process, uint64_t *used, uint64_t *total);
int ebbtide_sim_process(int card, size_t nth, unsigned *pid, uint64_t *bytes);

enum { SUCCESS, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, UNKNOWN = 999 };
#define NOT_AVAILABLE UINT64_MAX

/* A simulated card's UUID is "ebbtide-sim-car" and its number. A handle is the number plus 1. */
#define UUID_PREFIX "GPU-65626274-6964-652d-7369-6d2d636172"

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

/* The real one opens its control device as it starts, and a card's when first asked about it. */
static void keep_open(int *device_file) {
  if (*device_file < 0) *device_file = open("/dev/null", O_RDWR | O_CLOEXEC);
}

int nvmlInit_v2(void) {
  static int control = -1;
  keep_open(&control);
  return sees("no_driver") ? DRIVER_NOT_LOADED : SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return SUCCESS; }

static const char *driver(void) { return getenv("NVML_DRIVER") ?: "580.65.06"; }

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
  snprintf(version, length, "%s", driver());
  return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  for (*count = 0; !sees("no_card") && !ebbtide_sim_usage(*count, NULL, NULL, NULL);) ++*count;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
  while (!access(getenv("NVML_HANGS_WHILE") ?: "", F_OK)) usleep(10000);
  *device = index + 1;
  return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *device) {
  if (strncmp(uuid, UUID_PREFIX, strlen(UUID_PREFIX))) return NOT_FOUND;
  *device = strtoul(uuid + strlen(UUID_PREFIX), NULL, 16) + 1;
  return SUCCESS;
}

int nvmlDeviceGetUUID(uintptr_t device, char *uuid, unsigned length) {
  snprintf(uuid, length, UUID_PREFIX "%02x", (unsigned)device - 1);
  return SUCCESS;
}

int nvmlDeviceGetName(uintptr_t device, char *name, unsigned length) {
  snprintf(name, length, "Simulated GPU");
  return SUCCESS;
}

int nvmlDeviceGetMinorNumber(uintptr_t device, unsigned *minor) {
  *minor = device - 1;
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(uintptr_t device, struct memory_v2 *memory) {
  static int card = -1;
  keep_open(&card);
  if (ebbtide_sim_usage(device - 1, NULL, &memory->used, &memory->total)) return UNKNOWN;
  memory->free = memory->total - memory->used;
  memory->reserved = strtoull(getenv("NVML_RESERVED_MIB") ?: "0", NULL, 10) << 20;
  memory->total += memory->reserved;
  return SUCCESS;
}

/* The first version counts what is reserved as used. */
int nvmlDeviceGetMemoryInfo(uintptr_t device, struct memory *memory) {
  struct memory_v2 v2 = {0};
  int status = nvmlDeviceGetMemoryInfo_v2(device, &v2);
  *memory = (struct memory){v2.total, v2.free, v2.used + v2.reserved};
  return status;
}

static unsigned listed_pid(unsigned pid) {
  unsigned from, to;
  for (const char *pair = getenv("NVML_PIDS"); pair; pair = strchr(pair + 1, ','))
    if (sscanf(pair + (*pair == ','), "%u:%u", &from, &to) == 2 && from == pid) return to;
  return pid;
}

static int list(uintptr_t device, int shown, unsigned *count, char *entries, size_t entry_bytes) {
  unsigned room = *count, pid;
  uint64_t used;
  for (*count = 0; shown && !ebbtide_sim_process(device - 1, *count, &pid, &used); ++*count)
    if (*count < room)
      *(struct process *)(entries + *count * entry_bytes) =
          (struct process){listed_pid(pid), sees("no_figure") ? NOT_AVAILABLE : used};
  return room < *count ? INSUFFICIENT_SIZE : SUCCESS;
}

static int computes(void) { return !sees("card") && !sees("graphics"); }
static int draws(void) { return sees("graphics") || sees("both"); }

/* This driver's entries have one more field. */
static size_t v3_bytes(void) {
  return sizeof(struct process) + (strcmp(driver(), "535.54.03") ? 0 : sizeof(uint64_t));
}

int nvmlDeviceGetComputeRunningProcesses_v2(uintptr_t device, unsigned *count, void *entries) {
  return list(device, computes(), count, entries, sizeof(struct process));
}

int nvmlDeviceGetGraphicsRunningProcesses_v2(uintptr_t device, unsigned *count, void *entries) {
  return list(device, draws(), count, entries, sizeof(struct process));
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t device, unsigned *count, void *entries) {
  return list(device, computes(), count, entries, v3_bytes());
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(uintptr_t device, unsigned *count, void *entries) {
  return list(device, draws(), count, entries, v3_bytes());
}

/* PyTorch lists the card's processes in its out-of-memory error, and insists on finding the rest. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, uintptr_t *device) {
  *device = 1;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(uintptr_t device, unsigned *count, void *entries) {
  return list(device, 0, count, entries, 0);
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
  *version = 13000;
  return SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return UNKNOWN; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return UNKNOWN; }
