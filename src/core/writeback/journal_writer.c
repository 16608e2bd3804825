#include "core/writeback/writeback.h"

#include <errno.h>
#include <stdlib.h>

_Static_assert((int)JOURNAL_MAX_WITNESSES <= (int)JOURNAL_WRITES, "the witnesses are read all at once");

int journal_open(struct journal *journal, struct writeback *writeback, struct store *store, uint64_t run_id)
{
    *journal = (struct journal){
        .writeback = writeback,
        .store = store,
        .buffers = aligned_alloc(JOURNAL_BLOCK_BYTES, JOURNAL_WRITES * JOURNAL_SEGMENT_MAX_BYTES),
        .segment_pages = (uint32_t)MIN(JOURNAL_SEGMENT_MAX_PAGES, store->max_io_bytes / JOURNAL_BLOCK_BYTES - 1),
        .commit.stamp.run_id = run_id,
    };
    const uint64_t fixed_blocks =
        JOURNAL_SEGMENTS_AT / JOURNAL_BLOCK_BYTES + 1 + RANGE_SLOTS / JOURNAL_SEGMENT_MAX_RANGES;
    uint64_t blocks = store->size_bytes / JOURNAL_BLOCK_BYTES - fixed_blocks;
    journal->capacity_frames = (uint32_t)MIN(blocks - divide_up(blocks, journal->segment_pages + 1), UINT32_MAX);
    if (!journal->buffers)
        return -ENOMEM;
    for (size_t at = 0; at < JOURNAL_WRITES; at++)
        journal->ios[at] = (struct journal_io){.journal = journal,
                                               .buffer.iov_base = journal->buffers + at * JOURNAL_SEGMENT_MAX_BYTES};
    return 0;
}

void journal_close(struct journal *journal)
{
    free(journal->buffers);
}

static void enter(struct journal *journal, enum journal_step step)
{
    journal->step = step;
    journal->step_is_sent = false;
    journal->step_error = 0;
    if (step == JOURNAL_WRITE_SEGMENTS)
        journal_rewind(journal);
}

void journal_begin_commit(struct journal *journal, struct journal_epoch epoch)
{
    journal->epoch = epoch;
    journal->retires = false;
    journal_choose_witnesses(journal);
    /* A dead worker's unflushed writes would be read as the state before the epoch, which a power cut then undoes. */
    enter(journal, epoch.is_inherited ? JOURNAL_FLUSH_WITNESSES : JOURNAL_READ_WITNESSES);
}

void journal_begin_retirement(struct journal *journal)
{
    journal->retires = true;
    enter(journal, JOURNAL_WRITE_STATE);
}

static bool is_at_witnesses(const struct journal *journal)
{
    return journal->step == JOURNAL_FLUSH_WITNESSES || journal->step == JOURNAL_READ_WITNESSES;
}

static void finish(struct queued_io *queued_io, uint64_t now_ns)
{
    struct journal_io *io = CONTAINER_OF(queued_io, struct journal_io, queued_io);
    struct journal *journal = io->journal;
    int error = queued_io->io.error;
    io->is_busy = false;
    journal->in_flight--;
    if (is_at_witnesses(journal))
        return;
    if (journal->step == JOURNAL_WRITE_SEGMENTS)
        pacer_completed(&journal->pacer, queued_io->io.length, !error, queued_io->sent_ns, now_ns);
    journal->writes += queued_io->io.op == STORE_WRITE;
    journal->flushes += queued_io->io.op == STORE_FLUSH;
    journal->written_bytes += error ? 0 : queued_io->io.length;
    if (error) {
        journal->step_error = error;
        health_fail(&journal->health, journal->writeback, journal->store, error, now_ns);
    }
}

