/*
 * Runs one disk on a thread of its own, which opens the stores, polls the disk, and closes the stores when it ends.
 * Since no other disk uses that thread, a slow or dead store delays only its own disk (invariant 6).
 *
 * A first worker opens the stores and then the disk, and fails if it cannot. A later worker has data to keep, and other
 * disks to serve. So it opens the disk on a lazy stack, serves what is in memory, and keeps trying to open the stores.
 */
#include "runtime/loader.h"
#include "runtime/private.h"

#include "export/snapshot/snapshot.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

/* The log warns that a disk is nearly full once, and again only after it has been emptier than this. */
#define CLEAR_FILL_RATIO 0.8

struct disk_thread {
    /* These do not change once disk_thread_start has returned. */
    struct disk_name name;
    const struct resources *resources;
    struct budget *budget;
    struct loop *loop;
    struct health_log *health_log; /* NULL if nothing is logged */
    struct stack *stack;
    struct disk *disk;
    struct loader *loader; /* NULL without --warm-start and --preload */
    struct disk_host host;
    struct compress_gauge gauge; /* with --compress */
    sem_t stores_tried;          /* posted after the first try to open the stores */

    /* These belong to the thread itself. */
    struct loop_task poll_task, retire_task;
    struct loop_timer poll_timer;
    uint64_t next_try_ns; /* when to try again to open and fence the stores */
    bool is_marked;       /* the stores are marked as needing the journal */
    bool is_retired;
    bool is_nearly_full; /* the log has said so */
    struct log_limit fill_log_limit;
    bool has_ended_clean; /* the stores had all of the disk when it stopped serving */

    struct store_growth growth;
    _Atomic uint64_t saving_until_ns; /* while it saves the read cache: when it will have taken its next step */

    /* The engine's owner sets these, and then posts the task. */
    _Atomic uint64_t delay_ns, store_timeout_ns, max_rate;
    struct loop_task retune_task;

    /* These belong to the engine's owner. */
    pthread_t id;
    bool is_running; /* it has not been joined yet */
    bool is_retiring;
};

/* ---- What the disk asks of its host ---- */

static uint64_t host_now_ns(struct disk_host *host)
{
    (void)host;
    return clock_now_ns();
}

static void host_wake(struct disk_host *host)
{
    struct disk_thread *thread = CONTAINER_OF(host, struct disk_thread, host);
    loop_post(thread->loop, &thread->poll_task);
}

static void host_health_changed(struct disk_host *host, const struct store *store, int error)
{
    health_log_note_store(CONTAINER_OF(host, struct disk_thread, host)->health_log, store, error);
}

static int host_before_commit(struct disk_host *host)
{
    struct disk_thread *thread = CONTAINER_OF(host, struct disk_thread, host);
    if (thread->is_marked)
        return 0;
    struct failure ignored;
    int error = journaling_mark_stores(&thread->resources->journaling, &ignored);
    /* The disk will report a failure as its journal's, so the true cause is logged as a topic of its own. */
    health_log_note(thread->health_log, "marking the stores as needing their journal", error);
    thread->is_marked = !error;
    return error ? -EIO : 0;
}

/* ---- The thread ---- */

static void note_store_tried(void *health_log, const struct store *store, int error)
{
    health_log_note_store(health_log, store, error);
}

static void warn_of_filling(struct disk_thread *thread)
{
    double ratio = disk_fill_ratio(thread->disk);
    if (ratio < CLEAR_FILL_RATIO)
        thread->is_nearly_full = false;
    if (ratio < NEARLY_FULL_RATIO || thread->is_nearly_full || !thread->health_log || !disk_thread_may_fill(thread) ||
        !log_limit_allows(&thread->fill_log_limit))
        return;
    thread->is_nearly_full = true;
    log_warning(thread->name.text,
                "memory is nearly full (%.0f%%), and writes will fail once it is; delete or trim some data%s",
                100 * ratio, thread->resources->settings->base ? "" : ", or raise it with \"weir set --memory\"");
}

