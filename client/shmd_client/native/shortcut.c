/* The commonest collectives, from torch's call to the shared memory with no Python between.
 *
 * A shortcut stands in front of a method of the group. It takes a blocking call on plain contiguous
 * tensors, in a group on one node that has nothing queued. Everything else goes on to the method,
 * every bad argument included, so that each error is made in one place. Both ways run the same
 * rounds, and the ranks of one call need not take the same way.
 */
#include "collective.h"

#include <pthread.h>
#include <unistd.h>

enum operation { ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, OPERATIONS };
static const char *const operation_names[OPERATIONS] = {"all_reduce", "broadcast", "all_gather",
                                                        "reduce_scatter"};

/* The items of Membership.shortcut. */
enum { TEAM, LOCAL, QUEUE, TURN, PID };

/* What must be the same in every rank, for one dtype and one ReduceOp or root. */
struct description {
    uint64_t signature;
    shmd_kernel *kernel;
    enum shmd_op op;
};

/* distributed/shortcuts.py says what the arguments are. */
typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* keeps the objects below */
    PyObject *method, *describe, *is_profiling, *finished;
    PyTypeObject *tensor_type, *parameter_type, *options_type;
    enum operation operation;
    Py_ssize_t async_at, detail_at;
    /* Tensor's own C functions. Looking each up by name would take as long again as calling it. */
    const PyGetSetDef *is_cpu, *dtype, *nbytes;
    const PyMethodDef *is_contiguous, *is_neg, *data_ptr;
    /* The last call's. A dtype lives as long as the process. */
    PyObject *last_dtype;
    size_t last_detail;
    struct description last;
} Shortcut;

static struct {
    PyObject *membership, *shortcut, *failure, *acquire, *release, *storage_offset;
} names;
static PyObject *no_arguments;

/* getpid() without the system call. */
static long pid;

static void note_pid(void)
{
    pid = getpid();
}

struct call {
    enum operation operation;
    /* Borrowed. An all-reduce or a broadcast has one tensor for both. */
    PyObject *input, *output, *options, *local;
    struct shmd_view source, target;
    size_t detail; /* the value of the ReduceOp, or the root */
    struct description description;
};

/* These two take over the reference, which is NULL after an exception. */

static bool is(PyObject *answer, PyObject *expected)
{
    Py_XDECREF(answer);
    return answer == expected;
}

static bool to_size(PyObject *answer, size_t *value)
{
    *value = answer ? PyLong_AsSize_t(answer) : SIZE_MAX;
    Py_XDECREF(answer);
    return *value != SIZE_MAX;
}

static PyObject *get(PyObject *tensor, const PyGetSetDef *attribute)
{
    return attribute->get(tensor, attribute->closure);
}

static PyObject *ask(PyObject *tensor, const PyMethodDef *method)
{
    if (method->ml_flags == METH_NOARGS)
        return method->ml_meth(tensor, NULL);
    return ((PyCFunctionWithKeywords)(void (*)(void))method->ml_meth)(tensor, no_arguments, NULL);
}

/* The `read` functions return whether the call may take the shortcut, and may raise if not. */

static bool read_options(const Shortcut *self, struct call *call, int size)
{
    if (Py_TYPE(call->options) != self->options_type)
        return false;
    const char *fields = *(const char *const *)(call->options + 1);
    if (!fields || fields[self->async_at])
        return false;
    if (call->operation == BROADCAST) {
        memcpy(&call->detail, fields + self->detail_at, sizeof(int64_t));
        return call->detail < (size_t)size;
    }
    call->detail = call->operation == ALL_GATHER ? 0 : (uint8_t)fields[self->detail_at];
    return true;
}

/* Its values must be simply the bytes at its address. A sparse tensor raises when asked for that. */
static bool read_tensor(const Shortcut *self, PyObject *tensor, struct shmd_view *view)
{
    size_t address, offset;
    if ((Py_TYPE(tensor) != self->tensor_type && Py_TYPE(tensor) != self->parameter_type) ||
        !is(get(tensor, self->is_cpu), Py_True) || !is(ask(tensor, self->is_contiguous), Py_True) ||
        !is(ask(tensor, self->is_neg), Py_False) ||
        !to_size(ask(tensor, self->data_ptr), &address) ||
        !to_size(get(tensor, self->nbytes), &view->nbytes))
        return false;
    view->address = (char *)address;
    /* A freed storage is at 0, which leaves only the tensor's offset, of at most 8 bytes for each
     * element. No storage is as large as 16 TiB, so most addresses settle the question. */
    return address >> 44 ||
           (to_size(PyObject_CallMethodObjArgs(tensor, names.storage_offset, NULL), &offset) &&
            address > offset * 8);
}

