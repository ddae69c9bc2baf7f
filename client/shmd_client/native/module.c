/* The module itself. The other files add to it through SHMD_FUNCTION and SHMD_PART. */
#include "module.h"

static struct shmd_part *parts;

void shmd_register(struct shmd_part *part)
{
    part->next = parts;
    parts = part;
}

bool shmd_argument_count(Py_ssize_t given, Py_ssize_t expected)
{
    if (given != expected)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", expected, given);
    return given == expected;
}

bool shmd_integers(PyObject *const *arguments, int count, uint64_t *values)
{
    for (int index = 0; index < count; index++) {
        values[index] = PyLong_AsUnsignedLong(arguments[index]);
        if (values[index] == UINT64_MAX && PyErr_Occurred())
            return false;
    }
    return true;
}

void shmd_free(void *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

int shmd_add_type(PyObject *module, PyType_Spec *spec)
{
    PyObject *type = PyType_FromSpec(spec);
    int status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return status;
}

static int fill(PyObject *module)
{
    for (struct shmd_part *part = parts; part; part = part->next)
        if (part->add_to(module) < 0)
            return -1;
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
