/* The kernel's inner loops in plain C, and the switch to their AVX2 twins.
 *
 * Both forms do the same arithmetic and give the same bits, so a result never depends on the
 * machine. No loop reads or writes outside the span that its caller names. */
#ifndef RLMESH_LOOPS_H
#define RLMESH_LOOPS_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "casts.h"

#define RL_ROWS 4     /* a horizontal pass takes this many rows at once, to share its tables */
#define RL_FRACTION 4 /* a word is a level with this many bits after the point */

enum { RL_PLAIN, RL_MOVES, RL_ONE_PAIR, RL_TWO_PAIRS, RL_TRIPLES };

/* One horizontal pass. Byte (x, c) of a row is at x * xs + c * cs; either step may be negative. */
typedef struct {
    int width, channels, shift, reach;
    int words; /* whether it writes words, in place of bytes */
    const int32_t *first, *count;
    const int16_t *weights; /* `reach` for each output pixel; NULL when pixels are only moved */
    ptrdiff_t xs, cs, out_xs, out_cs;
    /* The same pass as byte shuffles, unless the form is RL_PLAIN. */
    int form;
    const int32_t *code;
    const uint8_t *tables;
} rl_across;

RL_INLINE int32_t rl_clamp(int32_t sum, int shift, int32_t most) {
    sum >>= shift;
    return sum < 0 ? 0 : sum > most ? most : sum;
}

/* The products of the blend of bytes are cut short, by half a unit each on average. */
RL_INLINE uint16_t rl_bytes_bias(int count) { return (uint16_t)(127 + (count - 1) / 2); }

#if defined(__x86_64__) && defined(__GNUC__)
#include "loops_avx2.h"

#include "across_avx2.h"
#define RL_TRY_AVX2(wanted, call)                                                                  \
    if (wanted) return call
static inline int rl_has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#else
#define RL_TRY_AVX2(wanted, call) (void)(wanted)
static inline int rl_has_avx2(void) { return 0; }
#endif

enum { RL_BLOCK = 512 }; /* sums of this many bytes stay in the first-level cache */

/* Kept out of line: once inlined, GCC merges the loops over rows and bytes and vectorises neither.
 */
#define RL_OUT_OF_LINE static __attribute__((noinline, unused))

/* Adds row * weight >> 8, in two halves so that every product fits 16 bits. */
RL_OUT_OF_LINE void rl_add_bytes(uint16_t *restrict sums, const uint8_t *row, uint16_t weight,
                                 int n) {
    const uint16_t high = weight >> 8, low = weight & 255;
    for (int i = 0; i < n; i++) sums[i] += row[i] * high + ((uint16_t)(row[i] * low) >> 8);
}

RL_OUT_OF_LINE void rl_add_words(int32_t *restrict sums, const int16_t *row, int16_t weight,
                                 int n) {
    for (int i = 0; i < n; i++) sums[i] += row[i] * weight;
}

/* Blend rows of bytes with non-negative weights that sum to 65536. The bytes worth prefetching
 * lie `ahead` of those being read. */
static inline void rl_blend_bytes(int avx2, const uint8_t *const *rows, const uint16_t *weights,
                                  int count, ptrdiff_t ahead, uint8_t *out, ptrdiff_t n) {
    RL_TRY_AVX2(avx2 && n >= 64, rl_blend_bytes_avx2(rows, weights, count, ahead, out, n));
    uint16_t sums[RL_BLOCK];
    for (ptrdiff_t at = 0; at < n; at += RL_BLOCK) {
        const int m = n - at < RL_BLOCK ? (int)(n - at) : RL_BLOCK;
        for (int i = 0; i < m; i++) sums[i] = rl_bytes_bias(count);
        for (int k = 0; k < count; k++) rl_add_bytes(sums, rows[k] + at, weights[k], m);
        for (int i = 0; i < m; i++) out[at + i] = (uint8_t)(sums[i] >> 8);
    }
}

/* Blend rows of words with signed weights that sum to 1 << shift. */
static inline void rl_blend_words(int avx2, const uint8_t *const *rows, const int16_t *weights,
                                  int count, int shift, uint8_t *out, ptrdiff_t n) {
    shift += RL_FRACTION;
    RL_TRY_AVX2(avx2 && n >= 32, rl_blend_words_avx2(rows, weights, count, shift, out, n));
    int32_t sums[RL_BLOCK];
    for (ptrdiff_t at = 0; at < n; at += RL_BLOCK) {
        const int m = n - at < RL_BLOCK ? (int)(n - at) : RL_BLOCK;
        for (int i = 0; i < m; i++) sums[i] = 1 << (shift - 1);
        for (int k = 0; k < count; k++)
            rl_add_words(sums, (const int16_t *)rows[k] + at, weights[k], m);
        for (int i = 0; i < m; i++) out[at + i] = (uint8_t)rl_clamp(sums[i], shift, 255);
    }
}

