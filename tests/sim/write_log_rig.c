#include "write_log_rig.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_IDLE_POLLS = 1000 };
#define LONGEST_CALL_NS (600 * SECOND_NS)

/* ---- What each page may hold ---- */

static uint64_t size_of(const struct log_rig *rig, unsigned member)
{
    return rig->settings.members[member].size_bytes;
}

uint64_t log_rig_page_count(const struct log_rig *rig, unsigned member)
{
    return divide_up(size_of(rig, member), LOG_PAGE_BYTES);
}

/* A written sector names its place in its first bytes, and its version in all the rest. */
static void fill_sector(uint8_t *sector, unsigned member, uint64_t offset, uint8_t version)
{
    uint32_t place = (uint32_t)(offset + member + 1);
    memset(sector, version, MEDIUM_SECTOR_BYTES);
    memcpy(sector, &place, sizeof place);
}

static bool is_version(const struct page_history *history, uint8_t version, unsigned member, uint64_t offset,
                       const uint8_t *sector)
{
    uint8_t expected[MEDIUM_SECTOR_BYTES];
    if (history->ops[version] == STORE_TRIM)
        return true;
    bool is_missing =
        offset % LOG_PAGE_BYTES + history->missing_sectors[version] * MEDIUM_SECTOR_BYTES >= LOG_PAGE_BYTES;
    if (history->ops[version] == STORE_ZERO || is_missing)
        return is_all_zero((const char *)sector, MEDIUM_SECTOR_BYTES);
    if (sector[MEDIUM_SECTOR_BYTES - 1] != version)
        return false;
    fill_sector(expected, member, offset, version);
    return memcmp(sector, expected, sizeof expected) == 0;
}

/* Whether each sector of the page is of this version or a later one. */
static bool holds_since(const struct log_rig *rig, unsigned member, uint64_t page, const uint8_t *bytes, uint8_t oldest)
{
    const struct page_history *history = &rig->pages[member][page];
    uint64_t start = page * LOG_PAGE_BYTES, end = MIN(start + LOG_PAGE_BYTES, size_of(rig, member));
    for (uint64_t offset = start; offset < end; offset += MEDIUM_SECTOR_BYTES) {
        int version = history->newest;
        while (version >= oldest && !is_version(history, (uint8_t)version, member, offset, bytes + (offset - start)))
            version--;
        if (version < oldest)
            return false;
    }
    return true;
}

static const uint8_t *durable_page(const struct log_rig *rig, unsigned member, uint64_t page)
{
    return rig->models[member].medium.durable + page * LOG_PAGE_BYTES;
}

bool log_rig_is_stored(const struct log_rig *rig, unsigned member, uint64_t page)
{
    return holds_since(rig, member, page, durable_page(rig, member, page), rig->pages[member][page].newest);
}

static void check_member(struct log_rig *rig, unsigned member)
{
    for (uint64_t page = 0; page < log_rig_page_count(rig, member); page++) {
        uint8_t version = rig->pages[member][page].durable;
        REQUIRE(&rig->world, holds_since(rig, member, page, durable_page(rig, member, page), version),
                "member %u has lost version %u of page %" PRIu64 ", which was flushed", member, version, page);
    }
}

void log_rig_check_members(struct log_rig *rig)
{
    for (unsigned member = 0; member < rig->settings.member_count; member++)
        check_member(rig, member);
}

/* ---- The layer's caller ---- */

static void free_call(struct log_call *call)
{
    TAILQ_REMOVE(&call->rig->calls, call, link);
    free(call->bytes);
    free(call);
}

static void end_flush(struct log_call *call)
{
    struct log_rig *rig = call->rig;
    rig->is_flushing[call->member] = false;
    if (call->io.error)
        return;
    for (uint64_t page = 0; page < LOG_RIG_PAGES; page++)
        rig->pages[call->member][page].durable = MAX(rig->pages[call->member][page].durable, call->versions[page]);
    ++*(call->io.drain ? &rig->tally.drains : &rig->tally.flushes);
    if (call->io.drain)
        check_member(rig, call->member);
}

static uint8_t oldest_visible(const struct log_call *call, uint64_t page)
{
    const struct log_rig *rig = call->rig;
    return rig->may_lose_unflushed ? MIN(call->versions[page], call->durable_versions[page]) : call->versions[page];
}

