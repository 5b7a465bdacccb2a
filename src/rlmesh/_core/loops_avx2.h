/* AVX2 forms of the loops in loops.h. A span's last vector overlaps the one before it, so
 * nothing past the span is touched. */
#include <immintrin.h>

#define RL_TARGET __attribute__((target("avx2,fma,f16c")))
#define RL_AVX2 static inline RL_TARGET
#define RL_AVX2_INLINE RL_INLINE RL_TARGET
#define RL_LOAD(p) _mm256_loadu_si256((const __m256i *)(p))
#define RL_STORE(p, v) _mm256_storeu_si256((__m256i *)(p), v)
/* A hint, which cannot fault wherever it points. */
#define RL_PREFETCH(p, ahead) __builtin_prefetch((const void *)((uintptr_t)(p) + (uintptr_t)(ahead)))
/* `i` takes each multiple of `size` below n - size, then n - size. */
#define RL_VECTORS(i, n, size) \
    for (ptrdiff_t i = 0, next_ = size; next_ < (n) + size; i = next_ + size > (n) ? (n) - size : next_, next_ += size)

RL_AVX2_INLINE void rl_blend_short_of(const uint8_t *const *restrict rows,
                                      const uint16_t *restrict weights, int count, ptrdiff_t ahead,
                                      uint8_t *restrict out, ptrdiff_t n) {
    const __m256i high = _mm256_set1_epi16((short)0xff00);
    const __m256i bias = _mm256_set1_epi16((short)rl_short_bias(count));
    RL_VECTORS(i, n, 64) {
        __m256i even[2] = {bias, bias}, odd[2] = {bias, bias};
        for (int k = 0; k < count; k++) {
            const __m256i w = _mm256_set1_epi16((short)weights[k]);
            RL_PREFETCH(rows[k] + i, ahead);
            for (int j = 0; j < 2; j++) {
                __m256i v = RL_LOAD(rows[k] + i + 32 * j);
                __asm__("" : "+x"(v)); /* or the compiler loads it once for each use */
                even[j] = _mm256_add_epi16(even[j], _mm256_mulhi_epu16(_mm256_slli_epi16(v, 8), w));
                odd[j] = _mm256_add_epi16(odd[j], _mm256_mulhi_epu16(_mm256_and_si256(v, high), w));
            }
        }
        for (int j = 0; j < 2; j++)
            RL_STORE(out + i + 32 * j,
                     _mm256_or_si256(_mm256_srli_epi16(even[j], 8), _mm256_and_si256(odd[j], high)));
    }
}

RL_AVX2 void rl_blend_short_avx2(const uint8_t *const *rows, const uint16_t *weights, int count,
                                 ptrdiff_t ahead, uint8_t *out, ptrdiff_t n) {
    switch (count) { /* a constant count keeps the weights and row pointers in registers */
#define X(taps) case taps: return rl_blend_short_of(rows, weights, taps, ahead, out, n);
        X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#undef X
    default: return rl_blend_short_of(rows, weights, count, ahead, out, n);
    }
}

/* Four vectors of 32-bit sums to one of bytes, in the order that the in-lane packs give. */
RL_AVX2_INLINE __m256i rl_levels(const __m256i *sums, __m256i shift) {
    __m256i v[4];
    for (int j = 0; j < 4; j++) v[j] = _mm256_srav_epi32(sums[j], shift);
    return _mm256_packus_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
}

