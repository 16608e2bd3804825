/* Checks new settings against what a running disk holds. */
#include "runtime/private.h"

#include <errno.h>

/*
 * Wired memory is allocated whole, so the disk gets no more of it than its size. Any other limit costs nothing until it
 * is used, and a larger one has higher dirty marks, so that writers are throttled later.
 */
uint64_t live_memory_bytes(const struct disk_settings *settings, uint64_t size_bytes)
{
    return settings->wired ? MIN(settings->share.most_bytes, size_bytes) : settings->share.most_bytes;
}

/* A cache can always write and evict, but these kinds of disk have nowhere else to put what they hold. */
static int check_data_fits(struct disk *disk, const struct disk_settings *wanted, struct failure *failure)
{
    struct disk_stats stats;
    disk_get_stats(disk, &stats);
    uint64_t budget_bytes = wanted->share.most_bytes;
    if (settings_is_plain(wanted) && stats.resident_bytes > budget_bytes)
        return fail(failure, ENOSPC, "its %s of data would not fit in %s; give more --memory, or trim some data first",
                    units_format_size(stats.resident_bytes).text, units_format_size(budget_bytes).text);
    /* Only the dirty frames have yet to be compressed, and they may not get any smaller. */
    uint64_t compressed_bytes = stats.resident_bytes - stats.raw_bytes + stats.own_bytes;
    if (settings_may_fill(wanted) && budget_bytes < stats.memory_bytes &&
        compressed_bytes > disk_room_for_compressed(budget_bytes))
        return fail(failure, ENOSPC,
                    "its %s of data, as compressed so far, would not fit in %s beside its reserve; give more --memory, "
                    "or trim some data first",
                    units_format_size(compressed_bytes).text, units_format_size(budget_bytes).text);
    if (settings_holds_changes(wanted) && stats.own_bytes > disk_room_for_changes(stats.size_bytes, budget_bytes))
        return fail(failure, ENOSPC, "its %s of changes would not fit in %s beside its cache; give more --memory",
                    units_format_size(stats.own_bytes).text, units_format_size(budget_bytes).text);
    return 0;
}

static uint64_t size_under(const struct disk_thread *thread, const struct disk_settings *wanted)
{
    uint64_t size_bytes = disk_size(disk_thread_disk(thread));
    return wanted->store_count > 1 ? size_bytes : MAX(size_bytes, wanted->size_bytes);
}

int disk_thread_check_settings(const struct disk_thread *thread, const struct disk_settings *wanted,
                               struct failure *failure)
{
    struct disk *disk = disk_thread_disk(thread);
    uint64_t size_bytes = size_under(thread, wanted);
    if (wanted->share.most_bytes == disk_thread_settings(thread)->share.most_bytes && size_bytes == disk_size(disk))
        return 0;
    if (wanted->base)
        return fail(failure, ENOTSUP,
                    "a snapshot or a clone keeps the memory that it was made with; clone it with another --memory");
    if (live_memory_bytes(wanted, size_bytes) > disk_memory_ceiling(disk))
        return fail(failure, ENOMEM, "it has room for at most %s of memory; for more, stop it and start it again",
                    units_format_size(disk_memory_ceiling(disk)).text);
    int error = runtime_check_room(wanted, size_bytes, failure);
    return error ? error : check_data_fits(disk, wanted, failure);
}

int disk_thread_reserve(const struct disk_thread *thread, const struct disk_settings *wanted, struct failure *failure)
{
    struct disk *disk = disk_thread_disk(thread);
    uint64_t memory_bytes = live_memory_bytes(wanted, size_under(thread, wanted));
    if (!wanted->wired || memory_bytes <= live_memory_bytes(disk_thread_settings(thread), disk_size(disk)))
        return 0;
    return disk_set_memory(disk, memory_bytes, failure);
}