static void check_answer(struct log_call *call, uint64_t page)
{
    static const uint8_t zeroes[LOG_PAGE_BYTES];
    const struct store_io *io = &call->io;
    struct log_rig *rig = call->rig;
    uint64_t at = page * LOG_PAGE_BYTES - io->offset;
    bool is_called_zero =
        io->op == STORE_EXTENT && io->extent.flags & EXTENT_ZERO && at + LOG_PAGE_BYTES <= io->extent.length;
    if (io->op == STORE_READ || is_called_zero)
        REQUIRE(&rig->world,
                holds_since(rig, call->member, page, is_called_zero ? zeroes : call->bytes + at,
                            oldest_visible(call, page)),
                "%s of page %" PRIu64 " of member %u is older than version %u", is_called_zero ? "an extent" : "a read",
                page, call->member, oldest_visible(call, page));
}

static void call_ended(struct store_io *io)
{
    struct log_call *call = CONTAINER_OF(io, struct log_call, io);
    struct log_rig *rig = call->rig;
    world_trace(&rig->world, "member %u: op %d at %" PRIu64 "+%" PRIu64 " ends (%d)", call->member, io->op, io->offset,
                io->length, io->error);
    rig->last_error = io->error ? io->error : rig->last_error;
    rig->tally.errors += io->error != 0;
    REQUIRE(&rig->world, !io->error || io->error == -EOPNOTSUPP || rig->may_lose_unflushed || rig->mark_error,
            "an operation failed with %d, though no member has", io->error);
    if (io->op == STORE_FLUSH)
        end_flush(call);
    if (io->op == STORE_EXTENT && !io->error)
        REQUIRE(&rig->world, io->extent.length > 0 && io->extent.length <= io->length, "an extent has a bad length");
    for (uint64_t page = io->offset / LOG_PAGE_BYTES; page * LOG_PAGE_BYTES < io->offset + io->length; page++) {
        struct page_history *history = &rig->pages[call->member][page];
        if (store_op_changes(io->op))
            history->is_changing = false;
        if (store_op_changes(io->op) && !io->error)
            history->ended = history->unflushed = history->newest;
        else if (!io->error)
            check_answer(call, page);
    }
    free_call(call);
}

bool log_rig_may_change(const struct log_rig *rig, unsigned member, uint64_t first_page, uint64_t page_count)
{
    for (uint64_t page = first_page; page < first_page + page_count; page++)
        if (rig->pages[member][page].is_changing || rig->pages[member][page].newest == UINT8_MAX)
            return false;
    return true;
}

static void begin_change(struct log_call *call, uint64_t first_page, uint64_t page_count)
{
    struct log_rig *rig = call->rig;
    ASSERT(log_rig_may_change(rig, call->member, first_page, page_count));
    for (uint64_t page = first_page; page < first_page + page_count; page++) {
        struct page_history *history = &rig->pages[call->member][page];
        history->ops[++history->newest] = (uint8_t)call->io.op;
        uint64_t page_end = (page + 1) * LOG_PAGE_BYTES,
                 missing_bytes = page_end - MIN(page_end, size_of(rig, call->member));
        history->missing_sectors[history->newest] = (uint8_t)(missing_bytes / MEDIUM_SECTOR_BYTES);
        history->is_changing = true;
    }
    for (uint64_t at = 0; call->bytes && at < call->io.length; at += MEDIUM_SECTOR_BYTES)
        fill_sector(call->bytes + at, call->member, call->io.offset + at,
                    rig->pages[call->member][first_page + at / LOG_PAGE_BYTES].newest);
}

static void add_memory(struct log_call *call, uint64_t page_count)
{
    uint64_t first_bytes = page_count / 2 * LOG_PAGE_BYTES;
    call->bytes = aligned_alloc(LOG_PAGE_BYTES, page_count * LOG_PAGE_BYTES);
    if (first_bytes)
        call->segments[call->io.segment_count++] = (struct iovec){call->bytes, first_bytes};
    call->segments[call->io.segment_count++] = (struct iovec){call->bytes + first_bytes, call->io.length - first_bytes};
    call->io.segments = call->segments;
}

