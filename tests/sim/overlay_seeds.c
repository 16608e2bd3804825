/*
 * Random runs of a disk on an overlay: requests, pins and resets, while its stores fail and its workers die.
 *
 *   overlay_seeds [--compress] [--trace] FIRST_SEED [COUNT]
 *
 * Requests in flight never overlap, so each read has one right answer, except where a change failed or died. A reset
 * overlaps all of them, and whatever ends after it has begun must come wholly after it.
 */
#include "seed_runs.h"
#include "settings.h"

#include "store/overlay/overlay.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdlib.h>
#include <unistd.h>

enum { CLIENTS = 6, ACTIONS = 150, EXTENT_ROOM = 16, PIN_ROOM = 4, MAX_POLLS_AT_ONE_TIME = 10000 };
#define STORE_TIMEOUT_NS (2 * SECOND_NS)

/* What each byte may be: one of two values, or anything once two changes to it are in doubt. */
struct model {
    uint8_t *bytes, *other, *is_unknown;
};

struct client {
    struct disk_request request;
    struct run *run;
    bool is_busy;
    uint8_t *bytes;
    struct iovec segments[2];
    struct extent extents[EXTENT_ROOM];
    uint64_t resets; /* the count when it was submitted */
};

struct posting {
    struct loop_task *task;
    struct event event;
};

struct run {
    struct world world;
    struct disk_host host;
    uint64_t size_bytes, memory_bytes;
    bool spills, peeks, has_faults;
    enum pageout_policy pageout;

    struct model_store base, spill;
    struct fault_layer base_layer, spill_layer;
    struct store_ops peeking_ops;
    int arena_fd, map_fd, heap_fd;
    enum compression compression;

    /* These belong to one worker. */
    struct budget *budget;
    struct store *overlay;
    struct disk *disk;
    struct compress_gauge gauge;
    struct posting postings[2]; /* of the overlay and of the compressed store */
    struct event poll;
    bool is_fenced;
    uint64_t polled_ns, poll_count;

    uint64_t arena_writes_to_live, map_writes_to_live; /* the worker dies just before the last; 0 spares it */
    uint64_t heap_writes_to_live;
    uint8_t *map_at_death;
    jmp_buf death;

    struct model now, before_reset;
    struct client clients[CLIENTS];
    struct event action;
    unsigned actions_left;
};

static struct {
    uint64_t resets, deaths, deaths_in_reset, deaths_in_map, deaths_in_heap, refusals, spilled_bytes, peeks;
} reached;

/* ---- The model ---- */

static void model_set(struct model *model, uint64_t offset, uint64_t length, const uint8_t *bytes)
{
    memcpy(model->bytes + offset, bytes, length);
    memcpy(model->other + offset, bytes, length);
    memset(model->is_unknown + offset, false, length);
}

static void model_doubt(struct model *model, const struct client *client)
{
    for (uint64_t at = client->request.offset, i = 0; i < client->request.length; at++, i++) {
        model->is_unknown[at] |= model->bytes[at] != model->other[at];
        model->other[at] = client->bytes[i];
    }
}

static uint64_t count_resets(const struct run *run)
{
    return cache_resets(disk_cache(run->disk));
}

/* A read without the lock may still find old data during a reset. Any read settles the doubts about its bytes. */
static void check_bytes(struct run *run, uint64_t offset, uint64_t length, const uint8_t *bytes)
{
    struct model *model = count_resets(run) & 1 ? &run->before_reset : &run->now;
    if (memcmp(bytes, model->bytes + offset, length) != 0)
        for (uint64_t at = offset; at < offset + length; at++)
            REQUIRE(&run->world,
                    model->is_unknown[at] || bytes[at - offset] == model->bytes[at] ||
                        bytes[at - offset] == model->other[at],
                    "byte %" PRIu64 " reads wrong", at);
    model_set(model, offset, length, bytes);
}

/* ---- Clients ---- */

static bool is_change(const struct disk_request *request)
{
    return request->op == DISK_WRITE || request->op == DISK_ZERO || request->op == DISK_TRIM;
}

