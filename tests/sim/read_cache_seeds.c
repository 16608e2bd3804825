/*
 * Random runs of the read cache: any requests and faults, workers that die, and power cuts in every step.
 *
 * Usage: read_cache_seeds [--trace] FIRST_SEED [COUNT]
 */
#include "read_cache_rig.h"
#include "seed_runs.h"

#include <inttypes.h>
#include <stdlib.h>

/* So many seeds cut the power in every step many times over. */
enum { COVERING_SEEDS = 1000 };

static const char *const step_names[STEP_COUNT] = {
    "loading: flushing the store",
    "loading: reading the header",
    "loading: comparing the store",
    "loading: reading the index",
    "loading: clearing the flag",
    "loading: flushing that",
    "serving: idle",
    "serving: reading the SSD",
    "serving: writing a segment",
    "serving: reading the store",
    "serving: changing the store",
    "serving: flushing the store",
    "saving: reading the store",
    "saving: writing the index",
    "saving: flushing that",
    "saving: setting the flag",
    "saving: flushing the flag",
};

struct run {
    struct cache_rig rig;
    /*
     * Whether the stamp ends when a run begins, as the stores' notes see to. If not, the SSD's flag is the only guard,
     * so no worker starts while that may be set.
     */
    bool has_notes;
    uint64_t next_stamp;
    unsigned change_percent;
    bool has_store_faults, has_ssd_faults;
};

/* ---- The settings ---- */

static struct store_settings choose_store(struct world *world, uint64_t size_bytes, uint64_t most_latency_ns)
{
    struct store_settings store = {.size_bytes = size_bytes, .bytes_per_second = GIB};
    store.block_bytes = RANDOM_PICK(world, 512, 4096);
    store.max_io_bytes = RANDOM_PICK(world, 2 * PAGE, 16 * PAGE, MIB);
    store.latency_ns = random_scale(world, most_latency_ns);
    store.jitter_ns = random_scale(world, most_latency_ns);
    store.trim_effect = RANDOM_PICK(world, TRIM_ZEROES, TRIM_KEEPS, TRIM_SCRAMBLES);
    store.refused_ops = RANDOM_PICK(world, 0, 0, 1U << STORE_TRIM, 1U << STORE_ZERO);
    return store;
}

static void choose_settings(struct run *run)
{
    struct cache_rig *rig = &run->rig;
    struct world *world = &rig->world;
    uint64_t store_bytes = random_between(world, 4, 24) * PAGE;
    store_bytes += RANDOM_PICK(world, 0, 0, 512, 3000);
    rig->member_count = RANDOM_PICK(world, 1, 1, 2, 3);
    rig->store_settings = choose_store(world, store_bytes, 4 * MILLISECOND_NS);
    rig->segment_pages = RANDOM_PICK(world, 1, 2, 4, 8);
    uint64_t segment_count = random_between(world, 3, 64 / rig->segment_pages);
    rig->ssd_settings = choose_store(world, segment_count * rig->segment_pages * PAGE, MILLISECOND_NS);
    rig->ssd_settings.starts_blank = true;
    rig->timeout_ns = RANDOM_PICK(world, MILLISECOND_NS, SECOND_NS);
    run->has_notes = random_chance(world, 50);
    run->change_percent = RANDOM_PICK(world, 5, 20, 50);
    run->has_store_faults = rig->flushes_may_fail = random_chance(world, 40);
    run->has_ssd_faults = random_chance(world, 50);
}

/* ---- While a worker serves ---- */

static void submit_any(struct run *run)
{
    struct cache_rig *rig = &run->rig;
    struct world *world = &rig->world;
    unsigned member = random_below(world, rig->member_count);
    const struct store *store = rig->tops[member];
    enum store_op op = STORE_READ;
    if (random_chance(world, run->change_percent))
        op = RANDOM_PICK(world, STORE_WRITE, STORE_WRITE, STORE_WRITE, STORE_ZERO, STORE_TRIM, STORE_FLUSH, STORE_FLUSH,
                         STORE_EXTENT);
    if (op == STORE_FLUSH) {
        cache_rig_submit(rig, member, op, 0, 0);
        return;
    }
    uint64_t unit = random_chance(world, 85) ? PAGE : store->block_bytes;
    uint64_t offset = round_down(random_below(world, store->size_bytes), unit);
    uint64_t length = random_scale(world, 8) * unit;
    cache_rig_submit(rig, member, op, offset, MIN(MIN(length, store->max_io_bytes), store->size_bytes - offset));
}

static void make_fail(struct world *world, struct rig_store *store)
{
    struct store_fault *fault = &store->faults.fault;
    fault->ops = RANDOM_PICK(world, EVERY_STORE_OP, 1U << STORE_READ, 1U << STORE_WRITE, 1U << STORE_FLUSH);
    fault->percent = RANDOM_PICK(world, 30, 100);
    fault->error = -(int)RANDOM_PICK(world, EIO, ENOSPC);
    fault->until_ns = world->now_ns + random_scale(world, 30) * MILLISECOND_NS;
}

static void trouble_ssd(struct cache_rig *rig)
{
    struct world *world = &rig->world;
    uint64_t offset = random_below(world, rig->ssd_settings.size_bytes);
    if (random_chance(world, 40))
        make_fail(world, &rig->ssd);
    else if (random_chance(world, 40))
        rig->ssd.faults.hung_until_ns = world->now_ns + random_scale(world, 3000) * MILLISECOND_NS;
    else
        rig_store_scribble(&rig->ssd, offset, random_scale(world, rig->ssd_settings.size_bytes - offset));
}

