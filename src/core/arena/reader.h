/* Reading an arena with no lock and no store: note the version, copy, check the version. */
#pragma once

#include "core/arena/arena_inner.h"

/* A longer run spreads the cost of a lookup further, and loses more work to a writer that disturbs it. */
enum { READER_RUN_FRAMES = 32 };

/* Where the bytes came from. The zeroes of a page that was never written have no frames. */
struct frame_run {
    uint32_t first, count;
};

/*
 * Copies the start of the range, which is not empty, as far as its pages lie in adjacent frames. Returns how many bytes
 * that was, or 0 if only the disk can answer. The rest of `buffer` then holds anything.
 */
size_t reader_copy(const struct arena *arena, uint64_t offset, size_t length, void *buffer, struct frame_run *run);

/*
 * One thread's memory of where stretches of the disk lie. What was read or written in order is in frames in that order,
 * so a page's frame can often be worked out, and the copy need not wait for a bucket to come from memory. A guess is
 * checked against the descriptor like any lookup. It starts zeroed.
 */
struct reader_guesses {
    _Atomic uint64_t stretches[512];
};

/* As reader_copy, for a reader that does little else and whose data is mostly not in the processor's caches. */
size_t reader_copy_guessing(const struct arena *arena, struct reader_guesses *guesses, uint64_t offset, size_t length,
                            void *buffer, struct frame_run *run);

/*
 * For a reader that has mapped only the arena's header. Both functions take an offset in the arena's file, and return
 * its address, which lasts until the next call of either; or NULL if it cannot be mapped.
 */
struct reader_windows {
    const void *(*reach_table)(struct reader_windows *windows, uint64_t at);
    const void *(*reach_frames)(struct reader_windows *windows, uint64_t at, size_t length);
    uint32_t span_frames; /* a run does not cross a multiple of this power of two */
};

size_t reader_copy_through(const struct arena *arena, struct reader_windows *windows, uint64_t offset, size_t length,
                           void *buffer, struct frame_run *run);
