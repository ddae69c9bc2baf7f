// The stand-in runtime, on top of the stand-in driver. It is preloaded, so that torch calls it in
// place of libcudart. A function that is missing here goes to the real one, which then fails.
#include "driver.h"

#include <driver_types.h>

static __thread int last_error, launches, launches_allowed;
static void *primary[MAX_GPUS];

static int noted(int error) { return error && error != NOT_READY ? last_error = error : error; }
static int here(void) { return current() < 0 ? 0 : current(); }

#define CHECK(call) TRY(noted(call))
#define STARTED CHECK(cuInit(0)); ENTER
// As in CUDA 12 and later, choosing a device makes its context, and so does any call that needs one.
#define WITH_CONTEXT CHECK(cudaSetDevice(here())); ENTER; CHECK(faulted ? ILLEGAL_ADDRESS : 0)
#define IGNORED(name) int name() { return SUCCESS; }

// Errors and devices

int cudaGetLastError(void) {
  int error = last_error;
  return last_error = SUCCESS, error;
}

int cudaPeekAtLastError(void) { return last_error; }
int cudaDriverGetVersion(int *version) { return *version = 13000, SUCCESS; }
int cudaGetDevice(int *device) { STARTED; return *device = here(), SUCCESS; }
int cudaGetDeviceCount(int *count) { *count = 0; STARTED; return *count = devices, SUCCESS; }

int cudaSetDevice(int device) {
  STARTED;
  CHECK(device < 0 || device >= devices ? INVALID_DEVICE : SUCCESS);
  void *context = primary[device];
  if (!context) CHECK(cuDevicePrimaryCtxRetain(&context, device));
  return cuCtxSetCurrent(primary[device] = context);
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  STARTED;
  *properties = (struct cudaDeviceProp){
      .name = "Stand-in", .major = 9, .totalGlobalMem = gpu_memory(), .multiProcessorCount = 8,
      .warpSize = 32, .sharedMemPerBlock = 48 << 10, .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {0x7fffffff, 0xffff, 0xffff}};
  return noted(cuDeviceGetUuid((unsigned char *)&properties->uuid, device));
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  if (attribute == cudaDevAttrComputeCapabilityMajor) return *value = 9, SUCCESS;
  return *value = attribute != cudaDevAttrComputeCapabilityMinor, SUCCESS;
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  STARTED;
  return noted(cuDeviceCanAccessPeer(can, device, peer));
}

int cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  WITH_CONTEXT;
  CHECK(are_peers(visible[here()], visible[peer]) ? SUCCESS : INVALID_DEVICE);
  return peer_enabled[here()][peer] = 1, SUCCESS;
}

static int lacking(void) { return NOT_SUPPORTED; }

// torch asks for its whole table at once, and insists on every entry.
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *found) {
  cuGetProcAddress_v2(name, function, version, 0, NULL);
  if (!*function) *function = lacking;
  if (found) *found = cudaDriverEntryPointSuccess;
  return SUCCESS;
}

// GPU memory

static int map_as_allocation(char **start, struct slot *handle) {
  CHECK(cuMemAddressReserve(start, handle->size, 0, NULL, 0));
  CHECK(cuMemMap(*start, handle->size, 0, handle, 0));
  struct slot *range = find(MAPPED, *start);
  return range->allocation = handle, range->access[here()] = READ_WRITE, SUCCESS;
}

static struct slot *allocation_at(char *address) {
  struct slot *range = find(MAPPED, address);
  return range ? range->allocation : NULL;
}

int cudaMalloc(char **start, size_t size) {
  WITH_CONTEXT;
  struct slot *handle;
  struct properties properties = {PINNED, POSIX_DESCRIPTOR, {ON_DEVICE, here()}};
  CHECK(cuMemCreate(&handle, size + -size % GRANULE, &properties, 0));
  return map_as_allocation(start, handle);
}

