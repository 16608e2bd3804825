#pragma once

#include "base/macros.h"

#include <time.h>

static inline uint64_t clock_ns_of(struct timespec time)
{
    return (uint64_t)time.tv_sec * SECOND_NS + (uint64_t)time.tv_nsec;
}

static inline struct timespec clock_timespec_of(uint64_t time_ns)
{
    return (struct timespec){(time_t)(time_ns / SECOND_NS), (long)(time_ns % SECOND_NS)};
}

/* Monotonic, and the same in every process of the machine. */
static inline uint64_t clock_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return clock_ns_of(now);
}

/* For pthread_timedjoin_np, which goes by the wall clock. */
static inline struct timespec clock_join_deadline(uint64_t timeout_ns)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return clock_timespec_of(clock_ns_of(now) + timeout_ns);
}
