/* Arriving at a barrier. Its whole state is one word, so no instant finds it half changed.
 * sync/roster.py decides when a death breaks it. */
#include "wait.h"

#include <unistd.h>

/* The state, from its lowest bit: arrivals (19 bits), broken (1), restarts (20), passes (24). A
 * round passes when its last party arrives. It restarts when a waiter other than the latest
 * withdraws, and the rest then arrive again. */
#define BROKEN (UINT64_C(1) << 19)
#define RESTART (UINT64_C(1) << 20)
#define PASS (UINT64_C(1) << 40)
#define ARRIVALS (BROKEN - 1)
#define RESTARTS (PASS - RESTART)
#define KEY_BITS 62
#define REMEMBERED 8

enum { WAIT_TIMED_OUT = -1, WAIT_BROKEN = -2, WAIT_RAISED = -3, WAIT_AGAIN = -4,
       WAIT_REENTERED = -5 };

struct barrier {
    _Atomic uint64_t state;
    shmd_wakeup wakeup;
    /* The process whose end broke it. Only sync/barrier.py uses these. */
    uint64_t dead_key, dead_label;
    /* How often a waiter has looked for deaths on behalf of all. */
    _Atomic uint64_t patrols;
    /* For each of the latest restart counts, the first state with it that was about to pass. It is
     * how `has_passed` tells which round a restart belonged to. */
    _Atomic uint64_t first_to_pass[REMEMBERED];
    alignas(SHMD_LINE) _Atomic uint64_t roster[];
};

struct arrival {
    struct barrier *barrier;
    uint64_t parties, slots, probe;
    /* Called with a state. It may break the barrier, if that state's round is still on. */
    PyObject *inspect;
    struct shmd_wait wait;
    /* The state just before this arrival, whose count of arrivals is this caller's index. */
    uint64_t state;
    /* The barrier's `patrols` when this caller last looked. */
    uint64_t patrols;
    /* The wait that this one's signal handler or finalizer has interrupted, if any. */
    struct arrival *outer;
};

static _Thread_local struct arrival *innermost;

static bool is_over(void *context)
{
    struct arrival *me = context;
    return (atomic_load_explicit(&me->barrier->state, memory_order_acquire) ^ me->state) > ARRIVALS;
}

/* Leaves it to Python to judge a death, if there has been one. */
static int inspect(const struct arrival *me)
{
    for (uint64_t slot = 0; slot < me->slots; slot++) {
        uint64_t entry = atomic_load_explicit(&me->barrier->roster[slot], memory_order_relaxed);
        if (entry && !shmd_is_alive((int)me->probe, entry % (UINT64_C(1) << KEY_BITS)))
            return shmd_discard(PyObject_CallFunction(me->inspect, "k", me->state));
    }
    return 0;
}

/* Inspects only if no other waiter has during this slice, or each would ask about all the rest. */
static int patrol(void *context)
{
    struct arrival *me = context;
    if (!atomic_compare_exchange_strong(&me->barrier->patrols, &me->patrols, me->patrols + 1))
        return 0;
    me->patrols++;
    return inspect(me);
}

static uint64_t restarts_between(uint64_t earlier, uint64_t later)
{
    return ((later & RESTARTS) - (earlier & RESTARTS)) & RESTARTS;
}

/* Called before the exchange that passes the round. The entry is true even if that exchange fails:
 * it says only that this round has had that many restarts. */
static void remember(const struct arrival *me)
{
    _Atomic uint64_t *entry =
        &me->barrier->first_to_pass[(me->state & RESTARTS) / RESTART % REMEMBERED];
    if (restarts_between(atomic_load(entry), me->state))
        atomic_store(entry, me->state);
}

/* With more callers than parties, a round may restart and then pass before one of its waiters has
 * looked. The state alone reads the same as after a pass and then a restart of the next round. */
static bool has_passed(const struct arrival *me, uint64_t seen)
{
    uint64_t restarts = restarts_between(me->state, seen);
    for (int index = 0; restarts && index < REMEMBERED; index++) {
        uint64_t passed = atomic_load(&me->barrier->first_to_pass[index]);
        uint64_t missed = restarts_between(me->state, passed);
        if (passed && (passed ^ me->state) < PASS && missed && missed <= restarts)
            return false;
    }
    return (seen ^ me->state) >= PASS;
}

/* Takes the arrival back, unless its round is over. Returns the state that it found. */
static uint64_t withdraw(const struct arrival *me)
{
    uint64_t seen = atomic_load(&me->barrier->state);
    while ((seen ^ me->state) <= ARRIVALS) {
        /* Leaving from the middle would give two callers one index: the rest arrive again. */
        uint64_t restarted = (seen & -PASS) | ((seen + RESTART) & RESTARTS);
        uint64_t next = seen == me->state + 1 ? me->state : restarted;
        if (atomic_compare_exchange_weak(&me->barrier->state, &seen, next)) {
            shmd_notify(&me->barrier->wakeup);
            break;
        }
    }
    return seen;
}

static long arrive(struct arrival *me)
{
    struct barrier *barrier = me->barrier;
    /* Not a load, which would fetch the cache line once to read and again to write. */
    me->state = atomic_fetch_add(&barrier->state, 0);
    me->patrols = atomic_load_explicit(&barrier->patrols, memory_order_relaxed);
    bool last, inspected = false;
    do {
        last = (me->state & ARRIVALS) + 1 == me->parties;
        /* A party that was killed in its sleep is counted, but should not let the others pass. */
        if (last && !inspected &&
            atomic_load_explicit(&barrier->wakeup, memory_order_relaxed) & 1) {
            inspected = true;
            if (inspect(me) < 0)
                return WAIT_RAISED;
        }
        if (me->state & BROKEN)
            return WAIT_BROKEN;
        if (last)
            remember(me);
    } while (!atomic_compare_exchange_weak(&barrier->state, &me->state,
                                           last ? (me->state & ~ARRIVALS) + PASS : me->state + 1));
    if (last) {
        shmd_notify(&barrier->wakeup);
        return (long)(me->state & ARRIVALS);
    }
    pid_t pid = me->wait.pause ? getpid() : 0;
    int outcome = shmd_await(&barrier->wakeup, is_over, patrol, me, me->wait);
    /* A forked child inherits the greenlets that were waiting, but not their arrivals. */
    if (pid && pid != getpid())
        return outcome == SHMD_RAISED ? WAIT_RAISED : WAIT_TIMED_OUT;
    uint64_t seen = withdraw(me);
    if (outcome == SHMD_RAISED)
        return WAIT_RAISED;
    if (has_passed(me, seen))
        return (long)(me->state & ARRIVALS);
    return seen & BROKEN ? WAIT_BROKEN : outcome == SHMD_TIMED_OUT ? WAIT_TIMED_OUT : WAIT_AGAIN;
}

SHMD_FUNCTION(barrier_wait, 4, 4)
{
    struct arrival me = {(struct barrier *)given[0], given[1], given[2], given[3], objects[0],
                         .outer = innermost};
    if (!shmd_parse_wait(objects + 1, &me.wait))
        return NULL;
    /* One thread that arrived twice would let the others pass without some party. */
    for (struct arrival *outer = me.outer; outer; outer = outer->outer)
        if (outer->barrier == me.barrier)
            return PyLong_FromLong(WAIT_REENTERED);
    innermost = me.wait.pause ? me.outer : &me;
    long result = WAIT_AGAIN;
    while (result == WAIT_AGAIN)
        result = arrive(&me);
    innermost = me.outer;
    return result == WAIT_RAISED ? NULL : PyLong_FromLong(result);
}
