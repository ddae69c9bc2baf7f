/* Collectives among the ranks of one node.
 *
 * Ranks move in rounds. In each, a rank writes its own slot, publishes that, waits until all have,
 * and reads the others'. News takes a while to reach another core, so a rank publishes the next
 * round before it finishes reading this one. A slot has four buffers, used in turn: one is written
 * for round r, combined in place after it, read until round r + 3 is published, and free once
 * everyone has done that.
 *
 * The first round of a call also carries each rank's summary of the call. Everyone sees all
 * the summaries and reaches the same verdict before any tensor changes, so a disagreement leaves
 * the ranks in step.
 */
#include "combine.h"
#include "view.h"
#include "wait.h"

#define BUFFERS 4
/* Up to here one round beats two, although every rank then combines everything. */
#define ONE_ROUND_BYTES (32 << 10)

struct summary {
    uint64_t signature; /* must be equal in all ranks */
    uint64_t balance;   /* must sum to 0 over the ranks: see `transfer` */
    uint64_t longest;   /* in bytes; the greatest of all ranks' sets the number of rounds */
    uint64_t gives, expects; /* bytes, for the error message */
    double factor;
};

/* What precedes a buffer's data. A rank that sees the round has fetched the summary with it. */
struct header {
    _Atomic uint64_t round; /* the last for which its rank has written the buffer */
    struct summary summary;
};

/* One rank's view of the node, for one call. The shared memory is a line for the wake-up word, and
 * then each rank's buffers. */
struct team {
    shmd_wakeup *wakeup;
    char *buffers;
    int rank, size;
    size_t capacity; /* of one buffer's data */
    uint64_t round;

    /* The rest describes the call. The arrays have an entry for each rank. */
    struct summary summary;
    struct shmd_view *inputs, *outputs;
    const char **sources;
    double *factors;
    shmd_kernel *kernel;
    enum shmd_op op;
    /* Called after each slice of a wait, with the seconds so far. It ends the wait by raising. */
    PyObject *watch;
    PyThreadState *thread;
};

/* distributed/calls.py has the same order. */
enum pattern {
    /* Combines everyone's inputs[0] into outputs[0], which may be the same view. It is empty in a
     * rank that does not want the result. */
    REDUCE,
    /* Combines everyone's inputs[r] into outputs[0] of rank r. */
    REDUCE_SCATTER,
    /* Copies inputs[r] to rank r, and rank r's to outputs[r]. */
    EXCHANGE,
    /* The same, where a rank's inputs, other than empty ones, are all one view. */
    SPREAD,
};

enum outcome { DONE, DISAGREED, INTERRUPTED };

static struct header *header_of(const struct team *team, int rank, uint64_t round)
{
    size_t index = (size_t)rank * BUFFERS + round % BUFFERS;
    return (struct header *)(team->buffers + index * (SHMD_LINE + team->capacity));
}

/* Whether the rank has yet to reach the round that this one is in. */
static bool is_late(const struct team *team, int rank)
{
    return header_of(team, rank, team->round)->round < team->round;
}

static char *data_of(const struct team *team, int rank, uint64_t round)
{
    return (char *)header_of(team, rank, round) + SHMD_LINE;
}

/* One rank's share of a buffer. */
static size_t share_of(const struct team *team)
{
    return team->capacity / (size_t)team->size / SHMD_LINE * SHMD_LINE;
}

static bool all_arrived(void *context)
{
    struct team *team = context;
    for (int rank = 0; rank < team->size; rank++)
        if (is_late(team, rank))
            return false;
    return true;
}

/* Says that this rank has written its buffer for the next round. */
static void publish(struct team *team, bool first)
{
    struct header *mine = header_of(team, team->rank, ++team->round);
    if (first)
        mine->summary = team->summary;
    /* These are sequentially consistent, so the last rank to arrive sees that it is the last, and
     * either sees a sleeper's bit or is seen by that sleeper. */
    mine->round = team->round;
    if (*team->wakeup & 1 && all_arrived(team))
        shmd_notify(team->wakeup);
}

