#include "host.h"

#include "core/writeback/writeback.h"
#include "deferred.h"
#include "writer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_IDLE_POLLS_PER_SECOND = 1000, POLLS_PER_HEAP_STEP = 4 };

static uint64_t now_ns(struct disk_host *hooks)
{
    return CONTAINER_OF(hooks, struct host, hooks)->world->now_ns;
}

static void poll_by(struct host *host, uint64_t due_ns)
{
    if (host->fenced || due_ns == NEVER_NS)
        return;
    due_ns = MAX(due_ns, host->world->now_ns) + random_between(host->world, 0, host->settings.poll_lag_ns);
    if (!host->poll.armed || due_ns < host->poll.due_ns)
        world_schedule(host->world, &host->poll, due_ns);
}

static void wake(struct disk_host *hooks)
{
    poll_by(CONTAINER_OF(hooks, struct host, hooks), 0);
}

static void health_changed(struct disk_host *hooks, const struct store *store, int error)
{
    struct host *host = CONTAINER_OF(hooks, struct host, hooks);
    world_trace(host->world, "%s reports health %d", store->name, error);
    bool has_failed = host_is_stacked(host) ? host_has_had_trouble(host)
                                            : CONTAINER_OF(store, struct fault_layer, store)->trouble_ended_ns != 0;
    /* A compressed store really is full if its budget has fallen below what it holds. */
    const struct compress_gauge *gauge = &host->stack.gauge;
    has_failed |= error == -ENOSPC && host->stack.compressed && host->limit_bytes < host->memory_bytes &&
                  gauge->held_bytes >= gauge->limit_bytes;
    has_failed |= error == -ETIMEDOUT && host_was_retuned_behind_slow_log(host);
    REQUIRE(host->world, !error || has_failed, "store %s is reported as failing, but never failed", store->name);
}

static void before_arena_store(struct disk_host *hooks)
{
    struct worker *worker = CONTAINER_OF(hooks, struct host, hooks)->worker;
    if (worker->arena_writes_to_live && !--worker->arena_writes_to_live)
        longjmp(worker->death, 1);
}

static int before_commit(struct disk_host *hooks)
{
    return CONTAINER_OF(hooks, struct host, hooks)->commit_error;
}

static void check_not_spinning(struct host *host)
{
    struct world *world = host->world;
    if (host->polled_activity != world->activity || world->now_ns > host->idle_since_ns + SECOND_NS) {
        host->polled_activity = world->activity;
        host->idle_since_ns = world->now_ns;
        host->idle_polls = host->heap_steps = 0;
    }
    /* Compressing is work that no model store sees, but there is only so much of it to do. */
    uint64_t working_polls = MIN(host->heap_steps, host->size_bytes / FRAME_BYTES) * POLLS_PER_HEAP_STEP;
    REQUIRE(world, ++host->idle_polls <= MAX_IDLE_POLLS_PER_SECOND + working_polls,
            "disk %s spins: its polls do nothing", host->name);
}

void host_allow_submissions(struct host *host, bool allow)
{
    for (unsigned i = 0; i < host_model_count(host); i++)
        host->layers[i].may_submit = allow || host_is_stacked(host);
}

static bool is_held(const struct host *host, uint64_t offset)
{
    const struct cache *cache = disk_cache(host->disk);
    uint64_t page = islands_spread(host->settings.islands, offset) / FRAME_BYTES;
    uint32_t frame = cache_find(cache, page);
    return (frame != NO_FRAME && cache_tag(cache, frame).dirty) || cache_find_range(cache, page);
}

/* How many bytes at this place of a member, from the start, the view allows after a power cut that spares nothing. */
static uint64_t allowed_if_cut(const struct host *host, struct view view, uint64_t offset, struct place place)
{
    const uint8_t *durable = host->stores[place.member].medium.durable + place.offset;
    if (!host->layers[place.member].log_bytes)
        return oracle_allowed(&host->oracle, view, offset, durable, place.run_bytes);
    uint8_t *replayed = duplicate(durable, place.run_bytes);
    fault_layer_replay(&host->layers[place.member], place.offset, place.run_bytes, replayed);
    uint64_t good = oracle_allowed(&host->oracle, view, offset, replayed, place.run_bytes);
    free(replayed);
    return good;
}

