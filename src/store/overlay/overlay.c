/* Sends each operation of an overlay to its base or its spill file, or answers it from the map. */
#include "store/overlay/overlay.h"

#include "store/overlay/map.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

/* One extent covers at most this many pages, so that finding it takes about a millisecond at worst. */
enum { MAX_EXTENT_PAGES = 1 << 18 };

/* The work on one of the caller's operations. It has at most one operation of its own in flight at a time. */
struct operation {
    struct overlay *overlay;
    struct store_io *io;
    struct store_io below;
    uint64_t next_page; /* of a read: the pages before it are in the caller's buffer */
    SLIST_ENTRY(operation) link;
    struct iovec segments[STORE_MAX_SEGMENTS];
};

struct overlay {
    struct store store;
    struct overlay_config config;
    struct map map;
    bool spill_has_changed; /* since the last flush was submitted */
    _Atomic uint64_t base_reads, base_read_bytes;
    char name[PATH_MAX];

    struct store_io_queue ended; /* their `done` is called from `completion`, and so never from inside `submit` */
    struct loop_task completion;

    SLIST_HEAD(, operation) free_operations;
    unsigned touched_count; /* the operations from here on have never been used, and so take no memory */
    struct operation operations[STORE_MAX_IN_FLIGHT];
};

static struct overlay *overlay_of(const struct store *store)
{
    return CONTAINER_OF(store, struct overlay, store);
}

static uint64_t first_page_of(const struct store_io *io)
{
    return io->offset / MAP_PAGE_BYTES;
}

static uint64_t end_page_of(const struct store_io *io)
{
    return divide_up(io->offset + io->length, MAP_PAGE_BYTES);
}

static struct operation *begin(struct overlay *overlay, struct store_io *io)
{
    struct operation *operation = SLIST_FIRST(&overlay->free_operations);
    if (operation) {
        SLIST_REMOVE_HEAD(&overlay->free_operations, link);
    } else {
        ASSERT(overlay->touched_count < STORE_MAX_IN_FLIGHT);
        operation = &overlay->operations[overlay->touched_count++];
    }
    operation->overlay = overlay;
    operation->io = io;
    return operation;
}

static void end(struct operation *operation, int error)
{
    struct overlay *overlay = operation->overlay;
    operation->io->error = error;
    TAILQ_INSERT_TAIL(&overlay->ended, operation->io, link);
    SLIST_INSERT_HEAD(&overlay->free_operations, operation, link);
    overlay->config.post(overlay->config.context, &overlay->completion);
}

static void complete_ended(struct loop_task *task)
{
    struct overlay *overlay = CONTAINER_OF(task, struct overlay, completion);
    struct store_io_queue batch = TAILQ_HEAD_INITIALIZER(batch);
    TAILQ_CONCAT(&batch, &overlay->ended, link);
    for (struct store_io *io; (io = TAILQ_FIRST(&batch));) {
        TAILQ_REMOVE(&batch, io, link);
        io->done(io);
    }
}

static struct operation *operation_of(struct store_io *below)
{
    return CONTAINER_OF(below, struct operation, below);
}

/* Sends the whole of the caller's range, with its data if it has any, to a store below. */
static void pass_down(struct operation *operation, struct store *store, enum store_op op,
                      void (*done)(struct store_io *below))
{
    const struct store_io *io = operation->io;
    operation->below = (struct store_io){.op = op,
                                         .offset = io->offset,
                                         .length = io->length,
                                         .segments = io->segments,
                                         .segment_count = io->segment_count,
                                         .done = done};
    store_submit(store, &operation->below);
}

/* ---- Reading ---- */

/* Makes `below` a read of some of the caller's pages, into their place in the caller's buffer. */
static void narrow(struct operation *operation, uint64_t first_page, uint64_t end_page)
{
    const struct store_io *io = operation->io;
    uint64_t start = first_page * MAP_PAGE_BYTES, stop = MIN(end_page * MAP_PAGE_BYTES, io->offset + io->length);
    struct store_io *below = &operation->below;
    *below =
        (struct store_io){.op = STORE_READ, .offset = start, .length = stop - start, .segments = operation->segments};
    uint64_t at = io->offset;
    for (const struct iovec *segment = io->segments; at < stop; at += segment->iov_len, segment++) {
        uint64_t from = MAX(at, start), to = MIN(at + segment->iov_len, stop);
        if (from < to)
            operation->segments[below->segment_count++] =
                (struct iovec){(char *)segment->iov_base + (from - at), to - from};
    }
}

static void read_changes(struct operation *operation);

static void read_ended(struct store_io *below)
{
    if (below->error)
        end(operation_of(below), below->error);
    else
        read_changes(operation_of(below));
}

static void base_read_ended(struct store_io *below)
{
    struct overlay *overlay = operation_of(below)->overlay;
    overlay->base_reads++;
    overlay->base_read_bytes += below->error ? 0 : below->length;
    read_ended(below);
}

