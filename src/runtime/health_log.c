#include "runtime/health_log.h"

#include "base/base.h"

/* A store may have this many changes told at once, and after that one in each period. */
enum { BURST = 6 };
#define PERIOD_NS (10 * SECOND_NS)

static int news_of(const struct herald_topic *topic)
{
    return topic->untold_failure && !topic->told_error ? topic->untold_failure : topic->error;
}

static uint64_t due_ns(const struct herald_topic *topic)
{
    if (news_of(topic) == topic->told_error)
        return NEVER_NS;
    return topic->paid_until_ns - MIN(topic->paid_until_ns, (BURST - 1) * PERIOD_NS);
}

static void tell(struct herald *herald, struct herald_topic *topic, uint64_t now_ns)
{
    int error = topic->told_error = news_of(topic);
    topic->untold_failure = 0;
    topic->paid_until_ns = MAX(topic->paid_until_ns, now_ns) + PERIOD_NS;
    pthread_mutex_unlock(&herald->lock);
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    herald->tell(herald->disk_name, topic->store, error);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    pthread_mutex_lock(&herald->lock);
}

static void *run_herald(void *argument)
{
    struct herald *herald = argument;
    pthread_setname_np(pthread_self(), "weir-health");
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    pthread_mutex_lock(&herald->lock);
    for (;;) {
        struct herald_topic *first = herald->topics;
        for (size_t i = 1; i < COUNT_OF(herald->topics); i++)
            if (due_ns(&herald->topics[i]) < due_ns(first))
                first = &herald->topics[i];
        uint64_t now_ns = clock_now_ns(), next_ns = due_ns(first);
        const struct timespec next = clock_timespec_of(next_ns);
        if (next_ns <= now_ns)
            tell(herald, first, now_ns);
        else if (herald->stopping)
            break;
        else
            pthread_cond_clockwait(&herald->changed, &herald->lock, CLOCK_MONOTONIC, &next);
    }
    pthread_mutex_unlock(&herald->lock);
    return NULL;
}

int herald_start(struct herald *herald, const char *disk_name, health_callback *callback)
{
    *herald = (struct herald){
        .disk_name = disk_name,
        .tell = callback,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    int code = callback ? pthread_create(&herald->thread, NULL, run_herald, herald) : 0;
    herald->running = callback && !code;
    return -code;
}

void herald_note(struct herald *herald, const struct store *store, int error)
{
    pthread_mutex_lock(&herald->lock);
    struct herald_topic *topic = herald->topics;
    while (topic->store && topic->store != store)
        topic++;
    if (!topic->store)
        topic->store = store;
    topic->error = error;
    if (error)
        topic->untold_failure = error;
    pthread_cond_signal(&herald->changed);
    pthread_mutex_unlock(&herald->lock);
}

void herald_stop(struct herald *herald)
{
    if (!herald->running)
        return;
    herald->running = false;
    pthread_mutex_lock(&herald->lock);
    herald->stopping = true;
    pthread_cond_signal(&herald->changed);
    pthread_mutex_unlock(&herald->lock);

    const struct timespec deadline = clock_join_deadline(SECOND_NS);
    if (pthread_timedjoin_np(herald->thread, NULL, &deadline) != 0) {
        pthread_cancel(herald->thread);
        pthread_join(herald->thread, NULL);
    }
}
