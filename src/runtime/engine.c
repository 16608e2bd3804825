/* Keeps one process's running disks, the pools of memory that they share, and its I/O threads. */
#include "runtime/private.h"

#include "core/cache/cache.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/*
 * The disks that share one budget. The budget keeps a floor of memory for each disk that it expects, whether that disk
 * is open yet or not, so a disk that opens late is never left with nothing.
 */
struct disk_pool {
    unsigned id; /* as in struct memory_share */
    uint64_t bytes;
    struct budget *budget;
    unsigned open_count;     /* disks that refer to the budget; a retired disk counts until it is closed */
    unsigned expected_count; /* floors that are kept for disks which are not open */
    LIST_ENTRY(disk_pool) link;
};

struct engine_disk {
    struct disk_thread *thread;
    struct disk_pool *pool;
    TAILQ_ENTRY(engine_disk) link;
};

struct engine {
    bool logs_health;
    bool is_running; /* engine_run has been called */
    TAILQ_HEAD(, engine_disk) disks;
    LIST_HEAD(, disk_pool) pools;
    struct loop *loops[MACHINE_MAX_CORES];
    pthread_t threads[MACHINE_MAX_CORES];
    unsigned loop_count, thread_count;
};

/* ---- Pools ---- */

/* Returns NULL when out of memory. */
static struct disk_pool *find_or_create_pool(struct engine *engine, const struct memory_share *share)
{
    struct disk_pool *pool;
    LIST_FOREACH (pool, &engine->pools, link)
        if (pool->id == share->pool && share->pool != POOL_OWN)
            return pool;
    ASSERT(share->pool_disk_count > 0);
    pool = malloc(sizeof *pool);
    struct budget *budget = pool ? budget_create(share->pool_bytes, share->pool_disk_count) : NULL;
    if (!budget) {
        free(pool);
        return NULL;
    }
    *pool = (struct disk_pool){
        .id = share->pool, .bytes = share->pool_bytes, .budget = budget, .expected_count = share->pool_disk_count};
    LIST_INSERT_HEAD(&engine->pools, pool, link);
    return pool;
}

/* Frees a pool that has no disk. Once the engine runs, no more disks are expected, so their floors go to the others. */
static void settle_pool(const struct engine *engine, struct disk_pool *pool)
{
    if (pool->open_count == 0) {
        LIST_REMOVE(pool, link);
        budget_destroy(pool->budget);
        free(pool);
        return;
    }
    for (; engine->is_running && pool->expected_count > 0; pool->expected_count--)
        budget_forget_disk(pool->budget);
}

/* ---- Disks ---- */

static int start_disk(struct engine *engine, struct engine_disk *disk, const char *name,
                      const struct resources *resources, struct failure *failure)
{
    struct disk_pool *pool = disk->pool = find_or_create_pool(engine, &resources->settings->share);
    if (!pool)
        return fail_out_of_memory(failure);
    /* The disk takes a floor as it opens. Unless the budget has kept one, the pool would outgrow it (invariant 5). */
    if (pool->expected_count == 0) {
        budget_expect_disk(pool->budget);
        pool->expected_count++;
    }
    const struct disk_thread_config config = {
        .name = name, .resources = resources, .budget = pool->budget, .logs_health = engine->logs_health};
    int error = disk_thread_start(&config, &disk->thread, failure);
    if (!error) {
        pool->expected_count--;
        pool->open_count++;
    }
    settle_pool(engine, pool);
    return error;
}

int engine_open_disk(struct engine *engine, const char *name, const struct resources *resources,
                     struct disk_thread **result, struct failure *failure)
{
    struct engine_disk *disk = calloc(1, sizeof *disk);
    if (!disk)
        return fail_out_of_memory(failure);
    int error = start_disk(engine, disk, name, resources, failure);
    if (error) {
        free(disk);
        return error;
    }
    TAILQ_INSERT_TAIL(&engine->disks, disk, link);
    *result = disk->thread;
    return 0;
}

static void free_disk(struct engine *engine, struct engine_disk *disk)
{
    disk_thread_free(disk->thread);
    disk->pool->open_count--;
    settle_pool(engine, disk->pool);
    free(disk);
}

