#include "runtime/runtime.h"

#include "base/base.h"
#include "core/cache/cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct disk_pool {
    unsigned id; /* as in struct memory_share */
    struct budget *budget;
    unsigned open_count;     /* disks that use the budget, even if they are retired */
    unsigned expected_count; /* disks that are not open yet, for each of which the budget keeps a floor */
    LIST_ENTRY(disk_pool) link;
};

unsigned engine_count_cores(void)
{
    return machine_count_cores();
}

int engine_create(struct engine *engine, unsigned disk_count, unsigned loop_count, struct failure *failure)
{
    *engine = (struct engine){
        .pools = calloc(disk_count, sizeof(struct budget *)),
        .disk_threads = calloc(disk_count, sizeof *engine->disk_threads),
    };
    if (!engine->pools || !engine->disk_threads)
        return fail_out_of_memory(failure);
    engine->pool_room = disk_count;
    for (; engine->loop_count < loop_count; engine->loop_count++) {
        int error = loop_create(&engine->loops[engine->loop_count]);
        if (error)
            return fail(failure, -error, "cannot make an event loop: %s", strerror(-error));
    }
    return 0;
}

/* Returns NULL when out of memory. */
static struct budget *find_pool(struct engine *engine, const struct memory_share *share)
{
    struct budget **pool = &engine->pools[share->pool];
    if (!*pool)
        *pool = budget_create(share->pool_bytes, share->pool_disk_count);
    return *pool;
}

static int add_disk_thread(struct engine *engine, const struct disk_thread *settings, struct failure *failure)
{
    struct budget *pool = find_pool(engine, &settings->resources->settings->share);
    if (!pool)
        return fail_out_of_memory(failure);
    struct disk_thread *disk_thread = &engine->disk_threads[engine->disk_thread_count++];
    *disk_thread = *settings;
    disk_thread->budget = pool;
    return disk_thread_start(disk_thread, failure);
}

int engine_add_disk(struct engine *engine, const char *name, const struct resources *resources,
                    health_callback *health_changed, struct failure *failure)
{
    return add_disk_thread(
        engine, &(struct disk_thread){.name = name, .resources = resources, .health_changed = health_changed}, failure);
}

int engine_add_held_disk(struct engine *engine, const struct disk_entry *held, health_callback *health_changed,
                         struct failure *failure)
{
    const struct disk_thread settings = {.name = held->claim.name.text,
                                         .resources = &held->resources,
                                         .health_changed = health_changed,
                                         .shapes = held->shapes};
    return add_disk_thread(engine, &settings, failure);
}

void engine_await_stores(struct engine *engine, uint64_t timeout_ns)
{
    const struct timespec deadline = clock_join_deadline(timeout_ns);
    for (unsigned i = 0; i < engine->disk_thread_count; i++)
        disk_thread_await_stores(&engine->disk_threads[i], &deadline);
    struct disk_thread *thread;
    LIST_FOREACH (thread, &engine->disks, link)
        disk_thread_await_stores(thread, &deadline);
}

int engine_skip_disk(struct engine *engine, const char *name, const struct memory_share *share, struct failure *failure)
{
    struct budget *pool = find_pool(engine, share);
    if (!pool)
        return fail_out_of_memory(failure);
    budget_forget_disk(pool);
    engine->disk_threads[engine->disk_thread_count++] = (struct disk_thread){.name = name};
    return 0;
}

static void *run_loop(void *loop)
{
    pthread_setname_np(pthread_self(), "weir-io");
    loop_run(loop);
    return NULL;
}

