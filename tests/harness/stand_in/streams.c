// The stand-in driver: work that is pending until it is synchronised.
//
// A kernel or a copy is computed as it is launched, and what it writes is held back. Later work
// that is ordered after it sees the write. Other streams, other processes and the host do not.
//
// A receive occupies its stream until its message comes, and so holds up whoever waits for that.
#include "driver.h"

#define MARKS 4096
// As on a GPU, a launch into a full queue waits for the oldest work.
#define QUEUE_LENGTH 2048
#define QUEUE_BYTES (2ul << 30)
// Work ends by itself for a caller that keeps asking, or that caller would never stop.
#define POLLS 50
#define DEADLOCK_MS 60000

// The first are the devices' default streams, which like torch's other streams wait for none.
static struct mark { int used, is_stream, device, polls; } marks[MARKS];

static struct work {
  struct work *next;
  const char *address;
  size_t size;
  // For a write, where it lands and what it writes. With `before`, only bytes that differ from it.
  char *target, *bytes, *before;
  // For a receive whose message has yet to come, its file, and the flag that gives up on it.
  char *message;
  _Atomic int *aborted;
  unsigned char precedes[MARKS];
} *queue;
static size_t queue_length, queue_bytes, pageable_bytes;

int faulted, capture_ruined;
struct mark *captured;

#define EACH(work) for (struct work *work = queue; work; work = work->next)
#define PRECEDES(work, mark) (work)->precedes[(mark) - marks]

// Applies part of a write to `into`, which holds the `size` bytes at `address`.
static void apply(const struct work *work, const char *address, size_t size, char *into) {
  const char *low = address > work->address ? address : work->address;
  const char *end = work->address + work->size, *high = address + size < end ? address + size : end;
  if (!work->bytes || low >= high) return;
  size_t skip = low - work->address;
  into += low - address;
  if (!work->before) memcpy(into, work->bytes + skip, high - low);
  for (size_t i = 0; work->before && i < (size_t)(high - low); i++)
    if (work->bytes[skip + i] != work->before[skip + i]) into[i] = work->bytes[skip + i];
}

static int has_come(struct work *work) {
  if (!work->message) return 1;
  int folder = open_folder(), file = openat(folder, work->message, O_RDONLY | O_CLOEXEC);
  if (file >= 0) {
    if (lseek(file, 0, SEEK_END) != (off_t)work->size) misuse("ranks disagree on a message's size");
    if (pread(file, work->bytes = malloc(work->size + 1), work->size, 0) < 0) misuse("unreadable");
    queue_bytes += work->size;
    close(file), unlinkat(folder, work->message, 0);
  }
  close(folder);
  if (file >= 0 || *work->aborted) free(work->message), work->message = NULL;
  return !work->message;
}

// Whether a receive that precedes `mark` still waits. With an address, only one that writes there.
static int is_blocked(struct mark *mark, const char *address, size_t size) {
  EACH(work) {
    int matters = !address || (work->address < address + size && address < work->address + work->size);
    if ((!mark || PRECEDES(work, mark)) && matters && !has_come(work)) return 1;
  }
  return 0;
}

static void wait_for_receives(struct mark *mark, const char *address, size_t size, int let_others) {
  for (int waited = 0; is_blocked(mark, address, size); waited++) {
    if (waited > DEADLOCK_MS) misuse("deadlock: waited for a receive whose send never came");
    int depth = 0;
    while (let_others && !pthread_mutex_unlock(&lock)) depth++;
    usleep(1000);
    while (depth--) pthread_mutex_lock(&lock);
  }
}

static void complete(struct work **link) {
  struct work *work = *link;
  apply(work, work->address, work->size, work->target);
  *link = work->next;
  queue_length--, queue_bytes -= work->bytes ? work->size : 0;
  free(work->bytes), free(work->before), free(work);
}

static char *duplicate(const char *bytes, size_t size) {
  return bytes ? memcpy(malloc(size), bytes, size) : NULL;
}

static void launch(struct mark *stream, struct work launched) {
  while (queue_length >= QUEUE_LENGTH || queue_bytes >= QUEUE_BYTES)
    has_come(queue) ? complete(&queue) : wait_for_receives(NULL, NULL, 0, 1);
  struct work **last = &queue;
  while (*last) last = &(*last)->next;
  *last = (struct work *)duplicate((char *)&launched, sizeof launched);
  PRECEDES(*last, stream) = 1;
  queue_length++, queue_bytes += launched.bytes ? launched.size : 0;
}

struct mark *new_mark(int is_stream) {
  for (struct mark *mark = marks + MAX_GPUS; mark < marks + MARKS; mark++)
    if (!mark->used) return *mark = (struct mark){1, is_stream, current()}, mark;
  misuse("too many streams and events");
  return NULL;
}

// 1 and 2 are CUDA's other names for a default stream.
struct mark *stream_or_default(struct mark *stream) {
  if ((size_t)stream > 2) return stream;
  return marks[current()] = (struct mark){1, 1, current()}, &marks[current()];
}

void drop_mark(struct mark *mark) {
  if (mark->is_stream) finish(mark);
  EACH(work) PRECEDES(work, mark) = 0;
  mark->used = 0;
}

// What precedes `earlier` now precedes `later`: instead of what did, or as well.
void order(struct mark *later, struct mark *earlier, int replace) {
  EACH(work) PRECEDES(work, later) = PRECEDES(work, earlier) || (!replace && PRECEDES(work, later));
}

void finish(struct mark *mark) {
  wait_for_receives(mark, NULL, 0, 1);
  for (struct work **link = &queue; *link;)
    if (!mark || PRECEDES(*link, mark)) complete(link);
    else link = &(*link)->next;
}

