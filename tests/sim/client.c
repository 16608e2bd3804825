#include "client.h"

#include "deferred.h"
#include "writer.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SEGMENTS = 6, MAX_EXTENTS = 8 };

struct client_request {
    struct disk_request request;
    struct host *host;
    struct order order;
    uint64_t number, began_ns;
    bool began_held;
    bool found_full; /* a write in steps may be refused room at one, and end when there is room again */
    struct view view;
    struct change *change;
    struct iovec segments[MAX_SEGMENTS];
    struct extent extents[MAX_EXTENTS];
    struct writer writer;
    TAILQ_ENTRY(client_request) link;
};

struct client_pin {
    struct event release;
    struct host *host;
    struct disk_pins pins;
    uint64_t offset;
    uint8_t *bytes; /* as they were when pinned */
    TAILQ_ENTRY(client_pin) link;
};

static const char *const op_names[] = {"read", "write",    "zero",    "trim", "flush",
                                       "sync", "prefetch", "extents", "reset"};

static void require(const struct client_request *client, bool condition, const char *complaint)
{
    REQUIRE(client->host->world, condition, "request #%" PRIu64 " (%s %" PRIu64 "+%" PRIu64 ", error %d) %s",
            client->number, op_names[client->order.op], client->order.offset, client->order.length,
            client->request.error, complaint);
}

static void check_bytes(struct host *host, struct view view, uint64_t offset, const uint8_t *bytes, uint64_t length,
                        const char *source)
{
    uint64_t good = oracle_allowed(&host->oracle, view, offset, bytes, length);
    REQUIRE(host->world, good == length, "%s of disk %s gives %#x for byte %" PRIu64 ", last set to %#x", source,
            host->name, bytes[good], offset + good, host->oracle.latest[offset + good]);
}

static bool is_barrier(const struct order *order)
{
    return order->op == DISK_FLUSH || order->op == DISK_SYNC;
}

static bool is_inside(const struct host *host, const struct order *order)
{
    return is_barrier(order) ||
           (order->offset <= host->size_bytes && order->length <= host->size_bytes - order->offset);
}

static void check_read(const struct client_request *client)
{
    uint64_t done_bytes = 0;
    for (const struct iovec *segment = client->segments; done_bytes < client->order.length; segment++) {
        uint64_t length = MIN(segment->iov_len, client->order.length - done_bytes);
        check_bytes(client->host, client->view, client->order.offset + done_bytes, segment->iov_base, length, "a read");
        if (client->order.copy)
            memcpy(client->order.copy + done_bytes, segment->iov_base, length);
        done_bytes += length;
    }
}

static void check_extents(const struct client_request *client)
{
    const struct disk_request *request = &client->request;
    require(client, request->extent_count >= 1 && request->extent_count <= request->extent_room,
            "has a bad count of extents");
    struct islands islands = client->host->settings.islands;
    uint64_t offset = request->offset, end = offset + request->length;
    for (uint32_t i = 0; i < request->extent_count; i++) {
        struct extent extent = client->extents[i];
        require(client, extent.length && extent.length <= end - offset, "has an extent that is empty or too long");
        /* The model's holes all read as zeroes, so either flag is a claim that there is no data. */
        if (extent.flags) {
            uint64_t start = islands_pack(islands, offset);
            uint64_t length = islands_pack(islands, offset + extent.length) - start;
            uint8_t *zeroes = allocate(length);
            check_bytes(client->host, client->view, start, zeroes, length, "an extent");
            free(zeroes);
        }
        offset += extent.length;
    }
}

static bool needs_drain(const struct host *host)
{
    for (unsigned i = 0; i < host->settings.store_count; i++)
        if (host->layers[i].store.needs_drain)
            return true;
    return false;
}

