/*
 * Checkpoints write the oldest records out to the members, merged and in the order of their offsets, and flush them.
 * The same flushes make the changes durable that have skipped the log.
 */
#include "store/write_log/state.h"

#include <stdlib.h>

enum {
    /* A checkpoint begins when this share of the buffer waits for one, and takes about as much. */
    CHECKPOINTS_PER_BUFFER = 4,
    /* An operation that takes this share of --store-timeout suggests that its member hangs. */
    STALLS_PER_TIMEOUT = 4,
};

static uint64_t batch_blocks(const struct write_log *log)
{
    return log->buffer.capacity_blocks / CHECKPOINTS_PER_BUFFER;
}

int checkpoint_open(struct write_log *log)
{
    struct checkpoint *checkpoint = &log->checkpoint;
    /* What an earlier worker left is of unknown age, so it is due. */
    checkpoint->goal = log->buffer.head;
    checkpoint->aging_since_ns = NEVER_NS;
    checkpoint->changes = calloc(batch_blocks(log) + LOG_MAX_ENTRIES, sizeof *checkpoint->changes);
    return checkpoint->changes ? 0 : -ENOMEM;
}

void checkpoint_close(struct write_log *log)
{
    free(log->checkpoint.changes);
}

void checkpoint_await(struct write_log *log, uint64_t position)
{
    struct checkpoint *checkpoint = &log->checkpoint;
    checkpoint->awaited_goal = MAX(checkpoint->awaited_goal, position);
    checkpoint->goal = MAX(checkpoint->goal, position);
}

/* The buffer still has all that the member may have lost, so the whole checkpoint is simply done again. */
static void fail_checkpoint(struct member *member, int error)
{
    struct write_log *log = member->log;
    if (!log->checkpoint.is_running)
        return;
    member->totals.errors++;
    health_fail(&member->health, member->below, error, log_now_ns(log));
    log->checkpoint.retry_ns = MAX(log->checkpoint.retry_ns, health_retry_ns(&member->health));
    log->checkpoint.error = log->wait_error = error;
}

/* ---- Flushing a member ---- */

/* Rule 4 of store.h: each change that may be lost fails the caller's flush that covers it, now or to come. */
static void report_lost_changes(struct member *member, int error)
{
    struct request *request;
    TAILQ_FOREACH (request, &member->log->waiting, link)
        if (request->member == member && request->io->op == STORE_FLUSH && request->changes > member->settled_changes)
            request->error = error;
    if (member->flush_changes > member->covered_changes)
        member->owed_error = error;
}

static void member_flushed(struct store_io *io)
{
    struct member *member = CONTAINER_OF(io, struct member, flush.io);
    member->flush.is_busy = false;
    member_count_operation(member, io);
    if (io->error && member->flush_changes > member->settled_changes)
        report_lost_changes(member, io->error);
    if (io->error)
        fail_checkpoint(member, io->error);
    member->settled_changes = member->flush_changes;
    member->settled_transfers = member->flush_transfers;
    log_wake(member->log);
}

static bool has_written_its_part(const struct member *member)
{
    return member->next_change == member->end_change && member->transfers_busy == 0;
}

/* One flush is in flight at a time, since a failure of either use may cost the writes of the other. */
static void flush_member(struct member *member, uint64_t now_ns)
{
    const struct checkpoint *checkpoint = &member->log->checkpoint;
    bool checkpoint_waits = checkpoint->is_running && !checkpoint->error && has_written_its_part(member) &&
                            member->transfers_ended > member->settled_transfers;
    if (member->flush.is_busy || (!checkpoint_waits && member->wanted_changes <= member->settled_changes))
        return;
    member->flush_changes = member->changes;
    member->flush_transfers = member->transfers_ended;
    const struct store_io flush = {.op = STORE_FLUSH, .drain = member->wants_drain, .done = member_flushed};
    member->wants_drain = false;
    own_io_send(&member->flush, member->below, flush, now_ns);
}

/* ---- Transfers ---- */