/* Waits until every rank has published what this one has. A first round compares the summaries. */
static enum outcome meet(struct team *team, bool first)
{
    double began = 0;
    for (bool spin = true; !all_arrived(team); spin = false) {
        began = spin ? shmd_now() : began;
        if (shmd_wait_slice(team->wakeup, all_arrived, team, SHMD_SLICE_SECONDS, spin))
            break;
        PyEval_RestoreThread(team->thread);
        bool raised = PyErr_CheckSignals() ||
                      shmd_discard(PyObject_CallFunction(team->watch, "d", shmd_now() - began));
        team->thread = PyEval_SaveThread();
        if (raised)
            return INTERRUPTED;
    }
    uint64_t balance = 0;
    for (int rank = 0; first && rank < team->size; rank++) {
        const struct summary *theirs = &header_of(team, rank, team->round)->summary;
        if (theirs->signature != team->summary.signature)
            return DISAGREED;
        balance += theirs->balance;
        team->factors[rank] = theirs->factor;
        if (theirs->longest > team->summary.longest)
            team->summary.longest = theirs->longest;
    }
    return balance ? DISAGREED : DONE;
}

/* A hash of one transfer. The sender adds it to its balance and the receiver subtracts it, so the
 * balances sum to 0 if every pair agrees on its size. That checks all pairs with a word a rank. */
static uint64_t transfer(int from, int to, size_t nbytes)
{
    uint64_t mixed = ((uint64_t)from << 32 | (uint64_t)to) * 0x9e3779b97f4a7c15 + nbytes;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
}

static void declare(struct team *team, int peer, size_t gives, size_t expects)
{
    struct summary *summary = &team->summary;
    summary->balance += transfer(team->rank, peer, gives) - transfer(peer, team->rank, expects);
    summary->gives += gives;
    summary->expects += expects;
    if (gives > summary->longest)
        summary->longest = gives;
}

/* Combines what every rank put at `offset` for a round, except that this rank's is at `own`. */
static void combine(struct team *team, uint64_t round, size_t offset, size_t nbytes,
                    const char *own, char *target, char *copy)
{
    for (int rank = 0; rank < team->size; rank++)
        team->sources[rank] = rank == team->rank ? own : data_of(team, rank, round) + offset;
    team->kernel(&(struct shmd_combination){
        team->op, team->size, team->sources, team->factors, team->size, nbytes, target, copy});
}

static enum outcome reduce_at_once(struct team *team)
{
    const struct shmd_view *view = team->inputs, *output = team->outputs;
    char *mine = data_of(team, team->rank, team->round + 1);
    shmd_pack(view, 0, view->nbytes, mine);
    publish(team, true);
    enum outcome outcome = meet(team, true);
    if (outcome || !output->nbytes)
        return outcome;
    /* Others are reading the first half of the buffer. */
    char *target = output->layout ? mine + team->capacity / 2 : shmd_bytes_at(output, 0);
    /* From the copy: a tensor that the ranks share may hold another's result by now. */
    combine(team, team->round, 0, view->nbytes, mine, target, NULL);
    if (output->layout)
        shmd_unpack(output, 0, view->nbytes, target);
    return DONE;
}

/* Publishes the chunk that starts `at`. This rank's own share stays in a contiguous tensor. */
static void offer_shares(struct team *team, size_t at, size_t share)
{
    char *mine = data_of(team, team->rank, team->round + 1);
    for (int rank = 0; rank < team->size; rank++, mine += share)
        if (rank != team->rank || team->inputs->layout)
            shmd_pack(team->inputs, at + (size_t)rank * share, share, mine);
    publish(team, at == 0);
}

/* The tensor goes in chunks, of which each rank combines one share. It leaves the result over its
 * neighbour's input, whose cache lines it has just fetched, and the others collect that a round
 * later, once the next chunk is combined. */
static enum outcome reduce_in_shares(struct team *team)
{
    const struct shmd_view *view = team->inputs, *output = team->outputs;
    int me = team->rank, size = team->size;
    size_t even = (view->nbytes / (size_t)size / SHMD_LINE + 1) * SHMD_LINE;
    size_t share = even < share_of(team) ? even : share_of(team), chunk = share * (size_t)size;
    size_t offset = (size_t)me * share;
    bool wanted = output->nbytes;
    offer_shares(team, 0, share);
    for (size_t at = 0; at < view->nbytes + chunk; at += chunk) {
        enum outcome outcome = meet(team, at == 0);
        if (outcome)
            return outcome;
        uint64_t round = team->round;
        size_t nbytes = shmd_clip(view->nbytes, at + offset, share);
        if (nbytes) {
            char *packed = data_of(team, me, round) + offset;
            char *own = view->layout ? packed : shmd_bytes_at(view, at + offset);
            char *result = data_of(team, (me + 1) % size, round) + offset;
            char *copy = wanted && !output->layout ? shmd_bytes_at(output, at + offset) : NULL;
            combine(team, round, offset, nbytes, own, result, copy);
            if (wanted && !copy)
                shmd_unpack(output, at + offset, nbytes, result);
        }
        if (at < view->nbytes)
            offer_shares(team, at + chunk, share);
        for (int step = 1; wanted && at && step < size; step++) {
            int rank = (me + step) % size;
            size_t theirs = (size_t)rank * share;
            const char *result = data_of(team, (rank + 1) % size, round - 1) + theirs;
            shmd_unpack(output, at - chunk + theirs, share, result);
        }
    }
    return DONE;
}

