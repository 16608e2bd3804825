/* Checking a journal, replaying the epoch that it has committed, and making it ready for the next disk. */
#include "core/journal/journal.h"

#include "base/base.h"
#include "core/cache/cache.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define ZERO_SLICE_BYTES GIB

struct recovery {
    _Alignas(FRAME_BYTES) char segment_bytes[JOURNAL_SEGMENT_MAX_BYTES];
    char store_bytes[JOURNAL_SEGMENT_MAX_BYTES];
    struct journal_segment segment;
    struct journal_commit commit;
    struct layout layout;
    uint64_t disk_bytes; /* the most that the disk can have had when the epoch was committed */

    /* What the first pass over the segments has found. */
    struct journal_segment witnesses;
    bool is_zeroed[JOURNAL_MAX_WITNESSES], is_trimmed[JOURNAL_MAX_WITNESSES]; /* by a range of the epoch */
    bool changes_stores;

    const struct recovery_config *config;
    struct recovery_report *report;
    struct failure *failure;
};

uint64_t journal_ample_bytes(uint64_t memory_bytes)
{
    return round_up(memory_bytes / 4 + memory_bytes / 100 + JOURNAL_MIN_BYTES, MIB);
}

static int explain(const struct recovery *recovery, const struct store *store, int error)
{
    if (!error)
        return 0;
    return fail(recovery->failure, -error, "cannot recover from the journal %s: %s: %s; nothing is lost, so try again",
                recovery->config->journal->name, store->name, store_error_text(error));
}

static int run(const struct recovery *recovery, struct store *store, enum store_op op, struct span bytes, void *buffer)
{
    return explain(recovery, store,
                   sync_io_run(recovery->config->waiter, store, op, bytes.start, bytes.end - bytes.start, buffer));
}

static int flush(const struct recovery *recovery, struct store *store)
{
    return run(recovery, store, STORE_FLUSH, (struct span){0}, NULL);
}

static int flush_stores(const struct recovery *recovery)
{
    int error = 0;
    for (unsigned member = 0; member < recovery->config->store_count && !error; member++)
        error = flush(recovery, recovery->config->stores[member]);
    return error;
}

/* Writes the first block of segment_bytes to the journal, durably. */
static int put_block(struct recovery *recovery, uint64_t offset)
{
    struct store *journal = recovery->config->journal;
    int error = run(recovery, journal, STORE_WRITE, (struct span){offset, offset + JOURNAL_BLOCK_BYTES},
                    recovery->segment_bytes);
    return error ? error : flush(recovery, journal);
}

static struct sync_io page_io(const struct recovery *recovery, enum store_op op, uint64_t page, void *buffer)
{
    struct place place = layout_locate(&recovery->layout, page * FRAME_BYTES);
    return (struct sync_io){
        .store = recovery->config->stores[place.member],
        .io = {.op = op, .offset = place.offset, .length = MIN(FRAME_BYTES, place.run_bytes)},
        .buffer = buffer,
    };
}

static int run_batch(const struct recovery *recovery, struct sync_io *ios, size_t count)
{
    if (!sync_io_run_batch(recovery->config->waiter, ios, count))
        return 0;
    while (!ios->io.error)
        ios++;
    return explain(recovery, ios->store, ios->io.error);
}

static uint64_t page_bytes(const struct recovery *recovery, uint64_t page)
{
    return MIN(FRAME_BYTES, recovery->disk_bytes - page * FRAME_BYTES);
}

static int survey_segment(struct recovery *recovery)
{
    const struct journal_segment *segment = &recovery->segment;
    if (segment->kind == SEGMENT_WITNESSES)
        recovery->witnesses = *segment;
    recovery->changes_stores |= segment->kind == SEGMENT_PAGES;
    for (uint32_t index = 0; segment->kind == SEGMENT_RANGES && index < segment->count; index++) {
        const struct journal_range *range = &segment->ranges[index];
        recovery->changes_stores |= range->kind != RANGE_TRIM;
        for (uint32_t at = 0; at < recovery->witnesses.count; at++) {
            uint64_t page = recovery->witnesses.witnesses[at].page;
            if (range->first_page <= page && page < range->end_page)
                (range->kind == RANGE_TRIM ? recovery->is_trimmed : recovery->is_zeroed)[at] = true;
        }
    }
    return 0;
}

