#include "runtime/disk_thread.h"

#include "base/base.h"
#include "runtime/spill.h"
#include "store/store.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Lives on the stack of home_start, which waits for it. */
struct opening {
    struct home *home;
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
    struct home *home = CONTAINER_OF(host, struct home, host);
    loop_post(home->loop, &home->poll_task);
}

static void host_health_changed(struct disk_host *host, const struct store *store, int error)
{
    struct home *home = CONTAINER_OF(host, struct home, host);
    herald_note(&home->herald, store, error);
}

static int host_before_commit(struct disk_host *host)
{
    /* The disk can blame only its journal, so the true cause is told as a topic of its own. */
    static const struct store_ops no_ops;
    static const struct store marking = {.ops = &no_ops, .name = "marking the stores as needing their journal"};
    struct home *home = CONTAINER_OF(host, struct home, host);
    if (home->marked)
        return 0;
    int error = journaling_mark_stores(&home->backing->journaling, &(struct failure){""});
    herald_note(&home->herald, &marking, error);
    home->marked = !error;
    return error ? -EIO : 0;
}

static unsigned count_data_stores(const struct disk_settings *settings)
{
    return settings->store_count + (settings->spill_path != NULL);
}

/* The index is that of struct home_shapes. */
static int open_store(struct home *home, unsigned index, struct store **store, struct failure *failure)
{
    const struct backing *backing = home->backing;
    if (index < backing->settings->store_count)
        return backing_open_store(backing, index, home->loop, store, failure);
    if (index < count_data_stores(backing->settings))
        return spill_open(backing->settings, backing->spill_fd, home->loop, store, failure);
    return source_open(&backing->journaling.source, home->loop, store, failure);
}

static bool try_to_open(struct home *home, unsigned index)
{
    struct lazy_store *lazy = &home->lazy_stores[index];
    if (lazy->real)
        return true;
    struct store *real = NULL;
    struct failure failure;
    lazy_store_begin_opening(lazy);
    int error = open_store(home, index, &real, &failure);
    return lazy_store_end_opening(lazy, real, error, &failure) == 0;
}

/* Opens and fences the lazy stores. Returns how long to wait before the next try, or 0 once the disk may use them. */
static uint64_t prepare_stores(struct home *home)
{
    uint64_t pause_ns = 0;
    for (unsigned i = 0; i < home->lazy_count; i++) {
        struct store *store = &home->lazy_stores[i].store;
        if (!try_to_open(home, i))
            pause_ns = HOME_REOPEN_PERIOD_NS;
        else if (!store_fence(store))
            pause_ns = MAX(pause_ns, STORE_FENCE_PERIOD_NS);
        herald_note(&home->herald, store, lazy_store_trouble(store).error);
    }
    home->fenced = pause_ns == 0;
    return pause_ns;
}

/* A first worker has nothing in memory to serve meanwhile, so it waits. */
static int await_fence(struct home *home, struct failure *failure)
{
    int error = home->journal ? store_await_fence(home->journal, failure) : 0;
    for (unsigned i = 0; i < home->store_count && !error; i++)
        error = store_await_fence(home->stores[i], failure);
    home->fenced = !error;
    return error;
}

static void poll_disk(struct loop_task *task)
{
    struct home *home = CONTAINER_OF(task, struct home, poll_task);
    if (home->is_retired)
        return;
    /* Every request that parks wakes the disk, which must not turn into a try to open a store each time. */
    if (!home->fenced && clock_now_ns() >= home->next_try_ns)
        home->next_try_ns = clock_now_ns() + prepare_stores(home);
    loop_set_timer(home->loop, &home->poll_timer, home->fenced ? disk_poll(home->disk) : home->next_try_ns);
}

static void poll_is_due(struct loop_timer *timer)
{
    poll_disk(&CONTAINER_OF(timer, struct home, poll_timer)->poll_task);
}

static void keep_store(struct home *home, struct store *store)
{
    if (home->store_count < count_data_stores(home->backing->settings))
        home->stores[home->store_count++] = store;
    else
        home->journal = store;
}

static int open_stores_now(struct home *home, unsigned count, struct failure *failure)
{
    for (unsigned i = 0; i < count; i++) {
        struct store *store;
        int error = open_store(home, i, &store, failure);
        if (error)
            return error;
        keep_store(home, store);
        if (home->shapes)
            store_shape_record(&home->shapes->all[i], store);
    }
    return await_fence(home, failure);
}

static int make_lazy_stores(struct home *home, unsigned count, struct failure *failure)
{
    home->lazy_stores = calloc(count, sizeof *home->lazy_stores);
    if (!home->lazy_stores)
        return fail_out_of_memory(failure);
    for (; home->lazy_count < count; home->lazy_count++) {
        struct lazy_store *lazy = &home->lazy_stores[home->lazy_count];
        lazy_store_init(lazy, &home->shapes->all[home->lazy_count]);
        keep_store(home, &lazy->store);
    }
    return 0;
}

