/* A C host: host LIBRARY MODEL MICROSECONDS. The model takes rows of 64 floats.
 * With 0 it loads, runs and unloads the provider twice. Otherwise it exits after that long, with
 * four threads still running sessions. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "onnxruntime/mlx_provider.h"
#include "onnxruntime_c_api.h"

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (status) {
    fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    _exit(1);
  }
}

static OrtSession* open_session(OrtEnv* env, const char* model, const char* device) {
  const OrtEpDevice* const* devices;
  size_t count;
  check(ort->GetEpDevices(env, &devices, &count));
  while (strcmp(ort->EpDevice_EpName(*devices), ORT_MLX_EP_NAME) != 0) {
    devices++;
  }
  OrtSessionOptions* options;
  OrtSession* session;
  const char* key = ORT_MLX_OPTION_DEVICE;
  check(ort->CreateSessionOptions(&options));
  check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, devices, 1, &key, &device, 1));
  check(ort->CreateSession(env, model, options, &session));
  ort->ReleaseSessionOptions(options);
  return session;
}

/* Runs `rows` rows of ones, which the model fails on unless 64 divides their number. */
static OrtStatus* run(OrtSession* session, int64_t rows) {
  const int64_t shape[] = {rows, 64};
  const char *input_name = "x", *output_name = "y";
  float* data = malloc(sizeof(float) * rows * 64);
  for (int index = 0; index < rows * 64; index++) {
    data[index] = 1;
  }
  OrtMemoryInfo* memory;
  OrtValue *input, *output = NULL;
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
  check(ort->CreateTensorWithDataAsOrtValue(
      memory, data, sizeof(float) * rows * 64, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  OrtStatus* status = ort->Run(session, NULL, &input_name, (const OrtValue* const*)&input, 1, &output_name, 1, &output);
  if (!status) {
    float* result;
    check(ort->GetTensorMutableData(output, (void**)&result));
    if (result[0] != 64) {
      _exit(2);
    }
  }
  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  ort->ReleaseMemoryInfo(memory);
  free(data);
  return status;
}

static void* keep_running(void* session) {
  while (!run(session, 512)) {
  }
  return NULL;
}

int main(int argc, char** argv) {
  if (argc != 4) {
    return 3;
  }
  const char* devices[] = {"cpu", "cpu_as_gpu"};
  OrtEnv* env;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "host", &env));
  if (atoi(argv[3]) > 0) {
    check(ort->RegisterExecutionProviderLibrary(env, "mlx", argv[1]));
    for (int index = 0; index < 4; index++) {
      pthread_t thread;
      OrtSession* session = open_session(env, argv[2], devices[index % 2]);
      check(run(session, 512));
      pthread_create(&thread, NULL, keep_running, session);
    }
    usleep(atoi(argv[3]));
    return 0;
  }
  for (int round = 0; round < 2; round++) {
    check(ort->RegisterExecutionProviderLibrary(env, "mlx", argv[1]));
    OrtSession* session = open_session(env, argv[2], devices[round]);
    OrtStatus* failure = run(session, 3);
    if (!failure) {
      return 4;
    }
    ort->ReleaseStatus(failure);
    for (int repeat = 0; repeat < 3; repeat++) {
      check(run(session, 64));
      check(run(session, 512));
    }
    ort->ReleaseSession(session);
    check(ort->UnregisterExecutionProviderLibrary(env, "mlx"));
  }
  ort->ReleaseEnv(env);
  return 0;
}
