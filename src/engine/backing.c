#include "engine/backing.h"

#include "base/macros.h"
#include "engine/spill.h"
#include "store/file.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

static struct file_options file_options_of(const struct disk_settings *settings, unsigned index)
{
    return (struct file_options){
        .path = settings->stores[index],
        .read_only = settings->read_only,
        .create_bytes = settings->read_only ? 0 : settings->size_bytes,
    };
}

static int claim_stores(struct backing *backing, struct failure *failure)
{
    while (backing->claim_count < backing->settings->store_count) {
        struct file_options options = file_options_of(backing->settings, backing->claim_count);
        int fd = file_claim(&options, &backing->created[backing->claim_count], failure);
        if (fd < 0)
            return fd == -EINVAL ? -EIO : fd;
        backing->claim_fds[backing->claim_count++] = fd;
    }
    return 0;
}

static int measure_store(const struct backing *backing, uint64_t *size_bytes, struct failure *failure)
{
    const struct disk_settings *settings = backing->settings;
    const char *path = settings->stores[0];
    off_t end = lseek(backing->claim_fds[0], 0, SEEK_END);
    if (end < 0)
        return fail(failure, EIO, "cannot find the size of %s: %s", path, strerror(errno));
    *size_bytes = (uint64_t)end;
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
    struct file_options options = file_options_of(backing->settings, index);
    return file_open(&options, backing->claim_fds[index], loop, store, failure);
}

void backing_release(struct backing *backing, bool undo)
{
    if (backing->arena_fd >= 0 && backing->spill_fd >= 0)
        close(backing->spill_fd);
    if (backing->arena_fd >= 0)
        close(backing->arena_fd);
    for (unsigned i = 0; i < backing->claim_count; i++) {
        if (undo && backing->created[i])
            unlink(backing->settings->stores[i]);
        close(backing->claim_fds[i]);
    }
    *backing = (struct backing){.arena_fd = -1};
}
