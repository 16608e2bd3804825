/*
 * Takes each operation of the layer's caller through its steps. A change is logged or skips the log, a read is put
 * together from the member and the buffer, and a flush waits until what it covers is durable in one or the other.
 */
#include "store/write_log/state.h"

/*
 * Once a flush has waited for a change, all changes are logged for this long. One that skipped the log would make the
 * next flush wait for the slow store.
 */
#define QUIET_NS SECOND_NS
/* A longer zero or trim is never logged, since each of its pages would take a block. */
#define LONGEST_LOGGED_ZERO_BYTES (256 * KIB)
/* Writers may run this far ahead of the throttle's schedule, so that one timer serves many pages. */
#define THROTTLE_SLACK_NS MILLISECOND_NS

enum step { STEP_WAITS, STEP_PASSED, STEP_ENDED };

/* One call of requests_run. */
struct round {
    struct write_log *log;
    uint64_t now_ns;
    struct log_demand demand;
    bool is_stuck; /* as checkpoint_is_stuck says */
};

static uint64_t first_page_of(const struct store_io *io)
{
    return io->offset / LOG_BLOCK_BYTES;
}

static uint64_t end_page_of(const struct store_io *io)
{
    return divide_up(io->offset + io->length, LOG_BLOCK_BYTES);
}

static struct buffer_overlap overlap_of(const struct request *request)
{
    const struct member *member = request->member;
    return buffer_find_overlap(&member->log->buffer, member->index, first_page_of(request->io),
                               end_page_of(request->io));
}

/* The caller's memory for the page that starts this far into the request. The pages are asked for in order. */
static char *page_at(struct request *request, uint64_t at)
{
    const struct iovec *segments = request->io->segments;
    while (at - request->segment_start >= segments[request->segment].iov_len)
        request->segment_start += segments[request->segment++].iov_len;
    return (char *)segments[request->segment].iov_base + (at - request->segment_start);
}

void request_finish(struct request *request)
{
    struct store_io *io = request->io;
    io->error = request->error;
    TAILQ_INSERT_HEAD(&request->member->spare, request, link);
    io->done(io);
}

/* A request that waits for the tail gets the error of each attempt to move it, as if it had gone to the member. */
static enum step await_tail(struct round *round, struct request *request, enum store_pressure pressure)
{
    request->error = round->log->wait_error;
    if (request->error)
        return STEP_ENDED;
    round->demand.pressure = MAX(round->demand.pressure, pressure);
    return STEP_WAITS;
}

/* ---- Passing an operation down to its member ---- */

static void copy_held_pages(struct request *request)
{
    const struct store_io *io = request->io;
    const struct buffer *buffer = &request->member->log->buffer;
    for (uint64_t at = 0; at < io->length; at += LOG_BLOCK_BYTES) {
        const struct log_change *change =
            buffer_find(buffer, request->member->index, (io->offset + at) / LOG_BLOCK_BYTES);
        if (change)
            memcpy(page_at(request, at), buffer_block(buffer, change->position),
                   MIN(change->entry.length, io->length - at));
    }
}

static void pass_ended(struct store_io *io)
{
    struct request *request = CONTAINER_OF(io, struct request, passed.io);
    struct member *member = request->member;
    struct write_log *log = member->log;
    TAILQ_REMOVE(&log->passed, request, link);
    bool holds_tail = io->op == STORE_READ && request->position != UINT64_MAX;
    if (holds_tail || member->pass_count == MEMBER_PASSES)
        log_wake(log);
    member->pass_count--;
    request->error = io->error;
    request->io->extent = io->extent;
    if (!io->error && holds_tail)
        copy_held_pages(request);
    if (!io->error && io->op == STORE_WRITE)
        log->skipped_bytes += io->length;
    member_count_operation(member, io);
    member->changes += !io->error && store_op_changes(io->op);
    request_finish(request);
}

static enum step pass(struct round *round, struct request *request, uint64_t length)
{
    struct member *member = request->member;
    if (member->pass_count == MEMBER_PASSES)
        return STEP_WAITS;
    member->pass_count++;
    struct store_io io = *request->io;
    io.length = length;
    io.done = pass_ended;
    own_io_send(&request->passed, member->below, io, round->now_ns);
    return STEP_PASSED;
}

/* ---- Reads and extents ---- */

/* How many bytes from the start of the operation the buffer has, without a gap. */
static uint64_t held_bytes(const struct request *request)
{
    const struct store_io *io = request->io;
    const struct member *member = request->member;
    uint64_t end = first_page_of(io) * LOG_BLOCK_BYTES;
    while (end < io->offset + io->length && end % LOG_BLOCK_BYTES == 0) {
        const struct log_change *change = buffer_find(&member->log->buffer, member->index, end / LOG_BLOCK_BYTES);
        if (!change)
            break;
        end += change->entry.length;
    }
    return clamp(end, io->offset, io->offset + io->length) - io->offset;
}

