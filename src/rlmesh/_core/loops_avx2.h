/* AVX2 forms of the loops in loops.h. A span's last vector overlaps the one before it, so
 * nothing past the span is touched. */
#include <immintrin.h>

#define RL_TARGET __attribute__((target("avx2,fma,f16c")))
#define RL_AVX2 static inline RL_TARGET
#define RL_AVX2_INLINE RL_INLINE RL_TARGET
#define RL_STORE(p, v) _mm256_storeu_si256((__m256i *)(p), v)
/* A hint, which cannot fault wherever it points. */
#define RL_PREFETCH(p, ahead)                                                                      \
    __builtin_prefetch((const void *)((uintptr_t)(p) + (uintptr_t)(ahead)))
/* `i` takes each multiple of `size` below n - size, then n - size. */
#define RL_VECTORS(i, n, size)                                                                     \
    for (ptrdiff_t i = 0, next_ = size;                                                            \
         next_<(n) + size; i = next_ + size>(n) ? (n) - size : next_, next_ += size)
/* A constant count of rows keeps their weights and addresses in registers. */
#define RL_WITH_CONSTANT(count, X)                                                                 \
    switch (count) {                                                                               \
    case 2: return X(2);                                                                           \
    case 3: return X(3);                                                                           \
    case 4: return X(4);                                                                           \
    case 5: return X(5);                                                                           \
    case 6: return X(6);                                                                           \
    case 7: return X(7);                                                                           \
    case 8: return X(8);                                                                           \
    default: return X(count);                                                                      \
    }

RL_AVX2_INLINE __m256i rl_load_once(const uint8_t *at) {
    __m256i v = _mm256_loadu_si256((const __m256i *)at);
    __asm__("" : "+x"(v)); /* or the compiler loads it again for each use */
    return v;
}

RL_AVX2_INLINE void rl_blend_bytes_of(const uint8_t *const *restrict rows,
                                      const uint16_t *restrict weights, int count, ptrdiff_t ahead,
                                      uint8_t *restrict out, ptrdiff_t n) {
    const __m256i high = _mm256_set1_epi16((short)0xff00);
    const __m256i bias = _mm256_set1_epi16((short)rl_bytes_bias(count));
    RL_VECTORS (i, n, 64) {
        __m256i even[2] = {bias, bias}, odd[2] = {bias, bias};
        for (int k = 0; k < count; k++) {
            const __m256i w = _mm256_set1_epi16((short)weights[k]);
            RL_PREFETCH(rows[k] + i, ahead);
            for (int j = 0; j < 2; j++) {
                const __m256i v = rl_load_once(rows[k] + i + 32 * j);
                even[j] = _mm256_add_epi16(even[j], _mm256_mulhi_epu16(_mm256_slli_epi16(v, 8), w));
                odd[j] = _mm256_add_epi16(odd[j], _mm256_mulhi_epu16(_mm256_and_si256(v, high), w));
            }
        }
        for (int j = 0; j < 2; j++)
            RL_STORE(out + i + 32 * j, _mm256_or_si256(_mm256_srli_epi16(even[j], 8),
                                                       _mm256_and_si256(odd[j], high)));
    }
}

RL_AVX2 void rl_blend_bytes_avx2(const uint8_t *const *rows, const uint16_t *weights, int count,
                                 ptrdiff_t ahead, uint8_t *out, ptrdiff_t n) {
#define X(taps) rl_blend_bytes_of(rows, weights, taps, ahead, out, n)
    RL_WITH_CONSTANT(count, X)
#undef X
}

/* Four vectors of 32-bit sums to one of bytes, in the order that the in-lane packs give. */
RL_AVX2_INLINE __m256i rl_levels(const __m256i *sums, __m256i shift) {
    __m256i v[4];
    for (int j = 0; j < 4; j++) v[j] = _mm256_srav_epi32(sums[j], shift);
    return _mm256_packus_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
}

