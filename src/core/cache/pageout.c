/* The page-out queues, the ghosts, and the scan for a frame to evict. pageout.h has the picture. */
#include "core/cache/pageout.h"

#include <stdlib.h>

enum {
    /* The inactive queue is kept at this share of the frames. It is where a page proves that it is used again. */
    INACTIVE_PERCENT = 20,
    S3_FIFO_INACTIVE_PERCENT = 10,

    /* After this many frames a scan stops sparing the used ones, so that a miss stays quick when all are in use. */
    SPARING_STEPS = 256,
    /* After this many, which takes some tens of microseconds, it gives the lock up. */
    MAX_STEPS = 1024,
    /* How many frames a second pass sends to the laundry. */
    SECOND_PASS_FRAMES = 32,
};

struct ghost {
    uint16_t *slot;
    uint16_t fingerprint; /* never 0 */
};

static struct ghost ghosts_locate(const struct ghosts *ghosts, uint64_t page)
{
    uint64_t hash = page * UINT64_C(0x9e3779b97f4a7c15);
    hash = (hash ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    return (struct ghost){&ghosts->slots[(hash >> 32) * ghosts->slot_count >> 32], (uint16_t)(hash >> 16 | 1)};
}

static void ghosts_add(struct ghosts *ghosts, uint64_t page, uint32_t cached_frames)
{
    /* Resizing the table loses nearly every ghost, so it follows only large changes in the cache's size. */
    if (cached_frames < ghosts->slot_count - ghosts->slot_count / 4 ||
        cached_frames > ghosts->slot_count + ghosts->slot_count / 4)
        ghosts->slot_count = cached_frames;
    struct ghost ghost = ghosts_locate(ghosts, page);
    *ghost.slot = ghost.fingerprint;
}

/* Whether the page was a ghost. It no longer is. */
static bool ghosts_take(struct ghosts *ghosts, uint64_t page)
{
    if (!ghosts->slot_count)
        return false;
    struct ghost ghost = ghosts_locate(ghosts, page);
    if (*ghost.slot != ghost.fingerprint)
        return false;
    *ghost.slot = 0;
    return true;
}

bool pageout_open(struct pageout *pageout, enum pageout_policy policy, struct frame_use *uses, uint32_t most_frames)
{
    *pageout = (struct pageout){.policy = policy, .uses = uses};
    for (int queue = 0; queue < QUEUE_KINDS; queue++)
        pageout->queues[queue] = (struct frame_list){uses, PAGEOUT_CHAIN, NO_FRAME, NO_FRAME, 0};
    pageout->ghosts.slots = calloc(most_frames, sizeof *pageout->ghosts.slots);
    return pageout->ghosts.slots;
}

void pageout_close(struct pageout *pageout)
{
    free(pageout->ghosts.slots);
}

static struct frame_list *list_of(struct pageout *pageout, enum pageout_queue queue)
{
    return &pageout->queues[queue == QUEUE_LAPPED ? QUEUE_INACTIVE : queue];
}

static uint32_t count_frames(const struct pageout *pageout)
{
    uint32_t all = 0;
    for (int queue = 0; queue < QUEUE_KINDS; queue++)
        all += pageout->queues[queue].count;
    return all;
}

static void enqueue(struct pageout *pageout, uint32_t frame, enum pageout_queue queue, uint32_t before)
{
    pageout->uses[frame].queue = (uint8_t)queue;
    frame_list_insert(list_of(pageout, queue), frame, before);
}

static void move(struct pageout *pageout, uint32_t frame, enum pageout_queue queue)
{
    pageout_remove(pageout, frame);
    enqueue(pageout, frame, queue, NO_FRAME);
}

static uint8_t references_of(const struct frame_use *use)
{
    return atomic_load_explicit(&use->references, memory_order_relaxed);
}

static void set_references(struct frame_use *use, int references)
{
    atomic_store_explicit(&use->references, (uint8_t)references, memory_order_relaxed);
}

void pageout_add(struct pageout *pageout, uint32_t frame, uint64_t page)
{
    enqueue(pageout, frame, ghosts_take(&pageout->ghosts, page) ? QUEUE_ACTIVE : QUEUE_INACTIVE, NO_FRAME);
}

void pageout_remove(struct pageout *pageout, uint32_t frame)
{
    struct frame_use *use = &pageout->uses[frame];
    if (use->queue)
        frame_list_remove(list_of(pageout, use->queue), frame);
    use->queue = QUEUE_NONE;
}

void pageout_replace(struct pageout *pageout, uint32_t original, uint32_t copy)
{
    const struct frame_use *use = &pageout->uses[original];
    set_references(&pageout->uses[copy], references_of(use));
    if (use->queue)
        enqueue(pageout, copy, use->queue, original);
    pageout_remove(pageout, original);
}

void pageout_cleaned(struct pageout *pageout, uint32_t frame)
{
    if (pageout->uses[frame].queue < QUEUE_SKIPPED)
        return;
    pageout_remove(pageout, frame);
    enqueue(pageout, frame, QUEUE_INACTIVE, pageout->queues[QUEUE_INACTIVE].first);
}

void pageout_redirtied(struct pageout *pageout, uint32_t frame)
{
    if (pageout->uses[frame].queue == QUEUE_WASHING)
        move(pageout, frame, QUEUE_INACTIVE);
}

void pageout_launder(struct pageout *pageout, uint32_t frame)
{
    if (pageout->uses[frame].queue < QUEUE_LAUNDRY)
        move(pageout, frame, QUEUE_LAUNDRY);
}

void pageout_promote(struct pageout *pageout, uint32_t frame)
{
    if (pageout->uses[frame].queue == QUEUE_INACTIVE && pageout->policy != PAGEOUT_LRU)
        move(pageout, frame, QUEUE_ACTIVE);
}

void pageout_renew(struct pageout *pageout, uint32_t frame)
{
    move(pageout, frame, QUEUE_INACTIVE);
}

void pageout_wash(struct pageout *pageout, uint32_t frame)
{
    move(pageout, frame, QUEUE_WASHING);
}

void pageout_evicting(struct pageout *pageout, uint32_t frame, uint64_t page)
{
    /* A page that was read ahead in vain has not been used once, so its next use is not a return. */
    if (pageout->policy == PAGEOUT_S3_FIFO && references_of(&pageout->uses[frame]))
        ghosts_add(&pageout->ghosts, page, count_frames(pageout));
}

/* The first use brought the page in, so it takes a second to earn the active queue. */
static bool promote_if_reused(struct pageout *pageout, uint32_t frame)
{
    if (references_of(&pageout->uses[frame]) < 2)
        return false;
    set_references(&pageout->uses[frame], 0);
    move(pageout, frame, QUEUE_ACTIVE);
    return true;
}

static enum pageout_queue queue_for_dirty(const struct pageout *pageout, uint32_t frame)
{
    if (pageout->policy == PAGEOUT_SECOND_LAP && pageout->uses[frame].queue != QUEUE_LAPPED)
        return QUEUE_LAPPED;
    return pageout->policy == PAGEOUT_TWO_PASS ? QUEUE_SKIPPED : QUEUE_LAUNDRY;
}

/* Each of these looks at the first frame of its queue, and either moves it or returns it as the victim. */
static uint32_t step_inactive(struct pageout *pageout, bool spares_used, uint32_t *busy_met)
{
    uint32_t frame = pageout->queues[QUEUE_INACTIVE].first;
    const struct frame_use *use = &pageout->uses[frame];
    bool is_busy = frame_use_is_busy(use);
    if ((spares_used || use->stage || is_busy) && promote_if_reused(pageout, frame))
        return NO_FRAME;
    if (use->stage) {
        move(pageout, frame, queue_for_dirty(pageout, frame));
    } else if (is_busy) {
        move(pageout, frame, QUEUE_INACTIVE);
        ++*busy_met;
    } else {
        return frame;
    }
    return NO_FRAME;
}

static uint32_t step_active(struct pageout *pageout, bool spares_used)
{
    uint32_t frame = pageout->queues[QUEUE_ACTIVE].first;
    struct frame_use *use = &pageout->uses[frame];
    uint8_t references = references_of(use);
    if (references && spares_used) {
        set_references(use, references - 1);
        move(pageout, frame, QUEUE_ACTIVE);
    } else if (pageout->policy == PAGEOUT_S3_FIFO && !use->stage && !frame_use_is_busy(use)) {
        return frame;
    } else {
        set_references(use, 1);
        move(pageout, frame, pageout->policy == PAGEOUT_S3_FIFO && use->stage ? QUEUE_LAUNDRY : QUEUE_INACTIVE);
    }
    return NO_FRAME;
}

static void run_second_pass(struct pageout *pageout)
{
    const struct frame_list *skipped = &pageout->queues[QUEUE_SKIPPED];
    for (int steps = 0; steps < SECOND_PASS_FRAMES && skipped->count; steps++)
        if (!promote_if_reused(pageout, skipped->first))
            move(pageout, skipped->first, QUEUE_LAUNDRY);
}

uint32_t pageout_find_victim(struct pageout *pageout, bool spares_active)
{
    const struct frame_list *inactive = &pageout->queues[QUEUE_INACTIVE], *active = &pageout->queues[QUEUE_ACTIVE];
    uint64_t all = count_frames(pageout);
    uint64_t share = all * (pageout->policy == PAGEOUT_S3_FIFO ? S3_FIFO_INACTIVE_PERCENT : INACTIVE_PERCENT) / 100;
    uint32_t victim = NO_FRAME, busy_met = 0, steps = 0;
    /*
     * A frame that is pinned or being filled goes to the back of its queue. Those steps are not counted, or a scan
     * might never get past such frames. The requests in progress bound their number.
     */
    for (; victim == NO_FRAME && steps < MAX_STEPS + busy_met; steps++) {
        bool is_exhausted = busy_met >= inactive->count;
        if (is_exhausted)
            run_second_pass(pageout);
        /* Laundry is not counted as inactive. If it were, a flood of writes would evict each page as soon as it was
         * read. */
        bool is_short = is_exhausted || inactive->count + pageout->queues[QUEUE_SKIPPED].count < share;
        bool spares_used = steps < SPARING_STEPS;
        if (active->count && (spares_active ? active->count > all - share : is_short) && (spares_used || is_exhausted))
            victim = step_active(pageout, spares_used);
        else if (!is_exhausted)
            victim = step_inactive(pageout, spares_used, &busy_met);
        else
            break;
    }
    pageout->was_cut_short = victim == NO_FRAME && steps == MAX_STEPS + busy_met;
    return victim;
}

const char *pageout_policy_name(enum pageout_policy policy)
{
    static const char *const names[PAGEOUT_POLICIES] = {"s3-fifo", "one-pass", "second-lap", "two-pass", "lru"};
    return names[policy];
}
