/* What happens between two runs: checking a log, replaying it, and starting the next run on it. */
#include "store/write_log/buffer.h"

#include <stdlib.h>

/* The log is read, and the members are written, this many blocks at a time. */
enum { WINDOW_BLOCKS = 128 };

struct recovery {
    const struct write_log_stores *stores;
    struct write_log_permission permission;
    struct write_log_report *report;
    struct failure *failure;
    const char *name; /* of the log */

    struct log_header header;
    char *window; /* while the log is surveyed, it has the blocks from window_start to window_end */
    uint64_t window_start, window_end;
    struct log_change *changes; /* those to replay */
    size_t change_count;

    /* A bit for each sector of a witness, once the header or a record has explained what the member holds there. */
    uint8_t explained_sectors[LOG_WITNESSES];
    uint32_t witness_hashes[LOG_WITNESSES][LOG_SECTORS_PER_BLOCK];
};

/* ---- I/O ---- */

static int explain(const struct recovery *recovery, const struct store *store, int error)
{
    if (!error)
        return 0;
    return fail(recovery->failure, -error, "cannot use the write log %s: %s: %s; nothing is lost, so try again",
                recovery->name, store->name, store_error_text(error));
}

static int run(const struct recovery *recovery, struct store *store, enum store_op op, uint64_t offset, uint64_t length,
               void *buffer)
{
    return explain(recovery, store, sync_io_run(recovery->stores->waiter, store, op, offset, length, buffer));
}

static int run_batch(const struct recovery *recovery, struct sync_io *ios, size_t count)
{
    int error = sync_io_run_batch(recovery->stores->waiter, ios, count);
    size_t at = 0;
    while (at + 1 < count && !ios[at].io.error)
        at++;
    return error ? explain(recovery, ios[at].store, error) : 0;
}

static int flush_members(const struct recovery *recovery)
{
    int error = 0;
    for (unsigned member = 0; member < recovery->stores->member_count && !error; member++)
        error = run(recovery, recovery->stores->members[member], STORE_FLUSH, 0, 0, NULL);
    return error;
}

/* Names the disk in the header, and makes each copy of that durable in turn. */
static int write_header(struct recovery *recovery)
{
    struct store *log = recovery->stores->log;
    recovery->header.identity = log_identity_of(recovery->stores->identity);
    memset(recovery->header.name, 0, sizeof recovery->header.name);
    (void)snprintf(recovery->header.name, sizeof recovery->header.name, "%s", recovery->stores->identity);
    log_encode_header(recovery->window, &recovery->header);
    int error = 0;
    for (unsigned copy = 0; copy < LOG_HEADER_COPIES && !error; copy++) {
        error = run(recovery, log, STORE_WRITE, copy * LOG_BLOCK_BYTES, LOG_BLOCK_BYTES, recovery->window);
        if (!error)
            error = run(recovery, log, STORE_FLUSH, 0, 0, NULL);
    }
    return error;
}

/* Hashes each witness that the first member is large enough to have, and sets its bit in `found`. */
static int hash_witnesses(const struct recovery *recovery, uint32_t hashes[LOG_WITNESSES][LOG_SECTORS_PER_BLOCK],
                          uint32_t *found)
{
    struct store *member = recovery->stores->members[0];
    for (unsigned witness = 0; witness < LOG_WITNESSES; witness++) {
        uint64_t offset = log_witness_pages[witness] * LOG_BLOCK_BYTES;
        if (offset + LOG_BLOCK_BYTES > member->size_bytes)
            continue;
        int error = run(recovery, member, STORE_READ, offset, LOG_BLOCK_BYTES, recovery->window);
        if (error)
            return error;
        log_hash_sectors(recovery->window, hashes[witness]);
        *found |= 1U << witness;
    }
    return 0;
}

/* ---- Finding the records ---- */

static uint64_t reach_end(const struct recovery *recovery)
{
    return recovery->header.tail + recovery->header.reach_blocks;
}

static int read_block(struct recovery *recovery, uint64_t position, const char **block)
{
    const struct log_header *header = &recovery->header;
    if (position < recovery->window_start || position >= recovery->window_end) {
        uint64_t blocks = MIN(WINDOW_BLOCKS, reach_end(recovery) - position);
        blocks = MIN(blocks, header->ring_blocks - position % header->ring_blocks);
        blocks = MIN(blocks, (recovery->stores->log->size_bytes - log_offset_of(header, position)) / LOG_BLOCK_BYTES);
        recovery->window_start = position;
        recovery->window_end = position + blocks;
        int error = run(recovery, recovery->stores->log, STORE_READ, log_offset_of(header, position),
                        blocks * LOG_BLOCK_BYTES, recovery->window);
        if (error)
            return error;
    }
    *block = recovery->window + (position - recovery->window_start) * LOG_BLOCK_BYTES;
    return 0;
}

