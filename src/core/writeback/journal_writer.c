/* Committing a closed epoch to the journal: first what goes into its segments, and then the steps that write them. */
#include "core/writeback/state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

_Static_assert((int)JOURNAL_MAX_WITNESSES <= (int)JOURNAL_WRITES, "the witnesses are read all at once");

/* ---- The segments: the witnesses, the range records in order, and then the pages ---- */

/* Where partition tables and superblocks are, which nearly any other writer of the disk would change. */
static const uint64_t landmark_pages[] = {0, 1, 16};

/* Returns the frame if it belongs to the epoch that is being committed, or else NO_FRAME. */
static uint32_t if_in_epoch(const struct journal_writer *journal, uint32_t frame)
{
    bool is_in = frame != NO_FRAME && cache_stamp_ns(journal->writeback->cache, frame) <= journal->epoch.through_ns;
    return is_in ? frame : NO_FRAME;
}

static const struct range_record *range_in_epoch(const struct journal_writer *journal, uint32_t at)
{
    const struct cache *cache = journal->writeback->cache;
    const struct range_record *record = cache_range(cache, cache_range_slot(cache, at));
    return record->epoch == journal->epoch.number ? record : NULL;
}

static bool is_trimmed(const struct journal_writer *journal, uint64_t page)
{
    const struct cache *cache = journal->writeback->cache;
    for (uint32_t at = 0; at < cache_range_count(cache); at++) {
        const struct range_record *record = range_in_epoch(journal, at);
        if (record && record->kind == RANGE_TRIM && cache_range_covers(cache, record, page))
            return true;
    }
    return false;
}

/* One pass over the pages that could be witnesses. */
struct choice {
    struct journal_writer *journal;
    bool takes_trimmed;
    uint32_t most_witnesses;
};

static void consider_witness(struct choice choice, uint64_t page)
{
    struct journal_segment *segment = &choice.journal->witnesses;
    if (segment->count >= choice.most_witnesses ||
        page * FRAME_BYTES >= cache_disk_bytes(choice.journal->writeback->cache))
        return;
    for (uint32_t at = 0; at < segment->count; at++)
        if (segment->witnesses[at].page == page)
            return;
    if (choice.takes_trimmed || !is_trimmed(choice.journal, page))
        segment->witnesses[segment->count++].page = page;
}

/* The pages that were written first in the epoch tend to be the ones that are written most. Members take turns. */
static void consider_written_pages(struct choice choice)
{
    const struct writeback *writeback = choice.journal->writeback;
    uint32_t frames[LAYOUT_MAX_MEMBERS];
    for (int round = 0; round < JOURNAL_MAX_WITNESSES; round++) {
        for (unsigned member = 0; member < writeback->pipeline_count; member++) {
            const struct frame_list *unsent = &writeback->pipelines[member].unsent;
            uint32_t frame = if_in_epoch(choice.journal, round ? frames[member] : unsent->first);
            frames[member] = frame == NO_FRAME ? NO_FRAME : frame_list_next(unsent, frame);
            if (frame != NO_FRAME)
                consider_witness(choice, cache_tag(writeback->cache, frame).page);
        }
    }
}

/*
 * A zero that is replayed wrongly erases the most. This takes each record's first page, then its middle one, and so on.
 */
static void consider_zeroed_pages(struct choice choice)
{
    static const uint64_t eighths[] = {0, 4, 2, 6, 1, 3, 5, 7};
    for (size_t round = 0; round < COUNT_OF(eighths); round++) {
        for (uint32_t at = 0; at < cache_range_count(choice.journal->writeback->cache); at++) {
            const struct range_record *record = range_in_epoch(choice.journal, at);
            if (!record || record->kind == RANGE_TRIM)
                continue;
            uint64_t pages = record->end_page - record->first_page;
            consider_witness(choice, record->first_page + pages * eighths[round] / 8);
        }
    }
}

