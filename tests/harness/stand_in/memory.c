// The stand-in driver: GPU memory, which is files of the node's folder, and pinned host memory.
#include "driver.h"

#define SLOTS 4096
#define ADDRESS_SPACE (1ul << 38)
#define EACH(s) for (struct slot *s = slots; s < slots + used; s++)

enum { PORTABLE = 1, READ_ONLY = 8 };

static struct slot slots[SLOTS];
static int used, grant_calls;
int peer_enabled[MAX_GPUS][MAX_GPUS];

static struct slot *add(struct slot added) {
  EACH(slot) if (!slot->kind) return *slot = added, slot;
  if (used == SLOTS) misuse("too many handles and ranges");
  return slots[used] = added, &slots[used++];
}

static struct slot *overlapping(int kind, const char *start, size_t size) {
  EACH(s) if (s->kind == kind && s->start < start + size && start < s->start + s->size) return s;
  return NULL;
}

struct slot *find(int kind, const char *address) { return overlapping(kind, address, 1); }

static struct slot *whole(int kind, char *start, size_t size) {
  struct slot *s = find(kind, start);
  return s && s->start == start && s->size == size ? s : NULL;
}

static void check_handle(struct slot *handle) {
  if (handle < slots || handle >= slots + SLOTS || handle->kind != HANDLE) misuse("bad handle");
}

// Where the host finds these bytes, if the current GPU has that right to all of them.
char *reach(const char *address, size_t size, int right) {
  struct slot *range = find(MAPPED, address) ?: find(REGISTERED, address);
  if (!range) return NULL;
  int rights = range->access[current()];
  // Enabling peer access covers what cudaMalloc gave, and nothing that was mapped by hand.
  for (int home = 0; range->allocation && home < devices; home++)
    if (peer_enabled[current()][home]) rights |= range->access[home];
  int allowed = (rights & right) == right && address + size <= range->start + range->size;
  return allowed ? range->bytes + (address - range->start) : NULL;
}

static int check_properties(const struct properties *p) {
  REQUIRE(p->type == PINNED && p->location.type == ON_DEVICE && !p->win32, INVALID_VALUE);
  DEVICE(p->location.id);
  return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t *size, const struct properties *p, int option) {
  ENTER;
  return *size = GRANULE, check_properties(p);
}

int cuMemCreate(struct slot **handle, size_t size, const struct properties *p, long flags) {
  stall("cuMemCreate");
  ENTER;
  REQUIRE(!check_properties(p), check_properties(p));
  REQUIRE(size && !(size % GRANULE) && !flags, INVALID_VALUE);
  if (p->rdma) {
    REQUIRE(!setting("STAND_IN_REFUSES_RDMA", 0), INVALID_DEVICE);
    int folder = open_folder();
    close(openat(folder, "rdma-capable", O_CREAT | O_WRONLY, 0666));
    close(folder);
  }
  int gpu = visible[p->location.id], file = take("memory", gpu, size);
  REQUIRE(file >= 0, OUT_OF_MEMORY);
  char *bytes = mmap(NULL, size, PROT_WRITE, MAP_SHARED, file, 0);
  munmap(memset(bytes, 0xA5, size), size);
  *handle = add((struct slot){HANDLE, .size = size, file, gpu, p->handle_types & POSIX_DESCRIPTOR});
  return SUCCESS;
}

int cuMemRelease(struct slot *handle) {
  ENTER;
  check_handle(handle);
  close(handle->file);
  return handle->kind = FREE, SUCCESS;
}

int cuMemExportToShareableHandle(int *descriptor, struct slot *handle, int type, long flags) {
  ENTER;
  check_handle(handle);
  REQUIRE(type == POSIX_DESCRIPTOR && handle->exportable && !flags, INVALID_VALUE);
  REQUIRE(setting("STAND_IN_CANNOT_EXPORT", -1) != handle->gpu, NOT_SUPPORTED);
  return *descriptor = dup(handle->file), SUCCESS;
}

int cuMemImportFromShareableHandle(struct slot **handle, long descriptor, int type) {
  stall("cuMemImportFromShareableHandle");
  ENTER;
  char link[64], path[4096] = "";
  struct stat status;
  int gpu, seen = 0;
  snprintf(link, sizeof link, "/proc/self/fd/%ld", descriptor);
  REQUIRE(type == POSIX_DESCRIPTOR && readlink(link, path, sizeof path - 1) > 0, INVALID_VALUE);
  REQUIRE(sscanf(basename(path), "memory-%d", &gpu) == 1 && !stat(link, &status), INVALID_VALUE);
  for (int device = 0; device < devices; device++) seen |= visible[device] == gpu;
  REQUIRE(seen, NOT_SUPPORTED);
  int file = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  return *handle = add((struct slot){HANDLE, .size = status.st_size, file, gpu}), SUCCESS;
}