/* A page that the cache no longer holds as dirty must be safe whichever unflushed writes a store loses. */
static void check_unflushed_is_held(struct host *host, unsigned member)
{
    const struct medium *medium = &host->stores[member].medium;
    struct view view = oracle_view_now(&host->oracle);
    for (const struct unflushed *write = TAILQ_FIRST(&medium->unflushed); write; write = TAILQ_NEXT(write, link)) {
        uint64_t end = MIN(write->offset + write->length, host->layout.member_bytes[member]);
        for (uint64_t at = round_down(write->offset, FRAME_BYTES); at < end; at += FRAME_BYTES) {
            uint64_t offset = layout_disk_offset(&host->layout, member, at), length = MIN(FRAME_BYTES, end - at);
            REQUIRE(host->world,
                    is_held(host, offset) ||
                        allowed_if_cut(host, view, offset, (struct place){member, at, length}) == length,
                    "disk %s has let go of the page at %" PRIu64 ", which is not yet durable", host->name, offset);
        }
    }
}

/* It is the end of a flush that lets the cache forget anything. */
static void check_after_flushes(struct host *host)
{
    for (unsigned member = 0; member < host->settings.store_count && host_is_durable(host); member++) {
        if (host->layers[member].has_ended_flush && !host->stack.marked_run)
            check_unflushed_is_held(host, member);
        host->layers[member].has_ended_flush = false;
    }
}

static uint64_t count_changes(const struct host *host)
{
    uint64_t count = 0;
    for (const struct fault_layer *layer = host->layers; layer < host->layers + host->settings.store_count; layer++)
        count += layer->traffic.submitted[STORE_WRITE] + layer->traffic.submitted[STORE_ZERO];
    return count;
}

static void run_poll(struct event *event)
{
    struct host *host = CONTAINER_OF(event, struct host, poll);
    if (host->fenced) {
        host_end_io(host, false);
        host_check_durable(host, 0, host->size_bytes);
        stacking_pass_fence(host);
        host->fenced = false;
        host->obstructed_ns = host->world->now_ns;
    }
    world_trace(host->world, "  %s polls", host->name);
    check_not_spinning(host);
    uint64_t changes = count_changes(host);
    host_allow_submissions(host, true);
    uint64_t due_ns = disk_poll(host->disk);
    host_allow_submissions(host, false);
    check_after_flushes(host);
    if (host_has_journal(host))
        deferred_check_journal(host, count_changes(host) > changes);
    if (host_has_journal(host) && writeback_oldest_ns(disk_writeback(host->disk)) == NEVER_NS)
        host->caught_up_ns = host->world->now_ns;
    poll_by(host, due_ns);
}

uint8_t *host_durable_image(const struct host *host)
{
    uint8_t *image = allocate(host->size_bytes);
    for (uint64_t offset = 0; offset < host->size_bytes;) {
        struct place place = layout_locate(&host->layout, offset);
        memcpy(image + offset, host->stores[place.member].medium.durable + place.offset, place.run_bytes);
        fault_layer_replay(&host->layers[place.member], place.offset, place.run_bytes, image + offset);
        offset += place.run_bytes;
    }
    return image;
}

