/* Copying bytes that are probably in no processor cache. */
#pragma once

#include <stddef.h>

enum {
    LINE_BYTES = 64,
    /* Further ahead only queues behind the lines that are needed first. */
    AHEAD_BYTES = 640,
};

/* Asks for the start of a copy that is about to be made. It never faults. */
static inline void cold_copy_expect(const char *from, size_t length)
{
    __builtin_prefetch(from);
    if (length < AHEAD_BYTES)
        return;
#pragma GCC unroll 16
    for (size_t at = LINE_BYTES; at < AHEAD_BYTES; at += LINE_BYTES)
        __builtin_prefetch(from + at);
}

/* As memcpy. */
void cold_copy(void *to, const void *from, size_t length);