/* Whether a range of the epoch explains these bytes of a witness. Some drives return 0xff for what was trimmed. */
static bool is_erased(const struct recovery *recovery, uint32_t index, const char *bytes, uint64_t length)
{
    if (is_all_zero(bytes, length))
        return recovery->is_zeroed[index] || recovery->is_trimmed[index];
    return recovery->is_trimmed[index] && (uint8_t)bytes[0] == 0xff && !memcmp(bytes, bytes + 1, length - 1);
}

/*
 * Unless another program has written to the stores, each sector of a witness is as the epoch found it, as one of its
 * ranges erased it, or as the epoch leaves it.
 */
static int check_witness(struct recovery *recovery, uint32_t index)
{
    const struct journal_witness *witness = &recovery->witnesses.witnesses[index];
    char *page = recovery->store_bytes;
    struct sync_io op = page_io(recovery, STORE_READ, witness->page, page);
    int error = run_batch(recovery, &op, 1);
    if (error)
        return error;
    uint64_t length = page_bytes(recovery, witness->page);
    uint32_t hashes[SECTORS_PER_PAGE];
    journal_hash_page(page, length, hashes);
    for (uint64_t at = 0, sector = 0; at < length; at += SECTOR_BYTES, sector++) {
        if (hashes[sector] == witness->before[sector] || hashes[sector] == witness->after[sector] ||
            is_erased(recovery, index, page + at, MIN(SECTOR_BYTES, length - at)))
            continue;
        return fail(recovery->failure, ESTALE,
                    "cannot replay the journal %s: %s has been written to since, without it; set the journal "
                    "aside to keep the disk as it is, or replay it anyway with \"weir recover --force\"",
                    recovery->config->journal->name, op.store->name);
    }
    return 0;
}

static int check_witnesses(struct recovery *recovery)
{
    const struct recovery_config *config = recovery->config;
    if (config->force || !recovery->changes_stores)
        return 0;
    if (!recovery->witnesses.count)
        return fail(recovery->failure, ESTALE,
                    "cannot tell whether %s has been written to since the crash: the journal %s has no hashes of it; "
                    "if it has not, replay the journal with \"weir recover --force\", or else set the journal aside",
                    config->stores[0]->name, config->journal->name);
    int error = 0;
    for (uint32_t at = 0; at < recovery->witnesses.count && !error; at++)
        error = check_witness(recovery, at);
    return error;
}

static int zero_member(struct recovery *recovery, struct store *store, struct span bytes, bool keep_allocated)
{
    bool writes_data = false;
    memset(recovery->store_bytes, 0, sizeof recovery->store_bytes);
    while (bytes.start < bytes.end) {
        uint64_t length = MIN(bytes.end - bytes.start, writes_data ? sizeof recovery->store_bytes : ZERO_SLICE_BYTES);
        struct sync_io op = {
            .store = store,
            .io = {.op = STORE_ZERO, .keep_allocated = keep_allocated, .offset = bytes.start, .length = length}};
        int error = writes_data ? sync_io_run(recovery->config->waiter, store, STORE_WRITE, bytes.start, length,
                                              recovery->store_bytes)
                                : sync_io_run_batch(recovery->config->waiter, &op, 1);
        if (error == -EOPNOTSUPP && !writes_data)
            writes_data = true;
        else if (error)
            return explain(recovery, store, error);
        else
            bytes.start += length;
    }
    return 0;
}

/* Whether the disk ended inside this page, and the store has since grown. The rest of the page is then left alone. */
static bool straddles_old_end(const struct recovery *recovery, uint64_t page)
{
    return recovery->disk_bytes < recovery->layout.size_bytes && page_bytes(recovery, page) < FRAME_BYTES;
}

