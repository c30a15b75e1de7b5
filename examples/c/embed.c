/* Runs MiniLM on MLX within memory budgets, and prints MLX's memory statistics.
 * docs/building.md has the command that compiles it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <onnxruntime/mlx_provider.h>
#include <onnxruntime_c_api.h>

enum { TOKENS = 4, INPUTS = 3 };

static const OrtApi* ort;

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(EXIT_FAILURE);
}

static void check(OrtStatus* status) {
  if (status) fail(ort->GetErrorMessage(status));
}

static const OrtEpDevice* find_device(const OrtEnv* env) {
  const OrtEpDevice* const* devices;
  size_t count;
  check(ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; i++) {
    if (strcmp(ort->EpDevice_EpName(devices[i]), ORT_MLX_EP_NAME) == 0) return devices[i];
  }
  fail("the provider offers no device");
  return NULL;
}

static OrtSession* open_session(OrtEnv* env, const char* model) {
  const char* budgets[] = {ORT_MLX_OPTION_MEMORY_LIMIT_BYTES, ORT_MLX_OPTION_CACHE_LIMIT_BYTES};
  const char* bytes[] = {"268435456", "33554432"};
  const OrtEpDevice* device = find_device(env);
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateSessionOptions(&options));
  /* Fail, rather than leave any node to the CPU provider. */
  check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &device, 1, budgets, bytes, 2));
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

static void embed(OrtSession* session) {
  const char* input_names[INPUTS] = {"input_ids", "attention_mask", "token_type_ids"};
  /* The first row is "hello world" in MiniLM's vocabulary. */
  int64_t rows[INPUTS][TOKENS] = {{101, 7592, 2088, 102}, {1, 1, 1, 1}, {0, 0, 0, 0}};
  const int64_t shape[] = {1, TOKENS};
  OrtMemoryInfo* memory;
  OrtValue* inputs[INPUTS];
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
  for (size_t i = 0; i < INPUTS; i++) {
    check(ort->CreateTensorWithDataAsOrtValue(memory, rows[i], sizeof rows[i], shape, 2,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &inputs[i]));
  }

  const char* output_name = "last_hidden_state";
  OrtValue* output = NULL;
  void* data;
  check(ort->Run(session, NULL, input_names, (const OrtValue* const*)inputs, INPUTS, &output_name, 1, &output));
  check(ort->GetTensorMutableData(output, &data));
  const float* values = data;
  printf("first values: %f %f %f\n", values[0], values[1], values[2]);

  ort->ReleaseValue(output);
  for (size_t i = 0; i < INPUTS; i++) ort->ReleaseValue(inputs[i]);
  ort->ReleaseMemoryInfo(memory);
}

static void print_memory(void) {
  OrtMlxMemoryStats stats;
  if (OrtMlxGetMemoryStats(&stats) != 0) fail("MLX is not available");
  printf("active bytes: %" PRIu64 "\n", stats.active_bytes);
  printf("peak bytes: %" PRIu64 "\n", stats.peak_bytes);
  printf("cache bytes: %" PRIu64 "\n", stats.cache_bytes);
  if (stats.memory_limit.is_set) printf("memory limit: %" PRIu64 "\n", stats.memory_limit.bytes);
  if (stats.cache_limit.is_set) printf("cache limit: %" PRIu64 "\n", stats.cache_limit.bytes);
}

int main(int argc, char** argv) {
  if (argc != 3) fail("usage: embed ABSOLUTE_PROVIDER_LIBRARY MINILM_MODEL");
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) fail("ONNX Runtime is older than its headers");

  OrtEnv* env;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "embed", &env));
  check(ort->RegisterExecutionProviderLibrary(env, ORT_MLX_EP_NAME, argv[1]));
  OrtSession* session = open_session(env, argv[2]);
  embed(session);
  print_memory();

  ort->ReleaseSession(session);
  check(ort->UnregisterExecutionProviderLibrary(env, ORT_MLX_EP_NAME));
  ort->ReleaseEnv(env);
  return EXIT_SUCCESS;
}
