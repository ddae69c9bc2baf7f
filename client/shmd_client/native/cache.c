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
#include "cache_keys.h"

#include <sched.h>

enum {
    ROOTS_PER_STRIPE = 8,
    CHILDREN = 4,
    /* The low bits of `bounds` and of an entry's `extent` are a number of bytes. */
    BYTE_BITS = 45,
    /* From this size, a copy lets other threads run. */
    LONG_COPY = 1 << 20,
    WRITERS_PER_STRIPE = 14,
    /* From `put`: another writer stands in the way. No table ends this low. */
    BUSY = 1,
    /* The stable ABI has PyMemoryView_FromMemory, but names its flags only from 3.11. */
    BUFFER_READ = 0x100,
};

#define EPOCH (UINT64_C(1) << BYTE_BITS)
#define BYTES_OF(bits) ((bits) & (EPOCH - 1))
/* In the `extent` of an entry that has not been discarded. It is a pattern and not one bit, so that
 * a discarder who was stopped cannot mistake a later value's bytes for that word. */
#define LIVE (UINT64_C(0x5a6d3) << BYTE_BITS)

/* How a value is stored. pickling/values.py has the same numbers. */
enum { BYTES, PICKLE, PICKLE_AND_ARRAYS, PLAIN, KINDS };

typedef _Atomic uint64_t word;

struct header {
    /* Words that only Python uses. cache/layout.py has their offsets, and a few of the others. */
    char reserved[4 * SHMD_LINE];
    /* Only in layout 1. The slots at the top of the tree come after the stripes. */
    alignas(SHMD_LINE) word first_node[16];
    /* Where the free room starts. */
    alignas(SHMD_LINE) word top;
    word bounds;
    /* The newest entry. Every entry before it is in the index, and this one is or soon will be. */
    word latest;
    /* How many values the last mending found, and how many have been discarded since. */
    word survivors, discarded;
    /* By processor, or every hit would take this line from all other readers. */
    struct stripe {
        alignas(SHMD_LINE) word hits;
        word misses;
        word writers[WRITERS_PER_STRIPE];
    } stripes[];
};

/* What comes just before an entry. Offsets in slots are those of the entries themselves. */
struct branch {
    uint64_t note_size;
    word children[CHILDREN];
    /* The entry's size, to the end of its note, and LIVE. */
    word extent;
};

struct entry {
    /* How many entries there are with this one, counting discarded ones. */
    uint64_t number;
    /* The size of the bytes or the pickle, times KINDS, plus the kind. Arrays come after that. */
    uint64_t form;
    /* The value follows, and then the note. */
    unsigned char key[];
};

typedef struct {
    PyObject_HEAD
    char *base;
    struct header *header;
    word *roots;
    unsigned layout, stripes, root_count;
    /* The constructor's, which own the functions and keep the segment mapped during any call. */
    PyObject *arguments;
    PyObject *loads[KINDS], *encode_key;
} Table;

/* Where a key's path ends: in an empty slot, or in one that holds an entry. */
struct place {
    word *slot;
    uint64_t held;
};

static struct entry *entry_at(Table *self, uint64_t offset)
{
    return (struct entry *)(self->base + offset);
}

static struct branch *branch_at(Table *self, uint64_t offset)
{
    return (struct branch *)(self->base + offset) - 1;
}

/* `seen` is an earlier value of `bounds`. Unless it is outdated, all that was read since is true. */
static bool is_outdated(Table *self, uint64_t seen)
{
    atomic_thread_fence(memory_order_acquire);
    return (atomic_load(&self->header->bounds) ^ seen) >= EPOCH;
}

/* Where the usable memory ends, or 0 if `seen` is outdated. */
static uint64_t usable(Table *self, uint64_t seen)
{
    uint64_t bounds = atomic_load(&self->header->bounds);
    return is_outdated(self, seen) ? 0 : BYTES_OF(bounds);
}

/* Returns the offset of that much room, or 0 if the usable memory does not have it and `spare`. */
static uint64_t take(Table *self, uint64_t size, uint64_t spare, uint64_t seen)
{
    uint64_t top = atomic_load(&self->header->top);
    do {
        if (top + size + spare > usable(self, seen))
            return 0;
    } while (!atomic_compare_exchange_weak(&self->header->top, &top, top + size));
    return top;
}

/* For room that nobody else has seen. It is lost if more has been taken since. */
static void give_back(Table *self, uint64_t offset, uint64_t size)
{
    atomic_compare_exchange_strong(&self->header->top, &(uint64_t){offset + size}, offset);
}

