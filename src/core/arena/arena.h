/*
 * The arena is one memfd that holds all that a disk must not lose when its worker dies.
 *
 *   header and range table | index buckets | descriptors | frames, from a 2 MiB boundary
 *
 * It is sparse, mapped once, and linked by numbers, never pointers. This module has its layout, which other processes
 * depend on, and the ways to read it without a lock. Only the cache changes it, by the rules of core/cache/README.md.
 */
#pragma once

#include "base/base.h"

#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

/* ---- The layout. A change to any of it needs a new ARENA_FORMAT. ---- */

#define FRAME_BYTES 4096U
#define SECTOR_BYTES 512U
#define ALL_SECTORS 0xffU
#define HUGE_PAGE_BYTES (2 * MIB)
#define NO_FRAME UINT32_MAX

enum {
    ARENA_FORMAT = 1,
    /* Frames beyond the budget, so that a full disk can still copy a pinned frame for a writer. */
    ARENA_RESERVE_FRAMES = 32,
    /* More slots let a longer burst of trims share one flush, but each slot in use costs a comparison on every miss. */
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

/* What a frame holds. It is packed into one word, so that one write publishes it and one load checks it. */
struct tag {
    uint64_t page;
    uint8_t flags;
    uint8_t valid, dirty; /* a bit for each sector; dirty means not yet durable */
};

/* Each frame has one descriptor, with the same number. */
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
    _Atomic uint64_t size_bytes; /* it may grow */
    _Atomic uint64_t generation; /* odd during a rebuild */
    _Atomic uint64_t store_used; /* while 0, a page with no frame is zeroes */
    _Atomic uint64_t resets;     /* see arena_resets */

    _Alignas(64) pthread_mutex_t lease; /* see lease_take */
    _Alignas(64) _Atomic uint32_t bucket_count;
    _Alignas(64) _Atomic uint64_t index_version; /* odd while a chain changes */

    _Alignas(64) _Atomic uint64_t last_tick; /* the source of versions and sequences */
    _Atomic uint64_t frames_touched;         /* no frame from here on was ever used */
    _Atomic uint64_t open_epoch;
    _Atomic uint64_t journal_is_needed;           /* from before a commit is sent until it is durably retired */
    _Atomic uint64_t committed_epoch;             /* the epoch that the journal holds, plus one; or 0 */
    _Atomic uint64_t epoch_began_ns[EPOCH_SLOTS]; /* each epoch's first write, by its number modulo the count; or 0 */
    struct range_record ranges[RANGE_SLOTS];
};

/* ---- Mapping an arena ---- */

/*
 * One process's mapping of an arena. Its holder embeds it. The fields are visible because every lookup is inline and
 * goes through them; outside this module only the cache uses them.
 */
struct arena {
    struct arena_header *header;
    _Atomic uint32_t *buckets;
    struct descriptor *descriptors;
    char *frames;
    _Atomic uint64_t size_bytes; /* as it was when this was mapped, or as the cache has grown it since */
    uint64_t mapped_bytes;
    uint64_t buckets_at, descriptors_at, frames_at; /* offsets in the file */
    uint32_t capacity_frames, max_buckets;
    int fd;

    /* Optional: arena_store calls it before each write. That is where the simulator kills the worker. */
    void (*before_store)(void *context);
    void *context;
};

/* Returns the memfd of an empty arena for memory_frames of data, or a negative errno. */
int arena_create(const char *name, uint64_t size_bytes, uint32_t memory_frames, struct failure *failure);

/* Returns -EPROTO for an arena of another format. The descriptor stays the caller's, and must outlast the mapping. */
int arena_map(struct arena *arena, int fd, bool writable, struct failure *failure);

/* As arena_map, but it leaves `buckets`, `descriptors` and `frames` NULL. */
int arena_map_header(struct arena *arena, int fd, bool writable, struct failure *failure);

/* `arena` may be zeroed, or already unmapped. */
void arena_unmap(struct arena *arena);

/* Whether the journal may hold an epoch that the stores lack. If the arena cannot be read, the answer is yes. */
bool arena_needs_journal(int fd);

/* Frees all but the header, whoever still has it mapped. Nobody may trust its bytes any more. */
void arena_discard(int fd);

/* Gives whole pages of the mapping back to the system. They read as zeroes afterwards. */
void arena_punch(const struct arena *arena, const void *start, uint64_t bytes);

/*
 * It changes at each rebuild, and is odd during one. Acquire: a rebuild's writes come before the number that ends it.
 */
static inline uint64_t arena_generation(const struct arena *arena)
{
    return atomic_load_explicit(&arena->header->generation, memory_order_acquire);
}

/* It grows by one when an overlay's reset begins and again when that ends, so it is odd during one. */
static inline uint64_t arena_resets(const struct arena *arena)
{
    return atomic_load_explicit(&arena->header->resets, memory_order_acquire);
}

/* Whether no reset has begun or ended since arena_resets gave `seen`. The fence keeps a copy before this look. */
static inline bool arena_resets_are_still(const struct arena *arena, uint64_t seen)
{
    atomic_thread_fence(memory_order_acquire);
    return arena_resets(arena) == seen;
}

