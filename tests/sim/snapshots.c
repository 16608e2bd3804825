#include "snapshots.h"

#include "core/snapshot/snapshot.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_SNAPSHOTS = 4, READ_BYTES = 32 * KIB, RING_PAGES = 16 };

/* How a snapshot is given room: for the whole disk, for a few pages, or a small ring before a spill file. */
enum room { ROOM_AMPLE, ROOM_SCANT, ROOM_RING, ROOM_KINDS };

/* One operation of a snapshot's layer, on its way to the source and back. */
struct query {
    struct store_io io, *forwarded; /* the second is NULL while there is no operation */
    struct iovec segment;
    struct disk_request request;
    struct event send, deliver;
    bool is_parked;
    uint8_t bytes[READ_BYTES];
};

struct taken {
    struct host *host; /* NULL while the entry is free */
    int fd, spill_fd;
    enum room room;
    bool is_granted, stops_spilling;
    struct snapshot *kept, *read; /* the source's side, and the reader's */
    struct arena arena;
    struct store source, *layer;
    struct query query;
    struct event spill;

    struct view view;
    uint64_t size_bytes, taken_ns;
    uint64_t given_up_bytes;
    uint8_t *seen, *is_seen; /* what it has given for each byte */
};

static struct {
    struct machine *machine; /* NULL outside a workload */
    struct taken all[MOST_SNAPSHOTS];
    struct event tick;
    unsigned actions_left;
    uint64_t think_ns, order;
} run;

#define EACH_TAKEN(taken)                                                                 \
    for (struct taken * (taken) = run.all; (taken) < run.all + MOST_SNAPSHOTS; (taken)++) \
        if ((taken)->host)

/* ---- What a snapshot may give ---- */

/* After a trim that may leave any bytes, they may also differ from one read to the next. */
static bool is_undefined(const struct taken *taken, uint64_t offset)
{
    for (unsigned value = 0; value <= UINT8_MAX; value += 17)
        if (!oracle_allowed(&taken->host->oracle, taken->view, offset, &(uint8_t){value}, 1))
            return false;
    return true;
}

/* A write that was under way at the snapshot's moment may be in it or not, but that must never change. */
static void check_bytes(struct taken *taken, uint64_t offset, const uint8_t *bytes, uint64_t length)
{
    struct world *world = taken->host->world;
    uint64_t good = oracle_allowed(&taken->host->oracle, taken->view, offset, bytes, length);
    REQUIRE(world, good == length, "snapshot %td gives %#x for byte %" PRIu64 ", which the disk did not hold then",
            taken - run.all, bytes[good], offset + good);
    bool may_differ = memchr(taken->is_seen + offset, true, length) && memcmp(taken->seen + offset, bytes, length) != 0;
    for (uint64_t at = offset; may_differ && at < offset + length; at++) {
        if (taken->is_seen[at] && taken->seen[at] != bytes[at - offset]) {
            REQUIRE(world, is_undefined(taken, at), "byte %" PRIu64 " of snapshot %td has changed", at,
                    taken - run.all);
            at |= SECTOR_BYTES - 1;
        }
    }
    memcpy(taken->seen + offset, bytes, length);
    memset(taken->is_seen + offset, true, length);
    world->tally.snapshot_bytes += length;
}

static bool had_trouble_since(const struct host *host, uint64_t since_ns)
{
    for (unsigned i = 0; i < host_model_count(host); i++)
        if (host->layers[i].trouble_ended_ns && host->layers[i].trouble_ended_ns + TROUBLE_GAP_NS >= since_ns)
            return true;
    return false;
}

static void check_failure_has_cause(const struct taken *taken)
{
    int error = snapshot_error(taken->read);
    REQUIRE(taken->host->world,
            !error || (error == STORE_SNAPSHOT_FULL && taken->room == ROOM_SCANT) ||
                (error == STORE_SNAPSHOT_STALLED && taken->stops_spilling) ||
                (error == STORE_SNAPSHOT_UNREAD && had_trouble_since(taken->host, taken->taken_ns)),
            "snapshot %td has failed with %d, for no reason", taken - run.all, error);
}

static void peek(struct taken *taken, uint64_t offset)
{
    uint8_t bytes[FRAME_BYTES];
    uint32_t length = MIN(FRAME_BYTES - offset % FRAME_BYTES, taken->size_bytes - offset);
    if (store_peek(taken->layer, offset, length, bytes))
        check_bytes(taken, offset, bytes, length);
}

/* ---- The link to the source ---- */

static uint64_t soon_ns(struct world *world)
{
    return world->now_ns + random_between(world, 0, run.think_ns);
}

static void source_answered(struct disk_request *request)
{
    struct taken *taken = CONTAINER_OF(request, struct taken, query.request);
    taken->query.is_parked = false;
    world_schedule(taken->host->world, &taken->query.deliver, soon_ns(taken->host->world));
}

