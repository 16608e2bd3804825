#include "engine/backing.h"

#include "base/macros.h"
#include "engine/spill.h"
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

static int claim_stores(struct backing *backing, struct failure *failure)
{
    const struct disk_settings *settings = backing->settings;
    for (; backing->claim_count < settings->store_count; backing->claim_count++) {
        struct source_options options = {
            .text = settings->stores[backing->claim_count],
            .read_only = settings->read_only,
            .create_bytes = settings->read_only ? 0 : settings->size_bytes,
        };
        int error = source_claim(&backing->sources[backing->claim_count], &options, failure);
        if (error)
            return error;
    }
    return 0;
}

static int measure_store(const struct backing *backing, uint64_t *size_bytes, struct failure *failure)
{
    const struct disk_settings *settings = backing->settings;
    const char *path = settings->stores[0];
    *size_bytes = backing->sources[0].size_bytes;
    if (settings->size_bytes && settings->size_bytes != *size_bytes)
        return fail(failure, EINVAL,
                    "%s already has %" PRIu64 " bytes, not the %" PRIu64 " of --size; leave --size out to serve it",
                    path, *size_bytes, settings->size_bytes);
    return 0;
}

int backing_take(struct backing *backing, const struct disk_settings *settings, uint64_t budget_bytes,
                 struct failure *failure)
{
    *backing = (struct backing){.settings = settings, .arena_fd = -1};
    uint64_t size_bytes = settings->size_bytes;
    int error = claim_stores(backing, failure);
    if (!error && settings->store_count > 0)
        error = measure_store(backing, &size_bytes, failure);
    if (error)
        return error;

    /* Other arenas cost nothing until they are used, and the dirty marks of a larger one are further away. */
    if (settings->wired)
        budget_bytes = MIN(budget_bytes, size_bytes);
    int fd = disk_create_arena(settings->name ? settings->name : "weir", size_bytes, budget_bytes, failure);
    if (fd < 0)
        return fd;
    backing->arena_fd = fd;
    backing->spill_fd = settings->spill_path ? spill_create(settings, failure) : -1;
    return settings->spill_path ? MIN(backing->spill_fd, 0) : 0;
}

int backing_open_store(const struct backing *backing, unsigned index, struct loop *loop, struct store **store,
                       struct failure *failure)
{
    return source_open(&backing->sources[index], loop, store, failure);
}

void backing_release(struct backing *backing, bool undo)
{
    if (backing->arena_fd >= 0 && backing->spill_fd >= 0)
        close(backing->spill_fd);
    if (backing->arena_fd >= 0)
        close(backing->arena_fd);
    for (unsigned i = 0; i < backing->claim_count; i++)
        source_release(&backing->sources[i], undo);
    *backing = (struct backing){.arena_fd = -1};
}