static void check_flush(const struct client_request *client)
{
    struct host *host = client->host;
    if (host_has_journal(host)) {
        oracle_ordered(&host->oracle, client->view, client->change);
        if (client->order.op != DISK_SYNC) {
            require(client, !client->request.progress.ticket_ns, "waited for the stores");
            return;
        }
    }
    oracle_flushed(&host->oracle, client->view);
    host_check_durable(host, 0, host->size_bytes);
    if (client->order.op == DISK_SYNC)
        host_check_drained(host, client->view);
    /* A drain follows the retirement of the sync's epoch, and a later epoch may be committed before the drain ends. */
    if (host_has_journal(host) && !(needs_drain(host) && deferred_is_committed(host)))
        deferred_check_image(host, 0);
}

static void check_success(const struct client_request *client)
{
    struct host *host = client->host;
    const struct order *order = &client->order;
    bool fua = client->change && (order->flags & DISK_FUA);
    if (order->op == DISK_READ)
        check_read(client);
    if (order->op == DISK_EXTENTS)
        check_extents(client);
    if (client->change) {
        require(client, !(client->began_held && host->holding_writes && order->length),
                "was acknowledged while writes were held");
        bool durable = (fua && !host_has_journal(host)) || host->settings.durability == DURABILITY_THROUGH;
        oracle_acknowledge(&host->oracle, client->change, durable, host->world->now_ns);
        if (durable)
            host_check_durable(host, order->offset, order->length);
    }
    if (is_barrier(order) || (fua && order->length))
        check_flush(client);
}

/*
 * A write log retries a member that has failed only once its checkpoint has ended at the others, however slow they are.
 */
static uint64_t trouble_ended_ns(const struct host *host, const struct fault_layer *store)
{
    uint64_t ended_ns = store->trouble_ended_ns;
    for (unsigned i = 0; ended_ns && host->stack.log && i < host->settings.store_count; i++)
        ended_ns = MAX(ended_ns, host->layers[i].pressed_until_ns);
    return ended_ns;
}

/*
 * A write log's checkpoint fails while any member does. So if one member begins to fail as another stops, the disk sees
 * one unbroken failure. Nor can the disk learn that a member has recovered while the log itself is silent.
 */
static uint64_t trouble_began_ns(const struct host *host, const struct fault_layer *store)
{
    uint64_t began_ns = store->trouble_began_ns;
    if (!host->stack.log)
        return began_ns;
    const struct fault_layer *log = host->stack.fast[FAST_WRITE_LOG];
    uint64_t silent_until_ns =
        MIN(log->hung_until_ns, host->stack.has_log_failed ? host->stack.log_failed_ns : NEVER_NS);
    unsigned count = host->settings.store_count;
    for (unsigned pass = 0; pass <= count; pass++) {
        if (log->trouble_ended_ns && silent_until_ns && began_ns <= silent_until_ns + TROUBLE_GAP_NS)
            began_ns = MIN(began_ns, log->trouble_began_ns);
        for (const struct fault_layer *other = host->layers; other < host->layers + count; other++)
            if (other->trouble_ended_ns && began_ns <= trouble_ended_ns(host, other) + TROUBLE_GAP_NS)
                began_ns = MIN(began_ns, other->trouble_began_ns);
    }
    return began_ns;
}

/* Time for which a store was slow on purpose is no trouble, so it is no excuse for a failed request. */
static bool store_has_timed_out(const struct host *host)
{
    uint64_t now_ns = host->world->now_ns;
    for (unsigned i = 0; i < host_model_count(host); i++) {
        const struct fault_layer *store = &host->layers[i];
        /* A disk does without a read cache or a write log that fails. */
        if (store == host->stack.fast[FAST_READ_CACHE] || store == host->stack.fast[FAST_WRITE_LOG])
            continue;
        /* A caller times a hang from the submission, which is a little before the layer notices it. */
        uint64_t early_ns = store->hung_until_ns >= store->trouble_began_ns ? SECOND_NS / 2 : 0;
        if (store->trouble_ended_ns && now_ns <= trouble_ended_ns(host, store) + TROUBLE_GAP_NS &&
            now_ns + early_ns >= trouble_began_ns(host, store) + host->least_timeout_ns)
            return true;
    }
    return false;
}