static uint64_t own_bytes(const struct run *run)
{
    struct disk_stats stats;
    disk_get_stats(run->disk, &stats);
    return stats.own_bytes + store_get_status(run->overlay).own_bytes;
}

static void forget(struct client *client)
{
    free(client->bytes);
    client->is_busy = false;
}

static void give_up(struct client *client)
{
    if (is_change(&client->request)) {
        model_doubt(&client->run->now, client);
        model_doubt(&client->run->before_reset, client);
    }
    forget(client);
}

static uint64_t memory_for_all(const struct run *run)
{
    return run->compression ? disk_memory_to_compress(run->size_bytes) : run->size_bytes;
}

static void check_error(const struct client *client)
{
    struct run *run = client->run;
    if (client->request.error == -ENOSPC && !run->spills) {
        REQUIRE(&run->world, !run->compression || client->request.op == DISK_WRITE, "a full disk cannot be emptied");
        reached.refusals++;
        REQUIRE(&run->world, is_change(&client->request) && run->memory_bytes < memory_for_all(run),
                "a request is refused although there is room");
        return;
    }
    REQUIRE(&run->world, run->has_faults, "a request fails with %d, but no store did", client->request.error);
}

static void check_extents(const struct client *client)
{
    const struct model *model = &client->run->now;
    uint64_t at = client->request.offset;
    for (const struct extent *extent = client->extents; extent < client->extents + client->request.extent_count;
         at += extent++->length)
        for (uint64_t byte = at; extent->flags & EXTENT_ZERO && byte < at + extent->length; byte++)
            REQUIRE(&client->run->world, !model->bytes[byte] || !model->other[byte] || model->is_unknown[byte],
                    "byte %" PRIu64 " is called zero", byte);
}

static void request_ended(struct disk_request *request)
{
    struct client *client = CONTAINER_OF(request, struct client, request);
    struct run *run = client->run;
    world_trace(&run->world, "client %td ends with %d", client - run->clients, request->error);
    if (request->error) {
        check_error(client);
        give_up(client);
        return;
    }
    if (request->op == DISK_READ)
        check_bytes(run, request->offset, request->length, client->bytes);
    else if (request->op == DISK_EXTENTS && client->resets == count_resets(run))
        check_extents(client);
    else if (request->op == DISK_RESET || is_change(request))
        REQUIRE(&run->world, !(count_resets(run) & 1), "a change is acknowledged during a reset");
    if (is_change(request))
        model_set(&run->now, request->offset, request->length, client->bytes);
    forget(client);
}

static bool is_in_use(const struct run *run, uint64_t offset, uint64_t length)
{
    for (const struct client *client = run->clients; client < run->clients + CLIENTS; client++)
        if (client->is_busy && client->request.offset < offset + length &&
            offset < client->request.offset + client->request.length)
            return true;
    return false;
}

static void submit(struct client *client, enum disk_op op, uint64_t offset, uint64_t length)
{
    struct run *run = client->run;
    struct world *world = &run->world;
    world_trace(world, "client %td: op %d, %" PRIu64 " bytes at %" PRIu64, client - run->clients, op, length, offset);
    client->is_busy = true;
    client->resets = count_resets(run);
    client->bytes = allocate(length + 1);
    if (op == DISK_WRITE || op == DISK_READ)
        random_fill(world, client->bytes, length);
    for (uint64_t at = 0, run_bytes; run->compression && at < length; at += 2 * run_bytes) {
        run_bytes = random_scale(world, 16 * KIB);
        memset(client->bytes + at, op == DISK_WRITE && run_bytes % 2, MIN(run_bytes / 2, length - at));
    }
    uint64_t cut = random_chance(world, 70) ? length : random_below(world, length + 1);
    client->segments[0] = (struct iovec){client->bytes, cut};
    client->segments[1] = (struct iovec){client->bytes + cut, length - cut};
    client->request = (struct disk_request){
        .op = op,
        .flags = random_chance(world, 20) ? DISK_BULK : 0,
        .offset = offset,
        .length = length,
        .segments = client->segments,
        .extents = client->extents,
        .extent_room = EXTENT_ROOM,
        .done = request_ended,
    };
    if (disk_submit(run->disk, &client->request))
        request_ended(&client->request);
}