static void transfer_ended(struct store_io *io)
{
    struct transfer *transfer = CONTAINER_OF(io, struct transfer, own.io);
    struct member *member = transfer->member;
    if (io->op == STORE_ZERO && io->error == -EOPNOTSUPP) {
        member->refuses_zeroes = true;
        io->op = STORE_WRITE;
        store_submit(member->below, io);
        return;
    }
    transfer->own.is_busy = false;
    member->transfers_busy--;
    member->transfers_ended++;
    pacer_completed(&member->pacer, io->length, io->op == STORE_WRITE && !io->error, transfer->own.sent_ns,
                    log_now_ns(member->log));
    member_count_operation(member, io);
    member->totals.bytes_per_second = member->pacer.bytes_per_second;
    member->totals.latency_ns = member->pacer.latency_ns;
    /* A trim is only a hint, and if its failure lost anything else, the flush will say so. */
    if (io->op != STORE_TRIM && io->error)
        fail_checkpoint(member, io->error);
    log_wake(member->log);
}

static enum store_op op_for(const struct member *member, enum log_kind kind)
{
    if (kind == LOG_TRIM)
        return STORE_TRIM;
    return kind == LOG_WRITE || member->refuses_zeroes ? STORE_WRITE : STORE_ZERO;
}

/*
 * An entry is short only where its member ended. If that has grown since, a write may no longer end there, so it goes
 * on to the end of the member's block. The buffer has zeroes for those bytes, as a file that has grown does.
 */
static size_t length_to_write(const struct store *below, const struct log_entry *entry)
{
    uint64_t offset = entry->page * LOG_BLOCK_BYTES;
    return MIN(round_up(entry->length, below->block_bytes), MAX(below->size_bytes, offset + entry->length) - offset);
}

static void add_block(struct transfer *transfer, struct store_io *io, char *block, size_t length)
{
    struct iovec *last = io->segment_count ? &transfer->segments[io->segment_count - 1] : NULL;
    if (last && (char *)last->iov_base + last->iov_len == block)
        last->iov_len += length;
    else
        transfer->segments[io->segment_count++] = (struct iovec){block, length};
    io->length += length;
}

/* Sends the member's next change, with those of the same kind that follow it without a gap. Returns their length. */
static uint64_t send_transfer(struct member *member, uint64_t most_bytes, uint64_t now_ns)
{
    const struct write_log *log = member->log;
    struct transfer *transfer = member->transfers;
    while (transfer->own.is_busy)
        transfer++;
    const struct log_entry first = log->checkpoint.changes[member->next_change].entry;
    struct store_io io = {
        .op = op_for(member, first.kind),
        .keep_allocated = first.kind == LOG_ZERO_ALLOCATED,
        .offset = first.page * LOG_BLOCK_BYTES,
        .segments = transfer->segments,
        .done = transfer_ended,
    };
    most_bytes = MIN(most_bytes, MIN(member->below->max_io_bytes, STORE_MAX_SEGMENTS * LOG_BLOCK_BYTES));
    do {
        const struct log_change *change = &log->checkpoint.changes[member->next_change];
        if (change->entry.kind != first.kind || change->entry.page * LOG_BLOCK_BYTES != io.offset + io.length)
            break;
        add_block(transfer, &io, buffer_block(&log->buffer, change->position),
                  length_to_write(member->below, &change->entry));
    } while (++member->next_change < member->end_change && io.length + LOG_BLOCK_BYTES <= most_bytes);

    transfer->member = member;
    member->transfers_busy++;
    pacer_sent(&member->pacer, io.length, now_ns);
    if (io.offset != member->last_write_end)
        pacer_saw_seek(&member->pacer);
    member->last_write_end = io.offset + io.length;
    own_io_send(&transfer->own, member->below, io, now_ns);
    return io.length;
}

/* --max-rate applies only while no request waits for checkpoints, and the throttle slows no writer. */
static bool is_capped(const struct write_log *log)
{
    return log->tuning.max_rate && log->checkpoint.awaited_goal <= log->buffer.state->stored &&
           buffer_used_blocks(&log->buffer) <= log->buffer.capacity_blocks / 2;
}