enum found { FOUND_NOTHING, FOUND_TORN, FOUND_WHOLE };

/* Returns what starts at the position, or a negative errno. A torn record has its entries, but not all of its data. */
static int read_record(struct recovery *recovery, uint64_t position, struct log_record *record)
{
    const char *block;
    int error = read_block(recovery, position, &block);
    if (error)
        return error;
    if (!log_decode_record(block, record, &recovery->header, position) ||
        position + record->entry_count >= reach_end(recovery))
        return FOUND_NOTHING;
    for (uint32_t at = 0; at < record->entry_count; at++) {
        error = read_block(recovery, position + 1 + at, &block);
        if (error)
            return error;
        if (log_checksum(block) != record->entries[at].checksum)
            return FOUND_TORN;
    }
    return FOUND_WHOLE;
}

static int refuse_damage(const struct recovery *recovery, uint64_t offset)
{
    return fail(recovery->failure, EBADMSG,
                "cannot replay the write log %s: it is damaged at byte %ju, so flushed writes are missing; restore the "
                "log, or replay what is left with \"weir recover --force --write-log\" and check the file system",
                recovery->name, (uintmax_t)offset);
}

/*
 * Collects the changes to replay. Writes in flight land in any order, so a crash may leave good records after a hole.
 * No flush covered those, and they are dropped. Rule 8: a hole is damage only if a later record says it was flushed.
 */
static int survey(struct recovery *recovery)
{
    struct log_record record = {0};
    uint64_t position = recovery->header.tail, hole = UINT64_MAX;
    size_t vouched_count = 0;
    while (position < reach_end(recovery)) {
        int found = read_record(recovery, position, &record);
        if (found < 0)
            return found;
        if (found != FOUND_NOTHING && record.flushed > hole) {
            if (!recovery->permission.force)
                return refuse_damage(recovery, log_offset_of(&recovery->header, hole));
            hole = UINT64_MAX;
        }
        if (found != FOUND_WHOLE)
            hole = MIN(hole, position);
        for (uint32_t at = 0; found == FOUND_WHOLE && at < record.entry_count; at++)
            recovery->changes[recovery->change_count++] = (struct log_change){position + 1 + at, record.entries[at]};
        if (hole == UINT64_MAX)
            vouched_count = recovery->change_count;
        position += found == FOUND_NOTHING ? 1 : 1 + record.entry_count;
    }
    recovery->change_count = vouched_count;
    return 0;
}

/* ---- Checking that the log and the members belong together ---- */

/* Sets `is_found` if there is a header. A log whose first block has been wiped counts as blank, unless it is needed. */
static int read_header(struct recovery *recovery, bool *is_found)
{
    const struct write_log_permission *permission = &recovery->permission;
    struct log_header *header = &recovery->header, copy;
    struct store *log = recovery->stores->log;
    int error = run(recovery, log, STORE_READ, 0, LOG_HEADER_COPIES * LOG_BLOCK_BYTES, recovery->window);
    if (error)
        return error;
    enum log_header_status status = log_decode_header(recovery->window, header);
    bool has_copy = log_decode_header(recovery->window + LOG_BLOCK_BYTES, &copy) == LOG_HEADER_VALID;
    if (has_copy &&
        (status == LOG_HEADER_DAMAGED || (status == LOG_HEADER_ABSENT && copy.run == permission->needed_run))) {
        *header = copy;
        status = LOG_HEADER_VALID;
    }
    *is_found = status == LOG_HEADER_VALID;
    if (status == LOG_HEADER_NEWER)
        return fail(
            recovery->failure, EPROTO,
            "cannot read the write log %s: it has format version %u, and this Weir knows only up to %d; upgrade",
            recovery->name, header->version, LOG_VERSION);
    if (*is_found || permission->force)
        return 0;
    if (permission->needed_run)
        return fail(recovery->failure, status == LOG_HEADER_ABSENT ? ENOMEDIUM : EBADMSG,
                    "cannot replay the write log %s, which %s needs: %s; give the right log, or if that is lost, run "
                    "\"weir recover --force\" without one and check the file system",
                    recovery->name, recovery->stores->members[0]->name,
                    status == LOG_HEADER_ABSENT ? "it holds no log" : "its header is damaged");
    if (status == LOG_HEADER_DAMAGED && !permission->may_take_over)
        return fail(recovery->failure, EBADMSG,
                    "cannot use the write log %s: its header is damaged; if no disk needs it, add --force to erase it",
                    recovery->name);
    return 0;
}

