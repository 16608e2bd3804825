/* What only the running worker knows of a frame, and the lists that it is on. All zero for a free frame. */
#pragma once

#include "core/arena/arena.h"

enum frame_chain { PAGEOUT_CHAIN, WRITEBACK_CHAIN };

struct frame_use {
    uint64_t dirtied_ns; /* write-back's stamp: the oldest write here that no store operation carries yet */
    struct frame_link {
        uint32_t previous, next;
    } links[2];
    uint32_t ahead_pages : 8;   /* with TAG_AHEAD: how many pages were read ahead in one piece, from this one on */
    uint32_t pins : 24;         /* while not 0, the valid bytes do not change and the frame is not reused */
    uint8_t stage;              /* write-back's; 0 when it has no interest in the frame */
    uint8_t queue;              /* page-out's */
    uint8_t fill;               /* the read that will complete this frame, plus one; it keeps the frame cached */
    _Atomic uint8_t references; /* recent uses; readers without the lock add to it */
};

struct frame_list {
    struct frame_use *uses;
    enum frame_chain chain;
    uint32_t first, last, count;
};

static inline void frame_list_init(struct frame_list *list, struct frame_use *uses, enum frame_chain chain)
{
    *list = (struct frame_list){uses, chain, NO_FRAME, NO_FRAME, 0};
}

static inline struct frame_link *frame_list_link(const struct frame_list *list, uint32_t frame)
{
    return &list->uses[frame].links[list->chain];
}

static inline uint32_t frame_list_next(const struct frame_list *list, uint32_t frame)
{
    return frame_list_link(list, frame)->next;
}

/* Before NO_FRAME is at the end. */
static inline void frame_list_insert(struct frame_list *list, uint32_t frame, uint32_t before)
{
    uint32_t *to_previous = before == NO_FRAME ? &list->last : &frame_list_link(list, before)->previous;
    *frame_list_link(list, frame) = (struct frame_link){*to_previous, before};
    *(*to_previous == NO_FRAME ? &list->first : &frame_list_link(list, *to_previous)->next) = frame;
    *to_previous = frame;
    list->count++;
}

static inline void frame_list_remove(struct frame_list *list, uint32_t frame)
{
    struct frame_link link = *frame_list_link(list, frame);
    *(link.previous == NO_FRAME ? &list->first : &frame_list_link(list, link.previous)->next) = link.next;
    *(link.next == NO_FRAME ? &list->last : &frame_list_link(list, link.next)->previous) = link.previous;
    list->count--;
}

/* For checks: whether the links agree with each other and with the count. */
static inline bool frame_list_is_sound(const struct frame_list *list)
{
    uint32_t count = 0, previous = NO_FRAME;
    for (uint32_t frame = list->first; frame != NO_FRAME; previous = frame, frame = frame_list_next(list, frame))
        if (++count > list->count || frame_list_link(list, frame)->previous != previous)
            return false;
    return count == list->count && previous == list->last;
}
