/* A cache's table: keys and values that any number of processes add with no lock, and whose memory
 * the daemon may take back at any moment. A process may stop or die at any instruction without
 * misleading the others, or holding up a reader or the daemon.
 *
 * After a header, the segment is handed out to entries from the bottom up. The entries are their
 * own index, a digital search tree: each has four slots for later ones, chosen by the next two bits
 * of the key's hash. A slot is filled once, by one compare-and-swap. So nothing ever moves, whereas
 * a hash table would need a resize, which its author might not live to finish. And since old
 * entries never depend on newer ones, what is left below any offset is a whole table.
 *
 * That is how a cache gives way. The word `bounds` has an epoch, and the offset at which the usable
 * memory ends. To *cut* the cache, the daemon stores a lower end and the next odd epoch there, and
 * only then punches out the pages. It waits for nobody:
 *
 * - A reader notes the epoch, and looks at it again before it trusts anything that it has read: an
 *   offset, a size, or its private copy of a value. If it has changed, the reader starts again. An
 *   entry that reaches past the end counts as absent.
 * - A writer that was stopped may wake up at any time and write where it was about to. So while the
 *   epoch is odd, no room is handed out and the cache does not grow. Each writer shows itself in a
 *   word of the header before it reads the epoch. One that finds the epoch odd and itself alone
 *   *mends* the table: it empties the slots that lead past the end, counts what is left, and makes
 *   the epoch even. cache/growth.py clears the words of writers that have died.
 * - Either may fault punched pages back in, at most one value's. The daemon punches those again.
 *
 * That is Cache.LAYOUT 2. Layout 1 has the same header and values, but another index, which is
 * described where it is used. Its readers know nothing of epochs, so the daemon never cuts it. */
#include "cache_index.h"

enum {
    /* From this size, a copy lets other threads run. */
    LONG_COPY = 1 << 20,
    /* From `put`: another writer stands in the way. No table ends this low. */
    BUSY = 1,
    /* The stable ABI has PyMemoryView_FromMemory, but names its flags only from 3.11. */
    BUFFER_READ = 0x100,
};

/* Values. */

static void copy(void *to, const void *from, size_t size)
{
    PyThreadState *thread = size >= LONG_COPY ? PyEval_SaveThread() : NULL;
    if (size) /* an empty tensor's address is NULL */
        memcpy(to, from, size);
    if (thread)
        PyEval_RestoreThread(thread);
}

/* Where an entry's parts are. */
struct value {
    unsigned kind;
    char *start, *arrays, *note, *end;
};

/* Returns false if the key has no value, or `seen` is outdated. */
static inline bool locate(Table *self, unsigned char *key, uint64_t seen, struct value *value)
{
    uint64_t offset = look_up(self, key, seen), size = 0, note_size = 0;
    if (!offset)
        return false;
    struct entry *entry = entry_at(self, offset);
    uint64_t form = entry->form;
    if (self->layout > 1) {
        size = BYTES_OF(atomic_load(&branch_at(self, offset)->extent));
        note_size = branch_at(self, offset)->note_size;
    }
    if (is_outdated(self, seen))
        return false;
    char *start = (char *)entry->key + size_of(key), *end = (char *)entry + size;
    *value = (struct value){form % KINDS, start, start + form / KINDS, end - note_size, end};
    return true;
}

/* The result is of use only if `seen` is not outdated afterwards. */
static PyObject *decode(Table *self, const struct value *value, uint64_t seen)
{
    /* Whatever such a pickle calls may look into its arrays, so they too are checked first. */
    bool whole = value->kind == PICKLE_AND_ARRAYS && self->layout > 1;
    Py_ssize_t size = value->arrays - value->start;
    Py_ssize_t copied = whole ? value->note - value->start : size;
    PyObject *data = PyBytes_FromStringAndSize(value->start, copied);
    if (!data || value->kind == BYTES || is_outdated(self, seen))
        return data;
    char *arrays = whole ? PyBytes_AsString(data) + size : value->arrays;
    PyObject *found = value->kind == PICKLE
                          ? PyObject_CallFunctionObjArgs(self->loads[PICKLE], data, NULL)
                          : PyObject_CallFunction(self->loads[value->kind], "On", data, arrays);
    Py_DECREF(data);
    return found;
}

/* Returns 0 once the key has a value, or how far the memory must reach if it does not fit. The last
 * of the parts is the note. */
