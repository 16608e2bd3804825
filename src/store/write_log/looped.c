/* Runs the layer on an event loop and the real clock. */
#include "store/write_log/write_log.h"

static struct looped_write_log *looped_of(struct write_log_host *host)
{
    return CONTAINER_OF(host, struct looped_write_log, host);
}

static uint64_t host_now_ns(struct write_log_host *host)
{
    (void)host;
    return clock_now_ns();
}

static void host_wake(struct write_log_host *host)
{
    loop_post(looped_of(host)->loop, &looped_of(host)->poll_task);
}

static void host_health_changed(struct write_log_host *host, const struct store *member, int error)
{
    const struct write_log_description *description = looped_of(host)->description;
    description->health_changed(description->observer, member, error);
}

static void host_log_failed(struct write_log_host *host, int error)
{
    const struct write_log_description *description = looped_of(host)->description;
    description->log_failed(description->observer, description->source->options.text, error);
}

static int host_clear_marks(struct write_log_host *host)
{
    const struct write_log_description *description = looped_of(host)->description;
    return description->clear_marks(description->marks, description->observer);
}

static void poll_log(struct loop_task *task)
{
    struct looped_write_log *looped = CONTAINER_OF(task, struct looped_write_log, poll_task);
    loop_set_timer(looped->loop, &looped->poll_timer, write_log_poll(looped->log));
}

static void poll_is_due(struct loop_timer *timer)
{
    poll_log(&CONTAINER_OF(timer, struct looped_write_log, poll_timer)->poll_task);
}

static int open_layer(struct looped_write_log *looped, struct failure *failure)
{
    const struct write_log_description *description = looped->description;
    looped->host =
        (struct write_log_host){host_now_ns, host_wake, host_health_changed, host_log_failed, host_clear_marks};
    looped->poll_task.run = poll_log;
    looped->poll_timer.expired = poll_is_due;
    struct write_log_config config = {
        .host = &looped->host,
        .buffer_fd = description->buffer_fd,
        .name = description->source->options.text,
        .wired = description->wired,
        .tuning = description->tuning,
    };
    /* A fast store that has vanished since the start must not keep the disk from its members. */
    config.open_error = source_open(description->source, looped->loop, &config.log, failure);
    if (config.open_error)
        config.log = NULL;
    return write_log_open(&config, &looped->log, failure);
}

int looped_write_log_cover(struct looped_write_log *looped, unsigned member, struct store **store,
                           struct failure *failure)
{
    int error = looped->log ? 0 : open_layer(looped, failure);
    if (error)
        store_close(*store);
    else
        *store = write_log_attach(looped->log, member, *store);
    return error;
}

void looped_write_log_close(struct looped_write_log *looped)
{
    if (!looped->log)
        return;
    write_log_close(looped->log);
    looped->log = NULL;
    loop_cancel(looped->loop, &looped->poll_task);
    loop_set_timer(looped->loop, &looped->poll_timer, NEVER_NS);
}
