/*
 * The heap: the memfd that holds the records, and the map that leads from each unit to its record.
 *
 *   header | slab | slab | ... | map: one entry of 8 bytes for each unit
 *
 * A record takes a *slot* of the smallest *class* that it fits. A *slab* is a row of slots of one class, and has memory
 * behind only those that are in use. The slabs of a class form a stack in which all but the top one are full. When a
 * slot is freed, the last record of its class moves into it. So there is never a hole, and memory is returned at once.
 *
 * The map is the only truth. A record is whole before an entry names it, and stays so until none does, and an entry
 * changes in one write. Everything else is worked out from the map by the next worker.
 *
 * One thread changes the heap. Another may read it if the caller keeps the two apart.
 */
#pragma once

#include "store/compress/record.h"

enum {
    SLAB_BYTES = 1 << 20,
    CLASS_COUNT = 225, /* class 0 stands for no record */
    LEAF_BYTES = 4096, /* the map takes memory, and returns it, in leaves of this size */
    LEAF_UNITS = LEAF_BYTES / sizeof(uint64_t),
};

/* All zero is a unit of zeroes. */
union entry {
    struct {
        uint64_t pages : 8; /* those to take from the record, which may have more */
        uint64_t lost : 8;  /* those that were in a damaged record, and cannot be read */
        uint64_t size_class : 8;
        uint64_t is_spilled : 1; /* the record is in the spill file, and has no slot */
        uint64_t slot : 15;
        uint64_t slab : 24;
    };
    uint64_t word;
};

static inline bool entry_has_slot(union entry entry)
{
    return entry.size_class && !entry.is_spilled;
}

/* The longest payload of a class. It is at most 1/32, or 16 bytes, more than the shortest. */
size_t class_payload_bytes(unsigned size_class);
unsigned class_of(const struct record *record);

/* The room that the entry's record takes in the spill file. */
static inline size_t entry_spilled_bytes(union entry entry)
{
    return round_up(sizeof(struct record) + class_payload_bytes(entry.size_class), UNIT_PAGE_BYTES);
}

struct slab {
    uint64_t *units; /* the owner of each slot; NULL while the slab is free */
    uint32_t below;  /* the next slab in its class's stack, or in the stack of free slabs */
    uint16_t used;   /* the slots from here on are free */
    uint8_t size_class;
};

struct leaf {
    uint16_t entries, slots; /* how many of its entries are not zero, and how many of those have a slot */
};

struct heap {
    /* The owner sets these, and zeroes the rest. */
    int fd;
    struct compress_gauge *gauge;
    void (*before_store)(void *context); /* optional */
    void *context;

    char *memory; /* the header and the slabs */
    struct slab *slabs;
    uint32_t slab_count;    /* slab 0 is the header, so that number stands for none */
    uint32_t touched_slabs; /* the slabs from here on are free too */
    uint32_t free_slabs, tops[CLASS_COUNT];

    _Atomic uint64_t *map;
    struct leaf *leaves;
    uint64_t leaf_count;
};

/* Finishes whatever an earlier worker left half done. Returns 0 or a negative errno. Close the heap either way. */
int heap_open(struct heap *heap, uint64_t unit_count);
void heap_close(struct heap *heap);

/* Makes room in the map for this many units. Returns 0 or a negative errno. */
int heap_grow(struct heap *heap, uint64_t unit_count);

union entry heap_get(const struct heap *heap, uint64_t unit);

/* The entry has a slot. The record is good until the heap next changes. */
const struct record *heap_record(const struct heap *heap, union entry entry);

/* The first unit from `first` on whose entry is not zero, or has a slot; or `end` if there is none before that. */
uint64_t heap_next(const struct heap *heap, uint64_t first, uint64_t end, bool needs_slot);

/* Copies a record to a new slot, and fills in its place. Call heap_set with that entry next. It may fail. */
int heap_add(struct heap *heap, uint64_t unit, const struct record *record, union entry *entry);

/* Changes the unit's entry, and frees its old slot unless the new entry names that too. */
void heap_set(struct heap *heap, uint64_t unit, union entry entry);