static void choose(struct journal_writer *journal, bool takes_trimmed)
{
    /* Written pages leave two places to zeroed ones, and then take any that are still free. */
    const struct choice all = {journal, takes_trimmed, JOURNAL_MAX_WITNESSES};
    const struct choice all_but_two = {journal, takes_trimmed, JOURNAL_MAX_WITNESSES - 2};
    for (size_t at = 0; at < COUNT_OF(landmark_pages); at++)
        consider_witness(all, landmark_pages[at]);
    consider_written_pages(all_but_two);
    consider_zeroed_pages(all);
    consider_written_pages(all);
}

/* Chooses the witnesses' pages: at least one. */
static void choose_witnesses(struct journal_writer *journal)
{
    journal->witnesses.kind = SEGMENT_WITNESSES;
    journal->witnesses.count = 0;
    choose(journal, false);
    /* Some drives return unforeseeable bytes for a trimmed page, so such pages are the last resort. */
    if (!journal->witnesses.count)
        choose(journal, true);
}

/* Works out the hashes of a witness. `page` has what the store holds there, and is overwritten. */
static void fill_witness(const struct journal_writer *journal, struct journal_witness *witness, char *page)
{
    const struct cache *cache = journal->writeback->cache;
    uint64_t length = MIN(FRAME_BYTES, cache_disk_bytes(cache) - witness->page * FRAME_BYTES);
    journal_hash_page(page, length, witness->before);
    uint32_t frame = cache_find_dirty(cache, witness->page, journal->epoch.number);
    if (frame != NO_FRAME)
        sectors_copy(page, cache_bytes(cache, frame), cache_tag(cache, frame).valid);
    journal_hash_page(page, length, witness->after);
}

/* Goes back to the epoch's first segment, for a new attempt. */
static void rewind_segments(struct journal_writer *journal)
{
    journal->commit.id.epoch = journal->epoch.number;
    journal->commit.id.attempt++;
    journal->commit.end_bytes = JOURNAL_SEGMENTS_AT;
    journal->next_range_sequence = 0;
    journal->next_member = 0;
    journal->next_frame = NO_FRAME;
}

static void gather_ranges(struct journal_writer *journal, struct journal_segment *segment)
{
    const struct cache *cache = journal->writeback->cache;
    segment->kind = SEGMENT_RANGES;
    for (uint32_t at = 0; at < cache_range_count(cache) && segment->count < JOURNAL_SEGMENT_MAX_RANGES; at++) {
        const struct range_record *record = cache_range(cache, cache_range_slot(cache, at));
        if (record->epoch != journal->epoch.number || record->sequence < journal->next_range_sequence)
            continue;
        /*
         * A dead worker may have finished this epoch on some members. The pages that were written over the record there
         * are no longer dirty, and will not be in the journal, so a replay must spare those members.
         */
        segment->ranges[segment->count++] =
            (struct journal_range){record->first_page, record->end_page, record->kind, (uint32_t)~record->members};
        journal->next_range_sequence = record->sequence + 1;
    }
}

/* A closed epoch's frames stay where they are in the unsent lists until it is applied, so the cursor holds. */
static void gather_pages(struct journal_writer *journal, struct journal_segment *segment, char *data)
{
    const struct writeback *writeback = journal->writeback;
    segment->kind = SEGMENT_PAGES;
    while (segment->count < journal->segment_pages) {
        uint32_t frame = journal->next_frame;
        if (frame == NO_FRAME) {
            if (journal->next_member == writeback->pipeline_count)
                return;
            journal->next_frame = if_in_epoch(journal, writeback->pipelines[journal->next_member++].unsent.first);
            continue;
        }
        struct tag tag = cache_tag(writeback->cache, frame);
        char *page = data + (size_t)segment->count * FRAME_BYTES;
        if (tag.valid != ALL_SECTORS)
            memset(page, 0, FRAME_BYTES);
        sectors_copy(page, cache_bytes(writeback->cache, frame), tag.valid);
        segment->pages[segment->count++] = (struct journal_page){tag.page, tag.valid};
        journal->next_frame = if_in_epoch(journal, frame_list_next(&writeback->pipelines->unsent, frame));
    }
}

