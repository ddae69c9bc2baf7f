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
    /* Up to this size, a copy of a pickle is cheaper to make than a view of it. */
    SMALL_PICKLE = 512,
    /* From this size, a copy lets other threads run. */
    LONG_COPY = 1 << 20,
    NODE_SIZE = FANOUT * sizeof(uint64_t),
    /* Entries leave this much of the backed memory to nodes. During a large value's copy, others
     * may fill its slot and use up the rest, and the value would be lost for want of a node. */
    FOR_NODES = 4 * NODE_SIZE,
};

/* How a value is stored. pickling/values.py has the same numbers. */
enum { BYTES, PICKLE, PICKLE_AND_ARRAYS, KINDS = 4 };

typedef _Atomic uint64_t word;

struct header {
    /* Words that only Python uses. cache/layout.py has their offsets, and that of `backed`. */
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
    PyObject *loads, *loads_with_arrays, *encode_key;
} Table;

/* Keys. cache/layout.py says how they are encoded. */

struct key {
    const unsigned char *bytes;
    /* NULL, or what has the bytes. */
    PyObject *owner;
    unsigned char room[512];
};

static uint32_t size_of(const unsigned char *key)
{
    uint32_t size;
    memcpy(&size, key, sizeof size);
    return size;
}

/* Leaves all but the commonest keys to Python, where encoding one takes longer than a whole hit.
 * Returns false with an exception. Otherwise the caller releases `owner`. */
static bool encode(Table *self, PyObject *given, struct key *key)
{
    uint32_t size = 0;
    if (PyUnicode_CheckExact(given)) {
        Py_ssize_t length;
        const char *text = PyUnicode_AsUTF8AndSize(given, &length);
        if (text && 9 + (size_t)length <= sizeof key->room) {
            key->room[4] = 's';
            memcpy(key->room + 5, &(uint32_t){(uint32_t)length}, 4);
            memcpy(key->room + 9, text, (size_t)length);
            size = 9 + (uint32_t)length;
        }
    } else if (PyLong_CheckExact(given)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(given, &overflow);
        key->room[4] = 'i';
        memcpy(key->room + 5, &number, 8);
        size = overflow ? 0 : 13;
    }
    key->bytes = memcpy(key->room, &size, 4);
    key->owner = NULL;
    if (size)
        return true;
    PyErr_Clear();
    key->owner = PyObject_CallFunctionObjArgs(self->encode_key, given, NULL);
    return key->owner && (key->bytes = (void *)PyBytes_AsString(key->owner));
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

static bool has_key(const struct entry *entry, const unsigned char *key)
{
    return size_of(entry->key) == size_of(key) && !memcmp(entry->key, key, size_of(key));
}

static struct entry *look_up(Table *self, const unsigned char *key)
{
    uint64_t held = descend(self, key).held;
    return held && has_key(entry_at(self, held), key) ? entry_at(self, held) : NULL;
}

/* Returns the offset of that much room, or 0 if the backed memory does not have it and `spare`. */
static uint64_t take(Table *self, uint64_t size, uint64_t spare)
{
    uint64_t top = atomic_load(&self->header->top);
    do {
        if (top + size + spare > atomic_load(&self->header->backed))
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

/* Adds nodes until the key's path ends in an empty slot. Only a newer entry can then fill that. */
static enum outcome clear_path(Table *self, const unsigned char *key)
{
    for (struct place place; (place = descend(self, key)).held;) {
        const struct entry *other = entry_at(self, place.held);
        if (has_key(other, key))
            return PRESENT;
        uint64_t offset = take(self, NODE_SIZE, 0);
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
static enum outcome commit(Table *self, uint64_t offset)
{
    uint64_t latest;
    do {
        latest = link_latest(self);
        enum outcome outcome = clear_path(self, entry_at(self, offset)->key);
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
    if (size) /* an empty tensor's address is NULL */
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

/* Returns 0 once the key has a value, or how far the memory must be backed if it does not fit. */
static uint64_t store(Table *self, const unsigned char *key, uint64_t kind,
                      const struct shmd_parts *parts)
{
    uint64_t size = sizeof(struct entry) + size_of(key) + parts->total;
    size += -size % alignof(struct entry);

    link_latest(self);
    if (look_up(self, key))
        return 0;
    /* Nodes are taken first, so that a lack of room for one does not waste a large value. */
    uint64_t end = atomic_load(&self->header->top) + size + FOR_NODES;
    if (end > atomic_load(&self->header->backed))
        return end;
    enum outcome outcome = clear_path(self, key);
    uint64_t offset = outcome == VACANT ? take(self, size, FOR_NODES) : 0;
    if (offset) {
        struct entry *entry = entry_at(self, offset);
        entry->form = parts->each[0].size * KINDS + kind;
        char *to = (char *)memcpy(entry->key, key, size_of(key)) + size_of(key);
        for (uint64_t index = 0; index < parts->count; to += parts->each[index++].size)
            copy(to, parts->each[index].start, parts->each[index].size);
        if ((outcome = commit(self, offset)) == VACANT)
            return 0;
        give_back(self, offset, size);
    }
    return outcome == PRESENT ? 0 : atomic_load(&self->header->top) + size + FOR_NODES;
}

/* The type. _core.pyi describes its methods. */

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Table *self = (Table *)PyType_GenericAlloc(type, 0);
    PyObject *memory;
    unsigned long address;
    if (!self || !PyArg_ParseTuple(args, "OkIOOO", &memory, &address, &self->stripes, &self->loads,
                                   &self->loads_with_arrays, &self->encode_key)) {
        Py_XDECREF(self);
        return NULL;
    }
    self->base = (char *)address;
    self->header = (struct header *)address;
    self->arguments = Py_NewRef(args);
    /* Whoever comes first does this, so a new segment needs nothing but its zeros. */
    uint64_t start = sizeof(struct header) + self->stripes * sizeof(struct stripe);
    atomic_compare_exchange_strong(&self->header->top, &(uint64_t){0}, start);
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
    struct entry *entry = look_up(self, key.bytes);
    Py_XDECREF(key.owner);
    struct stripe *mine = self->header->stripes + ((unsigned)sched_getcpu() & (self->stripes - 1));
    atomic_fetch_add_explicit(entry ? &mine->hits : &mine->misses, 1, memory_order_relaxed);
    return entry ? decode(self, entry) : Py_NewRef((PyObject *)self);
}

static PyObject *table_has(Table *self, PyObject *given)
{
    struct key key;
    if (!encode(self, given, &key))
        return NULL;
    bool found = look_up(self, key.bytes);
    Py_XDECREF(key.owner);
    return PyBool_FromLong(found);
}

static PyObject *table_put(Table *self, PyObject *args)
{
    PyObject *given, *list;
    unsigned long kind;
    struct key key;
    if (!PyArg_ParseTuple(args, "OkO", &given, &kind, &list) || !encode(self, given, &key))
        return NULL;
    struct shmd_parts *parts = shmd_parse_parts(list);
    PyObject *end = parts ? PyLong_FromUnsignedLong(store(self, key.bytes, kind, parts)) : NULL;
    PyMem_Free(parts);
    Py_XDECREF(key.owner);
    return end;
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

static PyMethodDef methods[] = {
    {"find", (PyCFunction)table_find, METH_O, NULL},
    {"has", (PyCFunction)table_has, METH_O, NULL},
    {"put", (PyCFunction)table_put, METH_VARARGS, NULL},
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
    return PyMemoryView_FromMemory((char *)given[0], (Py_ssize_t)given[1], PyBUF_READ);
}
