// The stand-in driver: devices and contexts.
#include "driver.h"

#include <dlfcn.h>

#define CONTEXT_BYTES (8ul << 20)

static struct context { int users, file; } contexts[MAX_GPUS];
static __thread struct context *stack[16];
static __thread int depth;

int visible[MAX_GPUS], devices;
pid_t started_in;
pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

void misuse(const char *what) {
  fprintf(stderr, "stand-in libcuda: %s\n", what);
  abort();
}

void unlock(int *unused) { pthread_mutex_unlock(&lock); }

int are_peers(int gpu, int other) { return gpu == other || !setting("STAND_IN_NO_PEERS", 0); }

// The device of this thread's context, or -1.
int current(void) { return depth && stack[depth - 1]->users ? stack[depth - 1] - contexts : -1; }

// Returns a file that holds `size` bytes of the GPU, or -1 if it is full.
int take(const char *kind, int gpu, size_t size) {
  static int serial;
  char name[64];
  int file = -1, folder = open_folder();
  flock(folder, LOCK_EX);
  if (size <= gpu_memory() - survey(folder, gpu, NULL, 0, NULL)) {
    snprintf(name, sizeof name, "%s-%d-%d-%d", kind, gpu, getpid(), serial++);
    file = openat(folder, name, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0644);
    if (file < 0 || flock(file, LOCK_SH) || ftruncate(file, size)) misuse("cannot make a file");
  }
  flock(folder, LOCK_UN);
  close(folder);
  return file;
}

int cuInit(unsigned flags) {
  REQUIRE(!flags, INVALID_VALUE);
  if (started_in) return started_in == getpid() ? SUCCESS : NOT_INITIALIZED;
  REQUIRE(getenv("STAND_IN_FOLDER"), NO_DEVICE);
  stall("cuInit");
  // While the folder has this file, and then for the life of a process that has met it.
  static int not_ready;
  int folder = open_folder();
  not_ready |= !faccessat(folder, "no-fabric-manager", F_OK, 0);
  close(folder);
  REQUIRE(!not_ready, SYSTEM_NOT_READY);
  const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
  char *list = strdup(wanted ? wanted : "0,1,2,3,4,5,6,7"), *rest = list, name[41];
  devices = 0;
  // The list ends at its first entry that names no GPU.
  for (char *entry; (entry = strsep(&rest, ",")) && *entry && devices < MAX_GPUS;) {
    int gpu = 0;
    for (; gpu < gpu_count(); gpu++) {
      gpu_name(gpu, name);
      int is_uuid = !strncmp(entry, "GPU-", 4) || !strncmp(entry, "MIG-", 4);
      if (is_uuid ? !strncmp(entry + 4, name + 4, strlen(entry + 4)) : atoi(entry) == gpu) break;
    }
    if (gpu == gpu_count()) break;
    visible[devices++] = gpu;
  }
  free(list);
  REQUIRE(devices, NO_DEVICE);
  for (int device = 0; device < devices; device++) open_gpu(visible[device]);
  started_in = getpid();
  return SUCCESS;
}

int cuDriverGetVersion(int *version) {
  return *version = setting("STAND_IN_OLD_DRIVER", 0) ? 12020 : 13000, SUCCESS;
}

int cuDeviceGetCount(int *count) { ENTER; return *count = devices, SUCCESS; }
int cuDeviceGet(int *device, int at) { ENTER; DEVICE(at); return *device = at, SUCCESS; }
int cuDeviceTotalMem(size_t *size, int at) { ENTER; DEVICE(at); return *size = gpu_memory(), 0; }

int cuDeviceGetName(char *name, int room, int device) {
  ENTER; DEVICE(device);
  int folder = open_folder();
  int mig = setting("STAND_IN_MIG", 0) || !faccessat(folder, "mig-mode", F_OK, 0);
  snprintf(name, room, "Stand-in%s", mig ? " MIG 1g.5gb" : "");
  return close(folder), SUCCESS;
}