static bool is_full(const struct host *host)
{
    if (host->settings.stack.compression)
        return compress_most_bytes(host->size_bytes) > disk_room_for_compressed(host->sure_bytes);
    if (host->settings.stack.is_overlay)
        return disk_room_for_changes(host->size_bytes, host->sure_bytes) < host->size_bytes;
    return (oracle_pages_in_use(&host->oracle) + host->pinned_frames) * ORACLE_PAGE_BYTES > host->sure_bytes;
}

static void check_error(const struct client_request *client)
{
    struct host *host = client->host;
    host->world->tally.request_errors++;
    if (client->change)
        oracle_abandon(&host->oracle, client->change);
    if (client->request.error == -ETIMEDOUT && host_was_retuned_behind_slow_log(host))
        return;
    if (!host_may_fill(host) || (host->settings.store_count && store_has_timed_out(host))) {
        require(client, store_has_timed_out(host), "failed, though no store has kept failing for the timeout");
        return;
    }
    require(client, client->change && client->request.error == -ENOSPC, "failed on a memory disk");
    require(client, client->found_full || is_full(host), "failed, though the memory disk is not full");
}

static void forget(struct client_request *client, int outcome)
{
    if (client->order.outcome)
        *client->order.outcome = outcome;
    writer_forget(&client->writer);
    TAILQ_REMOVE(&client->host->requests, client, link);
    client->host->request_count--;
    for (unsigned i = 0; i < MAX_SEGMENTS; i++)
        free(client->segments[i].iov_base);
    free(client);
}

static void finish(struct client_request *client)
{
    int error = client->request.error;
    world_trace(client->host->world, "%s #%" PRIu64 " ends (%d)", client->host->name, client->number, error);
    client->host->world->activity++;
    if (!is_inside(client->host, &client->order))
        require(client, error == -EINVAL, "is outside the disk, and was not refused");
    else if (error)
        check_error(client);
    else
        check_success(client);
    forget(client, error);
}

static void done(struct disk_request *request)
{
    struct client_request *client = CONTAINER_OF(request, struct client_request, request);
    struct event *then = client->order.then;
    finish(client);
    if (then)
        then->run(then);
}

/* Each segment is an allocation of its own, so that a sanitizer sees any overrun. Some are empty. */
static void scatter(struct client_request *client, const uint8_t *bytes)
{
    struct world *world = client->host->world;
    unsigned count =
        client->order.is_one_segment || random_chance(world, 60) ? 1 : random_between(world, 2, MAX_SEGMENTS);
    uint64_t left = client->order.length;
    for (unsigned i = 0; i < count; i++) {
        uint64_t length = i + 1 == count ? left : random_scale(world, left + 1) - 1;
        client->segments[i] = (struct iovec){duplicate(bytes, length), length};
        bytes += length;
        left -= length;
    }
    client->request.segments = client->segments;
}

static uint8_t *make_bytes(struct world *world, const struct order *order)
{
    uint8_t *bytes = allocate(order->length);
    if (order->op == DISK_READ)
        return memset(bytes, 0xa5, order->length);
    if (order->fill == FILL_RANDOM)
        random_fill(world, bytes, order->length);
    for (uint64_t at = 0, run; order->fill == FILL_PATCHY && at < order->length; at += run) {
        run = random_scale(world, 32 * KIB);
        if (random_chance(world, 40))
            random_fill(world, bytes + at, MIN(run, order->length - at));
    }
    return bytes;
}

static enum change_kind trim_kind(const struct host *host)
{
    for (unsigned i = 0; i < host->stack.top_count; i++)
        if (!host->stack.tops[i]->zeroes_cheaply)
            return CHANGE_UNDEFINED;
    return CHANGE_ZEROES;
}

/* An order has packed offsets, and the core takes spread ones. A range outside the disk stays as far outside. */
static void spread(struct client_request *client)
{
    struct host *host = client->host;
    const struct order *order = &client->order;
    struct disk_request *request = &client->request;
    if (!is_inside(host, order)) {
        uint64_t gap_bytes = host_spread_bytes(host) - host->size_bytes;
        request->offset += MIN(gap_bytes, UINT64_MAX - order->offset);
        return;
    }
    request->offset = MIN(islands_spread(host->settings.islands, order->offset), host_spread_bytes(host));
    if (order->length && !is_barrier(order))
        request->length = islands_spread_end(host->settings.islands, order->offset + order->length) - request->offset;
    host->gap_zeroes += (order->op == DISK_ZERO || order->op == DISK_TRIM) && request->length > order->length;
}

