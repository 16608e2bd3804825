/* Reading an arena with no lock and no store: note the version, copy, check the version. */
#pragma once

#include "cache/arena.h"

/*
 * Copies part of one page. Returns false if only the disk can answer, and `buffer` then holds anything. On success
 * `frame` is where the bytes came from, or NO_FRAME for the zeroes of a page that was never written.
 */
bool reader_copy(const struct arena *arena, uint64_t offset, uint32_t length, void *buffer, uint32_t *frame);
