/* As much of the CUDA runtime as PyTorch needs, on top of the driver. The real one cannot start on
 * the simulated card. Kernels do nothing, so only copies and memsets move data. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MOST_CARDS 16

static __thread int last_error;
static CUcontext primaries[MOST_CARDS];

/* The runtime's codes are the driver's, as far as PyTorch tells them apart. */
static int noted(int result) {
  if (result && result != CUDA_ERROR_NOT_READY) last_error = result;
  return result;
}

static int primary(int card, CUcontext *context) {
  int count = 0, result = cuInit(0) ?: cuDeviceGetCount(&count);
  if (result || card < 0 || card >= count) return result ?: CUDA_ERROR_INVALID_DEVICE;
  if (!primaries[card] && (result = cuDevicePrimaryCtxRetain(&primaries[card], card))) return result;
  *context = primaries[card];
  return 0;
}

int cudaSetDevice(int card) {
  CUcontext context;
  return noted(primary(card, &context) ?: cuCtxSetCurrent(context));
}

/* Like the real one, it gives a thread a context only when a call needs one. */
static int bound(void) {
  CUcontext context = NULL;
  cuCtxGetCurrent(&context);
  return context ? 0 : cudaSetDevice(0);
}

#define CALL(name, parameters, call) \
  int name parameters { return noted(bound() ?: (call)); }
#define QUERY(name, parameters, call) \
  int name parameters { return noted(cuInit(0) ?: (call)); }
#define NOTHING(name) \
  int name(void) { return 0; }

int cudaGetDevice(int *card) {
  if (cuCtxGetDevice(card)) *card = 0;
  return 0;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = 0;
  return error;
}

const char *cudaGetErrorString(int error) {
  const char *text = "unknown error";
  cuGetErrorString(error, &text);
  return text;
}

const char *cudaGetErrorName(int error) {
  return error == CUDA_ERROR_OUT_OF_MEMORY ? "cudaErrorMemoryAllocation" : cudaGetErrorString(error);
}

int cudaGetDeviceProperties(void *out, int card) {
  /* The fields that the runtimes of CUDA 12 and 13 have at the same offsets. */
  struct {
    char name[256], uuid[32];
    size_t total_bytes, shared_bytes;
    int registers, warp;
    size_t pitch;
    int threads, block[3], grid[3], padding;
    size_t constant_bytes;
    int major, minor, rest[160];
  } it = {"Simulated GPU", "", 0, 48 << 10, 65536, 32, 1 << 30, 1024, {1024, 1024, 64},
          {INT32_MAX, 65535, 65535}, 0, 65536, 8, 0};
  for (int i = 0; i < 160; i++) it.rest[i] = 1024;
  int result = cuInit(0) ?: cuDeviceTotalMem(&it.total_bytes, card);
  memcpy(out, &it, sizeof it);
  return noted(result);
}

int cudaGetDeviceProperties_v2(void *out, int card) { return cudaGetDeviceProperties(out, card); }

int cudaPointerGetAttributes(void *out, CUdeviceptr address) {
  struct {
    int type, card;
  } *attributes = out;
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void *values[] = {&attributes->type, &attributes->card};
  return noted(bound() ?: cuPointerGetAttributes(2, asked, values, address));
}

int cudaDeviceEnablePeerAccess(int card, unsigned flags) {
  CUcontext peer;
  return noted(bound() ?: primary(card, &peer) ?: cuCtxEnablePeerAccess(peer, flags));
}

int cudaMemcpyPeerAsync(CUdeviceptr to, int to_card, CUdeviceptr from, int from_card, size_t bytes,
                        CUstream stream) {
  CUcontext target, source;
  return noted(bound() ?: primary(to_card, &target) ?: primary(from_card, &source)
                       ?: cuMemcpyPeerAsync(to, target, from, source, bytes, stream));
}

/* PyTorch insists on finding many calls that these tests never make. */
static int unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
                                     unsigned long long flags, int *status) {
  if (cuGetProcAddress(name, out, version, flags, NULL) || !*out) *out = unsupported;
  if (status) *status = 0;
  return 0;
}

