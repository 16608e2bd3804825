/*
 * Each operation goes through these states, one event at a time. A hang stops it before each step.
 *
 *   HELD --(not slow, and room in the log)--> SENT --(the store below is done)--> ENDING --> the caller's `done`
 *     `------------(it fails outright, or it is a flush that ends in the log)-------^
 */
#include "fault_layer.h"

#include <stdio.h>
#include <stdlib.h>

/* How long the layer takes over an operation that it does not send down, unless a model below suggests a time. */
#define OWN_LATENCY_NS (10 * MICROSECOND_NS)

enum passage_state { HELD, SENT, ENDING };

/* One operation on its way through the layer. */
struct passage {
    struct traffic_entry entry;
    struct event event;
    struct fault_layer *layer;
    enum passage_state state;
    struct store_io down;
    struct iovec part; /* the bytes of a failing write that do go down */
    int error;
    uint64_t submitted_ns;
    bool was_pressed; /* it has been kept waiting on purpose */
    bool awaits_room;

    /* For a flush, as things stood at its submission. */
    uint64_t flush_number, covers_through, barrier;
    bool barrier_is_inexact; /* some change had ended below, but not yet for the caller */
};

struct log_record {
    uint64_t number, offset, length;
    uint8_t *bytes;
    TAILQ_ENTRY(log_record) link;
};

static struct fault_layer *layer_of(const struct store *store)
{
    return CONTAINER_OF(store, struct fault_layer, store);
}

static struct passage *passage_of(const struct traffic_entry *entry)
{
    return CONTAINER_OF(entry, struct passage, entry);
}

static struct traffic_entry *oldest_entry(const struct fault_layer *layer)
{
    return TAILQ_FIRST(&layer->traffic.in_flight);
}

static void note_trouble(struct fault_layer *layer, uint64_t began_ns, uint64_t ended_ns)
{
    if (!layer->trouble_ended_ns || began_ns > layer->trouble_ended_ns + TROUBLE_GAP_NS)
        layer->trouble_began_ns = began_ns;
    layer->trouble_ended_ns = MAX(layer->trouble_ended_ns, ended_ns);
}

/* ---- The log ---- */

static void log_change(struct fault_layer *layer, struct passage *passage)
{
    const struct store_io *io = &passage->entry.asked;
    layer->last_change++;
    if (!layer->log_room_bytes || io->op != STORE_WRITE || passage->error) {
        layer->last_unlogged = layer->last_change;
        return;
    }
    struct log_record *record = allocate(sizeof *record);
    *record = (struct log_record){layer->last_change, io->offset, io->length, .bytes = passage->entry.bytes};
    passage->entry.bytes = NULL;
    TAILQ_INSERT_TAIL(&layer->log, record, link);
    layer->log_bytes += record->length;
}

static void note_drained(struct fault_layer *layer, uint64_t through)
{
    layer->drained_through = MAX(layer->drained_through, through);
    for (struct log_record *record = TAILQ_FIRST(&layer->log), *next; record && record->number <= through;
         record = next) {
        next = TAILQ_NEXT(record, link);
        TAILQ_REMOVE(&layer->log, record, link);
        layer->log_bytes -= record->length;
        free(record->bytes);
        free(record);
    }
}

static bool log_is_full(const struct fault_layer *layer)
{
    return layer->log_room_bytes && layer->log_bytes >= layer->log_room_bytes;
}

static bool ends_in_log(const struct fault_layer *layer, const struct store_io *io)
{
    return io->op == STORE_FLUSH && !io->drain && layer->log_room_bytes &&
           layer->last_unlogged <= layer->drained_through;
}

