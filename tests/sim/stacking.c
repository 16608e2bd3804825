#include "stacking.h"

#include "host.h"
#include "store/overlay/overlay.h"

#include <inttypes.h>
#include <unistd.h>

/* ---- The read cache ---- */

static struct host *host_of_cache(struct read_cache_host *hooks)
{
    return CONTAINER_OF(hooks, struct host, stack.cache_host);
}

static uint64_t cache_now_ns(struct read_cache_host *hooks)
{
    return host_of_cache(hooks)->world->now_ns;
}

static void cache_poll_at(struct read_cache_host *hooks, uint64_t due_ns)
{
    world_schedule(host_of_cache(hooks)->world, &host_of_cache(hooks)->stack.cache_poll, due_ns);
}

static void cache_health_changed(struct read_cache_host *hooks, int error)
{
    struct host *host = host_of_cache(hooks);
    world_trace(host->world, "the read cache of %s reports health %d", host->name, error);
}

static void poll_cache(struct event *event)
{
    read_cache_poll(CONTAINER_OF(event, struct stacking, cache_poll)->cache);
}

static void open_cache(struct host *host)
{
    struct stacking *stack = &host->stack;
    const struct read_cache_config config = {
        .host = &stack->cache_host,
        .index_fd = stack->index_fd,
        .name = "cache",
        .ssd = fault_layer_open(stack->fast[FAST_READ_CACHE]),
        .timeout_ns = host->settings.stack.cache_timeout_ns,
    };
    REQUIRE(host->world, read_cache_open(&config, &stack->cache) == 0, "the read cache does not open");
    for (unsigned i = 0; i < stack->top_count; i++)
        stack->tops[i] = read_cache_layer(stack->cache, i, stack->tops[i]);
}

/* ---- The running write log ---- */

static struct host *host_of_log(struct write_log_host *hooks)
{
    return CONTAINER_OF(hooks, struct host, stack.log_host);
}

static uint64_t log_now_ns(struct write_log_host *hooks)
{
    return host_of_log(hooks)->world->now_ns;
}

static void log_wake(struct write_log_host *hooks)
{
    world_schedule(host_of_log(hooks)->world, &host_of_log(hooks)->stack.log_poll, 0);
}

static void log_health_changed(struct write_log_host *hooks, const struct store *member, int error)
{
    struct host *host = host_of_log(hooks);
    world_trace(host->world, "the log reports health %d of %s", error, member->name);
    REQUIRE(host->world, !error || host_has_had_trouble(host), "the log blames %s, which never failed", member->name);
}

static void log_failed(struct write_log_host *hooks, int error)
{
    struct host *host = host_of_log(hooks);
    world_trace(host->world, "the log of %s is given up (%d)", host->name, error);
    const struct fault_layer *ssd = host->stack.fast[FAST_WRITE_LOG];
    REQUIRE(host->world, ssd->trouble_ended_ns || ssd->pressed_until_ns, "a log that never failed is given up");
    host->world->tally.failed_logs += !host->stack.has_log_failed;
    host->stack.has_log_failed = true;
    host->stack.log_failed_ns = host->world->now_ns;
}

static int clear_marks(struct write_log_host *hooks)
{
    struct host *host = host_of_log(hooks);
    world_trace(host->world, "the marks of %s are cleared", host->name);
    host->stack.marked_run = 0;
    host_check_durable(host, 0, host->size_bytes);
    return 0;
}

/* The poll keeps the requests that it ends in a local list, which a death in the middle would leak. */
static void poll_log(struct event *event)
{
    struct host *host = CONTAINER_OF(event, struct host, stack.log_poll);
    uint64_t writes_to_live = host->worker->arena_writes_to_live;
    host->worker->arena_writes_to_live = 0;
    uint64_t due_ns = write_log_poll(host->stack.log);
    host->worker->arena_writes_to_live = writes_to_live;
    if (!event->armed)
        world_schedule(host->world, event, due_ns);
}

static struct write_log_tuning tuning_of(const struct host *host)
{
    return (struct write_log_tuning){host->settings.delay_ns, host->settings.store_timeout_ns, host->settings.max_rate};
}

