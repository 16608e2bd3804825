#include "core/arena/lease.h"

#include <unistd.h>

int lease_take(struct arena *header, int arena_fd, struct failure *failure)
{
    int error = arena_map_header(header, arena_fd, true, failure);
    if (error)
        return error;
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    int code = pthread_mutex_init(&header->header->lease, &kind);
    pthread_mutexattr_destroy(&kind);
    if (!code)
        code = pthread_mutex_trylock(&header->header->lease);
    return code ? fail(failure, code, "cannot mark the disk's memory as in use: %s", strerror(code)) : 0;
}

void lease_release(struct arena *header)
{
    if (header->header && lease_holder(header) == (uint32_t)gettid())
        pthread_mutex_unlock(&header->header->lease);
    arena_unmap(header);
}
