/*
 * The arena: one memfd that holds all that a disk must not lose when its worker dies.
 *
 *   header and range table | index buckets | descriptors | frames, from a 2 MiB boundary
 *
 * It is sparse, mapped once, and linked by numbers, never pointers. README.md has the rules for changing it.
 */
#pragma once

#include "base/base.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#define FRAME_BYTES 4096U
#define SECTOR_BYTES 512U
#define ALL_SECTORS 0xffU
#define HUGE_PAGE_BYTES (2 * MIB)
#define NO_FRAME UINT32_MAX

enum {
    ARENA_FORMAT = 1,
    /* Frames beyond the budget, so that a full disk can still copy a pinned frame for a writer. */
    ARENA_RESERVE_FRAMES = 32,
    /* More lets longer bursts of trims share one store flush; each costs a comparison on every miss while in use. */
    RANGE_SLOTS = 256,
    /* The open epoch, and those that are closed but not yet durable. */
    EPOCH_SLOTS = 16,
    INDEX_MIN_BUCKETS = 1024,
};

enum {
    TAG_LIVE = 1,     /* the page's current contents */
    TAG_RETAINED = 2, /* superseded, but its closed epoch has still to write it */
    TAG_IN_IO = 4,    /* a store may be reading these bytes, even after the worker's death */
    TAG_AHEAD = 8,    /* the reader that reaches it must tell read-ahead */
};

/* What a frame holds. It is packed into one word, so one store publishes it and one load checks it. */
struct tag {
    uint64_t page;
    uint8_t flags;
    uint8_t valid, dirty; /* a bit for each sector; dirty means not yet durable */
};

struct descriptor {
    _Atomic uint64_t version; /* odd while the bytes change; never repeats, and is never 0 in a frame that is in use */
    _Atomic uint64_t tag;
    uint64_t sequence; /* orders the frames of one page, and the range records over it */
    uint32_t epoch;
    _Atomic uint32_t next; /* the index chain: a frame plus one, or 0 */
};

enum range_kind { RANGE_ZERO, RANGE_ZERO_ALLOCATED, RANGE_TRIM, RANGE_KINDS };

/* A zero or trim of whole pages that is not yet durable. */
struct range_record {
    uint64_t first_page, end_page, sequence;
    uint32_t epoch, kind;
    _Atomic uint64_t members; /* a bit for each store that still lacks it; 0 makes the slot free */
};

struct arena_header {
    uint64_t magic;
    uint32_t format, capacity_frames;
    uint64_t size_bytes;
    _Atomic uint64_t generation; /* odd during a rebuild */
    _Atomic uint64_t store_used; /* while 0, a page with no frame is zeroes */

    _Alignas(64) pthread_mutex_t lease; /* see lease.h */
    _Alignas(64) _Atomic uint32_t bucket_count;
    _Alignas(64) _Atomic uint64_t index_version; /* odd while a chain changes */

    _Alignas(64) _Atomic uint64_t last_tick; /* the source of versions and sequences */
    _Atomic uint64_t frames_touched;         /* no frame from here on was ever used */
    _Atomic uint64_t open_epoch;
    _Atomic uint64_t journal_is_needed;           /* from before a commit is sent until it is durably retired */
    _Atomic uint64_t committed_epoch;             /* the one that the journal holds, plus one; or 0 */
    _Atomic uint64_t epoch_began_ns[EPOCH_SLOTS]; /* each one's first write, by number modulo their count; or 0 */
    struct range_record ranges[RANGE_SLOTS];
};

/* One process's mapping of an arena. */
struct arena {
    struct arena_header *header;
    _Atomic uint32_t *buckets;
    struct descriptor *descriptors;
    char *frames;
    uint64_t size_bytes, mapped_bytes;
    uint64_t buckets_at, descriptors_at, frames_at; /* offsets in the file */
    uint32_t capacity_frames, max_buckets;
    int fd;

    void (*before_store)(void *context); /* optional: where the simulator kills the worker */
    void *context;
};

int arena_create(const char *name, uint64_t size_bytes, uint32_t memory_frames, struct failure *failure);
int arena_map(struct arena *arena, int fd, bool writable, struct failure *failure);
/* Leaves `buckets`, `descriptors` and `frames` NULL. Both return -EPROTO for an arena of another format. */
int arena_map_header(struct arena *arena, int fd, bool writable, struct failure *failure);
void arena_unmap(struct arena *arena);

/* Whether the journal may hold an epoch that the stores lack. If the arena cannot be read, the answer is yes. */
bool arena_needs_journal(int fd);

/* Frees all but the header, whoever still has it mapped. Nobody may trust its bytes any more. */
void arena_discard(int fd);

/* Gives whole pages of the mapping back to the system. They read as zeroes afterwards. */
void arena_punch(const struct arena *arena, const void *start, uint64_t bytes);

static inline char *arena_frame(const struct arena *arena, uint32_t frame)
{
    return arena->frames + (uint64_t)frame * FRAME_BYTES;
}

static inline uint8_t sectors_touched(uint32_t within, uint32_t length)
{
    return (uint8_t)((1U << divide_up(within + length, SECTOR_BYTES)) - (1U << within / SECTOR_BYTES));
}

static inline void sectors_copy(char *to_page, const char *from_page, uint8_t sectors)
{
    if (sectors == ALL_SECTORS) {
        memcpy(to_page, from_page, FRAME_BYTES);
        return;
    }
    for (uint32_t at = 0; at < FRAME_BYTES; at += SECTOR_BYTES)
        if (sectors >> at / SECTOR_BYTES & 1)
            memcpy(to_page + at, from_page + at, SECTOR_BYTES);
}

static inline bool is_all_zero(const char *bytes, size_t length)
{
    return !length || (!*bytes && !memcmp(bytes, bytes + 1, length - 1));
}

/* Epoch numbers wrap; only a few neighbours are ever in use together. */
static inline bool epoch_precedes(uint32_t one, uint32_t other)
{
    return (int32_t)(one - other) < 0;
}

static inline struct tag descriptor_tag(const struct descriptor *descriptor)
{
    /* Acquire: the bytes of the sectors that it calls valid were stored before it. */
    uint64_t word = atomic_load_explicit(&descriptor->tag, memory_order_acquire);
    return (struct tag){word >> 24, (uint8_t)(word >> 16), (uint8_t)(word >> 8), (uint8_t)word};
}

static inline struct tag arena_tag(const struct arena *arena, uint32_t frame)
{
    return descriptor_tag(&arena->descriptors[frame]);
}

/* Every store that a rebuild depends on goes through here, so the worker can die only between two of them. */
static inline void arena_store(const struct arena *arena, _Atomic uint64_t *word, uint64_t value)
{
    if (arena->before_store)
        arena->before_store(arena->context);
    /* The release keeps earlier stores before this one, and the fence keeps later ones, to frames too, after it. */
    atomic_store_explicit(word, value, memory_order_release);
    atomic_thread_fence(memory_order_release);
}

static inline void arena_set_tag(const struct arena *arena, uint32_t frame, struct tag tag)
{
    arena_store(arena, &arena->descriptors[frame].tag,
                tag.page << 24 | (uint64_t)tag.flags << 16 | (uint64_t)tag.valid << 8 | tag.dirty);
}

/* An even number greater than any that this arena has given out. */
static inline uint64_t arena_tick(const struct arena *arena)
{
    uint64_t tick = atomic_load_explicit(&arena->header->last_tick, memory_order_relaxed) + 2;
    arena_store(arena, &arena->header->last_tick, tick);
    return tick;
}
