/* A cache's layout, its index and their mending. It is part of cache.c, which explains it. */
#include "cache_keys.h"

#include <sched.h>

enum {
    ROOTS_PER_STRIPE = 8,
    CHILDREN = 4,
    /* The low bits of `bounds` and of an entry's `extent` are a number of bytes. */
    BYTE_BITS = 45,
    WRITERS_PER_STRIPE = 14,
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

/* `seen` is an earlier value of `bounds`. Unless it is outdated, what was read since holds. */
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