static void prepare(struct client_request *client)
{
    struct host *host = client->host;
    const struct order *order = &client->order;
    spread(client);
    uint8_t *bytes = NULL;
    if (order->op == DISK_READ || order->op == DISK_WRITE) {
        bytes = make_bytes(host->world, order);
        scatter(client, bytes);
    }
    if (order->op == DISK_EXTENTS) {
        client->request.extents = client->extents;
        client->request.extent_room = random_between(host->world, 1, MAX_EXTENTS);
    }
    client->view = oracle_view_now(&host->oracle);
    if ((order->op == DISK_WRITE || order->op == DISK_ZERO || order->op == DISK_TRIM) && is_inside(host, order)) {
        enum change_kind kind = order->op == DISK_TRIM ? trim_kind(host) : bytes ? CHANGE_DATA : CHANGE_ZEROES;
        client->change = oracle_begin(&host->oracle, kind, order->offset, order->length, bytes);
    }
    if (order->op == DISK_RESET) {
        client->change = oracle_begin(&host->oracle, CHANGE_DATA, 0, host->size_bytes, host->stores[0].medium.visible);
        host->world->tally.resets++;
    }
    free(bytes);
}

static void writer_claimed(struct writer *writer)
{
    struct client_request *client = CONTAINER_OF(writer, struct client_request, writer);
    client->found_full = client->request.error && host_may_fill(client->host) && is_full(client->host);
}

static void writer_ended(struct writer *writer)
{
    finish(CONTAINER_OF(writer, struct client_request, writer));
}

/* Returns whether the request is a write that now goes on by itself, a step at a time. */
static bool submit_in_steps(struct client_request *client)
{
    struct host *host = client->host;
    client->writer.ended = writer_ended;
    client->writer.claimed = writer_claimed;
    return host->stepped_percent && is_inside(host, &client->order) &&
           random_chance(host->world, host->stepped_percent) && writer_submit(&client->writer, host, &client->request);
}

void client_submit(struct host *host, struct order order)
{
    struct world *world = host->world;
    struct client_request *client = allocate(sizeof *client);
    *client = (struct client_request){
        .request = {.op = order.op, .flags = order.flags, .offset = order.offset, .length = order.length, .done = done},
        .host = host,
        .order = order,
        .number = ++world->tally.requests,
        .began_ns = world->now_ns,
        .began_held = host->holding_writes,
    };
    world_trace(world, "%s #%" PRIu64 " %s %" PRIu64 "+%" PRIu64 " flags %u fill %d", host->name, client->number,
                op_names[order.op], order.offset, order.length, order.flags, order.fill);
    prepare(client);
    if (order.outcome)
        *order.outcome = OUTCOME_PENDING;
    TAILQ_INSERT_TAIL(&host->requests, client, link);
    host->request_count++;
    world->activity++;
    if (submit_in_steps(client))
        return;
    if (disk_submit(host->disk, &client->request))
        finish(client);
    else
        require(client, order.op != DISK_FLUSH || !host_has_journal(host), "was parked");
}

void client_hold_writes(struct host *host, bool hold)
{
    world_trace(host->world, "%s %s writes", host->name, hold ? "holds" : "lets go of");
    host->holding_writes = hold;
    host->obstructed_ns = host->world->now_ns;
    host->world->activity++;
    for (struct client_request *client = TAILQ_FIRST(&host->requests); client; client = TAILQ_NEXT(client, link))
        client->began_held &= hold;
    disk_hold_writes(host->disk, hold);
}

static void check_pin(const struct client_pin *pin)
{
    const uint8_t *bytes = pin->bytes;
    for (uint32_t i = 0; i < pin->pins.segment_count; bytes += pin->pins.segments[i++].iov_len)
        REQUIRE(pin->host->world, !memcmp(pin->pins.segments[i].iov_base, bytes, pin->pins.segments[i].iov_len),
                "the bytes pinned at %" PRIu64 " of disk %s have changed", pin->offset, pin->host->name);
}

