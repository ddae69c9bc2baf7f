/* A cache's table: keys and values that are only ever added, by any number of processes, with no
 * lock. A process may stop or die at any instruction without holding up or misleading the others.
 *
 * After a header, the segment is handed out from the bottom up, to entries and to the index's
 * nodes alike. The index is a hash trie: a node has 16 slots, chosen by the next four bits of the
 * key's hash. A slot goes from empty to an entry, and from an entry to a node that holds that
 * entry, each by one compare-and-swap. So the index grows a node at a time and nothing ever moves,
 * whereas a hash table would need a resize, which its author might not live to finish.
 *
 * All of this, the hash and the encoding of keys included, is Cache.LAYOUT 1. */
#include "module.h"

#include <sched.h>
#include <string.h>

/* The stable ABI has PyMemoryView_FromMemory, but names its flags only from 3.11. */
#ifndef PyBUF_READ
#define PyBUF_READ 0x100
#endif

enum {
    FANOUT = 16,
    HASH_DIGITS = 16,
    /* In a slot, whose other bits are an offset in the segment. */
    IS_NODE = 1,
    MAX_STRIPES = 256,
    MAX_KEY = 16 << 20,
    /* Up to this size, a copy of a pickle is cheaper to make than a view of it. */
    SMALL_PICKLE = 512,
    /* From this size, a copy lets other threads run. */
    LONG_COPY = 1 << 20,
    NODE_SIZE = FANOUT * sizeof(uint64_t),
    SPARE_NODES = 4,
};

/* How a value is stored. cache_values.py has the same numbers. */
enum { BYTES, PICKLE, PICKLE_AND_ARRAYS, KINDS = 4 };

typedef _Atomic uint64_t word;

struct header {
    /* The words that cache.py and growth.py use. */
    char reserved[4 * SHMD_LINE];
    alignas(SHMD_LINE) word root[FANOUT];
    /* Where the free room starts, and where the memory that has pages ends. */
    alignas(SHMD_LINE) word top;
    word backed;
    /* The newest entry. Every entry before it is in the index, and this one is or soon will be. */
    word latest;
    /* Counted by processor, or every hit would take this line from all other readers. */
    struct stripe {
        alignas(SHMD_LINE) word hits;
        word misses;
    } stripes[];
};

struct entry {
    /* How many entries there are with this one. */
    uint64_t number;
    /* The size of the bytes or the pickle, times KINDS, plus the kind. Arrays come after that. */
    uint64_t form;
    /* The value follows. */
    unsigned char key[];
};

typedef struct {
    PyObject_HEAD
    char *base;
    struct header *header;
    unsigned stripes;
    /* The constructor's, which own these three and keep the segment mapped during any call. */
    PyObject *arguments;
    PyObject *loads, *loads_with_arrays, *refuse_key;
} Table;

/* Keys. An encoded one starts with its whole size, so none is the beginning of another. */

struct key {
    unsigned char *bytes;
    size_t size;
    unsigned char room[256];
};

static uint32_t size_of(const unsigned char *key)
{
    uint32_t size;
    memcpy(&size, key, sizeof size);
    return size;
}

static void release(struct key *key)
{
    if (key->bytes != key->room)
        PyMem_Free(key->bytes);
}

/* These return false for a key that is not allowed, with or without an exception. */
static inline bool append(struct key *key, const void *bytes, size_t size)
{
    if (key->size + size > sizeof key->room) {
        bool first = key->bytes == key->room;
        if (key->size + size > MAX_KEY)
            return false;
        unsigned char *larger = PyMem_Realloc(first ? NULL : key->bytes, key->size + size);
        if (!larger)
            return PyErr_NoMemory();
        key->bytes = first ? memcpy(larger, key->room, key->size) : larger;
    }
    memcpy(key->bytes + key->size, bytes, size);
    key->size += size;
    return true;
}

static bool append_sized(struct key *key, const char *tag, const char *bytes, Py_ssize_t size)
{
    uint32_t length = (uint32_t)size;
    return append(key, tag, 1) && append(key, &length, sizeof length) &&
           append(key, bytes, (size_t)size);
}

