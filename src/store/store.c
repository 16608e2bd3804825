/* What all kinds of store share: status and error texts, the rule for flush errors, slots, and a claimed source. */
#include "store/store.h"

#include "base/base.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

struct store_status store_get_status(const struct store *store)
{
    struct store_status status = {
        .kind = store->ops->kind ? store->ops->kind : "unknown",
        .name = store->name,
        .method = store->method,
        .size_bytes = store->size_bytes,
        .pressure = store_pressure(store),
        .permanent_error = store_permanent_error(store),
    };
    if (store->ops->describe)
        store->ops->describe(store, &status);
    ASSERT(status.below_count <= STORE_MAX_BELOW);
    return status;
}

int store_try_grow(struct store *store, uint64_t size_bytes)
{
    if (store->size_bytes >= size_bytes)
        return 0;
    return store->ops->grow ? store->ops->grow(store, size_bytes) : -EOPNOTSUPP;
}

int store_grow_layer(struct store *layer, struct store *below, uint64_t size_bytes)
{
    int result = store_try_grow(below, size_bytes);
    if (result == 0)
        layer->size_bytes = size_bytes;
    return result;
}

const char *store_pressure_name(enum store_pressure pressure)
{
    static const char *const names[] = {
        [STORE_PRESSURE_NONE] = "none", [STORE_PRESSURE_SLOW] = "slow", [STORE_PRESSURE_FULL] = "full"};
    return names[pressure];
}

const char *store_error_text(int error)
{
    switch (error) {
    case STORE_LOCK_LOST:
        return "Its lock was lost, so nothing more is written to it";
    case STORE_DELETED:
        return "It was deleted or replaced, so copy the disk out while it runs, with nbdcopy or from its device";
    case STORE_SHRUNK:
        return "It has become smaller than it was at start, so give it its old size again";
    case STORE_TOO_SMALL:
        return "It is not that large itself, so grow it first, with a tool such as lvextend or rbd resize";
    case STORE_UNFENCED:
        return "Writes of its last connection are unanswered and cannot be fenced, so restart its server if that is "
               "stalled";
    case STORE_SNAPSHOT_FULL:
        return "The snapshot ran out of room for what its source overwrote, so take another with more --memory or with "
               "--spill";
    case STORE_SNAPSHOT_STALLED:
        return "The snapshot stopped writing to its spill file, and its source could not wait, so take another";
    case STORE_SNAPSHOT_UNSPILLED:
        return "The snapshot's spill file could not be written, so take another with --spill on a disk that has room";
    case STORE_SNAPSHOT_UNREAD:
        return "The snapshot's source had to overwrite data that it could not read, so mend its store and take another";
    case STORE_SOURCE_ENDED:
        return "The snapshot's source has ended, so take another once it runs again";
    case STORE_SOURCE_RESET:
        return "The snapshot's source was being reset, so take another";
    default:
        return strerror(-error);
    }
}

/* Counts a failed flush or a lost connection. `fails_next_flush` if it may have cost changes that the next covers. */
static void note_loss(struct flush_errors *errors, int error, bool fails_next_flush)
{
    errors->count++;
    errors->last_error = error;
    if (fails_next_flush)
        errors->owed_error = error;
}

void flush_errors_note_disconnection(struct flush_errors *errors, int error)
{
    note_loss(errors, error, true);
}

void flush_errors_note_submission(struct flush_errors *errors, struct store_io *io)
{
    io->flush_error_count = errors->count;
    io->owed_error = 0;
    if (io->op != STORE_FLUSH)
        return;
    io->owed_error = errors->owed_error;
    errors->owed_error = 0;
    errors->changed = false;
}

void flush_errors_complete(struct flush_errors *errors, struct store_io *io, int error)
{
    bool overlapped_a_loss = io->flush_error_count != errors->count;
    if (io->op == STORE_FLUSH && error) {
        note_loss(errors, error, errors->changed);
    } else if (io->op == STORE_FLUSH) {
        error = overlapped_a_loss ? errors->last_error : io->owed_error;
    } else if (store_op_changes(io->op) && !error) {
        errors->changed = true;
        if (overlapped_a_loss)
            errors->owed_error = errors->last_error;
    }
    io->error = error;
    io->done(io);
}

uint64_t slots_find(uint64_t taken, uint64_t count)
{
    ASSERT(count >= 1 && count <= 63);
    uint64_t slots = (UINT64_C(1) << count) - 1;
    for (; slots & taken; slots <<= 1)
        if (slots > INT64_MAX)
            return 0;
    return slots;
}

void slots_copy(const struct store_io *io, char *data)
{
    for (const struct iovec *segment = io->segments; segment < io->segments + io->segment_count; segment++) {
        if (io->op == STORE_READ)
            memcpy(segment->iov_base, data, segment->iov_len);
        else
            memcpy(data, segment->iov_base, segment->iov_len);
        data += segment->iov_len;
    }
}

int source_open(const struct source *source, struct loop *loop, struct store **store, struct failure *failure)
{
    return source->kind->open(source, loop, store, failure);
}

void source_remove(const struct source *source)
{
    struct stat claimed, named;
    if (fstat(source->fd, &claimed) == 0 && stat(source->options.text, &named) == 0 && claimed.st_dev == named.st_dev &&
        claimed.st_ino == named.st_ino)
        unlink(source->options.text);
}

void source_release(struct source *source, bool undo)
{
    if (!source->kind)
        return;
    if (undo && source->created)
        source_remove(source);
    if (source->kind->release)
        source->kind->release(source);
    if (source->fd >= 0)
        close(source->fd);
    free(source->identity);
    *source = (struct source){.fd = -1};
}
