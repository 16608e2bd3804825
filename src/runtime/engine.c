#include "runtime/engine.h"

#include "base/base.h"
#include "core/cache/cache.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

unsigned engine_count_cores(void)
{
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) < 0)
        return ENGINE_MAX_LOOPS; /* the machine has more than a cpu_set_t holds */
    return MIN((unsigned)CPU_COUNT(&cores), ENGINE_MAX_LOOPS);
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
    for (unsigned i = 0; i < engine->thread_count; i++)
        loop_stop(engine->loops[i]);
    while (engine->thread_count > 0)
        pthread_join(engine->threads[--engine->thread_count], NULL);

    const struct timespec deadline = clock_join_deadline(timeout_seconds * SECOND_NS);
    bool halted = true;
    for (unsigned i = 0; i < engine->disk_thread_count; i++)
        halted &= disk_thread_halt(&engine->disk_threads[i], &deadline);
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
