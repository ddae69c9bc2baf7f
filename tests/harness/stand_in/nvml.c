// A stand-in for libnvidia-ml.so.1. Like the real one, it ignores CUDA_VISIBLE_DEVICES.
#include "node.h"

enum { SUCCESS, UNINITIALIZED, NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9 };

struct memory {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

static int started, opened[MAX_GPUS];

static size_t look(long handle, struct context_owner *owners, unsigned room, unsigned *contexts) {
  int folder = open_folder();
  flock(folder, LOCK_EX);
  size_t used = survey(folder, handle - 1, owners, room, contexts);
  close(folder);
  return used;
}

int nvmlInitWithFlags(unsigned flags) {
  if (flags || setting("STAND_IN_NO_NVML", 0)) return DRIVER_NOT_LOADED;
  for (int gpu = 0; !started && gpu < gpu_count(); gpu++) opened[gpu] = open_gpu(gpu);
  return started++, SUCCESS;
}

int nvmlShutdown(void) {
  if (!started) return UNINITIALIZED;
  for (int gpu = 0; started == 1 && gpu < gpu_count(); gpu++) close(opened[gpu]);
  return started--, SUCCESS;
}

int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = gpu_count(), SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
  if (!started) return UNINITIALIZED;
  stall("nvmlDeviceGetHandleByUUID");
  for (int gpu = 0; gpu < gpu_count(); gpu++) {
    char name[41];
    gpu_name(gpu, name);
    if (!strcmp(name, uuid)) return *handle = gpu + 1, SUCCESS;
  }
  return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo_v2(long handle, struct memory *memory) {
  size_t used = look(handle, NULL, 0, NULL);
  *memory = (struct memory){memory->version, gpu_memory(), 0, gpu_memory() - used, used};
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count,
                                            struct context_owner *owners) {
  unsigned room = *count;
  look(handle, owners, room, count);
  if (*count > room) return INSUFFICIENT_SIZE;
  for (unsigned i = 0; i < *count && setting("STAND_IN_NO_PROCESS_MEMORY", 0); i++)
    owners[i].memory = -1;
  return SUCCESS;
}

// torch insists on these when a GPU is full, to say in its error who else is using it.
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, long *handle) { return *handle = 1, SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned *count) { return *count = 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_FOUND; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_FOUND; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13000, SUCCESS; }
