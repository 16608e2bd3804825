#include "workload.h"

#include "changes.h"
#include "deferred.h"

#include <errno.h>
#include <inttypes.h>

/* The first are the values of enum disk_op. */
enum action {
    ACTION_PIN = DISK_EXTENTS + 1,
    ACTION_HOLD,
    ACTION_FAIL_STORE,
    ACTION_HANG_STORE,
    ACTION_FILL_STORE,
    ACTION_SLOW_STORE,
    ACTION_CHANGE_STORE,
    ACTION_SET_BUDGET,
    ACTION_SET_PACE,
    ACTION_GROW,
    ACTION_DOOM_WORKER,
    ACTION_KILL_WORKER,
    ACTION_CUT_POWER,
    ACTION_COUNT,
};

/* A run leaves some actions out and multiplies others, since an even mixture of everything reaches few extremes. */
static const unsigned usual_weights[ACTION_COUNT] = {
    [DISK_READ] = 200,         [DISK_WRITE] = 400,        [DISK_ZERO] = 50,        [DISK_TRIM] = 40,
    [DISK_FLUSH] = 30,         [DISK_SYNC] = 8,           [DISK_PREFETCH] = 15,    [DISK_EXTENTS] = 40,
    [ACTION_PIN] = 50,         [ACTION_HOLD] = 3,         [ACTION_FAIL_STORE] = 6, [ACTION_HANG_STORE] = 2,
    [ACTION_DOOM_WORKER] = 15, [ACTION_KILL_WORKER] = 3,  [ACTION_CUT_POWER] = 2,  [ACTION_FILL_STORE] = 2,
    [ACTION_SLOW_STORE] = 2,   [ACTION_CHANGE_STORE] = 2, [ACTION_SET_BUDGET] = 5, [ACTION_SET_PACE] = 2,
    [ACTION_GROW] = 5,
};

enum { STREAM_COUNT = 3, MAX_PINNED_FRAMES = 24, AIM_ACTIONS = 8 };

/* A zero across a gap is a thousand store operations, so a run has few. */
enum { MAX_GAP_ZEROES = 3 };

struct workload {
    struct machine *machine;
    struct world *world;
    unsigned weights[ACTION_COUNT], total_weight;
    unsigned actions_left, depth;
    unsigned hot_percent, stream_percent, fua_percent, unaligned_percent;
    uint64_t think_ns, long_bytes;
    uint64_t hot_offset, streams[STREAM_COUNT];
    bool kill_worker, cut_power; /* asked for by an event, and done between steps */
    enum cut_point aim;          /* in a brief run, a cut waits for this, so that short steps get their share */
    unsigned aimed_cuts_left;
    unsigned aim_from_actions_left;
    struct event tick, follow_up, let_writes_go;
};

static struct host *choose_host(struct workload *workload)
{
    return &workload->machine->hosts[random_below(workload->world, workload->machine->settings.disk_count)];
}

static void choose_range(struct workload *workload, const struct host *host, struct order *order)
{
    struct world *world = workload->world;
    uint64_t size_bytes = host->size_bytes;
    uint64_t unit = random_chance(world, workload->unaligned_percent) ? RANDOM_PICK(world, 1, 512) : 4 * KIB;
    uint64_t most_bytes =
        random_chance(world, 3) ? size_bytes : RANDOM_PICK(world, 4 * KIB, 12 * KIB, workload->long_bytes);
    uint64_t length = round_up(random_between(world, 1, most_bytes), unit), offset;
    if (random_chance(world, workload->stream_percent)) {
        uint64_t *stream = &workload->streams[random_below(world, STREAM_COUNT)];
        offset = *stream % size_bytes;
        *stream = MIN(offset + length, size_bytes);
    } else if (random_chance(world, workload->hot_percent)) {
        offset = round_down((workload->hot_offset + random_below(world, 16 * KIB)) % size_bytes, unit);
    } else if (random_chance(world, 5)) {
        offset = round_down(size_bytes - MIN(length, size_bytes), unit);
        length = size_bytes;
    } else {
        offset = round_down(random_below(world, size_bytes), unit);
    }
    order->offset = offset;
    order->length = MIN(length, size_bytes - offset);
}

