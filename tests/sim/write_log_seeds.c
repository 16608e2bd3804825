/* Random runs of the write log: each seed picks the stores, the operations, the faults and the moments of the cuts. */
#include "seed_runs.h"
#include "write_log_rig.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MOST_CALLS = 12, SEEDS_FOR_EVERY_STEP = 1000 };

/* How one run of the disk behaves, from its start to its end. */
struct habits {
    unsigned background_percent, flush_percent;
    uint64_t hot_pages, pause_ns;
    bool members_fail, ssd_fails;
};

static struct store_settings draw_store(struct world *world, uint64_t size_bytes, uint64_t longest_latency_ns)
{
    struct store_settings store = {.size_bytes = size_bytes};
    store.block_bytes = RANDOM_PICK(world, 512, 4096);
    store.max_io_bytes = RANDOM_PICK(world, 4 * KIB, 16 * KIB, MIB, MIB);
    store.bytes_per_second = RANDOM_PICK(world, 10 * MIB, GIB);
    store.latency_ns = random_between(world, MICROSECOND_NS, longest_latency_ns);
    store.jitter_ns = RANDOM_PICK(world, 0, longest_latency_ns);
    store.refused_ops = RANDOM_PICK(world, 0, 0, 1U << STORE_ZERO, 1U << STORE_ZERO | 1U << STORE_TRIM);
    store.trim_effect = RANDOM_PICK(world, TRIM_ZEROES, TRIM_KEEPS, TRIM_SCRAMBLES);
    return store;
}

static struct log_rig_settings draw_settings(struct world *world)
{
    struct log_rig_settings settings = {.member_count = RANDOM_PICK(world, 1, 1, 1, 2, 3)};
    for (unsigned member = 0; member < settings.member_count; member++) {
        /* Only a large member has room for a zero that is too long to be logged. */
        uint64_t size_bytes = RANDOM_PICK(world, 4, 8, 8, 18, 18, 70) * LOG_PAGE_BYTES;
        size_bytes += RANDOM_PICK(world, 0, 0, 1536);
        settings.members[member] = draw_store(world, size_bytes, 2 * MILLISECOND_NS);
    }
    uint64_t ssd_bytes = random_between(world, 18, 40) * LOG_PAGE_BYTES;
    settings.ssd = draw_store(world, ssd_bytes, RANDOM_PICK(world, 100 * MICROSECOND_NS, MILLISECOND_NS));
    settings.buffer_bytes = random_between(world, 16, 40) * LOG_PAGE_BYTES;
    settings.tuning.delay_ns = RANDOM_PICK(world, 0, 3 * MILLISECOND_NS, 5 * SECOND_NS, 5 * SECOND_NS);
    settings.tuning.store_timeout_ns = RANDOM_PICK(world, SECOND_NS, 30 * SECOND_NS);
    settings.tuning.max_rate = RANDOM_PICK(world, 0, 0, 0, MIB);
    return settings;
}

static struct habits draw_habits(struct world *world)
{
    struct habits habits;
    habits.background_percent = RANDOM_PICK(world, 0, 0, 50, 90, 100);
    habits.flush_percent = RANDOM_PICK(world, 10, 30, 50);
    habits.hot_pages = RANDOM_PICK(world, 3, LOG_RIG_PAGES);
    habits.pause_ns = RANDOM_PICK(world, 200 * MICROSECOND_NS, MILLISECOND_NS, 4 * MILLISECOND_NS);
    habits.members_fail = random_chance(world, 25);
    habits.ssd_fails = random_chance(world, 20);
    return habits;
}

