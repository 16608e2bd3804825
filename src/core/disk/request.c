/* What every kind of request needs: the disk's lock, parking and ending, and reaching the request's bytes. */
#include "core/disk/state.h"

#include <string.h>

/* Free frames are kept this long in case they are wanted again, and so that one round gives many back. */
#define RELEASE_DELAY_NS (100 * MILLISECOND_NS)

void disk_lock_as_writer(struct disk *disk)
{
    pthread_mutex_lock(&disk->lock);
}

void disk_lock(struct disk *disk)
{
    disk_lock_as_writer(disk);
    writers_await(&disk->writers);
}

void disk_unlock(struct disk *disk)
{
    bool wakes = disk->wants_poll && !disk->poll_is_requested;
    if (wakes)
        disk->poll_is_requested = true;
    pthread_mutex_unlock(&disk->lock);
    if (wakes)
        disk->config.host->wake(disk->config.host);
}

void disk_age_hits(struct disk *disk, uint64_t now_ns)
{
    if (!hits_period_has_ended(&disk->hits, now_ns))
        return;
    disk_lock(disk);
    hits_settle(&disk->hits, now_ns);
    disk_unlock(disk);
}

void disk_release_soon(struct disk *disk, uint64_t now_ns)
{
    if (disk->release_ns != NEVER_NS)
        return;
    disk->release_ns = now_ns + RELEASE_DELAY_NS;
    disk->wants_poll = true;
}

enum step request_park(struct disk *disk, struct disk_request *request, enum wait wait)
{
    struct request_queue *queue = &disk->waiting[wait];
    /* A throttled writer keeps its place at the front until it has had a whole slice. */
    if (wait == WAIT_THROTTLE && request == disk->admitted)
        TAILQ_INSERT_HEAD(queue, request, progress.link);
    else
        TAILQ_INSERT_TAIL(queue, request, progress.link);
    /* Only the first throttled writer needs a poll, which sets the timer for all of them. */
    disk->wants_poll |= wait != WAIT_THROTTLE || TAILQ_FIRST(queue) == request;
    return STEP_PARKED;
}

enum step request_fail(struct disk_request *request, int error)
{
    request->error = error;
    return STEP_ENDED;
}

struct disk_request *request_pop(struct request_queue *queue)
{
    struct disk_request *request = TAILQ_FIRST(queue);
    if (request)
        TAILQ_REMOVE(queue, request, progress.link);
    return request;
}

/* Moves to the segment that holds this byte of the request, and returns what is left of it from there. */
static struct iovec seek(struct disk_request *request, uint64_t position)
{
    struct disk_progress *progress = &request->progress;
    while (position < progress->segment_start)
        progress->segment_start -= request->segments[--progress->segment].iov_len;
    while (position - progress->segment_start >= request->segments[progress->segment].iov_len)
        progress->segment_start += request->segments[progress->segment++].iov_len;
    struct iovec segment = request->segments[progress->segment];
    size_t within = position - progress->segment_start;
    return (struct iovec){(char *)segment.iov_base + within, segment.iov_len - within};
}

struct iovec request_rest_of_segment(struct disk_request *request)
{
    return seek(request, request->progress.done_bytes);
}

void *request_bytes(struct disk_request *request, uint32_t length)
{
    struct iovec rest = request_rest_of_segment(request);
    return rest.iov_len >= length ? rest.iov_base : NULL;
}

void request_gather(struct disk_request *request, void *to, uint32_t length)
{
    for (size_t at = 0; at < length;) {
        struct iovec rest = seek(request, request->progress.done_bytes + at);
        memcpy((char *)to + at, rest.iov_base, MIN(rest.iov_len, length - at));
        at += rest.iov_len;
    }
}

void request_scatter(struct disk_request *request, const void *from, uint32_t length)
{
    for (size_t at = 0; at < length;) {
        struct iovec rest = seek(request, request->progress.done_bytes + at);
        memcpy(rest.iov_base, (const char *)from + at, MIN(rest.iov_len, length - at));
        at += rest.iov_len;
    }
}

void request_end(struct disk *disk, struct disk_request *request, int error)
{
    if (snapshots_give_way(disk, request, error))
        return;
    if (request_latency_kind(request) != LATENCY_KINDS)
        latency_record_parked(&disk->latency, request_latency_kind(request), request->progress.began_ns,
                              disk_now_ns(disk));
    request->error = error;
    TAILQ_INSERT_TAIL(&disk->ended, request, progress.link);
}

void request_end_all(struct disk *disk, struct request_queue *queue, int error)
{
    for (struct disk_request *request; (request = request_pop(queue));)
        request_end(disk, request, error);
}