void log_rig_submit(struct log_rig *rig, unsigned member, struct store_io io, uint64_t first_page, uint64_t page_count)
{
    struct log_call *call = allocate(sizeof *call);
    io.offset = first_page * LOG_PAGE_BYTES;
    io.length = MIN(page_count * LOG_PAGE_BYTES, size_of(rig, member) - io.offset);
    io.done = call_ended;
    *call = (struct log_call){.io = io, .rig = rig, .member = member};
    world_trace(&rig->world, "member %u: op %d at %" PRIu64 "+%" PRIu64 "%s%s", member, io.op, io.offset, io.length,
                io.drain ? ", a drain" : "", io.is_background ? ", in the background" : "");
    if (io.op == STORE_READ || io.op == STORE_WRITE)
        add_memory(call, page_count);
    if (store_op_changes(io.op))
        begin_change(call, first_page, page_count);
    for (uint64_t page = 0; page < LOG_RIG_PAGES; page++) {
        struct page_history *history = &rig->pages[member][page];
        call->versions[page] = io.op == STORE_FLUSH ? history->unflushed : history->ended;
        call->durable_versions[page] = history->durable;
        if (io.op == STORE_FLUSH)
            history->unflushed = 0;
    }
    rig->is_flushing[member] |= io.op == STORE_FLUSH;
    TAILQ_INSERT_TAIL(&rig->calls, call, link);
    store_submit(rig->stores[member], &call->io);
}

void log_rig_run_for(struct log_rig *rig, uint64_t duration_ns)
{
    uint64_t limit_ns = rig->world.now_ns + duration_ns;
    for (struct event *event; (event = world_advance(&rig->world, limit_ns));)
        event->run(event);
    rig->world.now_ns = limit_ns;
}

int log_rig_settle(struct log_rig *rig)
{
    uint64_t limit_ns = rig->world.now_ns + LONGEST_CALL_NS;
    rig->last_error = 0;
    while (!TAILQ_EMPTY(&rig->calls)) {
        struct event *event = world_advance(&rig->world, limit_ns);
        REQUIRE(&rig->world, event, "an operation (%d) never ends", TAILQ_FIRST(&rig->calls)->io.op);
        event->run(event);
    }
    return rig->last_error;
}

/* ---- The worker ---- */

static struct log_rig *rig_of(struct write_log_host *host)
{
    return CONTAINER_OF(host, struct log_rig, host);
}

static uint64_t host_now_ns(struct write_log_host *host)
{
    return rig_of(host)->world.now_ns;
}

static void host_wake(struct write_log_host *host)
{
    world_schedule(&rig_of(host)->world, &rig_of(host)->poll, 0);
}

static void host_health_changed(struct write_log_host *host, const struct store *member, int error)
{
    (void)member;
    rig_of(host)->member_error = error;
}

static void host_log_failed(struct write_log_host *host, int error)
{
    struct log_rig *rig = rig_of(host);
    world_trace(&rig->world, "the log is given up (%d)", error);
    rig->log_error = error;
    rig->phase = PHASE_GIVING_UP;
}

static int host_clear_marks(struct write_log_host *host)
{
    struct log_rig *rig = rig_of(host);
    world_trace(&rig->world, "clearing the marks (%d)", rig->mark_error);
    if (rig->mark_error)
        return rig->mark_error;
    log_rig_check_members(rig);
    rig->marked_run = 0;
    rig->was_given_up = true;
    rig->phase = PHASE_GIVEN_UP;
    return 0;
}

static void poll_log(struct event *event)
{
    struct log_rig *rig = CONTAINER_OF(event, struct log_rig, poll);
    rig->idle_polls = rig->polled_ns == rig->world.now_ns ? rig->idle_polls + 1 : 0;
    rig->polled_ns = rig->world.now_ns;
    REQUIRE(&rig->world, rig->idle_polls < MAX_IDLE_POLLS, "write_log_poll spins");
    uint64_t next_ns = write_log_poll(rig->log);
    if (!event->armed)
        world_schedule(&rig->world, event, next_ns);
}

static void start_worker(struct log_rig *rig)
{
    const struct write_log_config config = {
        .host = &rig->host,
        .buffer_fd = rig->buffer_fd,
        .name = "ssd",
        .log = rig->is_ssd_gone ? NULL : fault_layer_open(rig->ssd),
        .open_error = -ENODEV,
        .tuning = rig->settings.tuning,
    };
    REQUIRE(&rig->world, write_log_open(&config, &rig->log, &rig->failure) == 0, "%s", rig->failure.text);
    for (unsigned member = 0; member < rig->settings.member_count; member++) {
        rig->stores[member] = write_log_attach(rig->log, member, fault_layer_open(&rig->faults[member]));
        REQUIRE(&rig->world, store_fence(rig->stores[member]), "a fence does not pass");
    }
}

