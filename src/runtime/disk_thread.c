#include "runtime/runtime.h"

#include "base/base.h"
#include "runtime/spill.h"
#include "store/store.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Lives on the stack of home_start, which waits for it. */
struct opening {
    struct disk_thread *disk_thread;
    struct failure *failure;
    int error;
    sem_t ended;
};

static uint64_t host_now_ns(struct disk_host *host)
{
    (void)host;
    return clock_now_ns();
}

static void host_wake(struct disk_host *host)
{
    struct disk_thread *disk_thread = CONTAINER_OF(host, struct disk_thread, host);
    loop_post(disk_thread->loop, &disk_thread->poll_task);
}

static void host_health_changed(struct disk_host *host, const struct store *store, int error)
{
    struct disk_thread *disk_thread = CONTAINER_OF(host, struct disk_thread, host);
    health_log_note(&disk_thread->health_log, store, error);
}

static int host_before_commit(struct disk_host *host)
{
    /* The disk can blame only its journal, so the true cause is told as a topic of its own. */
    static const struct store_ops no_ops;
    static const struct store marking = {.ops = &no_ops, .name = "marking the stores as needing their journal"};
    struct disk_thread *disk_thread = CONTAINER_OF(host, struct disk_thread, host);
    if (disk_thread->marked)
        return 0;
    int error = journaling_mark_stores(&disk_thread->resources->journaling, &(struct failure){""});
    health_log_note(&disk_thread->health_log, &marking, error);
    disk_thread->marked = !error;
    return error ? -EIO : 0;
}

static unsigned count_data_stores(const struct disk_settings *settings)
{
    return settings->store_count + (settings->spill_path != NULL);
}

/* The index is that of struct home_shapes. */
static int open_store(struct disk_thread *disk_thread, unsigned index, struct store **store, struct failure *failure)
{
    const struct resources *resources = disk_thread->resources;
    if (index < resources->settings->store_count)
        return resources_open_store(resources, index, disk_thread->loop, store, failure);
    if (index < count_data_stores(resources->settings))
        return spill_open(resources->settings, resources->spill_fd, disk_thread->loop, store, failure);
    return source_open(&resources->journaling.source, disk_thread->loop, store, failure);
}

static bool try_to_open(struct disk_thread *disk_thread, unsigned index)
{
    struct lazy_store *lazy = &disk_thread->lazy_stores[index];
    if (lazy->real)
        return true;
    struct store *real = NULL;
    struct failure failure;
    lazy_store_begin_opening(lazy);
    int error = open_store(disk_thread, index, &real, &failure);
    return lazy_store_end_opening(lazy, real, error, &failure) == 0;
}

/* Opens and fences the lazy stores. Returns how long to wait before the next try, or 0 once the disk may use them. */
static uint64_t prepare_stores(struct disk_thread *disk_thread)
{
    uint64_t pause_ns = 0;
    for (unsigned i = 0; i < disk_thread->lazy_count; i++) {
        struct store *store = &disk_thread->lazy_stores[i].store;
        if (!try_to_open(disk_thread, i))
            pause_ns = DISK_THREAD_REOPEN_PERIOD_NS;
        else if (!store_fence(store))
            pause_ns = MAX(pause_ns, STORE_FENCE_PERIOD_NS);
        health_log_note(&disk_thread->health_log, store, lazy_store_trouble(store).error);
    }
    disk_thread->fenced = pause_ns == 0;
    return pause_ns;
}

/* A first worker has nothing in memory to serve meanwhile, so it waits. */
static int await_fence(struct disk_thread *disk_thread, struct failure *failure)
{
    int error = disk_thread->journal ? store_await_fence(disk_thread->journal, failure) : 0;
    for (unsigned i = 0; i < disk_thread->store_count && !error; i++)
        error = store_await_fence(disk_thread->stores[i], failure);
    disk_thread->fenced = !error;
    return error;
}

static void poll_disk(struct loop_task *task)
{
    struct disk_thread *disk_thread = CONTAINER_OF(task, struct disk_thread, poll_task);
    if (disk_thread->is_retired)
        return;
    /* Every request that parks wakes the disk, which must not turn into a try to open a store each time. */
    if (!disk_thread->fenced && clock_now_ns() >= disk_thread->next_try_ns)
        disk_thread->next_try_ns = clock_now_ns() + prepare_stores(disk_thread);
    loop_set_timer(disk_thread->loop, &disk_thread->poll_timer,
                   disk_thread->fenced ? disk_poll(disk_thread->disk) : disk_thread->next_try_ns);
}

