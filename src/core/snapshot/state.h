/*
 * The inside of a snapshot, for the files of this folder. Its memfd is sparse:
 *
 *   header | the page that each slot holds | nodes of the map | slots
 *
 * The *map* is a radix tree from a page's number to an *entry*, which says where the page's old bytes are. A *slot* is
 * room for the bytes of one page. Slots are used in order, and with a spill file they are used again and again.
 */
#pragma once

#include "core/snapshot/snapshot.h"

enum { NODE_BITS = 10, NODE_ENTRIES = 1 << NODE_BITS };

/* An entry from ENTRY_FIRST_SLOT on names a slot. A spilled page lies in the spill file at its own offset. */
enum { ENTRY_NONE, ENTRY_ZERO, ENTRY_SPILLED, ENTRY_FIRST_SLOT };

/* A node of the lowest level holds entries. Any other holds the numbers of nodes, where 0, the root's, means none. */
struct node {
    _Atomic uint32_t entries[NODE_ENTRIES];
};

struct snapshot_header {
    uint64_t magic; /* it changes with the format */
    struct snapshot_shape shape;

    _Atomic int32_t error;
    _Atomic uint64_t generation; /* of the source's arena, under the latest worker that keeps pages (rule 4) */

    _Alignas(64) _Atomic uint64_t node_count; /* beside the root */
    _Atomic uint64_t head;                    /* how many slots have been filled */
    _Atomic uint64_t has_entries;
    _Alignas(64) _Atomic uint64_t tail; /* how many have been emptied */
    _Atomic uint64_t clone_frames;
    _Atomic uint64_t first_wanted_page;
};

struct snapshot {
    struct snapshot_header *header; /* the start of the mapping */
    _Atomic uint64_t *slot_pages;
    struct node *nodes;
    char *slots;
    struct snapshot_shape shape;
    uint64_t page_count, slot_count, node_room, mapped_bytes;
    unsigned levels;

    /* The source's own. */
    const struct arena *arena;
    struct quota *_Atomic quota;
    _Atomic unsigned share;
    _Atomic uint64_t charged_pages;
    uint64_t stalled_tail, stalled_until_ns; /* while the ring is full and does not move */
};

static inline char *snapshot_slot(const struct snapshot *snapshot, uint64_t slot)
{
    return snapshot->slots + slot % snapshot->slot_count * FRAME_BYTES;
}

/* The page's entry. `*end` is set to a later page, up to which every page has that same entry. */
uint32_t snapshot_find(const struct snapshot *snapshot, uint64_t page, uint64_t *end);
