#include "runtime/health_log.h"

#include "base/base.h"

/* A store may have this many changes told at once, and after that one in each period. */
enum { BURST = 6 };
#define PERIOD_NS (10 * SECOND_NS)

static int news_of(const struct health_log_topic *topic)
{
    return topic->untold_failure && !topic->told_error ? topic->untold_failure : topic->error;
}

static uint64_t due_ns(const struct health_log_topic *topic)
{
    if (news_of(topic) == topic->told_error)
        return NEVER_NS;
    return topic->paid_until_ns - MIN(topic->paid_until_ns, (BURST - 1) * PERIOD_NS);
}

static void tell(struct health_log *health_log, struct health_log_topic *topic, uint64_t now_ns)
{
    int error = topic->told_error = news_of(topic);
    topic->untold_failure = 0;
    topic->paid_until_ns = MAX(topic->paid_until_ns, now_ns) + PERIOD_NS;
    pthread_mutex_unlock(&health_log->lock);
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    health_log->tell(health_log->disk_name, topic->store, error);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    pthread_mutex_lock(&health_log->lock);
}

static void *run_health_log(void *argument)
{
    struct health_log *health_log = argument;
    pthread_setname_np(pthread_self(), "weir-health");
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    pthread_mutex_lock(&health_log->lock);
    for (;;) {
        struct health_log_topic *first = health_log->topics;
        for (size_t i = 1; i < COUNT_OF(health_log->topics); i++)
            if (due_ns(&health_log->topics[i]) < due_ns(first))
                first = &health_log->topics[i];
        uint64_t now_ns = clock_now_ns(), next_ns = due_ns(first);
        const struct timespec next = clock_timespec_of(next_ns);
        if (next_ns <= now_ns)
            tell(health_log, first, now_ns);
        else if (health_log->stopping)
            break;
        else
            pthread_cond_clockwait(&health_log->changed, &health_log->lock, CLOCK_MONOTONIC, &next);
    }
    pthread_mutex_unlock(&health_log->lock);
    return NULL;
}

int health_log_start(struct health_log *health_log, const char *disk_name, health_callback *callback)
{
    *health_log = (struct health_log){
        .disk_name = disk_name,
        .tell = callback,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    int code = callback ? pthread_create(&health_log->thread, NULL, run_health_log, health_log) : 0;
    health_log->running = callback && !code;
    return -code;
}

void health_log_note(struct health_log *health_log, const struct store *store, int error)
{
    pthread_mutex_lock(&health_log->lock);
    struct health_log_topic *topic = health_log->topics;
    while (topic->store && topic->store != store)
        topic++;
    if (!topic->store)
        topic->store = store;
    topic->error = error;
    if (error)
        topic->untold_failure = error;
    pthread_cond_signal(&health_log->changed);
    pthread_mutex_unlock(&health_log->lock);
}

void health_log_stop(struct health_log *health_log)
{
    if (!health_log->running)
        return;
    health_log->running = false;
    pthread_mutex_lock(&health_log->lock);
    health_log->stopping = true;
    pthread_cond_signal(&health_log->changed);
    pthread_mutex_unlock(&health_log->lock);

    const struct timespec deadline = clock_join_deadline(SECOND_NS);
    if (pthread_timedjoin_np(health_log->thread, NULL, &deadline) != 0) {
        pthread_cancel(health_log->thread);
        pthread_join(health_log->thread, NULL);
    }
}