static void poll_is_due(struct loop_timer *timer)
{
    poll_disk(&CONTAINER_OF(timer, struct disk_thread, poll_timer)->poll_task);
}

static void keep_store(struct disk_thread *disk_thread, struct store *store)
{
    if (disk_thread->store_count < count_data_stores(disk_thread->resources->settings))
        disk_thread->stores[disk_thread->store_count++] = store;
    else
        disk_thread->journal = store;
}

static int open_stores_now(struct disk_thread *disk_thread, unsigned count, struct failure *failure)
{
    for (unsigned i = 0; i < count; i++) {
        struct store *store;
        int error = open_store(disk_thread, i, &store, failure);
        if (error)
            return error;
        keep_store(disk_thread, store);
        if (disk_thread->shapes)
            store_shape_record(&disk_thread->shapes->all[i], store);
    }
    return await_fence(disk_thread, failure);
}

static int make_lazy_stores(struct disk_thread *disk_thread, unsigned count, struct failure *failure)
{
    disk_thread->lazy_stores = calloc(count, sizeof *disk_thread->lazy_stores);
    if (!disk_thread->lazy_stores)
        return fail_out_of_memory(failure);
    for (; disk_thread->lazy_count < count; disk_thread->lazy_count++) {
        struct lazy_store *lazy = &disk_thread->lazy_stores[disk_thread->lazy_count];
        lazy_store_init(lazy, &disk_thread->shapes->all[disk_thread->lazy_count]);
        keep_store(disk_thread, &lazy->store);
    }
    return 0;
}

static int open_disk(struct disk_thread *disk_thread, struct failure *failure)
{
    const struct disk_settings *settings = disk_thread->resources->settings;
    struct disk_config config = {
        .host = &disk_thread->host,
        .budget = disk_thread->budget,
        .arena_fd = disk_thread->resources->arena_fd,
        .wired = settings->wired,
        .policy = settings_policy(settings),
        .store_count = count_data_stores(settings),
        .stripe_bytes = disk_thread->resources->stripe_bytes,
        .pageout = settings->pageout,
        .max_rate = settings->max_rate,
        .delay_ns = settings->delay_ns,
        .store_timeout_ns = settings->store_timeout_ns,
    };
    unsigned count = config.store_count + disk_thread->resources->journaling.is_held;
    bool is_lazy = disk_thread->resources->inherited && count > 0;
    int error = is_lazy ? make_lazy_stores(disk_thread, count, failure) : open_stores_now(disk_thread, count, failure);
    if (error)
        return error;
    for (unsigned i = 0; i < disk_thread->store_count; i++)
        config.stores[i] = disk_thread->stores[i];
    config.journal = disk_thread->journal;
    if (config.journal)
        arc4random_buf(&config.run_id, sizeof config.run_id);

    struct disk *disk;
    error = disk_open(&config, &disk, failure);
    if (!error)
        disk_thread->disk = disk;
    return error;
}

static void *run_disk_thread(void *argument)
{
    struct opening *opening = argument;
    struct disk_thread *disk_thread = opening->disk_thread;
    pthread_setname_np(pthread_self(), "weir-home");
    opening->error = open_disk(disk_thread, opening->failure);
    const struct disk_settings *settings = disk_thread->resources->settings;
    if (disk_thread->disk && settings->preload)
        preload_start(&disk_thread->preload, disk_thread->loop, disk_thread->disk, settings->share.preload_bytes);
    sem_post(&opening->ended);

    if (disk_thread->disk) {
        poll_disk(&disk_thread->poll_task);
        sem_post(&disk_thread->stores_tried);
        loop_run(disk_thread->loop);
    }
    health_log_stop(&disk_thread->health_log);
    for (unsigned i = 0; i < disk_thread->store_count; i++)
        store_close(disk_thread->stores[i]);
    if (disk_thread->journal)
        store_close(disk_thread->journal);
    return NULL;
}

