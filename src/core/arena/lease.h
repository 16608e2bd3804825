/*
 * How a reader in another process learns, with no system call, that the arena is no longer the disk.
 *
 * The keeper holds a robust mutex in the arena's header. Its futex word is the keeper's thread id until the keeper lets
 * go, or until the kernel marks it at the keeper's death, which it does before it releases any lock on a store.
 */
#pragma once

#include "core/arena/arena_inner.h"

#include <linux/futex.h>

/* The calling thread holds the lease, and `header` keeps the arena's header mapped, until lease_release. */
int lease_take(struct arena *header, int arena_fd, struct failure *failure);

/* In any other thread or process it only unmaps. `header` may be zeroed. */
void lease_release(struct arena *header);

/* Who holds it, or 0. */
static inline uint32_t lease_holder(const struct arena *arena)
{
    return (uint32_t)__atomic_load_n(&arena->header->lease.__data.__lock, __ATOMIC_RELAXED) & FUTEX_TID_MASK;
}