static void room_was_made(struct store_io *io)
{
    struct fault_layer *layer = CONTAINER_OF(io, struct fault_layer, room_flush);
    traffic_require(&layer->traffic, io, !io->error, "failed below a log");
    layer->is_making_room = false;
    note_drained(layer, layer->room_flush_through);
    for (struct traffic_entry *entry = oldest_entry(layer); entry; entry = TAILQ_NEXT(entry, link)) {
        if (passage_of(entry)->awaits_room)
            world_schedule(layer->world, &passage_of(entry)->event, layer->world->now_ns);
        passage_of(entry)->awaits_room = false;
    }
}

static void make_room(struct event *event)
{
    struct fault_layer *layer = CONTAINER_OF(event, struct fault_layer, make_room);
    layer->room_flush = (struct store_io){.op = STORE_FLUSH, .drain = true, .done = room_was_made};
    layer->room_flush_through = layer->last_change;
    store_submit(layer->below, &layer->room_flush);
}

void fault_layer_replay(const struct fault_layer *layer, uint64_t offset, uint64_t length, uint8_t *bytes)
{
    for (const struct log_record *record = TAILQ_FIRST(&layer->log); record && record->number <= layer->flushed_through;
         record = TAILQ_NEXT(record, link)) {
        uint64_t start = MAX(offset, record->offset), end = MIN(offset + length, record->offset + record->length);
        if (start < end)
            memcpy(bytes + (start - offset), record->bytes + (start - record->offset), end - start);
    }
}

void fault_layer_empty_log(struct fault_layer *layer)
{
    note_drained(layer, layer->last_change);
}

bool fault_layer_log_is_complete(const struct fault_layer *layer)
{
    return layer->log_room_bytes && layer->last_unlogged <= layer->drained_through &&
           layer->last_change <= layer->flushed_through;
}

/* ---- Failures ---- */

/* Returns false if a thin store has too few free pages for the operation. */
static bool take_free_pages(struct fault_layer *layer, const struct store_io *io)
{
    if (!layer->model || layer->world->now_ns >= layer->thin_until_ns || !store_op_changes(io->op))
        return true;
    int64_t pages = model_store_pages_needed(layer->model, io);
    if (pages > (int64_t)layer->free_pages)
        return false;
    layer->free_pages -= pages;
    return true;
}

static bool is_doomed(const struct passage *passage)
{
    return passage->entry.asked.op == STORE_FLUSH && passage->flush_number <= passage->layer->doomed_flush;
}

static int choose_error(const struct passage *passage)
{
    struct fault_layer *layer = passage->layer;
    const struct store_fault *fault = &layer->fault;
    const struct store_io *io = &passage->entry.asked;
    if (layer->model && model_store_refuses(layer->model, io->op))
        return 0;
    bool is_hit = !fault->bad_bytes ||
                  (io->offset < fault->bad_offset + fault->bad_bytes && fault->bad_offset < io->offset + io->length);
    if (is_hit && layer->world->now_ns < fault->until_ns && (fault->ops & 1U << io->op) &&
        random_chance(layer->world, fault->percent))
        return fault->error;
    if (!take_free_pages(layer, io))
        return -ENOSPC;
    return is_doomed(passage) ? -EIO : 0;
}

/* Whether this is a change that has ended below, or may have, and that is about to be reported as a success. */
static bool is_unreported_change(const struct passage *passage)
{
    return passage->state == ENDING && !passage->error && store_op_changes(passage->entry.asked.op);
}

/*
 * A failed flush loses what it covers. Like a lost connection, it may also take changes that ended after it was
 * submitted, and then the next flush fails too. Nothing is lost under a log, which would have to write it all again.
 */
static void lose_changes(const struct passage *flush)
{
    struct fault_layer *layer = flush->layer;
    if (!layer->model || layer->log_room_bytes)
        return;
    if (!flush->barrier_is_inexact && (is_doomed(flush) || random_chance(layer->world, 70))) {
        layer->doomed_flush = MAX(layer->doomed_flush, flush->flush_number);
        model_store_lose(layer->model, flush->barrier);
        return;
    }
    layer->doomed_flush = layer->traffic.submitted[STORE_FLUSH] + 1;
    model_store_lose(layer->model, model_store_barrier(layer->model));
    for (struct traffic_entry *entry = oldest_entry(layer); entry; entry = TAILQ_NEXT(entry, link))
        if (is_unreported_change(passage_of(entry)))
            passage_of(entry)->error = flush->error;
}