static bool may_cross_gaps(const struct host *host, const struct order *order)
{
    if (order->op == DISK_ZERO || order->op == DISK_TRIM)
        return !(order->flags & DISK_NO_HOLE) && host->gap_zeroes < MAX_GAP_ZEROES;
    return order->op == DISK_EXTENTS;
}

static void submit(struct workload *workload, struct host *host, enum disk_op op)
{
    struct world *world = workload->world;
    struct order order = {.op = op};
    choose_range(workload, host, &order);
    if (op == DISK_ZERO && random_chance(world, 30))
        order.flags |= DISK_NO_HOLE;
    if (!may_cross_gaps(host, &order))
        order.length = host_island_run(host, order.offset, order.length);
    if (random_chance(world, 1))
        order.offset = RANDOM_PICK(world, host->size_bytes - order.length + 1, UINT64_MAX - order.length + 1);
    else if (op != DISK_EXTENTS && random_chance(world, 1))
        order.length = 0;
    if (op == DISK_WRITE)
        order.fill = random_chance(world, host->stack.compressed ? 40 : 80)
                         ? FILL_RANDOM
                         : RANDOM_PICK(world, FILL_ZEROES, FILL_PATCHY);
    if ((op == DISK_WRITE || op == DISK_ZERO || op == DISK_TRIM) && random_chance(world, workload->fua_percent))
        order.flags |= DISK_FUA;
    if ((op == DISK_READ || op == DISK_WRITE) && world->tally.requests % 4 == 0)
        order.flags |= DISK_BULK;
    if (random_chance(world, 10))
        order.then = &workload->follow_up;
    client_submit(host, order);
}

static void pin(struct workload *workload, struct host *host)
{
    struct order range;
    choose_range(workload, host, &range);
    uint64_t hold_ns = random_between(workload->world, 0, 20 * workload->think_ns);
    if (host->pinned_frames < MAX_PINNED_FRAMES)
        client_pin(host, range.offset, host_island_run(host, range.offset, MIN(range.length, 64 * KIB)), hold_ns);
}

static void trouble_store(struct world *world, struct host *host, enum action action)
{
    if (!host_model_count(host))
        return;
    struct fault_layer *store = &host->layers[random_below(world, host_model_count(host))];
    uint64_t most_ns = random_chance(world, 20) ? 2 * host->settings.store_timeout_ns : 30 * host_page_ns(host);
    uint64_t until_ns = world->now_ns + random_between(world, 0, most_ns);
    static const char *const texts[] = {
        [ACTION_FAIL_STORE] = "fails",
        [ACTION_HANG_STORE] = "hangs",
        [ACTION_FILL_STORE] = "is short of space",
        [ACTION_SLOW_STORE] = "is slow on purpose",
    };
    world_trace(world, "%s %s until %.6f", store->name, texts[action], (double)until_ns / SECOND_NS);
    if (action == ACTION_FILL_STORE) {
        store->thin_until_ns = until_ns;
        store->free_pages = random_below(world, 8);
        return;
    }
    if (action == ACTION_HANG_STORE) {
        fault_layer_hang(store, until_ns);
        return;
    }
    if (action == ACTION_SLOW_STORE) {
        store->slow_until_ns = MAX(store->slow_until_ns, until_ns);
        return;
    }
    store->fault.until_ns = until_ns;
    store->fault.ops = random_chance(world, 40) ? EVERY_STORE_OP : random_between(world, 1, EVERY_STORE_OP);
    store->fault.percent = RANDOM_PICK(world, 10, 50, 100, 100);
    store->fault.error = -(int)RANDOM_PICK(world, EIO, ENOSPC, ENOTCONN);
}

/* A store in use slows down or speeds up, and begins or ceases to refuse zeroes, trims and extents. */
static void change_store(struct world *world, struct host *host)
{
    if (!host_model_count(host))
        return;
    struct model_store *store = &host->stores[random_below(world, host_model_count(host))];
    struct store_settings settings = store->settings;
    world_trace(world, "%s takes on the speeds and refusals of", store->name);
    settings_choose_abilities(&settings, world);
    model_store_change(store, &settings);
    host->obstructed_ns = world->now_ns;
}

