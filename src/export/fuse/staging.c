/* The allocator of the memory in which FUSE requests are received and parked. */
#include "export/fuse/staging.h"

#include "base/base.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

int staging_init(struct staging *staging, size_t bytes)
{
    *staging = (struct staging){.bytes = bytes, .lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&staging->claims);
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return -errno;
    staging->base = base;
    /* A fork would make the pages read-only until their next fault. */
    return madvise(base, bytes, MADV_DONTFORK) < 0 ? -errno : 0;
}

void staging_destroy(struct staging *staging)
{
    if (staging->base)
        munmap(staging->base, staging->bytes);
}

static void map_up_to(struct staging *staging, size_t end)
{
    if (end <= staging->mapped_bytes)
        return;
    char *start = staging->base + staging->mapped_bytes;
    memset(start, 0, end - staging->mapped_bytes);
    (void)mlock(start, end - staging->mapped_bytes); /* where the limit allows */
    staging->mapped_bytes = end;
}

struct staging_claim *staging_claim(struct staging *staging, size_t bytes)
{
    bytes = round_up(bytes, STAGING_PAGE_BYTES);
    pthread_mutex_lock(&staging->lock);
    size_t start = 0;
    struct staging_claim *next = TAILQ_FIRST(&staging->claims);
    for (; next && (size_t)((char *)next - staging->base) - start < bytes; next = TAILQ_NEXT(next, link))
        start = (size_t)((char *)next - staging->base) + next->bytes;

    struct staging_claim *claim = NULL;
    if (staging->bytes - start >= bytes) {
        map_up_to(staging, start + bytes);
        claim = (void *)(staging->base + start);
        claim->bytes = bytes;
        if (next)
            TAILQ_INSERT_BEFORE(next, claim, link);
        else
            TAILQ_INSERT_TAIL(&staging->claims, claim, link);
    }
    pthread_mutex_unlock(&staging->lock);
    return claim;
}

void staging_shrink(struct staging *staging, struct staging_claim *claim, size_t bytes)
{
    pthread_mutex_lock(&staging->lock);
    ASSERT(bytes <= claim->bytes);
    claim->bytes = round_up(bytes, STAGING_PAGE_BYTES);
    pthread_mutex_unlock(&staging->lock);
}

void staging_release(struct staging *staging, struct staging_claim *claim)
{
    pthread_mutex_lock(&staging->lock);
    TAILQ_REMOVE(&staging->claims, claim, link);
    pthread_mutex_unlock(&staging->lock);
}
