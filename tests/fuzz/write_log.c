/*
 * A replay of any write log, onto one or two members in memory. A refusal must change nothing, and a log that is
 * accepted must be fit for a new run.
 *
 * The first byte gives the permission, and says whether to put checksums right. The rest is spread over the log.
 */
#include "store/write_log/write_log.h"
#include "memory_store.h"

#include <endian.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

/* As docs/reference/formats.md gives them. */
enum {
    BLOCK_BYTES = 4096,
    RING_BLOCKS = 22,
    RUN_AT = 16,
    HEADER_CHECKSUM_AT = 504,
    COUNT_AT = 40,
    ENTRIES_AT = 48,
    ENTRY_BYTES = 24,
    MOST_ENTRIES = 128,
};

struct world {
    struct memory_world shared;
    struct memory_store log, members[2];
};

static void mend_record(char *ring, size_t block)
{
    char *record = ring + block * BLOCK_BYTES;
    size_t count = MIN((uint8_t)record[COUNT_AT], MOST_ENTRIES);
    for (size_t entry = 0; entry < count; entry++)
        put_checksum(record + ENTRIES_AT + entry * ENTRY_BYTES + 8,
                     XXH3_64bits(ring + (block + 1 + entry) % RING_BLOCKS * BLOCK_BYTES, BLOCK_BYTES));
    put_checksum(record + 8, XXH3_64bits(record + RUN_AT, ENTRIES_AT - RUN_AT + count * ENTRY_BYTES));
}

/* A record whose last byte of input is set is left as it is, and so makes a hole. */
static void mend_checksums(char *log)
{
    char *ring = log + 2 * BLOCK_BYTES;
    for (char *header = log; header < ring; header += BLOCK_BYTES)
        put_checksum(header + HEADER_CHECKSUM_AT, XXH3_64bits(header, HEADER_CHECKSUM_AT));
    for (size_t block = 0; block < RING_BLOCKS; block++)
        if (memcmp(ring + block * BLOCK_BYTES, "WEIRWREC", 8) == 0 && !ring[block * BLOCK_BYTES + 511])
            mend_record(ring, block);
}

static void run_anew(const struct write_log_stores *stores, uint64_t run)
{
    struct failure failure;
    struct write_log_report report;
    int buffer_fd = write_log_begin(stores, run, WRITE_LOG_LEAST_BUFFER_BYTES, &failure);
    require(buffer_fd >= 0 && !write_log_is_needed(buffer_fd));
    close(buffer_fd);
    require(!write_log_replay(stores, (struct write_log_permission){.needed_run = run}, &report, &failure));
    require(!report.replayed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!size)
        return 0;
    struct world *world = calloc(1, sizeof *world);
    require(world);
    memory_world_init(&world->shared);
    memory_store_spread(&world->log, data + 1, size - 1);
    if (data[0] & 1)
        mend_checksums(world->log.bytes);

    struct store *members[] = {memory_store_open(&world->members[0], &world->shared, 128 * KIB + 512),
                               memory_store_open(&world->members[1], &world->shared, 64 * KIB)};
    const struct write_log_stores stores = {
        .waiter = &world->shared.waiter,
        .log = memory_store_open(&world->log, &world->shared, (2 + RING_BLOCKS) * BLOCK_BYTES),
        .members = members,
        .member_count = data[0] & 16 ? 2 : 1,
        .identity = "fuzz",
    };
    uint64_t run;
    memcpy(&run, world->log.bytes + RUN_AT, sizeof run);
    const struct write_log_permission permission = {
        .needed_run = data[0] & 2 ? le64toh(run) : 0, .may_take_over = data[0] & 4, .force = data[0] & 8};
    struct write_log_report report;
    struct failure failure;
    if (write_log_replay(&stores, permission, &report, &failure))
        require(!world->shared.changes);
    else
        run_anew(&stores, XXH3_64bits(data, size) | 1);
    free(world);
    return 0;
}