static void let_writes_go(struct event *event)
{
    struct machine *machine = CONTAINER_OF(event, struct workload, let_writes_go)->machine;
    for (unsigned i = 0; i < machine->settings.disk_count; i++)
        if (machine->hosts[i].holding_writes)
            client_hold_writes(&machine->hosts[i], false);
}

static unsigned choose_action(struct workload *workload)
{
    unsigned action = 0;
    for (uint64_t draw = random_below(workload->world, workload->total_weight); draw >= workload->weights[action];)
        draw -= workload->weights[action++];
    return action;
}

static void act(struct workload *workload, struct host *host, unsigned action)
{
    struct world *world = workload->world;
    switch (action) {
    case ACTION_PIN:
        pin(workload, host);
        break;
    case ACTION_HOLD:
        world_schedule(world, &workload->let_writes_go, world->now_ns + random_below(world, 50 * host_page_ns(host)));
        client_hold_writes(host, true);
        break;
    case ACTION_FAIL_STORE:
    case ACTION_HANG_STORE:
    case ACTION_FILL_STORE:
    case ACTION_SLOW_STORE:
        trouble_store(world, host, action);
        break;
    case ACTION_CHANGE_STORE:
        change_store(world, host);
        break;
    case ACTION_SET_BUDGET:
        change_budget_at_random(workload->machine);
        break;
    case ACTION_SET_PACE:
        change_pace_at_random(host);
        break;
    case ACTION_GROW:
        change_size_at_random(host);
        break;
    case ACTION_DOOM_WORKER:
        if (!workload->machine->worker.arena_writes_to_live)
            workload->machine->worker.arena_writes_to_live = random_scale(world, 1000);
        break;
    case ACTION_KILL_WORKER:
        workload->kill_worker = true;
        break;
    case ACTION_CUT_POWER:
        workload->cut_power = true;
        break;
    case DISK_SYNC:
        /* A sync is nothing to an overlay. Its reset is refused while it has snapshots. */
        if (host->settings.stack.is_overlay && !workload->machine->settings.has_snapshots)
            client_submit(host, (struct order){.op = DISK_RESET});
        else
            submit(workload, host, DISK_SYNC);
        break;
    default:
        submit(workload, host, action);
    }
}

static void tick(struct event *event)
{
    struct workload *workload = CONTAINER_OF(event, struct workload, tick);
    struct world *world = workload->world;
    struct host *host = choose_host(workload);
    if (host->request_count >= workload->depth) {
        /* Look again once something else has happened. */
        const struct event *next = TAILQ_FIRST(&world->events);
        uint64_t due_ns = MIN(next ? next->due_ns : NEVER_NS, world->now_ns + SECOND_NS);
        world_schedule(world, event, due_ns + random_between(world, 0, workload->think_ns));
        return;
    }
    uint64_t pause_ns = random_chance(world, 1) ? 8 * SECOND_NS : workload->think_ns * RANDOM_PICK(world, 0, 1, 2);
    if (--workload->actions_left)
        world_schedule(world, event, world->now_ns + random_between(world, 0, pause_ns));
    act(workload, host, choose_action(workload));
}

/* A frontend may submit its next request from inside `done`. */
static void follow_up(struct event *event)
{
    struct workload *workload = CONTAINER_OF(event, struct workload, follow_up);
    struct host *host = choose_host(workload);
    if (workload->actions_left)
        submit(workload, host, RANDOM_PICK(workload->world, DISK_READ, DISK_WRITE, DISK_FLUSH));
}

static void take_aim(struct workload *workload)
{
    workload->aim = random_below(workload->world, CUT_RECOVERY_READ_JOURNAL);
    workload->aim_from_actions_left =
        random_between(workload->world, workload->actions_left * 3 / 4, workload->actions_left);
}

static void cut_if_aimed(struct workload *workload)
{
    struct machine *machine = workload->machine;
    if (!workload->aimed_cuts_left || workload->actions_left > workload->aim_from_actions_left)
        return;
    /* Some runs never come to the point, such as one without flushes. */
    if (workload->actions_left + AIM_ACTIONS < workload->aim_from_actions_left) {
        take_aim(workload);
        workload->aim_from_actions_left = workload->actions_left;
    }
    if (deferred_cut_point(machine->hosts) != workload->aim || random_chance(workload->world, 70))
        return;
    /* The next worker starts in the middle of this step, or recovery with the stores' caches as it left them. */
    switch (random_below(workload->world, 8)) {
    case 0:
    case 1:
    case 2:
        machine_kill_worker(machine);
        workload->aim = RANDOM_PICK(workload->world, CUT_WRITE_RESET, CUT_FLUSH_RESET, CUT_WRITE_SEGMENTS, CUT_APPLYING,
                                    CUT_IN_PLACE);
        workload->aim_from_actions_left = workload->actions_left;
        return;
    case 3:
        machine_kill_server(machine);
        break;
    default:
        machine_cut_power(machine);
    }
    workload->aimed_cuts_left--;
    take_aim(workload);
}

