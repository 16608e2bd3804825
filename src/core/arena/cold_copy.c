/*
 * One core's copy from memory is limited by how many lines it has on their way at once, and memcpy leaves that to the
 * hardware's prefetcher, which starts slowly and follows one stream. This asks for lines ahead, in two streams.
 */
#include "core/arena/cold_copy.h"

#include <stdbool.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

enum {
    LONG_AHEAD_BYTES = 640,
    /* On AMD's processors, prefetching slows a copy of more than this. */
    AMD_MOST_BYTES = 32768,
};

#define WITH_AVX __attribute__((target("avx")))

WITH_AVX static inline void copy_line(char *to, const char *from)
{
    __m256i low = _mm256_loadu_si256((const void *)from), high = _mm256_loadu_si256((const void *)(from + 32));
    _mm256_storeu_si256((void *)to, low);
    _mm256_storeu_si256((void *)(to + 32), high);
}

/* From both ends to the middle, so that the hardware's prefetcher never runs on into bytes that nobody wants. */
WITH_AVX static void copy_inwards(char *to, const char *from, size_t length)
{
    size_t low = 0, high = length - COLD_LINE_BYTES;
    for (; low + (size_t)2 * COLD_AHEAD_BYTES < high; low += COLD_LINE_BYTES, high -= COLD_LINE_BYTES) {
        __builtin_prefetch(from + low + COLD_AHEAD_BYTES);
        copy_line(to + low, from + low);
        __builtin_prefetch(from + high - COLD_AHEAD_BYTES);
        copy_line(to + high, from + high);
    }
    for (; low < high + COLD_LINE_BYTES; low += COLD_LINE_BYTES, high -= COLD_LINE_BYTES) {
        copy_line(to + low, from + low);
        copy_line(to + high, from + high);
    }
}

/* A prefetch never faults, so it may run past the end. */
WITH_AVX static inline void copy_in_halves(char *to, const char *from, size_t length, bool prefetches)
{
    size_t half = length / 2 / COLD_LINE_BYTES * COLD_LINE_BYTES;
    for (size_t at = 0; at < half; at += COLD_LINE_BYTES) {
        if (prefetches) {
            __builtin_prefetch(from + at + LONG_AHEAD_BYTES);
            __builtin_prefetch(from + half + at + LONG_AHEAD_BYTES);
        }
        copy_line(to + at, from + at);
        copy_line(to + half + at, from + half + at);
    }
    if (2 * half < length)
        memcpy(to + 2 * half, from + 2 * half, length - 2 * half);
}

void cold_copy(void *to, const void *from, size_t length)
{
    bool can_use_lines = length >= (size_t)2 * COLD_AHEAD_BYTES && __builtin_cpu_supports("avx");
    if (can_use_lines && length < COLD_LONG_BYTES)
        copy_inwards(to, from, length);
    else if (can_use_lines && (length <= AMD_MOST_BYTES || !__builtin_cpu_is("amd")))
        copy_in_halves(to, from, length, true);
    else if (can_use_lines && __builtin_cpu_is("znver3")) /* its own prefetcher follows two streams well */
        copy_in_halves(to, from, length, false);
    else
        memcpy(to, from, length);
}
#else
void cold_copy(void *to, const void *from, size_t length)
{
    memcpy(to, from, length);
}
#endif
