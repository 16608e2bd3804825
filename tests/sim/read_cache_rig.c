#include "read_cache_rig.h"

#include "store/read_cache/index.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* ---- The cache's host ---- */

static struct cache_rig *rig_of(struct read_cache_host *host)
{
    return CONTAINER_OF(host, struct cache_rig, host);
}

static uint64_t host_now_ns(struct read_cache_host *host)
{
    return rig_of(host)->world.now_ns;
}

static void host_poll_at(struct read_cache_host *host, uint64_t due_ns)
{
    world_schedule(&rig_of(host)->world, &rig_of(host)->poll, due_ns);
}

static void host_health_changed(struct read_cache_host *host, int error)
{
    rig_of(host)->ssd_error = error;
}

static void poll_cache(struct event *event)
{
    struct cache_rig *rig = CONTAINER_OF(event, struct cache_rig, poll);
    read_cache_poll(rig->cache);
    REQUIRE(&rig->world, !event->armed || event->due_ns > rig->world.now_ns, "the cache polls without end");
}

bool cache_rig_step(struct cache_rig *rig, uint64_t limit_ns)
{
    struct event *event = world_advance(&rig->world, limit_ns);
    if (event)
        event->run(event);
    return event != NULL;
}

void cache_rig_run_for(struct cache_rig *rig, uint64_t duration_ns)
{
    uint64_t limit_ns = rig->world.now_ns + duration_ns;
    while (cache_rig_step(rig, limit_ns))
        continue;
    rig->world.now_ns = limit_ns;
}

void cache_rig_finish_requests(struct cache_rig *rig)
{
    while (rig->in_flight_count > 0)
        REQUIRE(&rig->world, cache_rig_step(rig, NEVER_NS), "a request never ends");
}

/* ---- Requests ---- */

static void check_read(struct rig_request *request)
{
    struct cache_rig *rig = request->rig;
    const uint8_t *held = rig->members[request->member].model.medium.visible + request->io.offset;
    REQUIRE(&rig->world, memcmp(request->segments[0].iov_base, held, request->io.length) == 0,
            "a read of %" PRIu64 "+%" PRIu64 " from member %u is stale or wrong", request->io.offset,
            request->io.length, request->member);
    rig->tally.checked_pages += request->io.length / PAGE;
}

static void release(struct rig_request *request)
{
    free(request->segments[0].iov_base);
    request->is_in_flight = false;
    request->rig->in_flight_count--;
}

static void request_ended(struct store_io *io)
{
    struct rig_request *request = CONTAINER_OF(io, struct rig_request, io);
    struct cache_rig *rig = request->rig;
    REQUIRE(&rig->world, request->is_in_flight && !rig->is_submitting, "a request ends twice, or inside submit");
    REQUIRE(&rig->world, !io->error || io->error == -EOPNOTSUPP || rig->members[request->member].faults.fault.ops,
            "a request fails on a healthy store");
    if (io->op == STORE_READ && !io->error && !request->is_unchecked)
        check_read(request);
    release(request);
}

/* Whether `other` may change what the store holds in the range of `io`. */
static bool disturbs(const struct cache_rig *rig, const struct store_io *other, const struct store_io *io)
{
    if (other->op == STORE_FLUSH)
        return rig->flushes_may_fail;
    return store_op_changes(other->op) && other->offset < io->offset + io->length &&
           io->offset < other->offset + other->length;
}

/* The bytes are in one allocation, which is cut in two at any block. */
static void give_memory(struct rig_request *request, uint32_t block_bytes)
{
    struct world *world = &request->rig->world;
    uint64_t length = request->io.length;
    uint8_t *bytes = aligned_alloc(PAGE, round_up(length, PAGE));
    REQUIRE(world, bytes, "out of memory");
    if (request->io.op == STORE_WRITE)
        random_fill(world, bytes, length);
    else
        memset(bytes, 0xdd, length);
    uint64_t first_bytes = round_down(random_below(world, length), block_bytes) ?: length;
    request->segments[0] = (struct iovec){bytes, first_bytes};
    request->segments[1] = (struct iovec){bytes + first_bytes, length - first_bytes};
    request->io.segments = request->segments;
    request->io.segment_count = first_bytes < length ? 2 : 1;
}

struct rig_request *cache_rig_submit(struct cache_rig *rig, unsigned member, enum store_op op, uint64_t offset,
                                     uint64_t length)
{
    struct rig_request made = {.io = {.op = op, .offset = offset, .length = length, .done = request_ended},
                               .rig = rig,
                               .member = member,
                               .is_in_flight = true};
    struct rig_request *request = NULL;
    for (struct rig_request *other = rig->requests; other < rig->requests + RIG_MAX_REQUESTS; other++) {
        if (!other->is_in_flight)
            request = other;
        else if (other->member == member && store_op_changes(op) && store_op_changes(other->io.op) &&
                 disturbs(rig, &other->io, &made.io))
            return NULL;
    }
    if (!request)
        return NULL;
    for (struct rig_request *other = rig->requests; other < rig->requests + RIG_MAX_REQUESTS; other++) {
        if (other->is_in_flight && other->member == member) {
            made.is_unchecked |= disturbs(rig, &other->io, &made.io);
            other->is_unchecked |= disturbs(rig, &made.io, &other->io);
        }
    }
    *request = made;
    if (op == STORE_READ || op == STORE_WRITE)
        give_memory(request, rig->tops[member]->block_bytes);
    rig->in_flight_count++;
    rig->is_submitting = true;
    store_submit(rig->tops[member], &request->io);
    rig->is_submitting = false;
    return request;
}

