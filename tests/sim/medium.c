#include "medium.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

void medium_init(struct medium *medium, struct world *world, uint64_t size_bytes, bool blank)
{
    *medium = (struct medium){.world = world, .size_bytes = size_bytes, .durable = allocate(size_bytes)};
    TAILQ_INIT(&medium->unflushed);
    for (uint64_t offset = 0, length; !blank && offset < size_bytes; offset += length) {
        length = random_scale(world, 128) * MEDIUM_SECTOR_BYTES;
        if (random_chance(world, 75))
            random_fill(world, medium->durable + offset, MIN(length, size_bytes - offset));
    }
    medium->visible = duplicate(medium->durable, size_bytes);
}

void medium_destroy(struct medium *medium)
{
    medium_flush(medium, NO_FLUSH);
    free(medium->visible);
    free(medium->durable);
}

void medium_grow(struct medium *medium, uint64_t added_bytes)
{
    medium->durable = realloc(medium->durable, medium->size_bytes + added_bytes);
    medium->visible = realloc(medium->visible, medium->size_bytes + added_bytes);
    if (!medium->durable || !medium->visible)
        abort();
    random_fill(medium->world, medium->durable + medium->size_bytes, added_bytes);
    memcpy(medium->visible + medium->size_bytes, medium->durable + medium->size_bytes, added_bytes);
    medium->size_bytes += added_bytes;
}

void medium_erase(struct medium *medium)
{
    medium_write(medium, 0, medium->size_bytes, NULL);
    medium_flush(medium, NO_FLUSH);
}

struct unflushed *medium_write(struct medium *medium, uint64_t offset, uint64_t length, const uint8_t *bytes)
{
    struct unflushed *write = allocate(sizeof *write + length);
    *write = (struct unflushed){.offset = offset, .length = length, .flush_number = NO_FLUSH};
    if (bytes)
        memcpy(write->bytes, bytes, length);
    memcpy(medium->visible + offset, write->bytes, length);
    TAILQ_INSERT_TAIL(&medium->unflushed, write, link);
    return write;
}

static void keep(struct medium *medium, const struct unflushed *write)
{
    memcpy(medium->durable + write->offset, write->bytes, write->length);
}

static void keep_by_chance(struct medium *medium, const struct unflushed *write)
{
    unsigned percent = RANDOM_PICK(medium->world, 0, 0, 50, 100);
    world_trace(medium->world, "  keeps %u%% of %" PRIu64 "+%" PRIu64, percent, write->offset, write->length);
    for (uint64_t at = 0; at < write->length; at += MEDIUM_SECTOR_BYTES)
        if (random_chance(medium->world, percent))
            memcpy(medium->durable + write->offset + at, write->bytes + at,
                   MIN(MEDIUM_SECTOR_BYTES, write->length - at));
    memcpy(medium->visible + write->offset, medium->durable + write->offset, write->length);
}

static void settle(struct medium *medium, uint64_t flush_number,
                   void (*treat)(struct medium *medium, const struct unflushed *write))
{
    struct unflushed *oldest = TAILQ_FIRST(&medium->unflushed);
    TAILQ_INIT(&medium->unflushed);
    for (struct unflushed *write = oldest, *next; write; write = next) {
        next = TAILQ_NEXT(write, link);
        if (write->flush_number > flush_number) {
            TAILQ_INSERT_TAIL(&medium->unflushed, write, link);
        } else {
            treat(medium, write);
            free(write);
        }
    }
}

void medium_flush(struct medium *medium, uint64_t flush_number)
{
    settle(medium, flush_number, keep);
}

void medium_lose(struct medium *medium, uint64_t flush_number)
{
    settle(medium, flush_number, keep_by_chance);
    for (struct unflushed *write = TAILQ_FIRST(&medium->unflushed); write; write = TAILQ_NEXT(write, link))
        memcpy(medium->visible + write->offset, write->bytes, write->length);
}

static bool sector_is_zero(const struct medium *medium, uint64_t start)
{
    static const uint8_t zeroes[MEDIUM_SECTOR_BYTES];
    return !memcmp(medium->visible + start, zeroes, MIN(sizeof zeroes, medium->size_bytes - start));
}

uint64_t medium_run(const struct medium *medium, uint64_t offset, uint64_t length, bool *zero)
{
    uint64_t end = round_down(offset, MEDIUM_SECTOR_BYTES);
    *zero = sector_is_zero(medium, end);
    while (end < offset + length && sector_is_zero(medium, end) == *zero)
        end += MEDIUM_SECTOR_BYTES;
    return MIN(length, end - offset);
}
