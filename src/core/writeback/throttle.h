/* How much of a disk's memory may be dirty, and how writers are slowed as they near that. */
#pragma once

#include "core/writeback/writeback.h"

/*
 * The marks for a disk that may use memory_frames. A limit that falls does so only as fast as the dirty data drains, so
 * that writers slow down and do not stop. A disk that writes lazily keeps nearly all of its memory dirty.
 */
struct dirty_marks throttle_marks(const struct dirty_marks *before, uint32_t memory_frames, uint32_t dirty_frames,
                                  bool writes_lazily);

/* How long dirtying one more frame holds up the next writer, whichever that is: throttle_curve_ns between the marks. */
uint64_t throttle_delay_ns(const struct dirty_marks *marks, uint32_t dirty_frames, uint64_t drain_bytes_per_second);