static enum outcome reduce(struct team *team)
{
    size_t nbytes = team->inputs->nbytes;
    int me = team->rank;
    /* If each rank's size is its neighbour's, all are equal. */
    team->summary.balance = transfer(me, 0, nbytes) - transfer((me + 1) % team->size, 0, nbytes);
    team->summary.gives = team->summary.expects = nbytes;
    bool small = nbytes * (size_t)team->size <= ONE_ROUND_BYTES && nbytes <= team->capacity / 2;
    return small ? reduce_at_once(team) : reduce_in_shares(team);
}

/* Publishes a piece of the `common` input, or else of each. This rank's own stays in a contiguous
 * tensor. */
static void offer_pieces(struct team *team, size_t at, size_t piece, const struct shmd_view *common)
{
    char *mine = data_of(team, team->rank, team->round + 1);
    if (common)
        shmd_pack(common, at, piece, mine);
    for (int rank = 0; !common && rank < team->size; rank++, mine += piece)
        if (rank != team->rank || team->inputs[rank].layout)
            shmd_pack(&team->inputs[rank], at, piece, mine);
    publish(team, at == 0);
}

/* This rank's piece for itself, in the round that it last published. It comes from the tensor if it
 * can, since the others are fetching the buffer's cache lines. */
static const char *own_piece(const struct team *team, size_t at, size_t offset)
{
    const struct shmd_view *input = &team->inputs[team->rank];
    bool packed = input->layout || at >= input->nbytes;
    return packed ? data_of(team, team->rank, team->round) + offset : shmd_bytes_at(input, at);
}

static enum outcome reduce_scatter(struct team *team)
{
    const struct shmd_view *output = team->outputs;
    size_t piece = share_of(team), offset = (size_t)team->rank * piece;
    for (int rank = 0; rank < team->size; rank++)
        declare(team, rank, team->inputs[rank].nbytes, output->nbytes);
    offer_pieces(team, 0, piece, NULL);
    for (size_t at = 0; at == 0 || at < team->summary.longest; at += piece) {
        enum outcome outcome = meet(team, at == 0);
        if (outcome)
            return outcome;
        uint64_t round = team->round;
        const char *own = own_piece(team, at, offset);
        if (at + piece < team->summary.longest)
            offer_pieces(team, at + piece, piece, NULL);
        if (at >= output->nbytes)
            continue;
        char *spare = data_of(team, team->rank, round) + offset;
        char *target = output->layout ? spare : shmd_bytes_at(output, at);
        combine(team, round, offset, shmd_clip(output->nbytes, at, piece), own, target, NULL);
        if (output->layout)
            shmd_unpack(output, at, piece, target);
    }
    return DONE;
}

static enum outcome exchange(struct team *team, bool alike)
{
    int me = team->rank, size = team->size;
    const struct shmd_view *outputs = team->outputs, *common = NULL;
    for (int rank = 0; rank < size; rank++) {
        declare(team, rank, team->inputs[rank].nbytes, outputs[rank].nbytes);
        if (alike && (!common || team->inputs[rank].nbytes))
            common = &team->inputs[rank];
    }
    size_t piece = alike ? team->capacity : share_of(team), offset = alike ? 0 : (size_t)me * piece;
    offer_pieces(team, 0, piece, common);
    for (size_t at = 0; at == 0 || at < team->summary.longest; at += piece) {
        enum outcome outcome = meet(team, at == 0);
        if (outcome)
            return outcome;
        uint64_t round = team->round;
        /* Its own piece goes first, in case another's lands on that input. After the first round
         * it goes as soon as it is published, while the input is still in the cache. */
        if (at == 0)
            shmd_unpack(&outputs[me], 0, piece, own_piece(team, 0, offset));
        if (at + piece < team->summary.longest) {
            offer_pieces(team, at + piece, piece, common);
            shmd_unpack(&outputs[me], at + piece, piece, own_piece(team, at + piece, offset));
        }
        for (int step = 1; step < size; step++) {
            int rank = (me + step) % size;
            shmd_unpack(&outputs[rank], at, piece, data_of(team, rank, round) + offset);
        }
    }
    return DONE;
}

