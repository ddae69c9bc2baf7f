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

/* Called with the GIL between slices, to look at peers. Returns 0, or -1 with an exception. */
typedef int shmd_patrol(void *context);

/* What Python says of a wait, in three arguments: the timeout, `check` and `pause`. */
struct shmd_wait {
    double deadline;
    /* Called between slices. It ends the wait by raising. */
    PyObject *check;
    /* NULL, unless the thread has greenlets: see memory/waits.py. Greenlets take turns on one C
     * stack, so nothing that outlasts a pause may point into it. */
    PyObject *pause;
};

enum { SHMD_RAISED = -1, SHMD_READY = 1, SHMD_TIMED_OUT = 2 };

/* time.monotonic(). */
double shmd_now(void);

/* Wakes everyone who waits on the word. With no sleeper it is a fence and a load. */
void shmd_notify(shmd_wakeup *wakeup);

/* For a change that only one waiter can use. If that one dies or gives up instead, the others
 * see the change at the end of their slice. */
void shmd_notify_one(shmd_wakeup *wakeup);

/* Waits for `seconds` or one slice, whichever is less; a signal may end it sooner. Returns whether
 * `ready` came true. Call it without the GIL. Pass `spin` only for a wait's first slice. */
bool shmd_wait_slice(shmd_wakeup *wakeup, shmd_ready *ready, void *context, double seconds,
                     bool spin);

/* Returns false with an exception. The timeout may be infinite. */
bool shmd_parse_wait(PyObject *const *arguments, struct shmd_wait *wait);

/* The whole wait, for a caller that holds the GIL, which is released meanwhile. `patrol` may be
 * NULL. Returns SHMD_READY, SHMD_TIMED_OUT, or SHMD_RAISED with an exception. */
int shmd_await(shmd_wakeup *wakeup, shmd_ready *ready, shmd_patrol *patrol, void *context,
               struct shmd_wait wait);

/* Presence.is_alive, where `probe` is Presence.probe. One system call; needs no GIL. A peer may do
 * its part and then exit, so after finding it gone, look once more at what it had to do. */
bool shmd_is_alive(int probe, uint64_t key);

#endif
