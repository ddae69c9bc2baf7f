/* A tensor's elements as a run of bytes in row-major order, whatever its strides. */
#ifndef SHMD_VIEW_H
#define SHMD_VIEW_H

#include "module.h"

/* distributed/views.py makes these. One borrows from its tuple, which must outlive it. */
struct shmd_view {
    char *address;
    size_t start, nbytes;
    /* NULL if contiguous. Otherwise the bytes in one contiguous run, and then a size and a stride
     * in bytes for each of `dimensions`, innermost first. */
    const int64_t *layout;
    int dimensions;
};

/* Returns false with an exception. */
bool shmd_parse_view(PyObject *object, struct shmd_view *view);

/* How many of the `most` bytes from `at` exist. */
static inline size_t shmd_clip(size_t nbytes, size_t at, size_t most)
{
    return at >= nbytes ? 0 : nbytes - at < most ? nbytes - at : most;
}

/* Only for a contiguous view. */
static inline char *shmd_bytes_at(const struct shmd_view *view, size_t at)
{
    return view->address + view->start + at;
}

/* Copy up to `most` bytes, from `at` in the view, to or from a flat buffer. */
void shmd_pack(const struct shmd_view *view, size_t at, size_t most, char *flat);
void shmd_unpack(const struct shmd_view *view, size_t at, size_t most, const char *flat);

#endif
