#include "model_store.h"

#include "core/cache/cache.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct orphan_segment {
    off_t arena_offset; /* -1 for the dead worker's private memory, which no longer changes */
    size_t length;
};

struct operation {
    struct event event;
    struct model_store *model;
    struct traffic_entry entry;
    uint64_t barrier; /* for a flush: it covers the changes that ended before this */
    uint64_t complete_ns;
    bool took_effect;
    int error;
    struct extent extent;
    struct unflushed *unflushed;
    int arena_fd;
    struct orphan_segment *orphan_segments;
    TAILQ_ENTRY(operation) link; /* among the orphans */
};

static void trace(const struct operation *operation, const char *what)
{
    traffic_trace(&operation->model->traffic, &operation->entry.asked, what, operation->error);
}

/* The part of the medium that an operation reaches. */
static struct span packed_span(const struct model_store *model, const struct store_io *io)
{
    return (struct span){islands_pack(model->settings.islands, io->offset),
                         islands_pack(model->settings.islands, io->offset + io->length)};
}

static bool makes_hole(const struct model_store *model, const struct store_io *io)
{
    return io->op == STORE_TRIM || (io->op == STORE_ZERO && model->settings.zeroes_cheaply && !io->keep_allocated);
}

bool model_store_refuses(const struct model_store *model, enum store_op op)
{
    return model->settings.refused_ops & 1U << op;
}

int64_t model_store_pages_needed(const struct model_store *model, const struct store_io *io)
{
    struct span span = packed_span(model, io);
    int64_t blank_pages = 0, used_pages = 0;
    for (uint64_t page = round_down(span.start, FRAME_BYTES); page < span.end; page += FRAME_BYTES) {
        uint64_t length = MIN(FRAME_BYTES, model->medium.size_bytes - page);
        ++*(is_all_zero((const char *)model->medium.visible + page, length) ? &blank_pages : &used_pages);
    }
    return makes_hole(model, io) ? -used_pages : blank_pages;
}

uint64_t model_store_barrier(struct model_store *model)
{
    return ++model->last_barrier;
}

void model_store_lose(struct model_store *model, uint64_t barrier)
{
    medium_lose(&model->medium, barrier);
}

uint64_t model_store_draw_latency_ns(struct model_store *model)
{
    return model->settings.latency_ns + random_between(model->world, 0, model->settings.jitter_ns);
}

static void read_visible(const struct model_store *model, uint64_t offset, uint8_t *bytes, uint64_t length)
{
    struct islands islands = model->settings.islands;
    for (uint64_t done = 0, run; done < length; done += run) {
        run = islands_run(islands, offset + done, length - done);
        if (islands_is_gap(islands, offset + done))
            memset(bytes + done, 0, run);
        else
            memcpy(bytes + done, model->medium.visible + islands_pack(islands, offset + done), run);
    }
}

static void apply_read(const struct operation *operation)
{
    uint64_t offset = operation->entry.asked.offset;
    for (int i = 0; i < operation->entry.asked.segment_count; i++) {
        struct iovec segment = operation->entry.asked.segments[i];
        read_visible(operation->model, offset, segment.iov_base, segment.iov_len);
        offset += segment.iov_len;
    }
}

/* Moves a write's bytes together, leaving out any that fall in gaps. The caller frees the result. */
static uint8_t *pack_bytes(const struct operation *operation)
{
    const struct store_io *io = &operation->entry.asked;
    struct islands islands = operation->model->settings.islands;
    uint8_t *packed = allocate(io->length), *end = packed;
    for (uint64_t done = 0, run; done < io->length; done += run) {
        run = islands_run(islands, io->offset + done, io->length - done);
        if (islands_is_gap(islands, io->offset + done))
            traffic_require(&operation->model->traffic, io,
                            is_all_zero((const char *)operation->entry.bytes + done, run),
                            "puts data where no client wrote any");
        else
            end = mempcpy(end, operation->entry.bytes + done, run);
    }
    return packed;
}

static void apply_change(struct operation *operation)
{
    struct model_store *model = operation->model;
    const struct store_io *io = &operation->entry.asked;
    struct span span = packed_span(model, io);
    uint8_t *bytes = operation->entry.bytes ? pack_bytes(operation) : NULL;
    uint64_t length = span.end - span.start;
    if (io->op == STORE_TRIM && model->settings.trim_effect == TRIM_SCRAMBLES)
        bytes = memset(allocate(length), 0xff, length);
    if (length && !(io->op == STORE_TRIM && model->settings.trim_effect == TRIM_KEEPS))
        operation->unflushed = medium_write(&model->medium, span.start, length, bytes);
    free(bytes);
}