static int check_log_size(const struct recovery *recovery)
{
    uint64_t size_bytes = recovery->stores->log->size_bytes;
    uint64_t needed_bytes = (LOG_HEADER_COPIES + recovery->header.ring_blocks) * LOG_BLOCK_BYTES;
    if (size_bytes >= needed_bytes)
        return 0;
    return fail(recovery->failure, EBADMSG,
                "cannot read the write log %s: it had %ju bytes, and now has %ju; give it its old size again",
                recovery->name, (uintmax_t)needed_bytes, (uintmax_t)size_bytes);
}

/*
 * The first record may be damaged, so this also looks wherever the second could start. A log that has been made smaller
 * since is judged by the part that is left, and counts as having records if its tail is not in that.
 */
static int look_for_records(struct recovery *recovery, bool *has_records)
{
    const struct log_header *header = &recovery->header;
    struct store *log = recovery->stores->log;
    uint64_t end = MIN(header->tail + LOG_MAX_ENTRIES + 2, reach_end(recovery));
    *has_records = log_offset_of(header, header->tail) + LOG_BLOCK_BYTES > log->size_bytes;
    for (uint64_t position = header->tail; position < end && !*has_records; position++) {
        if (log_offset_of(header, position) + LOG_BLOCK_BYTES > log->size_bytes)
            continue;
        const char *block;
        int error = read_block(recovery, position, &block);
        if (error)
            return error;
        *has_records = log_decode_record(block, &(struct log_record){0}, header, position);
    }
    return 0;
}

/* For a run that the marks do not name. Such a log is never replayed, and is reused only if that loses nothing. */
static int check_other_run(struct recovery *recovery)
{
    const struct write_log_permission *permission = &recovery->permission;
    const struct log_header *header = &recovery->header;
    const char *name = recovery->name, *store_name = recovery->stores->members[0]->name;
    bool has_records;
    int error = look_for_records(recovery, &has_records);
    if (error)
        return error;
    bool is_foreign = header->identity != log_identity_of(recovery->stores->identity);
    if (is_foreign && (has_records || permission->needed_run))
        return fail(recovery->failure, EMEDIUMTYPE,
                    "cannot use the write log %s: it belongs to another disk, %s; give this disk's own log, or if that "
                    "is this disk under a new name, run \"weir recover --force --write-log\"",
                    name, header->name);
    if (is_foreign && !permission->may_take_over)
        return fail(recovery->failure, EMEDIUMTYPE,
                    "cannot use the write log %s: it belongs to another disk, %s, but holds no writes; add --force to "
                    "take it over",
                    name, header->name);
    if (permission->needed_run)
        return fail(recovery->failure, ESTALE,
                    "cannot replay the write log %s: it is stale, as %s has since run with another; give that one, or "
                    "if it is lost, run \"weir recover --force\" without a log and check the file system",
                    name, store_name);
    if (has_records)
        return fail(
            recovery->failure, ESTALE,
            "cannot use the write log %s: it is stale, as %s has gone on without it; to keep the disk as it is, "
            "remove the log, or zero its first 4 KiB and add --force; if only the store's mark was lost, replay "
            "the log with \"weir recover --force --write-log\"",
            name, store_name);
    return 0;
}

/* A member may have grown since the crash, but it must still have every page that the log speaks of. */
static int check_geometry(const struct recovery *recovery)
{
    const struct write_log_stores *stores = recovery->stores;
    if (recovery->change_count && recovery->header.member_count != stores->member_count)
        return fail(recovery->failure, EMEDIUMTYPE,
                    "cannot replay the write log %s: it belongs to a disk of %u store(s); give the stores as they were",
                    recovery->name, recovery->header.member_count);
    for (size_t at = 0; at < recovery->change_count; at++) {
        const struct log_entry *entry = &recovery->changes[at].entry;
        const struct store *member = stores->members[entry->member];
        if (entry->page * LOG_BLOCK_BYTES + entry->length > member->size_bytes)
            return fail(
                recovery->failure, EMEDIUMTYPE,
                "cannot replay the write log %s: it has writes beyond the %ju bytes of %s; give the store as it "
                "was",
                recovery->name, (uintmax_t)member->size_bytes, member->name);
    }
    return 0;
}

