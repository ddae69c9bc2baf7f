// As much of NCCL as DDP, barriers, send and receive use, under torch's own ProcessGroupNCCL.
// Ranks exchange files in the node's folder. A collective waits for the other ranks as it is
// launched, and its result is pending on its stream like a kernel's. A receive returns at once.
#include "driver.h"

#include <sys/random.h>

enum { UNHANDLED_CUDA_ERROR = 1, INVALID_ARGUMENT = 4, INVALID_USAGE, REMOTE_ERROR };
enum { INT8, UINT8, INT32, INT64 = 4, FLOAT32 = 7, FLOAT64 };
enum { SUM };

#define PATIENCE_MS 60000

struct unique_id { unsigned long value, rest[15]; };
struct communicator {
  unsigned long id;
  int rank, size, calls, sent[MAX_GPUS], received[MAX_GPUS];
  _Atomic int aborted;
};

static size_t bytes_in(size_t count, int type) {
  static const int widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * widths[type];
}

static void post(int folder, const char *name, const void *bytes, size_t size) {
  char draft[96];
  snprintf(draft, sizeof draft, "%s.draft", name);
  int file = openat(folder, draft, O_CREAT | O_WRONLY | O_CLOEXEC, 0644);
  if (write(file, bytes, size) != (ssize_t)size) misuse("cannot write a message");
  close(file), renameat(folder, draft, folder, name);
}

// Whether the message came. As in NCCL, a peer's death does not end the wait, and an abort does.
static int collect(struct communicator *group, int folder, const char *name, char *to, size_t size) {
  int file, waited = 0;
  while ((file = openat(folder, name, O_RDONLY | O_CLOEXEC)) < 0) {
    if (group->aborted || waited++ > PATIENCE_MS) return 0;
    usleep(1000);
  }
  if (lseek(file, 0, SEEK_END) != (off_t)size) misuse("ranks disagree on a message's size");
  int whole = pread(file, to, size, 0) == (ssize_t)size;
  return close(file), whole;
}

// Every rank's `size` bytes, in order of rank, or NULL if one never comes.
static char *exchange(struct communicator *group, const void *own, size_t size) {
  char name[80], *all = malloc(size * group->size + 1);
  int folder = open_folder(), call = group->calls++;
  snprintf(name, sizeof name, "nccl.%lx.%d.%d", group->id, call, group->rank);
  post(folder, name, own, size);
  for (int rank = 0; all && rank < group->size; rank++) {
    snprintf(name, sizeof name, "nccl.%lx.%d.%d", group->id, call, rank);
    if (!collect(group, folder, name, all + rank * size, size)) free(all), all = NULL;
  }
  return close(folder), all;
}

static int gather(struct communicator *group, char *input, size_t size, void *stream, char **all) {
  char *own = malloc(size + 1);
  int error = size && stand_in_read(stream, input, size, own);
  *all = error ? NULL : exchange(group, own, size);
  return free(own), error ? UNHANDLED_CUDA_ERROR : *all ? SUCCESS : REMOTE_ERROR;
}

static int deliver(char *output, char *all, size_t offset, size_t size, void *stream) {
  int error = size && stand_in_write(stream, output, size, all + offset, NULL);
  return free(all), error ? UNHANDLED_CUDA_ERROR : SUCCESS;
}

int ncclGetUniqueId(struct unique_id *id) {
  *id = (struct unique_id){0};
  return getrandom(&id->value, sizeof id->value, 0) < 0;
}

int ncclCommInitRankConfig(struct communicator **made, int size, struct unique_id id, int rank) {
  REQUIRE(!cudaFree(NULL), UNHANDLED_CUDA_ERROR);
  struct communicator *group = *made = malloc(sizeof *group);
  *group = (struct communicator){id.value, rank, size};
  int *gpus = (int *)exchange(group, &visible[current()], sizeof(int)), sharing = 0;
  REQUIRE(gpus, REMOTE_ERROR);
  for (int other = 0; other < size; other++) sharing += gpus[other] == gpus[rank];
  return free(gpus), sharing > 1 ? INVALID_USAGE : SUCCESS;  // each rank needs a GPU of its own
}

