/* The in-flight region, from which a new worker learns which requests are still unanswered. */
#include "export/vhost/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LOG_VERSION = 1, CACHE_LINE_BYTES = 64 };

/* Release keeps the writes in the order written, which is all that a successor needs. */
#define RECORD(place, value) atomic_store_explicit(&(place), value, memory_order_release)

static size_t log_bytes(uint16_t ring_size)
{
    return round_up(offsetof(struct vhost_log, heads) + ring_size * sizeof((struct vhost_log *)0)->heads[0],
                    CACHE_LINE_BYTES);
}

/* The logs, and then a cache line for the cache mode. */
static size_t region_bytes(const struct vhost_inflight_description *description)
{
    return description->queue_count * log_bytes(description->ring_size) + CACHE_LINE_BYTES;
}

static int check_shape(const struct vhost_inflight_description *description, struct failure *failure)
{
    if (description->queue_count > VHOST_MAX_QUEUES || description->ring_size > VHOST_MAX_RING_SIZE)
        return fail(failure, EINVAL, "it wants %u queues of %u entries; use at most %d of %d", description->queue_count,
                    description->ring_size, VHOST_MAX_QUEUES, VHOST_MAX_RING_SIZE);
    return 0;
}

int vhost_inflight_create(struct vhost_inflight_description *description, struct failure *failure)
{
    int error = check_shape(description, failure);
    if (error)
        return error;
    description->size = region_bytes(description);
    description->file_offset = 0;
    int fd = memfd_create("weir-inflight", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && ftruncate(fd, (off_t)description->size) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0)
        return fd;
    error = fail(failure, errno, "cannot make its in-flight region: %s", strerror(errno));
    if (fd >= 0)
        close(fd);
    return error;
}

int vhost_inflight_open(struct vhost_inflight *inflight, const struct vhost_inflight_description *description, int fd,
                        struct failure *failure)
{
    int error = check_shape(description, failure);
    if (error)
        return error;
    if (description->size < region_bytes(description) || description->file_offset % CACHE_LINE_BYTES)
        return fail(failure, EINVAL, "its in-flight region was not made by Weir; restart the guest");
    vhost_mapping_close(&inflight->mapping);
    inflight->queue_count = description->queue_count;
    inflight->ring_size = description->ring_size;
    return vhost_mapping_open(&inflight->mapping, fd, description->file_offset, region_bytes(description), failure);
}

struct vhost_log *vhost_inflight_log(const struct vhost_inflight *inflight, unsigned queue, uint16_t ring_size)
{
    if (!inflight->mapping.bytes || queue >= inflight->queue_count || ring_size > inflight->ring_size)
        return NULL;
    return (void *)(inflight->mapping.bytes + queue * log_bytes(inflight->ring_size));
}

_Atomic uint8_t *vhost_inflight_cache_mode(const struct vhost_inflight *inflight)
{
    if (!inflight->mapping.bytes)
        return NULL;
    return (void *)(inflight->mapping.bytes + inflight->queue_count * log_bytes(inflight->ring_size));
}

static int compare_orders(const void *left, const void *right)
{
    const struct vhost_taken *a = left, *b = right;
    return (a->order > b->order) - (a->order < b->order);
}

int vhost_log_recover(struct vhost_log *log, uint16_t ring_size, uint16_t used_index, struct vhost_taken *unanswered)
{
    if (log->version != LOG_VERSION) {
        log->size = ring_size;
        RECORD(log->used_index, used_index);
        RECORD(log->version, LOG_VERSION);
        return 0;
    }
    vhost_log_settle(log, ring_size, used_index);
    size_t count = 0;
    for (uint16_t head = 0; head < ring_size; head++)
        if (log->heads[head].taken)
            unanswered[count++] = (struct vhost_taken){log->heads[head].order, head};
    qsort(unanswered, count, sizeof *unanswered, compare_orders);
    return (int)count;
}

void vhost_log_take(struct vhost_log *log, uint16_t head, uint64_t order)
{
    RECORD(log->heads[head].order, order);
    RECORD(log->heads[head].taken, 1);
}

void vhost_log_answer(struct vhost_log *log, uint16_t head)
{
    RECORD(log->heads[head].next, log->last_answered);
    RECORD(log->last_answered, head);
}

void vhost_log_settle(struct vhost_log *log, uint16_t ring_size, uint16_t used_index)
{
    uint16_t published = (uint16_t)(used_index - log->used_index), head = log->last_answered;
    for (uint16_t done = 0; done < published && done < ring_size && head < ring_size; done++) {
        RECORD(log->heads[head].taken, 0);
        head = log->heads[head].next;
    }
    RECORD(log->used_index, used_index);
}
