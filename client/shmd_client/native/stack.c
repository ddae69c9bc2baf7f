/* Copies samples into a batch without reading the batch's old contents into the cache first.
 *
 * memcpy does that only for one copy of many megabytes, and a batch is many smaller ones. */
#include "module.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

enum { LINE = 64, PAGE = 4096, STREAMS = 4 };

static inline void stream_line(char *to, const char *from)
{
    for (int i = 0; i < LINE; i += 16)
        _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
}

static void stream(char *to, const char *from, size_t size)
{
    size_t done = -(uintptr_t)to % LINE;
    if (done > size)
        done = size;
    memcpy(to, from, done);
    /* The processor prefetches within a page, so several pages at a time keep more reads going. */
    for (; size - done >= STREAMS * PAGE; done += STREAMS * PAGE)
        for (size_t line = done; line < done + PAGE; line += LINE)
            for (size_t at = line; at < line + STREAMS * PAGE; at += PAGE) {
                _mm_prefetch(from + at + LINE, _MM_HINT_T0);
                stream_line(to + at, from + at);
            }
    for (; size - done >= LINE; done += LINE)
        stream_line(to + done, from + done);
    memcpy(to + done, from + done, size - done);
    _mm_sfence();
}
#else
/* arm64 cores notice a run of whole-line stores by themselves. */
#define stream memcpy
#endif

static PyObject *stack(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    (void)module;
    if (!shmd_argument_count(count, 3))
        return NULL;
    char *to = PyLong_AsVoidPtr(args[0]);
    size_t size = PyLong_AsSize_t(args[2]);
    Py_ssize_t samples = PyTuple_Size(args[1]);
    if (PyErr_Occurred())
        return NULL;
    const char **from = PyMem_New(const char *, samples);
    if (!from)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < samples && !PyErr_Occurred(); i++)
        from[i] = PyLong_AsVoidPtr(PyTuple_GetItem(args[1], i));
    if (!PyErr_Occurred()) {
        PyThreadState *state = PyEval_SaveThread();
        for (Py_ssize_t i = 0; i < samples; i++, to += size)
            stream(to, from[i], size);
        PyEval_RestoreThread(state);
    }
    PyMem_Free(from);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {{"stack", SHMD_FASTCALL(stack), NULL}, {NULL, NULL, 0, NULL}};

static int add_stack(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}

SHMD_PART(add_stack)