/* ---- Frames and descriptors ---- */

static inline char *arena_frame(const struct arena *arena, uint32_t frame)
{
    return arena->frames + (uint64_t)frame * FRAME_BYTES;
}

/* A bit for each sector that holds any of `length` bytes, from `within` bytes into a page. */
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

/* Epoch numbers wrap; only a few neighbours are ever in use together. */
static inline bool epoch_precedes(uint32_t one, uint32_t other)
{
    return (int32_t)(one - other) < 0;
}

static inline struct tag descriptor_tag(const struct descriptor *descriptor)
{
    /* Acquire: the bytes of the sectors that it calls valid were written before it. */
    uint64_t word = atomic_load_explicit(&descriptor->tag, memory_order_acquire);
    return (struct tag){word >> 24, (uint8_t)(word >> 16), (uint8_t)(word >> 8), (uint8_t)word};
}

static inline struct tag arena_tag(const struct arena *arena, uint32_t frame)
{
    return descriptor_tag(&arena->descriptors[frame]);
}

/* Every write that a rebuild depends on goes through here, so that the arena makes sense after each one. */
static inline void arena_store(const struct arena *arena, _Atomic uint64_t *word, uint64_t value)
{
    if (arena->before_store)
        arena->before_store(arena->context);
    /* The release keeps earlier writes before this one, and the fence keeps later ones, to frames too, after it. */
    atomic_store_explicit(word, value, memory_order_release);
    atomic_thread_fence(memory_order_release);
}

static inline void arena_set_tag(const struct arena *arena, uint32_t frame, struct tag tag)
{
    arena_store(arena, &arena->descriptors[frame].tag,
                tag.page << 24 | (uint64_t)tag.flags << 16 | (uint64_t)tag.valid << 8 | tag.dirty);
}

enum { VERSION_STEP = 2 };

/* The first of `count` even numbers in a row that are greater than any that this arena has given out. */
static inline uint64_t arena_ticks(const struct arena *arena, uint32_t count)
{
    uint64_t last = atomic_load_explicit(&arena->header->last_tick, memory_order_relaxed);
    arena_store(arena, &arena->header->last_tick, last + (uint64_t)count * VERSION_STEP);
    return last + VERSION_STEP;
}

static inline uint64_t arena_tick(const struct arena *arena)
{
    return arena_ticks(arena, 1);
}

/* ---- Looking in the index ---- */

/*
 * The index leads from a page to its frames. It is a chained hash table that grows and shrinks one bucket at a time
 * (linear hashing), so its size follows the data and no request pays for a rehash. A search needs no lock.
 */

static inline uint64_t reverse_bits(uint64_t word)
{
    word = (word & UINT64_C(0x5555555555555555)) << 1 | (word >> 1 & UINT64_C(0x5555555555555555));
    word = (word & UINT64_C(0x3333333333333333)) << 2 | (word >> 2 & UINT64_C(0x3333333333333333));
    word = (word & UINT64_C(0x0f0f0f0f0f0f0f0f)) << 4 | (word >> 4 & UINT64_C(0x0f0f0f0f0f0f0f0f));
    return __builtin_bswap64(word);
}

/*
 * Each bit of the hash depends only on that bit of the page and the ones above it. So strides scatter, yet a dense run
 * of pages has no collisions at any table size, and neighbours share a cache line of buckets.
 */
static inline uint32_t index_bucket(uint64_t page, uint32_t bucket_count)
{
    uint64_t mixed = reverse_bits(page) >> 24;
    mixed *= UINT64_C(0x9e3779b97f4a7c15);
    mixed ^= mixed * UINT64_C(0xbf58476d1ce4e5b8);
    uint32_t mask = UINT32_MAX >> __builtin_clz(bucket_count);
    uint32_t bucket = (uint32_t)reverse_bits(mixed << 24) & mask;
    return bucket < bucket_count ? bucket : bucket & mask >> 1;
}

/* The count is clamped because a reader without the lock may see any value there. */
static inline uint32_t index_bucket_now(const struct arena *arena, uint64_t page)
{
    uint32_t count = atomic_load_explicit(&arena->header->bucket_count, memory_order_relaxed);
    return index_bucket(page, (uint32_t)clamp(count, INDEX_MIN_BUCKETS, arena->max_buckets));
}

static inline const _Atomic uint32_t *index_head(const struct arena *arena, uint64_t page)
{
    return &arena->buckets[index_bucket_now(arena, page)];
}

/* These two walk the chain that holds the page's frames, and those of other pages. NO_FRAME ends it. */
static inline uint32_t index_first(const struct arena *arena, uint64_t page)
{
    return atomic_load_explicit(index_head(arena, page), memory_order_relaxed) - 1;
}

static inline uint32_t index_next(const struct arena *arena, uint32_t frame)
{
    return atomic_load_explicit(&arena->descriptors[frame].next, memory_order_relaxed) - 1;
}

