#include "deferred.h"

#include "core/writeback/state.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Stamps are made unique, so they run a nanosecond a write ahead of the clock. */
#define STAMP_SLACK_NS (10 * MICROSECOND_NS)

/* The promise of twice the delay counts a shorter one as this. */
#define LEAST_DELAY_NS (250 * MILLISECOND_NS)
#define GUESSED_BYTES_PER_SECOND (16 * MIB)
/* What the promise leaves out: an epoch's own round trips, each of which may queue behind the clients' reads. */
enum { ROUND_TRIPS = 64 };

const char *const cut_point_names[CUT_POINT_COUNT] = {
    [CUT_WAITING] = "waiting",
    [CUT_IN_PLACE] = "writing in place",
    [CUT_READ_WITNESSES] = "committing: reading witnesses",
    [CUT_WRITE_SEGMENTS] = "committing: writing segments",
    [CUT_FLUSH_SEGMENTS] = "committing: flushing segments",
    [CUT_WRITE_COMMIT] = "committing: writing the commit",
    [CUT_FLUSH_COMMIT] = "committing: flushing the commit",
    [CUT_APPLYING] = "applying",
    [CUT_WRITE_RETIREMENT] = "retiring: writing",
    [CUT_FLUSH_RETIREMENT] = "retiring: flushing",
    [CUT_WRITE_RESET] = "a new worker's reset: writing",
    [CUT_FLUSH_RESET] = "a new worker's reset: flushing",
    [CUT_RECOVERY_READ_JOURNAL] = "recovery: reading the journal",
    [CUT_RECOVERY_WRITE_JOURNAL] = "recovery: writing the journal",
    [CUT_RECOVERY_FLUSH_JOURNAL] = "recovery: flushing the journal",
    [CUT_RECOVERY_READ_STORE] = "recovery: reading a store",
    [CUT_RECOVERY_WRITE_STORE] = "recovery: writing a store",
    [CUT_RECOVERY_FLUSH_STORE] = "recovery: flushing a store",
};

enum cut_point deferred_cut_point(const struct host *host)
{
    const struct epochs *epochs = disk_writeback(host->disk)->epochs;
    enum journal_step step = epochs->journal.step;
    switch (epochs->phase) {
    case PHASE_COMMITTING:
        return CUT_READ_WITNESSES + (MAX(step, JOURNAL_READ_WITNESSES) - JOURNAL_READ_WITNESSES);
    case PHASE_APPLYING:
        return CUT_APPLYING;
    case PHASE_RETIRING:
        return step == JOURNAL_WRITE_STATE ? CUT_WRITE_RETIREMENT : CUT_FLUSH_RETIREMENT;
    case PHASE_RESETTING:
        return step == JOURNAL_WRITE_STATE ? CUT_WRITE_RESET : CUT_FLUSH_RESET;
    case PHASE_IN_PLACE:
        return CUT_IN_PLACE;
    default:
        return CUT_WAITING;
    }
}

struct recovery_run {
    struct store_waiter waiter;
    struct host *host;
    bool stopped;
    uint64_t events_to_live; /* 0 spares it */
    jmp_buf interruption;
};

static enum cut_point recovery_cut_point(struct host *host)
{
    const struct fault_layer *layer = host->layers;
    while (!layer->traffic.in_flight_count)
        layer++;
    enum cut_point first = layer == host_journal_layer(host) ? CUT_RECOVERY_READ_JOURNAL : CUT_RECOVERY_READ_STORE;
    return first + (layer->traffic.last_op == STORE_READ ? 0 : layer->traffic.last_op == STORE_FLUSH ? 2 : 1);
}

static void interrupt(struct recovery_run *recovery)
{
    struct host *host = recovery->host;
    bool cuts = random_chance(host->world, 80);
    world_trace(host->world, "recovery %s", cuts ? "loses power" : "is killed");
    host->world->tally.cuts[recovery_cut_point(host)] += cuts;
    host_close(host);
    host_end_io(host, cuts);
    longjmp(recovery->interruption, 1);
}

static int run_recovery(struct store_waiter *waiter)
{
    struct recovery_run *recovery = CONTAINER_OF(waiter, struct recovery_run, waiter);
    for (recovery->stopped = false; !recovery->stopped;) {
        REQUIRE(recovery->host->world,
                recovery_cut_point(recovery->host) != CUT_RECOVERY_WRITE_STORE ||
                    TAILQ_EMPTY(&host_journal(recovery->host)->medium.unflushed),
                "recovery replays a commit that a power cut could take back");
        if (recovery->events_to_live && !--recovery->events_to_live)
            interrupt(recovery);
        struct event *event = world_advance(recovery->host->world, NEVER_NS);
        REQUIRE(recovery->host->world, event, "recovery waits for nothing");
        event->run(event);
    }
    return 0;
}