static int zero_to_old_end(struct recovery *recovery, uint64_t page)
{
    struct sync_io op = page_io(recovery, STORE_READ, page, recovery->store_bytes);
    int error = run_batch(recovery, &op, 1);
    memset(recovery->store_bytes, 0, page_bytes(recovery, page));
    op = page_io(recovery, STORE_WRITE, page, recovery->store_bytes);
    recovery->report->zeroed_bytes += page_bytes(recovery, page);
    return error ? error : run_batch(recovery, &op, 1);
}

static int replay_ranges(struct recovery *recovery)
{
    const struct layout *layout = &recovery->layout;
    int error = 0;
    for (uint32_t index = 0; index < recovery->segment.count && !error; index++) {
        const struct journal_range *range = &recovery->segment.ranges[index];
        /* A RANGE_TRIM promises nothing about the bytes, so it need not be replayed. */
        if (range->kind == RANGE_TRIM)
            continue;
        uint64_t end_page = range->end_page;
        if (straddles_old_end(recovery, end_page - 1))
            error = zero_to_old_end(recovery, --end_page);
        for (unsigned member = 0; member < layout->member_count && !error; member++) {
            if (range->spared_members >> member & 1)
                continue;
            struct span bytes = {layout_bytes_before(layout, member, range->first_page * FRAME_BYTES),
                                 layout_bytes_before(layout, member, end_page * FRAME_BYTES)};
            error = zero_member(recovery, recovery->config->stores[member], bytes, range->kind == RANGE_ZERO_ALLOCATED);
            recovery->report->zeroed_bytes += bytes.end - bytes.start;
        }
    }
    return error;
}

/* Pages are written whole, whatever the store's sector size, so one that the journal holds in part is read first. */
static int replay_pages(struct recovery *recovery)
{
    const struct journal_segment *segment = &recovery->segment;
    struct sync_io ios[JOURNAL_SEGMENT_MAX_PAGES];
    size_t reads = 0;
    for (size_t index = 0; index < segment->count; index++)
        if (segment->pages[index].sectors != ALL_SECTORS || straddles_old_end(recovery, segment->pages[index].page))
            ios[reads++] =
                page_io(recovery, STORE_READ, segment->pages[index].page, recovery->store_bytes + index * FRAME_BYTES);
    int error = run_batch(recovery, ios, reads);
    if (error)
        return error;

    for (size_t index = 0; index < segment->count; index++) {
        char *page = recovery->store_bytes + index * FRAME_BYTES;
        char *journaled = recovery->segment_bytes + (index + 1) * FRAME_BYTES;
        uint64_t length = page_bytes(recovery, segment->pages[index].page);
        /* Past the disk's end, the store keeps its own bytes. */
        memcpy(journaled + length, page + length, FRAME_BYTES - length);
        sectors_copy(page, journaled, segment->pages[index].sectors);
        ios[index] = page_io(recovery, STORE_WRITE, segment->pages[index].page, page);
        recovery->report->data_bytes += length;
    }
    return run_batch(recovery, ios, segment->count);
}

static int replay_segment(struct recovery *recovery)
{
    if (recovery->segment.kind == SEGMENT_RANGES)
        return replay_ranges(recovery);
    return recovery->segment.kind == SEGMENT_PAGES ? replay_pages(recovery) : 0;
}

static int refuse_damage(const struct recovery *recovery, uint64_t offset)
{
    return fail(recovery->failure, EBADMSG,
                "cannot replay the journal %s: it is damaged at byte %ju, and the disk may hold only part of its last "
                "epoch; restore the journal, or set it aside and check the file system",
                recovery->config->journal->name, (uintmax_t)offset);
}

