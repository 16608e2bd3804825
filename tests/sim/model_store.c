#include "model_store.h"

#include "core/cache/cache.h"

#include <errno.h>
#include <inttypes.h>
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
    struct store_io *io;
    struct store_io asked; /* as submitted */
    uint8_t *bytes;        /* a write's, as submitted */
    uint64_t flush_number, complete_ns;
    bool took_effect;
    int error;
    struct extent extent;
    struct unflushed *unflushed;
    int arena_fd;
    struct orphan_segment *orphan_segments;
    TAILQ_ENTRY(operation) link;
};

static const char *const op_names[] = {"read", "write", "zero", "trim", "flush", "extent"};

static void trace(const struct operation *operation, const char *what)
{
    world_trace(operation->model->world, "    %s %s %" PRIu64 "+%" PRIu64 " %s (%d)", operation->model->name,
                op_names[operation->asked.op], operation->asked.offset, operation->asked.length, what,
                operation->error);
}

static bool changes_bytes(enum store_op op)
{
    return op == STORE_WRITE || op == STORE_ZERO || op == STORE_TRIM;
}

static void require(const struct model_store *model, const struct store_io *io, bool condition, const char *complaint)
{
    REQUIRE(model->world, condition, "store %s: %s %" PRIu64 "+%" PRIu64 " %s", model->name, op_names[io->op],
            io->offset, io->length, complaint);
}

static void check_segments(const struct model_store *model, const struct store_io *io)
{
    uint32_t block_bytes = model->store.block_bytes;
    require(model, io, io->length <= model->store.max_io_bytes, "is longer than max_io_bytes");
    require(model, io, io->segment_count > 0 && io->segment_count <= STORE_MAX_SEGMENTS, "has a bad segment count");
    uint64_t end = io->offset;
    for (int i = 0; i < io->segment_count; i++) {
        end += io->segments[i].iov_len;
        require(model, io, (uintptr_t)io->segments[i].iov_base % block_bytes == 0, "has a misaligned buffer");
        require(model, io, end % block_bytes == 0 || end == model->store.size_bytes, "has a misaligned segment");
    }
    require(model, io, end == io->offset + io->length, "differs in length from its segments");
}

static void check_submission(const struct model_store *model, const struct store_io *io)
{
    uint64_t end = io->offset + io->length, size_bytes = model->store.size_bytes;
    require(model, io, model->may_submit, "was submitted outside disk_poll");
    require(model, io, model->in_flight_count < STORE_MAX_IN_FLIGHT, "exceeds STORE_MAX_IN_FLIGHT");
    if (io->op == STORE_FLUSH)
        require(model, io, !io->offset && !io->length, "has a range");
    else
        require(model, io, io->offset < end && end <= size_bytes, "is empty or outside the store");
    if (io->op != STORE_EXTENT)
        require(model, io,
                io->offset % model->store.block_bytes == 0 &&
                    (end % model->store.block_bytes == 0 || end == size_bytes),
                "is misaligned");
    if (io->op == STORE_READ || io->op == STORE_WRITE)
        check_segments(model, io);

    for (struct operation *other = TAILQ_FIRST(&model->in_flight); other; other = TAILQ_NEXT(other, link)) {
        const struct store_io *asked = &other->asked;
        bool overlaps = asked->offset < end && io->offset < asked->offset + asked->length;
        require(model, io, other->io != io, "is already in flight");
        require(model, io, !(overlaps && changes_bytes(io->op) && changes_bytes(asked->op)),
                "overlaps a write in flight");
    }
}

static void check_unchanged(const struct operation *operation)
{
    const struct store_io *io = operation->io, *asked = &operation->asked;
    require(operation->model, asked,
            io->op == asked->op && io->offset == asked->offset && io->length == asked->length &&
                io->segments == asked->segments && io->segment_count == asked->segment_count,
            "was reused in flight");
    const uint8_t *bytes = operation->bytes;
    for (int i = 0; bytes && i < io->segment_count; bytes += io->segments[i++].iov_len)
        require(operation->model, asked, !memcmp(io->segments[i].iov_base, bytes, io->segments[i].iov_len),
                "had its bytes changed in flight");
}