static void send(struct journal_io *io, struct store *store, enum store_op op, struct span bytes, uint64_t now_ns)
{
    io->buffer.iov_len = bytes.end - bytes.start;
    io->queued_io = (struct queued_io){
        .io = {.op = op,
               .offset = bytes.start,
               .length = io->buffer.iov_len,
               .segments = &io->buffer,
               .segment_count = op != STORE_FLUSH},
        .finish = finish,
    };
    io->is_busy = true;
    io->journal->in_flight++;
    store_queue_send(io->journal->writeback->store_queue, &io->queued_io, store, now_ns);
}

/* The operation for each witness uses the entry of `ios` with the witness's index. */
static void send_for_witnesses(struct journal *journal, enum store_op op, uint64_t now_ns)
{
    const struct writeback_config *config = &journal->writeback->config;
    uint32_t flushed_members = 0;
    for (uint32_t at = 0; at < journal->witnesses.count; at++) {
        struct place place = layout_locate(config->layout, journal->witnesses.witnesses[at].page * FRAME_BYTES);
        struct span page = {place.offset, place.offset + MIN(FRAME_BYTES, place.run_bytes)};
        journal->ios[at].queued_io.io.error = 0;
        if (op == STORE_READ)
            send(&journal->ios[at], config->stores[place.member], op, page, now_ns);
        else if (!(flushed_members >> place.member & 1))
            send(&journal->ios[at], config->stores[place.member], op, (struct span){0}, now_ns);
        flushed_members |= UINT32_C(1) << place.member;
    }
}

/* A witness that could not be read is left out. */
static void take_witnesses(struct journal *journal)
{
    struct journal_segment *segment = &journal->witnesses;
    uint32_t kept = 0;
    for (uint32_t at = 0; at < segment->count; at++) {
        if (journal->ios[at].queued_io.io.error)
            continue;
        segment->witnesses[kept].page = segment->witnesses[at].page;
        journal_fill_witness(journal, &segment->witnesses[kept++], journal->ios[at].buffer.iov_base);
    }
    segment->count = kept;
}

static void turn_to_witness_store(struct journal *journal, const struct store *store)
{
    if (store != journal->witness_store)
        health_recover(&journal->witness_health, journal->writeback, journal->witness_store);
    journal->witness_store = store;
}

/* Recovery refuses an epoch that has no witness, so the step is repeated until one at least has been read. */
static void end_witness_step(struct journal *journal, uint64_t now_ns)
{
    const struct queued_io *failed = NULL;
    uint32_t failures = 0;
    for (uint32_t at = 0; at < journal->witnesses.count; at++) {
        if (journal->ios[at].queued_io.io.error) {
            failed = &journal->ios[at].queued_io;
            failures++;
        }
    }
    if (failed && (journal->step == JOURNAL_FLUSH_WITNESSES || failures == journal->witnesses.count)) {
        turn_to_witness_store(journal, failed->store);
        health_fail(&journal->witness_health, journal->writeback, failed->store, failed->io.error, now_ns);
        enter(journal, journal->step);
        return;
    }
    if (journal->step == JOURNAL_READ_WITNESSES) {
        take_witnesses(journal);
        health_recover(&journal->witness_health, journal->writeback, journal->witness_store);
    }
    enter(journal, journal->step + 1);
}

/* Returns when the rate cap will allow more. */
static uint64_t write_segments(struct journal *journal, uint64_t now_ns)
{
    const struct writeback *writeback = journal->writeback;
    uint64_t max_rate = writeback->last_ticket_ns ? 0 : writeback->config.max_rate;
    for (struct journal_io *io = journal->ios; io < journal->ios + JOURNAL_WRITES; io++) {
        if (io->is_busy)
            continue;
        if (max_rate && now_ns < journal->pacer.rate_allows_ns)
            return journal->pacer.rate_allows_ns;
        if (!pacer_admit_bytes(&journal->pacer, now_ns))
            return NEVER_NS;
        uint64_t offset = journal->commit.end_bytes, length = journal_next_segment(journal, io->buffer.iov_base);
        if (!length) {
            journal->step_is_sent = true;
            return NEVER_NS;
        }
        pacer_sent(&journal->pacer, length, now_ns);
        if (max_rate)
            pacer_charge(&journal->pacer, length, max_rate, now_ns);
        send(io, journal->store, STORE_WRITE, (struct span){offset, offset + length}, now_ns);
    }
    journal->pacer.sample_was_full = true;
    return NEVER_NS;
}