static bool read_description(Shortcut *self, struct call *call, PyObject *dtype)
{
    if (dtype != self->last_dtype || call->detail != self->last_detail) {
        PyObject *answer = PyObject_CallFunction(self->describe, "On", dtype, call->detail);
        unsigned long signature;
        int element, op;
        bool known = answer && answer != Py_None &&
                     PyArg_ParseTuple(answer, "kii", &signature, &element, &op) &&
                     shmd_can_combine(element, op);
        Py_XDECREF(answer);
        if (!known)
            return false;
        self->last =
            (struct description){signature, shmd_instruction_sets()->by_element[element], op};
        self->last_dtype = dtype;
        self->last_detail = call->detail;
    }
    call->description = self->last;
    return true;
}

static bool read_call(Shortcut *self, struct call *call, int size)
{
    if (!read_options(self, call, size) || !is(PyObject_CallNoArgs(self->is_profiling), Py_False) ||
        !read_tensor(self, call->input, &call->source))
        return false;
    call->target = call->source;
    PyObject *dtype = get(call->input, self->dtype);
    bool fits = dtype;
    if (fits && call->operation >= ALL_GATHER) {
        bool gathers = call->operation == ALL_GATHER;
        const struct shmd_view *whole = gathers ? &call->target : &call->source;
        const struct shmd_view *part = gathers ? &call->source : &call->target;
        fits = read_tensor(self, call->output, &call->target) &&
               is(get(call->output, self->dtype), dtype) &&
               whole->nbytes == part->nbytes * (size_t)size;
    }
    fits = fits && read_description(self, call, dtype);
    Py_XDECREF(dtype);
    return fits;
}

static struct shmd_view part_of(struct shmd_view whole, int rank, int size)
{
    whole.nbytes /= (size_t)size;
    whole.start = (size_t)rank * whole.nbytes;
    return whole;
}

/* Sets the views as collectives/plans.py would. */
static enum shmd_outcome run(const struct call *call, struct shmd_team *team)
{
    static const struct shmd_view none;
    int me = team->rank, size = team->size, root = (int)call->detail;
    switch (call->operation) {
    case ALL_REDUCE:
        team->inputs[0] = team->outputs[0] = call->source;
        return shmd_reduce(team);
    case BROADCAST:
        for (int rank = 0; rank < size; rank++) {
            team->inputs[rank] = me == root && rank != root ? call->source : none;
            team->outputs[rank] = me != root && rank == root ? call->target : none;
        }
        return shmd_exchange(team, true);
    case ALL_GATHER:
        for (int rank = 0; rank < size; rank++) {
            team->inputs[rank] = call->source;
            team->outputs[rank] = part_of(call->target, rank, size);
        }
        return shmd_exchange(team, true);
    default:
        for (int rank = 0; rank < size; rank++)
            team->inputs[rank] = part_of(call->source, rank, size);
        team->outputs[0] = call->target;
        return shmd_reduce_scatter(team);
    }
}

/* Only a call that has to wait tells the LocalGroup its name and its options. */
static int watch(void *context, double waited)
{
    const struct call *call = context;
    return shmd_discard(PyObject_CallMethod(call->local, "watch_call", "sOd",
                                            operation_names[call->operation], call->options,
                                            waited));
}

/* As LocalGroup._run: an exception in mid-call leaves the ranks out of step. */
static void report_failure(PyObject *local)
{
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    shmd_discard(PyObject_CallMethod(local, "fail", "(O)", error));
    PyErr_Restore(kind, error, traceback);
}

/* Runs the call, with the turn held. It may leave an exception. */
static void complete(struct call *call, struct shmd_team *team)
{
    team->summary = (struct shmd_summary){.signature = call->description.signature, .factor = 1};
    team->kernel = call->description.kernel;
    team->op = call->description.op;
    team->watch = watch;
    team->watch_context = call;
    team->thread = PyEval_SaveThread();
    PyObject *summaries = shmd_end_call(team, run(call, team));
    if (!summaries)
        report_failure(call->local);
    else if (summaries != Py_None)
        shmd_discard(PyObject_CallMethod(call->local, "disagree", "(O)", summaries));
    Py_XDECREF(summaries);
}

/* Returns whether the call is over, which it also is after an exception. */
static bool attempt(Shortcut *self, struct call *call, PyObject *parts)
{
    if (parts == Py_None || PyLong_AsLong(PyTuple_GetItem(parts, PID)) != pid)
        return false;
    struct shmd_team *team = shmd_team_of(PyTuple_GetItem(parts, TEAM));
    PyObject *turn = PyTuple_GetItem(parts, TURN);
    call->local = PyTuple_GetItem(parts, LOCAL);
    if (!read_call(self, call, team->size)) {
        /* How torch says that a tensor has no address. */
        if (PyErr_ExceptionMatches(PyExc_RuntimeError))
            PyErr_Clear();
        return PyErr_Occurred();
    }
    /* No Python runs between these, so no other thread queues a call meanwhile. */
    if (PyObject_Size(PyTuple_GetItem(parts, QUEUE)) ||
        !is(PyObject_GetAttr(call->local, names.failure), Py_None) ||
        !is(PyObject_CallMethodObjArgs(turn, names.acquire, Py_False, NULL), Py_True))
        return PyErr_Occurred();
    complete(call, team);
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    shmd_discard(PyObject_CallMethodObjArgs(turn, names.release, NULL));
    if (kind)
        PyErr_Restore(kind, error, traceback);
    return true;
}