static int walk_segments(struct recovery *recovery, int (*visit)(struct recovery *recovery))
{
    struct store *journal = recovery->config->journal;
    uint64_t end = recovery->commit.end_bytes, disk_pages = divide_up(recovery->disk_bytes, FRAME_BYTES);
    if (end <= JOURNAL_SEGMENTS_AT || end > journal->size_bytes || end % JOURNAL_BLOCK_BYTES)
        return refuse_damage(recovery, MIN(end, journal->size_bytes));
    for (uint64_t offset = JOURNAL_SEGMENTS_AT; offset < end; offset += journal_segment_bytes(&recovery->segment)) {
        uint64_t length = MIN(end - offset, JOURNAL_SEGMENT_MAX_BYTES);
        int error = run(recovery, journal, STORE_READ, (struct span){offset, offset + length}, recovery->segment_bytes);
        if (error)
            return error;
        if (!journal_decode_segment(recovery->segment_bytes, length, &recovery->segment, &recovery->commit.id, offset,
                                    disk_pages))
            return refuse_damage(recovery, offset);
        error = visit(recovery);
        if (error)
            return error;
    }
    return 0;
}

static int replay(struct recovery *recovery)
{
    const struct recovery_config *config = recovery->config;
    if (config->read_only)
        return fail(recovery->failure, EROFS,
                    "cannot open %s read-only: its journal %s has still to be replayed; run \"weir recover\" first",
                    config->stores[0]->name, config->journal->name);
    int error = walk_segments(recovery, survey_segment);
    error = error ? error : check_witnesses(recovery);
    /* The commit may have been seen only in the journal's own cache, and must outlast a second power cut. */
    error = error ? error : flush(recovery, config->journal);
    error = error ? error : walk_segments(recovery, replay_segment);
    error = error ? error : flush_stores(recovery);
    recovery->report->replayed = !error;
    return error;
}

static struct journal_header header_for(const struct recovery *recovery)
{
    struct journal_header header = {
        .version = JOURNAL_VERSION,
        .member_count = recovery->layout.member_count,
        .size_bytes = recovery->layout.size_bytes,
        .stripe_bytes = recovery->layout.member_count > 1 ? recovery->layout.stripe_bytes : 0,
        .identity = journal_identity_of(recovery->config->identity),
    };
    (void)snprintf(header.name, sizeof header.name, "%s", recovery->config->identity);
    return header;
}

/*
 * Checks that the stores have the shape that the journal was written for. A single store may have grown since, but the
 * labels of a stripe fix the sizes of its members.
 */
static int check_geometry(struct recovery *recovery, const struct journal_header *found)
{
    const struct recovery_config *config = recovery->config;
    struct journal_header ours = header_for(recovery);
    recovery->disk_bytes = found->size_bytes;
    bool is_single = ours.member_count == 1 && found->member_count == 1;
    if (is_single && ours.size_bytes < found->size_bytes)
        return fail(recovery->failure, EMEDIUMTYPE,
                    "cannot replay the journal %s: it is for a disk of %ju bytes, and %s has only %ju; give the store "
                    "as it was",
                    config->journal->name, (uintmax_t)found->size_bytes, config->stores[0]->name,
                    (uintmax_t)ours.size_bytes);
    if (!is_single && (found->size_bytes != ours.size_bytes || found->member_count != ours.member_count ||
                       found->stripe_bytes != ours.stripe_bytes))
        return fail(recovery->failure, EMEDIUMTYPE,
                    "cannot replay the journal %s: it belongs to another disk, of %ju bytes on %u store(s); give the "
                    "stores as they were",
                    config->journal->name, (uintmax_t)found->size_bytes, found->member_count);
    /* A disk of whole pages may have grown while it ran, to more whole pages. The header is not written again then. */
    if (is_single && found->size_bytes % FRAME_BYTES == 0)
        recovery->disk_bytes = round_down(ours.size_bytes, FRAME_BYTES);
    return 0;
}

static int check_header(struct recovery *recovery, bool is_committed)
{
    const struct recovery_config *config = recovery->config;
    const char *name = config->journal->name;
    struct journal_header found, ours = header_for(recovery);
    enum journal_header_status status = journal_decode_header(recovery->segment_bytes, &found);
    if (status == HEADER_FOREIGN)
        return fail(recovery->failure, EMEDIUMTYPE,
                    "cannot use %s as a journal: it holds other data; give one whose first 128 KiB are zeroes", name);
    if (status == HEADER_NEWER)
        return fail(recovery->failure, EPROTO,
                    "cannot read the journal %s: it has format version %u, and this Weir knows only up to %d; upgrade",
                    name, found.version, JOURNAL_VERSION);
    if (status == HEADER_DAMAGED)
        return refuse_damage(recovery, 0);
    if (found.identity != ours.identity && !config->may_have_moved && !config->force)
        return fail(recovery->failure, EMEDIUMTYPE,
                    "cannot use the journal %s: it belongs to another disk, %s; if that is this one under a new name, "
                    "run \"weir recover --force\"",
                    name, found.name);
    return is_committed ? check_geometry(recovery, &found) : 0;
}