static void poll_disk(struct loop_task *task)
{
    struct disk_thread *thread = CONTAINER_OF(task, struct disk_thread, poll_task);
    if (thread->is_retired)
        return;
    /* Every request that parks wakes the disk. That must not lead to another try to open a store each time. */
    if (!stack_is_ready(thread->stack) && clock_now_ns() >= thread->next_try_ns) {
        uint64_t pause_ns = stack_prepare(thread->stack, note_store_tried, thread->health_log);
        thread->next_try_ns = clock_now_ns() + pause_ns;
    }
    /* Only disk_poll submits to the stores, so none of our writes can overlap one of a dead worker (invariant 4). */
    loop_set_timer(thread->loop, &thread->poll_timer,
                   stack_is_ready(thread->stack) ? disk_poll(thread->disk) : thread->next_try_ns);
    warn_of_filling(thread);
}

static void poll_is_due(struct loop_timer *timer)
{
    poll_disk(&CONTAINER_OF(timer, struct disk_thread, poll_timer)->poll_task);
}

static void retune_stack(struct loop_task *task)
{
    struct disk_thread *thread = CONTAINER_OF(task, struct disk_thread, retune_task);
    stack_retune(thread->stack,
                 (struct write_log_tuning){thread->delay_ns, thread->store_timeout_ns, thread->max_rate});
}

static bool is_clean(const struct disk_thread *thread)
{
    struct disk_stats stats;
    disk_get_stats(thread->disk, &stats);
    bool only_reads = settings_policy(thread->resources->settings).store_is_read_only;
    return stack_is_ready(thread->stack) && (only_reads || (stats.dirty_bytes == 0 && stats.zeroing_bytes == 0));
}

static void save_read_cache(struct disk_thread *thread)
{
    struct failure failure;
    if (read_caching_save(&thread->resources->read_caching, &thread->saving_until_ns, &failure) < 0 &&
        thread->health_log)
        log_warning(thread->name.text, "the read cache will start empty: %s", failure.text);
}

static void retire_disk(struct loop_task *task)
{
    struct disk_thread *thread = CONTAINER_OF(task, struct disk_thread, retire_task);
    thread->is_retired = true;
    thread->has_ended_clean = is_clean(thread);
    disk_retire(thread->disk);
    loop_stop(thread->loop);
}

static int open_disk(struct disk_thread *thread, struct failure *failure)
{
    const struct resources *resources = thread->resources;
    const struct disk_settings *settings = resources->settings;
    struct compress_gauge *gauge = settings->compression ? &thread->gauge : NULL;
    if (gauge)
        compress_gauge_init(gauge, resources->heap_fd);
    int error = resources_open_stack(resources, thread->loop, thread->health_log, gauge, &thread->stack, failure);
    if (error)
        return error;
    bool is_clone_in_ram = settings->base && settings->overlay && !settings->spill_path;
    struct disk_config config = {
        .host = &thread->host,
        .budget = thread->budget,
        .arena_fd = resources->arena_fd,
        .memory_bytes = live_memory_bytes(settings, MAX(disk_arena_size(resources->arena_fd), settings->size_bytes)),
        .wired = settings->wired,
        .policy = settings_policy(settings),
        .pageout = settings->pageout,
        .outer_limit = is_clone_in_ram ? snapshot_link_limit(settings->base) : NULL,
        .gauge = gauge,
        .store_count = stack_member_count(thread->stack),
        .stripe_bytes = resources->stripe_bytes,
        .journal = stack_journal(thread->stack),
        .max_rate = settings->max_rate,
        .delay_ns = settings->delay_ns,
        .store_timeout_ns = settings->store_timeout_ns,
    };
    for (unsigned i = 0; i < config.store_count; i++)
        config.stores[i] = stack_members(thread->stack)[i];
    ASSERT(config.policy.orders_writes == (config.journal != NULL));
    if (config.journal)
        arc4random_buf(&config.run_id, sizeof config.run_id);
    error = disk_open(&config, &thread->disk, failure);
    /* The last worker may have died after the keeper had taken a new size. */
    return error ? error : disk_thread_follow_size(thread, failure);
}

static int start_loader(struct disk_thread *thread, struct failure *failure)
{
    const char *name = thread->name.text;
    int error = loader_start(thread->resources, thread->disk, thread->health_log ? name : NULL, &thread->loader);
    return error ? fail(failure, -error, "cannot start a thread to load \"%s\": %s", name, strerror(-error)) : 0;
}

/* It lives on the stack of start_and_wait, so the thread must not touch it after posting `ended`. */
struct opening {
    struct disk_thread *thread;
    struct failure *failure;
    int error;
    sem_t ended;
};

