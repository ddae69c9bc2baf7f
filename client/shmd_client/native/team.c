/* Python's handle on collective.h. One thread at a time may use it. */
#include "collective.h"

typedef struct {
    PyObject_HEAD
    struct shmd_team team;
    PyObject *memory; /* keeps the mapping */
} Team;

static PyObject *footprint(PyObject *Py_UNUSED(type), PyObject *args)
{
    int size;
    Py_ssize_t capacity;
    if (!PyArg_ParseTuple(args, "in", &size, &capacity))
        return NULL;
    size_t buffers = (size_t)size * SHMD_BUFFERS * (SHMD_LINE + (size_t)capacity);
    return PyLong_FromSize_t(SHMD_LINE + buffers);
}

static void destroy(PyObject *object)
{
    Team *self = (Team *)object;
    PyTypeObject *type = Py_TYPE(object);
    PyMem_Free(self->team.inputs);
    PyMem_Free(self->team.outputs);
    PyMem_Free(self->team.sources);
    PyMem_Free(self->team.factors);
    Py_XDECREF(self->memory);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *memory;
    unsigned long long address;
    int rank, size;
    Py_ssize_t capacity;
    if (!PyArg_ParseTuple(args, "OKiin", &memory, &address, &rank, &size, &capacity))
        return NULL;
    if (rank < 0 || rank >= size || capacity / SHMD_LINE < size || address % SHMD_LINE ||
        capacity % SHMD_LINE)
        return PyErr_Format(PyExc_ValueError, "no team has this layout");
    Team *self = (Team *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->memory = Py_NewRef(memory);
    struct shmd_team *team = &self->team;
    *team = (struct shmd_team){
        .wakeup = (shmd_wakeup *)(uintptr_t)address,
        .buffers = (char *)(uintptr_t)address + SHMD_LINE,
        .rank = rank,
        .size = size,
        .capacity = (size_t)capacity,
        .inputs = PyMem_Malloc((size_t)size * sizeof *team->inputs),
        .outputs = PyMem_Malloc((size_t)size * sizeof *team->outputs),
        .sources = PyMem_Malloc((size_t)size * sizeof *team->sources),
        .factors = PyMem_Malloc((size_t)size * sizeof *team->factors),
    };
    if (team->inputs && team->outputs && team->sources && team->factors)
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

/* A list that is too short counts as ending in empty views. */
static bool parse_views(const struct shmd_team *team, PyObject *list, struct shmd_view *views)
{
    Py_ssize_t given = PyList_Size(list);
    memset(views, 0, (size_t)team->size * sizeof *views);
    for (int rank = 0; rank < given && rank < team->size; rank++)
        if (!shmd_parse_view(PyList_GetItem(list, rank), &views[rank]))
            return false;
    return given >= 0;
}

static PyObject *list_summaries(const struct shmd_team *team)
{
    PyObject *summaries = PyList_New(team->size);
    for (int rank = 0; summaries && rank < team->size; rank++) {
        const struct shmd_summary *each = &shmd_header_of(team, rank, team->round)->summary;
        PyObject *item = Py_BuildValue("kkk", each->signature, each->gives, each->expects);
        if (!item || PyList_SetItem(summaries, rank, item) < 0)
            Py_CLEAR(summaries);
    }
    return summaries;
}

static PyObject *run(PyObject *self, PyObject *args)
{
    struct shmd_team *team = &((Team *)self)->team;
    PyObject *inputs, *outputs;
    int pattern, element, op;
    team->summary = (struct shmd_summary){0};
    if (!PyArg_ParseTuple(args, "(ik(iid)OO)O", &pattern, &team->summary.signature, &element, &op,
                          &team->summary.factor, &inputs, &outputs, &team->watch) ||
        !parse_views(team, inputs, team->inputs) || !parse_views(team, outputs, team->outputs))
        return NULL;
    if (!shmd_can_combine(element, op))
        return PyErr_Format(PyExc_ValueError, "no operation %d on element %d", op, element);
    size_t wanted = team->outputs->nbytes;
    if (pattern == SHMD_REDUCE && wanted && wanted != team->inputs->nbytes)
        return PyErr_Format(PyExc_ValueError, "the output must be empty or as long as the input");
    team->kernel = shmd_instruction_sets()->by_element[element];
    team->op = op;
    enum shmd_outcome outcome = shmd_run(team, pattern);
    if (outcome == SHMD_DISAGREED)
        return list_summaries(team);
    return outcome == SHMD_DONE ? Py_NewRef(Py_None) : NULL;
}

static PyObject *is_late(PyObject *self, PyObject *argument)
{
    struct shmd_team *team = &((Team *)self)->team;
    long rank = PyLong_AsLong(argument);
    if (rank < 0 || rank >= team->size)
        return PyErr_Format(PyExc_IndexError, "no rank %R", argument);
    return PyBool_FromLong(shmd_is_late(team, (int)rank));
}

static PyMethodDef methods[] = {
    {"footprint", footprint, METH_VARARGS | METH_STATIC, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"is_late", is_late, METH_O, NULL},
    {0},
};

SHMD_TYPE(Team, Team, {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods})