/* The worker may die inside the submission, but only before the one write that begins the reset. */
static void reset(struct client *client)
{
    struct run *run = client->run;
    bool was_resetting = count_resets(run) & 1;
    submit(client, DISK_RESET, 0, 0);
    if (was_resetting)
        return;
    reached.resets++;
    struct model spare = run->before_reset;
    run->before_reset = run->now;
    run->now = spare;
    model_set(&run->now, 0, run->size_bytes, run->base.medium.visible);
}

static void pin(struct run *run, uint64_t offset, uint64_t length)
{
    struct iovec segments[PIN_ROOM];
    uint32_t frames[PIN_ROOM];
    struct disk_pins pins = {.segments = segments, .frames = frames, .room = PIN_ROOM};
    disk_pin(run->disk, offset, length, &pins);
    for (uint32_t at = 0; at < pins.segment_count; offset += segments[at++].iov_len)
        check_bytes(run, offset, segments[at].iov_len, segments[at].iov_base);
    disk_unpin(run->disk, &pins);
}

static void ask_something(struct run *run, struct client *client)
{
    struct world *world = &run->world;
    uint64_t unit = RANDOM_PICK(world, 1, 512, 4096, 4096);
    uint64_t offset = round_down(random_below(world, run->size_bytes), unit);
    uint64_t length = round_up(random_scale(world, run->size_bytes / 2), unit);
    length = MIN(length, run->size_bytes - offset);
    uint64_t choice = random_below(world, 100);
    if (choice < 3)
        reset(client);
    else if (choice < 6)
        submit(client, RANDOM_PICK(world, DISK_FLUSH, DISK_SYNC), 0, 0);
    else if (is_in_use(run, offset, length))
        return;
    else if (choice < 16)
        pin(run, offset, length);
    else if (choice < 30)
        submit(client, RANDOM_PICK(world, DISK_ZERO, DISK_TRIM, DISK_EXTENTS, DISK_PREFETCH), offset, length);
    else
        submit(client, choice < 70 ? DISK_WRITE : DISK_READ, offset, length);
}

/* ---- Workers ---- */

static uint64_t host_now_ns(struct disk_host *host)
{
    return CONTAINER_OF(host, struct run, host)->world.now_ns;
}

static void poll_by(struct run *run, uint64_t due_ns)
{
    if (!run->is_fenced || due_ns == NEVER_NS)
        return;
    due_ns = MAX(due_ns, run->world.now_ns);
    if (!run->poll.armed || due_ns < run->poll.due_ns)
        world_schedule(&run->world, &run->poll, due_ns);
}

static void host_wake(struct disk_host *host)
{
    struct run *run = CONTAINER_OF(host, struct run, host);
    poll_by(run, run->world.now_ns + RANDOM_PICK(&run->world, 0, 0, 100 * MICROSECOND_NS));
}

static void poll_disk(struct event *event)
{
    struct run *run = CONTAINER_OF(event, struct run, poll);
    if (!run->is_fenced) {
        model_store_land_orphans(&run->base);
        model_store_land_orphans(&run->spill);
        run->is_fenced = true;
    }
    run->poll_count = run->polled_ns == run->world.now_ns ? run->poll_count + 1 : 0;
    run->polled_ns = run->world.now_ns;
    REQUIRE(&run->world, run->poll_count < MAX_POLLS_AT_ONE_TIME, "the disk spins");
    poll_by(run, disk_poll(run->disk));
}

static void before_arena_store(struct disk_host *host)
{
    struct run *run = CONTAINER_OF(host, struct run, host);
    if (run->arena_writes_to_live && !--run->arena_writes_to_live)
        longjmp(run->death, 1);
}

/* A model store cannot be left in the middle of a completion. So the event runs on, and the map is then put back. */
static void before_map_store(void *context)
{
    struct run *run = context;
    if (!run->map_writes_to_live || --run->map_writes_to_live || run->map_at_death)
        return;
    size_t length = overlay_map_bytes(run->size_bytes);
    run->map_at_death = allocate(length);
    REQUIRE(&run->world, pread(run->map_fd, run->map_at_death, length, 0) == (ssize_t)length, "cannot read the map");
}

