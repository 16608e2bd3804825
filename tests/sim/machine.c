#include "machine.h"

#include "core/cache/cache.h"
#include "deferred.h"
#include "snapshots.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* What an arena may take beyond its data and the 2% for descriptors: 32 reserve frames, its header and rounding. */
#define ARENA_FIXED_BYTES (160 * KIB)

/* Frames and their records are both in RAM until the write ends, and one turn of the compressor takes eight units. */
#define COMPRESSING_BYTES (8 * COMPRESS_UNIT_BYTES)

static void open_disks(struct machine *machine)
{
    machine->budget = budget_create(machine->budget_bytes, machine->settings.disk_count);
    REQUIRE(machine->world, machine->budget, "cannot create a budget");
    for (unsigned i = 0; i < machine->settings.disk_count; i++) {
        host_open(&machine->hosts[i], machine->budget, random_between(machine->world, 0, machine->fence_ns));
        snapshots_reattach(&machine->hosts[i]);
    }
}

static void close_disks(struct machine *machine)
{
    machine->worker.arena_writes_to_live = 0;
    for (unsigned i = 0; i < machine->settings.disk_count; i++) {
        host_close(&machine->hosts[i]);
        client_abandon(&machine->hosts[i]);
    }
    budget_destroy(machine->budget);
}

void machine_init(struct machine *machine, struct world *world, const struct settings *settings)
{
    *machine = (struct machine){.world = world, .settings = *settings, .check_percent = 100};
    machine->budget_bytes = machine->excused_bytes = settings->budget_bytes;
    for (unsigned i = 0; i < settings->disk_count; i++)
        host_init(&machine->hosts[i], world, &machine->worker, settings, i);
    open_disks(machine);
}

void machine_destroy(struct machine *machine)
{
    close_disks(machine);
    for (unsigned i = 0; i < machine->settings.disk_count; i++)
        host_destroy(&machine->hosts[i]);
}

static bool survives_opening(struct machine *machine)
{
    if (setjmp(machine->worker.death))
        return false;
    open_disks(machine);
    return true;
}

void machine_kill_worker(struct machine *machine)
{
    struct world *world = machine->world;
    world->tally.deaths++;
    for (;; world->tally.rebuild_deaths++) {
        world_trace(world, "the worker dies");
        close_disks(machine);
        if (random_chance(world, machine->rebuild_death_percent))
            machine->worker.arena_writes_to_live = random_scale(world, 64);
        if (survives_opening(machine))
            break;
    }
    machine_check(machine);
}

static void restart_server(struct machine *machine, bool cuts_power)
{
    struct host *end = machine->hosts + machine->settings.disk_count;
    for (struct host *host = machine->hosts; host < end; host++) {
        if (!host_has_journal(host))
            continue;
        machine->world->tally.cuts[deferred_cut_point(host)] += cuts_power;
        host->safe_before_ns = deferred_safe_before_ns(host);
    }
    close_disks(machine);
    for (struct host *host = machine->hosts; host < end; host++) {
        host_end_io(host, cuts_power);
        snapshots_lose_source(host);
        host_reboot(host);
    }
    open_disks(machine);
}

void machine_kill_server(struct machine *machine)
{
    world_trace(machine->world, "the server is killed");
    restart_server(machine, false);
}

void machine_cut_power(struct machine *machine)
{
    world_trace(machine->world, "the power fails");
    machine->world->tally.power_cuts++;
    restart_server(machine, true);
}

void machine_check(struct machine *machine)
{
    struct world *world = machine->world;
    uint64_t granted_bytes = 0, resident_bytes = 0, allocated_bytes = 0;
    for (unsigned i = 0; i < machine->settings.disk_count; i++) {
        struct host *host = &machine->hosts[i];
        const char *broken = disk_check(host->disk);
        REQUIRE(world, !broken, "disk_check of disk %s: %s", host->name, broken);
        client_check(host);
        if (host_has_journal(host))
            deferred_check_lag(host);
        struct disk_stats stats;
        disk_get_stats(host->disk, &stats);
        resident_bytes += stats.resident_bytes;
        granted_bytes += (uint64_t)cache_granted_frames(disk_cache(host->disk)) * FRAME_BYTES;
        struct stat status;
        if (host->stack.compressed) {
            REQUIRE(world, !fstat(host->stack.heap_fd, &status), "the heap's descriptor was closed");
            allocated_bytes += status.st_blocks * 512;
            granted_bytes += host->stack.gauge.held_bytes;
        }
        REQUIRE(world, !fstat(host->arena_fd, &status), "the arena's descriptor was closed");
        allocated_bytes += status.st_blocks * 512;
    }
    if (granted_bytes <= machine->budget_bytes)
        machine->excused_bytes = machine->budget_bytes;
    /* The descriptors of frames that were once used are not given back. */
    uint64_t overhead_bytes = machine->settings.disk_count * (machine->settings.budget_bytes / 50 + ARENA_FIXED_BYTES);
    overhead_bytes += machine->hosts->stack.compressed ? COMPRESSING_BYTES : 0;
    uint64_t budget_bytes = machine->excused_bytes;
    REQUIRE(world, MAX(resident_bytes, allocated_bytes) <= budget_bytes + overhead_bytes,
            "over the budget of %" PRIu64 " bytes: %" PRIu64 " are resident and %" PRIu64 " allocated", budget_bytes,
            resident_bytes, allocated_bytes);
}