static bool append_text(struct key *key, const char *tag, PyObject *text)
{
    Py_ssize_t size;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &size);
    if (bytes)
        return append_sized(key, tag, bytes, size);
    /* A file name that is not UTF-8 has lone surrogates. */
    PyErr_Clear();
    PyObject *encoded = PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass");
    bool done = encoded && append_sized(key, tag, PyBytes_AsString(encoded), PyBytes_Size(encoded));
    Py_XDECREF(encoded);
    return done;
}

static inline bool append_int(struct key *key, PyObject *number)
{
    int overflow;
    int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (!overflow)
        return append(key, "i", 1) && append(key, &value, sizeof value);
    PyObject *digits = PyNumber_ToBase(number, 16);
    bool done = digits && append_text(key, "I", digits);
    Py_XDECREF(digits);
    return done;
}

static bool append_part(struct key *key, PyObject *part)
{
    if (PyLong_CheckExact(part))
        return append_int(key, part);
    if (PyUnicode_Check(part))
        return append_text(key, "s", part);
    if (PyBytes_Check(part))
        return append_sized(key, "b", PyBytes_AsString(part), PyBytes_Size(part));
    /* Samplers yield NumPy's integers, and a Subset over a tensor yields tensors. */
    PyObject *number = PyBool_Check(part) ? NULL : PyNumber_Index(part);
    bool done = number && append_int(key, number);
    Py_XDECREF(number);
    return done;
}

/* Returns false with an exception. Otherwise the caller releases `key`. */
static bool encode(Table *self, PyObject *given, struct key *key)
{
    key->bytes = key->room;
    key->size = sizeof(uint32_t);
    bool done;
    if (!PyLong_CheckExact(given) && PyTuple_Check(given)) {
        done = append(key, "t", 1);
        for (Py_ssize_t index = 0; done && index < PyTuple_Size(given); index++)
            done = append_part(key, PyTuple_GetItem(given, index));
    } else {
        done = append_part(key, given);
    }
    if (done) {
        memcpy(key->bytes, &(uint32_t){(uint32_t)key->size}, sizeof(uint32_t));
        return true;
    }
    release(key);
    if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
        shmd_discard(PyObject_CallFunctionObjArgs(self->refuse_key, given, NULL));
    }
    return false;
}

/* The finalizer of SplitMix64. */
static uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static uint64_t hash_of(const unsigned char *key)
{
    uint64_t hash = 0, part;
    size_t size = size_of(key), at = 0;
    for (; at + sizeof part <= size; at += sizeof part) {
        memcpy(&part, key + at, sizeof part);
        hash = mix(hash ^ part);
    }
    for (part = 0; size > at; size--)
        part = part << 8 | key[size - 1];
    return mix(hash ^ part);
}

/* The index. */

/* Which slot a key takes in a node at that depth. Keys with one hash part ways by their own bytes,
 * and do so before either ends. */
static unsigned digit(const unsigned char *key, uint64_t hash, size_t depth)
{
    if (depth < HASH_DIGITS)
        return hash >> 4 * depth & 15;
    depth -= HASH_DIGITS;
    return key[depth / 2] >> 4 * (depth % 2) & 15;
}

static struct entry *entry_at(Table *self, uint64_t offset)
{
    return (struct entry *)(self->base + offset);
}

/* Where a key's path ends: in an empty slot, or in one with an entry, which may be another key's. */
struct place {
    word *slot;
    uint64_t held;
    size_t depth;
};

static inline struct place descend(Table *self, const unsigned char *key)
{
    uint64_t hash = hash_of(key);
    word *node = self->header->root;
    for (size_t depth = 0;; depth++) {
        word *slot = node + digit(key, hash, depth);
        uint64_t held = atomic_load_explicit(slot, memory_order_acquire);
        if (!(held & IS_NODE))
            return (struct place){slot, held, depth};
        node = (word *)(self->base + held - IS_NODE);
    }
}