/*
 * The member may answer with what it had before a checkpoint that ends meanwhile. So a read keeps the tail back until
 * it has laid the buffer's pages over that answer.
 */
static enum step run_read(struct round *round, struct request *request)
{
    if (held_bytes(request) == request->io->length) {
        copy_held_pages(request);
        return STEP_ENDED;
    }
    request->position = overlap_of(request).end_position ? round->log->buffer.state->stored : UINT64_MAX;
    pacer_saw_read(&request->member->pacer, round->now_ns);
    return pass(round, request, request->io->length);
}

/* What the buffer has is reported as data, and the member is asked only about what comes before it. */
static enum step run_extent(struct round *round, struct request *request)
{
    struct store_io *io = request->io;
    uint64_t held_from = overlap_of(request).first_page * LOG_BLOCK_BYTES;
    if (held_from > io->offset)
        return pass(round, request, MIN(io->length, held_from - io->offset));
    io->extent = (struct extent){.length = MAX(held_bytes(request), 1)};
    return STEP_ENDED;
}

/* ---- Changes ---- */

static uint32_t witnesses_in(const struct request *request)
{
    uint32_t found = 0;
    for (unsigned witness = 0; witness < LOG_WITNESSES && request->member->index == 0; witness++)
        if (log_witness_pages[witness] >= first_page_of(request->io) &&
            log_witness_pages[witness] < end_page_of(request->io))
            found |= 1U << witness;
    return found;
}

/* Whether the change is better off without the log, and can go to the member at once. */
static bool may_skip_log(const struct round *round, const struct request *request)
{
    const struct store_io *io = request->io;
    bool is_quiet = io->is_background && round->now_ns >= round->log->quiet_ns;
    bool may_make_room = io->op != STORE_WRITE && error_means_full(health_error(&request->member->health));
    /* Rule 4: a replay would undo a change that skipped the log, if it had a record for the same page. */
    return (is_quiet || may_make_room) && request->logged_bytes == 0 && !witnesses_in(request) &&
           !overlap_of(request).end_position;
}

/* Rule 4, for a change that cannot be logged. It waits until no record and no witness speaks of its pages. */
static enum step run_long_zero(struct round *round, struct request *request)
{
    struct buffer_state *state = round->log->buffer.state;
    if (request->position <= state->tail)
        request->position = overlap_of(request).end_position;
    if (request->position > state->tail) {
        checkpoint_await(round->log, request->position);
        return await_tail(round, request, STORE_PRESSURE_SLOW);
    }
    uint32_t witnesses = witnesses_in(request);
    state->header.known_witnesses &= ~witnesses;
    return state->guarded_witnesses & witnesses ? STEP_WAITS : pass(round, request, request->io->length);
}

static enum log_kind kind_of(const struct store_io *io)
{
    if (io->op == STORE_ZERO)
        return io->keep_allocated ? LOG_ZERO_ALLOCATED : LOG_ZERO;
    return io->op == STORE_TRIM ? LOG_TRIM : LOG_WRITE;
}

/*
 * Room comes back a checkpoint at a time. So that writers do not run into a full buffer and wait for a whole one, they
 * slow down along the throttle's curve once the buffer is half full. If a member is stuck, that would gain nothing.
 */
static void charge_page(const struct round *round)
{
    struct write_log *log = round->log;
    uint64_t capacity_blocks = log->buffer.capacity_blocks;
    double cost_ns = round->is_stuck ? 0 : checkpoint_block_cost_ns(log, round->now_ns);
    log->throttled_ns =
        MAX(log->throttled_ns, round->now_ns) +
        throttle_curve_ns(buffer_used_blocks(&log->buffer), capacity_blocks / 2, capacity_blocks, cost_ns);
}

static enum step log_change(struct round *round, struct request *request)
{
    struct write_log *log = round->log;
    const struct store_io *io = request->io;
    while (request->logged_bytes < io->length) {
        if (!buffer_has_room(&log->buffer))
            return await_tail(round, request, STORE_PRESSURE_FULL);
        if (log->throttled_ns > round->now_ns + THROTTLE_SLACK_NS) {
            round->demand.pressure = MAX(round->demand.pressure, STORE_PRESSURE_SLOW);
            round->demand.next_ns = log->throttled_ns;
            return STEP_WAITS;
        }
        uint64_t at = request->logged_bytes;
        const struct log_entry entry = {
            .page = (io->offset + at) / LOG_BLOCK_BYTES,
            .length = (uint16_t)MIN(LOG_BLOCK_BYTES, io->length - at),
            .member = (uint8_t)request->member->index,
            .kind = (uint8_t)kind_of(io),
        };
        buffer_append(&log->buffer, entry, io->op == STORE_WRITE ? page_at(request, at) : NULL);
        request->logged_bytes += entry.length;
        charge_page(round);
    }
    if (io->op == STORE_WRITE)
        log->logged_bytes += io->length;
    return STEP_ENDED;
}