/* A disk writes a retirement before its first segment, so a state of zeroes in front of a segment has been wiped. */
static int check_state(const struct recovery *recovery, enum journal_state state)
{
    bool has_segment = !is_all_zero(recovery->segment_bytes + JOURNAL_SEGMENTS_AT, JOURNAL_BLOCK_BYTES);
    if (state == STATE_DAMAGED || (state == STATE_UNWRITTEN && has_segment))
        return refuse_damage(recovery, JOURNAL_STATE_AT);
    return 0;
}

static int check_room(const struct recovery *recovery)
{
    const struct store *journal = recovery->config->journal;
    if (journal->size_bytes < JOURNAL_MIN_BYTES)
        return fail(recovery->failure, ENOSPC, "cannot use %s as a journal: it has %s, and needs at least %s",
                    journal->name, units_format_size(journal->size_bytes).text,
                    units_format_size(JOURNAL_MIN_BYTES).text);
    if (journal->max_io_bytes < 2 * JOURNAL_BLOCK_BYTES)
        return fail(recovery->failure, ENOSPC, "cannot use %s as a journal: it must take writes of 8 KiB",
                    journal->name);
    return 0;
}

static int recover(struct recovery *recovery)
{
    const struct recovery_config *config = recovery->config;
    uint64_t length = MIN(config->journal->size_bytes, sizeof recovery->segment_bytes);
    int error =
        length ? run(recovery, config->journal, STORE_READ, (struct span){0, length}, recovery->segment_bytes) : 0;
    if (error)
        return error;
    bool blank = is_all_zero(recovery->segment_bytes, length);
    enum journal_state state = journal_decode_state(recovery->segment_bytes + JOURNAL_STATE_AT, &recovery->commit);
    bool is_committed = state == STATE_COMMITTED;
    error = blank ? 0 : check_header(recovery, is_committed);
    error = error ? error : check_state(recovery, state);
    enum journal_contents contents = blank          ? JOURNAL_IS_BLANK
                                     : is_committed ? JOURNAL_IS_COMMITTED
                                                    : JOURNAL_IS_RETIRED;
    if (!error && config->approve)
        error = config->approve(config, contents, recovery->failure);
    if (!error && (config->adopt || !blank) && !is_committed)
        error = check_room(recovery);
    if (!error && is_committed)
        error = replay(recovery);
    if (error || config->read_only || (blank && !config->adopt))
        return error;

    /*
     * A journal that reads as retired may not be so durably, so the retirement is written again. A blank journal is the
     * exception: nothing may be written to it before its header.
     */
    if (!blank) {
        journal_encode_state(recovery->segment_bytes, NULL);
        error = put_block(recovery, JOURNAL_STATE_AT);
    }
    if (error || (!config->adopt && !config->force))
        return error;
    struct journal_header header = header_for(recovery);
    journal_encode_header(recovery->segment_bytes, &header);
    error = check_room(recovery);
    error = error ? error : put_block(recovery, 0);
    /* The first epoch builds on what the stores show now, so that must be durable. */
    return error ? error : flush_stores(recovery);
}

int journal_recover(const struct recovery_config *config, struct recovery_report *report, struct failure *failure)
{
    *report = (struct recovery_report){0};
    /* On the stack, so that a simulated power cut, which never returns, leaks nothing. */
    struct recovery recovery = {.config = config, .report = report, .failure = failure};
    layout_of_stores(&recovery.layout, config->stores, config->store_count, config->stripe_bytes);
    return recover(&recovery);
}
