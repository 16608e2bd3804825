/*
 * The memory that the disks of one server share. Safe to use from any thread.
 *
 * Disks take frames as they need them. When none is left, a cache that holds more than an even share gives some back
 * to one that holds less. A memory disk cannot wait for that, so memory disks and caches should not share a budget.
 */
#pragma once

#include "core/cache/interface.h"

#include <sys/queue.h>

/* One disk's part. Its owner sets the first three fields, may read `granted`, and calls from one thread at a time. */
struct account {
    uint32_t most_frames;
    void (*wake)(void *context); /* memory is wanted back, or has come back */
    void *context;

    uint32_t granted;
    struct budget *budget;
    uint64_t hungry_until_ns, drain_bytes_per_second;
    bool is_dirty;
    LIST_ENTRY(account) link;
};

/* Grants the floor, or the frames that the disk already holds if those are more. */
void budget_join(struct budget *budget, struct account *account, uint32_t held_frames);
void budget_leave(struct account *account);

/* Raises `granted` by up to `frames`, and says whether it rose at all. */
bool budget_take(struct account *account, uint32_t frames, uint64_t now_ns);

/* Lowers `granted` to `frames`, or to the floor. */
void budget_keep(struct account *account, uint32_t frames);

struct allowance budget_review(struct account *account, bool is_dirty, uint64_t drain_bytes_per_second,
                               uint64_t now_ns);
