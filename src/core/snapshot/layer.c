/*
 * Reading a snapshot, as a store over the source. Every read takes the source's bytes first, and then lays the kept
 * pages over them.
 */
#include "core/snapshot/state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* An extent is cut short after this many lookups in the map. */
enum { EXTENT_LOOKUPS = 65536 };

/* What is sent to the source for one of the caller's operations. */
struct forwarded {
    struct store_io io;
    struct store_io *original;
    struct layer *layer;
    LIST_ENTRY(forwarded) link;
};

struct layer {
    struct store store;
    struct snapshot_layer_config config;
    LIST_HEAD(, forwarded) in_flight;
};

static const struct layer *layer_of(const struct store *store)
{
    return CONTAINER_OF(store, const struct layer, store);
}

/* ---- One page, or part of one ---- */

static uint32_t entry_at(const struct snapshot *snapshot, uint64_t offset)
{
    /* Whatever was read before, from the source or from a slot, is read before the entry that judges it. */
    atomic_thread_fence(memory_order_acquire);
    return snapshot_find(snapshot, offset / FRAME_BYTES, &(uint64_t){0});
}

/*
 * A file system may find only at write-back that it cannot store a page, and may then drop it and show other bytes. The
 * kernel reports that once for the whole file, so the snapshot fails for every reader.
 */
static bool read_spilled(struct snapshot *snapshot, int spill_fd, uint64_t offset, size_t length, void *to)
{
    bool is_whole = pread(spill_fd, to, length, (off_t)offset) == (ssize_t)length;
    if (sync_file_range(spill_fd, (off_t)offset, (off_t)length, SYNC_FILE_RANGE_WAIT_BEFORE) < 0 && errno != ENOSYS)
        snapshot_fail(snapshot, STORE_SNAPSHOT_UNSPILLED);
    return is_whole;
}

/*
 * Returns 1 if it copied kept bytes, 0 if the page is not kept, or a negative errno. A negative `spill_fd` is unused.
 */
static int copy_kept(struct snapshot *snapshot, int spill_fd, uint64_t offset, size_t length, void *to)
{
    uint32_t entry = entry_at(snapshot, offset);
    if (entry >= ENTRY_FIRST_SLOT) {
        memcpy(to, snapshot_slot(snapshot, entry - ENTRY_FIRST_SLOT) + offset % FRAME_BYTES, length);
        /* A slot is used again only after its page's entry says that it has been spilled. */
        if (entry_at(snapshot, offset) == entry)
            return 1;
        entry = ENTRY_SPILLED;
    }
    if (entry == ENTRY_ZERO)
        memset(to, 0, length);
    if (entry == ENTRY_SPILLED && (spill_fd < 0 || !read_spilled(snapshot, spill_fd, offset, length, to)))
        return -EIO;
    return entry != ENTRY_NONE;
}

/* Rule 4. A worker's rebuild changes the generation before that worker changes any page. */
static bool copy_from_arena(const struct layer *layer, uint64_t offset, size_t length, void *to)
{
    const struct arena *arena = layer->config.arena;
    uint64_t generation = layer->config.snapshot->header->generation;
    if (arena_generation(arena) != generation || !reader_copy(arena, offset, length, to, &(struct frame_run){0}))
        return false;
    atomic_thread_fence(memory_order_acquire);
    return arena_generation(arena) == generation;
}

/* Rule 3: this comes after all that it vouches for. */
static int check_failure(const struct snapshot *snapshot)
{
    atomic_thread_fence(memory_order_acquire);
    return snapshot_error(snapshot);
}

/* Reads without the help of the source's worker, and returns whether it could. */
static bool copy_unaided(const struct layer *layer, int spill_fd, uint64_t offset, size_t length, void *to)
{
    struct snapshot *snapshot = layer->config.snapshot;
    bool has_bytes = entry_at(snapshot, offset) == ENTRY_NONE && copy_from_arena(layer, offset, length, to);
    int kept = copy_kept(snapshot, spill_fd, offset, length, to);
    return kept > 0 || (kept == 0 && has_bytes);
}

static bool layer_peek(const struct store *store, uint64_t offset, uint32_t length, void *to)
{
    const struct layer *layer = layer_of(store);
    return copy_unaided(layer, -1, offset, length, to) && !check_failure(layer->config.snapshot);
}

/* ---- Operations ---- */

