#include "changes.h"

#include "core/cache/cache.h"

#include <inttypes.h>
#include <string.h>

/* Every check of a disk takes time by its size. */
#define LARGEST_DISK_BYTES (4 * MIB)

void change_budget(struct machine *machine, uint64_t budget_bytes)
{
    struct world *world = machine->world;
    unsigned count = machine->settings.disk_count;
    world_trace(world, "the budget becomes %" PRIu64 " bytes", budget_bytes);
    world->activity++;
    machine->budget_bytes = budget_bytes;
    machine->excused_bytes = MAX(machine->excused_bytes, budget_bytes);
    for (struct host *host = machine->hosts; host < machine->hosts + count; host++) {
        host->limit_bytes = budget_bytes;
        host->sure_bytes = count == 1 ? budget_bytes : DISK_MIN_MEMORY_BYTES;
        host->obstructed_ns = world->now_ns;
    }
    budget_resize(machine->budget, budget_bytes);
    for (struct host *host = machine->hosts; host < machine->hosts + count; host++) {
        struct failure failure;
        REQUIRE(world, disk_set_memory(host->disk, budget_bytes, &failure) == 0, "%s", failure.text);
        stacking_retune(host);
    }
}

void change_budget_at_random(struct machine *machine)
{
    struct world *world = machine->world;
    uint64_t share_bytes = DISK_MIN_MEMORY_BYTES, most_bytes = machine->settings.budget_bytes;
    for (struct host *host = machine->hosts; host < machine->hosts + machine->settings.disk_count; host++) {
        /*
         * A memory disk may yet fill what it has been granted, and would then have to keep it. Any other disk may be
         * left with too little, as when its writers outrun the check of a new budget.
         */
        if (host->stack.compressed)
            share_bytes = DISK_MIN_COMPRESSING_BYTES;
        else if (!host->settings.store_count || (host_may_fill(host) && machine->settings.disk_count > 1))
            share_bytes = MAX(share_bytes, (uint64_t)cache_granted_frames(disk_cache(host->disk)) * FRAME_BYTES);
    }
    uint64_t least_bytes = MIN(share_bytes * machine->settings.disk_count, most_bytes);
    uint64_t some_bytes = round_down(random_between(world, least_bytes, most_bytes), FRAME_BYTES);
    change_budget(machine, RANDOM_PICK(world, least_bytes, some_bytes, most_bytes));
}

void change_pace_at_random(struct host *host)
{
    struct world *world = host->world;
    struct disk_settings *settings = &host->settings;
    settings->delay_ns = RANDOM_PICK(world, 0, 1, 50, 5000) * MILLISECOND_NS;
    settings->max_rate = RANDOM_PICK(world, 0, 0, MIB, 20 * MIB);
    settings->store_timeout_ns = RANDOM_PICK(world, 4, 10, 30) * SECOND_NS;
    host->retuned_ns = world->now_ns;
    host->least_timeout_ns = MIN(host->least_timeout_ns, settings->store_timeout_ns);
    world_trace(world, "%s takes delay %" PRIu64 " ns, max rate %" PRIu64 ", timeout %" PRIu64 " ns", host->name,
                settings->delay_ns, settings->max_rate, settings->store_timeout_ns);
    world->activity++;
    host->obstructed_ns = world->now_ns;
    disk_retune(host->disk, settings->delay_ns, settings->max_rate, settings->store_timeout_ns);
    stacking_retune(host);
}

/* A sparse disk grows by a gap and an island. */
static uint64_t choose_added_bytes(const struct host *host)
{
    if (host->settings.islands.gap_bytes)
        return host->settings.islands.island_bytes;
    return round_up(random_scale(host->world, 512 * KIB), host->stack.top_count ? FRAME_BYTES : 1);
}

static void grow_store(struct host *host)
{
    struct model_store *store = &host->stores[0];
    uint64_t added_bytes = choose_added_bytes(host);
    model_store_grow(store, added_bytes);
    if (host->settings.spill) {
        memset(store->medium.durable + host->size_bytes, 0, added_bytes);
        memset(store->medium.visible + host->size_bytes, 0, added_bytes);
    }
    host->layers[0].store.size_bytes = store->store.size_bytes;
    REQUIRE(host->world, store_try_grow(host->stack.tops[0], store->store.size_bytes) == 0, "a layer does not grow");
    world_trace(host->world, "%s grows to %" PRIu64, store->name, store->medium.size_bytes);
}

/* The new size is settled before the disk hears of it, as it is by the keeper. host_open finishes the change. */
static void grow_disk(struct host *host, uint64_t size_bytes)
{
    struct world *world = host->world;
    world_trace(world, "disk %s grows to %" PRIu64, host->name, size_bytes);
    world->activity++;
    oracle_grow(&host->oracle, host_is_durable(host) ? host->stores[0].medium.durable : NULL, size_bytes);
    host->size_bytes = size_bytes;
    if (host->settings.store_count)
        layout_init(&host->layout, &size_bytes, 1, 0);
    if (random_chance(world, 10))
        host->worker->arena_writes_to_live = 1;
    stacking_grow(host);
    host_finish_growing(host);
}

void change_size_at_random(struct host *host)
{
    unsigned store_count = host->settings.store_count;
    if (store_count > 1 || (host->stack.top_count && host->size_bytes % FRAME_BYTES) ||
        host->size_bytes > LARGEST_DISK_BYTES)
        return;
    if (host->settings.stack.is_overlay)
        return;
    if (!store_count) {
        grow_disk(host, host->size_bytes + choose_added_bytes(host));
        return;
    }
    bool has_grown = host->stores[0].medium.size_bytes > host->size_bytes;
    if (!has_grown)
        grow_store(host);
    if (has_grown || random_chance(host->world, 50))
        grow_disk(host, host->stores[0].medium.size_bytes);
}
