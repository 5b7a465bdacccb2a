/* Conversions between element types, written so that a compiler vectorises them for any target. */
#ifndef RLMESH_CASTS_H
#define RLMESH_CASTS_H

#define RL_INLINE static inline __attribute__((always_inline))

enum {
    RL_BOOL, RL_U8, RL_I8, RL_U16, RL_I16, RL_U32, RL_I32, RL_U64, RL_I64, RL_F16, RL_F32, RL_F64
};

/* Each integer type, with its least value and the first one beyond its greatest. */
#define RL_INTEGERS(X)                                                 \
    X(RL_BOOL, uint8_t, 0, 2)                                          \
    X(RL_U8, uint8_t, 0, 0x1p8f) X(RL_I8, int8_t, -0x1p7f, 0x1p7f)     \
    X(RL_U16, uint16_t, 0, 0x1p16f) X(RL_I16, int16_t, -0x1p15f, 0x1p15f) \
    X(RL_U32, uint32_t, 0, 0x1p32f) X(RL_I32, int32_t, -0x1p31f, 0x1p31f) \
    X(RL_U64, uint64_t, 0, 0x1p64f) X(RL_I64, int64_t, -0x1p63f, 0x1p63f)

/* IEEE half precision, rounded to nearest even. */
RL_INLINE uint16_t rl_half(float value) {
    uint32_t bits, tiny;
    memcpy(&bits, &value, 4);
    const uint32_t sign = (bits >> 16) & 0x8000;
    bits &= 0x7fffffff;
    /* Adding a half leaves a subnormal result's rounded bits at the foot of the mantissa. */
    const float shifted = fabsf(value) + 0.5f;
    memcpy(&tiny, &shifted, 4);
    uint32_t half = (bits - 0x38000000 + 0xfff + ((bits >> 13) & 1)) >> 13;
    half = (int32_t)bits < 0x38800000 ? tiny - 0x3f000000 : half;
    half = (int32_t)bits >= 0x47800000 ? 0x7c00 : half;
    half = (int32_t)bits > 0x7f800000 ? 0x7e00 : half;
    return (uint16_t)(sign | half);
}

/* Returns the index of the first value that the type cannot hold exactly, or -1. */
RL_INLINE ptrdiff_t rl_cast_loop(const float *restrict in, void *restrict out, ptrdiff_t n,
                                 int dtype) {
    switch (dtype) {
#define X(code, T, least, beyond)                                                      \
    case code:                                                                         \
        for (ptrdiff_t i = 0; i < n; i++) {                                            \
            if (!(in[i] >= least && in[i] < beyond) || (float)(T)in[i] != in[i]) return i; \
            ((T *)out)[i] = (T)in[i];                                                  \
        }                                                                              \
        break;
        RL_INTEGERS(X)
#undef X
    case RL_F16: for (ptrdiff_t i = 0; i < n; i++) ((uint16_t *)out)[i] = rl_half(in[i]); break;
    case RL_F32: memcpy(out, in, (size_t)n * 4); break;
    case RL_F64: for (ptrdiff_t i = 0; i < n; i++) ((double *)out)[i] = in[i]; break;
    }
    return -1;
}

/* Grey levels into a type that holds them all. */
RL_INLINE void rl_widen_loop(const uint8_t *restrict in, void *restrict out, ptrdiff_t n,
                             int dtype) {
    switch (dtype) {
#define X(code, T, ...) case code: for (ptrdiff_t i = 0; i < n; i++) ((T *)out)[i] = in[i]; break;
        RL_INTEGERS(X) X(RL_F32, float, 0) X(RL_F64, double, 0)
#undef X
    }
}

RL_INLINE uint8_t rl_float_level(double value, double low, double span) {
    value = (value - low) / span * 255;
    value = value > 0 ? value : 0; /* NaN too */
    value = value < 255 ? value : 255;
    return (uint8_t)(int32_t)(value + 0x1p52 - 0x1p52); /* rounds half to even */
}

/* Whether a float is outside 0 to 1 by over half a level, so by more than rounding. NaN is not. */
#define RL_STRAYS(v) (((v) < -0.002f) | ((v) > 1.002f))

/* The first of these floats that strays, or else 0. */
RL_INLINE double rl_first_stray(const char *in, ptrdiff_t step, ptrdiff_t n, int dtype) {
    for (ptrdiff_t i = 0; i < n; i++, in += step) {
        const double v = dtype == RL_F32 ? *(const float *)in : *(const double *)in;
        if (RL_STRAYS(v)) return v;
    }
    return 0;
}

/* Any type to grey levels: integers are clamped, floats are mapped from their bounds.
 * Given the bounds 0 and 1, it returns 0 only if no float strays. */
RL_INLINE int rl_quantize_loop(const char *restrict in, ptrdiff_t step, uint8_t *restrict out,
                               ptrdiff_t n, int dtype, double low, double span) {
    int strays = 0;
#define RL_EACH(T, stride, level)                    \
    for (ptrdiff_t i = 0; i < n; i++) {              \
        const T v = *(const T *)(in + i * (stride)); \
        out[i] = level;                              \
    }
#define RL_CASE(code, T, level)                                        \
    case code:                                                         \
        if (step == sizeof(T)) RL_EACH(T, (ptrdiff_t)sizeof(T), level) \
        else RL_EACH(T, step, level)                                   \
        break;
#define X(code, T, ...) RL_CASE(code, T, v <= 0 ? 0 : v >> 7 > 1 ? 255 : (uint8_t)v)
    switch (dtype) {
        RL_INTEGERS(X)
        RL_CASE(RL_F32, float, (strays |= RL_STRAYS(v), rl_float_level(v, low, span)))
        RL_CASE(RL_F64, double, (strays |= RL_STRAYS(v), rl_float_level(v, low, span)))
    }
#undef X
#undef RL_CASE
#undef RL_EACH
    return strays;
}

#endif