static void stop_recovery(struct store_waiter *waiter)
{
    CONTAINER_OF(waiter, struct recovery_run, waiter)->stopped = true;
}

static int drive(struct recovery_run *recovery, const struct recovery_config *config, struct recovery_report *report)
{
    if (setjmp(recovery->interruption))
        return -EINTR;
    struct failure failure;
    int error = journal_recover(config, report, &failure);
    world_trace(recovery->host->world, "recovery: %s", error ? failure.text : report->replayed ? "replayed" : "clean");
    return error;
}

/* Nothing else runs on the machine meanwhile. */
static int attempt(struct host *host, struct recovery_config config, struct recovery_report *report,
                   uint64_t events_to_live)
{
    struct recovery_run recovery = {
        .waiter = {run_recovery, stop_recovery}, .host = host, .events_to_live = events_to_live};
    struct store *stores[SIM_MAX_STORES];
    for (unsigned i = 0; i < host->settings.store_count; i++)
        stores[i] = fault_layer_open(&host->layers[i]);
    config.waiter = &recovery.waiter;
    config.journal = fault_layer_open(host_journal_layer(host));
    config.stores = stores;
    config.store_count = host->settings.store_count;
    config.stripe_bytes = host->settings.stripe_bytes;

    struct event_queue others = TAILQ_HEAD_INITIALIZER(others);
    TAILQ_CONCAT(&others, &host->world->events, link);
    host_allow_submissions(host, true);
    int error = drive(&recovery, &config, report);
    host_allow_submissions(host, false);
    TAILQ_CONCAT(&host->world->events, &others, link);
    return error;
}

int deferred_try_recovery(struct host *host, struct recovery_config config, struct recovery_report *report)
{
    return attempt(host, config, report, 0);
}

void deferred_recover(struct host *host)
{
    struct world *world = host->world;
    for (uint64_t pause_ns = MILLISECOND_NS;;) {
        struct recovery_report report = {0};
        uint64_t store_errors = world->tally.store_errors;
        uint64_t events_to_live = random_chance(world, host->recovery_cut_percent) ? random_between(world, 1, 60) : 0;
        int error =
            attempt(host, (struct recovery_config){.identity = host->name, .adopt = true}, &report, events_to_live);
        world->tally.replays += report.replayed;
        if (!error)
            break;
        if (error == -EINTR)
            continue;
        REQUIRE(world,
                store_errors != world->tally.store_errors && (error == -EIO || error == -ENOSPC || error == -ENOTCONN),
                "recovery of disk %s refuses a journal that only crashes touched: %s", host->name, strerror(-error));
        world->now_ns += pause_ns;
        pause_ns = MIN(2 * pause_ns, 4 * SECOND_NS);
    }
    for (unsigned i = 0; i < host_home_count(host); i++)
        REQUIRE(world, TAILQ_EMPTY(&host->stores[i].medium.unflushed) || fault_layer_log_is_complete(&host->layers[i]),
                "recovery left store %s unflushed", host->stores[i].name);
}

bool deferred_is_committed(const struct host *host)
{
    const struct medium *medium = &host->stores[host->settings.store_count].medium;
    struct journal_commit commit;
    return journal_decode_state(medium->durable + JOURNAL_STATE_AT, &commit) == STATE_COMMITTED ||
           journal_decode_state(medium->visible + JOURNAL_STATE_AT, &commit) == STATE_COMMITTED;
}

static void check_segments(struct host *host, const struct journal_commit *commit)
{
    const struct medium *medium = &host_journal(host)->medium;
    uint64_t disk_pages = divide_up(host_spread_bytes(host), FRAME_BYTES);
    struct journal_segment segment;
    for (uint64_t at = JOURNAL_SEGMENTS_AT; at < commit->end_bytes; at += journal_segment_bytes(&segment)) {
        REQUIRE(
            host->world,
            journal_decode_segment(medium->durable + at, commit->end_bytes - at, &segment, &commit->id, at, disk_pages),
            "disk %s has written a commit whose segment at %" PRIu64 " is not durable", host->name, at);
        REQUIRE(host->world, segment.count, "disk %s has committed an empty segment, or no witness", host->name);
    }
}