/* Cuts a failing change down to the part that takes effect all the same. Returns false if there is none. */
static bool tear(struct passage *passage)
{
    struct fault_layer *layer = passage->layer;
    struct store_io *down = &passage->down;
    uint64_t start = round_down(random_below(layer->world, down->length), layer->below->block_bytes);
    uint64_t end = random_between(layer->world, start, round_up(down->length, layer->below->block_bytes) + 1);
    end = MIN(round_down(end, layer->below->block_bytes), down->length);
    if (start == end)
        return false;
    down->offset += start;
    down->length = end - start;
    if (down->op == STORE_WRITE) {
        passage->part = (struct iovec){aligned_alloc(4 * KIB, round_up(down->length, 4 * KIB)), down->length};
        if (!passage->part.iov_base)
            abort();
        memcpy(passage->part.iov_base, passage->entry.bytes + start, down->length);
        down->segments = &passage->part;
        down->segment_count = 1;
    }
    return true;
}

/* ---- An operation's way through ---- */

static void release(struct passage *passage)
{
    world_schedule(passage->layer->world, &passage->event, NEVER_NS);
    traffic_end(&passage->layer->traffic, &passage->entry);
    free(passage->entry.bytes);
    free(passage->part.iov_base);
    free(passage);
}

static void complete(struct passage *passage)
{
    struct fault_layer *layer = passage->layer;
    struct world *world = layer->world;
    struct store_io *io = passage->entry.io;
    io->error = !passage->error && is_doomed(passage) ? -EIO : passage->error;
    io->extent = passage->down.extent;
    traffic_trace(&layer->traffic, io, "completes", io->error);
    if (io->error && io->error != -EOPNOTSUPP) {
        world->tally.store_errors++;
        note_trouble(layer, world->now_ns, world->now_ns);
    }
    for (int i = 0; io->error && io->op == STORE_READ && i < io->segment_count; i++)
        memset(io->segments[i].iov_base, 0xee, io->segments[i].iov_len);
    if (store_op_changes(io->op) && io->error != -EOPNOTSUPP)
        log_change(layer, passage);
    if (io->op == STORE_FLUSH && !io->error)
        layer->flushed_through = MAX(layer->flushed_through, passage->covers_through);
    layer->has_ended_flush |= io->op == STORE_FLUSH;
    if (passage->was_pressed)
        layer->pressed_until_ns = MAX(layer->pressed_until_ns, world->now_ns);
    world->activity++;
    release(passage);
    io->done(io); /* last, because the worker may die in it */
}

static void advance(struct event *event);

static void ended_below(struct store_io *down)
{
    struct passage *passage = CONTAINER_OF(down, struct passage, down);
    if (down->op == STORE_FLUSH && !down->error)
        note_drained(passage->layer, passage->covers_through);
    passage->error = passage->error ? passage->error : down->error;
    passage->state = ENDING;
    advance(&passage->event);
}

static void send_down(struct passage *passage)
{
    passage->state = SENT;
    store_submit(passage->layer->below, &passage->down);
}

static void dispatch(struct passage *passage)
{
    struct fault_layer *layer = passage->layer;
    const struct store_io *io = &passage->entry.asked;
    passage->error = choose_error(passage);
    if (passage->error)
        traffic_trace(&layer->traffic, io, "is made to fail", passage->error);
    if (passage->error && io->op == STORE_FLUSH)
        lose_changes(passage);
    if (passage->error ? store_op_changes(io->op) && tear(passage) : !ends_in_log(layer, io)) {
        send_down(passage);
        return;
    }
    layer->world->tally.logged_flushes += !passage->error;
    passage->state = ENDING;
    uint64_t latency_ns = layer->model ? model_store_draw_latency_ns(layer->model) : OWN_LATENCY_NS;
    world_schedule(layer->world, &passage->event, layer->world->now_ns + latency_ns);
}