static void count_cut(struct log_rig *rig)
{
    unsigned steps = 0;
    for (const struct fault_layer *layer = rig->faults; layer <= rig->ssd; layer++) {
        const struct traffic_entry *entry;
        TAILQ_FOREACH (entry, &layer->traffic.in_flight, link) {
            const struct store_io *io = &entry->asked;
            enum log_step write = io->offset == 0                ? STEP_WRITE_HEADER
                                  : io->offset == LOG_PAGE_BYTES ? STEP_WRITE_HEADER_COPY
                                                                 : STEP_WRITE_RECORD;
            if (io->op == STORE_FLUSH)
                steps |= 1U << (layer == rig->ssd ? STEP_FLUSH_LOG : STEP_FLUSH_MEMBER);
            else if (store_op_changes(io->op))
                steps |= 1U << (layer == rig->ssd ? write : STEP_WRITE_MEMBER);
            else
                steps |= 1U << (layer == rig->ssd ? STEP_READ_LOG : STEP_READ_MEMBER);
        }
    }
    for (enum log_step step = 0; step < LOG_STEPS; step++)
        rig->tally.cuts[rig->phase][step] += (steps ? steps : 1U << STEP_AT_REST) >> step & 1;
}

/* Ends the process that has the stores open. What it has in flight lands or vanishes. */
static void end_process(struct log_rig *rig, bool cuts_power)
{
    world_trace(&rig->world, cuts_power ? "the power fails" : "the process dies");
    if (cuts_power)
        count_cut(rig);
    for (struct fault_layer *layer = rig->faults; layer <= rig->ssd; layer++) {
        fault_layer_let_go(layer);
        model_store_orphan(layer->model, &(struct arena){0});
        store_close(rig->log && layer < rig->ssd ? rig->stores[layer - rig->faults] : &layer->store);
        if (cuts_power)
            model_store_cut_power(layer->model);
        else
            model_store_land_orphans(layer->model);
    }
    write_log_close(rig->log);
    rig->log = NULL;
    world_schedule(&rig->world, &rig->poll, NEVER_NS);
    for (struct log_call *call = TAILQ_FIRST(&rig->calls), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        free_call(call);
    }
    for (unsigned member = 0; member < rig->settings.member_count; member++) {
        rig->is_flushing[member] = false;
        for (struct page_history *page = rig->pages[member]; page < rig->pages[member] + LOG_RIG_PAGES; page++) {
            page->ended = page->durable;
            page->unflushed = 0;
            page->is_changing = false;
        }
    }
}

void log_rig_kill_worker(struct log_rig *rig)
{
    rig->tally.deaths++;
    end_process(rig, false);
    start_worker(rig);
}

void log_rig_grow(struct log_rig *rig, unsigned member, uint64_t added_bytes)
{
    bool is_running = rig->log != NULL;
    if (is_running)
        end_process(rig, false);
    world_trace(&rig->world, "member %u grows by %" PRIu64, member, added_bytes);
    model_store_grow(&rig->models[member], added_bytes);
    memset(rig->models[member].medium.durable + size_of(rig, member), 0, added_bytes);
    memset(rig->models[member].medium.visible + size_of(rig, member), 0, added_bytes);
    rig->settings.members[member].size_bytes += added_bytes;
    if (is_running)
        start_worker(rig);
}

static void end_server(struct log_rig *rig, bool cuts_power)
{
    end_process(rig, cuts_power);
    if (rig->buffer_fd >= 0)
        close(rig->buffer_fd);
    rig->buffer_fd = -1;
}

void log_rig_kill_server(struct log_rig *rig)
{
    end_server(rig, false);
}

void log_rig_cut_power(struct log_rig *rig)
{
    end_server(rig, true);
}

void log_rig_stop(struct log_rig *rig)
{
    log_rig_settle(rig);
    for (unsigned member = 0; member < rig->settings.member_count; member++) {
        /* A member may still owe an error for what it lost earlier. */
        for (unsigned tries = 0;; tries++) {
            log_rig_submit(rig, member, (struct store_io){.op = STORE_FLUSH, .drain = true}, 0, 0);
            if (!log_rig_settle(rig))
                break;
            REQUIRE(&rig->world, tries < 5, "a healthy member cannot be drained");
        }
        REQUIRE(&rig->world, !store_get_status(rig->stores[member]).undrained_bytes, "a drain has left something");
    }
    REQUIRE(&rig->world, !write_log_is_needed(rig->buffer_fd), "the log is needed after a drain");
    rig->marked_run = 0;
    end_server(rig, false);
}

/* ---- Replaying, and beginning a run ---- */

static int waiter_run(struct store_waiter *waiter)
{
    struct log_rig *rig = CONTAINER_OF(waiter, struct log_rig, waiter);
    for (rig->is_waiting = true; rig->is_waiting;) {
        if (rig->events_to_cut && --rig->events_to_cut == 0) {
            rig->was_cut = true;
            end_process(rig, random_chance(&rig->world, 80));
            return -EINTR;
        }
        struct event *event = world_advance(&rig->world, NEVER_NS - 1);
        REQUIRE(&rig->world, event, "a replay waits for nothing");
        event->run(event);
    }
    return 0;
}