static void explain_sectors(struct recovery *recovery, unsigned witness, const uint32_t hashes[LOG_SECTORS_PER_BLOCK])
{
    for (unsigned sector = 0; sector < LOG_SECTORS_PER_BLOCK; sector++)
        if (hashes[sector] == recovery->witness_hashes[witness][sector])
            recovery->explained_sectors[witness] |= 1U << sector;
}

/* Unless another program has written to the member, each sector of a witness is as the header or some record has it. */
static int check_witnesses(struct recovery *recovery)
{
    uint32_t checked = 0;
    int error = hash_witnesses(recovery, recovery->witness_hashes, &checked);
    checked &= recovery->header.known_witnesses;
    recovery->window_end = 0;
    for (size_t at = 0; at < recovery->change_count && !error; at++) {
        const struct log_change *change = &recovery->changes[at];
        unsigned witness = log_witness_of(change->entry.member, change->entry.page);
        const char *block;
        if (witness == LOG_WITNESSES || (error = read_block(recovery, change->position, &block)))
            continue;
        uint32_t hashes[LOG_SECTORS_PER_BLOCK];
        log_hash_sectors(block, hashes);
        explain_sectors(recovery, witness, hashes);
        if (change->entry.kind == LOG_TRIM)
            checked &= ~(1U << witness);
    }
    for (unsigned witness = 0; witness < LOG_WITNESSES && !error; witness++) {
        explain_sectors(recovery, witness, recovery->header.witness_hashes[witness]);
        if (checked >> witness & 1 && recovery->explained_sectors[witness] != UINT8_MAX)
            return fail(recovery->failure, ESTALE,
                        "cannot replay the write log %s: it is stale, as %s has been written to since, without it; to "
                        "keep the disk as it is, run \"weir recover --force\" without the log; with --write-log, that "
                        "replays it anyway",
                        recovery->name, recovery->stores->members[0]->name);
    }
    return error;
}

/* ---- Replaying ---- */

/* Leaves only the newest change to each page, in the order of offsets. A trim promises nothing, so it is left out. */
static void keep_newest(struct recovery *recovery)
{
    struct log_change *changes = recovery->changes;
    log_sort_changes(changes, recovery->change_count);
    size_t kept = 0;
    for (size_t at = 0; at < recovery->change_count; at++) {
        const struct log_entry *entry = &changes[at].entry;
        bool is_newest = at + 1 == recovery->change_count || changes[at + 1].entry.page != entry->page ||
                         changes[at + 1].entry.member != entry->member;
        if (is_newest && entry->kind != LOG_TRIM)
            changes[kept++] = changes[at];
    }
    recovery->change_count = kept;
}

/* The member ended inside this page. If it has grown since, the rest of the page keeps the member's own bytes. */
static int complete_page(const struct recovery *recovery, const struct log_entry *entry, uint64_t length, char *block)
{
    _Alignas(LOG_BLOCK_BYTES) char page[LOG_BLOCK_BYTES];
    int error = run(recovery, recovery->stores->members[entry->member], STORE_READ, entry->page * LOG_BLOCK_BYTES,
                    length, page);
    if (!error)
        memcpy(block + entry->length, page + entry->length, length - entry->length);
    return error;
}

static int replay_batch(const struct recovery *recovery, const struct log_change *changes, size_t count)
{
    struct sync_io ios[WINDOW_BLOCKS];
    for (size_t at = 0; at < count; at++)
        ios[at] = (struct sync_io){
            .store = recovery->stores->log,
            .io = {.op = STORE_READ,
                   .offset = log_offset_of(&recovery->header, changes[at].position),
                   .length = LOG_BLOCK_BYTES},
            .buffer = recovery->window + at * LOG_BLOCK_BYTES,
        };
    int error = run_batch(recovery, ios, count);

    size_t write_count = 0;
    for (size_t at = 0; at < count && !error; at++) {
        const struct log_entry *entry = &changes[at].entry;
        struct store *member = recovery->stores->members[entry->member];
        char *block = recovery->window + at * LOG_BLOCK_BYTES;
        if (log_checksum(block) != entry->checksum)
            return refuse_damage(recovery, log_offset_of(&recovery->header, changes[at].position));
        uint64_t offset = entry->page * LOG_BLOCK_BYTES, length = MIN(LOG_BLOCK_BYTES, member->size_bytes - offset);
        if (entry->length < length)
            error = complete_page(recovery, entry, length, block);
        *(entry->kind == LOG_WRITE ? &recovery->report->data_bytes : &recovery->report->zeroed_bytes) += entry->length;

        struct sync_io *last = write_count ? &ios[write_count - 1] : NULL;
        if (last && last->store == member && last->io.offset + last->io.length == offset &&
            last->io.length < member->max_io_bytes)
            last->io.length += length;
        else
            ios[write_count++] = (struct sync_io){
                .store = member, .io = {.op = STORE_WRITE, .offset = offset, .length = length}, .buffer = block};
    }
    return error ? error : run_batch(recovery, ios, write_count);
}