// Every rank of `group` calls it. Those of one colour, unless that is negative, form a new group.
int ncclCommSplit(struct communicator *group, int colour, int key, struct communicator **made) {
  struct wish { int colour, key; } own = {colour, key};
  struct wish *all = (struct wish *)exchange(group, &own, sizeof own);
  REQUIRE(all, REMOTE_ERROR);
  struct communicator part = {(group->id * 31 + group->calls) * 31 + colour};
  for (int other = 0; other < group->size; other++) {
    int is_before = all[other].key < key || (all[other].key == key && other < group->rank);
    if (all[other].colour == colour) part.size++, part.rank += is_before;
  }
  *made = colour < 0 ? NULL : memcpy(malloc(sizeof part), &part, sizeof part);
  return free(all), SUCCESS;
}

#define ADD(type) \
  for (size_t i = count; i < count * group->size; i++) ((type *)all)[i % count] += ((type *)all)[i]

int ncclAllReduce(char *input, char *output, size_t count, int type, int operation,
                  struct communicator *group, void *stream) {
  char *all;
  REQUIRE(operation == SUM, INVALID_ARGUMENT);
  TRY(gather(group, input, bytes_in(count, type), stream, &all));
  switch (type) {
    case UINT8: ADD(unsigned char); break;
    case INT32: ADD(int); break;
    case INT64: ADD(long); break;
    case FLOAT32: ADD(float); break;
    case FLOAT64: ADD(double); break;
    default: return free(all), INVALID_ARGUMENT;
  }
  return deliver(output, all, 0, bytes_in(count, type), stream);
}

int ncclAllGather(char *input, char *output, size_t count, int type, struct communicator *group,
                  void *stream) {
  char *all;
  TRY(gather(group, input, bytes_in(count, type), stream, &all));
  return deliver(output, all, 0, bytes_in(count, type) * group->size, stream);
}

int ncclBroadcast(char *input, char *output, size_t count, int type, int root,
                  struct communicator *group, void *stream) {
  char *all;
  size_t size = bytes_in(count, type);
  int is_root = group->rank == root;
  TRY(gather(group, is_root ? input : output, size, stream, &all));
  return deliver(output, all, root * size, is_root && input == output ? 0 : size, stream);
}

int ncclBcast(char *buffer, size_t count, int type, int root, struct communicator *group,
              void *stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, group, stream);
}

int ncclSend(char *input, size_t count, int type, int peer, struct communicator *group,
             void *stream) {
  size_t size = bytes_in(count, type);
  char name[80], *bytes = malloc(size + 1);
  int folder = open_folder(), error = size && stand_in_read(stream, input, size, bytes);
  snprintf(name, sizeof name, "nccl.%lx.%d>%d.%d", group->id, group->rank, peer, group->sent[peer]++);
  if (!error) post(folder, name, bytes, size);
  return close(folder), free(bytes), error ? UNHANDLED_CUDA_ERROR : SUCCESS;
}

int ncclRecv(char *output, size_t count, int type, int peer, struct communicator *group,
             void *stream) {
  char name[80];
  int number = group->received[peer]++;
  snprintf(name, sizeof name, "nccl.%lx.%d>%d.%d", group->id, peer, group->rank, number);
  int error = receive(stream, output, bytes_in(count, type), name, &group->aborted);
  return error ? UNHANDLED_CUDA_ERROR : SUCCESS;
}

int ncclCommCount(struct communicator *group, int *size) { return *size = group->size, SUCCESS; }
int ncclCommUserRank(struct communicator *group, int *rank) { return *rank = group->rank, SUCCESS; }
int ncclCommGetAsyncError(struct communicator *group, int *error) { return *error = SUCCESS; }
int ncclCommFinalize(struct communicator *group) { return SUCCESS; }
int ncclCommDestroy(struct communicator *group) { return SUCCESS; }
int ncclCommAbort(struct communicator *group) {
  group->aborted = 1;
  return SUCCESS;
}
int ncclGroupStart(void) { return SUCCESS; }
int ncclGroupEnd(void) { return SUCCESS; }
