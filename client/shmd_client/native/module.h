/* What every C file of the module includes first. */
#ifndef SHMD_MODULE_H
#define SHMD_MODULE_H

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Some later headers leave out the reference, which 3.10 and 3.11 still count. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Words that different processes write go this far apart. x86 fetches lines in pairs, and some
 * arm64 cores have lines of this size. */
#define SHMD_LINE 128

_Static_assert(ATOMIC_INT_LOCK_FREE == 2 && ATOMIC_LLONG_LOCK_FREE == 2,
               "atomics that take a lock do not work between processes");

_Static_assert(sizeof(long) == 8, "shmd needs a 64-bit system");

/* A function or a type, in the list of those that the module gets when it is imported. */
struct shmd_export {
    PyMethodDef function[2];
    PyType_Spec type;
    struct shmd_export *next;
};

extern struct shmd_export *shmd_exports;

#define SHMD_EXPORT(name, ...)                                                                     \
    __attribute__((constructor)) static void export_##name(void)                                   \
    {                                                                                              \
        static struct shmd_export export = {__VA_ARGS__};                                          \
        export.next = shmd_exports;                                                                \
        shmd_exports = &export;                                                                    \
    }

/* Adds a type, given the struct of an instance and its PyType_Slots. */
#define SHMD_TYPE(name, instance, ...)                                                             \
    static PyType_Slot name##_slots[] = {__VA_ARGS__, {0}};                                        \
    SHMD_EXPORT(name, .type = {"shmd_client.native._core." #name, sizeof(instance), 0,             \
                               Py_TPFLAGS_DEFAULT, name##_slots})

/* Begins the definition of a function that takes so many unsigned `integers`, then so many
 * `others`, and ignores any more. Its body has the first as `given` and the rest as `objects`. */
#define SHMD_FUNCTION(name, integers, others)                                                      \
    static PyObject *name##_body(uint64_t *, PyObject *const *);                                   \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *all, Py_ssize_t count)     \
    {                                                                                              \
        uint64_t given[integers + 1];                                                              \
        if (count < integers + others)                                                             \
            return PyErr_Format(PyExc_TypeError, #name " takes %d arguments", integers + others);  \
        return shmd_integers(all, integers, given) ? name##_body(given, all + integers) : NULL;    \
    }                                                                                              \
    SHMD_EXPORT(name, .function = {{#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, 0}})  \
    static PyObject *name##_body(__attribute__((unused)) uint64_t *given,                          \
                                 __attribute__((unused)) PyObject *const *objects)

/* Converts arguments, or raises and returns false. */
bool shmd_integers(PyObject *const *arguments, int count, uint64_t *values);

/* The pieces of memory that a queue's item or a cache's value is made of. */
struct shmd_parts {
    uint64_t count, total;
    struct shmd_part {
        char *start;
        uint64_t size;
    } each[];
};

/* From a list of bytes objects, and of tuples that begin with an address and a size. Returns
 * something for PyMem_Free, or NULL with an exception. */
struct shmd_parts *shmd_parse_parts(PyObject *list);

/* For a call whose result is of no use. Returns 0, or -1 if it raised. */
static inline int shmd_discard(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* The last step of a type's tp_dealloc. */
void shmd_free(void *self);

#endif