RL_INLINE void rl_filter(const rl_across *pass, const uint8_t *const *in, uint8_t *const *out,
                         const int words) {
    const rl_across p = *pass; /* a copy, because a byte store could alias the original */
    const int shift = p.shift - words * RL_FRACTION;
    for (int x = 0; x < p.width; x++) {
        const int16_t *weights = p.weights + (ptrdiff_t)x * p.reach;
        const int count = p.count[x];
        for (int c = 0; c < p.channels; c++) {
            ptrdiff_t at = p.first[x] * p.xs + c * p.cs;
            int32_t sums[RL_ROWS];
            for (int r = 0; r < RL_ROWS; r++) sums[r] = 1 << (shift - 1);
            for (int k = 0; k < count; k++, at += p.xs)
                for (int r = 0; r < RL_ROWS; r++) sums[r] += in[r][at] * weights[k];
            at = x * p.out_xs + c * p.out_cs;
            for (int r = 0; r < RL_ROWS; r++) {
                if (words)
                    ((int16_t *)out[r])[at] = (int16_t)rl_clamp(sums[r], shift, 255 << RL_FRACTION);
                else out[r][at] = (uint8_t)rl_clamp(sums[r], shift, 255);
            }
        }
    }
}

static inline void rl_move(const rl_across *pass, const uint8_t *const *in, uint8_t *const *out) {
    const rl_across p = *pass;
    const uint8_t *from[RL_ROWS];
    uint8_t *to[RL_ROWS];
    for (int c = 0; c < p.channels; c++) {
        for (int r = 0; r < RL_ROWS; r++) from[r] = in[r] + c * p.cs, to[r] = out[r] + c * p.out_cs;
        for (int x = 0; x < p.width; x++) {
            const ptrdiff_t at = p.first[x] * p.xs;
            for (int r = 0; r < RL_ROWS; r++) to[r][x * p.out_xs] = from[r][at];
        }
    }
}

static inline void rl_run_across(const rl_across *p, const uint8_t *const *in,
                                 uint8_t *const *out) {
    RL_TRY_AVX2(p->form != RL_PLAIN, rl_across_avx2(p, in, out));
    if (p->words) rl_filter(p, in, out, 1);
    else if (p->weights) rl_filter(p, in, out, 0);
    else rl_move(p, in, out);
}

/* low + level / 255 * span, then (that - mean) / std where there is a mean; all in float32. */
static inline void rl_normalize(int avx2, const uint8_t *restrict in, float *restrict out,
                                ptrdiff_t n, int scaled, float low, float span, const float *mean,
                                const float *std) {
    RL_TRY_AVX2(avx2 && n >= 8, rl_normalize_avx2(in, out, n, scaled, low, span, mean, std));
    if (scaled)
        for (ptrdiff_t i = 0; i < n; i++) out[i] = low + in[i] / 255.0f * span;
    else
        for (ptrdiff_t i = 0; i < n; i++) out[i] = in[i];
    if (mean)
        for (ptrdiff_t i = 0; i < n; i++) out[i] = (out[i] - mean[i]) / std[i];
}

static inline ptrdiff_t rl_cast(int avx2, const float *in, void *out, ptrdiff_t n, int dtype) {
    RL_TRY_AVX2(avx2, rl_cast_avx2(in, out, n, dtype));
    return rl_cast_loop(in, out, n, dtype);
}

static inline void rl_widen(int avx2, const uint8_t *in, void *out, ptrdiff_t n, int dtype) {
    RL_TRY_AVX2(avx2, rl_widen_avx2(in, out, n, dtype));
    rl_widen_loop(in, out, n, dtype);
}

static inline int rl_quantize(int avx2, const char *in, ptrdiff_t step, uint8_t *out, ptrdiff_t n,
                              int dtype, double low, double span) {
    RL_TRY_AVX2(avx2, rl_quantize_avx2(in, step, out, n, dtype, low, span));
    return rl_quantize_loop(in, step, out, n, dtype, low, span);
}

#endif