/* Puts each run of changed pages over whatever the buffer holds there. */
static void read_changes(struct operation *operation)
{
    struct overlay *overlay = operation->overlay;
    for (uint64_t end_page = end_page_of(operation->io); operation->next_page < end_page;) {
        uint64_t page = operation->next_page;
        enum page_state state = map_get(&overlay->map, page);
        operation->next_page = map_run_end(&overlay->map, page, end_page);
        if (state == PAGE_BASE)
            continue;
        narrow(operation, page, operation->next_page);
        if (state == PAGE_WRITTEN) {
            operation->below.done = read_ended;
            store_submit(overlay->config.spill, &operation->below);
            return;
        }
        for (int at = 0; at < operation->below.segment_count; at++)
            memset(operation->segments[at].iov_base, 0, operation->segments[at].iov_len);
    }
    end(operation, 0);
}

/*
 * The base may be slow, so it gets one read, from the first of its pages to the last, however many changes lie between.
 */
static void start_read(struct operation *operation)
{
    const struct map *map = &operation->overlay->map;
    uint64_t first_page = first_page_of(operation->io), end_page = end_page_of(operation->io);
    operation->next_page = first_page;
    while (first_page < end_page && map_get(map, first_page) != PAGE_BASE)
        first_page++;
    while (first_page < end_page && map_get(map, end_page - 1) != PAGE_BASE)
        end_page--;
    if (first_page == end_page) {
        read_changes(operation);
        return;
    }
    narrow(operation, first_page, end_page);
    operation->below.done = base_read_ended;
    store_submit(operation->overlay->config.base, &operation->below);
}

static void extent_ended(struct store_io *below)
{
    struct operation *operation = operation_of(below);
    /* A base that cannot tell is taken to hold data, so that the zeroes after it are still reported. */
    bool cannot_tell = below->error == -EOPNOTSUPP;
    operation->io->extent = cannot_tell ? (struct extent){below->length, 0} : below->extent;
    end(operation, cannot_tell ? 0 : below->error);
}

static void start_extent(struct operation *operation)
{
    struct overlay *overlay = operation->overlay;
    struct store_io *io = operation->io;
    uint64_t page = first_page_of(io);
    uint64_t end_page = map_run_end(&overlay->map, page, MIN(end_page_of(io), page + MAX_EXTENT_PAGES));
    uint64_t length = MIN(end_page * MAP_PAGE_BYTES - io->offset, io->length);
    enum page_state state = map_get(&overlay->map, page);
    if (state == PAGE_BASE) {
        operation->below =
            (struct store_io){.op = STORE_EXTENT, .offset = io->offset, .length = length, .done = extent_ended};
        store_submit(overlay->config.base, &operation->below);
        return;
    }
    io->extent = (struct extent){length, state == PAGE_ZERO ? EXTENT_HOLE | EXTENT_ZERO : 0};
    end(operation, 0);
}

/* ---- Changing ---- */

static void end_change(struct operation *operation, enum page_state state)
{
    map_set(&operation->overlay->map, first_page_of(operation->io), end_page_of(operation->io), state);
    end(operation, 0);
}

static void write_ended(struct store_io *below)
{
    struct operation *operation = operation_of(below);
    if (below->error) {
        end(operation, below->error);
        return;
    }
    operation->overlay->spill_has_changed = true;
    end_change(operation, PAGE_WRITTEN);
}

static void end_erasure(struct operation *operation)
{
    end_change(operation, operation->io->reverts ? PAGE_BASE : PAGE_ZERO);
}

/* The trim only frees room in the spill file. Whatever came of it, the map will not lead to those bytes again. */
static void trim_ended(struct store_io *below)
{
    end_erasure(operation_of(below));
}

static void start_erasure(struct operation *operation)
{
    struct overlay *overlay = operation->overlay;
    const struct store_io *io = operation->io;
    ASSERT(!io->reverts || io->length == overlay->store.size_bytes);
    if (overlay->config.spill)
        pass_down(operation, overlay->config.spill, STORE_TRIM, trim_ended);
    else
        end_erasure(operation);
}

static void flush_ended(struct store_io *below)
{
    end(operation_of(below), below->error);
}

/* A file system may report only at a flush that it could not write, so the spill file is flushed like any store. */
static void start_flush(struct operation *operation)
{
    struct overlay *overlay = operation->overlay;
    if (!overlay->spill_has_changed) {
        end(operation, 0);
        return;
    }
    overlay->spill_has_changed = false;
    pass_down(operation, overlay->config.spill, STORE_FLUSH, flush_ended);
}

/* ---- The store ---- */