static void open_log(struct host *host)
{
    struct stacking *stack = &host->stack;
    struct failure failure;
    const struct write_log_config config = {
        .host = &stack->log_host,
        .buffer_fd = stack->buffer_fd,
        .name = "log",
        .log = fault_layer_open(stack->fast[FAST_WRITE_LOG]),
        .tuning = tuning_of(host),
    };
    REQUIRE(host->world, write_log_open(&config, &stack->log, &failure) == 0, "%s", failure.text);
    for (unsigned i = 0; i < stack->top_count; i++)
        stack->tops[i] = write_log_attach(stack->log, i, stack->tops[i]);
}

/* ---- The write log between two runs ---- */

struct log_start {
    struct store_waiter waiter;
    struct host *host;
    uint64_t events_to_live; /* 0 spares it */
    bool is_waiting, was_cut;
};

static int await_stores(struct store_waiter *waiter)
{
    struct log_start *start = CONTAINER_OF(waiter, struct log_start, waiter);
    struct world *world = start->host->world;
    for (start->is_waiting = true; start->is_waiting;) {
        if (start->events_to_live && !--start->events_to_live) {
            world_trace(world, "the start is interrupted");
            start->was_cut = true;
            host_close(start->host);
            host_end_io(start->host, random_chance(world, 80));
            return -EINTR;
        }
        struct event *event = world_advance(world, NEVER_NS);
        REQUIRE(world, event, "a start waits for nothing");
        event->run(event);
    }
    return 0;
}

static void stop_waiting(struct store_waiter *waiter)
{
    CONTAINER_OF(waiter, struct log_start, waiter)->is_waiting = false;
}

enum log_task { LOG_REPLAY, LOG_BEGIN };

/* Nothing else runs on the machine meanwhile. Returns -EINTR if the task was interrupted, or if a store failed it. */
static int attempt(struct host *host, enum log_task task, struct failure *failure)
{
    struct world *world = host->world;
    struct stacking *stack = &host->stack;
    struct log_start start = {.waiter = {await_stores, stop_waiting}, .host = host};
    if (random_chance(world, host->recovery_cut_percent / 2))
        start.events_to_live = random_between(world, 1, 60);
    struct store *members[SIM_MAX_STORES];
    for (unsigned i = 0; i < host->settings.store_count; i++)
        members[i] = fault_layer_open(&host->layers[i]);
    const struct write_log_stores stores = {&start.waiter, fault_layer_open(stack->fast[FAST_WRITE_LOG]), members,
                                            host->settings.store_count, host->name};
    const struct write_log_permission permission = {.needed_run = stack->marked_run};
    struct write_log_report report = {0};
    uint64_t store_errors = world->tally.store_errors;

    struct event_queue others = TAILQ_HEAD_INITIALIZER(others);
    TAILQ_CONCAT(&others, &world->events, link);
    int result = task == LOG_BEGIN
                     ? write_log_begin(&stores, ++stack->last_run, host->settings.stack.buffer_bytes, failure)
                     : write_log_replay(&stores, permission, &report, failure);
    TAILQ_CONCAT(&world->events, &others, link);
    world_trace(world, "task %d of the log: %s", task, result < 0 ? failure->text : "done");
    world->tally.log_replays += !result && report.replayed;
    bool has_failed = result < 0 && store_errors != world->tally.store_errors;
    world->now_ns += has_failed ? SECOND_NS : 0;
    return start.was_cut || has_failed ? -EINTR : result;
}

void stacking_replay(struct host *host)
{
    struct stacking *stack = &host->stack;
    struct failure failure;
    if (!stack->fast[FAST_WRITE_LOG])
        return;
    bool was_wiped = false;
    for (int error; (error = attempt(host, LOG_REPLAY, &failure));) {
        if (error == -EINTR)
            continue;
        REQUIRE(host->world, error == -ESTALE && stack->has_log_failed && !stack->marked_run && !was_wiped,
                "a log that only crashes have touched is refused: %s", failure.text);
        /* The user does as the refusal says, and wipes a log that was given up. */
        medium_erase(&stack->fast[FAST_WRITE_LOG]->model->medium);
        was_wiped = true;
    }
    stack->marked_run = 0;
    stack->has_log_failed = false;
}