static bool survives_event(struct machine *machine, struct event *event)
{
    if (setjmp(machine->worker.death))
        return false;
    event->run(event);
    return true;
}

bool machine_step(struct machine *machine, uint64_t limit_ns)
{
    struct event *event = world_advance(machine->world, limit_ns);
    if (!event)
        machine->world->now_ns = limit_ns;
    else if (!survives_event(machine, event))
        machine_kill_worker(machine);
    if (!event || random_chance(machine->world, machine->check_percent))
        machine_check(machine);
    return event;
}

void machine_run_for(struct machine *machine, uint64_t duration_ns)
{
    uint64_t limit_ns = machine->world->now_ns + duration_ns;
    while (machine_step(machine, limit_ns))
        continue;
}

/* Time passes even if nothing is due, so that client_check ends a wait that nothing else would. */
static void step_or_wait(struct machine *machine)
{
    machine_step(machine, machine->world->now_ns + SECOND_NS);
}

struct submission {
    struct event event;
    struct host *host;
    struct order order;
};

static void run_submission(struct event *event)
{
    struct submission *submission = CONTAINER_OF(event, struct submission, event);
    client_submit(submission->host, submission->order);
}

int machine_perform(struct machine *machine, struct host *host, struct order order)
{
    int outcome = OUTCOME_PENDING;
    order.outcome = &outcome;
    struct submission submission = {.event.run = run_submission, .host = host, .order = order};
    world_schedule(machine->world, &submission.event, machine->world->now_ns);
    while (outcome == OUTCOME_PENDING)
        step_or_wait(machine);
    return outcome;
}

void machine_drain(struct machine *machine)
{
    for (unsigned i = 0; i < machine->settings.disk_count; i++)
        while (machine->hosts[i].request_count || !TAILQ_EMPTY(&machine->hosts[i].pins))
            step_or_wait(machine);
}

static bool is_clean(struct host *host)
{
    struct disk_stats stats;
    disk_get_stats(host->disk, &stats);
    return !stats.dirty_bytes && !stats.zeroing_bytes && !stats.in_flight_bytes;
}

static void wait_until_clean(struct machine *machine, struct host *host)
{
    uint64_t writing_ns = 8 * divide_up(host->size_bytes, ORACLE_PAGE_BYTES) * host_page_ns(host);
    uint64_t limit_ns =
        machine->world->now_ns + host->settings.delay_ns + TROUBLE_GAP_NS + writing_ns + host_gaps_ns(host);
    while (!is_clean(host))
        REQUIRE(machine->world, machine_step(machine, limit_ns), "disk %s stays dirty on healthy stores", host->name);
    oracle_flushed(&host->oracle, oracle_view_now(&host->oracle));
    host_check_durable(host, 0, host->size_bytes);
}

/* Where requests raced or died the oracle allows several values, but the disk and its stores must agree on one. */
static void compare_with_stores(struct machine *machine, struct host *host)
{
    uint8_t *bytes = allocate(host->size_bytes);
    for (uint64_t at = 0, run; at < host->size_bytes; at += run) {
        run = host_island_run(host, at, host->size_bytes - at);
        struct order order = {DISK_READ, .offset = at, .length = run, .copy = bytes + at};
        int outcome = machine_perform(machine, host, order);
        REQUIRE(machine->world, !outcome, "the last read of disk %s failed with %d", host->name, outcome);
    }
    if (host_is_durable(host)) {
        uint8_t *image = host_durable_image(host);
        struct view view = oracle_view_now(&host->oracle);
        bool differs = memcmp(bytes, image, host->size_bytes) != 0;
        for (uint64_t at = 0; differs && at < host->size_bytes; at++)
            REQUIRE(machine->world, bytes[at] == image[at] || oracle_is_undefined(&host->oracle, view, at),
                    "disk %s is clean, but differs from its stores at byte %" PRIu64, host->name, at);
        free(image);
    }
    free(bytes);
}

void machine_settle(struct machine *machine, bool sync)
{
    struct world *world = machine->world;
    for (unsigned i = 0; i < machine->settings.disk_count; i++) {
        struct host *host = &machine->hosts[i];
        if (sync || host->stack.log) {
            int outcome = machine_perform(machine, host, (struct order){.op = DISK_SYNC});
            REQUIRE(world, !outcome, "the last sync of disk %s failed with %d", host->name, outcome);
            REQUIRE(world, !host_undrained_bytes(host), "the last sync of disk %s left writes in a log", host->name);
        }
        wait_until_clean(machine, host);
        compare_with_stores(machine, host);
    }
    machine_run_for(machine, TROUBLE_GAP_NS);
    for (unsigned i = 0; i < machine->settings.disk_count; i++) {
        struct host *host = &machine->hosts[i];
        REQUIRE(world, !disk_pinned_frames(host->disk), "disk %s has leaked pins", host->name);
        const uint64_t *sent = host->layers[0].traffic.submitted;
        REQUIRE(world, !host->settings.stack.is_overlay || !(sent[STORE_WRITE] + sent[STORE_ZERO] + sent[STORE_TRIM]),
                "the base of overlay %s was sent a change", host->name);
    }
    bool may_keep = host_is_stacked(machine->hosts) && host_may_fill(machine->hosts);
    REQUIRE(world, machine->excused_bytes == machine->budget_bytes || may_keep,
            "idle disks hold on to an earlier, larger budget");
}
