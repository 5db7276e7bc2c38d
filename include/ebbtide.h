/* Draft: to be replaced by the generated header, with the same declarations. */
#ifndef EBBTIDE_H
#define EBBTIDE_H
#include <stddef.h>
#include <stdint.h>
typedef int32_t ebbtide_status;
#define EBBTIDE_OK 0
#define EBBTIDE_OUT_OF_MEMORY 1
#define EBBTIDE_INVALID_ARGUMENT 2
#define EBBTIDE_NO_DRIVER 3
#define EBBTIDE_DRIVER_ERROR 4
#define EBBTIDE_UNAVAILABLE 5
#define EBBTIDE_INTERNAL_ERROR 6
typedef struct ebbtide_stats {
  uint64_t live_bytes;      /* as requested; pooled and forwarded */
  uint64_t pending_bytes;
  uint64_t cached_bytes;
  uint64_t stranded_bytes;
  uint64_t held_bytes;      /* the four above together */
  uint64_t forwarded_bytes; /* the part of live_bytes that the driver serves itself */
  uint64_t peak_live_bytes;
  uint64_t peak_held_bytes;
  uint64_t driver_calls;    /* create, map, set access, unmap, release */
} ebbtide_stats;
#ifdef __cplusplus
extern "C" {
#endif
/* Stream-ordered, like cudaMallocAsync. A null stream is the current context's legacy stream. 0 bytes gives NULL. */
ebbtide_status ebbtide_alloc(void **pointer, size_t bytes, void *stream);
ebbtide_status ebbtide_free(void *pointer, void *stream);
/* Waits (at most 5 s) for pending frees, and releases every free page on every card. released_bytes may be NULL. */
ebbtide_status ebbtide_trim(uint64_t *released_bytes);
ebbtide_status ebbtide_get_stats(int card, ebbtide_stats *stats, size_t stats_size);
const char *ebbtide_last_error(void);
#ifdef __cplusplus
}
#endif
#endif
