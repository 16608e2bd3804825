/* Stores in memory for the fuzzers of recovery. They abort at an operation that is unaligned or out of bounds. */
#pragma once

#include "store/store.h"

/* What the stores of one input share. */
struct memory_world {
    struct store_waiter waiter;
    struct store_io_queue completed;
    unsigned changes;
};

struct memory_store {
    struct store store;
    struct memory_world *world;
    char bytes[MIB];
};

void memory_world_init(struct memory_world *world);
struct store *memory_store_open(struct memory_store *memory, struct memory_world *world, uint64_t size_bytes);

/* Cuts the input into sectors, and lets each start one block of 4 KiB. */
void memory_store_spread(struct memory_store *memory, const uint8_t *data, size_t size);

void require(bool condition);
void put_checksum(char *at, uint64_t checksum);
