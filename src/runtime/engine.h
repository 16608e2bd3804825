/*
 * What one process opens in order to serve: a budget, its disks, and loops for the ways in.
 *
 * The order: engine_create; engine_add_disk for each; attach the ways in to the loops; engine_run; ...; engine_halt;
 * destroy the ways in; engine_destroy. After a failure, go on from engine_halt. Threads inherit the caller's signal
 * mask.
 */
#pragma once

#include "runtime/disk_table.h"
#include "runtime/disk_thread.h"

enum { ENGINE_MAX_LOOPS = MACHINE_MAX_CORES };

struct engine {
    struct budget **pools; /* see struct memory_share; most are NULL */
    unsigned pool_room;
    struct disk_thread *disk_threads;
    unsigned disk_thread_count;
    struct loop *loops[ENGINE_MAX_LOOPS];
    pthread_t threads[ENGINE_MAX_LOOPS];
    unsigned loop_count, thread_count;
    bool logs_health;
    LIST_HEAD(, disk_thread) disks;
    LIST_HEAD(, disk_pool) shared_pools;
};

/* How many loops a server's engine has. */
unsigned engine_count_cores(void);

int engine_create(struct engine *engine, unsigned disk_count, unsigned loop_count, struct failure *failure);

/* The name and the backing outlive the engine. */
int engine_add_disk(struct engine *engine, const char *name, const struct resources *resources,
                    health_callback *health_changed, struct failure *failure);

/* The same for a server's disk. If an earlier worker has served it, this does not wait for its stores to open. */
int engine_add_held_disk(struct engine *engine, const struct disk_entry *held, health_callback *health_changed,
                         struct failure *failure);

/* Waits, at most that long, until every disk has tried once to open its stores. */
void engine_await_stores(struct engine *engine, uint64_t timeout_ns);

/* Keeps the place of a disk that is not to be opened. Its home has a name and no disk. */
int engine_skip_disk(struct engine *engine, const char *name, const struct memory_share *share,
                     struct failure *failure);

int engine_run(struct engine *engine, struct failure *failure);

/*
 * Ends every thread and closes the stores, writing nothing. Returns false if the kernel is still stuck in a store after
 * patience_seconds; nothing may then be destroyed, and only the end of the process clears up.
 */
bool engine_halt(struct engine *engine, unsigned timeout_seconds);

void engine_destroy(struct engine *engine);