// Like the driver, it leaves no gap between reservations.
int cuMemAddressReserve(char **start, size_t size, size_t alignment, char *hint, long flags) {
  ENTER;
  static char *space;
  REQUIRE(size && !(size % GRANULE) && !alignment && !hint && !flags, INVALID_VALUE);
  if (!space) space = mmap(NULL, ADDRESS_SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *start = space + -(size_t)space % GRANULE;
  for (struct slot *taken; (taken = overlapping(RESERVED, *start, size));)
    *start = taken->start + taken->size;
  REQUIRE(*start + size <= space + ADDRESS_SPACE, OUT_OF_MEMORY);
  return add((struct slot){RESERVED, *start, .size = size}), SUCCESS;
}

int cuMemAddressFree(char *start, size_t size) {
  ENTER;
  struct slot *range = whole(RESERVED, start, size);
  REQUIRE(range && !overlapping(MAPPED, start, size), INVALID_VALUE);
  return range->kind = FREE, SUCCESS;
}

int cuMemMap(char *start, size_t size, size_t offset, struct slot *handle, long flags) {
  ENTER;
  check_handle(handle);
  struct slot *reserved = find(RESERVED, start);
  REQUIRE(reserved && start + size <= reserved->start + reserved->size, INVALID_VALUE);
  REQUIRE(!((size_t)start % GRANULE) && !overlapping(MAPPED, start, size) && !flags, INVALID_VALUE);
  REQUIRE(!offset && size == handle->size, NOT_SUPPORTED);
  char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, handle->file, 0);
  return add((struct slot){MAPPED, start, bytes, size, .gpu = handle->gpu}), SUCCESS;
}

int cuMemSetAccess(char *start, size_t size, const struct access *grants, size_t count) {
  ENTER;
  struct slot *range = whole(MAPPED, start, size);
  REQUIRE(range && count, INVALID_VALUE);
  grant_calls++;
  for (const struct access *grant = grants; grant < grants + count; grant++) {
    int device = grant->location.id;
    DEVICE(device);
    REQUIRE(grant->location.type == ON_DEVICE, INVALID_VALUE);
    REQUIRE(grant->flags == READ || grant->flags == READ_WRITE, INVALID_VALUE);
    REQUIRE(are_peers(visible[device], range->gpu), INVALID_DEVICE);
    REQUIRE(setting("STAND_IN_REFUSES_ACCESS", -1) != visible[device], OUT_OF_MEMORY);
  }
  for (size_t i = 0; i < count; i++) range->access[grants[i].location.id] = grants[i].flags;
  return SUCCESS;
}

int cuMemUnmap(char *start, size_t size) {
  ENTER;
  struct slot *range = whole(MAPPED, start, size);
  REQUIRE(range, INVALID_VALUE);
  check_idle(range);
  return munmap(range->bytes, size), range->kind = FREE, SUCCESS;
}

// Linux pins only pages that will not be replaced, so it first copies a file's private ones.
// Returns whether the mapping at `start` may be written.
static int unshare_if_private(char *start, size_t size) {
  FILE *maps = fopen("/proc/self/maps", "re");
  char line[4096], rights[5] = "";
  for (size_t low, high, inode; fgets(line, sizeof line, maps);) {
    if (sscanf(line, "%lx-%lx %4s %*x %*s %lu", &low, &high, rights, &inode) != 4) continue;
    if ((size_t)start >= high) continue;
    if (inode && rights[3] == 'p') madvise(start, size, MADV_POPULATE_WRITE);
    break;
  }
  return fclose(maps), rights[1] == 'w';
}

int cuMemHostRegister(char *start, size_t size, unsigned flags) {
  ENTER; IN_CONTEXT; NO_CAPTURE;
  REQUIRE(size && (flags & ~READ_ONLY) == PORTABLE, INVALID_VALUE);
  REQUIRE(!(flags & READ_ONLY) || setting("STAND_IN_LACKS_ATTRIBUTE", 0) != 113, NOT_SUPPORTED);
  REQUIRE(!overlapping(REGISTERED, start, size), ALREADY_REGISTERED);
  // The driver's table of the pages must be under 2 GiB.
  REQUIRE(size < 512ul << 30, OUT_OF_MEMORY);
  size_t pinned = size;
  EACH(other) pinned += other->kind == REGISTERED ? other->size : 0;
  REQUIRE(pinned >> 20 <= setting("STAND_IN_PINNABLE_MIB", 1l << 40), OUT_OF_MEMORY);
  REQUIRE(unshare_if_private(start, size) || flags & READ_ONLY, INVALID_VALUE);
  REQUIRE(!madvise(start, size, MADV_DONTFORK), INVALID_VALUE);
  struct slot *range = add((struct slot){REGISTERED, start, start, size});
  for (int i = 0; i < devices; i++) range->access[i] = flags & READ_ONLY ? READ : READ_WRITE;
  return SUCCESS;
}

int cuMemHostUnregister(char *start) {
  ENTER; REQUIRE(current() >= 0, INVALID_CONTEXT); NO_CAPTURE;
  struct slot *range = find(REGISTERED, start);
  REQUIRE(range && range->start == start, NOT_REGISTERED);
  // As measured on an H100: it waits for all work, and no other thread can launch any meanwhile.
  finish_excluding_other_threads();
  if (msync(start, range->size, MS_ASYNC)) misuse("unmapped before it was unregistered");
  return range->kind = FREE, SUCCESS;
}

// For tests: how many handles, reservations, mappings and pinned ranges this process has.
int stand_in_outstanding(void) {
  int count = 0;
  EACH(slot) count += slot->kind != FREE;
  return count;
}

int stand_in_grant_calls(void) { return grant_calls; }