/* Encodes the next segment and moves on. Returns its length, or 0 after the last. */
static uint64_t next_segment(struct journal_writer *journal, char *bytes)
{
    struct journal_segment segment = {0};
    if (journal->commit.end_bytes == JOURNAL_SEGMENTS_AT) {
        segment = journal->witnesses;
    } else {
        gather_ranges(journal, &segment);
        if (!segment.count)
            gather_pages(journal, &segment, bytes + JOURNAL_BLOCK_BYTES);
        if (!segment.count)
            return 0;
    }
    journal_encode_segment(bytes, &segment, &journal->commit.id, journal->commit.end_bytes);
    journal->commit.end_bytes += journal_segment_bytes(&segment);
    return journal_segment_bytes(&segment);
}

/* ---- The steps ---- */

int journal_writer_open(struct journal_writer *journal, struct writeback *writeback, struct store *store,
                        uint64_t run_id)
{
    *journal = (struct journal_writer){
        .writeback = writeback,
        .store = store,
        .buffers = aligned_alloc(JOURNAL_BLOCK_BYTES, JOURNAL_WRITES * JOURNAL_SEGMENT_MAX_BYTES),
        .segment_pages = (uint32_t)MIN(JOURNAL_SEGMENT_MAX_PAGES, store->max_io_bytes / JOURNAL_BLOCK_BYTES - 1),
        .commit.id.run_id = run_id,
    };
    health_init(&journal->health, &writeback->health_config);
    health_init(&journal->witness_health, &writeback->health_config);
    /* Pages get what is left after the header, the state, the witnesses and a full table of range records. */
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

void journal_writer_close(struct journal_writer *journal)
{
    free(journal->buffers);
}

static void enter(struct journal_writer *journal, enum journal_step step)
{
    journal->step = step;
    journal->step_is_sent = false;
    journal->step_error = 0;
    if (step == JOURNAL_WRITE_SEGMENTS)
        rewind_segments(journal);
}

void journal_writer_begin_commit(struct journal_writer *journal, struct journal_epoch epoch)
{
    ASSERT(journal->step == JOURNAL_IDLE);
    journal->epoch = epoch;
    journal->retires = false;
    choose_witnesses(journal);
    /*
     * A dead worker may have left unflushed writes in the stores. A witness would record them as the state before the
     * epoch, and a power cut could then undo them. So they are flushed first.
     */
    enter(journal, epoch.is_inherited ? JOURNAL_FLUSH_WITNESSES : JOURNAL_READ_WITNESSES);
}

void journal_writer_begin_retirement(struct journal_writer *journal)
{
    ASSERT(journal->step == JOURNAL_IDLE);
    journal->retires = true;
    enter(journal, JOURNAL_WRITE_STATE);
}

static bool is_at_witnesses(const struct journal_writer *journal)
{
    return journal->step == JOURNAL_FLUSH_WITNESSES || journal->step == JOURNAL_READ_WITNESSES;
}

static void finish(struct queued_io *queued_io, uint64_t now_ns)
{
    struct journal_io *io = CONTAINER_OF(queued_io, struct journal_io, queued_io);
    struct journal_writer *journal = io->journal;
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
        health_fail(&journal->health, journal->store, error, now_ns);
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
    store_queue_send(io->journal->writeback->config.store_queue, &io->queued_io, store, now_ns);
}

/* The operation for each witness uses the entry of `ios` with the witness's index. */
static void send_for_witnesses(struct journal_writer *journal, enum store_op op, uint64_t now_ns)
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
static void take_witnesses(struct journal_writer *journal)
{
    struct journal_segment *segment = &journal->witnesses;
    uint32_t kept = 0;
    for (uint32_t at = 0; at < segment->count; at++) {
        if (journal->ios[at].queued_io.io.error)
            continue;
        segment->witnesses[kept].page = segment->witnesses[at].page;
        fill_witness(journal, &segment->witnesses[kept++], journal->ios[at].buffer.iov_base);
    }
    segment->count = kept;
}

/* One health serves for the witnesses of all members. This makes it that of another member. */
static void turn_to_witness_store(struct journal_writer *journal, const struct store *store)
{
    if (store != journal->witness_store)
        health_recover(&journal->witness_health, journal->witness_store);
    journal->witness_store = store;
}

/* Recovery refuses an epoch that has no witness, so the step is repeated until one at least has been read. */
static void end_witness_step(struct journal_writer *journal, uint64_t now_ns)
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
        health_fail(&journal->witness_health, failed->store, failed->io.error, now_ns);
        enter(journal, journal->step);
        return;
    }
    if (journal->step == JOURNAL_READ_WITNESSES) {
        take_witnesses(journal);
        health_recover(&journal->witness_health, journal->witness_store);
    }
    enter(journal, journal->step + 1);
}

