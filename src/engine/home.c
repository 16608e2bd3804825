#include "engine/home.h"

#include "base/clock.h"
#include "engine/spill.h"
#include "store/job.h"

#include <errno.h>
#include <semaphore.h>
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

static bool try_fence(struct home *home)
{
    if (home->fenced)
        return true;
    bool fenced = !home->journal || store_fence(home->journal);
    for (unsigned i = 0; i < home->store_count; i++)
        fenced &= store_fence(home->stores[i]);
    home->fenced = fenced;
    return fenced;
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
    uint64_t next_ns = try_fence(home) ? disk_poll(home->disk) : clock_now_ns() + STORE_FENCE_PERIOD_NS;
    loop_set_timer(home->loop, &home->poll_timer, next_ns);
}

static void poll_is_due(struct loop_timer *timer)
{
    poll_disk(&CONTAINER_OF(timer, struct home, poll_timer)->poll_task);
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
        .store_count = settings->store_count,
        .stripe_bytes = home->backing->stripe_bytes,
        .spill = settings->spill_path != NULL,
        .pageout = settings->pageout,
        .max_rate = settings->max_rate,
        .durability = settings->durability,
        .delay_ns = settings->delay_ns,
        .store_timeout_ns = settings->store_timeout_ns,
    };
    for (unsigned i = 0; i < settings->store_count; i++) {
        int error = backing_open_store(home->backing, i, home->loop, &config.stores[i], failure);
        if (error)
            return error;
        home->stores[home->store_count++] = config.stores[i];
    }
    if (config.spill) {
        int error = spill_open(settings, home->backing->spill_fd, home->loop, &config.stores[0], failure);
        if (error)
            return error;
        home->stores[home->store_count++] = config.stores[config.store_count++];
    }
    if (home->backing->journaling.is_held) {
        int error = source_open(&home->backing->journaling.source, home->loop, &config.journal, failure);
        if (error)
            return error;
        home->journal = config.journal;
        arc4random_buf(&config.run_id, sizeof config.run_id);
    }
    struct disk *disk;
    int error = home->backing->inherited ? 0 : await_fence(home, failure);
    if (!error)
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
        loop_post(home->loop, &home->poll_task);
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

bool home_is_failing(const struct home *home)
{
    struct disk_stats stats;
    disk_get_stats(home->disk, &stats);
    bool is_failing = stats.journal.error;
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
}