static uint64_t store(Table *self, unsigned char *key, uint64_t kind,
                      const struct shmd_parts *parts, uint64_t seen)
{
    bool is_tree = self->layout > 1;
    uint64_t before = is_tree ? sizeof(struct branch) : 0, spare = is_tree ? 0 : FOR_NODES;
    uint64_t extent = sizeof(struct entry) + size_of(key) + parts->total;
    uint64_t size = before + aligned(extent);

    link_latest(self, seen);
    if (look_up(self, key, seen))
        return 0;
    /* Nodes are taken first, so that a lack of room for one does not waste a large value. */
    uint64_t end = atomic_load(&self->header->top) + size + spare;
    if (end > usable(self, seen))
        return end;
    enum outcome outcome = is_tree ? VACANT : add_nodes(self, retag(key));
    uint64_t room = outcome == VACANT ? take(self, size, spare, seen) : 0;
    if (room) {
        struct entry *entry = entry_at(self, room + before);
        if (is_tree)
            *branch_at(self, room + before) = (struct branch){
                .note_size = parts->each[parts->count - 1].size, .extent = LIVE + extent};
        entry->form = parts->each[0].size * KINDS + kind;
        char *to = (char *)memcpy(entry->key, key, size_of(key)) + size_of(key);
        for (uint64_t index = 0; index < parts->count; to += parts->each[index++].size)
            copy(to, parts->each[index].start, parts->each[index].size);
        if ((outcome = commit(self, key, room + before, seen)) == VACANT)
            return 0;
        give_back(self, room, size);
    }
    return outcome == PRESENT ? 0 : atomic_load(&self->header->top) + size + spare;
}

static uint64_t put(Table *self, unsigned char *key, uint64_t kind, const struct shmd_parts *parts,
                    uint64_t token)
{
    word *mine = enter(self, token);
    if (!mine)
        return BUSY;
    uint64_t seen = atomic_load(&self->header->bounds);
    if (seen & EPOCH) {
        mend_if_alone(self, mine, seen);
        seen = atomic_load(&self->header->bounds);
    }
    uint64_t end = seen & EPOCH ? BUSY : store(self, key, kind, parts, seen);
    atomic_store(mine, 0);
    return end;
}

/* The type. _core.pyi describes its methods. */

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Table *self = (Table *)PyType_GenericAlloc(type, 0);
    PyObject *memory;
    unsigned long address, first_piece;
    if (!self || !PyArg_ParseTuple(args, "OkIIkOOOO", &memory, &address, &self->layout,
                                   &self->stripes, &first_piece, self->loads + PICKLE,
                                   self->loads + PICKLE_AND_ARRAYS, self->loads + PLAIN,
                                   &self->encode_key)) {
        Py_XDECREF(self);
        return NULL;
    }
    self->base = (char *)address;
    self->header = (struct header *)address;
    self->roots = (word *)(self->header->stripes + self->stripes);
    self->root_count = self->layout > 1 ? self->stripes * ROOTS_PER_STRIPE : 0;
    self->arguments = Py_NewRef(args);
    /* Whoever comes first does this, so a new segment needs nothing but its zeros. */
    atomic_compare_exchange_strong(&self->header->top, &(uint64_t){0}, first_offset(self));
    atomic_compare_exchange_strong(&self->header->bounds, &(uint64_t){0}, first_piece);
    return (PyObject *)self;
}

static void table_dealloc(Table *self)
{
    Py_XDECREF(self->arguments);
    shmd_free(self);
}

/* A copy of the key's value or note, or the table itself if it has none. */
static inline PyObject *fetch(Table *self, PyObject *given, bool note)
{
    struct key key;
    if (!encode(self->encode_key, given, &key))
        return NULL;
    PyObject *found = NULL;
    uint64_t seen;
    do {
        Py_XDECREF(found);
        struct value value;
        if (!locate(self, key.bytes, seen = atomic_load(&self->header->bounds), &value))
            found = Py_NewRef((PyObject *)self);
        else if (note)
            found = PyBytes_FromStringAndSize(value.note, value.end - value.note);
        else
            found = decode(self, &value, seen);
    } while (found && is_outdated(self, seen));
    Py_XDECREF(key.owner);
    return found;
}

static void tally(Table *self, bool hits, uint64_t count)
{
    struct stripe *mine = stripe_at(self, (unsigned)sched_getcpu());
    atomic_fetch_add_explicit(hits ? &mine->hits : &mine->misses, count, memory_order_relaxed);
}

static PyObject *table_find(Table *self, PyObject *given)
{
    PyObject *found = fetch(self, given, false);
    if (found)
        tally(self, found != (PyObject *)self, 1);
    return found;
}

static PyObject *table_hit(Table *self, PyObject *given)
{
    PyObject *found = fetch(self, given, false);
    if (found && found != (PyObject *)self)
        tally(self, true, 1);
    return found;
}

static PyObject *table_note(Table *self, PyObject *given)
{
    return fetch(self, given, true);
}

/* Appends a plain value's pickle and its arrays' address. Returns 1, or 0 if it has none, or -1. */
static int list_plain(Table *self, PyObject *given, uint64_t seen, PyObject *pickles,
                      PyObject *addresses)
{
    struct key key;
    struct value value;
    if (!encode(self->encode_key, given, &key))
        return -1;
    bool found = locate(self, key.bytes, seen, &value) && value.kind == PLAIN;
    Py_XDECREF(key.owner);
    if (!found)
        return 0;
    PyObject *data = PyBytes_FromStringAndSize(value.start, value.arrays - value.start);
    PyObject *address = data ? PyLong_FromVoidPtr(value.arrays) : NULL;
    bool listed = address && !PyList_Append(pickles, data) && !PyList_Append(addresses, address);
    Py_XDECREF(data);
    Py_XDECREF(address);
    return listed ? 1 : -1;
}

