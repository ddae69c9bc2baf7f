/* A function that torch.compile does not look into. distributed/compiling.py says why. */
#include "module.h"

typedef struct {
    PyObject_HEAD
    PyObject *function;
    /* Sets this thread's compiler, which sees each Python frame start. Returns the former one. */
    PyObject *set_compiler;
} Untraced;

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *function, *set_compiler;
    if (!PyArg_ParseTuple(args, "OO", &function, &set_compiler))
        return NULL;
    Untraced *self = (Untraced *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->function = Py_NewRef(function);
        self->set_compiler = Py_NewRef(set_compiler);
    }
    return (PyObject *)self;
}

static void destroy(PyObject *object)
{
    Untraced *self = (Untraced *)object;
    PyTypeObject *type = Py_TYPE(object);
    Py_DECREF(self->function);
    Py_DECREF(self->set_compiler);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *call(PyObject *object, PyObject *args, PyObject *keywords)
{
    Untraced *self = (Untraced *)object;
    PyObject *compiler = PyObject_CallFunctionObjArgs(self->set_compiler, Py_None, NULL);
    if (!compiler)
        return NULL;
    PyObject *result = PyObject_Call(self->function, args, keywords);
    if (compiler != Py_None) {
        PyObject *kind, *error, *traceback;
        PyErr_Fetch(&kind, &error, &traceback);
        /* It refuses only what is no compiler, and it gave us this one. */
        shmd_discard(PyObject_CallFunctionObjArgs(self->set_compiler, compiler, NULL));
        PyErr_Restore(kind, error, traceback);
    }
    Py_DECREF(compiler);
    return result;
}

static int add_untraced(PyObject *module)
{
    static PyType_Slot slots[] = {
        {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_call, call}, {0}};
    static PyType_Spec spec = {
        "shmd_client.native._core.Untraced", sizeof(Untraced), 0, Py_TPFLAGS_DEFAULT, slots};
    return shmd_add_type(module, &spec);
}
SHMD_PART(add_untraced)