static void submit_one(struct log_rig *rig, const struct habits *habits)
{
    struct world *world = &rig->world;
    unsigned member = (unsigned)random_below(world, rig->settings.member_count);
    if (random_chance(world, habits->flush_percent)) {
        bool drain = random_chance(world, 10);
        if (!rig->is_flushing[member])
            log_rig_submit(rig, member, (struct store_io){.op = STORE_FLUSH, .drain = drain}, 0, 0);
        return;
    }
    struct store_io io = {.op = RANDOM_PICK(world, STORE_WRITE, STORE_WRITE, STORE_WRITE, STORE_WRITE, STORE_WRITE,
                                            STORE_READ, STORE_READ, STORE_ZERO, STORE_TRIM, STORE_EXTENT)};
    io.is_background = random_chance(world, habits->background_percent);
    io.keep_allocated = random_chance(world, 30);
    uint64_t pages = log_rig_page_count(rig, member), first = random_below(world, MIN(pages, habits->hot_pages));
    uint64_t count = random_scale(world, MIN(pages - first, 6));
    if (io.op == STORE_READ || io.op == STORE_WRITE) {
        count = MIN(count, rig->stores[member]->max_io_bytes / LOG_PAGE_BYTES);
    } else if (pages > 66 && random_chance(world, 50)) {
        first = random_below(world, 4);
        count = pages - first;
    }
    if (!store_op_changes(io.op) || log_rig_may_change(rig, member, first, count))
        log_rig_submit(rig, member, io, first, count);
}

static void upset(struct world *world, struct fault_layer *layer, uint64_t longest_ns)
{
    uint64_t until_ns = world->now_ns + random_scale(world, longest_ns / MICROSECOND_NS) * MICROSECOND_NS;
    world_trace(world, "%s is in trouble", layer->name);
    if (random_chance(world, 25)) {
        layer->hung_until_ns = until_ns;
        return;
    }
    layer->fault = (struct store_fault){.until_ns = until_ns};
    layer->fault.ops = RANDOM_PICK(world, 1U << STORE_FLUSH, 1U << STORE_WRITE, ~0U);
    layer->fault.percent = RANDOM_PICK(world, 30, 100);
    layer->fault.error = -(int)RANDOM_PICK(world, EIO, ENOSPC);
    layer->fault.until_ns = MAX(until_ns, world->now_ns + 2 * MILLISECOND_NS);
}

static void perhaps_grow(struct log_rig *rig, unsigned percent)
{
    struct world *world = &rig->world;
    if (rig->settings.member_count == 1 && log_rig_page_count(rig, 0) + 4 <= LOG_RIG_PAGES &&
        random_chance(world, percent))
        log_rig_grow(rig, 0, RANDOM_PICK(world, 512, 2560, 4 * LOG_PAGE_BYTES));
}

static void disturb(struct log_rig *rig, const struct habits *habits)
{
    struct world *world = &rig->world;
    if (habits->members_fail && random_chance(world, 10)) {
        rig->may_lose_unflushed = true;
        upset(world, &rig->faults[random_below(world, rig->settings.member_count)], 50 * MILLISECOND_NS);
    }
    if (habits->ssd_fails && random_chance(world, 10)) {
        upset(world, rig->ssd, 60 * SECOND_NS);
        rig->mark_error = random_chance(world, 15) ? -EROFS : 0;
        rig->may_lose_unflushed |= rig->mark_error != 0;
        rig->is_ssd_gone = random_chance(world, 20);
    }
    if (random_chance(world, 3))
        log_rig_kill_worker(rig);
    perhaps_grow(rig, 1);
    /* After a second without an awaited change, those in the background skip the log again. */
    if (random_chance(world, habits->background_percent ? 8 : 1))
        log_rig_run_for(rig, 1100 * MILLISECOND_NS);
}

static unsigned count_calls(const struct log_rig *rig)
{
    unsigned count = 0;
    for (const struct log_call *call = TAILQ_FIRST(&rig->calls); call; call = TAILQ_NEXT(call, link))
        count++;
    return count;
}

static void end_run(struct log_rig *rig, const struct habits *habits)
{
    struct world *world = &rig->world;
    uint64_t ending = random_below(world, 10);
    /* Giving up takes so little time that few cuts would fall into it by chance. */
    if (ending < 4 && habits->ssd_fails) {
        rig->is_ssd_gone = true;
        log_rig_kill_worker(rig);
        log_rig_run_for(rig, random_scale(world, 20000) * MICROSECOND_NS);
    }
    if (ending < 7) {
        log_rig_cut_power(rig);
        return;
    }
    if (ending == 7) {
        log_rig_kill_server(rig);
        return;
    }
    rig->mark_error = 0;
    log_rig_run_for(rig, 100 * MILLISECOND_NS);
    log_rig_stop(rig);
    if (ending == 8)
        log_rig_cut_power(rig);
}

