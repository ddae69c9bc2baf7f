/* The module itself. The other files add to it through SHMD_FUNCTION and SHMD_TYPE. */
#include "module.h"

struct shmd_export *shmd_exports;

bool shmd_integers(PyObject *const *arguments, int count, uint64_t *values)
{
    for (int index = 0; index < count; index++) {
        values[index] = PyLong_AsUnsignedLong(arguments[index]);
        if (values[index] == UINT64_MAX && PyErr_Occurred())
            return false;
    }
    return true;
}

struct shmd_parts *shmd_parse_parts(PyObject *list)
{
    Py_ssize_t count = PyList_Size(list);
    if (count < 0)
        return NULL;
    struct shmd_parts *parts = PyMem_Malloc(sizeof *parts + (size_t)count * sizeof *parts->each);
    if (!parts)
        return (void *)PyErr_NoMemory();
    *parts = (struct shmd_parts){.count = (uint64_t)count};
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *part = PyList_GetItem(list, index), *owner;
        unsigned long start, size;
        if (PyBytes_Check(part)) {
            start = (uintptr_t)PyBytes_AsString(part);
            size = (size_t)PyBytes_Size(part);
        } else if (!PyArg_ParseTuple(part, "kk|O", &start, &size, &owner)) {
            PyMem_Free(parts);
            return NULL;
        }
        parts->each[index] = (struct shmd_part){(char *)start, size};
        parts->total += size;
    }
    return parts;
}

void shmd_free(void *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static int fill(PyObject *module)
{
    for (struct shmd_export *export = shmd_exports; export; export = export->next) {
        if (PyModule_AddFunctions(module, export->function) < 0)
            return -1;
        if (export->type.name) {
            PyObject *type = PyType_FromSpec(&export->type);
            if (!type || PyModule_AddType(module, (PyTypeObject *)type) < 0)
                return -1;
            Py_DECREF(type);
        }
    }
    /* sources.py looks for this text in the compiled file. */
    return PyModule_AddStringConstant(module, "STAMP", SHMD_STAMP);
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, fill}, {0, NULL}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shmd_client.native._core",
    .m_slots = slots,
};

__attribute__((visibility("default"))) PyObject *PyInit__core(void)
{
    return PyModuleDef_Init(&definition);
}
