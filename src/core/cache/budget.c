/*
 * Shares one amount of memory among the disks of a pool. Each disk has a *floor* that nobody can take from it, and an
 * *even share* that it can always get back. A disk is *short* if it was refused frames lately and has less than that.
 */
#include "core/cache/state.h"

#include <pthread.h>
#include <stdlib.h>

enum { MIN_FLOOR_FRAMES = 16 };

/* A disk that was refused frames counts as short for this long. */
#define STARVED_NS SECOND_NS

struct budget {
    pthread_mutex_t lock;
    uint64_t total_frames;
    int64_t free_frames; /* granted to nobody, and in no floor; negative while disks hold too much */
    uint32_t floor_frames, even_frames;
    unsigned disk_count;
    LIST_HEAD(, account) accounts;
};

/* A disk that has no account yet, or no longer has one, is charged its floor. */
static void divide(struct budget *budget, uint64_t bytes)
{
    budget->total_frames = divide_up(bytes, FRAME_BYTES);
    budget->even_frames = (uint32_t)(budget->total_frames / MAX(budget->disk_count, 1));
    budget->floor_frames = MIN(budget->even_frames, MAX(MIN_FLOOR_FRAMES, budget->even_frames / 8));
    budget->free_frames = (int64_t)(budget->total_frames - (uint64_t)budget->floor_frames * budget->disk_count);
    const struct account *account;
    LIST_FOREACH (account, &budget->accounts, link)
        budget->free_frames += (int64_t)budget->floor_frames - account->granted;
}

struct budget *budget_create(uint64_t bytes, unsigned disk_count)
{
    ASSERT(disk_count);
    struct budget *budget = calloc(1, sizeof *budget);
    if (!budget)
        return NULL;
    pthread_mutex_init(&budget->lock, NULL);
    budget->disk_count = disk_count;
    divide(budget, bytes);
    return budget;
}

void budget_resize(struct budget *budget, uint64_t bytes)
{
    pthread_mutex_lock(&budget->lock);
    divide(budget, bytes);
    struct account *account;
    LIST_FOREACH (account, &budget->accounts, link)
        account->wake(account->context);
    pthread_mutex_unlock(&budget->lock);
}

void budget_destroy(struct budget *budget)
{
    if (budget)
        pthread_mutex_destroy(&budget->lock);
    free(budget);
}

static void change_disk_count(struct budget *budget, int change)
{
    pthread_mutex_lock(&budget->lock);
    ASSERT(change > 0 || budget->disk_count);
    budget->free_frames -= (int64_t)change * budget->floor_frames;
    budget->disk_count += (unsigned)change;
    if (budget->disk_count)
        budget->even_frames = (uint32_t)(budget->total_frames / budget->disk_count);
    struct account *account;
    LIST_FOREACH (account, &budget->accounts, link)
        account->wake(account->context);
    pthread_mutex_unlock(&budget->lock);
}

void budget_forget_disk(struct budget *budget)
{
    change_disk_count(budget, -1);
}

void budget_expect_disk(struct budget *budget)
{
    change_disk_count(budget, 1);
}

static void grant(struct account *account, uint32_t frames)
{
    account->budget->free_frames -= (int64_t)frames - account->granted;
    account->granted = frames;
}

static uint32_t floor_of(const struct account *account)
{
    return MIN(account->budget->floor_frames, account->most_frames);
}

static bool is_short(const struct account *account, uint64_t now_ns)
{
    return account->starved_until_ns > now_ns && account->granted < account->budget->even_frames;
}

void budget_join(struct budget *budget, struct account *account, uint32_t held_frames)
{
    pthread_mutex_lock(&budget->lock);
    account->budget = budget;
    account->granted = budget->floor_frames;
    grant(account, MAX(floor_of(account), held_frames));
    LIST_INSERT_HEAD(&budget->accounts, account, link);
    pthread_mutex_unlock(&budget->lock);
}

void budget_set_most(struct account *account, uint32_t most_frames)
{
    struct budget *budget = account->budget;
    if (!budget)
        return;
    pthread_mutex_lock(&budget->lock);
    account->most_frames = most_frames;
    grant(account, MAX(floor_of(account), account->granted));
    pthread_mutex_unlock(&budget->lock);
}

