#include "wait.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SPIN_SECONDS 2e-6
#define YIELD_SECONDS 200e-6
/* A yield that takes longer than this let another process run. */
#define SWITCH_SECONDS 1.5e-6
/* And if longer than this, that process was a busy one, which kept the core for its time slice. */
#define HOG_SECONDS 1e-3
#define MAX_RESPITE_SECONDS 0.25

double shmd_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static inline void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

void shmd_notify(shmd_wakeup *wakeup)
{
    /* Pairs with the fence in a waiter: it sees our change, or we see its bit. */
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t seen = atomic_load_explicit(wakeup, memory_order_relaxed);
    /* Adding 1 clears the bit and changes the word, so a waiter about to sleep does not. */
    if (seen & 1 && atomic_compare_exchange_strong(wakeup, &seen, seen + 1))
        syscall(SYS_futex, wakeup, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void shmd_notify_one(shmd_wakeup *wakeup)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (!(atomic_load_explicit(wakeup, memory_order_relaxed) & 1))
        return;
    /* Adding 2 leaves the bit set for those that stay asleep, until a wake-up finds none. */
    atomic_fetch_add(wakeup, 2);
    if (syscall(SYS_futex, wakeup, FUTEX_WAKE, 1, NULL, NULL, 0) < 1)
        shmd_notify(wakeup);
}

/* What this thread's last yields showed of who else wants its core. */
static _Thread_local struct {
    bool shared;
    double hogged_until, respite;
} core;

/* Stops yielding for a while: briefly after a chance delay, and longer each time that it recurs. */
static void note_hog(double before, double now)
{
    core.respite = before - core.hogged_until < HOG_SECONDS ? 4 * core.respite : HOG_SECONDS;
    if (core.respite > MAX_RESPITE_SECONDS)
        core.respite = MAX_RESPITE_SECONDS;
    core.hogged_until = now + core.respite;
}

static bool spin_briefly(shmd_ready *ready, void *context, double began)
{
    do {
        for (int turn = 0; turn < 16; turn++) {
            if (ready(context))
                return true;
            relax();
        }
    } while (shmd_now() - began < SPIN_SECONDS);
    return false;
}

/* Spins and yields, for a fraction of a millisecond from `began`. Returns whether `ready` came
 * true. Call it without the GIL. */
static bool stay_awake(shmd_ready *ready, void *context, double began)
{
    /* On a shared core, a spin only keeps out the process that it waits for. */
    if (!core.shared && spin_briefly(ready, context, began))
        return true;
    /* A yield gives a busy process its whole time slice, whereas a sleeper that is woken may take
     * the core from it at once. */
    if (began < core.hogged_until)
        return false;
    for (double now = shmd_now(), before; now - began < YIELD_SECONDS;) {
        sched_yield();
        before = now;
        now = shmd_now();
        core.shared = now - before > SWITCH_SECONDS;
        if (now - before > HOG_SECONDS)
            note_hog(before, now);
        if (ready(context))
            return true;
    }
    return false;
}

bool shmd_wait_slice(shmd_wakeup *wakeup, shmd_ready *ready, void *context, double seconds,
                     bool spin)
{
    double began = shmd_now();
    double end = began + (seconds < SHMD_SLICE_SECONDS ? seconds : SHMD_SLICE_SECONDS);
    if (spin && stay_awake(ready, context, began))
        return true;
    for (;;) {
        uint32_t armed = atomic_fetch_or(wakeup, 1) | 1;
        atomic_thread_fence(memory_order_seq_cst);
        if (ready(context))
            return true;
        double left = end - shmd_now();
        if (left <= 0)
            return false;
        struct timespec limit = {.tv_nsec = (long)(left * 1e9)};
        if (syscall(SYS_futex, wakeup, FUTEX_WAIT, armed, &limit, NULL, 0) < 0 && errno == EINTR)
            return false;
        /* Look before setting the bit again, which would cost the next notifier a system call. */
        if (ready(context))
            return true;
    }
}

bool shmd_parse_wait(PyObject *const *arguments, struct shmd_wait *wait)
{
    double timeout = PyFloat_AsDouble(arguments[0]);
    PyObject *pause = arguments[2] == Py_None ? NULL : arguments[2];
    *wait = (struct shmd_wait){shmd_now() + timeout, arguments[1], pause};
    return !(timeout == -1 && PyErr_Occurred());
}

int shmd_await(shmd_wakeup *wakeup, shmd_ready *ready, shmd_patrol *patrol, void *context,
               struct shmd_wait wait)
{
    bool done = ready(context);
    double left = done ? 0 : wait.deadline - shmd_now();
    for (bool spin = !wait.pause; !done; spin = false) {
        if (left > 0) {
            /* A slice of no length still sets the wake-up word's bit, which a barrier relies on. */
            Py_BEGIN_ALLOW_THREADS
            done = shmd_wait_slice(wakeup, ready, context, wait.pause ? 0 : left, spin);
            Py_END_ALLOW_THREADS
        }
        if (done)
            break;
        if (PyErr_CheckSignals() || shmd_discard(PyObject_CallNoArgs(wait.check)) ||
            (patrol && patrol(context)))
            return SHMD_RAISED;
        if ((left = wait.deadline - shmd_now()) <= 0)
            return SHMD_TIMED_OUT;
        if (wait.pause && shmd_discard(PyObject_CallFunction(wait.pause, "d", left)))
            return SHMD_RAISED;
    }
    return SHMD_READY;
}

static bool has_input(void *socket)
{
    return poll(socket, 1, 0) > 0;
}

/* Waits for a socket's reply that should come sooner than a sleeping core would wake. */
SHMD_FUNCTION(input_comes_soon, 1, 0)
{
    struct pollfd socket = {.fd = (int)given[0], .events = POLLIN};
    bool came;
    Py_BEGIN_ALLOW_THREADS
    came = stay_awake(has_input, &socket, shmd_now());
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(came);
}

bool shmd_is_alive(int probe, uint64_t key)
{
    struct flock question = {.l_type = F_WRLCK, .l_start = (off_t)key, .l_len = 1};
    /* If the kernel will not say, nobody is declared dead. */
    return fcntl(probe, F_OFD_GETLK, &question) < 0 || question.l_type != F_UNLCK;
}
