/* Waiting for another process: spin, then yield the core, then sleep on a futex.
 *
 * One side changes shared memory with a release store and calls shmd_notify. The other waits with a
 * `ready` function that reads it with an acquire load. Neither side can harm the other by dying at
 * any instant: a wait sleeps in slices and looks again after each, so a lost wake-up is a delay.
 */
#ifndef SHMD_WAIT_H
#define SHMD_WAIT_H

#include "module.h"

/* The longest that a waiter goes without looking at signals and at its peers. */
#define SHMD_SLICE_SECONDS 0.05

/* A wake-up word: the futex on which waiters sleep, in shared memory and zero at first. Bit 0 says
 * that someone may be asleep on it, so that notifying nobody takes no system call. A count of
 * sleepers would stay wrong for ever after one of them was killed. */
typedef _Atomic uint32_t shmd_wakeup;

/* Called often, and without the GIL. Once it returns true, it is not called again. */
typedef bool shmd_ready(void *context);

/* Called with the GIL between slices. Returns 0 to go on, or what shmd_await should return. */
typedef int shmd_check(void *context);

enum { SHMD_RAISED = -1, SHMD_READY = 1, SHMD_TIMED_OUT = 2 };

/* time.monotonic(). */
double shmd_now(void);

void shmd_wake(shmd_wakeup *wakeup);

/* Wakes everyone who waits on the word. With no sleeper it is a fence and a load. */
static inline void shmd_notify(shmd_wakeup *wakeup)
{
    /* Pairs with the fence in a waiter: it sees our change, or we see its bit. */
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(wakeup, memory_order_relaxed) & 1)
        shmd_wake(wakeup);
}

void shmd_wake_one(shmd_wakeup *wakeup);

/* For a change that only one waiter can use. If that one dies or gives up instead, the others
 * see the change at the end of their slice. */
static inline void shmd_notify_one(shmd_wakeup *wakeup)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(wakeup, memory_order_relaxed) & 1)
        shmd_wake_one(wakeup);
}

/* Waits for `seconds` or one slice, whichever is less; a signal may end it sooner. Returns whether
 * `ready` came true. Call it without the GIL. Pass `spin` only for a wait's first slice. */
bool shmd_wait_slice(shmd_wakeup *wakeup, shmd_ready *ready, void *context, double seconds,
                     bool spin);

/* The whole wait, for a caller that holds the GIL, which is released meanwhile. `timeout` may be
 * INFINITY. Returns SHMD_READY, SHMD_TIMED_OUT, SHMD_RAISED if a signal handler raised, or
 * `check`'s result. */
int shmd_await(shmd_wakeup *wakeup, shmd_ready *ready, shmd_check *check, void *context,
               double timeout);

/* Presence.is_alive, where `probe` is Presence.probe. One system call; needs no GIL. A peer may do
 * its part and then exit, so after finding it gone, look once more at what it had to do. */
bool shmd_is_alive(int probe, uint64_t key);

#endif