RL_AVX2_INLINE void rl_blend_words_of(const uint8_t *const *restrict rows,
                                      const int16_t *restrict weights, int count, int shift,
                                      uint8_t *restrict out, ptrdiff_t n) {
    const __m256i half = _mm256_set1_epi32(1 << (shift - 1)), shifts = _mm256_set1_epi32(shift);
    RL_VECTORS (i, n, 32) {
        __m256i sums[4] = {half, half, half, half};
        for (int k = 0; k < count; k += 2) {
            const int paired = k + 1 < count; /* a last odd row goes with itself, at no weight */
            int32_t pair = (uint16_t)weights[k];
            if (paired) memcpy(&pair, weights + k, 4);
            const __m256i w = _mm256_set1_epi32(pair);
            for (int j = 0; j < 4; j += 2) {
                const __m256i a = rl_load_once(rows[k] + 2 * i + 16 * j);
                const __m256i b = rl_load_once(rows[k + paired] + 2 * i + 16 * j);
                sums[j] =
                    _mm256_add_epi32(sums[j], _mm256_madd_epi16(_mm256_unpacklo_epi16(a, b), w));
                sums[j + 1] = _mm256_add_epi32(sums[j + 1],
                                               _mm256_madd_epi16(_mm256_unpackhi_epi16(a, b), w));
            }
        }
        RL_STORE(out + i, _mm256_permute4x64_epi64(rl_levels(sums, shifts), 0xd8));
    }
}

RL_AVX2 void rl_blend_words_avx2(const uint8_t *const *rows, const int16_t *weights, int count,
                                 int shift, uint8_t *out, ptrdiff_t n) {
#define X(taps) rl_blend_words_of(rows, weights, taps, shift, out, n)
    RL_WITH_CONSTANT(count, X)
#undef X
}

RL_AVX2 void rl_normalize_avx2(const uint8_t *in, float *out, ptrdiff_t n, int scaled, float low,
                               float span, const float *mean, const float *std) {
    /* 1/255 as the sum of two floats: for every level this rounds exactly as a division does. */
    const __m256 head = _mm256_set1_ps(1 / 255.0f);
    const __m256 tail = _mm256_set1_ps((float)(1 / 255.0 - 1 / 255.0f));
    RL_VECTORS (i, n, 8) {
        __m256 v =
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(in + i))));
        if (scaled) {
            v = _mm256_fmadd_ps(v, head, _mm256_mul_ps(v, tail));
            v = _mm256_add_ps(_mm256_set1_ps(low), _mm256_mul_ps(v, _mm256_set1_ps(span)));
        }
        if (mean)
            v = _mm256_div_ps(_mm256_sub_ps(v, _mm256_loadu_ps(mean + i)),
                              _mm256_loadu_ps(std + i));
        _mm256_storeu_ps(out + i, v);
    }
}

RL_AVX2 ptrdiff_t rl_cast_avx2(const float *in, void *out, ptrdiff_t n, int dtype) {
    if (dtype != RL_F16 || n < 8) return rl_cast_loop(in, out, n, dtype);
    RL_VECTORS (i, n, 8)
        _mm_storeu_si128((__m128i *)((uint16_t *)out + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT));
    return -1;
}

RL_AVX2 void rl_widen_avx2(const uint8_t *in, void *out, ptrdiff_t n, int dtype) {
    rl_widen_loop(in, out, n, dtype);
}

RL_AVX2 int rl_quantize_avx2(const char *in, ptrdiff_t step, uint8_t *out, ptrdiff_t n, int dtype,
                             double low, double span) {
    const int dense = (dtype == RL_F32 && step == 4) || (dtype == RL_F64 && step == 8);
    if (!dense || n < 8) return rl_quantize_loop(in, step, out, n, dtype, low, span);
    const __m256d top = _mm256_set1_pd(255), beyond = _mm256_set1_pd(256);
    __m128i seen = _mm_setzero_si128(); /* a level that packing will clamp has a high byte */
    RL_VECTORS(i, n, 8) {
        __m128i levels[2];
        for (int j = 0; j < 2; j++) {
            const char *at = in + (i + 4 * j) * step;
            __m256d v = step == 4 ? _mm256_cvtps_pd(_mm_loadu_ps((const float *)at))
                                  : _mm256_loadu_pd((const double *)at);
            v = _mm256_sub_pd(v, _mm256_set1_pd(low));
            if (span != 1) v = _mm256_div_pd(v, _mm256_set1_pd(span));
            /* The minimum keeps a NaN, which converts to a negative number and so packs to 0. */
            levels[j] = _mm256_cvtpd_epi32(_mm256_min_pd(beyond, _mm256_mul_pd(v, top)));
        }
        const __m128i words = _mm_packs_epi32(levels[0], levels[1]);
        _mm_storel_epi64((__m128i *)(out + i), _mm_packus_epi16(words, words));
        seen = _mm_or_si128(seen, words);
    }
    return !_mm_testz_si128(seen, _mm_set1_epi16(-256));
}
