// The imaginary node that both stand-in libraries describe. Its state is a folder, which every
// process of a test shares.
//
// An allocation or a context is a file named KIND-GPU-PID-SERIAL, as large as the memory it takes.
// A lock on its open file description lasts exactly as long as any descriptor or mapping does, in
// any process, which is also how long the driver keeps memory.
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_GPUS 8

static long setting(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text ? atol(text) : otherwise;
}

static int gpu_count(void) { return setting("STAND_IN_GPUS", 2); }
static size_t gpu_memory(void) { return setting("STAND_IN_MIB", 256) << 20; }
static int open_folder(void) { return open(getenv("STAND_IN_FOLDER"), O_RDONLY | O_CLOEXEC); }

static void gpu_name(int gpu, char name[41]) {
  char digit = 'a' + gpu;
  strcpy(name, "GPU-00000000-0000-0000-0000-000000000000");
  name[4] = name[39] = digit;
}

// Like /dev/nvidiaN, which the driver and NVML open as they start. An open GPU cannot be reset.
static int open_gpu(int gpu) {
  char name[16];
  snprintf(name, sizeof name, "nvidia%d", gpu);
  int folder = open_folder(), file = openat(folder, name, O_CREAT | O_RDONLY | O_CLOEXEC, 0666);
  return close(folder), file;
}

// A call stalls while the folder has a file of its name, and says so with another file.
static void stall(const char *call) {
  char stalled[64];
  int folder = open_folder();
  snprintf(stalled, sizeof stalled, "%s.stalled", call);
  if (!faccessat(folder, call, F_OK, 0)) close(openat(folder, stalled, O_CREAT | O_WRONLY, 0666));
  while (!faccessat(folder, call, F_OK, 0)) usleep(2000);
  close(folder);
}

struct context_owner {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance, compute_instance;
};

// The bytes in use on a GPU. Lists up to `room` of its contexts, and counts them all. The caller
// has locked `folder`.
static size_t survey(int folder, int gpu, struct context_owner *owners, unsigned room,
                     unsigned *contexts) {
  size_t used = 0;
  unsigned found = 0;
  DIR *listing = fdopendir(openat(folder, ".", O_RDONLY | O_CLOEXEC));
  for (struct dirent *entry; (entry = readdir(listing));) {
    char kind[16];
    int on, pid;
    struct stat status;
    if (sscanf(entry->d_name, "%15[a-z]-%d-%d", kind, &on, &pid) != 3 || on != gpu) continue;
    int file = openat(folder, entry->d_name, O_RDONLY | O_CLOEXEC);
    if (!flock(file, LOCK_EX | LOCK_NB)) {
      unlinkat(folder, entry->d_name, 0);
    } else if (!fstat(file, &status)) {
      used += status.st_size;
      if (!strcmp(kind, "context") && found++ < room)
        owners[found - 1] = (struct context_owner){pid, status.st_size, -1, -1};
    }
    close(file);
  }
  closedir(listing);
  if (contexts) *contexts = found;
  return used;
}