enum outcome { VACANT, PRESENT, NO_ROOM };

/* The index of layout 1: a hash trie, whose entries have no branch. A node has 16 slots, chosen by
 * the next four bits of the hash. A slot goes from empty to an entry, and from an entry to a node
 * that holds that entry. */

enum {
    HASH_DIGITS = 16,
    /* In a slot, whose other bits are an offset in the segment. */
    IS_NODE = 1,
    NODE_SIZE = 16 * sizeof(word),
    /* Entries leave this much of the usable memory to nodes. During a large value's copy, others
     * may fill its slot and use up the rest, and the value would be lost for want of a node. */
    FOR_NODES = 4 * NODE_SIZE,
};

/* Keys with one hash part ways by their own bytes, and do so before either ends. */
static unsigned digit(const unsigned char *key, uint64_t hash, size_t depth)
{
    if (depth < HASH_DIGITS)
        return hash >> 4 * depth & 15;
    depth -= HASH_DIGITS;
    return key[depth / 2] >> 4 * (depth % 2) & 15;
}

/* The entry that it finds may be another key's. */
static struct place descend_nodes(Table *self, const unsigned char *key, size_t *depth)
{
    uint64_t hash = hash_of(key);
    word *node = self->header->first_node;
    for (*depth = 0;; ++*depth) {
        word *slot = node + digit(key, hash, *depth);
        uint64_t held = atomic_load(slot);
        if (!(held & IS_NODE))
            return (struct place){slot, held};
        node = (word *)(self->base + held - IS_NODE);
    }
}

/* Adds nodes until the key's path ends in an empty slot. Only a newer entry can then fill that. */
static enum outcome add_nodes(Table *self, const unsigned char *key)
{
    size_t depth;
    for (struct place place; (place = descend_nodes(self, key, &depth)).held;) {
        const struct entry *other = entry_at(self, place.held);
        if (same_key(other->key, key))
            return PRESENT;
        uint64_t offset = take(self, NODE_SIZE, 0, 0);
        if (!offset)
            return NO_ROOM;
        /* Room that was given back is not zeros. */
        word *node = memset(self->base + offset, 0, NODE_SIZE);
        atomic_init(node + digit(other->key, hash_of(other->key), depth + 1), place.held);
        if (!atomic_compare_exchange_strong(place.slot, &place.held, offset + IS_NODE))
            give_back(self, offset, NODE_SIZE);
    }
    return VACANT;
}

/* The release that made such a cache may still be reading it, and cannot decode this one's values.
 * So they go under keys with another tag. This switches a key between the two. */
static unsigned char *retag(unsigned char *key)
{
    key[4] ^= 0x80;
    return key;
}

/* The index. */

/* 0 if no whole entry is at that offset. */
static uint64_t extent_at(Table *self, uint64_t offset, uint64_t seen)
{
    if (!offset || offset > usable(self, seen))
        return 0;
    uint64_t extent = atomic_load(&branch_at(self, offset)->extent);
    return offset + BYTES_OF(extent) <= usable(self, seen) ? extent : 0;
}

/* Finds the key's value, or the entry at the offset `wanted` even if that has been discarded. */
static inline struct place descend(Table *self, const unsigned char *key, uint64_t wanted,
                                   uint64_t seen)
{
    if (self->layout == 1) {
        struct place place = descend_nodes(self, key, &(size_t){0});
        bool found = place.held && same_key(entry_at(self, place.held)->key, key);
        return (struct place){place.slot, found ? place.held : 0};
    }
    uint64_t hash = hash_of(key);
    word *slot = self->roots + (hash & (self->root_count - 1));
    for (;; hash = hash << 2 | hash >> 62) {
        uint64_t held = atomic_load(slot), extent = extent_at(self, held, seen);
        if (!extent)
            return (struct place){slot, 0};
        bool may_match = extent >= LIVE + sizeof(struct entry) + size_of(key);
        if (held == wanted || (may_match && same_key(entry_at(self, held)->key, key)))
            return (struct place){slot, held};
        slot = branch_at(self, held)->children + (hash >> 62);
    }
}

static inline uint64_t look_up(Table *self, unsigned char *key, uint64_t seen)
{
    uint64_t held = descend(self, key, 0, seen).held;
    if (!held && self->layout == 1) {
        held = descend(self, retag(key), 0, seen).held;
        retag(key);
    }
    return held;
}

/* Puts the newest entry in the index, in case its writer has not, and returns it or 0.
 *
 * Writers could put their own entries there and then count them, but one that died in between
 * would leave the count wrong for good. */