static void forget_pin(struct client_pin *pin)
{
    world_schedule(pin->host->world, &pin->release, NEVER_NS);
    TAILQ_REMOVE(&pin->host->pins, pin, link);
    free(pin->pins.segments);
    free(pin->pins.frames);
    free(pin->bytes);
    free(pin);
}

static void release_pin(struct event *event)
{
    struct client_pin *pin = CONTAINER_OF(event, struct client_pin, release);
    struct host *host = pin->host;
    world_trace(host->world, "%s unpins %" PRIu64, host->name, pin->offset);
    check_pin(pin);
    host->pinned_frames -= pin->pins.frame_count;
    host->obstructed_ns = host->world->now_ns;
    host->world->activity++;
    disk_unpin(host->disk, &pin->pins);
    REQUIRE(host->world, !pin->pins.segment_count && !pin->pins.frame_count, "disk_unpin left its counts set");
    forget_pin(pin);
}

size_t client_pin(struct host *host, uint64_t offset, size_t length, uint64_t hold_ns)
{
    uint32_t room = length / ORACLE_PAGE_BYTES + 1;
    struct client_pin *pin = allocate(sizeof *pin);
    *pin = (struct client_pin){
        .release.run = release_pin,
        .host = host,
        .pins = {.segments = allocate(room * sizeof(struct iovec)),
                 .frames = allocate(room * sizeof(uint32_t)),
                 .room = room},
        .offset = offset,
        .bytes = allocate(length),
    };
    TAILQ_INSERT_TAIL(&host->pins, pin, link);
    size_t pinned = disk_pin(host->disk, islands_spread(host->settings.islands, offset), length, &pin->pins), total = 0;
    world_trace(host->world, "%s pins %" PRIu64 "+%zu of %zu", host->name, offset, pinned, length);
    host->pinned_frames += pin->pins.frame_count;
    for (uint32_t i = 0; i < pin->pins.segment_count; i++) {
        struct iovec segment = pin->pins.segments[i];
        REQUIRE(host->world, total + segment.iov_len <= length, "disk_pin gave more than was asked");
        memcpy(pin->bytes + total, segment.iov_base, segment.iov_len);
        total += segment.iov_len;
    }
    REQUIRE(host->world, total == pinned, "disk_pin returned %zu for segments of %zu bytes", pinned, total);
    check_bytes(host, oracle_view_now(&host->oracle), offset, pin->bytes, pinned, "a pin");
    world_schedule(host->world, &pin->release, host->world->now_ns + hold_ns);
    return pinned;
}

void client_abandon(struct host *host)
{
    for (struct client_request *client = TAILQ_FIRST(&host->requests), *next; client; client = next) {
        next = TAILQ_NEXT(client, link);
        if (client->change)
            oracle_abandon(&host->oracle, client->change);
        forget(client, OUTCOME_DIED);
    }
    for (struct client_pin *pin = TAILQ_FIRST(&host->pins), *next; pin; pin = next) {
        next = TAILQ_NEXT(pin, link);
        forget_pin(pin);
    }
    host->pinned_frames = 0;
}

void client_check(struct host *host)
{
    for (const struct client_pin *pin = TAILQ_FIRST(&host->pins); pin; pin = TAILQ_NEXT(pin, link))
        check_pin(pin);
    const struct client_request *oldest = TAILQ_FIRST(&host->requests);
    if (!oldest)
        return;
    /* Time for many requests to read, write and flush the whole disk, a page at a time. */
    uint64_t timeout_ns = 20 * SECOND_NS + 32 * divide_up(host->size_bytes, ORACLE_PAGE_BYTES) * host_page_ns(host);
    timeout_ns += host_gaps_ns(host);
    require(oldest, host->world->now_ns <= MAX(oldest->began_ns, host_hindered_ns(host)) + timeout_ns,
            "is stuck, though nothing hinders it");
}
