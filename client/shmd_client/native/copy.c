/* A copy that goes past the cache, for data too large to stay in it.
 *
 * An ordinary store first reads the line that it is about to overwrite. glibc avoids that too, but
 * only within one call of tens of MiB, and a model is hundreds of smaller tensors. */
#include "module.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

enum { LINE = 64, PAGE = 4096, PAGES = 4, BLOCK = PAGES * PAGE };

static void stream_line(char *to, const char *from)
{
    __m128i parts[LINE / sizeof(__m128i)];
    for (size_t i = 0; i < LINE / sizeof(__m128i); i++)
        parts[i] = _mm_loadu_si128((const __m128i *)from + i);
    for (size_t i = 0; i < LINE / sizeof(__m128i); i++)
        _mm_stream_si128((__m128i *)to + i, parts[i]);
}

static void stream(char *to, const char *from, size_t length)
{
    size_t done = -(uintptr_t)to % LINE;
    if (done > length)
        done = length;
    memcpy(to, from, done);
    /* Intel's prefetcher follows one stream a page, so reading several pages at once is faster.
     * On AMD's processors it is slower than going straight through. */
    if (__builtin_cpu_is("intel"))
        for (; length - done >= BLOCK; done += BLOCK)
            for (size_t line = done; line < done + PAGE; line += LINE)
                for (size_t at = line; at < line + BLOCK; at += PAGE)
                    stream_line(to + at, from + at);
    for (; length - done >= LINE; done += LINE)
        stream_line(to + done, from + done);
    memcpy(to + done, from + done, length - done);
    _mm_sfence();
}
#else
/* arm64 cores notice a run of whole-line writes, and stop allocating for it by themselves. */
#define stream memcpy
#endif

/* As memcpy, on addresses, without the GIL. */
SHMD_FUNCTION(copy_past_cache, 3, 0)
{
    Py_BEGIN_ALLOW_THREADS
    stream((char *)given[0], (const char *)given[1], given[2]);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}
