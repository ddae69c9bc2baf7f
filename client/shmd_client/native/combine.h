/* Elementwise reduction of several arrays. It needs nothing of Python's, so that it can be
 * compiled and tested for another architecture. */
#ifndef SHMD_COMBINE_H
#define SHMD_COMBINE_H

#include <stdbool.h>
#include <stddef.h>

/* distributed/calls.py has the same order. */
enum shmd_element {
    SHMD_F16, SHMD_BF16, SHMD_F32, SHMD_F64,
    SHMD_I8, SHMD_I16, SHMD_I32, SHMD_I64,
    SHMD_U8, SHMD_U16, SHMD_U32, SHMD_U64,
    SHMD_ELEMENTS
};

/* The values of torch.distributed.ReduceOp. */
enum shmd_op {
    SHMD_SUM, SHMD_AVG, SHMD_PRODUCT, SHMD_MIN, SHMD_MAX,
    SHMD_BAND, SHMD_BOR, SHMD_BXOR, SHMD_PREMUL_SUM,
    SHMD_OPS
};

/* Combines `count` sources in order, so that a result does not depend on who computes it. Half
 * types are combined in float32 and rounded once. Integers wrap, and NaN wins a MIN or MAX. */
struct shmd_combination {
    enum shmd_op op;
    int count;
    const char *const *sources;
    const double *factors; /* for PREMUL_SUM: one for each source */
    int divisor;           /* for AVG */
    size_t nbytes;
    /* Each may be a source, but may not overlap one otherwise. `copy` may be NULL. */
    char *target, *copy;
};

typedef void shmd_kernel(const struct shmd_combination *);

struct shmd_kernels {
    const char *name;
    shmd_kernel *const *by_element;
};

/* The instruction sets that this processor has, widest first, and then an entry with no name. */
const struct shmd_kernels *shmd_instruction_sets(void);

/* Bitwise operations are for integers, and PREMUL_SUM is for floats. */
static inline bool shmd_can_combine(int element, int op)
{
    if (element < 0 || element >= SHMD_ELEMENTS || op < 0 || op >= SHMD_OPS)
        return false;
    return op < SHMD_BAND || (op == SHMD_PREMUL_SUM) == (element <= SHMD_F64);
}

#endif