int cudaGetDriverEntryPoint(const char *name, void **out, unsigned long long flags, int *status) {
  return cudaGetDriverEntryPointByVersion(name, out, 12000, flags, status);
}

static int capture_info(CUstream stream, void *status, void *id, void *graph, size_t *count) {
  if (count) *count = 0;
  return noted(bound() ?: cuStreamGetCaptureInfo(stream, status, id, graph, NULL, NULL, NULL));
}

int cudaStreamGetCaptureInfo(CUstream stream, void *status, void *id, void *graph, void *nodes,
                             void *edges, size_t *count) {
  return capture_info(stream, status, id, graph, count);
}

int cudaStreamGetCaptureInfo_v2(CUstream stream, void *status, void *id, void *graph, void *nodes,
                                size_t *count) {
  return capture_info(stream, status, id, graph, count);
}

/* Looked up at the call, since a driver may lack them. */
#define DRIVER(name, ...) ((int (*)())dlsym(RTLD_DEFAULT, #name))(__VA_ARGS__)

/* A simulated event cannot be shared, so the sender waits for it, and the receiver gets a new one. */
int cudaIpcGetEventHandle(CUipcEventHandle *handle, CUevent event) {
  memset(handle, 1, sizeof *handle);
  return noted(cuEventSynchronize(event));
}

CALL(cudaIpcOpenEventHandle, (CUevent *out), cuEventCreate(out, CU_EVENT_DISABLE_TIMING))
CALL(cudaIpcGetMemHandle, (CUipcMemHandle *out, CUdeviceptr at), cuIpcGetMemHandle(out, at))
CALL(cudaIpcOpenMemHandle, (CUdeviceptr *out, CUipcMemHandle handle, unsigned flags),
     DRIVER(cuIpcOpenMemHandle_v2, out, handle, flags))
CALL(cudaIpcCloseMemHandle, (CUdeviceptr at), DRIVER(cuIpcCloseMemHandle, at))

QUERY(cudaGetDeviceCount, (int *out), cuDeviceGetCount(out))
QUERY(cudaDriverGetVersion, (int *out), cuDriverGetVersion(out))
QUERY(cudaRuntimeGetVersion, (int *out), cuDriverGetVersion(out))
QUERY(cudaDeviceGetAttribute, (int *out, int which, int card), cuDeviceGetAttribute(out, which, card))
QUERY(cudaDeviceGetPCIBusId, (char *out, int bytes, int card), cuDeviceGetPCIBusId(out, bytes, card))
QUERY(cudaDeviceCanAccessPeer, (int *out, int card, int peer),
      getenv("NO_PEER_ACCESS") ? *out = 0 : cuDeviceCanAccessPeer(out, card, peer))
QUERY(cudaDeviceGetDefaultMemPool, (void *out, int card), cuDeviceGetDefaultMemPool(out, card))
QUERY(cudaThreadExchangeStreamCaptureMode, (void *mode), cuThreadExchangeStreamCaptureMode(mode))
CALL(cudaDeviceSynchronize, (void), cuCtxSynchronize())
CALL(cudaDeviceGetStreamPriorityRange, (int *least, int *most), (*least = 0, *most = -3, 0))

CALL(cudaMalloc, (CUdeviceptr *out, size_t bytes), cuMemAlloc(out, bytes))
CALL(cudaFree, (CUdeviceptr at), at ? cuMemFree(at) : 0)
CALL(cudaMallocAsync, (CUdeviceptr *out, size_t bytes, CUstream on), cuMemAllocAsync(out, bytes, on))
CALL(cudaFreeAsync, (CUdeviceptr at, CUstream on), cuMemFreeAsync(at, on))
CALL(cudaMemPoolGetAttribute, (void *pool, int which, void *out), cuMemPoolGetAttribute(pool, which, out))
CALL(cudaMemPoolSetAttribute, (void *pool, int which, void *to), cuMemPoolSetAttribute(pool, which, to))
CALL(cudaMemPoolTrimTo, (void *pool, size_t bytes), cuMemPoolTrimTo(pool, bytes))
CALL(cudaMemGetInfo, (size_t *free_bytes, size_t *total), cuMemGetInfo(free_bytes, total))
CALL(cudaHostAlloc, (void **out, size_t bytes, unsigned flags), cuMemHostAlloc(out, bytes, flags))
CALL(cudaFreeHost, (void *at), cuMemFreeHost(at))
CALL(cudaHostRegister, (void *at, size_t bytes, unsigned flags), cuMemHostRegister(at, bytes, flags))
CALL(cudaHostUnregister, (void *at), cuMemHostUnregister(at))
CALL(cudaMemcpy, (CUdeviceptr to, CUdeviceptr from, size_t bytes), cuMemcpy(to, from, bytes))
CALL(cudaMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, int kind, CUstream on),
     cuMemcpyAsync(to, from, bytes, on))
