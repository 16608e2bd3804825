/* Copying bytes that are probably in no processor cache. */
#pragma once

#include <stddef.h>

enum {
    COLD_LINE_BYTES = 64,
    /* How far a short copy prefetches at each end. More would only queue behind the lines that are needed first. */
    COLD_AHEAD_BYTES = 256,
    /* From here on a copy is long, and the hardware's prefetcher has time to get going. */
    COLD_LONG_BYTES = 16384,
};

/* Asks for the first lines that cold_copy will want, so that they come during other work. It never faults. */
static inline void cold_copy_expect(const char *from, size_t length)
{
    if (length < (size_t)2 * COLD_AHEAD_BYTES || length >= COLD_LONG_BYTES) {
        __builtin_prefetch(from);
        return;
    }
#pragma GCC unroll 16
    for (size_t at = 0; at < COLD_AHEAD_BYTES; at += COLD_LINE_BYTES) {
        __builtin_prefetch(from + at);
        __builtin_prefetch(from + length - COLD_LINE_BYTES - at);
    }
}

/* As memcpy. */
void cold_copy(void *to, const void *from, size_t length);