static void begin_log(struct host *host)
{
    struct stacking *stack = &host->stack;
    struct failure failure;
    while ((stack->buffer_fd = attempt(host, LOG_BEGIN, &failure)) == -EINTR)
        stacking_replay(host);
    REQUIRE(host->world, stack->buffer_fd >= 0, "%s", failure.text);
    stack->marked_run = stack->last_run;
}

/* ---- The compressed store and the overlay ---- */

static void run_posted(struct event *event)
{
    struct loop_task *task = CONTAINER_OF(event, struct posted_task, event)->task;
    task->run(task);
}

static void post(void *context, struct loop_task *task)
{
    struct posted_task *posted = context;
    posted->task = task;
    if (!posted->event.armed)
        world_schedule(posted->host->world, &posted->event, 0);
}

static void cancel(void *context, struct loop_task *task)
{
    (void)task;
    struct posted_task *posted = context;
    world_schedule(posted->host->world, &posted->event, NEVER_NS);
}

/* A write to the heap counts towards the worker's death as one to the arena does. */
static void before_heap_store(void *context)
{
    struct host *host = ((struct posted_task *)context)->host;
    host->heap_steps++;
    host->hooks.before_arena_store(&host->hooks);
}

static struct store *open_spill(struct stacking *stack)
{
    return stack->fast[FAST_SPILL] ? fault_layer_open(stack->fast[FAST_SPILL]) : NULL;
}

static void open_compressed(struct host *host)
{
    struct stacking *stack = &host->stack;
    struct failure failure;
    compress_gauge_init(&stack->gauge, stack->heap_fd);
    const struct compress_config config = {
        .compression = host->settings.stack.compression,
        .heap_fd = stack->heap_fd,
        .size_bytes = host->size_bytes,
        .spill = open_spill(stack),
        .gauge = &stack->gauge,
        .post = post,
        .cancel = cancel,
        .before_heap_store = before_heap_store,
        .context = &stack->compress_task,
    };
    REQUIRE(host->world, compress_open(&config, &stack->compressed, &failure) == 0, "%s", failure.text);
}

void stacking_grow(struct host *host)
{
    struct fault_layer *spill = host->stack.fast[FAST_SPILL];
    if (!host->stack.compressed)
        return;
    if (spill) {
        model_store_grow(spill->model, compress_spill_bytes(host->size_bytes) - spill->store.size_bytes);
        spill->store.size_bytes = spill->below->size_bytes;
    }
    REQUIRE(host->world, store_try_grow(host->stack.compressed, host->size_bytes) == 0, "the heap does not grow");
}

static void open_overlay(struct host *host)
{
    struct stacking *stack = &host->stack;
    struct failure failure;
    const struct overlay_config config = {
        .base = stack->tops[0],
        .spill = stack->compressed ?: open_spill(stack),
        .map_fd = stack->map_fd,
        .size_bytes = host->size_bytes,
        .post = post,
        .cancel = cancel,
        .context = &stack->overlay_task,
    };
    REQUIRE(host->world, overlay_open(&config, &stack->tops[0], &failure) == 0, "%s", failure.text);
}

/* ---- The whole stack ---- */

void stacking_init(struct host *host)
{
    host->stack = (struct stacking){
        .index_fd = -1,
        .buffer_fd = -1,
        .map_fd = -1,
        .heap_fd = -1,
        .cache_host = {cache_now_ns, cache_poll_at, cache_health_changed},
        .log_host = {log_now_ns, log_wake, log_health_changed, log_failed, clear_marks},
        .cache_poll.run = poll_cache,
        .log_poll.run = poll_log,
        .overlay_task = {.event.run = run_posted, .host = host},
        .compress_task = {.event.run = run_posted, .host = host},
    };
}