static void send_query(struct event *event)
{
    struct taken *taken = CONTAINER_OF(event, struct taken, query.send);
    struct query *query = &taken->query;
    struct store_io *io = query->forwarded;
    query->request = (struct disk_request){
        .op = io->op == STORE_READ ? DISK_READ : DISK_EXTENTS,
        .offset = io->offset,
        .length = io->length,
        .segments = io->segments,
        .extents = &io->extent,
        .extent_room = 1,
        .done = source_answered,
    };
    query->is_parked = true;
    taken->host->world->activity++;
    if (disk_submit(taken->host->disk, &query->request))
        source_answered(&query->request);
}

static void deliver_answer(struct event *event)
{
    struct query *query = CONTAINER_OF(event, struct query, deliver);
    struct store_io *io = query->forwarded;
    query->forwarded = NULL;
    io->error = query->request.error;
    io->done(io);
}

static void source_submit(struct store *store, struct store_io *io)
{
    struct taken *taken = CONTAINER_OF(store, struct taken, source);
    taken->query.forwarded = io;
    world_schedule(taken->host->world, &taken->query.send, soon_ns(taken->host->world));
}

static void source_close(struct store *store)
{
    struct taken *taken = CONTAINER_OF(store, struct taken, source);
    world_schedule(taken->host->world, &taken->query.send, NEVER_NS);
    world_schedule(taken->host->world, &taken->query.deliver, NEVER_NS);
}

static void query_ended(struct store_io *io)
{
    struct taken *taken = CONTAINER_OF(io, struct taken, query.io);
    REQUIRE(taken->host->world,
            !io->error || io->error == snapshot_error(taken->read) || had_trouble_since(taken->host, taken->taken_ns),
            "a read of snapshot %td failed with %d, for no reason", taken - run.all, io->error);
    if (io->error || (io->op == STORE_EXTENT && !io->extent.flags))
        return;
    if (io->op == STORE_EXTENT)
        memset(taken->query.bytes, 0, READ_BYTES);
    check_bytes(taken, io->offset, taken->query.bytes, io->op == STORE_READ ? io->length : io->extent.length);
}

static void ask(struct taken *taken, enum store_op op, uint64_t offset, uint64_t length)
{
    struct query *query = &taken->query;
    query->segment = (struct iovec){query->bytes, MIN(length, taken->size_bytes - offset)};
    query->io = (struct store_io){
        .op = op,
        .offset = offset,
        .length = query->segment.iov_len,
        .segments = &query->segment,
        .segment_count = 1,
        .done = query_ended,
    };
    store_submit(taken->layer, &query->io);
}

/* ---- Taking and dropping ---- */

/* A writer that waits for a full ring has the disk poll, which is no spinning, and is an excuse for being late. */
static void spill(struct event *event)
{
    struct taken *taken = CONTAINER_OF(event, struct taken, spill);
    struct world *world = taken->host->world;
    world->activity++;
    taken->host->obstructed_ns = world->now_ns;
    world->tally.snapshot_spills += !taken->stops_spilling && snapshot_spill(taken->read, taken->spill_fd);
    if (!snapshot_error(taken->read))
        world_schedule(world, event, world->now_ns + random_scale(world, 100) * MILLISECOND_NS);
}

static void attach(struct taken *taken)
{
    REQUIRE(taken->host->world, snapshot_open(taken->fd, &taken->kept) == 0, "cannot open a snapshot");
    disk_add_snapshot(taken->host->disk, taken->kept);
}

static void take(struct taken *taken, struct host *host)
{
    static const struct store_ops source_ops = {.submit = source_submit, .close = source_close};
    struct world *world = host->world;
    enum room room = random_below(world, ROOM_KINDS);
    const struct snapshot_shape shape = {
        .size_bytes = host->size_bytes,
        .room_bytes = room == ROOM_AMPLE ? round_up(host->size_bytes, FRAME_BYTES) : RING_PAGES * FRAME_BYTES,
        .order = ++run.order,
        .spills = room == ROOM_RING,
    };
    *taken = (struct taken){
        .host = host,
        .fd = snapshot_create(&shape),
        .spill_fd = shape.spills ? memfd_create("spill", 0) : -1,
        .room = room,
        .stops_spilling = shape.spills && random_chance(world, 10),
        .source.ops = &source_ops,
        .query = {.send.run = send_query, .deliver.run = deliver_answer},
        .spill.run = spill,
        .size_bytes = host->size_bytes,
        .taken_ns = world->now_ns,
        .seen = allocate(host->size_bytes),
        .is_seen = allocate(host->size_bytes),
    };
    world_trace(world, "snapshot %td is taken, with room %d", taken - run.all, room);
    attach(taken);
    taken->view = oracle_view_now(&host->oracle);
    taken->view.until = taken->view.since;
    struct failure failure;
    REQUIRE(world,
            !snapshot_open(taken->fd, &taken->read) && !arena_map(&taken->arena, host->arena_fd, false, &failure),
            "cannot open a snapshot");
    const struct snapshot_layer_config config = {taken->read, &taken->arena, taken->spill_fd, &taken->source};
    REQUIRE(world, snapshot_layer_open(&config, &taken->layer) == 0, "cannot open a snapshot's layer");
    if (shape.spills)
        world_schedule(world, &taken->spill, world->now_ns);
    taken->is_granted = true;
    world->tally.snapshots++;
}