int cuDeviceGetUuid(unsigned char uuid[16], int device) {
  ENTER; DEVICE(device);
  memset(uuid, 0, 16);
  uuid[15] = 10 + visible[device];
  uuid[0] = uuid[15] << 4;
  return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  ENTER; DEVICE(device);
  if (attribute == 133) return *value = setting("STAND_IN_MPS", 0), SUCCESS;
  // Virtual memory, descriptors, RDMA, and pinning for reading only.
  int known = attribute == 102 || attribute == 103 || attribute == 110 || attribute == 113;
  REQUIRE(known && setting("STAND_IN_UNKNOWN_ATTRIBUTE", 0) != attribute, INVALID_VALUE);
  return *value = setting("STAND_IN_LACKS_ATTRIBUTE", 0) != attribute, SUCCESS;
}

int cuDeviceCanAccessPeer(int *can, int device, int peer) {
  ENTER; DEVICE(device); DEVICE(peer);
  return *can = device != peer && are_peers(visible[device], visible[peer]), SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  ENTER; DEVICE(device);
  return *flags = 0, *active = contexts[device].users > 0, SUCCESS;
}

// For tests of whole programs, whose processes have ended by the time that the test looks.
static void log_context(int gpu) {
  int folder = open_folder();
  int log = openat(folder, "contexts.log", O_CREAT | O_WRONLY | O_APPEND | O_CLOEXEC, 0666);
  dprintf(log, "%d %d\n", getpid(), gpu);
  close(log), close(folder);
}

int cuDevicePrimaryCtxRetain(void **retained, int device) {
  ENTER; DEVICE(device);
  struct context *context = *retained = &contexts[device];
  if (!context->users) context->file = take("context", visible[device], CONTEXT_BYTES);
  REQUIRE(context->file >= 0, OUT_OF_MEMORY);
  if (!context->users) log_context(visible[device]);
  return context->users++, SUCCESS;
}

int cuDevicePrimaryCtxRelease(int device) {
  ENTER; DEVICE(device);
  REQUIRE(contexts[device].users, INVALID_CONTEXT);
  if (!--contexts[device].users) close(contexts[device].file);
  return SUCCESS;
}

int cuCtxPushCurrent(struct context *context) {
  ENTER;
  REQUIRE(context >= contexts && context < contexts + devices && depth < 16, INVALID_CONTEXT);
  return stack[depth++] = context, SUCCESS;
}

int cuCtxPopCurrent(struct context **context) {
  ENTER;
  REQUIRE(depth, INVALID_CONTEXT);
  return *context = stack[--depth], SUCCESS;
}

int cuCtxGetCurrent(struct context **context) {
  return *context = depth ? stack[depth - 1] : NULL, SUCCESS;
}

int cuCtxSetCurrent(void *context) {
  if (depth) depth--;
  return context ? cuCtxPushCurrent(context) : SUCCESS;
}

int cuMemGetInfo(size_t *free, size_t *total) {
  ENTER; IN_CONTEXT;
  int folder = open_folder();
  flock(folder, LOCK_EX);
  *total = gpu_memory();
  *free = *total - survey(folder, visible[current()], NULL, 0, NULL);
  return close(folder);
}

int cuGetErrorString(int error, const char **text) {
  *text = error == OUT_OF_MEMORY     ? "out of memory"
          : error == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
          : error == INVALID_VALUE   ? "invalid argument"
          : error == NOT_SUPPORTED   ? "operation not supported by the stand-in"
                                     : "an error of the stand-in";
  return SUCCESS;
}

// The bindings ask for every function by its plain name and a version.
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *found) {
  Dl_info self;
  if (!strcmp(name, "cuGetProcAddress")) name = "cuGetProcAddress_v2";
  dladdr(&contexts, &self);
  *function = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
  if (setting("STAND_IN_OLD_DRIVER", 0) && !strcmp(name, "cuCtxRecordEvent")) *function = NULL;
  if (found) *found = !*function;
  return SUCCESS;
}
