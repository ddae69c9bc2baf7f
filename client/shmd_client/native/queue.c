/* A queue of messages in a chain of byte rings.
 *
 * Putters take turns under one lock and getters under another. Each operation does its work where
 * nobody looks yet and then commits with a single store. So whoever finds a lock's owner dead just
 * takes it: the dead one's operation either happened whole or did not happen.
 */
#include "wait.h"

#include <stddef.h>

/* Copies longer than this are made without the GIL. */
#define LONG_COPY (64 << 10)
/* Even a call that must not block waits this long for another's copy to end. */
#define TURN_SECONDS 1.0

enum { DONE, TIMED_OUT, OTHER_RING, NO_ROOM, RAISED = -1 };

struct cursor {
    /* The ring's segment. 0 is the first ring, which is in the queue's own. */
    uint64_t ring;
    /* In bytes since the queue was made: where this ring began, and the next message. */
    uint64_t start, position;
};

struct side {
    /* The presence key of the process whose turn it is. */
    alignas(SHMD_LINE) _Atomic uint64_t owner;
    shmd_wakeup turn_over;
    struct cursor cursors[2];
    /* The other side's position when last looked at. A look takes its cache line from its core. */
    uint64_t seen;
    /* Twice the items so far, plus the index of the current cursor. Storing it is the commit. */
    alignas(SHMD_LINE) _Atomic uint64_t step;
    /* Stored after the commit, so it may lag the cursor's but never leads. */
    _Atomic uint64_t position;
    shmd_wakeup stepped;
};

struct queue {
    struct side put, get;
    /* So that the next getter can finish for one that died. Both are used in a getter's turn. */
    uint64_t last_ring_left, last_item_begun;
};

/* Followed by the parts' sizes and then their bytes. The first is a pickle, and the rest are its
 * tensors. With no parts, the id of the next ring follows instead. */
struct message {
    uint32_t parts, size;
};

#define JUMP_SIZE (sizeof(struct message) + sizeof(uint64_t))

struct call {
    /* The queue and the ring that the caller takes to be current, as queue.py packs them. */
    struct queue *queue;
    uint64_t maxsize, ring;
    char *data;
    uint64_t capacity;

    /* The caller's presence. */
    uint64_t key, probe;
    struct shmd_wait wait;
    struct side *side, *other;
    uint64_t step;
    struct cursor cursor;
    uint64_t ring_left;
};

/* The first arguments of a put, a get and an extension: the presence, the ring and the wait. */
static bool parse(struct call *call, const uint64_t *given, PyObject *const *objects)
{
    *call = (struct call){.key = given[0], .probe = given[1]};
    const char *packed = PyBytes_AsString(objects[0]);
    if (packed)
        memcpy(call, packed, offsetof(struct call, key));
    return packed && shmd_parse_wait(objects + 1, &call->wait);
}

static uint64_t items_through(struct side *side)
{
    return atomic_load_explicit(&side->step, memory_order_acquire) / 2;
}

static bool can_proceed(void *context)
{
    struct call *call = context;
    /* This side's count first, so that a queue that has not been full or empty never seems so. */
    uint64_t ours = items_through(call->side);
    if (call->side == &call->queue->get)
        return ours < items_through(call->other);
    return !call->maxsize || ours < items_through(call->other) + call->maxsize;
}

static bool is_free(void *context)
{
    return !atomic_load_explicit(&((struct call *)context)->side->owner, memory_order_relaxed);
}

static int end_turn_if_dead(void *context)
{
    struct call *call = context;
    uint64_t owner = atomic_load(&call->side->owner);
    if (owner && !shmd_is_alive((int)call->probe, owner) &&
        atomic_compare_exchange_strong(&call->side->owner, &owner, 0))
        shmd_notify(&call->side->turn_over);
    return 0;
}

static void end_turn(struct call *call)
{
    atomic_store_explicit(&call->side->owner, 0, memory_order_release);
    shmd_notify(&call->side->turn_over);
}

