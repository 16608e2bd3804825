#include "cache/pageout.h"

/* The active queue may hold this share of the frames; the rest is where a page proves that it is used again. */
enum { ACTIVE_PERCENT = 80 };

/* One miss ages at most this many active frames, so that it stays quick when all of them are in use. */
enum { MAX_AGING_STEPS = 64 };

void pageout_init(struct pageout *pageout, struct frame_use *uses)
{
    pageout->uses = uses;
    for (int queue = 0; queue < QUEUE_KINDS; queue++)
        frame_list_init(&pageout->queues[queue], uses, PAGEOUT_CHAIN);
}

static void enqueue(struct pageout *pageout, uint32_t frame, enum pageout_queue queue, uint32_t before)
{
    pageout->uses[frame].queue = (uint8_t)queue;
    frame_list_insert(&pageout->queues[queue], frame, before);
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

void pageout_add(struct pageout *pageout, uint32_t frame)
{
    enqueue(pageout, frame, QUEUE_INACTIVE, NO_FRAME);
}

void pageout_remove(struct pageout *pageout, uint32_t frame)
{
    struct frame_use *use = &pageout->uses[frame];
    if (use->queue)
        frame_list_remove(&pageout->queues[use->queue], frame);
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
    if (pageout->uses[frame].queue < QUEUE_LAUNDRY)
        return;
    pageout_remove(pageout, frame);
    enqueue(pageout, frame, QUEUE_INACTIVE, pageout->queues[QUEUE_INACTIVE].first);
}

void pageout_redirtied(struct pageout *pageout, uint32_t frame)
{
    if (pageout->uses[frame].queue == QUEUE_WASHING)
        move(pageout, frame, QUEUE_INACTIVE);
}

void pageout_wash(struct pageout *pageout, uint32_t frame)
{
    move(pageout, frame, QUEUE_WASHING);
}

/* Moves one frame from the active queue, which is not empty, to the inactive one: an unused one, if it finds one soon.
 */
static void deactivate(struct pageout *pageout)
{
    struct frame_list *active = &pageout->queues[QUEUE_ACTIVE];
    for (int steps = 0; steps < MAX_AGING_STEPS; steps++) {
        struct frame_use *use = &pageout->uses[active->first];
        uint8_t references = references_of(use);
        if (!references)
            break;
        set_references(use, references - 1);
        move(pageout, active->first, QUEUE_ACTIVE);
    }
    set_references(&pageout->uses[active->first], 1);
    move(pageout, active->first, QUEUE_INACTIVE);
}

uint32_t pageout_find_victim(struct pageout *pageout)
{
    struct frame_list *inactive = &pageout->queues[QUEUE_INACTIVE], *active = &pageout->queues[QUEUE_ACTIVE];
    uint64_t all = 0;
    for (int queue = 0; queue < QUEUE_KINDS; queue++)
        all += pageout->queues[queue].count;

    uint32_t busy_met = 0;
    for (uint64_t steps = 4 * all; steps; steps--) {
        bool exhausted = busy_met >= inactive->count;
        if (active->count && (exhausted || active->count * UINT64_C(100) > all * ACTIVE_PERCENT)) {
            deactivate(pageout);
            busy_met = 0;
        } else if (exhausted) {
            break;
        }
        uint32_t frame = inactive->first;
        struct frame_use *use = &pageout->uses[frame];
        if (references_of(use) > 1) {
            set_references(use, 0);
            move(pageout, frame, QUEUE_ACTIVE);
        } else if (use->stage) {
            move(pageout, frame, QUEUE_LAUNDRY);
        } else if (use->pins || use->fill) {
            move(pageout, frame, QUEUE_INACTIVE);
            busy_met++;
        } else {
            return frame;
        }
    }
    return NO_FRAME;
}
