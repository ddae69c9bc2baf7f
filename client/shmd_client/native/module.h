/* What every C file of the module includes first. */
#ifndef SHMD_MODULE_H
#define SHMD_MODULE_H

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Words that different processes write go this far apart. x86 fetches lines in pairs, and some
 * arm64 cores have lines of this size. */
#define SHMD_LINE 128

_Static_assert(ATOMIC_INT_LOCK_FREE == 2 && ATOMIC_LLONG_LOCK_FREE == 2,
               "atomics that take a lock do not work between processes");

struct shmd_part {
    int (*add_to)(PyObject *module);
    struct shmd_part *next;
};

void shmd_register(struct shmd_part *part);

/* Has `int add_to(PyObject *module)` called when the module is imported, to add a file's functions
 * or types. It returns 0, or -1 with an exception. */
#define SHMD_PART(add_to)                                                                          \
    __attribute__((constructor)) static void register_##add_to(void)                               \
    {                                                                                              \
        static struct shmd_part part = {add_to, NULL};                                             \
        shmd_register(&part);                                                                      \
    }

/* For a METH_FASTCALL function in a PyMethodDef. */
#define SHMD_FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

/* Raises TypeError and returns false unless `given` is `expected`. */
bool shmd_argument_count(Py_ssize_t given, Py_ssize_t expected);

/* Creates a type and adds it to the module. Returns 0, or -1 with an exception. */
int shmd_add_type(PyObject *module, PyType_Spec *spec);

#endif