/* The arguments are the group, then a list of one tensor or else an output and an input, and then
 * the options. */
static PyObject *enter(PyObject *object, PyObject *args, PyObject *keywords)
{
    Shortcut *self = (Shortcut *)object;
    struct call call = {.operation = self->operation};
    Py_ssize_t count = call.operation >= ALL_GATHER ? 4 : 3;
    if (!keywords && PyTuple_Size(args) == count) {
        call.input = PyTuple_GetItem(args, count - 2);
        call.options = PyTuple_GetItem(args, count - 1);
        if (count == 4)
            call.output = PyTuple_GetItem(args, 1);
        else if (PyList_CheckExact(call.input) && PyList_Size(call.input) == 1)
            call.input = call.output = PyList_GetItem(call.input, 0);
    }
    if (call.output) {
        PyObject *membership = PyObject_GetAttr(PyTuple_GetItem(args, 0), names.membership);
        PyObject *parts = membership ? PyObject_GetAttr(membership, names.shortcut) : NULL;
        Py_XDECREF(membership);
        if (!parts)
            return NULL;
        /* Another thread may empty the list, or destroy the group, while this one waits. */
        Py_INCREF(call.input);
        bool over = attempt(self, &call, parts);
        Py_DECREF(call.input);
        Py_DECREF(parts);
        if (over)
            return PyErr_Occurred() ? NULL : Py_NewRef(self->finished);
    }
    return PyObject_Call(self->method, args, keywords);
}

/* The next two search the type and its bases, and return NULL if none defines that name in C. */

static const PyGetSetDef *find_attribute(PyTypeObject *type, const char *name)
{
    for (; type; type = PyType_GetSlot(type, Py_tp_base))
        for (PyGetSetDef *each = PyType_GetSlot(type, Py_tp_getset); each && each->name; each++)
            if (!strcmp(each->name, name))
                return each;
    return NULL;
}

static const PyMethodDef *find_method(PyTypeObject *type, const char *name)
{
    for (; type; type = PyType_GetSlot(type, Py_tp_base))
        for (PyMethodDef *each = PyType_GetSlot(type, Py_tp_methods); each && each->ml_name; each++)
            if (!strcmp(each->ml_name, name) &&
                (each->ml_flags == METH_NOARGS || each->ml_flags == (METH_VARARGS | METH_KEYWORDS)))
                return each;
    return NULL;
}

static void destroy(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    Py_XDECREF(((Shortcut *)object)->arguments);
    PyObject_Free(object);
    Py_DECREF(type);
}

static bool configure(Shortcut *self, PyObject *args)
{
    const char *operation;
    self->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "OsOO!O!O!nnOO", &self->method, &operation, &self->describe,
                          &PyType_Type, &self->tensor_type, &PyType_Type, &self->parameter_type,
                          &PyType_Type, &self->options_type, &self->async_at, &self->detail_at,
                          &self->is_profiling, &self->finished))
        return false;
    while (self->operation < OPERATIONS && strcmp(operation, operation_names[self->operation]))
        self->operation++;
    if (self->operation < OPERATIONS &&
        (self->is_cpu = find_attribute(self->tensor_type, "is_cpu")) &&
        (self->dtype = find_attribute(self->tensor_type, "dtype")) &&
        (self->nbytes = find_attribute(self->tensor_type, "nbytes")) &&
        (self->is_contiguous = find_method(self->tensor_type, "is_contiguous")) &&
        (self->is_neg = find_method(self->tensor_type, "is_neg")) &&
        (self->data_ptr = find_method(self->tensor_type, "data_ptr")))
        return true;
    PyErr_Format(PyExc_LookupError, "%s has no shortcut with these tensors", operation);
    return false;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !configure((Shortcut *)self, args))
        Py_CLEAR(self);
    return self;
}

static int add_shortcut(PyObject *module)
{
    static PyType_Slot slots[] = {
        {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_call, enter}, {0}};
    static PyType_Spec spec = {
        "shmd_client.native._core.Shortcut", sizeof(Shortcut), 0, Py_TPFLAGS_DEFAULT, slots};
    if (!(names.membership = PyUnicode_InternFromString("_membership")) ||
        !(names.shortcut = PyUnicode_InternFromString("shortcut")) ||
        !(names.failure = PyUnicode_InternFromString("failure")) ||
        !(names.acquire = PyUnicode_InternFromString("acquire")) ||
        !(names.release = PyUnicode_InternFromString("release")) ||
        !(names.storage_offset = PyUnicode_InternFromString("storage_offset")) ||
        !(no_arguments = PyTuple_New(0)))
        return -1;
    note_pid();
    if (pthread_atfork(NULL, NULL, note_pid)) {
        PyErr_NoMemory();
        return -1;
    }
    return shmd_add_type(module, &spec);
}
SHMD_PART(add_shortcut)
