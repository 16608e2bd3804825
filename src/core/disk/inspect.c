/* Looking at a disk without changing it: statistics and checks. */
#include "core/disk/state.h"

static struct device_stats writing_stats(const struct pacer *pacer, const struct health *health, uint64_t now_ns)
{
    return (struct device_stats){
        .in_flight_bytes = pacer->in_flight_bytes,
        .window_bytes = pacer_window_bytes(pacer, now_ns),
        .bytes_per_second = pacer->bytes_per_second,
        .latency_ns = pacer->latency_ns,
        .errors = health->errors,
        .error = health->error,
        .failing_ns = health->error ? now_ns - health->failing_since_ns : 0,
    };
}

static struct device_stats device_stats(const struct disk *disk, unsigned member, uint64_t now_ns)
{
    const struct device *device = &disk->writeback.devices[member];
    const struct read_record *reads = &disk->fills.members[member];
    const struct epochs *epochs = disk->writeback.epochs;
    bool hangs_on_witness =
        epochs && epochs->journal.witness_store == device->store && epochs->journal.witness_health.error;
    struct device_stats stats = writing_stats(&device->pacer, &device->health, now_ns);
    if (hangs_on_witness) {
        stats.error = epochs->journal.witness_health.error;
        stats.failing_ns = now_ns - epochs->journal.witness_health.failing_since_ns;
    }
    stats.writes = device->writes;
    stats.written_bytes = device->written_bytes;
    stats.flushes = device->flushes;
    stats.reads = reads->reads;
    stats.read_bytes = reads->bytes;
    stats.errors += reads->errors;
    if (!stats.error && reads->error) {
        stats.error = reads->error;
        stats.failing_ns = now_ns - reads->failing_since_ns;
    }
    return stats;
}

static void add_journal_stats(const struct epochs *epochs, struct disk_stats *stats, uint64_t now_ns)
{
    const struct journal *journal = &epochs->journal;
    stats->has_journal = true;
    stats->journal = writing_stats(&journal->pacer, &journal->health, now_ns);
    stats->journal.writes = journal->writes;
    stats->journal.written_bytes = journal->written_bytes;
    stats->journal.flushes = journal->flushes;
    stats->in_flight_bytes += stats->journal.in_flight_bytes;
    stats->unjournaled_bytes = MIN(epochs_unjournaled_frames(epochs) * FRAME_BYTES, stats->dirty_bytes);
    uint64_t unsafe_ns = epochs_oldest_unsafe_ns(epochs);
    stats->behind_ns = now_ns - MIN(now_ns, unsafe_ns);
}

static uint64_t zeroing_bytes(const struct disk *disk)
{
    const struct ranges *ranges = &disk->cache.ranges;
    uint64_t bytes = 0;
    for (uint32_t at = 0; at < ranges->count; at++) {
        const struct range_record *record = ranges_record(ranges, ranges->slots[at]);
        bytes += MIN(record->end_page * FRAME_BYTES, disk_size(disk)) - record->first_page * FRAME_BYTES;
    }
    return bytes;
}

static uint64_t bytes_of(uint32_t frames)
{
    return (uint64_t)frames * FRAME_BYTES;
}

void disk_get_stats(struct disk *disk, struct disk_stats *stats)
{
    disk_lock(disk);
    const struct writeback *writeback = &disk->writeback;
    uint64_t now_ns = disk_now_ns(disk), oldest_ns = writeback_oldest_in_stores_ns(writeback);
    hits_settle(&disk->hits, now_ns);
    struct hit_counts recent = hits_recent(&disk->hits);
    *stats = (struct disk_stats){
        .size_bytes = disk_size(disk),
        .memory_bytes = bytes_of(disk->cache.account.most_frames),
        .resident_bytes = bytes_of(disk->cache.pool.used),
        .reach_bytes = bytes_of(disk->reach_frames),
        .dirty_low_bytes = bytes_of(writeback->marks.low_frames),
        .dirty_high_bytes = bytes_of(writeback->marks.high_frames),
        .dirty_throttle_bytes = bytes_of(writeback->marks.throttle_frames),
        .dirty_limit_bytes = bytes_of(writeback->marks.limit_frames),
        .hit_bytes = disk->hits.total.hit_bytes,
        .miss_bytes = disk->hits.total.miss_bytes,
        .recent_hit_bytes = recent.hit_bytes,
        .recent_miss_bytes = recent.miss_bytes,
        .written_bytes = disk->written_bytes,
        .device_count = writeback->device_count,
        .journal_store = disk->config.journal,
    };
    if (!disk->config.spill) {
        stats->dirty_bytes = bytes_of(writeback->dirty_frames);
        stats->zeroing_bytes = zeroing_bytes(disk);
        stats->zeroing_ns = zeroing_backlog_ns(writeback);
        stats->behind_ns = stats->oldest_dirty_ns = now_ns - MIN(now_ns, oldest_ns);
    }
    if (writeback->epochs)
        add_journal_stats(writeback->epochs, stats, now_ns);
    for (unsigned member = 0; member < stats->device_count; member++) {
        stats->devices[member] = device_stats(disk, member, now_ns);
        stats->in_flight_bytes += stats->devices[member].in_flight_bytes;
    }
    disk_unlock(disk);
}

struct latency_summary disk_get_latency(struct disk *disk, enum latency_kind kind)
{
    return latency_summarize(&disk->latency, kind, disk_now_ns(disk));
}

const char *disk_check(struct disk *disk)
{
    disk_lock(disk);
    const char *broken = cache_check(&disk->cache);
    if (!broken && disk_has_store(disk))
        broken = writeback_check(&disk->writeback);
    disk_unlock(disk);
    return broken;
}

uint32_t disk_pinned_frames(struct disk *disk)
{
    disk_lock(disk);
    uint32_t frames = disk->cache.pinned_frames;
    disk_unlock(disk);
    return frames;
}
