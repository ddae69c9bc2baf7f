// What the files of the stand-in libcuda.so.1 share. A function returns an error where cuda.h
// promises one, and aborts where the driver's behaviour is undefined or silently wrong.
#include "node.h"

#include <pthread.h>
#include <sys/mman.h>

// The runtime numbers these as the driver does.
enum {
  SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, INVALID_DEVICE,
  INVALID_CONTEXT = 201, NOT_READY = 600, ILLEGAL_ADDRESS = 700, ALREADY_REGISTERED = 712,
  NOT_REGISTERED, NOT_SUPPORTED = 801, SYSTEM_NOT_READY, CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED,
};
enum { POSIX_DESCRIPTOR = 1, PINNED = 1, ON_DEVICE = 1, READ = 1, READ_WRITE = 3 };

#define GRANULE (2ul << 20)

struct location { int type, id; };
struct properties {
  int type, handle_types;
  struct location location;
  void *win32;
  unsigned char compression, rdma, rest[6];
};
struct access { struct location location; int flags; };

// A handle, a reservation, a mapping or a pinned range. A handle's value is its slot's address.
struct slot {
  enum { FREE, HANDLE, RESERVED, MAPPED, REGISTERED } kind;
  // The host faults on a mapping's `start`, as on any GPU address. Its contents are at `bytes`.
  char *start, *bytes;
  size_t size;
  int file, gpu, exportable, access[MAX_GPUS];
  // For a mapping that cudaMalloc made, its handle.
  struct slot *allocation;
};

// A stream or an event: a point that some of the pending work comes before.
struct mark;

#define REQUIRE(condition, error) if (!(condition)) return error
#define TRY(call) do { int failure = (call); if (failure) return failure; } while (0)
#define ENTER \
  REQUIRE(started_in, NOT_INITIALIZED); \
  if (started_in != getpid()) misuse("called in a forked child"); \
  __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
#define DEVICE(device) REQUIRE(device >= 0 && device < devices, INVALID_DEVICE)
#define IN_CONTEXT REQUIRE(current() >= 0, INVALID_CONTEXT); REQUIRE(!faulted, ILLEGAL_ADDRESS)
#define NO_CAPTURE if (captured) return capture_ruined = 1, CAPTURE_UNSUPPORTED

// The library is preloaded, so these must not take the place of other libraries' symbols.
#pragma GCC visibility push(hidden)

// cuda.c
extern pid_t started_in;
extern pthread_mutex_t lock;
// For each device of this process, the number of its GPU on the node.
extern int visible[MAX_GPUS], devices;
void misuse(const char *what);
void unlock(int *unused);
int are_peers(int gpu, int other);
int take(const char *kind, int gpu, size_t size);
int current(void);

// memory.c
extern int peer_enabled[MAX_GPUS][MAX_GPUS];
struct slot *find(int kind, const char *address);
char *reach(const char *address, size_t size, int right);

// streams.c
extern int faulted, capture_ruined;
extern struct mark *captured;
struct mark *new_mark(int is_stream);
struct mark *stream_or_default(struct mark *stream);
void drop_mark(struct mark *mark);
void order(struct mark *later, struct mark *earlier, int replace);
int poll_mark(struct mark *mark);
void finish(struct mark *mark);
void check_idle(struct slot *range);
int copy(char *to, const char *from, size_t size, struct mark *stream);
int receive(struct mark *stream, char *address, size_t size, const char *message,
            _Atomic int *aborted);
void finish_excluding_other_threads(void);

#pragma GCC visibility pop

int cuInit(unsigned flags);
int cuDeviceGetUuid(unsigned char uuid[16], int device);
int cuDeviceCanAccessPeer(int *can, int device, int peer);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuStreamSynchronize(struct mark *stream);
int cuMemsetD8Async(char *start, unsigned char value, size_t size, struct mark *stream);
int cuMemGetInfo(size_t *free, size_t *total);
int cuMemCreate(struct slot **handle, size_t size, const struct properties *p, long flags);
int cuMemRelease(struct slot *handle);
int cuMemImportFromShareableHandle(struct slot **handle, long descriptor, int type);
int cuMemAddressReserve(char **start, size_t size, size_t alignment, char *hint, long flags);
int cuMemAddressFree(char *start, size_t size);
int cuMemMap(char *start, size_t size, size_t offset, struct slot *handle, long flags);
int cuMemSetAccess(char *start, size_t size, const struct access *grants, size_t count);
int cuMemUnmap(char *start, size_t size);
int cuMemHostRegister(char *start, size_t size, unsigned flags);
int cuMemHostUnregister(char *start);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *found);
// With NULL it only makes the context.
int cudaFree(char *start);
int stand_in_read(struct mark *stream, const char *address, size_t size, char *bytes);
int stand_in_write(struct mark *stream, char *address, size_t size, const char *bytes,
                   const char *before);