static struct engine_disk *find_disk(const struct engine *engine, const struct disk_thread *thread)
{
    struct engine_disk *disk = TAILQ_FIRST(&engine->disks);
    while (disk && disk->thread != thread)
        disk = TAILQ_NEXT(disk, link);
    ASSERT(disk);
    return disk;
}

void engine_close_disk(struct engine *engine, struct disk_thread *thread)
{
    struct engine_disk *disk = find_disk(engine, thread);
    TAILQ_REMOVE(&engine->disks, disk, link);
    free_disk(engine, disk);
}

void engine_apply_settings(struct engine *engine, const struct disk_thread *thread)
{
    const struct disk_settings *settings = disk_thread_settings(thread);
    struct engine_disk *engine_disk = find_disk(engine, thread);
    struct disk_pool *pool = engine_disk->pool;
    if (pool->bytes != settings->share.pool_bytes)
        budget_resize(pool->budget, settings->share.pool_bytes);
    pool->bytes = settings->share.pool_bytes;

    struct disk *disk = disk_thread_disk(thread);
    struct failure impossible; /* any more wired memory has been reserved */
    (void)disk_set_memory(disk, live_memory_bytes(settings, disk_size(disk)), &impossible);
    disk_thread_retune(engine_disk->thread);
}

void engine_await_stores(struct engine *engine, uint64_t timeout_ns)
{
    const struct timespec deadline = clock_join_deadline(timeout_ns);
    struct engine_disk *disk;
    TAILQ_FOREACH (disk, &engine->disks, link)
        disk_thread_await_stores(disk->thread, &deadline);
}

/* ---- The engine as a whole ---- */

int engine_open(const struct engine_options *options, struct engine **result, struct failure *failure)
{
    ASSERT(options->loop_count <= MACHINE_MAX_CORES);
    *result = NULL;
    struct engine *engine = calloc(1, sizeof *engine);
    if (!engine)
        return fail_out_of_memory(failure);
    engine->logs_health = options->logs_health;
    TAILQ_INIT(&engine->disks);
    for (; engine->loop_count < options->loop_count; engine->loop_count++) {
        int error = loop_create(&engine->loops[engine->loop_count]);
        if (error) {
            engine_close(engine);
            return fail(failure, -error, "cannot make an event loop: %s", strerror(-error));
        }
    }
    *result = engine;
    return 0;
}

struct loop *const *engine_loops(const struct engine *engine)
{
    return engine->loops;
}

unsigned engine_loop_count(const struct engine *engine)
{
    return engine->loop_count;
}

static void *run_io_thread(void *loop)
{
    pthread_setname_np(pthread_self(), "weir-io");
    loop_run(loop);
    return NULL;
}

int engine_run(struct engine *engine, struct failure *failure)
{
    ASSERT(!engine->is_running);
    engine->is_running = true;
    struct engine_disk *disk;
    TAILQ_FOREACH (disk, &engine->disks, link)
        settle_pool(engine, disk->pool);
    for (; engine->thread_count < engine->loop_count; engine->thread_count++) {
        unsigned next = engine->thread_count;
        int code = pthread_create(&engine->threads[next], NULL, run_io_thread, engine->loops[next]);
        if (code)
            return fail(failure, code, "cannot start a thread: %s", strerror(code));
    }
    return 0;
}

bool engine_halt(struct engine *engine, unsigned timeout_seconds)
{
    if (!engine)
        return true;
    for (unsigned i = 0; i < engine->thread_count; i++)
        loop_stop(engine->loops[i]);
    while (engine->thread_count > 0)
        pthread_join(engine->threads[--engine->thread_count], NULL);

    const struct timespec deadline = clock_join_deadline(timeout_seconds * SECOND_NS);
    bool is_halted = true;
    struct engine_disk *disk;
    TAILQ_FOREACH (disk, &engine->disks, link)
        is_halted &= disk_thread_halt(disk->thread, &deadline);
    return is_halted;
}

void engine_close(struct engine *engine)
{
    if (!engine)
        return;
    ASSERT(engine->thread_count == 0);
    for (struct engine_disk *disk = TAILQ_FIRST(&engine->disks), *next; disk; disk = next) {
        next = TAILQ_NEXT(disk, link);
        free_disk(engine, disk);
    }
    ASSERT(LIST_EMPTY(&engine->pools));
    for (unsigned i = 0; i < engine->loop_count; i++)
        loop_destroy(engine->loops[i]);
    free(engine);
}
