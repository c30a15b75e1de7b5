/* The MLX execution provider for ONNX Runtime 1.27 or later.
 *
 * Load libonnxruntime_mlx_ep with OrtApi::RegisterExecutionProviderLibrary, pick the OrtEpDevice
 * whose name is ORT_MLX_EP_NAME, and pass it to SessionOptionsAppendExecutionProvider_V2.
 */
#ifndef ORT_MLX_PROVIDER_H
#define ORT_MLX_PROVIDER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ORT_MLX_EP_NAME "MLXExecutionProvider"

/* Provider options. With ORT_MLX_CONFIG_PREFIX in front, each is also a session config key. */
#define ORT_MLX_CONFIG_PREFIX "ep.mlx."
#define ORT_MLX_OPTION_WIRED_LIMIT_BYTES "wired_limit_bytes"
#define ORT_MLX_OPTION_CACHE_LIMIT_BYTES "cache_limit_bytes"
#define ORT_MLX_OPTION_MEMORY_LIMIT_BYTES "memory_limit_bytes"
#define ORT_MLX_OPTION_DEVICE "device"
#define ORT_MLX_OPTION_COMPILE "compile"
#define ORT_MLX_OPTION_CLAIM "claim"
#define ORT_MLX_OPTION_PRECISION "precision"
#define ORT_MLX_OPTION_EXCLUDE "exclude"
#define ORT_MLX_OPTION_WEIGHTS "weights"
#define ORT_MLX_OPTION_TRACE "trace"
#define ORT_MLX_OPTION_VERBOSE "verbose"
#define ORT_MLX_OPTION_CLAIM_DEBUG "claim_debug"

/* The functions below cover the whole process, work from any thread, and never wait for a run.
 * Those that return int give 0 on success. */

typedef struct OrtMlxBudget {
  bool is_set;
  uint64_t bytes;
} OrtMlxBudget;

typedef struct OrtMlxMemoryStats {
  uint64_t active_bytes; /* in use by weights and runs */
  uint64_t peak_bytes;   /* the most that was active since the last reset */
  uint64_t cache_bytes;  /* freed, and kept for reuse */
  OrtMlxBudget wired_limit;
  OrtMlxBudget cache_limit;
  OrtMlxBudget memory_limit;
} OrtMlxMemoryStats;

int OrtMlxGetMemoryStats(OrtMlxMemoryStats* stats);
int OrtMlxResetPeakMemory(void);

/* The caller's own memory that runs in progress use in place. The statistics above leave it out. */
int OrtMlxGetBorrowedBytes(uint64_t* bytes);

/* Running totals of the work handed to MLX. Writes the name and value of the counter at `index`,
 * and fails past the last one. */
int OrtMlxGetCounter(uint64_t index, const char** name, uint64_t* value);

/* Fails if a session would refuse this provider option's name or spelling, and then writes the reason
 * to `message`, cut to `capacity` bytes with its NUL. It does not start MLX. */
int OrtMlxCheckOption(const char* name, const char* value, char* message, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