static void apply_extent(struct operation *operation)
{
    struct model_store *model = operation->model;
    const struct store_io *io = &operation->entry.asked;
    struct islands islands = model->settings.islands;
    bool zero = true;
    uint64_t length = islands_run(islands, io->offset, io->length);
    if (!islands_is_gap(islands, io->offset))
        length = medium_run(&model->medium, islands_pack(islands, io->offset), length, &zero);
    operation->extent.length = random_chance(model->world, 20) ? random_between(model->world, 1, length) : length;
    operation->extent.flags = zero ? RANDOM_PICK(model->world, EXTENT_HOLE | EXTENT_ZERO, EXTENT_ZERO, 0) : 0;
}

static void take_effect(struct operation *operation)
{
    operation->took_effect = true;
    operation->error = model_store_refuses(operation->model, operation->entry.asked.op) ? -EOPNOTSUPP : 0;
    trace(operation, "takes effect");
    if (operation->error)
        return;
    if (operation->entry.asked.op == STORE_READ)
        apply_read(operation);
    else if (operation->entry.asked.op == STORE_FLUSH)
        medium_flush(&operation->model->medium, operation->barrier);
    else if (operation->entry.asked.op == STORE_EXTENT)
        apply_extent(operation);
    else
        apply_change(operation);
}

/* From here on the next flush covers whatever the operation wrote. */
static void release(struct operation *operation)
{
    if (operation->unflushed)
        operation->unflushed->flush_number = operation->model->last_barrier + 1;
    free(operation->entry.bytes);
    free(operation->orphan_segments);
    free(operation);
}

static void leave_flight(struct operation *operation)
{
    struct model_store *model = operation->model;
    world_schedule(model->world, &operation->event, NEVER_NS);
    traffic_end(&model->traffic, &operation->entry);
}

static void complete(struct operation *operation)
{
    struct store_io *io = operation->entry.io;
    io->error = operation->error;
    io->extent = operation->extent;
    leave_flight(operation);
    release(operation);
    io->done(io); /* last, because the worker may die in it */
}

static void advance(struct event *event)
{
    struct operation *operation = CONTAINER_OF(event, struct operation, event);
    struct model_store *model = operation->model;
    traffic_check_unchanged(&model->traffic, &operation->entry);
    if (!operation->took_effect) {
        take_effect(operation);
        world_schedule(model->world, event, operation->complete_ns);
    } else {
        complete(operation);
    }
}

/* How long the operation keeps the store from serving any other. */
static uint64_t occupation_ns(struct model_store *model, const struct store_io *io)
{
    const struct store_limits *limits = &model->settings.limits;
    if (model_store_refuses(model, io->op))
        return 0;
    if (io->op == STORE_FLUSH || io->op == STORE_EXTENT || makes_hole(model, io))
        return limits->request_ns;
    uint64_t rate = io->op == STORE_ZERO ? limits->zero_bytes_per_second : model->settings.bytes_per_second;
    uint64_t seek_ns = io->offset == model->head_offset ? 0 : limits->seek_ns;
    model->head_offset = io->offset + io->length;
    return MAX(limits->request_ns, seek_ns + (rate ? io->length * SECOND_NS / rate : 0));
}

static uint64_t completion_ns(struct model_store *model, const struct store_io *io)
{
    uint64_t served_ns = model->world->now_ns, occupied_ns = occupation_ns(model, io);
    if (occupied_ns)
        served_ns = model->busy_until_ns = MAX(served_ns, model->busy_until_ns) + occupied_ns;
    return served_ns + model_store_draw_latency_ns(model);
}

static void submit(struct store *store, struct store_io *io)
{
    struct model_store *model = CONTAINER_OF(store, struct model_store, store);
    struct world *world = model->world;
    struct operation *operation = allocate(sizeof *operation);
    *operation = (struct operation){.event.run = advance, .model = model};
    traffic_begin(&model->traffic, &operation->entry, io);
    operation->barrier = io->op == STORE_FLUSH ? model_store_barrier(model) : 0;
    operation->complete_ns = completion_ns(model, io);
    world_schedule(world, &operation->event, random_between(world, world->now_ns, operation->complete_ns));
}

static void abandon(struct store *store)
{
    struct model_store *model = CONTAINER_OF(store, struct model_store, store);
    for (struct traffic_entry *entry = TAILQ_FIRST(&model->traffic.in_flight), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        struct operation *operation = CONTAINER_OF(entry, struct operation, entry);
        leave_flight(operation);
        release(operation);
    }
}

static off_t offset_in(const struct arena *arena, const void *address)
{
    uintptr_t offset = (uintptr_t)address - (uintptr_t)arena->header;
    return offset < arena->mapped_bytes ? (off_t)offset : -1;
}

void model_store_orphan(struct model_store *model, const struct arena *arena)
{
    for (struct traffic_entry *entry = TAILQ_FIRST(&model->traffic.in_flight), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        struct operation *operation = CONTAINER_OF(entry, struct operation, entry);
        struct store_io *io = &operation->entry.asked;
        if (operation->took_effect || io->op == STORE_FLUSH || io->op == STORE_EXTENT)
            continue;
        if (io->op != STORE_READ && io->op != STORE_WRITE)
            io->segment_count = 0;
        operation->arena_fd = arena->fd;
        operation->orphan_segments = allocate(io->segment_count * sizeof *operation->orphan_segments);
        for (int i = 0; i < io->segment_count; i++)
            operation->orphan_segments[i] =
                (struct orphan_segment){offset_in(arena, io->segments[i].iov_base), io->segments[i].iov_len};
        leave_flight(operation);
        TAILQ_INSERT_TAIL(&model->orphans, operation, link);
    }
}

