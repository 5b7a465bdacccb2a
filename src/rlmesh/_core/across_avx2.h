/* The AVX2 forms of a horizontal pass. across.pyx builds their tables. */

RL_AVX2_INLINE __m256i rl_load_halves(const uint8_t *low, const uint8_t *high) {
    return _mm256_loadu2_m128i((const __m128i *)high, (const __m128i *)low);
}

RL_AVX2_INLINE void rl_shuffle_step(__m256i *sums, const uint8_t *const *in, const int32_t *windows,
                                    const __m256i *table, const int pairs) {
    for (int r = 0; r < RL_ROWS; r++) {
        const __m256i bytes = rl_load_halves(in[r] + windows[0], in[r] + windows[1]);
        if (!pairs) sums[r] = _mm256_or_si256(sums[r], _mm256_shuffle_epi8(bytes, *table));
        for (int j = 0; j < pairs; j++) {
            const __m256i taps = _mm256_shuffle_epi8(bytes, table[2 * j]);
            sums[r] = _mm256_add_epi32(sums[r], _mm256_madd_epi16(taps, table[2 * j + 1]));
        }
    }
}

RL_AVX2_INLINE void rl_store_levels(const __m256i *sums, __m256i shift, uint8_t *const *out,
                                    ptrdiff_t to) {
    const __m256i bytes = rl_levels(sums, shift);
    const __m128i low = _mm256_castsi256_si128(bytes), high = _mm256_extracti128_si256(bytes, 1);
    const __m128i both[2] = {_mm_unpacklo_epi32(low, high), _mm_unpackhi_epi32(low, high)};
    for (int r = 0; r < 2; r++) {
        _mm_storel_epi64((__m128i *)(out[2 * r] + to), both[r]);
        _mm_storeh_pi((__m64 *)(out[2 * r + 1] + to), _mm_castsi128_ps(both[r]));
    }
}

RL_AVX2_INLINE void rl_store_words(const __m256i *sums, __m256i shift, uint8_t *const *out,
                                   ptrdiff_t to) {
    for (int r = 0; r < RL_ROWS; r += 2) {
        __m256i v = _mm256_packus_epi32(_mm256_srav_epi32(sums[r], shift),
                                        _mm256_srav_epi32(sums[r + 1], shift));
        v = _mm256_permute4x64_epi64(_mm256_min_epu16(v, _mm256_set1_epi16(255 << RL_FRACTION)),
                                     0xd8);
        _mm256_storeu2_m128i((__m128i *)(out[r + 1] + 2 * to), (__m128i *)(out[r] + 2 * to), v);
    }
}

/* Runs the shuffle list that across.pyx builds and describes. */
RL_AVX2_INLINE void rl_shuffles(const rl_across *p, const uint8_t *const *rows,
                                uint8_t *const *targets, const int pairs, const int words) {
    const int bits = p->shift - words * RL_FRACTION;
    const __m256i start = _mm256_set1_epi32(pairs ? 1 << (bits - 1) : 0);
    const __m256i shift = _mm256_set1_epi32(bits);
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
        if (words) rl_store_words(sums, shift, out, to);
        else if (pairs) rl_store_levels(sums, shift, out, to);
        else
            for (int r = 0; r < RL_ROWS; r++) RL_STORE(out[r] + to, sums[r]);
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
        RL_VECTORS (x, width, 32) {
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
            for (int j = 0; wide && j < 3; j++) RL_PREFETCH(in + j * from, 1024 * xs);
        }
    }
}

RL_AVX2 void rl_across_avx2(const rl_across *p, const uint8_t *const *in, uint8_t *const *out) {
    switch (p->form) {
    case RL_TRIPLES:
        return p->out_xs == 3 ? rl_move_triples(p, in, out, 3) : rl_move_triples(p, in, out, 1);
    case RL_MOVES: return rl_shuffles(p, in, out, 0, 0);
    case RL_ONE_PAIR:
        return p->words ? rl_shuffles(p, in, out, 1, 1) : rl_shuffles(p, in, out, 1, 0);
    default: return p->words ? rl_shuffles(p, in, out, 2, 1) : rl_shuffles(p, in, out, 2, 0);
    }
}
