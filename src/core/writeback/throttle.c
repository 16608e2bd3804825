/* The marks on dirty memory, and the curve that slows writers between them. */
#include "core/writeback/throttle.h"

/* The frames that one store flush covers are marked clean in one step under the lock. This many take a millisecond. */
enum { MAX_FLUSH_FRAMES = 16384 };

struct dirty_marks throttle_marks(const struct dirty_marks *before, uint32_t memory_frames, uint32_t dirty_frames,
                                  bool writes_lazily)
{
    /* The memory above the limit stays clean, so that a read always finds a frame. */
    uint32_t limit = memory_frames - MAX(1, memory_frames / (writes_lazily ? 32 : 4));
    limit = MAX(limit, MIN(before->limit_frames, dirty_frames + dirty_frames / (writes_lazily ? 32 : 8)));
    limit = MAX(limit, 2);
    uint32_t step = MAX(1, limit / (writes_lazily ? 64 : 8));
    return (struct dirty_marks){
        .low_frames = limit - MIN(limit, 7 * step),
        .high_frames = limit - MIN(limit - 1, 6 * step),
        .throttle_frames = limit - MIN(limit - 1, 4 * step),
        .limit_frames = limit,
        .flush_frames = (uint32_t)clamp(step / 2, 1, MAX_FLUSH_FRAMES),
    };
}

uint64_t throttle_delay_ns(const struct dirty_marks *marks, uint32_t dirty_frames, uint64_t drain_bytes_per_second)
{
    if (dirty_frames <= marks->throttle_frames)
        return 0;
    return throttle_curve_ns(dirty_frames, marks->throttle_frames, marks->limit_frames,
                             (double)FRAME_BYTES * SECOND_NS / (double)drain_bytes_per_second);
}