RL_AVX2_INLINE void rl_add_two_rows(__m256i *sums, __m256i a, __m256i b, __m256i weights) {
    const __m256i zero = _mm256_setzero_si256();
    const __m256i halves[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
    for (int j = 0; j < 4; j++) {
        const __m256i words = j & 1 ? _mm256_unpackhi_epi8(halves[j / 2], zero)
                                    : _mm256_unpacklo_epi8(halves[j / 2], zero);
        sums[j] = _mm256_add_epi32(sums[j], _mm256_madd_epi16(words, weights));
    }
}

RL_AVX2 void rl_blend_avx2(const uint8_t *const *restrict rows, const int16_t *restrict weights,
                           int count, int shift, uint8_t *restrict out, ptrdiff_t n) {
    const __m256i half = _mm256_set1_epi32(1 << (shift - 1)), shifts = _mm256_set1_epi32(shift);
    RL_VECTORS(i, n, 32) {
        __m256i sums[4] = {half, half, half, half};
        int k = 0;
        for (int32_t pair; k + 1 < count; k += 2) {
            memcpy(&pair, weights + k, 4);
            rl_add_two_rows(sums, RL_LOAD(rows[k] + i), RL_LOAD(rows[k + 1] + i),
                            _mm256_set1_epi32(pair));
        }
        if (k < count)
            rl_add_two_rows(sums, RL_LOAD(rows[k] + i), _mm256_setzero_si256(),
                            _mm256_set1_epi16(weights[k]));
        RL_STORE(out + i, rl_levels(sums, shifts));
    }
}

RL_AVX2_INLINE __m256i rl_load_halves(const uint8_t *low, const uint8_t *high) {
    return _mm256_loadu2_m128i((const __m128i *)high, (const __m128i *)low);
}

RL_AVX2_INLINE void rl_shuffle_step(__m256i *sums, const uint8_t *const *in, const int32_t *windows,
                                    const __m256i *table, const int pairs) {
    for (int r = 0; r < RL_ROWS; r++) {
        const __m256i bytes = rl_load_halves(in[r] + windows[0], in[r] + windows[1]);
        if (!pairs) sums[r] = _mm256_or_si256(sums[r], _mm256_shuffle_epi8(bytes, *table));
        for (int j = 0; j < pairs; j++) {
            const __m256i words = _mm256_shuffle_epi8(bytes, table[2 * j]);
            sums[r] = _mm256_add_epi32(sums[r], _mm256_madd_epi16(words, table[2 * j + 1]));
        }
    }
}

/* Runs the shuffle list that across.pyx builds and describes. */
RL_AVX2_INLINE void rl_shuffles(const rl_across *p, const uint8_t *const *rows,
                                uint8_t *const *targets, const int pairs) {
    const __m256i start = _mm256_set1_epi32(pairs ? 1 << (p->shift - 1) : 0);
    const __m256i shift = _mm256_set1_epi32(p->shift);
    const uint8_t *const in[RL_ROWS] = {rows[0], rows[1], rows[2], rows[3]};
    uint8_t *const out[RL_ROWS] = {targets[0], targets[1], targets[2], targets[3]};
    const __m256i *table = (const __m256i *)p->tables;
    const int each = pairs ? 2 * pairs : 1;
    for (const int32_t *code = p->code; code[1];) {
        const ptrdiff_t to = code[0];
        const int32_t *end = code + 2 + 2 * (ptrdiff_t)code[1];
        __m256i sums[RL_ROWS] = {start, start, start, start};
        rl_shuffle_step(sums, in, code + 2, table, pairs);
        for (code += 4, table += each; code != end; code += 2, table += each)
            rl_shuffle_step(sums, in, code, table, pairs);
        if (!pairs) {
            for (int r = 0; r < RL_ROWS; r++) RL_STORE(out[r] + to, sums[r]);
            continue;
        }
        const __m256i bytes = rl_levels(sums, shift);
        const __m128i low = _mm256_castsi256_si128(bytes), high = _mm256_extracti128_si256(bytes, 1);
        const __m128i both[2] = {_mm_unpacklo_epi32(low, high), _mm_unpackhi_epi32(low, high)};
        for (int r = 0; r < 2; r++) {
            _mm_storel_epi64((__m128i *)(out[2 * r] + to), both[r]);
            _mm_storeh_pi((__m64 *)(out[2 * r + 1] + to), _mm_castsi128_ps(both[r]));
        }
    }
}

/* Rearranges dense three-channel pixels, 16 at a time: three vectors in and three out, by the same
 * nine shuffles all along the row. That is twice as fast as a list, which loads each byte often. */
RL_AVX2_INLINE void rl_move_triples(const rl_across *p, const uint8_t *const *rows,
                                    uint8_t *const *targets, const ptrdiff_t out_xs) {
    const ptrdiff_t width = p->width, xs = p->xs, to = out_xs == 3 ? 32 : p->out_cs;
    const ptrdiff_t from = p->code[1] - p->code[0];
    const int wide = width > 512; /* a small frame is in cache, where hints only cost time */
    __m256i masks[9];
    for (int j = 0; j < 9; j++)
        masks[j] = _mm256_broadcastsi128_si256(((const __m128i *)p->tables)[j]);
    for (int r = 0; r < RL_ROWS; r++) {
        const uint8_t *row = rows[r] + p->code[0];
        uint8_t *target = targets[r];
        RL_VECTORS(x, width, 32) {
            const uint8_t *in = row + x * xs, *next = in + 16 * xs;
            uint8_t *out = target + x * out_xs;
            __m256i w[3] = {0};
            for (int i = 0; i < 3; i++) {
                const __m256i v = rl_load_halves(in + i * from, next + i * from);
                for (int j = 0; j < 3; j++)
                    w[j] = _mm256_or_si256(w[j], _mm256_shuffle_epi8(v, masks[3 * j + i]));
            }
            if (out_xs == 3) { /* the low lanes hold the first 16 pixels */
                const __m256i first = _mm256_permute2x128_si256(w[0], w[1], 0x20);
                const __m256i last = _mm256_permute2x128_si256(w[1], w[2], 0x31);
                w[1] = _mm256_blend_epi32(w[2], w[0], 0xf0), w[0] = first, w[2] = last;
            }
            for (int j = 0; j < 3; j++) RL_STORE(out + j * to, w[j]);
            for (int j = 0; wide && j < 3; j++) {
                RL_PREFETCH(in + j * from, 512 * xs);
                RL_PREFETCH(out + j * to, 512 * out_xs);
            }
        }
    }
}

RL_AVX2 void rl_across_avx2(const rl_across *p, const uint8_t *const *in, uint8_t *const *out) {
    switch (p->form) {
    case RL_TRIPLES: return p->out_xs == 3 ? rl_move_triples(p, in, out, 3) : rl_move_triples(p, in, out, 1);
    case RL_MOVES: return rl_shuffles(p, in, out, 0);
    case RL_ONE_PAIR: return rl_shuffles(p, in, out, 1);
    default: return rl_shuffles(p, in, out, 2);
    }
}

RL_AVX2 void rl_normalize_avx2(const uint8_t *in, float *out, ptrdiff_t n, int scaled, float low,
                               float span, const float *mean, const float *std) {
    /* 1/255 as the sum of two floats: for every level this rounds exactly as a division does. */
    const __m256 head = _mm256_set1_ps(1 / 255.0f);
    const __m256 tail = _mm256_set1_ps((float)(1 / 255.0 - 1 / 255.0f));
    RL_VECTORS(i, n, 8) {
        __m256 v = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(in + i))));
        if (scaled) {
            v = _mm256_fmadd_ps(v, head, _mm256_mul_ps(v, tail));
            v = _mm256_add_ps(_mm256_set1_ps(low), _mm256_mul_ps(v, _mm256_set1_ps(span)));
        }
        if (mean) v = _mm256_div_ps(_mm256_sub_ps(v, _mm256_loadu_ps(mean + i)), _mm256_loadu_ps(std + i));
        _mm256_storeu_ps(out + i, v);
    }
}

RL_AVX2 ptrdiff_t rl_cast_avx2(const float *in, void *out, ptrdiff_t n, int dtype) {
    if (dtype != RL_F16 || n < 8) return rl_cast_loop(in, out, n, dtype);
    RL_VECTORS(i, n, 8)
        _mm_storeu_si128((__m128i *)((uint16_t *)out + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT));
    return -1;
}

RL_AVX2 void rl_widen_avx2(const uint8_t *in, void *out, ptrdiff_t n, int dtype) {
    rl_widen_loop(in, out, n, dtype);
}

RL_AVX2 void rl_quantize_avx2(const char *in, ptrdiff_t step, uint8_t *out, ptrdiff_t n, int dtype,
                              double low, double span) {
    rl_quantize_loop(in, step, out, n, dtype, low, span);
}