static void before_heap_store(void *context)
{
    struct run *run = context;
    if (!run->heap_writes_to_live || --run->heap_writes_to_live)
        return;
    reached.deaths_in_heap++;
    longjmp(run->death, 1);
}

static struct event *event_of(struct run *run, struct loop_task *task)
{
    struct posting *posting = &run->postings[run->postings->task && run->postings->task != task];
    posting->task = task;
    return &posting->event;
}

static void post(void *context, struct loop_task *task)
{
    struct run *run = context;
    world_schedule(&run->world, event_of(run, task), run->world.now_ns);
}

static void cancel(void *context, struct loop_task *task)
{
    struct run *run = context;
    world_schedule(&run->world, event_of(run, task), NEVER_NS);
}

static void run_posted(struct event *event)
{
    struct loop_task *task = CONTAINER_OF(event, struct posting, event)->task;
    task->run(task);
}

/* The base has two pages of every three in RAM, as the source of a clone might. */
static bool peek_at_base(const struct store *store, uint64_t offset, uint32_t length, void *to)
{
    const struct run *run = CONTAINER_OF(store, struct run, base_layer.store);
    if (offset / FRAME_BYTES % 3 == 0)
        return false;
    memcpy(to, run->base.medium.visible + offset, length);
    reached.peeks++;
    return true;
}

/* The spill file, or a compressed store, or both. */
static struct store *open_changes(struct run *run)
{
    struct failure failure;
    struct store *store = run->spills ? fault_layer_open(&run->spill_layer) : NULL;
    if (!run->compression)
        return store;
    const struct compress_config config = {
        .compression = run->compression,
        .heap_fd = run->heap_fd,
        .size_bytes = run->size_bytes,
        .spill = store,
        .gauge = &run->gauge,
        .post = post,
        .cancel = cancel,
        .before_heap_store = before_heap_store,
        .context = run,
    };
    compress_gauge_init(&run->gauge, run->heap_fd);
    REQUIRE(&run->world, compress_open(&config, &store, &failure) == 0, "%s", failure.text);
    return store;
}

static void start_worker(struct run *run)
{
    struct failure failure;
    const struct overlay_config overlay = {
        .base = fault_layer_open(&run->base_layer),
        .spill = open_changes(run),
        .map_fd = run->map_fd,
        .size_bytes = run->size_bytes,
        .post = post,
        .cancel = cancel,
        .before_map_store = before_map_store,
        .context = run,
    };
    run->peeking_ops = *overlay.base->ops;
    run->peeking_ops.peek = run->peeks ? peek_at_base : NULL;
    overlay.base->ops = &run->peeking_ops;
    REQUIRE(&run->world, overlay_open(&overlay, &run->overlay, &failure) == 0, "%s", failure.text);
    run->budget = budget_create(run->memory_bytes, 1);
    const struct disk_config config = {
        .host = &run->host,
        .budget = run->budget,
        .arena_fd = run->arena_fd,
        .policy = disk_policy_for((struct disk_mode){
            .has_store = true, .spills = run->spills, .compresses = run->compression, .overlay = true}),
        .gauge = run->compression ? &run->gauge : NULL,
        .memory_bytes = run->memory_bytes,
        .pageout = run->pageout,
        .stores = {run->overlay},
        .store_count = 1,
        .delay_ns = SECOND_NS,
        .store_timeout_ns = STORE_TIMEOUT_NS,
    };
    run->is_fenced = false;
    REQUIRE(&run->world, disk_open(&config, &run->disk, &failure) == 0, "%s", failure.text);
    world_schedule(&run->world, &run->poll, run->world.now_ns + random_scale(&run->world, 20 * MILLISECOND_NS));
}

static void end_worker(struct run *run)
{
    struct arena arena = *cache_arena(disk_cache(run->disk));
    fault_layer_let_go(&run->base_layer);
    fault_layer_let_go(&run->spill_layer);
    model_store_orphan(&run->base, &arena);
    model_store_orphan(&run->spill, &arena);
    store_close(run->overlay);
    run->postings[0].task = run->postings[1].task = NULL;
    disk_close(run->disk);
    budget_destroy(run->budget);
    world_schedule(&run->world, &run->poll, NEVER_NS);
    for (struct client *client = run->clients; client < run->clients + CLIENTS; client++)
        if (client->is_busy)
            give_up(client);
}