void host_check_durable(struct host *host, uint64_t offset, uint64_t length)
{
    for (uint64_t end = offset + length; host_is_durable(host) && !host->stack.marked_run && offset < end;) {
        struct place place = layout_locate(&host->layout, offset);
        const struct model_store *store = &host->stores[place.member];
        uint64_t run = MIN(place.run_bytes, end - offset);
        /* A power cut may keep none of the unflushed writes, or all of them. */
        struct view view = oracle_view_durable(&host->oracle);
        uint64_t good = allowed_if_cut(host, view, offset, (struct place){place.member, place.offset, run});
        good = oracle_allowed(&host->oracle, view, offset, store->medium.visible + place.offset, good);
        REQUIRE(host->world, good == run, "byte %" PRIu64 " (%" PRIu64 " of store %s) is not durable as promised",
                offset + good, place.offset + good, store->name);
        offset += run;
    }
}

void host_check_drained(struct host *host, struct view view)
{
    for (uint64_t offset = 0; host_is_durable(host) && offset < host->size_bytes;) {
        struct place place = layout_locate(&host->layout, offset);
        const struct model_store *store = &host->stores[place.member];
        uint64_t good = place.run_bytes;
        if (host->stack.tops[place.member]->needs_drain)
            good = oracle_allowed(&host->oracle, view, offset, store->medium.durable + place.offset, good);
        REQUIRE(host->world, good == place.run_bytes, "a sync has not taken byte %" PRIu64 " down to store %s",
                offset + good, store->name);
        offset += place.run_bytes;
    }
}

uint64_t host_undrained_bytes(const struct host *host)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; host->stack.log && i < host->stack.top_count; i++)
        bytes += store_get_status(host->stack.tops[i]).undrained_bytes;
    for (unsigned i = 0; i < host_model_count(host); i++) {
        struct store_status top = store_get_status(&host->layers[i].store);
        REQUIRE(host->world, top.below_count == 1 && top.below[0] == &host->stores[i].store,
                "the status of %s does not lead to the store below it", top.name);
        struct store_status bottom = store_get_status(top.below[0]);
        REQUIRE(host->world, !bottom.below_count, "the status of %s has a store below a leaf", bottom.name);
        bytes += top.undrained_bytes + bottom.undrained_bytes;
    }
    return bytes;
}

static void power_on(struct host *host)
{
    struct failure failure;
    host->arena_fd = disk_create_arena(host->name, host_spread_bytes(host), host->memory_bytes, &failure);
    REQUIRE(host->world, host->arena_fd >= 0, "%s", failure.text);
    if (host->settings.spill)
        medium_erase(&host->stores[0].medium);
    stacking_start(host);
    uint8_t *image = host_is_durable(host) || host->settings.stack.is_overlay ? host_durable_image(host) : NULL;
    oracle_init(&host->oracle, image, host->size_bytes);
    free(image);
}

static void power_off(struct host *host)
{
    stacking_end(host);
    close(host->arena_fd);
    oracle_destroy(&host->oracle);
}

static void lay_out(struct host *host)
{
    uint64_t member_bytes[SIM_MAX_STORES];
    for (unsigned i = 0; i < host->settings.store_count; i++)
        member_bytes[i] = host->stores[i].settings.size_bytes;
    if (host->settings.store_count) {
        layout_init(&host->layout, member_bytes, host->settings.store_count, host->settings.stripe_bytes);
        host->size_bytes = host->layout.size_bytes;
    }
    world_trace(host->world, "disk %s has %" PRIu64 " bytes", host->name, host->size_bytes);
}

static void init_store(struct host *host, unsigned index, const struct store_settings *settings, char letter)
{
    model_store_init(&host->stores[index], host->world, settings, (char[]){host->name[0], letter, 0});
    fault_layer_init(&host->layers[index], host->world, &host->stores[index].store, settings->log_room_bytes);
}