/* ---- Workers ---- */

void cache_rig_open(struct cache_rig *rig)
{
    const struct read_cache_config config = {
        .host = &rig->host,
        .index_fd = rig->index_fd,
        .name = "ssd",
        .ssd = fault_layer_open(&rig->ssd.faults),
        .timeout_ns = rig->timeout_ns,
    };
    rig->ssd_error = 0;
    REQUIRE(&rig->world, read_cache_open(&config, &rig->cache) == 0, "the cache does not open");
    for (unsigned member = 0; member < rig->member_count; member++)
        rig->tops[member] = read_cache_layer(rig->cache, member, fault_layer_open(&rig->members[member].faults));
}

struct tier_status cache_rig_status(const struct cache_rig *rig)
{
    return store_get_status(rig->tops[0]).tier;
}

/* The memory of the operations is the worker's own, so they have nothing to do with an arena. */
static void orphan(struct rig_store *store)
{
    fault_layer_let_go(&store->faults);
    model_store_orphan(&store->model, &(struct arena){.fd = -1});
}

/* The stores' late operations land at once, as if the fence had passed. The SSD's stay in flight. */
void cache_rig_close(struct cache_rig *rig)
{
    struct tier_status status = cache_rig_status(rig);
    REQUIRE(&rig->world, status.used_bytes <= status.capacity_bytes, "the cache holds more than it can");
    rig->tally.hit_pages += status.hit_bytes / PAGE;
    for (unsigned member = 0; member < rig->member_count; member++) {
        orphan(&rig->members[member]);
        store_close(rig->tops[member]);
        model_store_land_orphans(&rig->members[member].model);
    }
    orphan(&rig->ssd);
    read_cache_close(rig->cache);
    rig->cache = NULL;
    for (struct rig_request *request = rig->requests; request < rig->requests + RIG_MAX_REQUESTS; request++)
        if (request->is_in_flight)
            release(request);
}

void cache_rig_scramble_index(struct cache_rig *rig)
{
    struct index index;
    REQUIRE(&rig->world, index_map(&index, rig->index_fd) == 0, "the index cannot be mapped");
    index.header->is_changing = true;
    random_fill(&rig->world, (uint8_t *)index.buckets, index.bucket_count * sizeof *index.buckets);
    random_fill(&rig->world, index.is_spare, index.geometry.segment_count);
    random_fill(&rig->world, (uint8_t *)index.header->buffers, sizeof index.header->buffers);
    index.header->live_count++;
    index.header->spare_count++;
    index.segments[0].live_count += index.header->touched_count > 0;
    index_unmap(&index);
}

/* ---- The keeper and the power ---- */

void cache_rig_end(struct cache_rig *rig)
{
    if (rig->index_fd >= 0)
        close(rig->index_fd);
    rig->index_fd = -1;
}

static void count_running_cut(struct cache_rig *rig)
{
    uint64_t *cuts = rig->tally.cuts;
    const struct traffic_entry *ssd = TAILQ_FIRST(&rig->ssd.faults.traffic.in_flight);
    const struct traffic_entry *store = TAILQ_FIRST(&rig->members[0].faults.traffic.in_flight);
    if (ssd)
        cuts[ssd->asked.op == STORE_READ ? STEP_READ_SSD : STEP_WRITE_SEGMENT]++;
    if (store && store_op_changes(store->asked.op))
        cuts[STEP_CHANGE_STORE]++;
    else if (store)
        cuts[store->asked.op == STORE_FLUSH ? STEP_FLUSH_STORE : STEP_READ_STORE]++;
    cuts[STEP_IDLE] += !ssd && !store;
}

void cache_rig_cut_power(struct cache_rig *rig)
{
    world_trace(&rig->world, "the power fails");
    if (rig->cache) {
        count_running_cut(rig);
        cache_rig_close(rig);
    }
    cache_rig_end(rig);
    for (unsigned member = 0; member < rig->member_count; member++)
        model_store_cut_power(&rig->members[member].model);
    model_store_cut_power(&rig->ssd.model);
}