static void *run_disk_thread(void *argument)
{
    struct opening *opening = argument;
    struct disk_thread *thread = opening->thread;
    pthread_setname_np(pthread_self(), "weir-disk");
    int error = open_disk(thread, opening->failure);
    if (!error)
        error = start_loader(thread, opening->failure);
    opening->error = error;
    sem_post(&opening->ended);

    if (!error) {
        poll_disk(&thread->poll_task);
        sem_post(&thread->stores_tried);
        loop_run(thread->loop);
        if (!thread->is_retired)
            thread->has_ended_clean = is_clean(thread);
    }
    loader_stop(thread->loader);
    health_log_stop(thread->health_log);
    if (thread->stack)
        stack_close(thread->stack);
    if (thread->has_ended_clean)
        save_read_cache(thread);
    return NULL;
}

/* ---- Starting and ending it ---- */

static int start_and_wait(struct disk_thread *thread, bool logs_health, struct failure *failure)
{
    struct opening opening = {.thread = thread, .failure = failure};
    sem_init(&opening.ended, 0, 0);
    int error = loop_create(&thread->loop);
    if (!error && logs_health)
        error = health_log_start(thread->name.text, &thread->health_log);
    if (!error)
        error = -pthread_create(&thread->id, NULL, run_disk_thread, &opening);
    if (!error)
        (void)TEMP_FAILURE_RETRY(sem_wait(&opening.ended));
    sem_destroy(&opening.ended);
    if (error)
        return fail(failure, -error, "cannot start a thread for the disk \"%s\": %s", thread->name.text,
                    strerror(-error));
    /* A disk that did not open has sent its stores nothing, so there is no I/O for this to wait for. */
    if (opening.error)
        pthread_join(thread->id, NULL);
    thread->is_running = !opening.error;
    return opening.error;
}

int disk_thread_start(const struct disk_thread_config *config, struct disk_thread **result, struct failure *failure)
{
    ASSERT(config->resources->arena_fd >= 0);
    struct disk_thread *thread = malloc(sizeof *thread);
    if (!thread)
        return fail_out_of_memory(failure);
    *thread = (struct disk_thread){
        .resources = config->resources,
        .budget = config->budget,
        .host.now_ns = host_now_ns,
        .host.wake = host_wake,
        .host.health_changed = host_health_changed,
        .host.before_commit = host_before_commit,
        .poll_task.run = poll_disk,
        .retire_task.run = retire_disk,
        .retune_task.run = retune_stack,
        .poll_timer.expired = poll_is_due,
    };
    (void)snprintf(thread->name.text, sizeof thread->name.text, "%s", config->name);
    sem_init(&thread->stores_tried, 0, 0);

    int error = start_and_wait(thread, config->logs_health, failure);
    if (error)
        disk_thread_free(thread);
    else
        *result = thread;
    return error;
}

void disk_thread_await_stores(struct disk_thread *thread, const struct timespec *deadline)
{
    /* Post it again, so that a later call does not wait for this disk. */
    if (TEMP_FAILURE_RETRY(sem_timedwait(&thread->stores_tried, deadline)) == 0)
        sem_post(&thread->stores_tried);
}

void disk_thread_retune(struct disk_thread *thread)
{
    const struct disk_settings *settings = thread->resources->settings;
    disk_retune(thread->disk, settings->delay_ns, settings->max_rate, settings->store_timeout_ns);
    thread->delay_ns = settings->delay_ns;
    thread->store_timeout_ns = settings->store_timeout_ns;
    thread->max_rate = settings->max_rate;
    loop_post(thread->loop, &thread->retune_task);
}

void disk_thread_retire(struct disk_thread *thread)
{
    ASSERT(thread->is_running && !thread->is_retiring);
    thread->is_retiring = true;
    loop_post(thread->loop, &thread->retire_task);
}

static bool join_by(struct disk_thread *thread, struct timespec deadline)
{
    thread->is_running = pthread_timedjoin_np(thread->id, NULL, &deadline) != 0;
    return !thread->is_running;
}

bool disk_thread_halt(struct disk_thread *thread, const struct timespec *deadline)
{
    if (!thread->is_running)
        return true;
    /* A retiring thread stops its own loop, after it has failed the requests that are parked. */
    if (!thread->is_retiring)
        loop_stop(thread->loop);
    bool has_ended = join_by(thread, *deadline);
    /* A large read cache may take longer than that to save, so the wait goes on while it makes progress. */
    while (!has_ended && clock_now_ns() < thread->saving_until_ns)
        has_ended = join_by(thread, clock_join_deadline(SECOND_NS));
    return has_ended;
}