void host_init(struct host *host, struct world *world, struct worker *worker, const struct settings *settings,
               unsigned index)
{
    const struct disk_settings *disk = &settings->disks[index];
    *host = (struct host){
        .hooks = {now_ns, wake, health_changed, before_arena_store, before_commit, writer_before_wait},
        .world = world,
        .worker = worker,
        .settings = *disk,
        .name = {(char)('a' + index)},
        .size_bytes = disk->size_bytes,
        .memory_bytes = settings->budget_bytes,
        .limit_bytes = settings->budget_bytes,
        .least_timeout_ns = disk->store_timeout_ns,
        .sure_bytes = settings->disk_count == 1 ? settings->budget_bytes : DISK_MIN_MEMORY_BYTES,
        .poll.run = run_poll,
    };
    TAILQ_INIT(&host->requests);
    TAILQ_INIT(&host->pins);
    TAILQ_INIT(&host->writers);
    for (unsigned i = 0; i < disk->store_count; i++)
        init_store(host, i, &disk->stores[i], (char)('0' + i));
    lay_out(host);
    if (host_has_journal(host))
        init_store(host, disk->store_count, &disk->journal, 'j');
    stacking_init(host);
    for (enum fast_store kind = 0; kind < FAST_STORE_KINDS; kind++) {
        if (!disk->stack.fast[kind].size_bytes)
            continue;
        host->stack.fast[kind] = &host->layers[host_model_count(host)];
        init_store(host, host_model_count(host), &disk->stack.fast[kind], "scl"[kind]);
        host->fast_count++;
    }
    host_allow_submissions(host, false);
    if (host_has_journal(host))
        deferred_recover(host);
    power_on(host);
}

void host_destroy(struct host *host)
{
    for (unsigned i = 0; i < host_model_count(host); i++) {
        fault_layer_destroy(&host->layers[i]);
        model_store_destroy(&host->stores[i]);
    }
    power_off(host);
}

void host_finish_growing(struct host *host)
{
    struct failure failure;
    REQUIRE(host->world, disk_grow(host->disk, host_spread_bytes(host), &failure) == 0, "%s", failure.text);
    REQUIRE(host->world, disk_size(host->disk) == host_spread_bytes(host), "disk %s has the wrong size", host->name);
}

void host_open(struct host *host, struct budget *budget, uint64_t fence_ns)
{
    const struct disk_mode mode = {
        .durability = host->settings.durability,
        .has_store = host->settings.store_count && !host->settings.spill,
        .spills = host->settings.spill || host->stack.fast[FAST_SPILL],
        .compresses = host->settings.stack.compression != COMPRESSION_NONE,
        .overlay = host->settings.stack.is_overlay,
    };
    stacking_open(host);
    struct disk_config config = {
        .host = &host->hooks,
        .budget = budget,
        .arena_fd = host->arena_fd,
        .memory_bytes = host->limit_bytes,
        .store_count = host->stack.top_count,
        .stripe_bytes = host->settings.stripe_bytes,
        .policy = disk_policy_for(mode),
        .gauge = mode.compresses ? &host->stack.gauge : NULL,
        .pageout = host->settings.pageout,
        .max_rate = host->settings.max_rate,
        .delay_ns = host->settings.delay_ns,
        .store_timeout_ns = host->settings.store_timeout_ns,
    };
    for (unsigned i = 0; i < config.store_count; i++)
        config.stores[i] = host->stack.tops[i];
    if (host_has_journal(host)) {
        config.journal = fault_layer_open(host_journal_layer(host));
        config.run_id = random_below(host->world, UINT64_MAX);
    }
    host->fenced = true;
    struct failure failure;
    /* disk_open sets the handle before its first arena write, so a disk that dies there can be closed. */
    REQUIRE(host->world, disk_open(&config, &host->disk, &failure) == 0, "%s", failure.text);
    host_finish_growing(host);
    world_schedule(host->world, &host->poll, host->world->now_ns + fence_ns);
}

void host_close(struct host *host)
{
    struct arena arena = host->disk ? *cache_arena(disk_cache(host->disk)) : (struct arena){0};
    host_allow_submissions(host, false);
    for (unsigned i = 0; i < host_model_count(host); i++) {
        fault_layer_let_go(&host->layers[i]);
        model_store_orphan(&host->stores[i], &arena);
    }
    /* A journal, and a store in recovery, are in no stack. Closing any other twice does no harm. */
    stacking_close(host);
    for (unsigned i = 0; i < host_model_count(host); i++)
        store_close(&host->layers[i].store);
    if (host->disk)
        disk_close(host->disk);
    host->disk = NULL;
    host->holding_writes = false;
    world_schedule(host->world, &host->poll, NEVER_NS);
}

