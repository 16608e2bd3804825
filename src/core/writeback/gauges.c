/* Readings across all of a disk's stores, which the flusher and the epochs steer by. */
#include "core/writeback/writeback.h"

uint64_t writeback_rate_of(const struct writeback *writeback, const struct pacer *pacer, uint64_t guess)
{
    uint64_t rate = pacer->bytes_per_second ? pacer->bytes_per_second : guess;
    return writeback->config.max_rate ? MIN(rate, writeback->config.max_rate) : rate;
}

void writeback_check_marks(struct writeback *writeback)
{
    uint32_t unsent = 0;
    for (unsigned member = 0; member < writeback->device_count; member++)
        unsent += writeback->devices[member].unsent.count;
    if (unsent <= writeback->marks.low_frames)
        writeback->draining = false;
    else if (unsent >= writeback->marks.high_frames && !writeback->draining)
        writeback->draining = writeback->wants_poll = true;
}

uint64_t writeback_oldest_in_stores_ns(const struct writeback *writeback)
{
    uint64_t oldest_ns = NEVER_NS;
    for (unsigned member = 0; member < writeback->device_count; member++) {
        uint64_t device_ns = device_oldest_ns(&writeback->devices[member]);
        oldest_ns = MIN(oldest_ns, device_ns);
    }
    return oldest_ns;
}

bool writeback_is_failing(const struct writeback *writeback)
{
    for (unsigned member = 0; member < writeback->device_count; member++)
        if (writeback->devices[member].health.error)
            return true;
    const struct epochs *epochs = writeback->epochs;
    return writeback->verdict || (epochs && (epochs->journal.health.error || epochs->journal.witness_health.error));
}

bool writeback_is_only_full(const struct writeback *writeback)
{
    for (unsigned member = 0; member < writeback->device_count; member++)
        if (writeback->devices[member].health.error && !device_is_full(&writeback->devices[member]))
            return false;
    return !writeback->epochs && error_means_full(writeback->verdict);
}