void budget_leave(struct account *account)
{
    struct budget *budget = account->budget;
    if (!budget)
        return;
    pthread_mutex_lock(&budget->lock);
    grant(account, budget->floor_frames);
    LIST_REMOVE(account, link);
    account->budget = NULL;
    pthread_mutex_unlock(&budget->lock);
}

/* What the account may take now: a disk beyond its even share leaves what is free to any that is short. */
static uint32_t available_to(const struct account *account, uint64_t now_ns)
{
    const struct budget *budget = account->budget;
    uint32_t most = account->most_frames;
    const struct account *other;
    LIST_FOREACH (other, &budget->accounts, link)
        if (other != account && is_short(other, now_ns))
            most = MIN(most, budget->even_frames);
    if (most <= account->granted || budget->free_frames <= 0)
        return 0;
    return (uint32_t)MIN(most - account->granted, budget->free_frames);
}

bool budget_take(struct account *account, uint32_t frames, uint64_t now_ns)
{
    if (account->granted >= account->most_frames)
        return false;
    struct budget *budget = account->budget;
    pthread_mutex_lock(&budget->lock);
    frames = MIN(frames, available_to(account, now_ns));
    grant(account, account->granted + frames);
    if (!frames && account->starved_until_ns < now_ns + STARVED_NS / 2) {
        account->starved_until_ns = now_ns + STARVED_NS;
        struct account *other;
        LIST_FOREACH (other, &budget->accounts, link)
            if (is_short(account, now_ns) && other->granted > budget->even_frames)
                other->wake(other->context);
    }
    pthread_mutex_unlock(&budget->lock);
    return frames;
}

void budget_overdraw(struct account *account, uint32_t frames)
{
    pthread_mutex_lock(&account->budget->lock);
    grant(account, MAX(frames, account->granted));
    pthread_mutex_unlock(&account->budget->lock);
}

void budget_keep(struct account *account, uint32_t frames)
{
    if (frames >= account->granted)
        return;
    struct budget *budget = account->budget;
    pthread_mutex_lock(&budget->lock);
    uint32_t before = account->granted;
    grant(account, (uint32_t)clamp(floor_of(account), frames, before));
    struct account *other;
    LIST_FOREACH (other, &budget->accounts, link)
        if (other != account && other->starved_until_ns && account->granted < before)
            other->wake(other->context);
    pthread_mutex_unlock(&budget->lock);
}

struct allowance budget_review(struct account *account, bool is_dirty, uint64_t drain_bytes_per_second, uint64_t now_ns)
{
    struct budget *budget = account->budget;
    pthread_mutex_lock(&budget->lock);
    account->is_dirty = is_dirty;
    account->drain_bytes_per_second = MAX(1, drain_bytes_per_second);
    if (account->starved_until_ns <= now_ns)
        account->starved_until_ns = 0;

    /* `lacking` is what the short disks need to come up to their even shares, less what is free. */
    double all_rates = 0;
    int64_t lacking = -budget->free_frames;
    const struct account *other;
    LIST_FOREACH (other, &budget->accounts, link) {
        if (other == account || other->is_dirty)
            all_rates += (double)other->drain_bytes_per_second;
        if (other != account && is_short(other, now_ns))
            lacking += MIN(budget->even_frames, other->most_frames) - (int64_t)other->granted;
    }
    uint32_t excess = account->granted - MIN(account->granted, budget->even_frames);
    uint32_t keep = MIN(account->granted - (uint32_t)MIN(excess, MAX(0, lacking)), account->most_frames);
    double share = (double)budget->total_frames * (double)account->drain_bytes_per_second / all_rates;
    struct allowance allowance = {
        .keep_frames = keep,
        .available_frames = keep + available_to(account, now_ns),
        .share_frames = (uint32_t)clamp((uint64_t)(share + 0.5), floor_of(account), account->most_frames),
    };
    pthread_mutex_unlock(&budget->lock);
    return allowance;
}