static void land(struct operation *operation)
{
    struct model_store *model = operation->model;
    const struct store_io *io = &operation->entry.asked;
    trace(operation, "lands late");
    model->world->tally.late_operations++;
    uint64_t done_bytes = 0;
    for (int i = 0; i < io->segment_count; done_bytes += operation->orphan_segments[i++].length) {
        struct orphan_segment segment = operation->orphan_segments[i];
        if (segment.arena_offset < 0)
            continue;
        uint8_t *found = allocate(segment.length);
        read_visible(model, io->offset + done_bytes, found, segment.length);
        ssize_t moved =
            io->op == STORE_WRITE
                ? pread(operation->arena_fd, operation->entry.bytes + done_bytes, segment.length, segment.arena_offset)
                : pwrite(operation->arena_fd, found, segment.length, segment.arena_offset);
        free(found);
        traffic_require(&model->traffic, io, moved == (ssize_t)segment.length, "cannot reach the arena");
    }
    if (store_op_changes(io->op))
        apply_change(operation);
}

static void end_orphans(struct model_store *model, unsigned landing_percent)
{
    for (struct operation *operation = TAILQ_FIRST(&model->orphans), *next; operation; operation = next) {
        next = TAILQ_NEXT(operation, link);
        if (!model_store_refuses(model, operation->entry.asked.op) && random_chance(model->world, landing_percent))
            land(operation);
        release(operation);
    }
    TAILQ_INIT(&model->orphans);
}

void model_store_land_orphans(struct model_store *model)
{
    end_orphans(model, 80);
}

void model_store_cut_power(struct model_store *model)
{
    model_store_land_orphans(model);
    medium_lose(&model->medium, NO_FLUSH);
}

void model_store_grow(struct model_store *model, uint64_t added_bytes)
{
    medium_grow(&model->medium, added_bytes);
    model->settings.size_bytes = model->medium.size_bytes;
    model->store.size_bytes = islands_spread_end(model->settings.islands, model->medium.size_bytes);
}

void model_store_change(struct model_store *model, const struct store_settings *settings)
{
    model->slowest_page_ns = model_store_page_ns(model);
    model->settings.bytes_per_second = settings->bytes_per_second;
    model->settings.latency_ns = settings->latency_ns;
    model->settings.jitter_ns = settings->jitter_ns;
    model->settings.limits = settings->limits;
    model->settings.refused_ops = settings->refused_ops;
}

void model_store_replace(struct model_store *model, const struct store_settings *settings)
{
    model_store_change(model, settings);
    model->store.block_bytes = model->settings.block_bytes = settings->block_bytes;
    model->store.max_io_bytes = model->settings.max_io_bytes = settings->max_io_bytes;
    model->store.zeroes_cheaply = model->settings.zeroes_cheaply = settings->zeroes_cheaply;
}

uint64_t model_store_page_ns(const struct model_store *model)
{
    const struct store_settings *settings = &model->settings;
    const struct store_limits *limits = &settings->limits;
    uint64_t rate = MIN(settings->bytes_per_second, limits->zero_bytes_per_second ?: UINT64_MAX);
    uint64_t occupied_ns = MAX(limits->request_ns, limits->seek_ns + 4 * KIB * SECOND_NS / rate);
    return MAX(model->slowest_page_ns, settings->latency_ns + settings->jitter_ns + occupied_ns);
}

static const struct store_ops model_ops = {.kind = "model", .submit = submit, .close = abandon};

struct model_store *model_store_of(struct store *store)
{
    return store->ops == &model_ops ? CONTAINER_OF(store, struct model_store, store) : NULL;
}

void model_store_init(struct model_store *model, struct world *world, const struct store_settings *settings,
                      const char *name)
{
    *model = (struct model_store){
        .store = {.ops = &model_ops,
                  .name = model->name,
                  .method = "simulated",
                  .size_bytes = islands_spread_end(settings->islands, settings->size_bytes),
                  .block_bytes = settings->block_bytes,
                  .max_io_bytes = settings->max_io_bytes,
                  .zeroes_cheaply = settings->zeroes_cheaply},
        .world = world,
        .settings = *settings,
    };
    snprintf(model->name, sizeof model->name, "%s", name);
    traffic_init(&model->traffic, world, &model->store);
    TAILQ_INIT(&model->orphans);
    medium_init(&model->medium, world, settings->size_bytes, settings->starts_blank);
}

void model_store_destroy(struct model_store *model)
{
    end_orphans(model, 0);
    medium_destroy(&model->medium);
}