static PyObject *table_gather(Table *self, PyObject *args)
{
    PyObject *keys, *join, *pickles, *addresses = NULL, *joined = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &keys, &join))
        return NULL;
    uint64_t seen = atomic_load(&self->header->bounds);
    int state = (pickles = PyList_New(0)) && (addresses = PyList_New(0)) ? 1 : -1;
    for (Py_ssize_t index = 0; state > 0 && index < PyTuple_Size(keys); index++)
        state = list_plain(self, PyTuple_GetItem(keys, index), seen, pickles, addresses);
    if (state > 0 && !is_outdated(self, seen))
        state = (joined = PyObject_CallFunctionObjArgs(join, pickles, addresses, NULL)) ? 1 : -1;
    Py_XDECREF(addresses);
    Py_XDECREF(pickles);
    if (joined && joined != Py_None && !is_outdated(self, seen)) {
        tally(self, true, (uint64_t)PyTuple_Size(keys));
        return joined;
    }
    Py_XDECREF(joined);
    return state < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *table_put(Table *self, PyObject *args)
{
    PyObject *given, *list;
    unsigned long kind, token;
    struct key key;
    if (!PyArg_ParseTuple(args, "OkOk", &given, &kind, &list, &token) ||
        !encode(self->encode_key, given, &key))
        return NULL;
    struct shmd_parts *parts = shmd_parse_parts(list);
    PyObject *end =
        parts ? PyLong_FromUnsignedLong(put(self, key.bytes, kind, parts, token)) : NULL;
    PyMem_Free(parts);
    Py_XDECREF(key.owner);
    return end;
}

static PyObject *table_discard(Table *self, PyObject *given)
{
    struct key key;
    if (!encode(self->encode_key, given, &key))
        return NULL;
    uint64_t seen;
    do {
        uint64_t offset = look_up(self, key.bytes, seen = atomic_load(&self->header->bounds));
        uint64_t extent = self->layout > 1 ? extent_at(self, offset, seen) : 0;
        word *stored = extent >= LIVE ? &branch_at(self, offset)->extent : NULL;
        if (stored && atomic_compare_exchange_strong(stored, &extent, extent - LIVE))
            atomic_fetch_add(&self->header->discarded, 1);
    } while (is_outdated(self, seen));
    Py_XDECREF(key.owner);
    Py_RETURN_NONE;
}

/* It writes nothing, so the newest entry counts only once it is in the index. */
static struct census count(Table *self, uint64_t seen)
{
    if (seen & EPOCH)
        return survey(self, seen, false);
    uint64_t discarded = atomic_load(&self->header->discarded);
    uint64_t latest = atomic_load(&self->header->latest);
    uint64_t items = count_with(self, latest);
    /* Its key is copied, since the size that it starts with might change under `descend`. */
    uint32_t size = latest ? size_of(entry_at(self, latest)->key) : 0;
    unsigned char *key = size && !is_outdated(self, seen) ? PyMem_Malloc(size) : NULL;
    if (key && memcpy(key, entry_at(self, latest)->key, size) && !is_outdated(self, seen))
        items -= !descend(self, key, latest, seen).held;
    PyMem_Free(key);
    return (struct census){items > discarded ? items - discarded : 0,
                           atomic_load(&self->header->top)};
}

static PyObject *table_counts(Table *self, PyObject *Py_UNUSED(args))
{
    unsigned long hits = 0, misses = 0;
    for (unsigned index = 0; index < self->stripes; index++) {
        hits += atomic_load(&self->header->stripes[index].hits);
        misses += atomic_load(&self->header->stripes[index].misses);
    }
    struct census sum;
    uint64_t seen;
    do
        sum = count(self, seen = atomic_load(&self->header->bounds));
    while (is_outdated(self, seen));
    return Py_BuildValue("kkkk", hits, misses, sum.items, sum.top);
}

static PyMethodDef methods[] = {
    {"find", (PyCFunction)table_find, METH_O, NULL},
    {"hit", (PyCFunction)table_hit, METH_O, NULL},
    {"note", (PyCFunction)table_note, METH_O, NULL},
    {"gather", (PyCFunction)table_gather, METH_VARARGS, NULL},
    {"put", (PyCFunction)table_put, METH_VARARGS, NULL},
    {"discard", (PyCFunction)table_discard, METH_O, NULL},
    {"counts", (PyCFunction)table_counts, METH_NOARGS, NULL},
    {0},
};

SHMD_TYPE(CacheTable, Table, {Py_tp_new, table_new}, {Py_tp_dealloc, table_dealloc},
          {Py_tp_methods, methods})

/* As memcpy, on addresses. A call through ctypes takes as long as copying 30 KB. */
SHMD_FUNCTION(copy_bytes, 3, 0)
{
    copy((void *)given[0], (const void *)given[1], given[2]);
    Py_RETURN_NONE;
}

SHMD_FUNCTION(view_bytes, 2, 0)
{
    return PyMemoryView_FromMemory((char *)given[0], (Py_ssize_t)given[1], BUFFER_READ);
}