int cudaFree(char *start) {
  WITH_CONTEXT;
  REQUIRE(start, SUCCESS);
  struct slot *handle = allocation_at(start);
  CHECK(handle ? cuCtxSynchronize() : INVALID_VALUE);
  finish(NULL);
  CHECK(cuMemUnmap(start, handle->size) ?: cuMemAddressFree(start, handle->size));
  return cuMemRelease(handle);
}

int cudaMemGetInfo(size_t *free, size_t *total) { WITH_CONTEXT; return cuMemGetInfo(free, total); }

// torch's other allocator. This pool keeps nothing for later.
int cudaMallocAsync(char **start, size_t size) { return cudaMalloc(start, size); }
int cudaFreeAsync(char *start) { return cudaFree(start); }
int cudaDeviceGetDefaultMemPool(void **pool) { return *pool = primary, SUCCESS; }
IGNORED(cudaMemPoolSetAttribute)
IGNORED(cudaMemPoolTrimTo)

// Only for what cudaMalloc gave, and only while its process lives.
int cudaIpcGetMemHandle(cudaIpcMemHandle_t *exported, char *start) {
  WITH_CONTEXT;
  struct slot *handle = allocation_at(start);
  CHECK(handle ? SUCCESS : INVALID_VALUE);
  *exported = (cudaIpcMemHandle_t){0};
  return sprintf(exported->reserved, "/proc/%d/fd/%d", getpid(), handle->file), SUCCESS;
}

int cudaIpcOpenMemHandle(char **start, cudaIpcMemHandle_t exported) {
  WITH_CONTEXT;
  struct slot *handle;
  int file = open(exported.reserved, O_RDWR | O_CLOEXEC);
  int error = cuMemImportFromShareableHandle(&handle, file, POSIX_DESCRIPTOR);
  close(file);
  return noted(error) ?: map_as_allocation(start, handle);
}

int cudaIpcCloseMemHandle(char *start) { return cudaFree(start); }

// Pinned memory

int cudaHostRegister(char *start, size_t size) {
  WITH_CONTEXT;
  return noted(cuMemHostRegister(start, size, 1));
}

int cudaHostUnregister(char *start) { WITH_CONTEXT; return noted(cuMemHostUnregister(start)); }

int cudaHostAlloc(char **start, size_t size) {
  *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return cudaHostRegister(*start, size);
}

int cudaFreeHost(char *start) {
  WITH_CONTEXT;
  size_t size = find(REGISTERED, start)->size;
  finish(NULL);
  return cudaHostUnregister(start) ?: munmap(start, size);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *address) {
  STARTED;
  struct slot *range = find(MAPPED, address);
  *attributes = (struct cudaPointerAttributes){cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
  if (find(REGISTERED, address))
    *attributes = (struct cudaPointerAttributes){cudaMemoryTypeHost, 0, address, address};
  for (int device = 0; range && device < devices; device++)
    if (visible[device] == range->gpu)
      *attributes = (struct cudaPointerAttributes){cudaMemoryTypeDevice, device, address};
  return SUCCESS;
}

// Copies

int cudaMemcpyAsync(char *to, char *from, size_t size, enum cudaMemcpyKind kind, void *stream) {
  WITH_CONTEXT;
  int to_gpu = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  int from_gpu = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  int wrong = (to_gpu && !find(MAPPED, to)) || (from_gpu && !find(MAPPED, from));
  return noted(size && wrong ? INVALID_VALUE : copy(to, from, size, stream));
}

int cudaMemcpy(char *to, char *from, size_t size, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, NULL) ?: noted(cuStreamSynchronize(NULL));
}