static enum step run_change(struct round *round, struct request *request)
{
    const struct buffer_state *state = round->log->buffer.state;
    const struct store_io *io = request->io;
    if (!io->is_background)
        round->log->quiet_ns = round->now_ns + QUIET_NS;
    /* Rule 6: once the log has failed, no change goes to a member while a replay could still undo it. */
    if (state->log_error)
        return state->are_marks_cleared ? pass(round, request, io->length)
                                        : await_tail(round, request, STORE_PRESSURE_SLOW);
    if (io->op != STORE_WRITE && io->length > LONGEST_LOGGED_ZERO_BYTES)
        return run_long_zero(round, request);
    return may_skip_log(round, request) ? pass(round, request, io->length) : log_change(round, request);
}

/* ---- Flushes ---- */

/* A member with layers of its own is sent a drain, once it has all that the log had. This counts as a change. */
static void ask_member_to_drain(struct request *request)
{
    struct member *member = request->member;
    if (request->has_asked_drain || !member->below->needs_drain)
        return;
    request->has_asked_drain = member->wants_drain = true;
    member->covered_changes += member->covered_changes == member->changes;
    request->changes = ++member->changes;
}

static enum step run_flush(struct round *round, struct request *request)
{
    struct write_log *log = round->log;
    struct member *member = request->member;
    const struct buffer_state *state = log->buffer.state;
    if (!request->error)
        request->error = store_permanent_error(member->below);
    if (request->error)
        return STEP_ENDED;
    /* Rule 5: the changes that skipped the log need the member's own flush. */
    member->wanted_changes = MAX(member->wanted_changes, request->changes);
    if (request->position > state->sealed)
        buffer_seal(&log->buffer);

    /* What a log that has failed said before is no longer relied on. */
    if ((request->io->drain || state->log_error) && state->tail < request->position) {
        checkpoint_await(log, request->position);
        round->demand.first_drain = MIN(round->demand.first_drain, request->position);
        return await_tail(round, request, STORE_PRESSURE_SLOW);
    }
    /* Rule 1. */
    if (!state->log_error && state->flushed < request->position) {
        round->demand.first_flush = MIN(round->demand.first_flush, request->position);
        return STEP_WAITS;
    }
    if (request->io->drain)
        ask_member_to_drain(request);
    member->wanted_changes = MAX(member->wanted_changes, request->changes);
    return member->settled_changes >= request->changes ? STEP_ENDED : STEP_WAITS;
}

/* ---- All of them ---- */

void requests_submit(struct member *member, struct store_io *io)
{
    struct request *request = TAILQ_FIRST(&member->spare);
    if (request)
        TAILQ_REMOVE(&member->spare, request, link);
    else
        request = &member->requests[member->requests_used++];
    ASSERT(member->requests_used <= STORE_MAX_IN_FLIGHT);
    *request = (struct request){.io = io, .member = member};
    if (io->op == STORE_FLUSH) {
        request->position = member->log->buffer.head;
        request->changes = member->covered_changes = member->changes;
        request->error = member->owed_error;
        member->owed_error = 0;
    }
    TAILQ_INSERT_TAIL(&member->log->waiting, request, link);
    log_wake(member->log);
}

static enum step run_request(struct round *round, struct request *request)
{
    switch (request->io->op) {
    case STORE_READ:
        return run_read(round, request);
    case STORE_EXTENT:
        return run_extent(round, request);
    case STORE_FLUSH:
        return run_flush(round, request);
    default:
        return run_change(round, request);
    }
}

struct log_demand requests_run(struct write_log *log, struct request_list *ended, uint64_t now_ns)
{
    struct round round = {
        .log = log,
        .now_ns = now_ns,
        .demand = {UINT64_MAX, UINT64_MAX, UINT64_MAX, STORE_PRESSURE_NONE, NEVER_NS},
        .is_stuck = !TAILQ_EMPTY(&log->waiting) && checkpoint_is_stuck(log, now_ns),
    };
    for (struct request *request = TAILQ_FIRST(&log->waiting), *next; request; request = next) {
        next = TAILQ_NEXT(request, link);
        enum step step = run_request(&round, request);
        if (step == STEP_WAITS)
            continue;
        struct request_list *list = step == STEP_PASSED ? &log->passed : ended;
        TAILQ_REMOVE(&log->waiting, request, link);
        TAILQ_INSERT_TAIL(list, request, link);
    }
    log->wait_error = 0;

    const struct request *request;
    TAILQ_FOREACH (request, &log->passed, link)
        if (request->io->op == STORE_READ)
            round.demand.tail_limit = MIN(round.demand.tail_limit, request->position);
    /* Rule 7 of store.h. Nothing announces that a member hangs, so that is looked at from time to time. */
    if (round.demand.pressure != STORE_PRESSURE_NONE)
        round.demand.next_ns = MIN(round.demand.next_ns, now_ns + store_retry_period_ns(log->tuning.store_timeout_ns));
    if (round.is_stuck)
        round.demand.pressure = STORE_PRESSURE_NONE;
    return round.demand;
}