/* Few and small requests, among which flushes and faults are common. */
static void make_brief(struct workload *workload)
{
    struct world *world = workload->world;
    workload->weights[DISK_READ] /= 4;
    workload->weights[DISK_FLUSH] = RANDOM_PICK(world, 20, 150, 400, 400);
    workload->weights[ACTION_FAIL_STORE] *= 2;
    workload->weights[ACTION_GROW] *= 3;
    workload->actions_left = RANDOM_PICK(world, 20, 40, 60);
    workload->long_bytes = 24 * KIB;
    workload->think_ns = host_page_ns(workload->machine->hosts) * RANDOM_PICK(world, 1, 4, 8, 16) / 4;
    workload->machine->check_percent = 2;
    workload->aimed_cuts_left = 3;
    take_aim(workload);
}

/* Few requests too, and enough faults, deaths and cuts for most runs to have some. */
static void make_stacked(struct workload *workload)
{
    struct world *world = workload->world;
    for (unsigned action = ACTION_FAIL_STORE; action < ACTION_COUNT; action++)
        workload->weights[action] *= action >= ACTION_KILL_WORKER ? 4 : 2;
    workload->weights[DISK_FLUSH] = RANDOM_PICK(world, 0, 30, 150, 400);
    workload->weights[DISK_SYNC] *= 2;
    workload->actions_left = random_chance(world, 1) ? 400 : RANDOM_PICK(world, 20, 40, 60);
    workload->long_bytes = workload->machine->hosts->size_bytes < MIB ? 24 * KIB : MIB;
    workload->think_ns *= RANDOM_PICK(world, 1, 4, 16);
    /* Pages are compressed once they have been idle for a few tenths of a second. */
    if (workload->machine->hosts->settings.stack.compression)
        workload->think_ns = RANDOM_PICK(world, workload->think_ns, 30 * MILLISECOND_NS, 200 * MILLISECOND_NS);
    workload->machine->check_percent = 1;
    if (host_has_journal(workload->machine->hosts) && workload->machine->settings.disk_count == 1) {
        workload->aimed_cuts_left = 1;
        take_aim(workload);
    }
}

/* Many requests, and nothing that would excuse a lag. */
static void make_flood(struct workload *workload)
{
    for (unsigned action = ACTION_PIN; action < ACTION_COUNT; action++)
        workload->weights[action] = 0;
    workload->weights[DISK_SYNC] = 0;
    workload->actions_left = 600;
    workload->machine->check_percent = 2;
}

static void choose_mixture(struct workload *workload)
{
    struct world *world = workload->world;
    struct machine *machine = workload->machine;
    for (unsigned action = 0; action < ACTION_COUNT; action++) {
        unsigned factor = action <= DISK_WRITE ? RANDOM_PICK(world, 1, 3) : RANDOM_PICK(world, 0, 0, 1, 2, 6);
        workload->weights[action] = usual_weights[action] * factor;
    }
    workload->actions_left = RANDOM_PICK(world, 30, 150, 400, 800);
    workload->depth = RANDOM_PICK(world, 1, 4, 16, 48);
    workload->hot_percent = RANDOM_PICK(world, 0, 30, 90);
    workload->stream_percent = RANDOM_PICK(world, 0, 0, 20, 90);
    workload->fua_percent = RANDOM_PICK(world, 0, 0, 3, 30);
    workload->unaligned_percent = RANDOM_PICK(world, 0, 30, 60, 100);
    workload->think_ns = host_page_ns(&machine->hosts[0]) / RANDOM_PICK(world, 1, 4, 50);
    workload->hot_offset = random_below(world, machine->hosts[0].size_bytes);
    machine->fence_ns = workload->think_ns * RANDOM_PICK(world, 0, 10, 100);
    machine->rebuild_death_percent = RANDOM_PICK(world, 0, 50);
    machine->check_percent = RANDOM_PICK(world, 2, 2, 10, 30);
    workload->long_bytes = 64 * KIB;
    for (unsigned i = 0; i < machine->settings.disk_count; i++) {
        machine->hosts[i].recovery_cut_percent = RANDOM_PICK(world, 0, 50, 75);
        machine->hosts[i].alteration_percent = RANDOM_PICK(world, 0, 0, 50);
        machine->hosts[i].stepped_percent = RANDOM_PICK(world, 0, 50, 100);
        machine->hosts[i].step_ns = workload->think_ns * RANDOM_PICK(world, 1, 4);
    }
    if (machine->settings.is_brief)
        make_brief(workload);
    if (machine->settings.is_stacked)
        make_stacked(workload);
    if (machine->settings.is_flood)
        make_flood(workload);
    for (unsigned action = 0; action < ACTION_COUNT; action++)
        workload->total_weight += workload->weights[action];
}