/* Returns when time alone will allow more. */
static uint64_t send_transfers(struct member *member, uint64_t now_ns)
{
    const struct write_log *log = member->log;
    while (member->next_change < member->end_change) {
        if (is_capped(log) && now_ns < pacer_rate_allows_ns(&member->pacer))
            return pacer_rate_allows_ns(&member->pacer);
        uint64_t most_bytes = pacer_admit_bytes(&member->pacer, now_ns);
        if (member->transfers_busy == MEMBER_TRANSFERS)
            pacer_saw_backlog(&member->pacer);
        if (!most_bytes || member->transfers_busy == MEMBER_TRANSFERS)
            return pacer_admits_at_ns(&member->pacer, now_ns);
        uint64_t sent_bytes = send_transfer(member, most_bytes, now_ns);
        if (is_capped(log))
            pacer_charge(&member->pacer, sent_bytes, log->tuning.max_rate, now_ns);
    }
    return NEVER_NS;
}

/* ---- Checkpoints ---- */

/* Only what a replay would find may go to the members, for as long as there may be one. */
static uint64_t writable_end(const struct write_log *log)
{
    const struct buffer_state *state = log->buffer.state;
    return log->writer.has_cleared_marks ? state->sealed : MAX(state->flushed, state->stored);
}

/*
 * Rule 3: a change is left out only for a newer one that is durable in the log. A drain must not lose a change to one
 * that came after it. A witness must be as the header says, even if an earlier try at this checkpoint wrote it.
 */
static bool is_superseded(const struct write_log *log, const struct buffer_slot *slot, const struct log_demand *demand)
{
    const struct log_entry *entry = &slot->change.entry;
    uint64_t limit = MIN(writable_end(log), demand->first_drain);
    if (log_witness_of(entry->member, entry->page) < LOG_WITNESSES)
        limit = 0;
    return slot->successor && slot->successor < MAX(limit, log->checkpoint.end);
}

static void begin_checkpoint(struct write_log *log, const struct log_demand *demand, uint64_t now_ns)
{
    struct checkpoint *checkpoint = &log->checkpoint;
    const struct buffer *buffer = &log->buffer;
    uint64_t start = buffer->state->stored, limit = MIN(writable_end(log), start + batch_blocks(log));
    for (checkpoint->end = start; checkpoint->end < limit;)
        checkpoint->end = buffer_record_end(buffer, checkpoint->end);
    checkpoint->change_count = 0;
    for (uint64_t position = start; position < checkpoint->end; position++) {
        const struct buffer_slot *slot = buffer_slot(buffer, position);
        if (slot->change.entry.kind && !is_superseded(log, slot, demand))
            checkpoint->changes[checkpoint->change_count++] = slot->change;
    }
    log_sort_changes(checkpoint->changes, checkpoint->change_count);

    size_t at = 0;
    for (struct member *member = log->members; member < log->members + log->member_count; member++) {
        member->next_change = at;
        while (at < checkpoint->change_count && checkpoint->changes[at].entry.member == member->index)
            at++;
        member->end_change = at;
    }
    checkpoint->is_running = true;
    checkpoint->error = 0;
    checkpoint->began_ns = now_ns;
}

static void update_witnesses(struct write_log *log)
{
    struct log_header *header = &log->buffer.state->header;
    for (size_t at = 0; at < log->members[0].end_change; at++) {
        const struct log_change *change = &log->checkpoint.changes[at];
        unsigned witness = log_witness_of(0, change->entry.page);
        if (witness == LOG_WITNESSES)
            continue;
        log_hash_sectors(buffer_block(&log->buffer, change->position), header->witness_hashes[witness]);
        if (change->entry.kind == LOG_TRIM || change->entry.length < LOG_BLOCK_BYTES)
            header->known_witnesses &= ~(1U << witness);
        else
            header->known_witnesses |= 1U << witness;
    }
}

static bool has_ended(const struct write_log *log)
{
    for (const struct member *member = log->members; member < log->members + log->member_count; member++) {
        bool is_durable = has_written_its_part(member) && member->settled_transfers == member->transfers_ended;
        if (log->checkpoint.error ? member->transfers_busy > 0 : !is_durable)
            return false;
    }
    return true;
}

static double cost_so_far_ns(const struct write_log *log, uint64_t now_ns)
{
    return (double)(now_ns - log->checkpoint.began_ns) / (double)(log->checkpoint.end - log->buffer.state->stored);
}

