/* Sequentially consistent atomics on 64-bit words, and waits on them, for algorithms in Python. */
#include "wait.h"

#include <unistd.h>

typedef _Atomic uint64_t word;

SHMD_FUNCTION(load, 1, 0)
{
    return PyLong_FromUnsignedLongLong(atomic_load((word *)given[0]));
}

SHMD_FUNCTION(store, 2, 0)
{
    atomic_store((word *)given[0], given[1]);
    Py_RETURN_NONE;
}

SHMD_FUNCTION(replace, 3, 0)
{
    return PyBool_FromLong(atomic_compare_exchange_strong((word *)given[0], &given[1], given[2]));
}

SHMD_FUNCTION(add, 1, 1)
{
    long long amount = PyLong_AsLongLong(objects[0]), sum;
    if (amount == -1 && PyErr_Occurred())
        return NULL;
    _Atomic long long *total = (_Atomic long long *)given[0];
    long long seen = atomic_load(total);
    do {
        if (__builtin_add_overflow(seen, amount, &sum))
            return PyErr_Format(PyExc_OverflowError, "%lld + %lld", seen, amount);
    } while (amount && !atomic_compare_exchange_weak(total, &seen, sum));
    return PyLong_FromLongLong(sum);
}

SHMD_FUNCTION(notify, 1, 0)
{
    shmd_notify((shmd_wakeup *)given[0]);
    Py_RETURN_NONE;
}

/* Takes a lock's word, its wake-up word, the owner's key and pid, and a function. Calls that with
 * whether the lock was released, and returns its result. Further arguments are ignored, so that
 * this can be an __exit__. */
SHMD_FUNCTION(unlock, 4, 1)
{
    bool released = given[3] == (uint64_t)getpid() &&
                    atomic_compare_exchange_strong((word *)given[0], &given[2], 0);
    if (released)
        shmd_notify_one((shmd_wakeup *)given[1]);
    return PyObject_CallFunctionObjArgs(objects[0], released ? Py_True : Py_False, NULL);
}

struct watch {
    word *watched;
    uint64_t old;
};

static bool has_changed(void *context)
{
    struct watch *watch = context;
    return atomic_load_explicit(watch->watched, memory_order_acquire) != watch->old;
}

SHMD_FUNCTION(wait_while, 3, 3)
{
    struct shmd_wait wait;
    if (!shmd_parse_wait(objects, &wait))
        return NULL;
    struct watch watch = {(word *)given[0], given[1]};
    int outcome = shmd_await((shmd_wakeup *)given[2], has_changed, NULL, &watch, wait);
    return outcome == SHMD_RAISED ? NULL : PyBool_FromLong(outcome == SHMD_READY);
}