static void replace_worker(struct run *run)
{
    world_trace(&run->world, "the worker dies");
    reached.deaths++;
    reached.deaths_in_reset += count_resets(run) & 1;
    end_worker(run);
    if (run->map_at_death) {
        size_t length = overlay_map_bytes(run->size_bytes);
        REQUIRE(&run->world, pwrite(run->map_fd, run->map_at_death, length, 0) == (ssize_t)length, "cannot write");
        free(run->map_at_death);
        run->map_at_death = NULL;
        reached.deaths_in_map++;
    }
    run->map_writes_to_live = run->heap_writes_to_live = 0;
    run->arena_writes_to_live = random_chance(&run->world, 20) ? random_scale(&run->world, 300) : 0;
    start_worker(run);
}

/* ---- A run ---- */

static void make_trouble(struct run *run)
{
    struct world *world = &run->world;
    struct fault_layer *layer = run->spills && random_chance(world, 70) ? &run->spill_layer : &run->base_layer;
    uint64_t until_ns = world->now_ns + random_scale(world, 3 * STORE_TIMEOUT_NS);
    if (random_chance(world, 20)) {
        layer->hung_until_ns = MAX(layer->hung_until_ns, until_ns);
        return;
    }
    layer->fault = (struct store_fault){.until_ns = until_ns};
    layer->fault.ops = (unsigned)RANDOM_PICK(world, 1U << STORE_FLUSH, 1U << STORE_WRITE, 1U << STORE_READ, ~0U);
    layer->fault.percent = (unsigned)RANDOM_PICK(world, 20, 100);
    layer->fault.error = random_chance(world, 30) && layer == &run->spill_layer ? -ENOSPC : -EIO;
}

static void act(struct event *event)
{
    struct run *run = CONTAINER_OF(event, struct run, action);
    struct world *world = &run->world;
    if (--run->actions_left)
        world_schedule(world, event, world->now_ns + random_scale(world, 200 * MILLISECOND_NS));
    struct client *client = &run->clients[random_below(world, CLIENTS)];
    uint64_t choice = random_below(world, 100);
    if (choice < (count_resets(run) & 1 ? 20 : 2))
        run->arena_writes_to_live = random_scale(world, 300);
    else if (choice >= 98)
        run->map_writes_to_live = random_scale(world, 30);
    else if (choice < 5 && run->compression)
        run->heap_writes_to_live = random_scale(world, 30);
    else if (choice >= 95 && run->has_faults)
        make_trouble(run);
    else if (!client->is_busy)
        ask_something(run, client);
}

/* Frames that were compressed since the last poll are in RAM twice. One turn of the store does at most eight units. */
static void check_budget(struct run *run)
{
    uint64_t bytes = (uint64_t)cache_used_frames(disk_cache(run->disk)) * FRAME_BYTES + run->gauge.held_bytes;
    REQUIRE(&run->world, bytes <= run->memory_bytes + 8 * COMPRESS_UNIT_BYTES, "the disk holds %" PRIu64, bytes);
}

/* Returns false if nothing is due by then. */
static bool step(struct run *run, uint64_t limit_ns)
{
    if (setjmp(run->death)) {
        replace_worker(run);
        return true;
    }
    struct event *event = world_advance(&run->world, limit_ns);
    if (!event)
        return false;
    event->run(event);
    if (run->map_at_death)
        replace_worker(run);
    if (run->compression)
        check_budget(run);
    const char *broken = random_chance(&run->world, 3) ? disk_check(run->disk) : NULL;
    REQUIRE(&run->world, !broken, "a rule is broken: %s", broken);
    return true;
}

static void await_clients(struct run *run)
{
    uint64_t limit_ns = run->world.now_ns + 600 * SECOND_NS;
    for (const struct client *client = run->clients; client < run->clients + CLIENTS; client++)
        while (client->is_busy)
            REQUIRE(&run->world, step(run, limit_ns), "client %td waits for ever", client - run->clients);
}