int engine_run(struct engine *engine, struct failure *failure)
{
    struct disk_pool *pool;
    LIST_FOREACH (pool, &engine->shared_pools, link)
        for (; pool->expected_count > 0; pool->expected_count--)
            budget_forget_disk(pool->budget);
    for (unsigned i = 0; i < engine->loop_count; i++) {
        int code = pthread_create(&engine->threads[i], NULL, run_loop, engine->loops[i]);
        if (code)
            return fail(failure, code, "cannot start a thread: %s", strerror(code));
        engine->thread_count++;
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
    bool halted = true;
    for (unsigned i = 0; i < engine->disk_thread_count; i++)
        halted &= disk_thread_halt(&engine->disk_threads[i], &deadline);
    struct disk_thread *thread;
    LIST_FOREACH (thread, &engine->disks, link)
        halted &= disk_thread_halt(thread, &deadline);
    return halted;
}

void engine_destroy(struct engine *engine)
{
    for (unsigned i = 0; i < engine->disk_thread_count; i++)
        disk_thread_close(&engine->disk_threads[i]);
    for (unsigned i = 0; i < engine->loop_count; i++)
        loop_destroy(engine->loops[i]);
    for (unsigned i = 0; i < engine->pool_room; i++)
        budget_destroy(engine->pools[i]);
    free(engine->pools);
    free(engine->disk_threads);
}

int engine_open(const struct engine_options *options, struct engine **result, struct failure *failure)
{
    ASSERT(options->loop_count <= MACHINE_MAX_CORES);
    struct engine *engine = *result = calloc(1, sizeof *engine);
    if (!engine)
        return fail_out_of_memory(failure);
    engine->logs_health = options->logs_health;
    for (; engine->loop_count < options->loop_count; engine->loop_count++) {
        int error = loop_create(&engine->loops[engine->loop_count]);
        if (error) {
            engine_close(engine);
            *result = NULL;
            return fail(failure, -error, "cannot make an event loop: %s", strerror(-error));
        }
    }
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

static struct disk_pool *pool_of(const struct engine *engine, const struct memory_share *share)
{
    struct disk_pool *pool = LIST_FIRST(&engine->shared_pools);
    while (pool && pool->id != share->pool)
        pool = LIST_NEXT(pool, link);
    return pool;
}

static struct disk_pool *join_pool(struct engine *engine, const struct memory_share *share)
{
    struct disk_pool *pool = pool_of(engine, share);
    if (!pool) {
        pool = calloc(1, sizeof *pool);
        if (!pool || !(pool->budget = budget_create(share->pool_bytes, share->pool_disk_count))) {
            free(pool);
            return NULL;
        }
        pool->id = share->pool;
        pool->expected_count = share->pool_disk_count;
        LIST_INSERT_HEAD(&engine->shared_pools, pool, link);
    }
    ASSERT(pool->expected_count > 0);
    pool->expected_count--;
    pool->open_count++;
    return pool;
}

static void log_health(const char *disk_name, const struct store *store, int error)
{
    struct store_trouble trouble = lazy_store_trouble(store);
    if (error && trouble.error)
        log_line("%s; the disk \"%s\" keeps its data in memory and tries again", trouble.failure.text, disk_name);
    else if (error && store_is_deleted(store))
        log_line("%s: %s; the disk \"%s\" refuses flushes until it is stopped by force", store->name,
                 store_error_text(STORE_DELETED), disk_name);
    else if (error && store_permanent_error(store))
        log_line("%s has failed for good: %s; the disk \"%s\" keeps its data in memory until it is stopped by force",
                 store->name, store_error_text(store_permanent_error(store)), disk_name);
    else if (error)
        log_line("%s is failing: %s; the disk \"%s\" keeps its data in memory and tries again", store->name,
                 store_error_text(error), disk_name);
    else
        log_line("%s works again", store->name);
}

int engine_open_disk(struct engine *engine, const char *name, const struct resources *resources,
                     struct disk_thread **result, struct failure *failure)
{
    struct disk_thread *thread = calloc(1, sizeof *thread);
    struct disk_pool *pool = thread ? join_pool(engine, &resources->settings->share) : NULL;
    if (!pool) {
        free(thread);
        return fail_out_of_memory(failure);
    }
    (void)snprintf(thread->own_name.text, sizeof thread->own_name.text, "%s", name);
    thread->name = thread->own_name.text;
    thread->resources = resources;
    thread->shapes = resources->shapes;
    thread->budget = pool->budget;
    thread->health_changed = engine->logs_health ? log_health : NULL;
    LIST_INSERT_HEAD(&engine->disks, thread, link);
    int error = disk_thread_start(thread, failure);
    if (!error)
        *result = thread;
    return error;
}

void engine_close_disk(struct engine *engine, struct disk_thread *thread)
{
    ASSERT(!thread->running);
    struct disk_pool *pool = pool_of(engine, &thread->resources->settings->share);
    LIST_REMOVE(thread, link);
    disk_thread_close(thread);
    free(thread);
    if (--pool->open_count == 0) {
        LIST_REMOVE(pool, link);
        budget_destroy(pool->budget);
        free(pool);
    }
}

void engine_close(struct engine *engine)
{
    if (!engine)
        return;
    while (!LIST_EMPTY(&engine->disks))
        engine_close_disk(engine, LIST_FIRST(&engine->disks));
    engine_destroy(engine);
    free(engine);
}

int runtime_finish_settings(struct settings *settings, struct failure *failure)
{
    int error = settings_check(settings, failure);
    if (error || settings->is_rehearsal)
        return error;
    struct run_folder folder;
    struct failure ignored; /* a server reports it later, and an embedded disk needs no run folder */
    return settings_plan_memory(settings, run_folder_find(&folder, true, &ignored) == 0 ? folder.path : NULL, failure);
}

int settings_finish(struct settings *settings, struct failure *failure)
{
    return runtime_finish_settings(settings, failure);
}