static uint64_t link_latest(Table *self, uint64_t seen)
{
    uint64_t latest = atomic_load(&self->header->latest);
    if (latest) {
        struct place place = descend(self, entry_at(self, latest)->key, latest, seen);
        if (!place.held)
            atomic_compare_exchange_strong(place.slot, &place.held, latest);
    }
    return latest;
}

static uint64_t count_with(Table *self, uint64_t latest)
{
    return latest ? entry_at(self, latest)->number : atomic_load(&self->header->survivors);
}

static enum outcome clear_path(Table *self, const unsigned char *key, uint64_t seen)
{
    if (self->layout == 1)
        return add_nodes(self, key);
    return descend(self, key, 0, seen).held ? PRESENT : VACANT;
}

/* Makes a finished entry visible, if the outcome is VACANT. */
static enum outcome commit(Table *self, const unsigned char *key, uint64_t offset, uint64_t seen)
{
    uint64_t latest;
    do {
        latest = link_latest(self, seen);
        enum outcome outcome = clear_path(self, key, seen);
        if (outcome != VACANT)
            return outcome;
        entry_at(self, offset)->number = count_with(self, latest) + 1;
    } while (!atomic_compare_exchange_strong(&self->header->latest, &latest, offset));
    link_latest(self, seen);
    return VACANT;
}

/* Mending. */

struct census {
    uint64_t items, top;
};

static uint64_t first_offset(Table *self)
{
    return (uint64_t)((char *)(self->roots + self->root_count) - self->base);
}

static uint64_t aligned(uint64_t size)
{
    return size + -size % alignof(struct entry);
}

static void walk(Table *self, word *slots, unsigned count, uint64_t seen, bool mends,
                 struct census *sum)
{
    for (word *slot = slots; slot < slots + count; slot++) {
        uint64_t held = atomic_load(slot), extent = extent_at(self, held, seen);
        if (extent) {
            uint64_t end = aligned(held + BYTES_OF(extent));
            sum->items += extent >= LIVE;
            sum->top = end > sum->top ? end : sum->top;
            walk(self, branch_at(self, held)->children, CHILDREN, seen, mends, sum);
        } else if (held && mends && !is_outdated(self, seen)) {
            atomic_store(slot, 0);
        }
    }
}

/* What a cut has left. */
static struct census survey(Table *self, uint64_t seen, bool mends)
{
    struct census sum = {0, first_offset(self)};
    Py_BEGIN_ALLOW_THREADS
    walk(self, self->roots, self->root_count, seen, mends, &sum);
    Py_END_ALLOW_THREADS
    return sum;
}

static struct stripe *stripe_at(Table *self, unsigned index)
{
    return self->header->stripes + (index & (self->stripes - 1));
}

static word *writer_at(Table *self, unsigned index)
{
    return stripe_at(self, index / WRITERS_PER_STRIPE)->writers + index % WRITERS_PER_STRIPE;
}

/* Returns the word that now shows this writer, or NULL if all are in use. */
static word *enter(Table *self, uint64_t token)
{
    unsigned first = (unsigned)sched_getcpu() * WRITERS_PER_STRIPE;
    for (unsigned step = 0; step < self->stripes * WRITERS_PER_STRIPE; step++)
        if (atomic_compare_exchange_strong(writer_at(self, first + step), &(uint64_t){0}, token))
            return writer_at(self, first + step);
    return NULL;
}

static void mend_if_alone(Table *self, const word *mine, uint64_t seen)
{
    for (unsigned index = 0; index < self->stripes * WRITERS_PER_STRIPE; index++)
        if (writer_at(self, index) != mine && atomic_load(writer_at(self, index)))
            return;
    /* Another may have mended it and left. None can do so from now on, as it would see this one. */
    if (atomic_load(&self->header->bounds) != seen)
        return;
    struct census sum = survey(self, seen, true);
    atomic_store(&self->header->top, sum.top);
    atomic_store(&self->header->latest, 0);
    atomic_store(&self->header->survivors, sum.items);
    atomic_store(&self->header->discarded, 0);
    atomic_compare_exchange_strong(&self->header->bounds, &seen, seen + EPOCH);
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
    PyObject *end = parts ? PyLong_FromUnsignedLong(put(self, key.bytes, kind, parts, token)) : NULL;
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
        if (extent >= LIVE &&
            atomic_compare_exchange_strong(&branch_at(self, offset)->extent, &extent, extent - LIVE))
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
