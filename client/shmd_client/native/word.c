/* Shared 64-bit words by address, for protocols whose logic is in Python. */
#include "wait.h"

/* A count of changes, which one process waits on. */
struct news {
    _Atomic uint64_t count;
    shmd_bell bell;
};

struct hope {
    struct news *news;
    uint64_t seen;
};

static PyObject *load_word(PyObject *Py_UNUSED(module), PyObject *address)
{
    _Atomic uint64_t *word = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(atomic_load(word));
}

static PyObject *store_word(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (!shmd_argument_count(count, 2))
        return NULL;
    _Atomic uint64_t *word = PyLong_AsVoidPtr(args[0]);
    uint64_t value = PyLong_AsUnsignedLongLongMask(args[1]);
    if (PyErr_Occurred())
        return NULL;
    atomic_store_explicit(word, value, memory_order_release);
    Py_RETURN_NONE;
}

static PyObject *post_news(PyObject *Py_UNUSED(module), PyObject *address)
{
    struct news *news = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred())
        return NULL;
    atomic_fetch_add(&news->count, 1);
    shmd_ring(&news->bell);
    Py_RETURN_NONE;
}

static bool has_news(void *context)
{
    struct hope *hope = context;
    return atomic_load_explicit(&hope->news->count, memory_order_acquire) != hope->seen;
}

static PyObject *await_news(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (!shmd_argument_count(count, 3))
        return NULL;
    struct hope hope = {PyLong_AsVoidPtr(args[0]), PyLong_AsUnsignedLongLongMask(args[1])};
    double timeout = PyFloat_AsDouble(args[2]);
    if (PyErr_Occurred())
        return NULL;
    int outcome = shmd_await(&hope.news->bell, has_news, NULL, &hope, timeout);
    return outcome == SHMD_RAISED ? NULL : PyBool_FromLong(outcome == SHMD_READY);
}

static int add_words(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"load_word", load_word, METH_O, NULL},
        {"store_word", SHMD_FASTCALL(store_word), NULL},
        {"post_news", post_news, METH_O, NULL},
        {"await_news", SHMD_FASTCALL(await_news), NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
SHMD_PART(add_words)