void finish_excluding_other_threads(void) { wait_for_receives(NULL, NULL, 0, 0), finish(NULL); }

int poll_mark(struct mark *mark) {
  REQUIRE(!is_blocked(mark, NULL, 0), NOT_READY);
  if (++mark->polls % POLLS == 0) finish(mark);
  EACH(work) REQUIRE(!PRECEDES(work, mark), NOT_READY);
  return SUCCESS;
}

void check_idle(struct slot *range) {
  EACH(work)
    if (!faulted && find(range->kind, work->address) == range) misuse("released with work pending");
}

// A bad access ends the use of CUDA in this process, and its pending work with it.
static int fault(void) {
  EACH(work) free(work->bytes), work->bytes = NULL;
  return faulted = 1, ILLEGAL_ADDRESS;
}

// A kernel's read.
int stand_in_read(struct mark *stream, const char *address, size_t size, char *bytes) {
  ENTER; IN_CONTEXT;
  char *source = reach(address, size, READ);
  REQUIRE(source, fault());
  stream = stream_or_default(stream);
  wait_for_receives(stream, address, size, 1);
  memcpy(bytes, source, size);
  EACH(work) if (PRECEDES(work, stream)) apply(work, address, size, bytes);
  if (stream != captured) launch(stream, (struct work){NULL, address, size});
  return SUCCESS;
}

// A kernel's write. `before` is what it read there: it leaves alone the bytes that it did not
// change, since another process may be writing those.
int stand_in_write(struct mark *stream, char *address, size_t size, const char *bytes,
                   const char *before) {
  ENTER; IN_CONTEXT;
  char *target = reach(address, size, READ_WRITE);
  REQUIRE(target, fault());
  stream = stream_or_default(stream);
  if (stream == captured) return SUCCESS;
  char *kept = duplicate(bytes, size);
  return launch(stream, (struct work){NULL, address, size, target, kept, duplicate(before, size)}), 0;
}

int receive(struct mark *stream, char *address, size_t size, const char *message,
            _Atomic int *aborted) {
  ENTER; IN_CONTEXT;
  char *target = size ? reach(address, size, READ_WRITE) : NULL;
  REQUIRE(target || !size, fault());
  struct work posted = {NULL, address, size, target, .message = strdup(message), aborted};
  return launch(stream_or_default(stream), posted), SUCCESS;
}

static int is_pageable(const char *address) {
  return !find(RESERVED, address) && !find(REGISTERED, address);
}

// The copy engines reach whatever cudaMalloc gave, on any GPU.
static char *engine_reach(const char *address, size_t size, int right) {
  struct slot *range = find(MAPPED, address);
  if (!range || !range->allocation || address + size > range->start + range->size)
    return reach(address, size, right);
  return range->bytes + (address - range->start);
}

int copy(char *to, const char *from, size_t size, struct mark *stream) {
  ENTER; IN_CONTEXT;
  const char *source = is_pageable(from) ? from : engine_reach(from, size, READ);
  char *target = is_pageable(to) ? to : engine_reach(to, size, READ_WRITE);
  REQUIRE(size, SUCCESS);
  REQUIRE(source && target, INVALID_VALUE);
  stream = stream_or_default(stream);
  if (is_pageable(to) || is_pageable(from)) pageable_bytes += size;
  if (is_pageable(to)) {
    TRY(cuStreamSynchronize(stream));
    return memmove(target, source, size), SUCCESS;
  }
  if (stream == captured) return SUCCESS;
  wait_for_receives(stream, from, size, 1);
  char *bytes = duplicate(source, size);
  EACH(work) if (PRECEDES(work, stream)) apply(work, from, size, bytes);
  launch(stream, (struct work){NULL, from, size});
  return launch(stream, (struct work){NULL, to, size, target, bytes}), SUCCESS;
}

int cuMemsetD8Async(char *start, unsigned char value, size_t size, struct mark *stream) {
  ENTER; IN_CONTEXT;
  char *target = engine_reach(start, size, READ_WRITE);
  REQUIRE(target, INVALID_VALUE);
  stream = stream_or_default(stream);
  if (stream == captured) return SUCCESS;
  return launch(stream, (struct work){NULL, start, size, target, memset(malloc(size), value, size)}), 0;
}

int cuMemsetD8(char *start, unsigned char value, size_t size) {
  NO_CAPTURE;
  return cuMemsetD8Async(start, value, size, NULL);
}

int cuStreamSynchronize(struct mark *stream) {
  ENTER; IN_CONTEXT; NO_CAPTURE;
  return finish(stream_or_default(stream)), SUCCESS;
}

int cuEventCreate(struct mark **event, unsigned flags) {
  ENTER; IN_CONTEXT;
  return *event = new_mark(0), SUCCESS;
}

int cuEventQuery(struct mark *event) {
  ENTER; IN_CONTEXT; NO_CAPTURE;
  return poll_mark(event);
}

static void record_context(struct mark *event) {
  EACH(work) PRECEDES(work, event) = 0;
  for (struct mark *mark = marks; mark < marks + MARKS; mark++)
    if (mark->used && mark->is_stream && mark->device == current()) order(event, mark, 0);
}

int cuCtxRecordEvent(void *context, struct mark *event) {
  ENTER; IN_CONTEXT; NO_CAPTURE;
  REQUIRE(event->device == current(), INVALID_CONTEXT);
  return record_context(event), SUCCESS;
}

int cuCtxSynchronize(void) {
  ENTER; IN_CONTEXT; NO_CAPTURE;
  struct mark *all = new_mark(0);
  return record_context(all), finish(all), drop_mark(all), SUCCESS;
}

// For tests: how much has been copied to or from host memory that is not pinned.
size_t stand_in_pageable_bytes(void) { return pageable_bytes; }
