/* The slots of writers that copy without the disk's lock, and the steps of a claim. writers.h has the rules. */
#include "core/disk/writers.h"

#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A slot is held for microseconds, so spinning a little beats sleeping. */
enum { LOOKS_BEFORE_SLEEP = 100 };

void writers_init(struct writers *writers, struct cache *cache, struct disk_host *host)
{
    *writers = (struct writers){.cache = cache, .host = host};
}

void writers_close(struct writers *writers)
{
    for (unsigned slot = 0; slot < WRITER_SLOTS; slot++)
        free(writers->slots[slot].guesses);
}

static uint64_t bit_of(const struct writers *writers, const struct writer_slot *slot)
{
    return UINT64_C(1) << (slot - writers->slots);
}

static bool try_slot(struct writer_slot *slot)
{
    return !atomic_exchange_explicit(&slot->is_held, 1, memory_order_acquire);
}

/*
 * A mutex would be freed by an atomic exchange, which waits until the whole copy has reached memory. This plain store
 * lets the thread's next write begin meanwhile. Its price is that the load can overtake it and miss a new sleeper.
 */
static void free_slot(struct writer_slot *slot)
{
    atomic_store_explicit(&slot->is_held, 0, memory_order_release);
    if (atomic_load_explicit(&slot->has_sleeper, memory_order_relaxed))
        syscall(SYS_futex, &slot->is_held, FUTEX_WAKE_PRIVATE, 1);
}

static bool spin_for_slot(struct writer_slot *slot)
{
    for (int looks = 0; looks < LOOKS_BEFORE_SLEEP; looks++) {
        if (!atomic_load_explicit(&slot->is_held, memory_order_relaxed) && try_slot(slot))
            return true;
        spin_pause();
    }
    return false;
}

/*
 * Only the holder of the disk's lock waits, so a slot has at most one sleeper. If free_slot misses it, that store
 * nearly always arrives during the second spin. The timeout covers the rest.
 */
static void lock_slot(struct writers *writers, struct writer_slot *slot)
{
    if (writers->host->before_writer_wait)
        writers->host->before_writer_wait(writers->host, (unsigned)(slot - writers->slots));
    if (spin_for_slot(slot))
        return;
    atomic_store(&slot->has_sleeper, 1);
    while (!spin_for_slot(slot))
        syscall(SYS_futex, &slot->is_held, FUTEX_WAIT_PRIVATE, 1, &(struct timespec){.tv_nsec = MILLISECOND_NS});
    atomic_store_explicit(&slot->has_sleeper, 0, memory_order_relaxed);
}

/* A writer that takes one of these slots afterwards finds that it is no longer admitted. */
static void await_slots(struct writers *writers, uint64_t slots)
{
    if (atomic_load_explicit(&writers->admitted, memory_order_relaxed))
        atomic_store_explicit(&writers->admitted, 0, memory_order_relaxed);
    for (uint64_t rest = slots; rest; rest &= rest - 1) {
        struct writer_slot *slot = &writers->slots[__builtin_ctzll(rest)];
        lock_slot(writers, slot);
        writers->written_bytes += slot->written_bytes;
        slot->written_bytes = 0;
        free_slot(slot);
    }
    writers->in_use &= ~slots;
}

void writers_shut_out(struct writers *writers)
{
    await_slots(writers, atomic_load_explicit(&writers->admitted, memory_order_relaxed));
}

void writers_await(struct writers *writers)
{
    if (writers->in_use)
        await_slots(writers, writers->in_use);
}

static struct writer_slot *take_slot(struct writers *writers, unsigned preferred_slot)
{
    for (unsigned tries = 0; tries < WRITER_SLOTS; tries++) {
        struct writer_slot *slot = &writers->slots[(preferred_slot + tries) % WRITER_SLOTS];
        if (try_slot(slot))
            return slot;
    }
    lock_slot(writers, &writers->slots[preferred_slot]);
    return &writers->slots[preferred_slot];
}

void writers_assign(struct writers *writers, struct claim *claim, unsigned preferred_slot)
{
    struct writer_slot *slot = claim->slot = take_slot(writers, preferred_slot);
    writers->in_use |= bit_of(writers, slot);
    if (slot->next_version == slot->end_version) {
        slot->next_version = cache_take_versions(writers->cache, WRITER_STOCK_VERSIONS);
        slot->end_version = slot->next_version + (uint64_t)WRITER_STOCK_VERSIONS * VERSION_STEP;
    }
}

void writers_admit(struct writers *writers, const struct claim *claim)
{
    if (!claim->slot->guesses)
        claim->slot->guesses = calloc(1, sizeof *claim->slot->guesses);
    if (!claim->slot->guesses)
        return;
    /* Release: all that was changed while the slot was shut out comes before the overwrites in it. */
    atomic_fetch_or_explicit(&writers->admitted, bit_of(writers, claim->slot), memory_order_release);
}

static bool is_admitted(const struct writers *writers, const struct writer_slot *slot)
{
    return atomic_load_explicit(&writers->admitted, memory_order_acquire) & bit_of(writers, slot);
}

bool writers_enter(struct writers *writers, struct claim *claim, unsigned slot_number,
                   const struct disk_request *request)
{
    struct writer_slot *slot = &writers->slots[slot_number];
    if (!is_admitted(writers, slot))
        return false;
    /* Taking the slot waits for this thread's last copy to reach memory. These fetches go on during that wait. */
    uint64_t done_bytes = request->progress.done_bytes;
    cache_expect_write(writers->cache, slot->guesses, request->offset + done_bytes, request->length - done_bytes);
    if (!try_slot(slot))
        return false;
    /* The first look only saved work. This one counts, because whoever shuts the slot out from now on waits for it. */
    if (is_admitted(writers, slot) && slot->next_version != slot->end_version)
        claim->slot = slot;
    else
        free_slot(slot);
    return claim->slot;
}

/* One copy of adjacent frames is half as quick again as a copy of each. */
void claim_add(struct claim *claim, struct cache_run part)
{
    struct cache_run *last = claim->run_count ? &claim->runs[claim->run_count - 1] : NULL;
    if (last && last->at + last->length == part.at && last->bytes + last->length == part.bytes) {
        last->length += part.length;
        return;
    }
    ASSERT(claim->run_count < CLAIM_PAGES);
    claim->runs[claim->run_count++] = part;
}

bool claim_advance(struct writers *writers, struct claim *claim)
{
    struct writer_slot *slot = claim->slot;
    if (!slot)
        return false;
    if (claim->copied_runs < claim->run_count) {
        cache_copy_run(writers->cache, claim->runs[claim->copied_runs++]);
        return true;
    }
    for (uint32_t run = 0; run < claim->run_count; run++)
        cache_commit_run(writers->cache, claim->runs[run], slot->next_version);
    if (claim->run_count)
        slot->next_version += VERSION_STEP;
    claim->slot = NULL;
    free_slot(slot);
    return false;
}

void claim_finish(struct writers *writers, struct claim *claim)
{
    while (claim_advance(writers, claim))
        continue;
}