static void perform(struct run *run, enum disk_op op, uint64_t length)
{
    if (op == DISK_RESET)
        reset(run->clients);
    else
        submit(run->clients, op, 0, length);
    await_clients(run);
}

/* Once the stores are well, all of the disk must read right, and a reset must leave nothing behind. */
static void settle(struct run *run)
{
    await_clients(run);
    uint64_t healthy_ns = MAX(fault_layer_healthy_ns(&run->base_layer), fault_layer_healthy_ns(&run->spill_layer));
    uint64_t limit_ns = MAX(healthy_ns, run->world.now_ns) + 30 * SECOND_NS;
    while (step(run, limit_ns))
        continue;
    run->world.now_ns = limit_ns;
    run->has_faults = false;
    run->arena_writes_to_live = run->map_writes_to_live = run->heap_writes_to_live = 0;
    perform(run, DISK_READ, run->size_bytes);
    reached.spilled_bytes += store_get_status(run->overlay).own_bytes;
    perform(run, DISK_RESET, 0);
    REQUIRE(&run->world, own_bytes(run) == 0, "a reset leaves %" PRIu64 " bytes", own_bytes(run));
    REQUIRE(&run->world, run->gauge.held_bytes + run->gauge.spilled_bytes == 0, "a reset leaves compressed data");
    perform(run, DISK_READ, run->size_bytes);
    uint64_t room_bytes = run->spills ? run->size_bytes : disk_room_for_changes(run->size_bytes, run->memory_bytes);
    if (run->compression && !run->spills)
        room_bytes = disk_room_for_compressed(run->memory_bytes) / 8 * 7;
    /* Random requests seldom zero a whole chunk of the map, which then has no table. */
    perform(run, DISK_ZERO, run->size_bytes);
    perform(run, DISK_WRITE, MIN(room_bytes, run->size_bytes) / 2);
    perform(run, DISK_READ, run->size_bytes);
    uint64_t flushes = run->spill_layer.traffic.submitted[STORE_FLUSH];
    perform(run, DISK_WRITE, MIN(room_bytes, run->size_bytes));
    REQUIRE(&run->world, !run->clients->request.error, "the overlay holds less than it promises");
    bool has_evicted = run->spills && run->size_bytes > run->memory_bytes * (run->compression ? 2 : 1);
    REQUIRE(&run->world, !has_evicted || run->spill_layer.traffic.submitted[STORE_FLUSH] > flushes,
            "a changed page has left memory, but the spill file was not flushed");
    const uint64_t *sent = run->base_layer.traffic.submitted;
    REQUIRE(&run->world, !(sent[STORE_WRITE] + sent[STORE_ZERO] + sent[STORE_TRIM] + sent[STORE_FLUSH]),
            "the base was sent a change");
}

static void add_store(struct run *run, struct model_store *model, struct fault_layer *layer, const char *name)
{
    struct store_settings settings = {.size_bytes = run->size_bytes, .starts_blank = model == &run->spill};
    if (run->compression && model == &run->spill)
        settings.size_bytes = compress_spill_bytes(run->size_bytes);
    settings.trim_effect = RANDOM_PICK(&run->world, TRIM_ZEROES, TRIM_KEEPS, TRIM_SCRAMBLES);
    settings_choose_abilities(&settings, &run->world);
    if (run->compression && model == &run->spill)
        settings.max_io_bytes = STORE_USUAL_MAX_IO_BYTES;
    model_store_init(model, &run->world, &settings, name);
    fault_layer_init(layer, &run->world, &model->store, 0);
}

