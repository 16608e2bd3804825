#include "core/writeback/throttle.h"

#include "core/arena/arena.h"

/* Marking what one store flush covers as clean is a single step under the lock, of about a millisecond at this size. */
enum { MAX_FLUSH_FRAMES = 16384 };

struct dirty_marks throttle_marks(const struct dirty_marks *before, uint32_t memory_frames, uint32_t dirty_frames,
                                  bool spills)
{
    /* The rest stays clean, so that a read always finds a frame. */
    uint32_t limit = memory_frames - MAX(1, memory_frames / (spills ? 32 : 4));
    limit = MAX(limit, MIN(before->limit_frames, dirty_frames + dirty_frames / (spills ? 32 : 8)));
    limit = MAX(limit, 2);
    uint32_t eighth = MAX(1, limit / (spills ? 64 : 8));
    return (struct dirty_marks){
        .low_frames = limit - MIN(limit, 7 * eighth),
        .high_frames = limit - MIN(limit - 1, 6 * eighth),
        .throttle_frames = limit - MIN(limit - 1, 4 * eighth),
        .limit_frames = limit,
        .flush_frames = (uint32_t)clamp(eighth / 2, 1, MAX_FLUSH_FRAMES),
    };
}

uint64_t throttle_curve_ns(uint64_t level, uint64_t throttle, uint64_t limit, double cost_ns)
{
    if (level <= throttle)
        return 0;
    double above = (double)(level - throttle);
    double below = (double)(limit - MIN(level, limit) + 1);
    return (uint64_t)MIN(cost_ns * above / below, (double)THROTTLE_MAX_DELAY_NS);
}

uint64_t throttle_delay_ns(const struct dirty_marks *marks, uint32_t dirty_frames, uint64_t drain_bytes_per_second)
{
    if (dirty_frames <= marks->throttle_frames)
        return 0;
    return throttle_curve_ns(dirty_frames, marks->throttle_frames, marks->limit_frames,
                             (double)FRAME_BYTES * SECOND_NS / (double)drain_bytes_per_second);
}
