/* Taking and giving up mappings and descriptors, each of which may be a lease.
 *
 * In Python, Ctrl-C can strike between a system call and the line that stores its result, or inside
 * __del__. The lease would then last as long as the process. Here those steps are indivisible. */
#include "module.h"

#include <errno.h>
#include <string.h>
#include <structmember.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define HUGE_PAGE ((size_t)2 << 20)
#define MAX_REPLY (32 << 10)
#define MAX_DESCRIPTORS 8

typedef struct {
    PyObject_HEAD
    unsigned long long address;
    size_t length;
} Region;

/* The kernel uses huge pages only in a mapping that starts on one. */
static char *map_aligned(int descriptor, size_t length, int flags)
{
    const int access = PROT_READ | PROT_WRITE;
    if (length <= HUGE_PAGE)
        return mmap(NULL, length, access, flags, descriptor, 0);
    size_t span = length + HUGE_PAGE;
    char *reserved = mmap(NULL, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED)
        return MAP_FAILED;
    size_t lead = -(uintptr_t)reserved % HUGE_PAGE;
    char *start = mmap(reserved + lead, length, access, flags | MAP_FIXED, descriptor, 0);
    if (start == MAP_FAILED) {
        int cause = errno;
        munmap(reserved, span);
        errno = cause;
        return MAP_FAILED;
    }
    if (lead)
        munmap(reserved, lead);
    munmap(start + length, HUGE_PAGE - lead);
    return start;
}

static PyObject *region_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int descriptor, flags;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "ini", &descriptor, &length, &flags))
        return NULL;
    Region *self = (Region *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    char *start = map_aligned(descriptor, (size_t)length, flags);
    if (start == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    self->address = (uintptr_t)start;
    self->length = (size_t)length;
    return (PyObject *)self;
}

static void region_dealloc(Region *self)
{
    /* Tearing down many small pages takes long enough for other threads to notice. */
    PyThreadState *thread = self->length > 16 * HUGE_PAGE ? PyEval_SaveThread() : NULL;
    if (self->length)
        munmap((void *)(uintptr_t)self->address, self->length);
    if (thread)
        PyEval_RestoreThread(thread);
    shmd_free(self);
}

static PyObject *region_detach(Region *self, PyObject *Py_UNUSED(args))
{
    self->length = 0;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"detach", (PyCFunction)region_detach, METH_NOARGS, NULL}, {0}};
static PyMemberDef members[] = {
    {"address", T_ULONGLONG, offsetof(Region, address), READONLY, NULL}, {0}};

SHMD_TYPE(Region, Region, {Py_tp_new, region_new}, {Py_tp_dealloc, region_dealloc},
          {Py_tp_methods, methods}, {Py_tp_members, members})

/* Appends the message's descriptors to `list`. Any that it cannot append, it closes. */
static bool hand_over(struct msghdr *message, PyObject *list)
{
    bool whole = true;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
            int descriptor;
            memcpy(&descriptor, CMSG_DATA(part) + at, sizeof descriptor);
            PyObject *number = whole ? PyLong_FromLong(descriptor) : NULL;
            whole = number && PyList_Append(list, number) == 0;
            Py_XDECREF(number);
            if (!whole)
                close(descriptor);
        }
    }
    return whole;
}

SHMD_FUNCTION(receive, 0, 2)
{
    /* Signed, so that a closed socket's -1 gives EBADF. */
    int socket = (int)PyLong_AsLong(objects[0]);
    if (PyErr_Occurred())
        return NULL;
    char data[MAX_REPLY];
    alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_DESCRIPTORS * sizeof(int))];
    struct msghdr message = {
        .msg_iov = &(struct iovec){data, sizeof data},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof control,
    };
    const int flags = MSG_DONTWAIT | MSG_CMSG_CLOEXEC;
    ssize_t size = recvmsg(socket, &message, flags);
    /* A reset is reported once, ahead of anything that the peer sent before it closed. */
    if (size < 0 && errno == ECONNRESET)
        size = recvmsg(socket, &message, flags);
    if (size < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    if (!hand_over(&message, objects[1]))
        return NULL;
    if (message.msg_flags & (MSG_CTRUNC | MSG_TRUNC)) {
        /* At the descriptor limit the kernel drops what does not fit, and only sets a flag. */
        errno = message.msg_flags & MSG_CTRUNC ? EMFILE : EMSGSIZE;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    return PyBytes_FromStringAndSize(data, size);
}

SHMD_FUNCTION(close_all, 0, 1)
{
    Py_ssize_t length = PyList_Size(objects[0]);
    for (Py_ssize_t index = 0; index < length; index++)
        close((int)PyLong_AsLong(PyList_GetItem(objects[0], index)));
    if (PyErr_Occurred() || PyList_SetSlice(objects[0], 0, length, NULL) < 0)
        return NULL;
    Py_RETURN_NONE;
}