static int prepare_commit(struct queued_io *queued_io)
{
    const struct writeback_config *config =
        &CONTAINER_OF(queued_io, struct journal_io, queued_io)->journal->writeback->config;
    return config->before_commit(config->context);
}

static uint64_t send_step(struct journal *journal, uint64_t now_ns)
{
    if (journal->step == JOURNAL_WRITE_SEGMENTS)
        return write_segments(journal, now_ns);
    if (is_at_witnesses(journal)) {
        send_for_witnesses(journal, journal->step == JOURNAL_READ_WITNESSES ? STORE_READ : STORE_FLUSH, now_ns);
    } else if (journal->step == JOURNAL_WRITE_STATE) {
        journal_encode_state(journal->ios->buffer.iov_base, journal->retires ? NULL : &journal->commit);
        send(journal->ios, journal->store, STORE_WRITE, (struct span){JOURNAL_STATE_AT, JOURNAL_SEGMENTS_AT}, now_ns);
        journal->ios->queued_io.prepare = journal->retires ? NULL : prepare_commit;
    } else {
        send(journal->ios, journal->store, STORE_FLUSH, (struct span){0}, now_ns);
    }
    journal->step_is_sent = true;
    return NEVER_NS;
}

/* After a failure the store may have lost all since its last flush, so that is where it starts again. */
static void end_step(struct journal *journal)
{
    if (journal->step_error) {
        enter(journal, journal->step < JOURNAL_WRITE_STATE ? JOURNAL_WRITE_SEGMENTS : JOURNAL_WRITE_STATE);
        return;
    }
    if (journal->step == JOURNAL_FLUSH_SEGMENTS || journal->step == JOURNAL_FLUSH_STATE)
        health_recover(&journal->health, journal->writeback, journal->store);
    enter(journal, journal->step == JOURNAL_FLUSH_STATE ? JOURNAL_IDLE : journal->step + 1);
}

static struct health *health_of_step(struct journal *journal)
{
    return is_at_witnesses(journal) ? &journal->witness_health : &journal->health;
}

static uint64_t watch(struct journal *journal, uint64_t now_ns)
{
    const struct queued_io *oldest = NULL;
    for (const struct journal_io *io = journal->ios; io < journal->ios + JOURNAL_WRITES; io++)
        if (io->is_busy && (!oldest || io->queued_io.sent_ns < oldest->sent_ns))
            oldest = &io->queued_io;
    if (!oldest)
        return NEVER_NS;
    /* While one member is failing, a mere wait for another must not make it count as recovered. */
    bool is_overdue = now_ns >= oldest->sent_ns + journal->writeback->config.store_timeout_ns;
    if (is_at_witnesses(journal) && is_overdue)
        turn_to_witness_store(journal, oldest->store);
    return health_watch(health_of_step(journal), journal->writeback, oldest->store, oldest->sent_ns, now_ns);
}

uint64_t journal_run(struct journal *journal, uint64_t now_ns)
{
    uint64_t next_ns = NEVER_NS;
    while (journal->step != JOURNAL_IDLE) {
        uint64_t retry_ns = health_of_step(journal)->retry_ns;
        if (!journal->step_is_sent && !journal->step_error)
            next_ns = now_ns < retry_ns ? retry_ns : send_step(journal, now_ns);
        if (journal->in_flight || (!journal->step_is_sent && !journal->step_error))
            break;
        if (is_at_witnesses(journal))
            end_witness_step(journal, now_ns);
        else
            end_step(journal);
    }
    uint64_t watch_ns = watch(journal, now_ns);
    return MIN(next_ns, watch_ns);
}