static int open_disk(struct home *home, struct failure *failure)
{
    const struct disk_settings *settings = home->backing->settings;
    struct disk_config config = {
        .host = &home->host,
        .budget = home->budget,
        .arena_fd = home->backing->arena_fd,
        .wired = settings->wired,
        .read_only = settings->read_only,
        .store_count = count_data_stores(settings),
        .stripe_bytes = home->backing->stripe_bytes,
        .spill = settings->spill_path != NULL,
        .pageout = settings->pageout,
        .max_rate = settings->max_rate,
        .durability = settings->durability,
        .delay_ns = settings->delay_ns,
        .store_timeout_ns = settings->store_timeout_ns,
    };
    unsigned count = config.store_count + home->backing->journaling.is_held;
    bool is_lazy = home->backing->inherited && count > 0;
    int error = is_lazy ? make_lazy_stores(home, count, failure) : open_stores_now(home, count, failure);
    if (error)
        return error;
    for (unsigned i = 0; i < home->store_count; i++)
        config.stores[i] = home->stores[i];
    config.journal = home->journal;
    if (config.journal)
        arc4random_buf(&config.run_id, sizeof config.run_id);

    struct disk *disk;
    error = disk_open(&config, &disk, failure);
    if (!error)
        home->disk = disk;
    return error;
}

static void *run_home(void *argument)
{
    struct opening *opening = argument;
    struct home *home = opening->home;
    pthread_setname_np(pthread_self(), "weir-home");
    opening->error = open_disk(home, opening->failure);
    const struct disk_settings *settings = home->backing->settings;
    if (home->disk && settings->preload)
        preload_start(&home->preload, home->loop, home->disk, settings->share.preload_bytes);
    sem_post(&opening->ended);

    if (home->disk) {
        poll_disk(&home->poll_task);
        sem_post(&home->stores_tried);
        loop_run(home->loop);
    }
    herald_stop(&home->herald);
    for (unsigned i = 0; i < home->store_count; i++)
        store_close(home->stores[i]);
    if (home->journal)
        store_close(home->journal);
    return NULL;
}

int home_start(struct home *home, struct failure *failure)
{
    home->host = (struct disk_host){
        .now_ns = host_now_ns,
        .wake = host_wake,
        .health_changed = host_health_changed,
        .before_commit = host_before_commit,
    };
    home->poll_task.run = poll_disk;
    home->poll_timer.expired = poll_is_due;

    struct opening opening = {.home = home, .failure = failure};
    sem_init(&opening.ended, 0, 0);
    sem_init(&home->stores_tried, 0, 0);
    int error = loop_create(&home->loop);
    if (!error)
        error = herald_start(&home->herald, home->name, home->health_changed);
    if (!error)
        error = -pthread_create(&home->thread, NULL, run_home, &opening);
    home->running = !error;
    if (home->running)
        (void)TEMP_FAILURE_RETRY(sem_wait(&opening.ended));
    sem_destroy(&opening.ended);
    if (error)
        return fail(failure, -error, "cannot start a thread for the disk \"%s\": %s", home->name, strerror(-error));
    return opening.error;
}

void home_await_stores(struct home *home, const struct timespec *deadline)
{
    if (home->disk)
        (void)TEMP_FAILURE_RETRY(sem_timedwait(&home->stores_tried, deadline));
}

struct store_trouble home_trouble(const struct home *home)
{
    struct store_trouble oldest = {0};
    for (unsigned i = 0; i < home->lazy_count; i++) {
        struct store_trouble trouble = lazy_store_trouble(&home->lazy_stores[i].store);
        if (trouble.error && (!oldest.error || trouble.since_ns < oldest.since_ns))
            oldest = trouble;
    }
    return oldest;
}

bool home_is_failing(const struct home *home)
{
    struct disk_stats stats;
    disk_get_stats(home->disk, &stats);
    bool is_failing = stats.journal.error || home_trouble(home).error;
    for (unsigned i = 0; i < stats.device_count; i++)
        is_failing |= stats.devices[i].error || store_ruin(home->stores[i]);
    return is_failing;
}

static void retire_disk(struct loop_task *task)
{
    struct home *home = CONTAINER_OF(task, struct home, retire_task);
    home->is_retired = true;
    disk_retire(home->disk);
    loop_stop(home->loop);
}

void home_retire(struct home *home)
{
    home->is_retiring = true;
    home->retire_task.run = retire_disk;
    loop_post(home->loop, &home->retire_task);
}

bool home_halt(struct home *home, const struct timespec *deadline)
{
    if (home->running) {
        if (!home->is_retiring)
            loop_stop(home->loop);
        home->running = pthread_timedjoin_np(home->thread, NULL, deadline) != 0;
    }
    return !home->running;
}

void home_close(struct home *home)
{
    herald_stop(&home->herald);
    if (home->disk)
        disk_close(home->disk);
    loop_destroy(home->loop);
    free(home->lazy_stores);
}
