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

static bool parse_views(const struct shmd_team *team, PyObject *list, struct shmd_view *views)
{
    for (int rank = 0; rank < team->size; rank++) {
        PyObject *item = PyList_GetItem(list, rank);
        if (!item || !shmd_parse_view(item, &views[rank]))
            return false;
    }
    return true;
}

struct shmd_team *shmd_team_of(PyObject *team)
{
    return &((Team *)team)->team;
}

static int call_watch(void *function, double waited)
{
    return shmd_discard(PyObject_CallFunction(function, "d", waited));
}

/* Every collective's arguments begin with the signature and the watch. */
static bool parse_call(struct shmd_team *team, PyObject *const *args)
{
    team->summary = (struct shmd_summary){.signature = PyLong_AsUnsignedLongLong(args[0])};
    team->watch = call_watch;
    team->watch_context = args[1];
    return !PyErr_Occurred();
}

static bool parse_reduction(struct shmd_team *team, PyObject *reduction)
{
    int element, op;
    if (!PyArg_ParseTuple(reduction, "iid", &element, &op, &team->summary.factor))
        return false;
    if (!shmd_can_combine(element, op)) {
        PyErr_Format(PyExc_ValueError, "no operation %d on element %d", op, element);
        return false;
    }
    team->kernel = shmd_instruction_sets()->by_element[element];
    team->op = op;
    return true;
}

PyObject *shmd_end_call(struct shmd_team *team, enum shmd_outcome outcome)
{
    PyEval_RestoreThread(team->thread);
    if (outcome != SHMD_DISAGREED)
        return outcome == SHMD_DONE ? Py_NewRef(Py_None) : NULL;
    PyObject *summaries = PyList_New(team->size);
    for (int rank = 0; summaries && rank < team->size; rank++) {
        const struct shmd_summary *summary = &shmd_header_of(team, rank, team->round)->summary;
        unsigned long long words[] = {summary->signature, summary->gives, summary->expects};
        PyObject *item = Py_BuildValue("KKK", words[0], words[1], words[2]);
        if (!item || PyList_SetItem(summaries, rank, item) < 0)
            Py_CLEAR(summaries);
    }
    return summaries;
}

static PyObject *reduce(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    struct shmd_team *team = shmd_team_of(self);
    if (!shmd_argument_count(count, 5) || !parse_call(team, args) ||
        !parse_reduction(team, args[2]) || !shmd_parse_view(args[3], team->inputs) ||
        !shmd_parse_view(args[4], team->outputs))
        return NULL;
    if (team->outputs->nbytes && team->outputs->nbytes != team->inputs->nbytes)
        return PyErr_Format(PyExc_ValueError, "the output must be empty or as long as the input");
    team->thread = PyEval_SaveThread();
    return shmd_end_call(team, shmd_reduce(team));
}

static PyObject *reduce_scatter(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    struct shmd_team *team = shmd_team_of(self);
    if (!shmd_argument_count(count, 5) || !parse_call(team, args) ||
        !parse_reduction(team, args[2]) || !parse_views(team, args[3], team->inputs) ||
        !shmd_parse_view(args[4], team->outputs))
        return NULL;
    team->thread = PyEval_SaveThread();
    return shmd_end_call(team, shmd_reduce_scatter(team));
}

static PyObject *exchange(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    struct shmd_team *team = shmd_team_of(self);
    if (!shmd_argument_count(count, 5) || !parse_call(team, args) ||
        !parse_views(team, args[2], team->inputs) || !parse_views(team, args[3], team->outputs))
        return NULL;
    bool alike = args[4] == Py_True;
    team->thread = PyEval_SaveThread();
    return shmd_end_call(team, shmd_exchange(team, alike));
}

static PyObject *all_arrived(PyObject *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(shmd_all_arrived(shmd_team_of(self)));
}

static PyObject *is_late(PyObject *self, PyObject *argument)
{
    struct shmd_team *team = shmd_team_of(self);
    long rank = PyLong_AsLong(argument);
    if (rank < 0 || rank >= team->size)
        return PyErr_Format(PyExc_IndexError, "no rank %R", argument);
    return PyBool_FromLong(shmd_is_late(team, (int)rank));
}

static int add_team(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"footprint", footprint, METH_VARARGS | METH_STATIC, NULL},
        {"reduce", SHMD_FASTCALL(reduce), NULL},
        {"reduce_scatter", SHMD_FASTCALL(reduce_scatter), NULL},
        {"exchange", SHMD_FASTCALL(exchange), NULL},
        {"all_arrived", all_arrived, METH_NOARGS, NULL},
        {"is_late", is_late, METH_O, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {
        "shmd_client.native._core.Team", sizeof(Team), 0, Py_TPFLAGS_DEFAULT, slots};
    return shmd_add_type(module, &spec);
}
SHMD_PART(add_team)