static bool parse_integers(PyObject *tuple, int count, uint64_t *values)
{
    for (int index = 0; index < count; index++) {
        PyObject *item = PyTuple_GetItem(tuple, index);
        if (!item)
            return false;
        values[index] = PyLong_AsUnsignedLong(item);
    }
    return !PyErr_Occurred();
}

/* From (address, rank, size, capacity). This rank's headers say which round it is in. */
static bool parse_team(PyObject *tuple, struct team *team)
{
    uint64_t given[4];
    if (!parse_integers(tuple, 4, given))
        return false;
    char *address = (char *)(uintptr_t)given[0];
    *team = (struct team){
        .wakeup = (shmd_wakeup *)address, .buffers = address + SHMD_LINE,
        .rank = (int)given[1], .size = (int)given[2], .capacity = given[3],
    };
    for (uint64_t buffer = 0; buffer < BUFFERS; buffer++) {
        uint64_t round = header_of(team, team->rank, buffer)->round;
        if (round > team->round)
            team->round = round;
    }
    return true;
}

/* From a list, which may leave out empty views at its end, or from one view to divide evenly. */
static bool parse_views(PyObject *given, int size, struct shmd_view *views)
{
    bool divided = !PyList_Check(given);
    struct shmd_view part = {0};
    if (divided && !shmd_parse_view(given, &part))
        return false;
    part.nbytes /= (size_t)size;
    for (int rank = 0; rank < size; rank++, part.start += part.nbytes) {
        if (divided || rank >= PyList_Size(given))
            views[rank] = part;
        else if (!shmd_parse_view(PyList_GetItem(given, rank), &views[rank]))
            return false;
    }
    return true;
}

static PyObject *list_summaries(const struct team *team)
{
    PyObject *summaries = PyList_New(team->size);
    for (int rank = 0; summaries && rank < team->size; rank++) {
        const struct summary *each = &header_of(team, rank, team->round)->summary;
        PyObject *item = Py_BuildValue("kkk", each->signature, each->gives, each->expects);
        if (!item || PyList_SetItem(summaries, rank, item) < 0)
            Py_CLEAR(summaries);
    }
    return summaries;
}

/* Takes a team, a call, its inputs and outputs, and `watch`. One thread at a time may be in it. */
SHMD_FUNCTION(team_run, 0, 5)
{
    struct team team;
    uint64_t call[4];
    if (!parse_team(objects[0], &team) || !parse_integers(objects[1], 4, call))
        return NULL;
    struct shmd_view inputs[team.size], outputs[team.size];
    const char *sources[team.size];
    double factors[team.size], factor = PyFloat_AsDouble(PyTuple_GetItem(objects[1], 4));
    if (PyErr_Occurred() || !parse_views(objects[2], team.size, inputs) ||
        !parse_views(objects[3], team.size, outputs))
        return NULL;
    int pattern = (int)call[0], element = (int)call[2], op = (int)call[3];
    if (!shmd_can_combine(element, op))
        return PyErr_Format(PyExc_ValueError, "no operation %d on element %d", op, element);
    if (pattern == REDUCE && outputs->nbytes && outputs->nbytes != inputs->nbytes)
        return PyErr_Format(PyExc_ValueError, "the output must be empty or as long as the input");
    team.summary = (struct summary){.signature = call[1], .factor = factor};
    team.inputs = inputs;
    team.outputs = outputs;
    team.sources = sources;
    team.factors = factors;
    team.kernel = shmd_instruction_sets()->by_element[element];
    team.op = op;
    team.watch = objects[4];
    team.thread = PyEval_SaveThread();
    enum outcome outcome = pattern == REDUCE           ? reduce(&team)
                           : pattern == REDUCE_SCATTER ? reduce_scatter(&team)
                                                       : exchange(&team, pattern == SPREAD);
    PyEval_RestoreThread(team.thread);
    if (outcome == DISAGREED)
        return list_summaries(&team);
    return outcome == DONE ? Py_NewRef(Py_None) : NULL;
}

/* Takes a rank and a team. */
SHMD_FUNCTION(team_awaits, 1, 1)
{
    struct team team;
    return parse_team(objects[0], &team) ? PyBool_FromLong(is_late(&team, (int)given[0])) : NULL;
}

/* Takes a size and a capacity. */
SHMD_FUNCTION(team_footprint, 2, 0)
{
    return PyLong_FromSize_t(SHMD_LINE + given[0] * BUFFERS * (SHMD_LINE + given[1]));
}