/* Returns when the rate cap will allow more. */
static uint64_t write_segments(struct journal_writer *journal, uint64_t now_ns)
{
    const struct writeback *writeback = journal->writeback;
    uint64_t max_rate = writeback->last_ticket_ns ? 0 : writeback->config.max_rate;
    for (struct journal_io *io = journal->ios; io < journal->ios + JOURNAL_WRITES; io++) {
        if (io->is_busy)
            continue;
        if (max_rate && now_ns < pacer_rate_allows_ns(&journal->pacer))
            return pacer_rate_allows_ns(&journal->pacer);
        if (!pacer_admit_bytes(&journal->pacer, now_ns))
            return NEVER_NS;
        uint64_t offset = journal->commit.end_bytes, length = next_segment(journal, io->buffer.iov_base);
        if (!length) {
            journal->step_is_sent = true;
            return NEVER_NS;
        }
        pacer_sent(&journal->pacer, length, now_ns);
        if (max_rate)
            pacer_charge(&journal->pacer, length, max_rate, now_ns);
        send(io, journal->store, STORE_WRITE, (struct span){offset, offset + length}, now_ns);
    }
    pacer_saw_backlog(&journal->pacer);
    return NEVER_NS;
}

static int prepare_commit(struct queued_io *queued_io)
{
    const struct writeback_config *config =
        &CONTAINER_OF(queued_io, struct journal_io, queued_io)->journal->writeback->config;
    return config->before_commit(config->context);
}

static uint64_t send_step(struct journal_writer *journal, uint64_t now_ns)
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

/* After a failure the journal may have lost all since its last flush, so the writer starts again from there. */
static void end_step(struct journal_writer *journal)
{
    if (journal->step_error) {
        enter(journal, journal->step < JOURNAL_WRITE_STATE ? JOURNAL_WRITE_SEGMENTS : JOURNAL_WRITE_STATE);
        return;
    }
    if (journal->step == JOURNAL_FLUSH_SEGMENTS || journal->step == JOURNAL_FLUSH_STATE)
        health_recover(&journal->health, journal->store);
    enter(journal, journal->step == JOURNAL_FLUSH_STATE ? JOURNAL_IDLE : journal->step + 1);
}

static struct health *health_of_step(struct journal_writer *journal)
{
    return is_at_witnesses(journal) ? &journal->witness_health : &journal->health;
}

static uint64_t watch(struct journal_writer *journal, uint64_t now_ns)
{
    struct queued_io *oldest = NULL;
    for (struct journal_io *io = journal->ios; io < journal->ios + JOURNAL_WRITES; io++)
        if (io->is_busy)
            oldest = queued_io_longer_waiting(oldest, &io->queued_io, now_ns);
    if (!oldest)
        return NEVER_NS;
    /*
     * Only an overdue read turns to its member. Otherwise a mere wait for it would count another member as recovered.
     */
    bool is_overdue = queued_io_watch(oldest, journal->writeback->config.store_timeout_ns, now_ns) <= now_ns;
    if (is_at_witnesses(journal) && is_overdue)
        turn_to_witness_store(journal, oldest->store);
    return health_watch(health_of_step(journal), oldest, now_ns);
}

uint64_t journal_writer_run(struct journal_writer *journal, uint64_t now_ns)
{
    uint64_t next_ns = NEVER_NS;
    while (journal->step != JOURNAL_IDLE) {
        uint64_t retry_ns = health_retry_ns(health_of_step(journal));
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