static int replay_and_empty(struct recovery *recovery)
{
    bool has_records = recovery->change_count > 0;
    keep_newest(recovery);
    /* The records may have been seen only in the fast store's own cache, and must outlast a second power cut. */
    int error = run(recovery, recovery->stores->log, STORE_FLUSH, 0, 0, NULL);
    for (size_t at = 0; at < recovery->change_count && !error; at += WINDOW_BLOCKS)
        error = replay_batch(recovery, recovery->changes + at, MIN(WINDOW_BLOCKS, recovery->change_count - at));
    if (!error)
        error = flush_members(recovery);
    if (error)
        return error;
    /* The run has no record at or after this tail, not even behind a hole. */
    recovery->header.tail = reach_end(recovery);
    recovery->header.known_witnesses = 0;
    recovery->report->replayed = has_records;
    return write_header(recovery);
}

static int recover(struct recovery *recovery)
{
    const struct write_log_permission *permission = &recovery->permission;
    bool is_found = false;
    int error = read_header(recovery, &is_found);
    if (error || !is_found)
        return error;
    if (recovery->header.run != permission->needed_run && !permission->force)
        return check_other_run(recovery);
    error = check_log_size(recovery);
    if (error)
        return error;
    recovery->changes = calloc(recovery->header.reach_blocks, sizeof *recovery->changes);
    if (!recovery->changes)
        return fail_out_of_memory(recovery->failure);
    error = survey(recovery);
    if (!error)
        error = check_geometry(recovery);
    if (!error && recovery->change_count && !permission->force)
        error = check_witnesses(recovery);
    return error ? error : replay_and_empty(recovery);
}

static struct recovery recovery_for(const struct write_log_stores *stores, struct failure *failure)
{
    ASSERT(stores->log->size_bytes >= LOG_HEADER_COPIES * LOG_BLOCK_BYTES + WRITE_LOG_LEAST_BUFFER_BYTES);
    return (struct recovery){
        .stores = stores,
        .failure = failure,
        .name = stores->log->name,
        .window = aligned_alloc(LOG_BLOCK_BYTES, WINDOW_BLOCKS * LOG_BLOCK_BYTES),
    };
}

int write_log_replay(const struct write_log_stores *stores, struct write_log_permission permission,
                     struct write_log_report *report, struct failure *failure)
{
    *report = (struct write_log_report){0};
    struct recovery recovery = recovery_for(stores, failure);
    recovery.permission = permission;
    recovery.report = report;
    int error = recovery.window ? recover(&recovery) : fail_out_of_memory(failure);
    free(recovery.window);
    free(recovery.changes);
    return error;
}

/* ---- Starting a run ---- */

static int begin(struct recovery *recovery)
{
    struct log_header *header = &recovery->header;
    /* The witnesses say what the members hold durably, and an earlier user may have left them unflushed. */
    int error = flush_members(recovery);
    if (!error)
        error = hash_witnesses(recovery, header->witness_hashes, &header->known_witnesses);
    if (!error)
        error = write_header(recovery);
    if (error)
        return error;
    int fd = buffer_create(header);
    if (fd < 0)
        return fail(recovery->failure, -fd, "cannot make memory for the write log %s: %s", recovery->name,
                    strerror(-fd));
    return fd;
}

int write_log_begin(const struct write_log_stores *stores, uint64_t run, uint64_t buffer_bytes, struct failure *failure)
{
    ASSERT(run && buffer_bytes >= WRITE_LOG_LEAST_BUFFER_BYTES && buffer_bytes <= WRITE_LOG_MOST_BUFFER_BYTES);
    struct recovery recovery = recovery_for(stores, failure);
    uint64_t ring_blocks = stores->log->size_bytes / LOG_BLOCK_BYTES - LOG_HEADER_COPIES;
    recovery.header = (struct log_header){
        .version = LOG_VERSION,
        .member_count = stores->member_count,
        .run = run,
        .ring_blocks = ring_blocks,
        .reach_blocks = MIN(ring_blocks, buffer_bytes / LOG_BLOCK_BYTES),
    };
    int result = recovery.window ? begin(&recovery) : fail_out_of_memory(failure);
    free(recovery.window);
    return result;
}
