/* Collectives among the ranks of one node.
 *
 * Ranks move in rounds. In each, a rank writes its own slot, waits until all have, and reads the
 * others'. A slot has three buffers, used in turn: one is written in round r, combined in place
 * after it, read after round r + 1, and free once everyone has reached round r + 2.
 *
 * The first round of a call also carries each rank's summary of the call. Everyone sees all
 * the summaries and reaches the same verdict before any tensor changes, so a disagreement leaves
 * the ranks in step.
 */
#ifndef SHMD_COLLECTIVE_H
#define SHMD_COLLECTIVE_H

#include "combine.h"
#include "view.h"
#include "wait.h"

#define SHMD_BUFFERS 3

struct shmd_summary {
    uint64_t signature; /* must be equal in all ranks */
    uint64_t balance;   /* must sum to 0 over the ranks: see collective.c */
    uint64_t longest;   /* in bytes; the greatest of all ranks' sets the number of rounds */
    uint64_t gives, expects; /* bytes, for the error message */
    double factor;
};

/* What precedes a buffer's data. A rank that sees the round has fetched the summary with it. */
struct shmd_header {
    _Atomic uint64_t round; /* the last for which its rank has written the buffer */
    struct shmd_summary summary;
};

/* The shared memory is a line for the wake-up word, and then each rank's buffers. */
struct shmd_team {
    shmd_wakeup *wakeup;
    char *buffers;
    int rank, size;
    size_t capacity; /* of one buffer's data */
    uint64_t round;

    /* The rest describes the call in progress. The arrays have an entry for each rank. */
    struct shmd_summary summary;
    struct shmd_view *inputs, *outputs;
    const char **sources;
    double *factors;
    shmd_kernel *kernel;
    enum shmd_op op;
    /* Called after each slice of a wait, with the seconds so far. It ends the wait by raising. */
    PyObject *watch;
    PyThreadState *thread;
};

/* distributed/collectives/plans.py has the same order. */
enum shmd_pattern {
    /* Combines everyone's inputs[0] into outputs[0], which may be the same view. It is empty in a
     * rank that does not want the result. */
    SHMD_REDUCE,
    /* Combines everyone's inputs[r] into outputs[0] of rank r. */
    SHMD_REDUCE_SCATTER,
    /* Copies inputs[r] to rank r, and rank r's to outputs[r]. */
    SHMD_EXCHANGE,
    /* The same, where a rank's inputs, other than empty ones, are all one view. */
    SHMD_SPREAD,
};

enum shmd_outcome { SHMD_DONE, SHMD_DISAGREED, SHMD_INTERRUPTED };

static inline struct shmd_header *shmd_header_of(const struct shmd_team *team, int rank,
                                                 uint64_t round)
{
    size_t index = (size_t)rank * SHMD_BUFFERS + round % SHMD_BUFFERS;
    return (struct shmd_header *)(team->buffers + index * (SHMD_LINE + team->capacity));
}

/* Whether the rank has yet to reach the round that this one is in. */
static inline bool shmd_is_late(const struct shmd_team *team, int rank)
{
    struct shmd_header *header = shmd_header_of(team, rank, team->round);
    return atomic_load_explicit(&header->round, memory_order_acquire) < team->round;
}

/* Runs the call that `team` describes. It releases the GIL meanwhile. */
enum shmd_outcome shmd_run(struct shmd_team *team, enum shmd_pattern pattern);

#endif
