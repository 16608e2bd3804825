/*
 * Logs changes in the health of a disk's stores, from a thread of its own.
 *
 * The disk notes a change under its lock, and a write to standard error can block, so the two must be on different
 * threads. A store that keeps changing is logged only now and then, but its last state is always logged.
 */
#include "runtime/private.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Something that can fail, and work again. */
struct topic {
    const char *name;          /* NULL while the entry is free */
    const struct store *store; /* NULL if the topic is not a store */
    bool is_read_cache, is_write_log;
    int error, logged_error;
    int unlogged_failure; /* kept so that a failure is logged even if it has passed by then */
    struct log_limit limit;
};

struct health_log {
    const char *disk_name;
    pthread_t thread;
    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    bool is_stopping;
    struct topic topics[LAYOUT_MAX_MEMBERS + 4]; /* the members, marking them, the journal and the two tiers */
};

static int error_to_log(const struct topic *topic)
{
    return topic->unlogged_failure && !topic->logged_error ? topic->unlogged_failure : topic->error;
}

static uint64_t due_ns(const struct topic *topic)
{
    if (error_to_log(topic) == topic->logged_error)
        return NEVER_NS;
    return log_limit_due_ns(&topic->limit);
}

static void write_line(const char *disk_name, const struct topic *topic, int error)
{
    const char *name = topic->name;
    const struct store *store = topic->store;
    struct store_trouble trouble = store ? lazy_store_trouble(store) : (struct store_trouble){0};
    if (!error)
        log_event(disk_name, "%s works again", name);
    else if (topic->is_read_cache)
        log_warning(disk_name, "the read cache %s is failing: %s; nothing is lost, and the disk does without it", name,
                    store_error_text(error));
    else if (topic->is_write_log)
        log_warning(disk_name,
                    "the write log %s has failed: %s; nothing is lost, and the disk writes out from memory and goes on "
                    "without it until its next start",
                    name, store_error_text(error));
    else if (trouble.error)
        log_warning(disk_name, "%s; the disk keeps its data in memory and tries again", trouble.failure.text);
    else if (store && store_is_deleted(store))
        log_warning(disk_name, "%s: %s; the disk refuses flushes until it is stopped by force", name,
                    store_error_text(STORE_DELETED));
    else if (store && store_permanent_error(store))
        log_warning(disk_name,
                    "%s has failed for good: %s; the disk keeps its data in memory until it is stopped by force", name,
                    store_error_text(store_permanent_error(store)));
    else
        log_warning(disk_name, "%s is failing: %s; the disk keeps its data in memory and tries again", name,
                    store_error_text(error));
}

/* The thread can be cancelled only while it writes, and holds no lock then. */
static void log_topic(struct health_log *log, struct topic *topic, uint64_t now_ns)
{
    int error = topic->logged_error = error_to_log(topic);
    topic->unlogged_failure = 0;
    log_limit_count(&topic->limit, now_ns);
    pthread_mutex_unlock(&log->lock);
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    write_line(log->disk_name, topic, error);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    pthread_mutex_lock(&log->lock);
}

static void *run_health_log(void *argument)
{
    struct health_log *log = argument;
    pthread_setname_np(pthread_self(), "weir-health");
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    pthread_mutex_lock(&log->lock);
    for (;;) {
        struct topic *first = log->topics;
        for (size_t i = 1; i < COUNT_OF(log->topics); i++)
            if (due_ns(&log->topics[i]) < due_ns(first))
                first = &log->topics[i];
        uint64_t now_ns = clock_now_ns(), next_ns = due_ns(first);
        const struct timespec next = clock_timespec_of(next_ns);
        if (next_ns <= now_ns)
            log_topic(log, first, now_ns);
        else if (log->is_stopping)
            break;
        else
            pthread_cond_clockwait(&log->changed, &log->lock, CLOCK_MONOTONIC, &next);
    }
    pthread_mutex_unlock(&log->lock);
    return NULL;
}

int health_log_start(const char *disk_name, struct health_log **result)
{
    struct health_log *log = malloc(sizeof *log);
    if (!log)
        return -ENOMEM;
    *log = (struct health_log){
        .disk_name = disk_name,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    int code = pthread_create(&log->thread, NULL, run_health_log, log);
    if (code)
        free(log);
    else
        *result = log;
    return -code;
}

/* Finds the topic of that name, or takes a free entry for it. What it is about never changes afterwards. */
static struct topic *find_topic(struct health_log *log, struct topic wanted)
{
    struct topic *topic = log->topics;
    while (topic->name && strcmp(topic->name, wanted.name) != 0) {
        topic++;
        ASSERT(topic < log->topics + COUNT_OF(log->topics));
    }
    if (!topic->name)
        *topic = wanted;
    return topic;
}

static void note(struct health_log *log, struct topic wanted, int error)
{
    ASSERT(wanted.name || wanted.store);
    if (!log)
        return;
    pthread_mutex_lock(&log->lock);
    /* Once the log has stopped, the stores may be closed, and the names of the topics freed. */
    if (!log->is_stopping) {
        wanted.name = wanted.store ? wanted.store->name : wanted.name;
        struct topic *topic = find_topic(log, wanted);
        topic->error = error;
        if (error)
            topic->unlogged_failure = error;
        pthread_cond_signal(&log->changed);
    }
    pthread_mutex_unlock(&log->lock);
}

void health_log_note(struct health_log *log, const char *topic_name, int error)
{
    note(log, (struct topic){.name = topic_name}, error);
}

void health_log_note_store(struct health_log *log, const struct store *store, int error)
{
    note(log, (struct topic){.store = store}, error);
}

void health_log_note_read_cache(struct health_log *log, const char *name, int error)
{
    note(log, (struct topic){.name = name, .is_read_cache = true}, error);
}

void health_log_note_write_log(struct health_log *log, const char *name, int error)
{
    note(log, (struct topic){.name = name, .is_write_log = true}, error);
}

void health_log_stop(struct health_log *log)
{
    if (!log)
        return;
    pthread_mutex_lock(&log->lock);
    bool was_stopped = log->is_stopping;
    log->is_stopping = true;
    pthread_cond_signal(&log->changed);
    pthread_mutex_unlock(&log->lock);
    if (was_stopped)
        return;

    /* If nobody reads standard error, the thread may be blocked in a write for ever. */
    const struct timespec deadline = clock_join_deadline(SECOND_NS);
    if (pthread_timedjoin_np(log->thread, NULL, &deadline) != 0) {
        pthread_cancel(log->thread);
        pthread_join(log->thread, NULL);
    }
}

void health_log_free(struct health_log *log)
{
    health_log_stop(log);
    free(log);
}