/* Waits until this side can proceed and it is our turn. Only after DONE is the lock held. */
static int take_turn(struct call *call, struct side *side, struct side *other)
{
    call->side = side;
    call->other = other;
    for (;;) {
        uint64_t nobody = 0;
        bool possible = can_proceed(call);
        if (possible && atomic_compare_exchange_strong(&side->owner, &nobody, call->key)) {
            if (can_proceed(call))
                break;
            end_turn(call);
            continue;
        }
        struct shmd_wait wait = call->wait;
        if (possible)
            wait.deadline = fmax(wait.deadline, shmd_now() + TURN_SECONDS);
        int outcome = shmd_await(possible ? &side->turn_over : &other->stepped,
                                 possible ? is_free : can_proceed, end_turn_if_dead, call, wait);
        if (outcome != SHMD_READY)
            return outcome == SHMD_RAISED ? RAISED : TIMED_OUT;
    }
    call->step = atomic_load_explicit(&side->step, memory_order_acquire);
    call->cursor = side->cursors[call->step & 1];
    if (call->cursor.ring == call->ring)
        return DONE;
    if (side == &call->queue->get && call->queue->last_ring_left != call->cursor.ring)
        call->ring_left = call->queue->last_ring_left;
    end_turn(call);
    return OTHER_RING;
}

static void commit(struct call *call, uint64_t items)
{
    uint64_t step = (call->step + 2 * items) ^ 1;
    call->side->cursors[step & 1] = call->cursor;
    atomic_store_explicit(&call->side->step, step, memory_order_release);
    atomic_store_explicit(&call->side->position, call->cursor.position, memory_order_release);
    end_turn(call);
    shmd_notify_one(&call->side->stepped);
}

/* Copies into the ring or out of it, and moves the call's own cursor. */
static void transfer(struct call *call, void *outside, uint64_t size)
{
    uint64_t offset = call->cursor.position & (call->capacity - 1);
    uint64_t first = size < call->capacity - offset ? size : call->capacity - offset;
    if (call->side == &call->queue->put) {
        memcpy(call->data + offset, outside, first);
        memcpy(call->data, (char *)outside + first, size - first);
    } else {
        memcpy(outside, call->data + offset, first);
        memcpy((char *)outside + first, call->data, size - first);
    }
    call->cursor.position += size;
}

static void jump(struct call *call, uint64_t ring)
{
    call->cursor.ring = ring;
    call->cursor.start = call->cursor.position;
    commit(call, 0);
}

/* Moves the parts' bytes and commits. Ends the turn before it waits to have the GIL back. */
static void finish(struct call *call, const struct shmd_parts *parts)
{
    PyThreadState *thread = parts->total > LONG_COPY ? PyEval_SaveThread() : NULL;
    for (uint64_t index = 0; index < parts->count; index++)
        transfer(call, parts->each[index].start, parts->each[index].size);
    commit(call, 1);
    if (thread)
        PyEval_RestoreThread(thread);
}

static bool fits(const struct call *call, uint64_t size)
{
    uint64_t read = call->side->seen > call->cursor.start ? call->side->seen : call->cursor.start;
    return call->cursor.position - read + size + JUMP_SIZE <= call->capacity;
}

static int write_message(struct call *call, struct shmd_parts *parts)
{
    uint64_t size = sizeof(struct message) + parts->count * sizeof(uint64_t) + parts->total;
    int status = take_turn(call, &call->queue->put, &call->queue->get);
    if (status != DONE)
        return status;
    if (!fits(call, size))
        call->side->seen = atomic_load_explicit(&call->queue->get.position, memory_order_acquire);
    if (!fits(call, size)) {
        end_turn(call);
        return NO_ROOM;
    }
    transfer(call, &(struct message){parts->count, size}, sizeof(struct message));
    for (uint64_t index = 0; index < parts->count; index++)
        transfer(call, &parts->each[index].size, sizeof(uint64_t));
    finish(call, parts);
    return DONE;
}

static PyObject *read_bytes(struct call *call, uint64_t size)
{
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (bytes)
        transfer(call, PyBytes_AsString(bytes), size);
    return bytes;
}

/* Python runs during the turn, to make room for the item's tensors and to end its tickets while it
 * is still in the queue: afterwards, only this process would know of them. A signal handler or a
 * finalizer that runs then must not wait for the turn, so `reader` is in `readers` meanwhile. */
