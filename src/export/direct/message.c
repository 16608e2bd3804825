/* What both ends of the protocol need. It is apart from the server so that libweir can link it alone. */
#include "export/direct/direct.h"

enum disk_op direct_disk_op(enum direct_op op)
{
    static const enum disk_op ops[] = {
        [DIRECT_READ] = DISK_READ, [DIRECT_WRITE] = DISK_WRITE, [DIRECT_ZERO] = DISK_ZERO,
        [DIRECT_TRIM] = DISK_TRIM, [DIRECT_FLUSH] = DISK_FLUSH, [DIRECT_SYNC] = DISK_SYNC,
    };
    return ops[op];
}

struct direct_stats direct_stats_of(struct disk *disk)
{
    struct disk_stats stats;
    disk_get_stats(disk, &stats);
    return (struct direct_stats){
        .memory_bytes = stats.memory_bytes,
        .resident_bytes = stats.resident_bytes,
        .dirty_bytes = stats.dirty_bytes,
        .in_flight_bytes = stats.in_flight_bytes,
        .oldest_dirty_ns = stats.oldest_dirty_ns,
        .hit_bytes = stats.hit_bytes,
        .miss_bytes = stats.miss_bytes,
        .written_bytes = stats.written_bytes,
    };
}
