#include "memory_store.h"

#include <endian.h>
#include <stdlib.h>

enum { BLOCK_BYTES = 4096, PIECE_BYTES = 512 };

void require(bool condition)
{
    if (!condition)
        abort();
}

void put_checksum(char *at, uint64_t checksum)
{
    checksum = htole64(checksum);
    memcpy(at, &checksum, sizeof checksum);
}

static void submit(struct store *store, struct store_io *io)
{
    struct memory_store *memory = CONTAINER_OF(store, struct memory_store, store);
    require(io->offset <= store->size_bytes && io->length <= store->size_bytes - io->offset);
    require(io->offset % store->block_bytes == 0);
    require(io->length % store->block_bytes == 0 || io->offset + io->length == store->size_bytes);
    if (io->op == STORE_READ)
        memcpy(io->segments->iov_base, memory->bytes + io->offset, io->length);
    else if (io->op == STORE_WRITE)
        memcpy(memory->bytes + io->offset, io->segments->iov_base, io->length);
    else
        memset(memory->bytes + io->offset, 0, io->length);
    memory->world->changes += store_op_changes(io->op);
    io->error = 0;
    TAILQ_INSERT_TAIL(&memory->world->completed, io, link);
}

static int complete_one(struct store_waiter *waiter)
{
    struct memory_world *world = CONTAINER_OF(waiter, struct memory_world, waiter);
    struct store_io *io = TAILQ_FIRST(&world->completed);
    TAILQ_REMOVE(&world->completed, io, link);
    io->done(io);
    return 0;
}

static void stop(struct store_waiter *waiter)
{
    (void)waiter;
}

void memory_world_init(struct memory_world *world)
{
    *world = (struct memory_world){.waiter = {complete_one, stop}};
    TAILQ_INIT(&world->completed);
}

struct store *memory_store_open(struct memory_store *memory, struct memory_world *world, uint64_t size_bytes)
{
    static const struct store_ops ops = {.submit = submit};
    require(size_bytes <= sizeof memory->bytes);
    memory->world = world;
    memory->store =
        (struct store){&ops, "store", "memory", size_bytes, .block_bytes = BLOCK_BYTES, .max_io_bytes = 64 * KIB};
    return &memory->store;
}

void memory_store_spread(struct memory_store *memory, const uint8_t *data, size_t size)
{
    for (size_t at = 0, to = 0; at < size && to < sizeof memory->bytes; at += PIECE_BYTES, to += BLOCK_BYTES)
        memcpy(memory->bytes + to, data + at, MIN(PIECE_BYTES, size - at));
}
