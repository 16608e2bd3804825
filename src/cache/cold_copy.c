/*
 * One core's copy from memory is limited by how many lines it has on their way at once, and memcpy leaves that to the
 * hardware's prefetcher, which starts slowly and follows one stream. This asks for lines ahead, and takes a long copy
 * as two streams.
 */
#include "cache/cold_copy.h"

#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

enum {
    /* A second stream must get going too, which a single page does not repay. */
    TWO_STREAMS_FROM_BYTES = 16384,
};

#define WITH_AVX __attribute__((target("avx")))

WITH_AVX static inline void copy_line(char *to, const char *from)
{
    __m256i low = _mm256_loadu_si256((const void *)from), high = _mm256_loadu_si256((const void *)(from + 32));
    _mm256_storeu_si256((void *)to, low);
    _mm256_storeu_si256((void *)(to + 32), high);
}

WITH_AVX static void copy_one_stream(char *to, const char *from, size_t length)
{
    size_t at = 0;
    for (; at + AHEAD_BYTES < length; at += LINE_BYTES) {
        _mm_prefetch(from + at + AHEAD_BYTES, _MM_HINT_T0);
        copy_line(to + at, from + at);
    }
    for (; at + LINE_BYTES <= length; at += LINE_BYTES)
        copy_line(to + at, from + at);
    if (at < length)
        copy_line(to + length - LINE_BYTES, from + length - LINE_BYTES);
}

/* A prefetch never faults, so it may run past the end. */
WITH_AVX static void copy_two_streams(char *to, const char *from, size_t length)
{
    size_t half = length / 2 / LINE_BYTES * LINE_BYTES;
    for (size_t at = 0; at < half; at += LINE_BYTES) {
        _mm_prefetch(from + at + AHEAD_BYTES, _MM_HINT_T0);
        _mm_prefetch(from + half + at + AHEAD_BYTES, _MM_HINT_T0);
        copy_line(to + at, from + at);
        copy_line(to + half + at, from + half + at);
    }
    if (2 * half < length)
        memcpy(to + 2 * half, from + 2 * half, length - 2 * half);
}

void cold_copy(void *to, const void *from, size_t length)
{
    if (length < AHEAD_BYTES || !__builtin_cpu_supports("avx"))
        memcpy(to, from, length);
    else if (length < TWO_STREAMS_FROM_BYTES)
        copy_one_stream(to, from, length);
    else
        copy_two_streams(to, from, length);
}
#else
void cold_copy(void *to, const void *from, size_t length)
{
    memcpy(to, from, length);
}
#endif
