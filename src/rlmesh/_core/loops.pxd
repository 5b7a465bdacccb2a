from libc.stdint cimport int16_t, int32_t, uint8_t, uint16_t

ctypedef const uint8_t* Row


cdef extern from "loops.h" nogil:
    enum: RL_ROWS
    enum: RL_PLAIN, RL_MOVES, RL_ONE_PAIR, RL_TWO_PAIRS, RL_TRIPLES
    enum:
        RL_BOOL, RL_U8, RL_I8, RL_U16, RL_I16, RL_U32, RL_I32, RL_U64, RL_I64
        RL_F16, RL_F32, RL_F64

    ctypedef struct rl_across:
        int width, channels, shift, reach, words
        const int32_t* first
        const int32_t* count
        const int16_t* weights
        Py_ssize_t xs, cs, out_xs, out_cs
        int form
        const int32_t* code
        const uint8_t* tables

    bint rl_has_avx2()
    void rl_blend_bytes(bint avx2, Row* rows, const uint16_t* weights, int count, Py_ssize_t ahead,
                        uint8_t* out, Py_ssize_t n)
    void rl_blend_words(bint avx2, Row* rows, const int16_t* weights, int count, int shift,
                        uint8_t* out, Py_ssize_t n)
    void rl_run_across(const rl_across* across, Row* rows, uint8_t** out)
    void rl_normalize(bint avx2, Row levels, float* out, Py_ssize_t n, bint scaled, float low,
                      float span, const float* mean, const float* std)
    Py_ssize_t rl_cast(bint avx2, const float* values, void* out, Py_ssize_t n, int dtype)
    void rl_widen(bint avx2, Row levels, void* out, Py_ssize_t n, int dtype)
    double rl_first_stray(const char* values, Py_ssize_t step, Py_ssize_t n, int dtype)
    bint rl_quantize(bint avx2, const char* values, Py_ssize_t step, uint8_t* out, Py_ssize_t n,
                     int dtype, double low, double span)