static void waiter_stop(struct store_waiter *waiter)
{
    CONTAINER_OF(waiter, struct log_rig, waiter)->is_waiting = false;
}

static struct write_log_stores open_stores(struct log_rig *rig, enum log_phase phase, uint64_t most_events)
{
    world_trace(&rig->world, phase == PHASE_REPLAY ? "replaying" : "beginning a run");
    rig->phase = phase;
    rig->was_cut = false;
    rig->events_to_cut =
        random_chance(&rig->world, rig->start_cut_percent) ? random_between(&rig->world, 1, most_events) : 0;
    for (unsigned member = 0; member < rig->settings.member_count; member++)
        rig->stores[member] = fault_layer_open(&rig->faults[member]);
    return (struct write_log_stores){&rig->waiter, fault_layer_open(rig->ssd), rig->stores, rig->settings.member_count,
                                     rig->identity};
}

int log_rig_replay(struct log_rig *rig, struct write_log_permission permission)
{
    const struct write_log_stores stores = open_stores(rig, PHASE_REPLAY, 100);
    int error = write_log_replay(&stores, permission, &rig->report, &rig->failure);
    rig->tally.replays += !error && rig->report.replayed;
    if (!error)
        rig->marked_run = 0;
    return error;
}

/* Returns false if it was interrupted. */
static bool try_to_start(struct log_rig *rig)
{
    int error = log_rig_replay(rig, (struct write_log_permission){.needed_run = rig->marked_run});
    if (rig->was_cut)
        return false;
    /* The user does as the refusal says, and wipes a log that was given up. */
    if (error == -ESTALE && rig->was_given_up) {
        rig->tally.stale_logs++;
        medium_erase(&rig->ssd->model->medium);
        return false;
    }
    REQUIRE(&rig->world, !error, "a log that only crashes have touched is refused: %s", rig->failure.text);
    log_rig_check_members(rig);

    const struct write_log_stores stores = open_stores(rig, PHASE_BEGINNING, 30);
    rig->buffer_fd = write_log_begin(&stores, ++rig->last_run, rig->settings.buffer_bytes, &rig->failure);
    REQUIRE(&rig->world, rig->buffer_fd >= 0 || rig->was_cut, "%s", rig->failure.text);
    return !rig->was_cut;
}

void log_rig_start(struct log_rig *rig)
{
    for (struct fault_layer *layer = rig->faults; layer <= rig->ssd; layer++) {
        layer->fault = (struct store_fault){0};
        layer->hung_until_ns = layer->doomed_flush = 0;
    }
    while (!try_to_start(rig)) {
    }
    rig->marked_run = rig->last_run;
    rig->phase = PHASE_SERVING;
    rig->log_error = rig->member_error = rig->mark_error = 0;
    rig->was_given_up = rig->is_ssd_gone = rig->may_lose_unflushed = false;
    start_worker(rig);
}

void log_rig_init(struct log_rig *rig, const struct log_rig_settings *settings)
{
    static const char *const names[] = {"member0", "member1", "member2"};
    rig->settings = *settings;
    rig->ssd = &rig->faults[settings->member_count];
    rig->buffer_fd = -1;
    rig->identity = "the disk";
    rig->host = (struct write_log_host){host_now_ns, host_wake, host_health_changed, host_log_failed, host_clear_marks};
    rig->waiter = (struct store_waiter){waiter_run, waiter_stop};
    rig->poll.run = poll_log;
    TAILQ_INIT(&rig->calls);
    for (unsigned at = 0; at <= settings->member_count; at++) {
        bool is_member = at < settings->member_count;
        struct store_settings blank = is_member ? settings->members[at] : settings->ssd;
        blank.starts_blank = true;
        model_store_init(&rig->models[at], &rig->world, &blank, is_member ? names[at] : "ssd");
        fault_layer_init(&rig->faults[at], &rig->world, &rig->models[at].store, 0);
        for (uint64_t page = 0; is_member && page < LOG_RIG_PAGES; page++)
            rig->pages[at][page].ops[0] = STORE_ZERO;
    }
}

void log_rig_destroy(struct log_rig *rig)
{
    end_server(rig, false);
    for (struct fault_layer *layer = rig->faults; layer <= rig->ssd; layer++) {
        fault_layer_destroy(layer);
        model_store_destroy(layer->model);
    }
}
