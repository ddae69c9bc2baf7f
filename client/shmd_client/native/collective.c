#include "collective.h"

/* Up to here one round beats two, although every rank then combines everything. */
#define ONE_ROUND_BYTES (32 << 10)

static char *data_of(const struct shmd_team *team, int rank, uint64_t round)
{
    return (char *)shmd_header_of(team, rank, round) + SHMD_LINE;
}

/* One rank's share of a buffer. */
static size_t share_of(const struct shmd_team *team)
{
    return team->capacity / (size_t)team->size / SHMD_LINE * SHMD_LINE;
}

static bool all_arrived(void *context)
{
    struct shmd_team *team = context;
    for (int rank = 0; rank < team->size; rank++)
        if (shmd_is_late(team, rank))
            return false;
    return true;
}

static bool keep_waiting(struct shmd_team *team, double began)
{
    PyEval_RestoreThread(team->thread);
    bool fine = !PyErr_CheckSignals() &&
                !shmd_discard(PyObject_CallFunction(team->watch, "d", shmd_now() - began));
    team->thread = PyEval_SaveThread();
    return fine;
}

/* Publishes what this rank wrote for the next round, and waits for everyone else's. */
static bool meet(struct shmd_team *team)
{
    struct shmd_header *mine = shmd_header_of(team, team->rank, ++team->round);
    atomic_store_explicit(&mine->round, team->round, memory_order_release);
    /* So that of two ranks that arrive together, at least one sees the other and wakes the rest. */
    atomic_thread_fence(memory_order_seq_cst);
    if (all_arrived(team)) {
        shmd_notify(team->wakeup);
        return true;
    }
    double began = shmd_now();
    for (bool first = true;; first = false) {
        if (shmd_wait_slice(team->wakeup, all_arrived, team, SHMD_SLICE_SECONDS, first))
            return true;
        if (!keep_waiting(team, began))
            return false;
    }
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

static void declare(struct shmd_team *team, int peer, size_t gives, size_t expects)
{
    struct shmd_summary *summary = &team->summary;
    summary->balance += transfer(team->rank, peer, gives) - transfer(peer, team->rank, expects);
    summary->gives += gives;
    summary->expects += expects;
    if (gives > summary->longest)
        summary->longest = gives;
}

/* `meet`, which in a call's first round also compares the summaries. */
static enum shmd_outcome advance(struct shmd_team *team, bool first)
{
    if (first)
        shmd_header_of(team, team->rank, team->round + 1)->summary = team->summary;
    if (!meet(team))
        return SHMD_INTERRUPTED;
    uint64_t balance = 0;
    for (int rank = 0; first && rank < team->size; rank++) {
        const struct shmd_summary *theirs = &shmd_header_of(team, rank, team->round)->summary;
        if (theirs->signature != team->summary.signature)
            return SHMD_DISAGREED;
        balance += theirs->balance;
        team->factors[rank] = theirs->factor;
        if (theirs->longest > team->summary.longest)
            team->summary.longest = theirs->longest;
    }
    return balance ? SHMD_DISAGREED : SHMD_DONE;
}

/* Combines what every rank put at `offset` in this round, except that this rank's is at `own`. */
static void combine(struct shmd_team *team, size_t offset, size_t nbytes, const char *own,
                    char *target, char *copy)
{
    for (int rank = 0; rank < team->size; rank++)
        team->sources[rank] = rank == team->rank ? own : data_of(team, rank, team->round) + offset;
    team->kernel(&(struct shmd_combination){
        team->op, team->size, team->sources, team->factors, team->size, nbytes, target, copy});
}

/* Where this rank's own input is: in the tensor, or else packed into `spare`. */
static char *own_part(const struct shmd_view *view, size_t at, size_t nbytes, char *spare)
{
    if (!view->layout)
        return shmd_bytes_at(view, at);
    shmd_pack(view, at, nbytes, spare);
    return spare;
}

static enum shmd_outcome reduce_at_once(struct shmd_team *team)
{
    const struct shmd_view *view = team->inputs, *output = team->outputs;
    char *mine = data_of(team, team->rank, team->round + 1);
    shmd_pack(view, 0, view->nbytes, mine);
    enum shmd_outcome outcome = advance(team, true);
    if (outcome || !output->nbytes)
        return outcome;
    /* Others are reading the first half of the buffer. */
    char *target = output->layout ? mine + team->capacity / 2 : shmd_bytes_at(output, 0);
    /* From the copy: a tensor that the ranks share may hold another's result by now. */
    combine(team, 0, view->nbytes, mine, target, NULL);
    if (output->layout)
        shmd_unpack(output, 0, view->nbytes, target);
    return SHMD_DONE;
}

/* The tensor goes in chunks, of which each rank combines one share. It leaves the result over its
 * neighbour's input, whose cache lines it has just fetched, and the others collect that a round
 * later, while the next chunk is combined. */
static enum shmd_outcome reduce_in_shares(struct shmd_team *team)
{
    const struct shmd_view *view = team->inputs, *output = team->outputs;
    int me = team->rank, size = team->size;
    size_t even = (view->nbytes / (size_t)size / SHMD_LINE + 1) * SHMD_LINE;
    size_t share = even < share_of(team) ? even : share_of(team), chunk = share * (size_t)size;
    size_t offset = (size_t)me * share;
    bool wanted = output->nbytes;
    for (size_t at = 0; at < view->nbytes + chunk; at += chunk) {
        char *mine = data_of(team, me, team->round + 1);
        shmd_pack(view, at, offset, mine);
        shmd_pack(view, at + offset + share, chunk - offset - share, mine + offset + share);
        enum shmd_outcome outcome = advance(team, at == 0);
        if (outcome)
            return outcome;
        size_t nbytes = shmd_clip(view->nbytes, at + offset, share);
        if (nbytes) {
            char *own = own_part(view, at + offset, nbytes, mine + offset);
            char *result = data_of(team, (me + 1) % size, team->round) + offset;
            char *copy = wanted && !output->layout ? shmd_bytes_at(output, at + offset) : NULL;
            combine(team, offset, nbytes, own, result, copy);
            if (wanted && !copy)
                shmd_unpack(output, at + offset, nbytes, result);
        }
        for (int step = 1; wanted && at && step < size; step++) {
            int rank = (me + step) % size;
            size_t theirs = (size_t)rank * share;
            const char *result = data_of(team, (rank + 1) % size, team->round - 1) + theirs;
            shmd_unpack(output, at - chunk + theirs, share, result);
        }
    }
    return SHMD_DONE;
}

static enum shmd_outcome reduce(struct shmd_team *team)
{
    size_t nbytes = team->inputs->nbytes;
    int me = team->rank;
    /* If each rank's size is its neighbour's, all are equal. */
    team->summary.balance = transfer(me, 0, nbytes) - transfer((me + 1) % team->size, 0, nbytes);
    team->summary.gives = team->summary.expects = nbytes;
    bool small = nbytes * (size_t)team->size <= ONE_ROUND_BYTES && nbytes <= team->capacity / 2;
    return small ? reduce_at_once(team) : reduce_in_shares(team);
}

static enum shmd_outcome reduce_scatter(struct shmd_team *team)
{
    const struct shmd_view *output = team->outputs;
    int me = team->rank;
    size_t share = share_of(team), offset = (size_t)me * share;
    for (int rank = 0; rank < team->size; rank++)
        declare(team, rank, team->inputs[rank].nbytes, output->nbytes);
    for (size_t at = 0; at == 0 || at < team->summary.longest; at += share) {
        char *mine = data_of(team, me, team->round + 1);
        for (int rank = 0; rank < team->size; rank++)
            if (rank != me)
                shmd_pack(&team->inputs[rank], at, share, mine + (size_t)rank * share);
        enum shmd_outcome outcome = advance(team, at == 0);
        if (outcome)
            return outcome;
        size_t nbytes = shmd_clip(output->nbytes, at, share);
        if (!nbytes)
            continue;
        char *own = own_part(&team->inputs[me], at, nbytes, mine + offset);
        char *target = output->layout ? mine + offset : shmd_bytes_at(output, at);
        combine(team, offset, nbytes, own, target, NULL);
        if (output->layout)
            shmd_unpack(output, at, nbytes, target);
    }
    return SHMD_DONE;
}

static enum shmd_outcome exchange(struct shmd_team *team, bool alike)
{
    int me = team->rank, size = team->size;
    const struct shmd_view *own = &team->inputs[me], *common = own;
    size_t piece = alike ? team->capacity : share_of(team), spacing = alike ? 0 : piece;
    bool direct = !alike && !own->layout;
    for (int rank = 0; rank < size; rank++) {
        declare(team, rank, team->inputs[rank].nbytes, team->outputs[rank].nbytes);
        if (team->inputs[rank].nbytes)
            common = &team->inputs[rank];
    }
    /* As in an all-gather in place, whose own part is where it belongs already. */
    const struct shmd_view *kept = &team->outputs[me];
    bool in_place = !own->layout && !kept->layout && own->nbytes && kept->nbytes &&
                    shmd_bytes_at(own, 0) == shmd_bytes_at(kept, 0);
    for (size_t at = 0; at == 0 || at < team->summary.longest; at += piece) {
        char *mine = data_of(team, me, team->round + 1);
        if (alike)
            shmd_pack(common, at, piece, mine);
        for (int rank = 0; !alike && rank < size; rank++)
            if (rank != me || !direct)
                shmd_pack(&team->inputs[rank], at, piece, mine + (size_t)rank * spacing);
        enum shmd_outcome outcome = advance(team, at == 0);
        if (outcome)
            return outcome;
        /* Its own part first, in case another's lands on that input. */
        if (direct && !in_place && at < own->nbytes)
            shmd_unpack(&team->outputs[me], at, piece, shmd_bytes_at(own, at));
        for (int step = direct || in_place; step < size; step++) {
            int rank = (me + step) % size;
            const char *theirs = data_of(team, rank, team->round) + (size_t)me * spacing;
            shmd_unpack(&team->outputs[rank], at, piece, theirs);
        }
    }
    return SHMD_DONE;
}

enum shmd_outcome shmd_run(struct shmd_team *team, enum shmd_pattern pattern)
{
    team->thread = PyEval_SaveThread();
    enum shmd_outcome outcome = pattern >= SHMD_EXCHANGE ? exchange(team, pattern == SHMD_SPREAD)
                                : pattern == SHMD_REDUCE ? reduce(team)
                                                         : reduce_scatter(team);
    PyEval_RestoreThread(team->thread);
    return outcome;
}