/* ---- Reading without the lock: note the version, copy, and check the version ---- */

/* The adjacent frames that a copy came from. The zeroes of a page that was never written have no frames. */
struct frame_run {
    uint32_t first, count;
};

/*
 * Copies the start of the range, which is not empty, as far as its pages lie in adjacent frames. Returns how many bytes
 * that was, or 0 if only the disk can answer. The rest of `buffer` then holds anything.
 */
size_t reader_copy(const struct arena *arena, uint64_t offset, size_t length, void *buffer, struct frame_run *run);

/*
 * One thread's memory of where stretches of the disk lie. What was read or written in order is in frames in that order,
 * so a page's frame can often be worked out, and the copy need not wait for a bucket to come from memory. A guess is
 * checked against the descriptor like any lookup. It starts zeroed.
 */
struct reader_guesses {
    _Atomic uint64_t stretches[512];
};

/* The frame that probably holds the page, or NO_FRAME. The caller checks it against the frame's descriptor. */
uint32_t reader_guess(const struct arena *arena, struct reader_guesses *guesses, uint64_t page);

/* Tells the guesses what a lookup in the index found, which may be NO_FRAME. */
void reader_learn(struct reader_guesses *guesses, uint64_t page, uint32_t frame);

/* As reader_copy, for a reader that does little else and whose data is mostly not in the processor's caches. */
size_t reader_copy_guessing(const struct arena *arena, struct reader_guesses *guesses, uint64_t offset, size_t length,
                            void *buffer, struct frame_run *run);

/*
 * For a reader that has mapped only the arena's header. Both functions take an offset in the arena's file, and return
 * its address, which lasts until the next call of either; or NULL if it cannot be mapped.
 */
struct reader_windows {
    const void *(*reach_table)(struct reader_windows *windows, uint64_t at);
    const void *(*reach_frames)(struct reader_windows *windows, uint64_t at, size_t length);
    uint32_t span_frames; /* a run does not cross a multiple of this power of two */
};

size_t reader_copy_through(const struct arena *arena, struct reader_windows *windows, uint64_t offset, size_t length,
                           void *buffer, struct frame_run *run);

/* ---- Reference bits ---- */

/*
 * A mapped client may not write to the arena. So it notes which frames it has used in a small map of its own, and the
 * server takes the bits from there now and then.
 *
 * A word has a bit for each of 32 adjacent frames, and above those the number of that group. Groups that share a word
 * displace each other, and racing threads may lose a bit. Either only blurs the history, so a plain write sets a bit.
 */

enum { REFERENCE_GROUP_FRAMES = 32, REFERENCE_WORDS = 4096 };

struct reference_map {
    _Atomic uint32_t round;                  /* the server adds one each time that it has taken the bits */
    _Alignas(64) _Atomic uint32_t has_bits;  /* the reader sets it, and the server clears it */
    _Alignas(64) _Atomic uint64_t hit_bytes; /* the reader adds to it, and the server takes it */
    _Alignas(64) _Atomic uint64_t words[REFERENCE_WORDS];
};

static inline void references_set(struct reference_map *map, struct frame_run run)
{
    for (uint32_t frame = run.first; frame < run.first + run.count; frame++) {
        uint64_t group = frame / REFERENCE_GROUP_FRAMES;
        _Atomic uint64_t *word = &map->words[group % REFERENCE_WORDS];
        uint64_t old = atomic_load_explicit(word, memory_order_relaxed);
        uint64_t new = (old >> 32 == group ? old : group << 32) | UINT64_C(1) << frame % REFERENCE_GROUP_FRAMES;
        if (new != old)
            atomic_store_explicit(word, new, memory_order_relaxed);
    }
    if (!atomic_load_explicit(&map->has_bits, memory_order_relaxed))
        atomic_store_explicit(&map->has_bits, 1, memory_order_relaxed);
}

/* ---- The lease ---- */

/*
 * The lease tells a reader in another process, with no system call, that the arena is no longer the disk.
 *
 * The keeper holds a robust mutex in the arena's header. Its futex word is the keeper's thread id until the keeper lets
 * go, or until the kernel marks it at the keeper's death, which it does before it releases any lock on a store.
 */

/*
 * The calling thread holds the lease, and `header` keeps the arena's header mapped, until lease_release. If the thread
 * already had the lease before an exec, readers see no change.
 */
int lease_take(struct arena *header, int arena_fd, struct failure *failure);

/* In a thread or process that does not hold the lease, this only unmaps `header`, which may be zeroed. */
void lease_release(struct arena *header);

/*
 * Like fexecve, but the calling thread's leases stay in its name, for the new program to take again. Until it has, the
 * kernel would not mark them at the thread's death. Returns a negative errno if the program cannot be run.
 */
int lease_keep_over_exec(int program_fd, char *const *arguments);

/* The id of the thread that holds the lease, or 0. */
static inline uint32_t lease_holder(const struct arena *arena)
{
    return (uint32_t)__atomic_load_n(&arena->header->lease.__data.__lock, __ATOMIC_RELAXED) & FUTEX_TID_MASK;
}