static enum cache_step step_of(const struct cache_rig *rig, unsigned store, enum store_op op, uint64_t offset)
{
    if (store != READ_CACHE_SSD && op == STORE_FLUSH)
        return STEP_LOAD_FLUSH_STORE;
    if (store != READ_CACHE_SSD)
        return rig->is_saving ? STEP_SAVE_READ_STORE : STEP_LOAD_READ_STORE;
    if (op == STORE_READ)
        return offset ? STEP_LOAD_READ_INDEX : STEP_LOAD_READ_HEADER;
    if (!rig->is_saving)
        return op == STORE_WRITE ? STEP_LOAD_WRITE_HEADER : STEP_LOAD_FLUSH;
    if (op == STORE_WRITE)
        return offset ? STEP_SAVE_WRITE : STEP_SAVE_WRITE_HEADER;
    return rig->last_step == STEP_SAVE_WRITE_HEADER ? STEP_SAVE_FLUSH_HEADER : STEP_SAVE_FLUSH;
}

struct rig_waiter {
    struct store_waiter waiter;
    struct cache_rig *rig;
    struct rig_store *store;
    bool is_doomed;
};

/* An operation takes three events, so a doomed one is cut before or after it has taken effect. */
static int wait_for_store(struct store_waiter *base)
{
    struct rig_waiter *waiter = CONTAINER_OF(base, struct rig_waiter, waiter);
    struct cache_rig *rig = waiter->rig;
    for (uint64_t events = waiter->is_doomed ? random_below(&rig->world, 3) : 1; events > 0; events--)
        cache_rig_step(rig, NEVER_NS);
    if (!waiter->is_doomed)
        return 0;
    orphan(waiter->store);
    store_close(&waiter->store->faults.store);
    rig->tally.cuts[rig->last_step]++;
    cache_rig_cut_power(rig);
    return -ESHUTDOWN;
}

static void stop_waiting(struct store_waiter *waiter)
{
    (void)waiter;
}

static int run_synchronously(struct read_cache_stores *stores, unsigned store, enum store_op op, uint64_t offset,
                             uint64_t length, void *buffer)
{
    struct cache_rig *rig = CONTAINER_OF(stores, struct cache_rig, sync);
    struct rig_waiter waiter = {
        .waiter = {wait_for_store, stop_waiting},
        .rig = rig,
        .store = store == READ_CACHE_SSD ? &rig->ssd : &rig->members[store],
        .is_doomed = rig->steps_before_cut != RIG_NO_CUT && rig->steps_before_cut-- == 0,
    };
    rig->last_step = step_of(rig, store, op, offset);
    return sync_io_run(&waiter.waiter, fault_layer_open(&waiter.store->faults), op, offset, length, buffer);
}

int cache_rig_load(struct cache_rig *rig)
{
    for (unsigned member = 0; member < rig->member_count; member++)
        rig->sync.member_bytes[member] = rig->members[member].model.store.size_bytes;
    rig->index_fd =
        read_cache_create_index(rig->ssd_settings.size_bytes, rig->segment_pages, random_below(&rig->world, INT64_MAX));
    REQUIRE(&rig->world, rig->index_fd >= 0, "the index cannot be created");
    rig->is_saving = false;
    int finding = read_cache_load(rig->index_fd, &rig->sync, rig->stamp);
    world_trace(&rig->world, "a load finds %d", finding);
    rig->tally.warm_starts += finding == READ_CACHE_WARM;
    return finding;
}

int cache_rig_save(struct cache_rig *rig)
{
    rig->is_saving = true;
    int error = read_cache_save(rig->index_fd, &rig->sync, rig->stamp);
    world_trace(&rig->world, "a save ends with %d", error);
    return error;
}

void rig_store_scribble(struct rig_store *store, uint64_t offset, uint64_t length)
{
    struct medium *medium = &store->model.medium;
    random_fill(medium->world, medium->visible + offset, length);
    memcpy(medium->durable + offset, medium->visible + offset, length);
}

/* ---- The rig as a whole ---- */

static void init_store(struct cache_rig *rig, struct rig_store *store, const struct store_settings *settings,
                       const char *name)
{
    model_store_init(&store->model, &rig->world, settings, name);
    fault_layer_init(&store->faults, &rig->world, &store->model.store, 0);
}

void cache_rig_init(struct cache_rig *rig)
{
    static const char *const names[RIG_MAX_MEMBERS] = {"store0", "store1", "store2"};
    unsigned member_count = rig->member_count;
    ASSERT(member_count <= RIG_MAX_MEMBERS);
    for (unsigned member = 0; member < member_count; member++)
        init_store(rig, &rig->members[member], &rig->store_settings, names[member]);
    init_store(rig, &rig->ssd, &rig->ssd_settings, "ssd");
    rig->sync = (struct read_cache_stores){run_synchronously, rig->member_count, .head_bytes = PAGE};
    rig->host = (struct read_cache_host){host_now_ns, host_poll_at, host_health_changed};
    rig->poll.run = poll_cache;
    rig->stamp = 1;
    rig->steps_before_cut = RIG_NO_CUT;
    rig->index_fd = -1;
}

void cache_rig_destroy(struct cache_rig *rig)
{
    if (rig->cache)
        cache_rig_close(rig);
    cache_rig_end(rig);
    for (unsigned member = 0; member < rig->member_count; member++)
        model_store_destroy(&rig->members[member].model);
    model_store_destroy(&rig->ssd.model);
}