/* Keeps the operation waiting on purpose, until that time at least. */
static void press(struct passage *passage, uint64_t until_ns)
{
    struct fault_layer *layer = passage->layer;
    layer->world->tally.pressed_operations += !passage->was_pressed;
    passage->was_pressed = true;
    layer->pressed_until_ns = MAX(layer->pressed_until_ns, until_ns);
    /* The caller cannot learn that a store has recovered while its next attempt is kept waiting. */
    if (layer->trouble_ended_ns && layer->world->now_ns <= layer->trouble_ended_ns + TROUBLE_GAP_NS)
        note_trouble(layer, layer->world->now_ns, until_ns);
}

static void await_room(struct passage *passage, uint64_t from_ns)
{
    struct fault_layer *layer = passage->layer;
    press(passage, from_ns);
    passage->awaits_room = true;
    layer->world->tally.full_logs += !layer->is_making_room;
    if (!layer->is_making_room)
        world_schedule(layer->world, &layer->make_room, from_ns);
    layer->is_making_room = true;
}

static void advance(struct event *event)
{
    struct passage *passage = CONTAINER_OF(event, struct passage, event);
    struct fault_layer *layer = passage->layer;
    struct world *world = layer->world;
    traffic_check_unchanged(&layer->traffic, &passage->entry);
    if (world->now_ns < layer->hung_until_ns) {
        /* A caller asks about pressure only now and then, so it cannot tell when a wait turned into a hang. */
        note_trouble(layer, passage->was_pressed ? passage->submitted_ns : world->now_ns, layer->hung_until_ns);
        uint64_t jitter_ns = layer->model ? layer->model->settings.jitter_ns : 0;
        world_schedule(world, event, layer->hung_until_ns + random_between(world, 0, jitter_ns));
    } else if (passage->state == ENDING) {
        complete(passage);
    } else if (passage->entry.asked.op == STORE_WRITE && log_is_full(layer)) {
        await_room(passage, MAX(world->now_ns, layer->slow_until_ns));
    } else if (world->now_ns < layer->slow_until_ns) {
        press(passage, layer->slow_until_ns);
        world_schedule(world, event, layer->slow_until_ns);
    } else {
        dispatch(passage);
    }
}

/* ---- The store's operations ---- */

static void submit(struct store *store, struct store_io *io)
{
    struct fault_layer *layer = layer_of(store);
    struct world *world = layer->world;
    traffic_require(&layer->traffic, io, layer->may_submit, "was submitted outside disk_poll");
    struct passage *passage = allocate(sizeof *passage);
    *passage = (struct passage){.event.run = advance, .layer = layer, .down = *io, .submitted_ns = world->now_ns};
    passage->down.done = ended_below;
    traffic_begin(&layer->traffic, &passage->entry, io);
    if (io->op == STORE_FLUSH) {
        passage->flush_number = layer->traffic.submitted[STORE_FLUSH];
        passage->covers_through = layer->last_change;
        passage->barrier = layer->model ? model_store_barrier(layer->model) : 0;
        for (struct traffic_entry *entry = oldest_entry(layer); entry; entry = TAILQ_NEXT(entry, link))
            passage->barrier_is_inexact |= is_unreported_change(passage_of(entry));
        /* The log forgets what a flush below has covered, so that flush has to go all the way. */
        passage->down.drain |= layer->log_room_bytes != 0;
    }
    world->tally.store_operations++;
    world->activity++;
    traffic_trace(&layer->traffic, io, io->drain ? "submitted as a drain" : "submitted", 0);
    /* It is an event of its own, so that a test can set a fault for an operation that it has just seen submitted. */
    world_schedule(world, &passage->event, world->now_ns);
}