int cudaMemcpyPeerAsync(char *to, int to_device, char *from, int from_device, size_t size,
                        void *stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

int cudaMemsetAsync(char *start, int value, size_t size, void *stream) {
  WITH_CONTEXT;
  return size ? noted(cuMemsetD8Async(start, value, size, stream)) : SUCCESS;
}

// Streams and events

int cudaDeviceSynchronize(void) { WITH_CONTEXT; return noted(cuCtxSynchronize()); }
int cudaStreamSynchronize(void *stream) { WITH_CONTEXT; return noted(cuStreamSynchronize(stream)); }
int cudaStreamQuery(void *stream) { WITH_CONTEXT; return poll_mark(stream_or_default(stream)); }
int cudaStreamCreate(void **stream) { WITH_CONTEXT; return *stream = new_mark(1), SUCCESS; }
int cudaStreamCreateWithFlags(void **stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreate(stream); }
int cudaStreamDestroy(void *stream) { STARTED; return drop_mark(stream), SUCCESS; }

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  WITH_CONTEXT;
  return *lowest = 0, *highest = -1, SUCCESS;
}

int cudaEventCreate(void **event) { WITH_CONTEXT; return *event = new_mark(0), SUCCESS; }
int cudaEventCreateWithFlags(void **event) { return cudaEventCreate(event); }
int cudaEventDestroy(void *event) { STARTED; return drop_mark(event), SUCCESS; }
int cudaEventQuery(void *event) { STARTED; return poll_mark(event); }
int cudaEventSynchronize(void *event) { STARTED; return finish(event), SUCCESS; }
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 1, SUCCESS; }

int cudaEventRecord(void *event, void *stream) {
  WITH_CONTEXT;
  return order(event, stream_or_default(stream), 1), SUCCESS;
}

int cudaEventRecordWithFlags(void *event, void *stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(void *stream, void *event) {
  WITH_CONTEXT;
  return order(stream_or_default(stream), event, 0), SUCCESS;
}

// Another process cannot wait for this one's work, so an event is over once it is exported.
int cudaIpcGetEventHandle(cudaIpcEventHandle_t *exported, void *event) {
  return *exported = (cudaIpcEventHandle_t){0}, cudaEventSynchronize(event);
}

int cudaIpcOpenEventHandle(void **event) { return cudaEventCreate(event); }

// Graphs. A capture runs nothing and can be ruined. It records nothing either, so there is no replay.

int cudaStreamBeginCapture(void *stream) {
  WITH_CONTEXT;
  return captured = stream_or_default(stream), capture_ruined = 0, SUCCESS;
}

int cudaStreamEndCapture(void *stream, void **graph) {
  *graph = captured, captured = NULL;
  return noted(capture_ruined ? CAPTURE_INVALIDATED : SUCCESS);
}

int cudaStreamIsCapturing(void *stream, enum cudaStreamCaptureStatus *status) {
  int active = captured && stream == captured;
  return *status = active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, SUCCESS;
}

int cudaStreamGetCaptureInfo(void *stream, enum cudaStreamCaptureStatus *status,
                             unsigned long long *id, void **graph) {
  if (id) *id = 1;
  if (graph) *graph = captured;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { return *count = 1, SUCCESS; }
int cudaGraphInstantiateWithFlags(void **runnable, void *graph) { return *runnable = graph, SUCCESS; }
int cudaGraphLaunch() { return noted(NOT_SUPPORTED); }
IGNORED(cudaGraphDestroy)
IGNORED(cudaGraphExecDestroy)
IGNORED(cudaThreadExchangeStreamCaptureMode)

// Kernels. None can run, so a launch fails unless kernels.py has said that it will do the work.

int cudaLaunchKernel() {
  WITH_CONTEXT;
  return launches++, noted(launches_allowed ? SUCCESS : NOT_SUPPORTED);
}

int cudaLaunchKernelExC() { return cudaLaunchKernel(); }
int __cudaLaunchKernel() { return cudaLaunchKernel(); }
void *__cudaRegisterFatBinary() { return primary; }
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaUnregisterFatBinary)
IGNORED(__cudaRegisterFunction)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaGetKernel)
IGNORED(__cudaPushCallConfiguration)
IGNORED(__cudaPopCallConfiguration)

// Adds `change` to this thread's reasons to allow launches. Returns how many it has made since it
// last asked.
int stand_in_allow_launches(int change) {
  int made = launches;
  return launches = 0, launches_allowed += change, made;
}
