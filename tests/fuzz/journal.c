/*
 * Recovery from any journal, onto one store or a two-member stripe in memory.
 *
 * The first byte says whether to put checksums right, which lets the fuzzer past them. The rest is cut into sectors,
 * and each starts one block of the journal.
 */
#include "core/journal/journal.h"

#include <endian.h>
#include <stdlib.h>
#include <xxhash.h>

#define MEMBER_BYTES (64 * KIB)

struct memory_store {
    struct store store;
    struct world *world;
    char bytes[JOURNAL_MIN_BYTES];
};

struct world {
    struct store_waiter waiter;
    struct store_io_queue completed;
    unsigned changes;
    struct memory_store journal, members[2];
};

static void require(bool condition)
{
    if (!condition)
        abort();
}

static void submit(struct store *store, struct store_io *io)
{
    struct memory_store *memory = CONTAINER_OF(store, struct memory_store, store);
    require(io->offset <= store->size_bytes && io->length <= store->size_bytes - io->offset);
    require(io->offset % store->block_bytes == 0 && io->length % store->block_bytes == 0);
    if (io->op == STORE_READ)
        memcpy(io->segments->iov_base, memory->bytes + io->offset, io->length);
    else if (io->op == STORE_WRITE)
        memcpy(memory->bytes + io->offset, io->segments->iov_base, io->length);
    else
        memset(memory->bytes + io->offset, 0, io->length);
    memory->world->changes += io->op != STORE_READ && io->op != STORE_FLUSH;
    io->error = 0;
    TAILQ_INSERT_TAIL(&memory->world->completed, io, link);
}

static int complete_one(struct store_waiter *waiter)
{
    struct world *world = CONTAINER_OF(waiter, struct world, waiter);
    struct store_io *io = TAILQ_FIRST(&world->completed);
    TAILQ_REMOVE(&world->completed, io, link);
    io->done(io);
    return 0;
}

static void stop(struct store_waiter *waiter)
{
    (void)waiter;
}

static struct store *open_store(struct world *world, struct memory_store *memory, uint64_t size_bytes)
{
    static const struct store_ops ops = {.submit = submit};
    memory->world = world;
    memory->store = (struct store){&ops, "store", "memory", size_bytes, .block_bytes = 4096, .max_io_bytes = 64 * KIB};
    return &memory->store;
}

static void put_checksum(char *at, uint64_t checksum)
{
    checksum = htole64(checksum);
    memcpy(at, &checksum, sizeof checksum);
}

/* As docs/reference/formats.md gives them. */
static void mend_checksums(char *journal)
{
    char *state = journal + JOURNAL_STATE_AT;
    put_checksum(journal + 504, XXH3_64bits(journal, 504));
    put_checksum(state + 504, XXH3_64bits(state, 504));
    for (uint64_t offset = JOURNAL_SEGMENTS_AT; offset + JOURNAL_SEGMENT_MAX_BYTES <= JOURNAL_MIN_BYTES;) {
        char *segment = journal + offset, seed[32];
        uint64_t length = (1 + (segment[8] == SEGMENT_PAGES ? segment[12] & 31 : 0)) * JOURNAL_BLOCK_BYTES;
        memcpy(seed, state + 8, 24);
        put_checksum(seed + 24, offset);
        put_checksum(segment, XXH3_64bits_withSeed(segment + 8, length - 8, XXH3_64bits(seed, sizeof seed)));
        offset += length;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!size)
        return 0;
    struct world *world = calloc(1, sizeof *world);
    require(world);
    world->waiter = (struct store_waiter){complete_one, stop};
    TAILQ_INIT(&world->completed);
    for (size_t at = 1, to = 0; at < size && to < JOURNAL_MIN_BYTES; at += SECTOR_BYTES, to += JOURNAL_BLOCK_BYTES)
        memcpy(world->journal.bytes + to, data + at, MIN(SECTOR_BYTES, size - at));
    if (data[0] & 1)
        mend_checksums(world->journal.bytes);

    struct store *stores[] = {open_store(world, &world->members[0], MEMBER_BYTES),
                              open_store(world, &world->members[1], 2 * MEMBER_BYTES)};
    const struct recovery_config config = {
        .waiter = &world->waiter,
        .journal = open_store(world, &world->journal, JOURNAL_MIN_BYTES),
        .stores = stores,
        .store_count = data[0] & 16 ? 1 : 2,
        .stripe_bytes = 16 * KIB,
        .identity = "fuzz",
        .may_have_moved = data[0] & 2,
        .force = data[0] & 4,
        .adopt = data[0] & 8,
    };
    struct recovery_report report;
    struct failure failure;
    if (journal_recover(&config, &report, &failure))
        require(!world->changes);
    else
        require(!journal_recover(&config, &report, &failure) && !report.replayed);
    free(world);
    return 0;
}