/* Lets the faults run out, with requests still waiting, and gives the disks time to notice. */
static void end_faults(struct workload *workload)
{
    struct machine *machine = workload->machine;
    struct world *world = workload->world;
    machine->worker.arena_writes_to_live = 0;
    uint64_t healthy_ns = world->now_ns;
    for (unsigned i = 0; i < machine->settings.disk_count; i++) {
        for (unsigned member = 0; member < host_model_count(&machine->hosts[i]); member++)
            healthy_ns = MAX(healthy_ns, fault_layer_healthy_ns(&machine->hosts[i].layers[member]));
    }
    if (workload->let_writes_go.armed)
        healthy_ns = MAX(healthy_ns, workload->let_writes_go.due_ns);
    machine_run_for(machine, healthy_ns - world->now_ns + TROUBLE_GAP_NS);
    machine_drain(machine);
}

/* Keeps writing until a flush ends, each write taking long enough for the stores to make a step. */
static void race_flush(struct workload *workload, struct host *host)
{
    int outcome;
    uint64_t most_writes = 200 + 8 * divide_up(host->size_bytes, ORACLE_PAGE_BYTES);
    most_writes += 2 * host_gaps_ns(host) / host_page_ns(host);
    for (unsigned i = 0; i < 8; i++)
        submit(workload, host, DISK_WRITE);
    client_submit(host, (struct order){host_has_journal(host) ? DISK_SYNC : DISK_FLUSH, .outcome = &outcome});
    for (uint64_t writes = 0; outcome == OUTCOME_PENDING; writes++) {
        REQUIRE(workload->world,
                writes < most_writes || host_hindered_ns(host) + TROUBLE_GAP_NS > workload->world->now_ns,
                "a flush of disk %s is starved by later writes", host->name);
        if (host->request_count <= workload->depth)
            submit(workload, host, DISK_WRITE);
        workload->machine->check_percent = 2;
        machine_run_for(workload->machine, host_page_ns(host) / 2);
    }
    machine_drain(workload->machine);
}

void workload_run(struct machine *machine)
{
    struct world *world = machine->world;
    struct workload workload = {
        .machine = machine,
        .world = world,
        .tick.run = tick,
        .follow_up.run = follow_up,
        .let_writes_go.run = let_writes_go,
    };
    choose_mixture(&workload);
    world_schedule(world, &workload.tick, world->now_ns);
    while (workload.actions_left) {
        machine_step(machine, NEVER_NS);
        if (workload.kill_worker)
            machine_kill_worker(machine);
        if (workload.cut_power)
            machine_cut_power(machine);
        workload.kill_worker = workload.cut_power = false;
        cut_if_aimed(&workload);
    }
    /* Only a replay shows what a write log holds. */
    if ((machine->settings.is_brief && !world->tally.power_cuts) ||
        (machine->hosts->stack.log && random_chance(world, 60)))
        machine_cut_power(machine);
    end_faults(&workload);
    if (random_chance(world, machine->settings.is_brief || machine->settings.is_stacked ? 5 : 30))
        race_flush(&workload, choose_host(&workload));
    machine_settle(machine, random_chance(world, 50));
}
