/* ebbtide: GPU memory that comes back. Link with -lebbtide. Any thread may make any call.
 * Generated from crates/preload/src/api/abi.rs: edit that file, not this one. */

#ifndef EBBTIDE_H
#define EBBTIDE_H

#include <stddef.h>
#include <stdint.h>

/**
 * A limit that binds nothing.
 */
#define EBBTIDE_NO_LIMIT UINT64_MAX

/**
 * `EBBTIDE_OK`, or why a call failed. Later versions may add codes.
 */
typedef int32_t ebbtide_status;

/**
 * One card's account. Later versions only append fields.
 */
typedef struct ebbtide_stats {
  /**
   * Allocated and not yet freed, as asked for.
   */
  uint64_t live_bytes;
  /**
   * Freed, but the GPU may still be using it.
   */
  uint64_t pending_bytes;
  /**
   * Free, and kept for reuse.
   */
  uint64_t cached_bytes;
  /**
   * Free, but on a page that a live block pins.
   */
  uint64_t stranded_bytes;
  /**
   * Taken from the driver: the four above together.
   */
  uint64_t held_bytes;
  /**
   * The part of `live_bytes` that the driver serves itself.
   */
  uint64_t forwarded_bytes;
  /**
   * The most that was ever live.
   */
  uint64_t peak_live_bytes;
  /**
   * The most that was ever held.
   */
  uint64_t peak_held_bytes;
  /**
   * Calls made to create, map, give access to, unmap or release pages.
   */
  uint64_t driver_calls;
  /**
   * Live in host memory, and part of no figure above.
   */
  uint64_t spilled_bytes;
  /**
   * What the driver has taken for the process beyond `held_bytes`, as last measured.
   */
  uint64_t context_bytes;
  /**
   * The most that held and context may be together, or all ones where there is no limit.
   */
  uint64_t limit_bytes;
  /**
   * Host memory that the whole process has pinned, as the hooks see it. It is part of no figure above.
   */
  uint64_t pinned_bytes;
  /**
   * The most that host pages ever held for blocks.
   */
  uint64_t peak_spilled_bytes;
  /**
   * Copied from the card to the host, to make room.
   */
  uint64_t moved_out_bytes;
  /**
   * Copied from the host back to the card.
   */
  uint64_t moved_back_bytes;
  /**
   * Stranded memory that compaction has freed.
   */
  uint64_t compacted_bytes;
  /**
   * How long the program's GPU work was held up while pages moved.
   */
  uint64_t moving_ns;
  /**
   * How much more of the card, or of its limit, the program needed at most to spill nothing.
   */
  uint64_t shortfall_bytes;
} ebbtide_stats;

/**
 * The call succeeded.
 */
#define EBBTIDE_OK 0

/**
 * The request does not fit, even with all free memory reclaimed.
 */
#define EBBTIDE_OUT_OF_MEMORY 1

/**
 * An argument is wrong: a null output, a foreign or freed pointer, a card that is not there.
 */
#define EBBTIDE_INVALID_ARGUMENT 2

/**
 * There is no NVIDIA driver.
 */
#define EBBTIDE_NO_DRIVER 3

/**
 * The driver refused, or the calling thread has no context.
 */
#define EBBTIDE_DRIVER_ERROR 4

/**
 * The call cannot be made now: during a capture, or in a fork of a process that used the GPU.
 */
#define EBBTIDE_UNAVAILABLE 5

/**
 * A bug in ebbtide.
 */
#define EBBTIDE_INTERNAL_ERROR 6

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Allocates `bytes` in `stream`'s order, on that stream's card, as `cudaMallocAsync` does.
 *
 * `stream` is a `CUstream` or `cudaStream_t`. NULL is the current context's legacy default stream.
 * `*pointer` is a multiple of 256. It is NULL if `bytes` is 0, and after a failure.
 *
 * # Safety
 * `pointer` must be NULL or writable, and `stream` NULL or alive.
 */
ebbtide_status ebbtide_alloc(void **pointer, size_t bytes, void *stream);

/**
 * Frees a block in `stream`'s order, as `cudaFreeAsync` does. NULL is no block, and no error.
 *
 * Work already queued on `stream` may still use the block. Work on other streams must be ordered
 * before the free. During a capture, only a block allocated in a capture can be freed.
 *
 * # Safety
 * `stream` must be NULL or alive.
 */
ebbtide_status ebbtide_free(void *pointer, void *stream);

/**
 * Gives every free page on every card back to the driver, after waiting at most five seconds for
 * the GPU to finish with them. `released_bytes` may be NULL.
 *
 * # Safety
 * `released_bytes` must be NULL or writable.
 */
ebbtide_status ebbtide_trim(uint64_t *released_bytes);

/**
 * Reads the account of the card with this CUDA ordinal. Pass `sizeof *stats` as `stats_size`, so
 * that the program works with versions whose structure is longer. Unknown fields read as 0.
 *
 * # Safety
 * `stats` must be NULL, or writable for `stats_size` bytes.
 */
ebbtide_status ebbtide_get_stats(int card, struct ebbtide_stats *stats, size_t stats_size);

/**
 * Sets the most that the process may have on a card, its context included. A `card` of -1 is every
 * card, and `EBBTIDE_NO_LIMIT` lifts the limit. Live memory past it stays, and free pages go back.
 *
 * For a temporary limit, read `limit_bytes` first, and set it again afterwards.
 */
ebbtide_status ebbtide_set_limit(int card, uint64_t bytes);

/**
 * Sets `*fits` to 1 if a block of `bytes` would fit on a card now, within the limit and counting
 * cached memory as free, and else to 0. It reserves nothing.
 *
 * # Safety
 * `fits` must be NULL or writable.
 */
ebbtide_status ebbtide_fits(int card, uint64_t bytes, int *fits);

/**
 * Sets `*bytes` to the size of the largest block that `ebbtide_fits` would accept on a card now.
 *
 * # Safety
 * `bytes` must be NULL or writable.
 */
ebbtide_status ebbtide_available(int card, uint64_t *bytes);

/**
 * Puts a label into the recording, so that `ebbtide report` can say what grew between two marks.
 * Without `--record` it does nothing. It needs no driver.
 *
 * # Safety
 * `label` must be NULL or a C string.
 */
ebbtide_status ebbtide_mark(const char *label);

/**
 * The message of the calling thread's last failed call, or "" if none has failed. Never NULL. It
 * stays valid until that thread's next failure.
 */
const char *ebbtide_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* EBBTIDE_H */
