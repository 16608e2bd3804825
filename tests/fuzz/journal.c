/*
 * Recovery from any journal, onto one store or a two-member stripe in memory.
 *
 * The first byte says whether to put checksums right, which lets the fuzzer past them. The rest is cut into sectors,
 * and each starts one block of the journal.
 */
#include "core/journal/journal.h"
#include "memory_store.h"

#include <stdlib.h>
#include <xxhash.h>

#define MEMBER_BYTES (64 * KIB)

struct world {
    struct memory_world shared;
    struct memory_store journal, members[2];
};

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
    memory_world_init(&world->shared);
    memory_store_spread(&world->journal, data + 1, size - 1);
    if (data[0] & 1)
        mend_checksums(world->journal.bytes);

    struct store *stores[] = {memory_store_open(&world->members[0], &world->shared, MEMBER_BYTES),
                              memory_store_open(&world->members[1], &world->shared, 2 * MEMBER_BYTES)};
    const struct recovery_config config = {
        .waiter = &world->shared.waiter,
        .journal = memory_store_open(&world->journal, &world->shared, JOURNAL_MIN_BYTES),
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
        require(!world->shared.changes);
    else
        require(!journal_recover(&config, &report, &failure) && !report.replayed);
    free(world);
    return 0;
}
