/* The kernels for one instruction set. combine.c includes this once for each, having defined
 * NAME(x), TARGET, WIDTH in bytes, and WIDEN and NARROW to convert a vector of float16. */

#define INLINE static inline __attribute__((always_inline)) TARGET
#define VECTOR(name, type) typedef type NAME(name) __attribute__((vector_size(WIDTH)));
VECTOR(f32, float) VECTOR(f64, double)
VECTOR(i8, int8_t) VECTOR(i16, int16_t) VECTOR(i32, int32_t) VECTOR(i64, int64_t)
VECTOR(u8, uint8_t) VECTOR(u16, uint16_t) VECTOR(u32, uint32_t) VECTOR(u64, uint64_t)
typedef uint16_t NAME(half) __attribute__((vector_size(WIDTH / 2)));

#define SELECT(mask, a, b)                                                                         \
    (__typeof__(a))(((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b)))

INLINE NAME(f32) NAME(widen_bf16)(NAME(half) x)
{
    return (NAME(f32))(__builtin_convertvector(x, NAME(u32)) << 16);
}

INLINE NAME(half) NAME(narrow_bf16)(NAME(f32) x)
{
    NAME(u32) bits = (NAME(u32))x, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector(SELECT(x == x, nearest_even, bits | 0x400000) >> 16, NAME(half));
}

/* `wrapping` is the type for sums and products: signed overflow is undefined. */
#define ARITHMETIC(vector, wrapping)                                                               \
    case SHMD_PRODUCT: return (vector)((wrapping)a * (wrapping)b);                                 \
    case SHMD_MIN: return SELECT((a <= b) | (a != a), a, b);                                       \
    case SHMD_MAX: return SELECT((a >= b) | (a != a), a, b);                                       \
    default: return (vector)((wrapping)a + (wrapping)b);

#define FLOATS(type)                                                                               \
    INLINE NAME(type) NAME(apply_##type)(enum shmd_op op, NAME(type) a, NAME(type) b)              \
    {                                                                                              \
        switch (op) { ARITHMETIC(NAME(type), NAME(type)) }                                         \
    }

#define INTEGERS(type, wrapping)                                                                   \
    INLINE NAME(type) NAME(apply_##type)(enum shmd_op op, NAME(type) a, NAME(type) b)              \
    {                                                                                              \
        switch (op) {                                                                              \
        case SHMD_BAND: return a & b;                                                              \
        case SHMD_BOR: return a | b;                                                               \
        case SHMD_BXOR: return a ^ b;                                                              \
        ARITHMETIC(NAME(type), NAME(wrapping))                                                     \
        }                                                                                          \
    }

FLOATS(f32) FLOATS(f64)
INTEGERS(i8, u8) INTEGERS(i16, u16) INTEGERS(i32, u32) INTEGERS(i64, u64)
INTEGERS(u8, u8) INTEGERS(u16, u16) INTEGERS(u32, u32) INTEGERS(u64, u64)

/* Memory holds vectors of `stored`, and arithmetic is on vectors of `type`. `span` does whole
 * vectors. Sums, which are nearly all the work, get a copy of it with the operation fixed. */
#define KERNEL(element, stored, type, widen, narrow)                                               \
    INLINE void NAME(span_##element)(struct shmd_combination job, enum shmd_op op, int count,      \
                                     size_t at, size_t end, size_t step)                           \
    {                                                                                              \
        for (; at < end; at += step) {                                                             \
            NAME(type) total = {0};                                                                \
            NAME(stored) raw = {0};                                                                \
            for (int source = 0; source < count; source++) {                                       \
                memcpy(&raw, job.sources[source] + at, step);                                      \
                NAME(type) next = widen(raw);                                                      \
                if (op == SHMD_PREMUL_SUM)                                                         \
                    next *= (__typeof__(next[0]))job.factors[source];                              \
                total = source ? NAME(apply_##type)(op, total, next) : next;                       \
            }                                                                                      \
            if (op == SHMD_AVG && SHMD_##element <= SHMD_F64)                                      \
                total /= (__typeof__(total[0]))job.divisor;                                        \
            else if (op == SHMD_AVG) /* the divisor may not fit the element */                     \
                for (size_t lane = 0; lane < sizeof total / sizeof total[0]; lane++)               \
                    total[lane] /= (int64_t)job.divisor;                                           \
            raw = narrow(total);                                                                   \
            memcpy(job.target + at, &raw, step);                                                   \
            if (job.copy)                                                                          \
                memcpy(job.copy + at, &raw, step);                                                 \
        }                                                                                          \
    }                                                                                              \
    static TARGET void NAME(kernel_##element)(const struct shmd_combination *job)                  \
    {                                                                                              \
        size_t step = sizeof(NAME(stored)), tail = job->nbytes % step, end = job->nbytes - tail;   \
        if (job->op == SHMD_SUM && job->count == 2)                                                \
            NAME(span_##element)(*job, SHMD_SUM, 2, 0, end, step);                                 \
        else if (job->op == SHMD_SUM)                                                              \
            NAME(span_##element)(*job, SHMD_SUM, job->count, 0, end, step);                        \
        else                                                                                       \
            NAME(span_##element)(*job, job->op, job->count, 0, end, step);                         \
        NAME(span_##element)(*job, job->op, job->count, end, job->nbytes, tail);                   \
    }
#define PLAIN(element, type) KERNEL(element, type, type, , )

KERNEL(F16, half, f32, WIDEN, NARROW)
KERNEL(BF16, half, f32, NAME(widen_bf16), NAME(narrow_bf16))
PLAIN(F32, f32) PLAIN(F64, f64)
PLAIN(I8, i8) PLAIN(I16, i16) PLAIN(I32, i32) PLAIN(I64, i64)
PLAIN(U8, u8) PLAIN(U16, u16) PLAIN(U32, u32) PLAIN(U64, u64)

static shmd_kernel *const NAME(kernels)[SHMD_ELEMENTS] = {
    NAME(kernel_F16), NAME(kernel_BF16), NAME(kernel_F32), NAME(kernel_F64),
    NAME(kernel_I8),  NAME(kernel_I16),  NAME(kernel_I32), NAME(kernel_I64),
    NAME(kernel_U8),  NAME(kernel_U16),  NAME(kernel_U32), NAME(kernel_U64),
};

#undef NAME
#undef TARGET
#undef WIDTH
#undef WIDEN
#undef NARROW