/* The disk has none of its requests, and no longer keeps pages for it. */
static void drop(struct taken *taken)
{
    world_trace(taken->host->world, "snapshot %td is dropped", taken - run.all);
    if (taken->is_granted) {
        check_failure_has_cause(taken);
        taken->host->world->tally.full_snapshots += snapshot_error(taken->read) == STORE_SNAPSHOT_FULL;
        store_close(taken->layer);
    }
    world_schedule(taken->host->world, &taken->spill, NEVER_NS);
    snapshot_close(taken->kept);
    snapshot_close(taken->read);
    arena_unmap(&taken->arena);
    close(taken->fd);
    if (taken->spill_fd >= 0)
        close(taken->spill_fd);
    free(taken->seen);
    free(taken->is_seen);
    taken->host = NULL;
}

static void act(struct event *event)
{
    struct world *world = run.machine->world;
    if (--run.actions_left)
        world_schedule(world, event, soon_ns(world) + (random_chance(world, 2) ? SECOND_NS : 0));
    struct taken *taken = &run.all[random_below(world, MOST_SNAPSHOTS)];
    if (!taken->host) {
        if (random_chance(world, run.machine->settings.is_stacked ? 15 : 30))
            take(taken, run.machine->hosts);
        return;
    }
    uint64_t offset = random_between(world, taken->given_up_bytes, taken->size_bytes - 1);
    peek(taken, offset);
    if (taken->query.forwarded)
        return;
    if (random_chance(world, snapshot_error(taken->read) ? 20 : 1)) {
        disk_remove_snapshot(taken->host->disk, taken->kept);
        drop(taken);
    } else if (random_chance(world, 1)) {
        snapshot_give_up_before(taken->read, offset);
        taken->given_up_bytes = round_down(offset, FRAME_BYTES);
    } else {
        enum store_op op = random_chance(world, 20) ? STORE_EXTENT : STORE_READ;
        ask(taken, op, round_down(offset, SECTOR_BYTES),
            random_between(world, 1, READ_BYTES / SECTOR_BYTES) * SECTOR_BYTES);
    }
}

static void await_query(struct taken *taken)
{
    uint64_t limit_ns = taken->host->world->now_ns + 3600 * SECOND_NS;
    while (taken->query.forwarded)
        REQUIRE(taken->host->world, machine_step(run.machine, limit_ns), "a read of a snapshot is stuck");
}

static void read_whole(struct taken *taken)
{
    await_query(taken);
    for (uint64_t at = taken->given_up_bytes; at < taken->size_bytes && !snapshot_error(taken->read);
         at += READ_BYTES) {
        ask(taken, STORE_READ, at, READ_BYTES);
        await_query(taken);
        REQUIRE(taken->host->world, !taken->query.io.error, "the last read of snapshot %td failed", taken - run.all);
    }
}

/* ---- The run ---- */

/* A reader asks each new worker again. One that looks before the worker has its snapshot must not be misled. */
void snapshots_reattach(struct host *host)
{
    EACH_TAKEN(taken)
    {
        if (taken->host != host)
            continue;
        if (!taken->is_granted) {
            drop(taken);
            continue;
        }
        host->world->tally.snapshot_deaths++;
        peek(taken, random_between(host->world, taken->given_up_bytes, taken->size_bytes - 1));
        snapshot_close(taken->kept);
        attach(taken);
        if (taken->query.is_parked)
            world_schedule(host->world, &taken->query.send, soon_ns(host->world));
        taken->query.is_parked = false;
    }
}

/* A clone outlives its source's server if that is killed, so what can still be read of a snapshot must be right. */
void snapshots_lose_source(struct host *host)
{
    EACH_TAKEN(taken)
    {
        if (taken->host != host)
            continue;
        for (uint64_t at = taken->given_up_bytes; taken->is_granted && at < taken->size_bytes; at += FRAME_BYTES)
            peek(taken, at);
        host->world->tally.snapshot_cuts++;
        drop(taken);
    }
}

/* A sparse disk is left alone, since a snapshot would have a zero across a gap read a terabyte. */
void snapshots_begin(struct machine *machine)
{
    struct world *world = machine->world;
    run.machine = machine;
    run.tick = (struct event){.run = act};
    run.think_ns = host_page_ns(machine->hosts) * RANDOM_PICK(world, 1, 4, 16) / 4;
    run.actions_left = RANDOM_PICK(world, 50, 300) / (machine->settings.is_stacked ? 6 : 1);
    if (!machine->hosts->settings.islands.gap_bytes && !machine->settings.is_flood)
        world_schedule(world, &run.tick, world->now_ns);
}

void snapshots_finish(void)
{
    world_schedule(run.machine->world, &run.tick, NEVER_NS);
    EACH_TAKEN(taken)
    {
        read_whole(taken);
        disk_remove_snapshot(taken->host->disk, taken->kept);
        drop(taken);
    }
    run.machine = NULL;
}