int disk_thread_start(struct disk_thread *disk_thread, struct failure *failure)
{
    disk_thread->host = (struct disk_host){
        .now_ns = host_now_ns,
        .wake = host_wake,
        .health_changed = host_health_changed,
        .before_commit = host_before_commit,
    };
    disk_thread->poll_task.run = poll_disk;
    disk_thread->poll_timer.expired = poll_is_due;

    struct opening opening = {.disk_thread = disk_thread, .failure = failure};
    sem_init(&opening.ended, 0, 0);
    sem_init(&disk_thread->stores_tried, 0, 0);
    int error = loop_create(&disk_thread->loop);
    if (!error)
        error = health_log_start(&disk_thread->health_log, disk_thread->name, disk_thread->health_changed);
    if (!error)
        error = -pthread_create(&disk_thread->thread, NULL, run_disk_thread, &opening);
    disk_thread->running = !error;
    if (disk_thread->running)
        (void)TEMP_FAILURE_RETRY(sem_wait(&opening.ended));
    sem_destroy(&opening.ended);
    if (error)
        return fail(failure, -error, "cannot start a thread for the disk \"%s\": %s", disk_thread->name,
                    strerror(-error));
    return opening.error;
}

void disk_thread_await_stores(struct disk_thread *disk_thread, const struct timespec *deadline)
{
    if (disk_thread->disk)
        (void)TEMP_FAILURE_RETRY(sem_timedwait(&disk_thread->stores_tried, deadline));
}

struct store_trouble disk_thread_trouble(const struct disk_thread *disk_thread)
{
    struct store_trouble oldest = {0};
    for (unsigned i = 0; i < disk_thread->lazy_count; i++) {
        struct store_trouble trouble = lazy_store_trouble(&disk_thread->lazy_stores[i].store);
        if (trouble.error && (!oldest.error || trouble.since_ns < oldest.since_ns))
            oldest = trouble;
    }
    return oldest;
}

bool disk_thread_is_failing(const struct disk_thread *disk_thread)
{
    struct disk_stats stats;
    disk_get_stats(disk_thread->disk, &stats);
    bool is_failing = stats.journal.error || disk_thread_trouble(disk_thread).error;
    for (unsigned i = 0; i < stats.store_count; i++)
        is_failing |= stats.stores[i].error || store_permanent_error(disk_thread->stores[i]);
    return is_failing;
}

static void retire_disk(struct loop_task *task)
{
    struct disk_thread *disk_thread = CONTAINER_OF(task, struct disk_thread, retire_task);
    disk_thread->is_retired = true;
    disk_retire(disk_thread->disk);
    loop_stop(disk_thread->loop);
}

void disk_thread_retire(struct disk_thread *disk_thread)
{
    disk_thread->is_retiring = true;
    disk_thread->retire_task.run = retire_disk;
    loop_post(disk_thread->loop, &disk_thread->retire_task);
}

bool disk_thread_halt(struct disk_thread *disk_thread, const struct timespec *deadline)
{
    if (disk_thread->running) {
        if (!disk_thread->is_retiring)
            loop_stop(disk_thread->loop);
        disk_thread->running = pthread_timedjoin_np(disk_thread->thread, NULL, deadline) != 0;
    }
    return !disk_thread->running;
}

void disk_thread_close(struct disk_thread *disk_thread)
{
    health_log_stop(&disk_thread->health_log);
    if (disk_thread->disk)
        disk_close(disk_thread->disk);
    loop_destroy(disk_thread->loop);
    free(disk_thread->lazy_stores);
}

bool disk_thread_has_ended(struct disk_thread *thread)
{
    ASSERT(thread->is_retiring);
    return disk_thread_halt(thread, &(struct timespec){0});
}

const char *disk_thread_name(const struct disk_thread *thread)
{
    return thread->name;
}

struct disk *disk_thread_disk(const struct disk_thread *thread)
{
    return thread->disk;
}

const struct resources *disk_thread_resources(const struct disk_thread *thread)
{
    return thread->resources;
}

const struct disk_settings *disk_thread_settings(const struct disk_thread *thread)
{
    return thread->resources->settings;
}

unsigned disk_thread_store_count(const struct disk_thread *thread)
{
    return thread->store_count;
}

const struct store *disk_thread_store(const struct disk_thread *thread, unsigned index)
{
    ASSERT(index < thread->store_count);
    return thread->stores[index];
}

const struct store *disk_thread_journal(const struct disk_thread *thread)
{
    return thread->journal;
}

bool disk_thread_is_fenced(const struct disk_thread *thread)
{
    return thread->fenced;
}

struct preload_progress disk_thread_preload(const struct disk_thread *thread)
{
    return (struct preload_progress){thread->preload.loaded_bytes, thread->preload.goal_bytes, thread->preload.error};
}