static PyObject *read_rest(struct call *call, PyObject *pickle, PyObject *sizes,
                           PyObject *const *arguments)
{
    PyObject *prepare = arguments[0], *readers = arguments[1], *reader = arguments[2];
    uint64_t number = call->step / 2 + 1;
    PyObject *resumed = call->queue->last_item_begun == number ? Py_True : Py_False;
    call->queue->last_item_begun = number;
    if (PySet_Add(readers, reader) < 0)
        return NULL;
    PyObject *item = PyObject_CallFunctionObjArgs(prepare, pickle, sizes, resumed, NULL);
    struct shmd_parts *parts = item ? shmd_parse_parts(PyTuple_GetItem(item, 0)) : NULL;
    if (parts)
        finish(call, parts);
    else
        Py_CLEAR(item);
    PyMem_Free(parts);
    PySet_Discard(readers, reader);
    return item;
}

/* Commits, unless it returns NULL. */
static PyObject *read_message(struct call *call, uint32_t parts, PyObject *const *arguments)
{
    uint64_t size;
    transfer(call, &size, sizeof size);
    PyObject *sizes = read_bytes(call, (parts - 1) * sizeof size);
    PyObject *pickle = sizes ? read_bytes(call, size) : NULL, *item = NULL;
    /* A pickle ends with a full stop. Anything after that lists tickets. */
    if (pickle && parts == 1 && PyBytes_AsString(pickle)[size - 1] == '.') {
        commit(call, 1);
        item = Py_NewRef(pickle);
    } else if (pickle) {
        item = read_rest(call, pickle, sizes, arguments);
    }
    Py_XDECREF(sizes);
    Py_XDECREF(pickle);
    return item;
}

static PyObject *report(const struct call *call, int status)
{
    if (status == RAISED)
        return NULL;
    return Py_BuildValue("ikk", status, call->cursor.ring, call->ring_left);
}

SHMD_FUNCTION(queue_put, 2, 5)
{
    struct call call;
    struct shmd_parts *parts = parse(&call, given, objects) ? shmd_parse_parts(objects[4]) : NULL;
    int status = parts ? write_message(&call, parts) : RAISED;
    PyMem_Free(parts);
    if (status != DONE)
        return report(&call, status);
    return PyList_SetSlice(objects[4], 0, PY_SSIZE_T_MAX, NULL) < 0 ? NULL : Py_NewRef(Py_None);
}

SHMD_FUNCTION(queue_get, 2, 7)
{
    struct call call;
    if (!parse(&call, given, objects))
        return NULL;
    int status = take_turn(&call, &call.queue->get, &call.queue->put);
    if (status != DONE)
        return report(&call, status);
    struct message message;
    transfer(&call, &message, sizeof message);
    if (message.parts) {
        PyObject *item = read_message(&call, message.parts, objects + 4);
        if (!item)
            end_turn(&call);
        return item;
    }
    uint64_t next;
    transfer(&call, &next, sizeof next);
    call.queue->last_ring_left = call.ring;
    jump(&call, next);
    return report(&call, OTHER_RING);
}

SHMD_FUNCTION(queue_extend, 2, 5)
{
    struct call call;
    uint64_t next;
    if (!parse(&call, given, objects) || !shmd_integers(objects + 4, 1, &next))
        return NULL;
    call.maxsize = 0;
    int status = take_turn(&call, &call.queue->put, &call.queue->get);
    if (status == DONE) {
        transfer(&call, &(struct message){0, JUMP_SIZE}, sizeof(struct message));
        transfer(&call, &next, sizeof next);
        jump(&call, next);
    }
    return status == RAISED ? NULL : PyBool_FromLong(status == DONE);
}

SHMD_FUNCTION(queue_length, 1, 0)
{
    struct queue *queue = (struct queue *)given[0];
    uint64_t got, put;
    do {
        got = items_through(&queue->get);
        put = items_through(&queue->put);
    } while (items_through(&queue->get) != got);
    return PyLong_FromUnsignedLong(put - got);
}