void stacking_start(struct host *host)
{
    struct stacking *stack = &host->stack;
    const struct stack_settings *settings = &host->settings.stack;
    struct failure failure;
    if (stack->fast[FAST_WRITE_LOG])
        begin_log(host);
    if (stack->fast[FAST_READ_CACHE]) {
        stack->index_fd = read_cache_create_index(settings->fast[FAST_READ_CACHE].size_bytes, settings->segment_pages,
                                                  random_below(host->world, INT64_MAX));
        REQUIRE(host->world, stack->index_fd >= 0, "cannot create the read cache's index");
    }
    if (stack->fast[FAST_SPILL])
        medium_erase(&stack->fast[FAST_SPILL]->model->medium);
    if (settings->compression) {
        stack->heap_fd = compress_create_heap(host->memory_bytes, &failure);
        REQUIRE(host->world, stack->heap_fd >= 0, "%s", failure.text);
    }
    if (settings->is_overlay) {
        stack->map_fd = overlay_create_map(host->size_bytes, &failure);
        REQUIRE(host->world, stack->map_fd >= 0, "%s", failure.text);
    }
}

void stacking_end(struct host *host)
{
    int *fds[] = {&host->stack.index_fd, &host->stack.buffer_fd, &host->stack.map_fd, &host->stack.heap_fd};
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        if (*fds[i] >= 0)
            close(*fds[i]);
        *fds[i] = -1;
    }
}

void stacking_open(struct host *host)
{
    struct stacking *stack = &host->stack;
    if (host->settings.stack.compression)
        open_compressed(host);
    stack->top_count = host->settings.store_count;
    for (unsigned i = 0; i < stack->top_count; i++)
        stack->tops[i] = fault_layer_open(&host->layers[i]);
    if (stack->fast[FAST_READ_CACHE])
        open_cache(host);
    if (host->settings.stack.is_overlay)
        open_overlay(host);
    if (stack->fast[FAST_WRITE_LOG])
        open_log(host);
    if (stack->compressed && !stack->top_count)
        stack->tops[stack->top_count++] = stack->compressed;
}

void stacking_retune(struct host *host)
{
    if (host->stack.log)
        write_log_retune(host->stack.log, tuning_of(host));
    if (host->stack.compressed)
        compress_review_limit(&host->stack.gauge);
}

void stacking_pass_fence(struct host *host)
{
    for (unsigned i = 0; i < host->stack.top_count; i++)
        REQUIRE(host->world, store_fence(host->stack.tops[i]), "a fence of disk %s does not pass", host->name);
}

static void note_status(struct host *host)
{
    struct stacking *stack = &host->stack;
    const struct store *store = stack->top_count ? stack->tops[0] : NULL;
    for (struct store_status status; store; store = status.below_count ? status.below[0] : NULL) {
        status = store_get_status(store);
        REQUIRE(host->world, status.tier.used_bytes <= status.tier.capacity_bytes, "a tier holds more than it can");
        if (status.tier.role && !strcmp(status.tier.role, "read_cache"))
            host->world->tally.cache_hit_bytes += status.tier.hit_bytes;
    }
    if (!stack->compressed)
        return;
    REQUIRE(host->world, !stack->gauge.checksum_errors, "a compressed record of disk %s is damaged", host->name);
    host->world->tally.compressed_bytes += stack->gauge.data_bytes;
    host->world->tally.spilled_record_bytes += stack->gauge.spilled_bytes;
}

void stacking_close(struct host *host)
{
    struct stacking *stack = &host->stack;
    note_status(host);
    /* The worker may have died while it opened the compressed store, which then has nothing above it. */
    if (stack->compressed && !stack->top_count)
        store_close(stack->compressed);
    for (unsigned i = 0; i < stack->top_count; i++)
        store_close(stack->tops[i]);
    write_log_close(stack->log);
    if (stack->cache)
        read_cache_close(stack->cache);
    stack->top_count = 0;
    stack->compressed = NULL;
    stack->log = NULL;
    stack->cache = NULL;
    world_schedule(host->world, &stack->log_poll, NEVER_NS);
    world_schedule(host->world, &stack->cache_poll, NEVER_NS);
}