static void end_checkpoint(struct write_log *log, uint64_t now_ns)
{
    struct checkpoint *checkpoint = &log->checkpoint;
    checkpoint->is_running = false;
    if (checkpoint->error)
        return;
    /* A short checkpoint's time is mostly latency, so it counts for less. */
    double weight = MIN(1, (double)(checkpoint->end - log->buffer.state->stored) / (double)batch_blocks(log));
    checkpoint->block_cost_ns += weight * (cost_so_far_ns(log, now_ns) - checkpoint->block_cost_ns);
    update_witnesses(log);
    log->buffer.state->stored = checkpoint->end;
    for (struct member *member = log->members; member < log->members + log->member_count; member++)
        health_recover(&member->health, member->below);
}

static uint64_t aged_ns(const struct write_log *log)
{
    uint64_t since_ns = log->checkpoint.aging_since_ns;
    return since_ns == NEVER_NS ? NEVER_NS : since_ns + log->tuning.delay_ns;
}

/* Raises the goal for changes that are --delay old, and for all of them once the log is given up. */
static void review_goal(struct write_log *log, uint64_t now_ns)
{
    struct checkpoint *checkpoint = &log->checkpoint;
    struct buffer *buffer = &log->buffer;
    if (buffer->state->log_error)
        checkpoint_await(log, buffer->head);
    if (checkpoint->aging_since_ns == NEVER_NS && buffer->head > checkpoint->goal)
        checkpoint->aging_since_ns = now_ns;
    if (now_ns >= aged_ns(log)) {
        checkpoint->goal = buffer->head;
        checkpoint->aging_since_ns = NEVER_NS;
    }
    if (checkpoint->goal > buffer->state->sealed)
        buffer_seal(buffer);
}

static bool is_due(const struct write_log *log)
{
    const struct buffer_state *state = log->buffer.state;
    uint64_t ready_blocks = writable_end(log) - state->stored;
    return ready_blocks > 0 && (state->stored < log->checkpoint.goal || ready_blocks >= batch_blocks(log));
}

uint64_t checkpoint_run(struct write_log *log, const struct log_demand *demand, uint64_t now_ns)
{
    struct checkpoint *checkpoint = &log->checkpoint;
    review_goal(log, now_ns);
    if (checkpoint->is_running && has_ended(log))
        end_checkpoint(log, now_ns);
    uint64_t next_ns = aged_ns(log);
    if (!checkpoint->is_running && is_due(log)) {
        if (now_ns >= checkpoint->retry_ns)
            begin_checkpoint(log, demand, now_ns);
        else
            next_ns = MIN(next_ns, checkpoint->retry_ns);
    }
    for (struct member *member = log->members; member < log->members + log->member_count; member++) {
        uint64_t send_ns = checkpoint->is_running && !checkpoint->error ? send_transfers(member, now_ns) : NEVER_NS;
        next_ns = MIN(next_ns, send_ns);
        flush_member(member, now_ns);
    }
    /* If newer changes have superseded all of a checkpoint's, no completion will come to end it. */
    return checkpoint->is_running && has_ended(log) ? now_ns : next_ns;
}

double checkpoint_block_cost_ns(const struct write_log *log, uint64_t now_ns)
{
    const struct checkpoint *checkpoint = &log->checkpoint;
    if (!checkpoint->is_running)
        return checkpoint->block_cost_ns;
    return MAX(checkpoint->block_cost_ns, (double)(now_ns - checkpoint->began_ns) / (double)batch_blocks(log));
}

static bool has_stalled(const struct member *member, uint64_t sent_ns, uint64_t now_ns)
{
    return sent_ns < now_ns && now_ns - sent_ns > member->log->tuning.store_timeout_ns / STALLS_PER_TIMEOUT &&
           store_pressure(member->below) == STORE_PRESSURE_NONE;
}

bool checkpoint_is_stuck(const struct write_log *log, uint64_t now_ns)
{
    for (const struct member *member = log->members; member < log->members + log->member_count; member++) {
        uint64_t oldest_ns = own_io_earlier_ns(&member->flush, NEVER_NS);
        for (unsigned at = 0; at < MEMBER_TRANSFERS && member->transfers_busy; at++)
            oldest_ns = own_io_earlier_ns(&member->transfers[at].own, oldest_ns);
        if (health_error(&member->health) || has_stalled(member, oldest_ns, now_ns))
            return true;
    }
    const struct request *oldest = TAILQ_FIRST(&log->passed);
    return oldest && has_stalled(oldest->member, oldest->passed.sent_ns, now_ns);
}
