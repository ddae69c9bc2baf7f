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

struct shmd_part {
    int (*add_to)(PyObject *module);
    struct shmd_part *next;
};

void shmd_register(struct shmd_part *part);

/* Has `int add_to(PyObject *module)` called when the module is imported, to add a file's types or
 * constants. It returns 0, or -1 with an exception. */
#define SHMD_PART(add_to)                                                                          \
    __attribute__((constructor)) static void register_##add_to(void)                               \
    {                                                                                              \
        static struct shmd_part part = {add_to, NULL};                                             \
        shmd_register(&part);                                                                      \
    }

/* For a METH_FASTCALL function in a PyMethodDef. */
#define SHMD_FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

/* Begins the definition of a function of the module, whose body has `count` `arguments`. */
#define SHMD_RAW_FUNCTION(name)                                                                    \
    static PyObject *name(PyObject *, PyObject *const *, Py_ssize_t);                              \
    static int add_##name(PyObject *module)                                                        \
    {                                                                                              \
        static PyMethodDef functions[] = {{#name, SHMD_FASTCALL(name), NULL}, {0}};                \
        return PyModule_AddFunctions(module, functions);                                           \
    }                                                                                              \
    SHMD_PART(add_##name)                                                                          \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)

/* The same for a function that takes so many unsigned `integers` and then so many `others`. Its
 * body has the first as `given` and the rest as `objects`. */
#define SHMD_FUNCTION(name, integers, others)                                                      \
    static PyObject *name##_body(uint64_t *, PyObject *const *);                                   \
    SHMD_RAW_FUNCTION(name)                                                                        \
    {                                                                                              \
        uint64_t given[integers + 1];                                                              \
        if (!shmd_argument_count(count, integers + others) ||                                      \
            !shmd_integers(arguments, integers, given))                                            \
            return NULL;                                                                           \
        return name##_body(given, arguments + integers);                                           \
    }                                                                                              \
    static PyObject *name##_body(__attribute__((unused)) uint64_t *given,                          \
                                 __attribute__((unused)) PyObject *const *objects)

/* Raises TypeError and returns false unless `given` is `expected`. */
bool shmd_argument_count(Py_ssize_t given, Py_ssize_t expected);

/* Converts arguments, or raises and returns false. */
bool shmd_integers(PyObject *const *arguments, int count, uint64_t *values);

/* For a call whose result is of no use. Returns 0, or -1 if it raised. */
static inline int shmd_discard(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Creates a type and adds it to the module. Returns 0, or -1 with an exception. */
int shmd_add_type(PyObject *module, PyType_Spec *spec);

/* The last step of a type's tp_dealloc. */
void shmd_free(void *self);

#endif