static bool has_key(const struct entry *entry, const struct key *key)
{
    return size_of(entry->key) == key->size && !memcmp(entry->key, key->bytes, key->size);
}

static struct entry *look_up(Table *self, const struct key *key)
{
    uint64_t held = descend(self, key->bytes).held;
    return held && has_key(entry_at(self, held), key) ? entry_at(self, held) : NULL;
}

/* Returns the offset of that much room, or 0 if the backed memory does not have it. */
static uint64_t take(Table *self, uint64_t size)
{
    uint64_t top = atomic_load(&self->header->top);
    do {
        if (top + size > atomic_load(&self->header->backed))
            return 0;
    } while (!atomic_compare_exchange_weak(&self->header->top, &top, top + size));
    return top;
}

/* For room that nobody else has seen. It is lost if more has been taken since. */
static void give_back(Table *self, uint64_t offset, uint64_t size)
{
    atomic_compare_exchange_strong(&self->header->top, &(uint64_t){offset + size}, offset);
}

/* Puts the newest entry in the index, in case its writer has not, and returns it or 0.
 *
 * Writers could put their own entries there and then count them, but one that died in between
 * would leave the count wrong for good. */
static uint64_t link_latest(Table *self)
{
    uint64_t latest = atomic_load(&self->header->latest);
    if (latest) {
        struct place place = descend(self, entry_at(self, latest)->key);
        if (!place.held)
            atomic_compare_exchange_strong(place.slot, &place.held, latest);
    }
    return latest;
}

static uint64_t count_with(Table *self, uint64_t latest)
{
    return latest ? entry_at(self, latest)->number : 0;
}

enum outcome { VACANT, PRESENT, NO_ROOM };

/* Room for nodes, taken along with a large value. During its copy, others may fill its slot and
 * use up the backed memory, and the whole value would be lost for want of a node. */
struct spare {
    uint64_t offset, size;
};

static uint64_t take_node(Table *self, struct spare *spare)
{
    if (!spare->size)
        return take(self, NODE_SIZE);
    spare->size -= NODE_SIZE;
    spare->offset += NODE_SIZE;
    return spare->offset - NODE_SIZE;
}

/* Adds nodes until the key's path ends in an empty slot. Only a newer entry can then fill that. */
static enum outcome clear_path(Table *self, const struct key *key, struct spare *spare)
{
    for (struct place place; (place = descend(self, key->bytes)).held;) {
        const struct entry *other = entry_at(self, place.held);
        if (has_key(other, key))
            return PRESENT;
        uint64_t offset = take_node(self, spare);
        if (!offset)
            return NO_ROOM;
        /* Room that was given back is not zeros. */
        word *node = memset(self->base + offset, 0, NODE_SIZE);
        atomic_init(node + digit(other->key, hash_of(other->key), place.depth + 1), place.held);
        if (!atomic_compare_exchange_strong(place.slot, &place.held, offset + IS_NODE))
            give_back(self, offset, NODE_SIZE);
    }
    return VACANT;
}

/* Makes a finished entry visible, if the outcome is VACANT. */
static enum outcome commit(Table *self, const struct key *key, uint64_t offset, struct spare *spare)
{
    uint64_t latest;
    do {
        latest = link_latest(self);
        enum outcome outcome = clear_path(self, key, spare);
        if (outcome != VACANT)
            return outcome;
        entry_at(self, offset)->number = count_with(self, latest) + 1;
    } while (!atomic_compare_exchange_strong(&self->header->latest, &latest, offset));
    link_latest(self);
    return VACANT;
}

/* Values. */

static void copy(void *to, const void *from, size_t size)
{
    PyThreadState *thread = size >= LONG_COPY ? PyEval_SaveThread() : NULL;
    memcpy(to, from, size);
    if (thread)
        PyEval_RestoreThread(thread);
}

