#include "view.h"

#include "combine.h"

bool shmd_parse_view(PyObject *object, struct shmd_view *view)
{
    *view = (struct shmd_view){0};
    PyObject *layout = PyTuple_GetItem(object, 3);
    if (!layout)
        return false;
    view->address = PyLong_AsVoidPtr(PyTuple_GetItem(object, 0));
    view->start = PyLong_AsSize_t(PyTuple_GetItem(object, 1));
    view->nbytes = PyLong_AsSize_t(PyTuple_GetItem(object, 2));
    if (layout != Py_None) {
        view->layout = (const int64_t *)PyBytes_AsString(layout);
        view->dimensions = (int)(PyBytes_Size(layout) / (Py_ssize_t)(2 * sizeof(int64_t)));
    }
    return !PyErr_Occurred();
}

static inline void copy_runs(char *to, ptrdiff_t to_step, const char *from, ptrdiff_t from_step,
                             size_t runs, size_t run)
{
    for (ptrdiff_t index = 0; index < (ptrdiff_t)runs; index++)
        memcpy(to + index * to_step, from + index * from_step, run);
}

/* With the size known, the copy of an element is one instruction instead of a call. */
static void copy_row(char *to, ptrdiff_t to_step, const char *from, ptrdiff_t from_step,
                     size_t runs, size_t run)
{
    switch (run) {
    case 1: copy_runs(to, to_step, from, from_step, runs, 1); break;
    case 2: copy_runs(to, to_step, from, from_step, runs, 2); break;
    case 4: copy_runs(to, to_step, from, from_step, runs, 4); break;
    case 8: copy_runs(to, to_step, from, from_step, runs, 8); break;
    default: copy_runs(to, to_step, from, from_step, runs, run);
    }
}

static void copy_strided(const struct shmd_view *view, size_t at, size_t left, char *flat,
                         bool packing)
{
    const int64_t *layout = view->layout;
    size_t run = (size_t)layout[0], row = (size_t)layout[1];
    for (at += view->start; left;) {
        size_t index = at / run, within = at % run, runs = row - index % row, each = run;
        char *place = view->address + within;
        for (int dimension = 0; dimension < view->dimensions; dimension++) {
            size_t size = (size_t)layout[1 + 2 * dimension];
            place += (ptrdiff_t)(index % size) * layout[2 + 2 * dimension];
            index /= size;
        }
        if (within || left < run) {
            runs = 1;
            each = shmd_clip(run, within, left);
        } else if (runs > left / run) {
            runs = left / run;
        }
        if (packing)
            copy_row(flat, (ptrdiff_t)run, place, layout[2], runs, each);
        else
            copy_row(place, layout[2], flat, (ptrdiff_t)run, runs, each);
        at += runs * each;
        flat += runs * each;
        left -= runs * each;
    }
}

void shmd_pack(const struct shmd_view *view, size_t at, size_t most, char *flat)
{
    size_t nbytes = shmd_clip(view->nbytes, at, most);
    if (view->layout)
        copy_strided(view, at, nbytes, flat, true);
    else if (nbytes)
        memmove(flat, shmd_bytes_at(view, at), nbytes);
}

void shmd_unpack(const struct shmd_view *view, size_t at, size_t most, const char *flat)
{
    size_t nbytes = shmd_clip(view->nbytes, at, most);
    if (view->layout)
        copy_strided(view, at, nbytes, (char *)flat, false);
    else if (nbytes && shmd_bytes_at(view, at) != flat) /* it is equal in an all-gather in place */
        memmove(shmd_bytes_at(view, at), flat, nbytes);
}

SHMD_FUNCTION(copy_view, 0, 2)
{
    struct shmd_view to, from;
    if (!shmd_parse_view(objects[0], &to) || !shmd_parse_view(objects[1], &from))
        return NULL;
    if (to.layout && from.layout)
        return PyErr_Format(PyExc_ValueError, "one of the two views must be contiguous");
    if (!to.nbytes || !from.nbytes)
        Py_RETURN_NONE;
    /* Taking the GIL back can cost a whole switch interval, which no short copy is worth. */
    PyThreadState *thread = from.nbytes > 16384 && to.nbytes > 16384 ? PyEval_SaveThread() : NULL;
    if (to.layout)
        shmd_unpack(&to, 0, from.nbytes, shmd_bytes_at(&from, 0));
    else
        shmd_pack(&from, 0, to.nbytes, shmd_bytes_at(&to, 0));
    if (thread)
        PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

/* There is a row for each node. The target may be one of them. */
SHMD_FUNCTION(combine_rows, 0, 5)
{
    struct shmd_view target;
    uint64_t how[3];
    if (!shmd_parse_view(objects[0], &target) || !shmd_integers(objects + 2, 3, how))
        return NULL;
    int height = PyList_Check(objects[1]) ? (int)PyList_Size(objects[1]) : 0;
    int element = (int)how[0], op = (int)how[1], divisor = (int)how[2];
    if (target.layout || height < 1 || divisor < 1 || op == SHMD_PREMUL_SUM ||
        !shmd_can_combine(element, op))
        return PyErr_Format(PyExc_ValueError, "cannot combine these rows");
    const char *sources[height];
    for (int index = 0; index < height; index++) {
        struct shmd_view row;
        if (!shmd_parse_view(PyList_GetItem(objects[1], index), &row))
            return NULL;
        if (row.layout || row.nbytes != target.nbytes)
            return PyErr_Format(PyExc_ValueError, "rows must be contiguous and equally long");
        sources[index] = row.nbytes ? shmd_bytes_at(&row, 0) : NULL;
    }
    if (!target.nbytes)
        Py_RETURN_NONE;
    struct shmd_combination job = {
        .op = op, .count = height, .sources = sources, .divisor = divisor,
        .nbytes = target.nbytes, .target = shmd_bytes_at(&target, 0),
    };
    Py_BEGIN_ALLOW_THREADS
    shmd_instruction_sets()->by_element[element](&job);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}