static void close_layer(struct store *store)
{
    struct fault_layer *layer = layer_of(store);
    store_close(layer->below);
    world_schedule(layer->world, &layer->make_room, NEVER_NS);
    layer->is_making_room = false;
    for (struct traffic_entry *entry = oldest_entry(layer), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        if (store_op_changes(entry->asked.op))
            layer->last_unlogged = ++layer->last_change;
        release(passage_of(entry));
    }
}

static int fence(struct store *store)
{
    return store_try_fence(layer_of(store)->below);
}

static int permanent_error(const struct store *store)
{
    return store_permanent_error(layer_of(store)->below);
}

/* An operation that was kept waiting counts until it ends, or its caller could find it overdue a moment before. */
static enum store_pressure pressure(const struct store *store)
{
    const struct fault_layer *layer = layer_of(store);
    uint64_t now_ns = layer->world->now_ns;
    enum store_pressure own = now_ns < layer->slow_until_ns ? STORE_PRESSURE_SLOW : STORE_PRESSURE_NONE;
    for (struct traffic_entry *entry = oldest_entry(layer); entry; entry = TAILQ_NEXT(entry, link))
        if (passage_of(entry)->was_pressed)
            own = layer->is_making_room ? STORE_PRESSURE_FULL : STORE_PRESSURE_SLOW;
    enum store_pressure passed_on = store_pressure(layer->below);
    return now_ns < layer->hung_until_ns ? passed_on : MAX(own, passed_on);
}

static void describe(const struct store *store, struct store_status *status)
{
    const struct fault_layer *layer = layer_of(store);
    status->undrained_bytes = layer->log_bytes;
    status->below[status->below_count++] = layer->below;
}

void fault_layer_hang(struct fault_layer *layer, uint64_t until_ns)
{
    layer->hung_until_ns = MAX(layer->hung_until_ns, until_ns);
    for (struct traffic_entry *entry = oldest_entry(layer); entry; entry = TAILQ_NEXT(entry, link))
        if (passage_of(entry)->was_pressed)
            note_trouble(layer, passage_of(entry)->submitted_ns, layer->hung_until_ns);
}

void fault_layer_let_go(struct fault_layer *layer)
{
    for (struct traffic_entry *entry = oldest_entry(layer); entry; entry = TAILQ_NEXT(entry, link)) {
        struct passage *passage = passage_of(entry);
        if (passage->state == HELD)
            send_down(passage);
    }
}

uint64_t fault_layer_healthy_ns(const struct fault_layer *layer)
{
    return MAX(MAX(layer->fault.until_ns, layer->hung_until_ns), MAX(layer->slow_until_ns, layer->thin_until_ns));
}

struct store *fault_layer_open(struct fault_layer *layer)
{
    static const struct store_ops ops = {
        .kind = "faults",
        .submit = submit,
        .close = close_layer,
        .fence = fence,
        .permanent_error = permanent_error,
        .pressure = pressure,
        .describe = describe,
    };
    layer->store = *layer->below;
    layer->store.ops = &ops;
    layer->store.name = layer->name;
    layer->store.needs_drain |= layer->log_room_bytes != 0;
    return &layer->store;
}

void fault_layer_init(struct fault_layer *layer, struct world *world, struct store *below, uint64_t log_room_bytes)
{
    *layer = (struct fault_layer){
        .below = below,
        .world = world,
        .may_submit = true,
        .model = model_store_of(below),
        .log_room_bytes = log_room_bytes,
        .make_room.run = make_room,
    };
    snprintf(layer->name, sizeof layer->name, "%s/faults", below->name);
    TAILQ_INIT(&layer->log);
    traffic_init(&layer->traffic, world, fault_layer_open(layer));
}

void fault_layer_destroy(struct fault_layer *layer)
{
    fault_layer_empty_log(layer);
}