static PyObject *decode(Table *self, struct entry *entry)
{
    char *start = (char *)entry->key + size_of(entry->key);
    Py_ssize_t size = (Py_ssize_t)(entry->form / KINDS);
    unsigned kind = entry->form % KINDS;
    if (kind == BYTES)
        return PyBytes_FromStringAndSize(start, size);
    PyObject *pickle = size <= SMALL_PICKLE ? PyBytes_FromStringAndSize(start, size)
                                            : PyMemoryView_FromMemory(start, size, PyBUF_READ);
    if (!pickle)
        return NULL;
    PyObject *value = kind == PICKLE
                          ? PyObject_CallFunctionObjArgs(self->loads, pickle, NULL)
                          : PyObject_CallFunction(self->loads_with_arrays, "On", pickle,
                                                  (Py_ssize_t)(start + size));
    Py_DECREF(pickle);
    return value;
}

/* Reads a part, which is bytes or a pair of an address and a size. */
static bool bounds_of(PyObject *part, char **start, Py_ssize_t *size)
{
    if (PyBytes_Check(part))
        return PyBytes_AsStringAndSize(part, start, size) == 0;
    Py_ssize_t address;
    if (!PyArg_ParseTuple(part, "nn", &address, size))
        return false;
    *start = (char *)address;
    return true;
}

/* Returns 0 once the key has a value; how far the memory must be backed, if it does not fit; or -1
 * with an exception. */
static int64_t store(Table *self, const struct key *key, uint64_t form, PyObject *parts)
{
    char *from;
    Py_ssize_t length, count = PyTuple_Size(parts);
    uint64_t size = sizeof(struct entry) + key->size;
    for (Py_ssize_t index = 0; index < count; index++) {
        if (!bounds_of(PyTuple_GetItem(parts, index), &from, &length))
            return -1;
        size += (uint64_t)length;
    }
    size += -size % alignof(struct entry);
    struct spare spare = {.size = size >= LONG_COPY ? SPARE_NODES * NODE_SIZE : 0};
    size += spare.size;

    link_latest(self);
    if (look_up(self, key))
        return 0;
    /* Nodes are taken first, so that a lack of room for one does not waste a large value. */
    uint64_t end = atomic_load(&self->header->top) + size;
    if (end > atomic_load(&self->header->backed))
        return (int64_t)end;
    enum outcome outcome = clear_path(self, key, &(struct spare){0});
    uint64_t offset = outcome == VACANT ? take(self, size) : 0;
    if (offset) {
        struct entry *entry = entry_at(self, offset);
        entry->form = form;
        char *to = (char *)memcpy(entry->key, key->bytes, key->size) + key->size;
        for (Py_ssize_t index = 0; index < count; index++, to += length) {
            bounds_of(PyTuple_GetItem(parts, index), &from, &length);
            copy(to, from, (size_t)length);
        }
        uint64_t unused = spare.size;
        spare.offset = offset + size - unused;
        if ((outcome = commit(self, key, offset, &spare)) == VACANT) {
            give_back(self, spare.offset, spare.size);
            return 0;
        }
        /* Not if a node of the index now lies in it. */
        if (spare.size == unused)
            give_back(self, offset, size);
    }
    if (outcome == PRESENT)
        return 0;
    return (int64_t)(atomic_load(&self->header->top) + size + NODE_SIZE);
}

/* The type. _core.pyi describes its methods. */

static unsigned stripes_for(uint64_t capacity)
{
    unsigned stripes = 1;
    while (stripes < MAX_STRIPES && stripes < capacity >> 16)
        stripes *= 2;
    return stripes;
}

static uint64_t header_size(uint64_t capacity)
{
    return sizeof(struct header) + stripes_for(capacity) * sizeof(struct stripe);
}

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Table *self = (Table *)PyType_GenericAlloc(type, 0);
    PyObject *memory;
    unsigned long address, capacity;
    if (!self || !PyArg_ParseTuple(args, "OkkOOO", &memory, &address, &capacity, &self->loads,
                                   &self->loads_with_arrays, &self->refuse_key)) {
        Py_XDECREF(self);
        return NULL;
    }
    self->base = (char *)address;
    self->header = (struct header *)address;
    self->stripes = stripes_for(capacity);
    self->arguments = Py_NewRef(args);
    /* Whoever comes first does this, so a new segment needs nothing but its zeros. */
    atomic_compare_exchange_strong(&self->header->top, &(uint64_t){0}, header_size(capacity));
    return (PyObject *)self;
}