static void note_trouble(struct model_store *model, uint64_t began_ns, uint64_t ended_ns)
{
    if (!model->trouble_ended_ns || began_ns > model->trouble_ended_ns + TROUBLE_GAP_NS)
        model->trouble_began_ns = began_ns;
    model->trouble_ended_ns = MAX(model->trouble_ended_ns, ended_ns);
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

/* Returns false if a store that is nearly full has no room for the operation. */
static bool take_room(struct model_store *model, const struct store_io *io)
{
    if (model->world->now_ns >= model->full_until_ns || !changes_bytes(io->op))
        return true;
    struct span span = packed_span(model, io);
    uint64_t blank_pages = 0, used_pages = 0;
    for (uint64_t page = round_down(span.start, FRAME_BYTES); page < span.end; page += FRAME_BYTES) {
        uint64_t length = MIN(FRAME_BYTES, model->medium.size_bytes - page);
        ++*(is_all_zero((const char *)model->medium.visible + page, length) ? &blank_pages : &used_pages);
    }
    if (makes_hole(model, io))
        model->free_pages += used_pages;
    else if (blank_pages <= model->free_pages)
        model->free_pages -= blank_pages;
    else
        return false;
    return true;
}

static int choose_error(const struct operation *operation)
{
    struct model_store *model = operation->model;
    unsigned bit = 1U << operation->asked.op;
    if (model->settings.refused_ops & bit)
        return -EOPNOTSUPP;
    const struct store_io *io = &operation->asked;
    bool is_hit = !model->fault.bad_bytes || (io->offset < model->fault.bad_offset + model->fault.bad_bytes &&
                                              model->fault.bad_offset < io->offset + io->length);
    if (is_hit && model->world->now_ns < model->fault.until_ns && (model->fault.ops & bit) &&
        random_chance(model->world, model->fault.percent))
        return model->fault.error;
    if (!take_room(model, io))
        return -ENOSPC;
    return operation->asked.op == STORE_FLUSH && operation->flush_number <= model->doomed_flush ? -EIO : 0;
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
    uint64_t offset = operation->asked.offset;
    for (int i = 0; i < operation->asked.segment_count; i++) {
        struct iovec segment = operation->asked.segments[i];
        if (operation->error)
            memset(segment.iov_base, 0xee, segment.iov_len);
        else
            read_visible(operation->model, offset, segment.iov_base, segment.iov_len);
        offset += segment.iov_len;
    }
}

/* Moves a write's bytes together, leaving out any that fall in gaps. The caller frees the result. */
static uint8_t *pack_bytes(const struct operation *operation)
{
    const struct store_io *io = &operation->asked;
    struct islands islands = operation->model->settings.islands;
    uint8_t *packed = allocate(io->length), *end = packed;
    for (uint64_t done = 0, run; done < io->length; done += run) {
        run = islands_run(islands, io->offset + done, io->length - done);
        if (islands_is_gap(islands, io->offset + done))
            require(operation->model, io, is_all_zero((const char *)operation->bytes + done, run),
                    "puts data where no client wrote any");
        else
            end = mempcpy(end, operation->bytes + done, run);
    }
    return packed;
}

static void apply_change(struct operation *operation)
{
    struct model_store *model = operation->model;
    const struct store_io *io = &operation->asked;
    struct span span = packed_span(model, io);
    uint8_t *bytes = operation->bytes ? pack_bytes(operation) : NULL;
    uint64_t start = 0, end = span.end - span.start;
    if (io->op == STORE_TRIM && model->settings.trim_effect == TRIM_SCRAMBLES)
        bytes = memset(allocate(end), 0xff, end);
    if (end && operation->error) {
        start = round_down(random_below(model->world, end), MEDIUM_SECTOR_BYTES);
        end = round_down(random_between(model->world, start, end), MEDIUM_SECTOR_BYTES);
    }
    if (start < end && !(io->op == STORE_TRIM && model->settings.trim_effect == TRIM_KEEPS))
        operation->unflushed =
            medium_write(&model->medium, span.start + start, end - start, bytes ? bytes + start : NULL);
    free(bytes);
}

static void apply_flush(const struct operation *operation)
{
    struct model_store *model = operation->model;
    if (!operation->error) {
        medium_flush(&model->medium, operation->flush_number);
        return;
    }
    /* Like a lost connection, it may also take writes that completed after it was sent. The next flush then fails. */
    bool takes_later = operation->flush_number > model->doomed_flush && random_chance(model->world, 30);
    uint64_t reach = takes_later ? model->submitted[STORE_FLUSH] + 1 : operation->flush_number;
    model->doomed_flush = MAX(model->doomed_flush, reach);
    medium_lose(&model->medium, reach);
}

static void apply_extent(struct operation *operation)
{
    struct model_store *model = operation->model;
    const struct store_io *io = &operation->asked;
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
    operation->error = choose_error(operation);
    trace(operation, "takes effect");
    if (operation->error == -EOPNOTSUPP)
        return;
    if (operation->asked.op == STORE_READ)
        apply_read(operation);
    else if (operation->asked.op == STORE_FLUSH)
        apply_flush(operation);
    else if (operation->asked.op == STORE_EXTENT)
        apply_extent(operation);
    else
        apply_change(operation);
}

/* From here on the next flush covers whatever the operation wrote. */
static void release(struct operation *operation)
{
    if (operation->unflushed)
        operation->unflushed->flush_number = operation->model->submitted[STORE_FLUSH] + 1;
    free(operation->bytes);
    free(operation->orphan_segments);
    free(operation);
}

static void leave_flight(struct operation *operation)
{
    struct model_store *model = operation->model;
    world_schedule(model->world, &operation->event, NEVER_NS);
    TAILQ_REMOVE(&model->in_flight, operation, link);
    model->in_flight_count--;
}

static void complete(struct operation *operation)
{
    struct world *world = operation->model->world;
    struct store_io *io = operation->io;
    trace(operation, "completes");
    io->error = operation->error;
    io->extent = operation->extent;
    operation->model->has_ended_flush |= io->op == STORE_FLUSH;
    if (io->error && io->error != -EOPNOTSUPP) {
        world->tally.store_errors++;
        note_trouble(operation->model, world->now_ns, world->now_ns);
    }
    world->activity++;
    leave_flight(operation);
    release(operation);
    io->done(io); /* last, because the worker may die in it */
}

static void advance(struct event *event)
{
    struct operation *operation = CONTAINER_OF(event, struct operation, event);
    struct model_store *model = operation->model;
    check_unchanged(operation);
    if (model->world->now_ns < model->hung_until_ns) {
        note_trouble(model, model->world->now_ns, model->hung_until_ns);
        world_schedule(model->world, event,
                       model->hung_until_ns + random_between(model->world, 0, model->settings.jitter_ns));
    } else if (!operation->took_effect) {
        take_effect(operation);
        world_schedule(model->world, event, operation->complete_ns);
    } else {
        complete(operation);
    }
}

/* How long the operation keeps the device from all others. */
static uint64_t occupation_ns(struct model_store *model, const struct store_io *io)
{
    const struct store_limits *limits = &model->settings.limits;
    if (model->settings.refused_ops & 1U << io->op)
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
    return served_ns + model->settings.latency_ns + random_between(model->world, 0, model->settings.jitter_ns);
}

static void submit(struct store *store, struct store_io *io)
{
    struct model_store *model = CONTAINER_OF(store, struct model_store, store);
    struct world *world = model->world;
    check_submission(model, io);
    struct operation *operation = allocate(sizeof *operation);
    *operation = (struct operation){.event.run = advance, .model = model, .io = io, .asked = *io};
    model->submitted[io->op]++;
    model->last_op = io->op;
    operation->flush_number = model->submitted[STORE_FLUSH];
    operation->complete_ns = completion_ns(model, io);
    if (io->op == STORE_WRITE) {
        uint8_t *end = operation->bytes = allocate(io->length);
        for (int i = 0; i < io->segment_count; i++)
            end = mempcpy(end, io->segments[i].iov_base, io->segments[i].iov_len);
        model->written_bytes += io->length;
    }
    TAILQ_INSERT_TAIL(&model->in_flight, operation, link);
    model->in_flight_count++;
    world->tally.store_operations++;
    world->activity++;
    trace(operation, "submitted");
    world_schedule(world, &operation->event, random_between(world, world->now_ns, operation->complete_ns));
}

static void abandon(struct store *store)
{
    struct model_store *model = CONTAINER_OF(store, struct model_store, store);
    for (struct operation *operation = TAILQ_FIRST(&model->in_flight), *next; operation; operation = next) {
        next = TAILQ_NEXT(operation, link);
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
    for (struct operation *operation = TAILQ_FIRST(&model->in_flight), *next; operation; operation = next) {
        next = TAILQ_NEXT(operation, link);
        struct store_io *io = &operation->asked;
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
    const struct store_io *io = &operation->asked;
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
                ? pread(operation->arena_fd, operation->bytes + done_bytes, segment.length, segment.arena_offset)
                : pwrite(operation->arena_fd, found, segment.length, segment.arena_offset);
        free(found);
        require(model, io, moved == (ssize_t)segment.length, "cannot reach the arena");
    }
    if (changes_bytes(io->op))
        apply_change(operation);
}

static void end_orphans(struct model_store *model, unsigned landing_percent)
{
    for (struct operation *operation = TAILQ_FIRST(&model->orphans), *next; operation; operation = next) {
        next = TAILQ_NEXT(operation, link);
        if (!(model->settings.refused_ops & 1U << operation->asked.op) && random_chance(model->world, landing_percent))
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
    model->store.size_bytes = model->settings.size_bytes = model->medium.size_bytes;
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

void model_store_init(struct model_store *model, struct world *world, const struct store_settings *settings,
                      const char *name)
{
    static const struct store_ops ops = {.submit = submit, .close = abandon};
    *model = (struct model_store){
        .store = {.ops = &ops,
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
    TAILQ_INIT(&model->in_flight);
    TAILQ_INIT(&model->orphans);
    medium_init(&model->medium, world, settings->size_bytes, settings->starts_blank);
}

void model_store_destroy(struct model_store *model)
{
    end_orphans(model, 0);
    medium_destroy(&model->medium);
}