/* When the power comes back, the layer's log is replayed before anybody uses the store. */
static void cut_power(struct model_store *store, struct fault_layer *layer)
{
    model_store_cut_power(store);
    fault_layer_replay(layer, 0, store->medium.size_bytes, store->medium.durable);
    fault_layer_replay(layer, 0, store->medium.size_bytes, store->medium.visible);
    fault_layer_empty_log(layer);
}

void host_end_io(struct host *host, bool cuts_power)
{
    for (unsigned i = 0; i < host_model_count(host); i++) {
        if (cuts_power)
            cut_power(&host->stores[i], &host->layers[i]);
        else
            model_store_land_orphans(&host->stores[i]);
    }
}

/* While the machine is down, a store is resized, or comes back behind another driver. */
static void alter_stores(struct host *host)
{
    struct world *world = host->world;
    if (!host_is_durable(host) || !random_chance(world, host->alteration_percent))
        return;
    struct model_store *store = &host->stores[random_below(world, host->settings.store_count)];
    if (host->settings.store_count == 1 && !host->settings.islands.gap_bytes && random_chance(world, 50)) {
        model_store_grow(store, random_scale(world, 64 * KIB));
        world_trace(world, "%s grows to %" PRIu64, store->name, store->store.size_bytes);
        return;
    }
    struct store_settings settings = store->settings;
    world_trace(world, "%s comes back with", store->name);
    settings_choose_abilities(&settings, world);
    model_store_replace(store, &settings);
}

void host_reboot(struct host *host)
{
    alter_stores(host);
    stacking_replay(host);
    if (host_has_journal(host)) {
        deferred_recover(host);
        deferred_check_image(host, host->safe_before_ns);
        host->safe_before_ns = 0;
    }
    host_check_durable(host, 0, host->size_bytes);
    power_off(host);
    lay_out(host);
    power_on(host);
}

bool host_has_had_trouble(const struct host *host)
{
    for (unsigned i = 0; i < host_model_count(host); i++)
        if (host->layers[i].trouble_ended_ns)
            return true;
    return false;
}

bool host_was_retuned_behind_slow_log(const struct host *host)
{
    uint64_t now_ns = host->world->now_ns;
    return host->stack.log && host->retuned_ns == now_ns && host->stack.fast[FAST_WRITE_LOG]->pressed_until_ns > now_ns;
}

uint64_t host_hindered_ns(const struct host *host)
{
    bool obstructed = host->fenced || host->holding_writes || !TAILQ_EMPTY(&host->pins);
    uint64_t hindered_ns = obstructed ? host->world->now_ns : host->obstructed_ns;
    for (unsigned i = 0; i < host_model_count(host); i++)
        hindered_ns = MAX(hindered_ns, MAX(host->layers[i].trouble_ended_ns, host->layers[i].pressed_until_ns));
    return hindered_ns;
}

uint64_t host_page_ns(const struct host *host)
{
    uint64_t page_ns = 10 * MICROSECOND_NS;
    for (unsigned i = 0; i < host_model_count(host); i++)
        page_ns = MAX(page_ns, model_store_page_ns(&host->stores[i]));
    if (host->settings.max_rate)
        page_ns = MAX(page_ns, ORACLE_PAGE_BYTES * SECOND_NS / host->settings.max_rate);
    return page_ns + host->settings.poll_lag_ns;
}

uint64_t host_gaps_ns(const struct host *host)
{
    /* A store is sent at most a gibibyte of zeroes at a time. */
    return host->gap_zeroes * (host_spread_bytes(host) - host->size_bytes) / GIB * host_page_ns(host);
}