static void set_up(struct run *run)
{
    struct world *world = &run->world;
    struct failure failure;
    run->host = (struct disk_host){.now_ns = host_now_ns, .wake = host_wake, .before_arena_store = before_arena_store};
    run->poll.run = poll_disk;
    run->postings[0].event.run = run->postings[1].event.run = run_posted;
    run->action.run = act;
    run->size_bytes = random_between(world, 32 * KIB, run->compression ? 1200 * KIB : 400 * KIB);
    run->size_bytes = round_up(run->size_bytes, RANDOM_PICK(world, 1, 512, 4096));
    run->memory_bytes = RANDOM_PICK(world, 0, 0, 96 * KIB, round_up(run->size_bytes, FRAME_BYTES));
    run->memory_bytes = MAX(run->memory_bytes, DISK_MIN_MEMORY_BYTES);
    /* These are below the least that a user may give, so that little data fills them. */
    if (run->compression)
        run->memory_bytes = RANDOM_PICK(world, 384 * KIB, 384 * KIB, 512 * KIB, memory_for_all(run));
    run->spills = random_chance(world, 60);
    run->peeks = random_chance(world, 30);
    run->has_faults = random_chance(world, 60);
    run->pageout = RANDOM_PICK(world, PAGEOUT_S3_FIFO, PAGEOUT_S3_FIFO, PAGEOUT_ONE_PASS, PAGEOUT_SECOND_LAP);
    world_trace(world, "%" PRIu64 " bytes in %" PRIu64 "; spills %d", run->size_bytes, run->memory_bytes, run->spills);
    add_store(run, &run->base, &run->base_layer, "base");
    add_store(run, &run->spill, &run->spill_layer, "spill");
    run->arena_fd = disk_create_arena("overlay", run->size_bytes, run->memory_bytes, &failure);
    run->map_fd = overlay_create_map(run->size_bytes, &failure);
    run->heap_fd = compress_create_heap(run->memory_bytes, &failure);
    REQUIRE(world, run->arena_fd >= 0 && run->map_fd >= 0 && run->heap_fd >= 0, "%s", failure.text);
    for (struct client *client = run->clients; client < run->clients + CLIENTS; client++)
        client->run = run;
}

static struct model model_of_base(const struct run *run)
{
    const uint8_t *base = run->base.medium.visible;
    return (struct model){duplicate(base, run->size_bytes), duplicate(base, run->size_bytes),
                          allocate(run->size_bytes)};
}

static void model_free(struct model *model)
{
    free(model->bytes);
    free(model->other);
    free(model->is_unknown);
}

static void run_seed(const struct seed_runs *runs, uint64_t seed, bool compresses)
{
    struct run *run = allocate(sizeof *run);
    seed_runs_init_world(runs, &run->world, seed);
    if (compresses)
        run->compression = RANDOM_PICK(&run->world, COMPRESSION_LZ4, COMPRESSION_LZ4, COMPRESSION_ZSTD);
    set_up(run);
    run->now = model_of_base(run);
    run->before_reset = model_of_base(run);
    start_worker(run);
    run->actions_left = ACTIONS;
    world_schedule(&run->world, &run->action, run->world.now_ns);
    while (run->actions_left)
        step(run, NEVER_NS);
    settle(run);

    end_worker(run);
    model_store_land_orphans(&run->base);
    model_store_land_orphans(&run->spill);
    fault_layer_destroy(&run->base_layer);
    fault_layer_destroy(&run->spill_layer);
    model_store_destroy(&run->base);
    model_store_destroy(&run->spill);
    model_free(&run->now);
    model_free(&run->before_reset);
    close(run->arena_fd);
    close(run->map_fd);
    close(run->heap_fd);
    free(run);
}

int main(int argc, char **argv)
{
    bool compresses = argc > 1 && strcmp(argv[1], "--compress") == 0;
    struct seed_runs runs = seed_runs_begin(argc, argv, compresses);
    for (uint64_t seed = runs.first; seed < runs.first + runs.count; seed++)
        run_seed(&runs, seed, compresses);
    printf("%" PRIu64 " resets; %" PRIu64 " deaths, %" PRIu64 " in a reset and %" PRIu64 " in the map; %" PRIu64
           " refusals; %" PRIu64 " bytes spilled; %" PRIu64 " peeks\n",
           reached.resets, reached.deaths, reached.deaths_in_reset, reached.deaths_in_map, reached.refusals,
           reached.spilled_bytes, reached.peeks);
    bool reached_all = reached.deaths_in_reset && reached.deaths_in_map && reached.refusals && reached.spilled_bytes &&
                       reached.peeks && (reached.deaths_in_heap || !compresses);
    return runs.count < 50 || reached_all ? EXIT_SUCCESS : EXIT_FAILURE;
}