static void overlay_submit(struct store *store, struct store_io *io)
{
    struct overlay *overlay = overlay_of(store);
    struct operation *operation = begin(overlay, io);
    switch (io->op) {
    case STORE_READ:
        start_read(operation);
        break;
    case STORE_EXTENT:
        start_extent(operation);
        break;
    case STORE_WRITE:
        ASSERT(overlay->config.spill);
        pass_down(operation, overlay->config.spill, STORE_WRITE, write_ended);
        break;
    case STORE_ZERO:
    case STORE_TRIM:
        start_erasure(operation);
        break;
    case STORE_FLUSH:
        start_flush(operation);
        break;
    }
}

static void close_below(const struct overlay_config *config)
{
    store_close(config->base);
    if (config->spill)
        store_close(config->spill);
}

static void overlay_close(struct store *store)
{
    struct overlay *overlay = overlay_of(store);
    close_below(&overlay->config);
    overlay->config.cancel(overlay->config.context, &overlay->completion);
    map_close(&overlay->map);
    free(overlay);
}

static int overlay_fence(struct store *store)
{
    const struct overlay_config *config = &overlay_of(store)->config;
    int error = config->spill ? store_try_fence(config->spill) : 0;
    return error ? error : store_try_fence(config->base);
}

/*
 * A base whose file was deleted can still be read, and an overlay promises to keep nothing. So that is no error here.
 */
static int overlay_permanent_error(const struct store *store)
{
    int error = store_permanent_error(overlay_of(store)->config.base);
    return error == STORE_DELETED ? 0 : error;
}

static enum store_pressure overlay_pressure(const struct store *store)
{
    const struct overlay_config *config = &overlay_of(store)->config;
    enum store_pressure of_base = store_pressure(config->base);
    enum store_pressure of_spill = config->spill ? store_pressure(config->spill) : STORE_PRESSURE_NONE;
    return MAX(of_base, of_spill);
}

static void overlay_describe(const struct store *store, struct store_status *status)
{
    const struct overlay *overlay = overlay_of(store);
    status->own_bytes = overlay->map.written_pages * MAP_PAGE_BYTES;
    status->passed_reads = (struct passed_reads){true, overlay->base_reads, overlay->base_read_bytes};
    status->below[status->below_count++] = overlay->config.base;
    if (overlay->config.spill)
        status->below[status->below_count++] = overlay->config.spill;
}

static bool overlay_peek(const struct store *store, uint64_t offset, uint32_t length, void *to)
{
    const struct overlay *overlay = overlay_of(store);
    enum page_state state = map_get(&overlay->map, offset / MAP_PAGE_BYTES);
    if (state == PAGE_ZERO)
        memset(to, 0, length);
    return state == PAGE_ZERO ||
           store_peek(state == PAGE_BASE ? overlay->config.base : overlay->config.spill, offset, length, to);
}

static const struct store_ops overlay_ops = {
    .kind = "overlay",
    .submit = overlay_submit,
    .close = overlay_close,
    .fence = overlay_fence,
    .permanent_error = overlay_permanent_error,
    .pressure = overlay_pressure,
    .describe = overlay_describe,
    .peek = overlay_peek,
};

static int open_map(struct overlay *overlay, struct failure *failure)
{
    const struct overlay_config *config = &overlay->config;
    if (config->base->size_bytes < config->size_bytes)
        return fail(failure, EIO, "cannot open %.512s: it holds %" PRIu64 " bytes, but was started with %" PRIu64,
                    config->base->name, config->base->size_bytes, config->size_bytes);
    overlay->map.before_store = config->before_map_store;
    overlay->map.context = config->context;
    int error = map_open(&overlay->map, config->map_fd, config->size_bytes);
    return error ? fail(failure, ENOMEM, "cannot map the table of changed pages: %s", strerror(-error)) : 0;
}

int overlay_open(const struct overlay_config *config, struct store **store, struct failure *failure)
{
    struct overlay *overlay = calloc(1, sizeof *overlay);
    if (overlay)
        overlay->config = *config;
    int error = overlay ? open_map(overlay, failure) : fail_out_of_memory(failure);
    if (!overlay || error) {
        close_below(config);
        free(overlay);
        return error;
    }
    overlay->completion.run = complete_ended;
    TAILQ_INIT(&overlay->ended);
    /* A message about this store may be about either of the two below it. */
    (void)snprintf(overlay->name, sizeof overlay->name, "%s%s%s", config->base->name,
                   config->spill ? " with its changes in " : "", config->spill ? config->spill->name : "");
    overlay->store = (struct store){
        .ops = &overlay_ops,
        .name = overlay->name,
        .method = config->base->method,
        .size_bytes = config->size_bytes,
        /* The map has one state for each page, so the caller must complete a page before it writes any of it. */
        .block_bytes = MAP_PAGE_BYTES,
        .max_io_bytes = MIN(config->base->max_io_bytes, config->spill ? config->spill->max_io_bytes : UINT32_MAX),
        .zeroes_cheaply = true,
    };
    *store = &overlay->store;
    return 0;
}