static void table_dealloc(Table *self)
{
    Py_XDECREF(self->arguments);
    shmd_free(self);
}

static PyObject *table_find(Table *self, PyObject *given)
{
    struct key key;
    if (!encode(self, given, &key))
        return NULL;
    struct entry *entry = look_up(self, &key);
    release(&key);
    struct stripe *mine = self->header->stripes + ((unsigned)sched_getcpu() & (self->stripes - 1));
    atomic_fetch_add_explicit(entry ? &mine->hits : &mine->misses, 1, memory_order_relaxed);
    return entry ? decode(self, entry) : Py_NewRef((PyObject *)self);
}

static PyObject *table_has(Table *self, PyObject *given)
{
    struct key key;
    if (!encode(self, given, &key))
        return NULL;
    bool found = look_up(self, &key);
    release(&key);
    return PyBool_FromLong(found);
}

static PyObject *table_put(Table *self, PyObject *args)
{
    PyObject *given, *parts;
    unsigned long kind, size;
    struct key key;
    if (!PyArg_ParseTuple(args, "OkkO!", &given, &kind, &size, &PyTuple_Type, &parts) ||
        !encode(self, given, &key))
        return NULL;
    int64_t result = store(self, &key, size * KINDS + kind, parts);
    release(&key);
    return result < 0 ? NULL : PyLong_FromLongLong(result);
}

static PyObject *table_extend(Table *self, PyObject *given)
{
    uint64_t end, backed = atomic_load(&self->header->backed);
    if (!shmd_integers(&given, 1, &end))
        return NULL;
    while (backed < end)
        if (atomic_compare_exchange_weak(&self->header->backed, &backed, end))
            backed = end;
    return PyLong_FromUnsignedLong(backed);
}

static PyObject *table_counts(Table *self, PyObject *Py_UNUSED(args))
{
    unsigned long hits = 0, misses = 0;
    for (unsigned index = 0; index < self->stripes; index++) {
        hits += atomic_load(&self->header->stripes[index].hits);
        misses += atomic_load(&self->header->stripes[index].misses);
    }
    unsigned long items = count_with(self, link_latest(self));
    return Py_BuildValue("kkkk", hits, misses, items, atomic_load(&self->header->top));
}

static PyType_Spec table_spec = {
    .name = "shmd_client.native._core.CacheTable",
    .basicsize = sizeof(Table),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){
        {Py_tp_new, table_new},
        {Py_tp_dealloc, table_dealloc},
        {Py_tp_methods,
         (PyMethodDef[]){
             {"find", (PyCFunction)table_find, METH_O, NULL},
             {"has", (PyCFunction)table_has, METH_O, NULL},
             {"put", (PyCFunction)table_put, METH_VARARGS, NULL},
             {"extend", (PyCFunction)table_extend, METH_O, NULL},
             {"counts", (PyCFunction)table_counts, METH_NOARGS, NULL},
             {0},
         }},
        {0, NULL},
    },
};

static int add_cache_table(PyObject *module)
{
    return shmd_add_type(module, &table_spec);
}

SHMD_PART(add_cache_table)

SHMD_FUNCTION(cache_header_size, 1, 0)
{
    return PyLong_FromUnsignedLong(header_size(given[0]));
}

/* As memcpy, on addresses. A call through ctypes takes as long as copying 30 KB. */
SHMD_FUNCTION(copy_bytes, 3, 0)
{
    copy((void *)given[0], (const void *)given[1], given[2]);
    Py_RETURN_NONE;
}

SHMD_FUNCTION(view_bytes, 2, 0)
{
    return PyMemoryView_FromMemory((char *)given[0], (Py_ssize_t)given[1], PyBUF_READ);
}