static void simulate(struct log_rig *rig)
{
    struct world *world = &rig->world;
    const struct log_rig_settings settings = draw_settings(world);
    log_rig_init(rig, &settings);
    rig->start_cut_percent = 25;
    for (uint64_t runs = random_between(world, 1, 2); runs > 0; runs--) {
        log_rig_start(rig);
        const struct habits habits = draw_habits(world);
        for (uint64_t steps = random_between(world, 4, 60); steps > 0; steps--) {
            disturb(rig, &habits);
            if (count_calls(rig) < MOST_CALLS)
                submit_one(rig, &habits);
            log_rig_run_for(rig, random_below(world, habits.pause_ns));
        }
        end_run(rig, &habits);
        perhaps_grow(rig, 10);
    }
    log_rig_start(rig);
    log_rig_destroy(rig);
}

/* Prints how many cuts fell in each step, and returns whether every step that can happen had one. */
static bool report(const struct log_tally *tally, uint64_t seed_count)
{
    static const char *const phases[LOG_PHASES] = {"serving", "giving up", "given up", "replay", "beginning"};
    static const char *const steps[LOG_STEPS] = {"at rest",        "write record", "flush log",
                                                 "write member",   "flush member", "write header",
                                                 "write its copy", "read member",  "read log"};
    const unsigned members = 1U << STEP_WRITE_MEMBER | 1U << STEP_FLUSH_MEMBER | 1U << STEP_READ_MEMBER;
    const unsigned header = 1U << STEP_WRITE_HEADER | 1U << STEP_WRITE_HEADER_COPY | 1U << STEP_FLUSH_LOG;
    const unsigned expected[LOG_PHASES] = {
        [PHASE_SERVING] = members | header | 1U << STEP_AT_REST | 1U << STEP_WRITE_RECORD,
        [PHASE_GIVING_UP] = members,
        [PHASE_GIVEN_UP] = members | 1U << STEP_AT_REST,
        [PHASE_REPLAY] = members | header | 1U << STEP_READ_LOG,
        [PHASE_BEGINNING] = header | 1U << STEP_FLUSH_MEMBER | 1U << STEP_READ_MEMBER,
    };
    printf("%" PRIu64 " seeds: %" PRIu64 " flushes, %" PRIu64 " drains, %" PRIu64 " errors, %" PRIu64
           " deaths, %" PRIu64 " replays, %" PRIu64 " stale logs\n",
           seed_count, tally->flushes, tally->drains, tally->errors, tally->deaths, tally->replays, tally->stale_logs);
    bool is_complete = true;
    for (enum log_phase phase = 0; phase < LOG_PHASES; phase++) {
        printf("cuts, %s:", phases[phase]);
        for (enum log_step step = 0; step < LOG_STEPS; step++) {
            if (expected[phase] >> step & 1)
                printf(" %s %" PRIu64 ";", steps[step], tally->cuts[phase][step]);
            is_complete &= tally->cuts[phase][step] || !(expected[phase] >> step & 1);
        }
        putchar('\n');
    }
    return is_complete || seed_count < SEEDS_FOR_EVERY_STEP;
}

int main(int argc, char **argv)
{
    const struct seed_runs runs = seed_runs_begin(argc, argv, false);
    struct log_tally tally = {0};
    for (uint64_t seed = runs.first; seed < runs.first + runs.count; seed++) {
        struct log_rig *rig = allocate(sizeof *rig);
        rig->tally = tally;
        seed_runs_init_world(&runs, &rig->world, seed);
        simulate(rig);
        tally = rig->tally;
        free(rig);
    }
    return report(&tally, runs.count) ? EXIT_SUCCESS : EXIT_FAILURE;
}