/* If the source could not be read, the read still succeeds where its arena and the snapshot have every page. */
static int complete_read(const struct layer *layer, const struct store_io *io, int source_error)
{
    const struct snapshot_layer_config *config = &layer->config;
    uint64_t offset = io->offset;
    for (const struct iovec *segment = io->segments; segment < io->segments + io->segment_count; segment++) {
        for (size_t done = 0, length; done < segment->iov_len; done += length, offset += length) {
            char *to = (char *)segment->iov_base + done;
            length = MIN(segment->iov_len - done, FRAME_BYTES - offset % FRAME_BYTES);
            if (source_error && !copy_unaided(layer, config->spill_fd, offset, length, to))
                return source_error;
            if (!source_error && copy_kept(config->snapshot, config->spill_fd, offset, length, to) < 0)
                return -EIO;
        }
    }
    return 0;
}

/* Where the source has zeroes now, the snapshot has them too, except in the pages whose data was kept. */
static struct extent correct_extent(const struct snapshot *snapshot, uint64_t offset, struct extent extent)
{
    if (!extent.flags)
        return extent;
    atomic_thread_fence(memory_order_acquire);
    uint64_t page = offset / FRAME_BYTES, end_page = divide_up(offset + extent.length, FRAME_BYTES), next;
    bool is_data = snapshot_find(snapshot, page, &next) > ENTRY_ZERO;
    page = next;
    for (unsigned lookups = 0; page < end_page && lookups < EXTENT_LOOKUPS; lookups++, page = next)
        if ((snapshot_find(snapshot, page, &next) > ENTRY_ZERO) != is_data)
            break;
    return (struct extent){MIN(extent.length, page * FRAME_BYTES - offset), is_data ? 0 : extent.flags};
}

static void source_answered(struct store_io *io)
{
    struct forwarded *forwarded = CONTAINER_OF(io, struct forwarded, io);
    const struct layer *layer = forwarded->layer;
    struct store_io *original = forwarded->original;
    int error = io->error;
    if (io->op == STORE_READ)
        error = complete_read(layer, original, error);
    else if (io->op == STORE_EXTENT && !error)
        original->extent = correct_extent(layer->config.snapshot, io->offset, io->extent);
    int failure = check_failure(layer->config.snapshot);
    original->error = failure ? failure : error;
    LIST_REMOVE(forwarded, link);
    free(forwarded);
    original->done(original);
}

static void layer_submit(struct store *store, struct store_io *io)
{
    struct layer *layer = CONTAINER_OF(store, struct layer, store);
    ASSERT(!store_op_changes(io->op));
    /* Nothing may be completed from here. The worker's successor has all that this one had. */
    struct forwarded *forwarded = malloc(sizeof *forwarded);
    ASSERT(forwarded);
    *forwarded = (struct forwarded){.io = *io, .original = io, .layer = layer};
    forwarded->io.done = source_answered;
    LIST_INSERT_HEAD(&layer->in_flight, forwarded, link);
    store_submit(layer->config.source, &forwarded->io);
}

/* A source that never wrote to a store has left all of itself in its arena, so its end takes nothing away. */
static int layer_permanent_error(const struct store *store)
{
    const struct snapshot_layer_config *config = &layer_of(store)->config;
    int error = snapshot_error(config->snapshot);
    return error || !config->arena->header->store_used ? error : store_permanent_error(config->source);
}

static void layer_close(struct store *store)
{
    struct layer *layer = CONTAINER_OF(store, struct layer, store);
    store_close(layer->config.source);
    for (struct forwarded *forwarded = LIST_FIRST(&layer->in_flight), *next; forwarded; forwarded = next) {
        next = LIST_NEXT(forwarded, link);
        free(forwarded);
    }
    free(layer);
}

int snapshot_layer_open(const struct snapshot_layer_config *config, struct store **store)
{
    static const struct store_ops ops = {
        .kind = "snapshot",
        .submit = layer_submit,
        .close = layer_close,
        .permanent_error = layer_permanent_error,
        .peek = layer_peek,
    };
    struct layer *layer = malloc(sizeof *layer);
    if (!layer) {
        store_close(config->source);
        return -ENOMEM;
    }
    *layer = (struct layer){.store = *config->source, .config = *config};
    layer->store.ops = &ops;
    layer->store.size_bytes = config->snapshot->shape.size_bytes;
    *store = &layer->store;
    return 0;
}