void deferred_check_journal(struct host *host, bool has_sent_changes)
{
    const struct medium *medium = &host_journal(host)->medium;
    enum cut_point point = deferred_cut_point(host);
    struct journal_commit commit;
    if (point == CUT_FLUSH_COMMIT &&
        journal_decode_state(medium->visible + JOURNAL_STATE_AT, &commit) == STATE_COMMITTED)
        check_segments(host, &commit);
    if (point == CUT_APPLYING && has_sent_changes)
        REQUIRE(host->world, journal_decode_state(medium->durable + JOURNAL_STATE_AT, &commit) == STATE_COMMITTED,
                "disk %s applies an epoch whose commit is not durable", host->name);
    if (deferred_is_committed(host))
        REQUIRE(host->world, disk_arena_needs_journal(host->arena_fd),
                "a forced stop of disk %s would remove a journal that holds a commit", host->name);
    if (point <= CUT_FLUSH_SEGMENTS)
        REQUIRE(host->world, !deferred_is_committed(host), "disk %s goes on before its retirement is durable",
                host->name);
}

void deferred_check_image(struct host *host, uint64_t since_ns)
{
    struct world *world = host->world;
    REQUIRE(world, !deferred_is_committed(host), "the journal of disk %s is not retired", host->name);
    uint8_t *image = host_durable_image(host);
    bool is_allowed = oracle_was_possible(&host->oracle, image, since_ns);
    const char *complaint = is_allowed || !oracle_was_possible(&host->oracle, image, 0)
                                ? "is in a state that it never had, or from before a sync"
                                : "is further behind than it said";
    free(image);
    REQUIRE(world, is_allowed, "disk %s %s", host->name, complaint);
}

uint64_t deferred_safe_before_ns(struct host *host)
{
    struct disk_stats stats;
    disk_get_stats(host->disk, &stats);
    return host->world->now_ns - stats.behind_ns - STAMP_SLACK_NS;
}

/* Whether the disk has had an unhindered run, on stores of steady speed, since it last had nothing to write. */
static bool is_undisturbed(const struct host *host, uint64_t hindered_ns)
{
    for (unsigned i = 0; i < host_model_count(host); i++)
        if (host->stores[i].slowest_page_ns)
            return false;
    return host->caught_up_ns >= hindered_ns;
}

/* A store that streams more slowly than the throttle first guesses may be given two epochs of the whole disk. */
static uint64_t surprise_ns(const struct host *host)
{
    uint64_t slowest = GUESSED_BYTES_PER_SECOND;
    for (unsigned i = 0; i < host_model_count(host); i++) {
        const struct store_settings *store = &host->stores[i].settings;
        slowest = MIN(slowest, MIN(store->bytes_per_second, store->limits.zero_bytes_per_second ?: UINT64_MAX));
        uint64_t request_ns = MAX(store->limits.request_ns, store->latency_ns / JOURNAL_WRITES);
        slowest = MIN(slowest, store->max_io_bytes / 2 * SECOND_NS / request_ns);
    }
    return 2 * (transfer_ns(host->size_bytes, slowest) - transfer_ns(host->size_bytes, GUESSED_BYTES_PER_SECOND));
}

void deferred_check_lag(struct host *host)
{
    uint64_t delay_ns = host->settings.delay_ns, page_ns = host_page_ns(host), hindered_ns = host_hindered_ns(host);
    /* The longest pause between attempts on a store that has failed. */
    if (host->world->tally.store_errors)
        hindered_ns += SECOND_NS;

    /* After any trouble the memory may be full, and all of it has to be read, journaled and written. */
    uint64_t pages = MIN(host->memory_bytes, 3 * host->size_bytes) / ORACLE_PAGE_BYTES;
    uint64_t most_ns = 2 * delay_ns + (64 + 4 * pages) * page_ns + host_gaps_ns(host);
    if (is_undisturbed(host, hindered_ns))
        most_ns = MIN(most_ns, 2 * MAX(delay_ns, LEAST_DELAY_NS) + ROUND_TRIPS * page_ns + surprise_ns(host));

    uint64_t since_ns = deferred_safe_before_ns(host);
    since_ns = MAX(since_ns, hindered_ns);
    REQUIRE(host->world, host->world->now_ns <= since_ns + most_ns,
            "disk %s is %" PRIu64 " ns behind on healthy stores, and may be only %" PRIu64, host->name,
            host->world->now_ns - since_ns, most_ns);
}