static void kill_worker(struct cache_rig *rig)
{
    world_trace(&rig->world, "the worker dies");
    rig->tally.deaths++;
    cache_rig_close(rig);
    if (random_chance(&rig->world, 30))
        cache_rig_scramble_index(rig);
    if (random_chance(&rig->world, 10))
        model_store_grow(&rig->members[0].model, PAGE - rig->members[0].model.store.size_bytes % PAGE);
    cache_rig_open(rig);
}

static void serve(struct run *run)
{
    struct cache_rig *rig = &run->rig;
    struct world *world = &rig->world;
    for (uint64_t steps = random_between(world, 5, 60); steps > 0; steps--) {
        for (uint64_t count = random_scale(world, 3); count > 0; count--)
            submit_any(run);
        cache_rig_run_for(rig, random_scale(world, 8000) * MICROSECOND_NS);
        uint64_t dice = random_below(world, 100);
        if (dice < 2)
            kill_worker(rig);
        else if (dice < 7 && run->has_store_faults)
            make_fail(world, &rig->members[random_below(world, rig->member_count)]);
        else if (dice < 11 && run->has_ssd_faults)
            trouble_ssd(rig);
        else if (dice < 14)
            model_store_land_orphans(&rig->ssd.model);
        else if (dice < 24)
            cache_rig_run_for(rig, 200 * MILLISECOND_NS);
    }
}

/* ---- Starts and stops ---- */

static void plan_cut(struct cache_rig *rig)
{
    rig->steps_before_cut = random_chance(&rig->world, 25) ? (int)random_below(&rig->world, 10) : RIG_NO_CUT;
}

/* Returns whether the server is up. */
static bool start(struct run *run)
{
    struct cache_rig *rig = &run->rig;
    plan_cut(rig);
    rig->sync.sample_pages = RANDOM_PICK(&rig->world, 0, 0, 0, 2);
    int finding = cache_rig_load(rig);
    if (run->has_notes)
        rig->stamp = 0;
    if (finding < 0 && !run->has_notes)
        cache_rig_end(rig);
    return rig->index_fd >= 0;
}

static void flush_all(struct cache_rig *rig)
{
    cache_rig_finish_requests(rig);
    for (unsigned member = 0; member < rig->member_count; member++)
        cache_rig_submit(rig, member, STORE_FLUSH, 0, 0);
    cache_rig_finish_requests(rig);
}

/* A disk saves its cache only once it is drained, but the cache must not depend on that. */
static void stop(struct run *run)
{
    struct cache_rig *rig = &run->rig;
    if (random_chance(&rig->world, 60))
        flush_all(rig);
    cache_rig_close(rig);
    plan_cut(rig);
    if (run->has_notes)
        rig->stamp = ++run->next_stamp;
    cache_rig_save(rig);
    if (rig->index_fd >= 0 && run->has_notes && random_chance(&rig->world, 15)) {
        world_trace(&rig->world, "the worker dies at the end of its stop, and the next one serves on");
        cache_rig_open(rig);
        serve(run);
        cache_rig_close(rig);
    }
    if (run->has_notes && (rig->index_fd < 0 || !read_cache_is_saved(rig->index_fd)))
        rig->stamp = 0;
    cache_rig_end(rig);
}

static void use_store_without_cache(struct run *run)
{
    struct cache_rig *rig = &run->rig;
    rig_store_scribble(&rig->members[0], PAGE, 3 * PAGE);
    rig->stamp = run->has_notes ? 0 : rig->stamp + 1;
}

static void simulate(struct run *run)
{
    struct cache_rig *rig = &run->rig;
    struct world *world = &rig->world;
    choose_settings(run);
    cache_rig_init(rig);
    for (uint64_t boots = random_between(world, 2, 4); boots > 0; boots--) {
        if (!start(run))
            continue;
        cache_rig_open(rig);
        serve(run);
        if (random_chance(world, 70))
            stop(run);
        if (rig->cache || random_chance(world, 50))
            cache_rig_cut_power(rig);
        if (random_chance(world, 10))
            use_store_without_cache(run);
    }
    cache_rig_destroy(rig);
}

/* Returns whether the cuts fell everywhere that they should. */
static bool report(const struct cache_tally *tally, uint64_t count)
{
    printf("%" PRIu64 " seeds passed: %" PRIu64 " pages checked, %" PRIu64 " served from the cache, %" PRIu64
           " warm starts, %" PRIu64 " worker deaths\n",
           count, tally->checked_pages, tally->hit_pages, tally->warm_starts, tally->deaths);
    bool is_covered = count < COVERING_SEEDS || tally->hit_pages > tally->checked_pages / 10;
    for (int step = 0; count >= COVERING_SEEDS && step < STEP_COUNT; step++) {
        printf("%10" PRIu64 " cuts while %s%s\n", tally->cuts[step], step_names[step],
               tally->cuts[step] ? "" : ": FAILED, there must be some");
        is_covered &= tally->cuts[step] > 0;
    }
    return is_covered;
}

int main(int argc, char **argv)
{
    const struct seed_runs runs = seed_runs_begin(argc, argv, false);
    struct cache_tally tally = {0};
    for (uint64_t seed = runs.first; seed < runs.first + runs.count; seed++) {
        struct run run = {.rig.tally = tally};
        seed_runs_init_world(&runs, &run.rig.world, seed);
        simulate(&run);
        tally = run.rig.tally;
    }
    return report(&tally, runs.count) ? EXIT_SUCCESS : EXIT_FAILURE;
}