bool disk_thread_has_ended(struct disk_thread *thread)
{
    return !thread->is_running || (thread->is_retiring && join_by(thread, (struct timespec){0}));
}

void disk_thread_free(struct disk_thread *thread)
{
    ASSERT(!thread->is_running);
    if (thread->disk)
        disk_close(thread->disk);
    loader_free(thread->loader);
    health_log_free(thread->health_log);
    stack_free(thread->stack);
    loop_destroy(thread->loop);
    sem_destroy(&thread->stores_tried);
    free(thread);
}

/* ---- Growing its store ---- */

bool disk_thread_begin_growth(struct disk_thread *thread, uint64_t size_bytes)
{
    bool is_needed = stack_member_count(thread->stack) > 0 && stack_members(thread->stack)[0]->size_bytes < size_bytes;
    if (is_needed)
        store_growth_begin(&thread->growth, thread->loop, thread->stack, size_bytes);
    return is_needed;
}

int disk_thread_growth_result(const struct disk_thread *thread)
{
    return thread->growth.result;
}

/* ---- Describing it ---- */

const char *disk_thread_name(const struct disk_thread *thread)
{
    return thread->name.text;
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
    return stack_member_count(thread->stack);
}

const struct store *disk_thread_store(const struct disk_thread *thread, unsigned index)
{
    ASSERT(index < stack_member_count(thread->stack));
    return stack_members(thread->stack)[index];
}

const struct store *disk_thread_journal(const struct disk_thread *thread)
{
    return stack_journal(thread->stack);
}

bool disk_thread_is_fenced(const struct disk_thread *thread)
{
    return stack_is_ready(thread->stack);
}

struct store_trouble disk_thread_trouble(const struct disk_thread *thread)
{
    return stack_trouble(thread->stack);
}

/* The disk sees only the top of a stack, where a write log acknowledges changes that the slow store has yet to get. */
static void note_passed_writes(const struct passed_writes *passed, struct disk_store_stats *stats)
{
    if (!passed->are_counted)
        return;
    stats->writes = passed->count;
    stats->written_bytes = passed->bytes;
    stats->flushes = passed->flushes;
    stats->errors += passed->retried_errors;
    if (passed->bytes_per_second || !passed->bytes) {
        stats->bytes_per_second = passed->bytes_per_second;
        stats->latency_ns = passed->latency_ns;
    }
    if (passed->error) {
        stats->error = passed->error;
        stats->failing_ns = MAX(stats->failing_ns, clock_now_ns() - passed->failing_since_ns);
    }
}

uint64_t disk_thread_get_stats(const struct disk_thread *thread, struct disk_stats *stats)
{
    disk_get_stats(thread->disk, stats);
    uint64_t undrained_bytes = 0;
    for (unsigned i = 0; i < disk_thread_store_count(thread); i++) {
        struct store_status status = store_get_status(disk_thread_store(thread, i));
        undrained_bytes += status.undrained_bytes;
        note_passed_writes(&status.passed_writes, &stats->stores[i]);
        /* The disk learns of a store's permanent error only when it next uses the store. */
        if (status.permanent_error)
            stats->stores[i].error = status.permanent_error;
    }
    if (stats->has_journal && store_permanent_error(stats->journal_store))
        stats->journal.error = store_permanent_error(stats->journal_store);
    return undrained_bytes;
}

const struct compress_gauge *disk_thread_gauge(const struct disk_thread *thread)
{
    return thread->resources->settings->compression ? &thread->gauge : NULL;
}

bool disk_thread_may_fill(const struct disk_thread *thread)
{
    const struct disk_settings *settings = thread->resources->settings;
    if (!settings_may_fill(settings))
        return false;
    /* A clone shares its limit with others, so it can run out whatever its own. */
    return settings->base || disk_memory(thread->disk) < disk_memory_to_compress(disk_size(thread->disk));
}

bool disk_thread_is_failing(const struct disk_thread *thread)
{
    struct disk_stats stats;
    disk_thread_get_stats(thread, &stats);
    bool is_failing = stats.journal.error || disk_thread_trouble(thread).error;
    for (unsigned i = 0; i < stats.store_count; i++)
        is_failing |= stats.stores[i].error != 0;
    return is_failing;
}

struct loader_status disk_thread_loading(const struct disk_thread *thread)
{
    return loader_get_status(thread->loader);
}