CALL(cudaMemsetAsync, (CUdeviceptr at, int value, size_t bytes, CUstream on),
     cuMemsetD8Async(at, value, bytes, on))

CALL(cudaStreamCreateWithPriority, (CUstream *out, unsigned flags), cuStreamCreate(out, flags))
CALL(cudaStreamCreateWithFlags, (CUstream *out, unsigned flags), cuStreamCreate(out, flags))
CALL(cudaStreamDestroy, (CUstream on), cuStreamDestroy(on))
CALL(cudaStreamGetPriority, (CUstream on, int *out), cuStreamGetPriority(on, out))
CALL(cudaStreamQuery, (CUstream on), cuStreamQuery(on))
CALL(cudaStreamSynchronize, (CUstream on), cuStreamSynchronize(on))
CALL(cudaStreamWaitEvent, (CUstream on, CUevent event), cuStreamWaitEvent(on, event, 0))
CALL(cudaLaunchHostFunc, (CUstream on, CUhostFn run, void *data), cuLaunchHostFunc(on, run, data))
CALL(cudaEventCreateWithFlags, (CUevent *out, unsigned flags),
     cuEventCreate(out, flags & ~CU_EVENT_INTERPROCESS))
CALL(cudaEventDestroy, (CUevent event), cuEventDestroy(event))
CALL(cudaEventQuery, (CUevent event), cuEventQuery(event))
CALL(cudaEventRecord, (CUevent event, CUstream on), cuEventRecord(event, on))
CALL(cudaEventRecordWithFlags, (CUevent event, CUstream on), cuEventRecord(event, on))
CALL(cudaEventSynchronize, (CUevent event), cuEventSynchronize(event))

CALL(cudaStreamIsCapturing, (CUstream on, void *out), cuStreamIsCapturing(on, out))
CALL(cudaStreamBeginCapture, (CUstream on, int mode), cuStreamBeginCapture(on, mode))
CALL(cudaStreamEndCapture, (CUstream on, CUgraph *out), cuStreamEndCapture(on, out))
CALL(cudaGraphGetNodes, (CUgraph graph, void *out, size_t *count), cuGraphGetNodes(graph, out, count))
CALL(cudaGraphInstantiateWithFlags, (CUgraphExec *out, CUgraph graph),
     cuGraphInstantiateWithFlags(out, graph, 0))
CALL(cudaGraphLaunch, (CUgraphExec graph, CUstream on), cuGraphLaunch(graph, on))
CALL(cudaGraphDestroy, (CUgraph graph), cuGraphDestroy(graph))
CALL(cudaGraphExecDestroy, (CUgraphExec graph), cuGraphExecDestroy(graph))

CALL(cudaLaunchKernel, (void), 0)
CALL(cudaLaunchKernelExC, (void), 0)
CALL(__cudaLaunchKernel, (void), 0)
NOTHING(__cudaGetKernel)
NOTHING(__cudaPushCallConfiguration)
NOTHING(__cudaPopCallConfiguration)
NOTHING(__cudaRegisterFatBinary)
NOTHING(__cudaRegisterFatBinaryEnd)
NOTHING(__cudaRegisterFunction)
NOTHING(__cudaRegisterVar)
NOTHING(__cudaUnregisterFatBinary)
