/*
 * Keeps copies of a disk's pages on a fast store, and answers reads from there. The fast store is called the *SSD*
 * here, whatever its kind. All the members of a disk share one cache, and each gets a layer of its own.
 *
 * 1. The cache holds only what the store holds too. Losing any part of it costs time and never data, so no failure of
 *    the SSD reaches a caller, and no change or flush waits for the SSD.
 * 2. A page leaves the index before a change to it is sent down.
 * 3. A read or a write *fills* the cache when it has succeeded, unless another change overlapped it in flight.
 * 4. While a store has unflushed changes, its fills are *unconfirmed* until a later flush succeeds. Those are dropped
 *    if a flush fails or the worker dies, and are never saved.
 * 5. The index has a checksum for each block, which also covers the block's page and its generation. So a block that
 *    is damaged, misplaced or left from an earlier use is a miss.
 * 6. The index is in a memfd, which outlasts a worker. It is written to the SSD only at a clean stop, and the flag that
 *    says so is durably cleared before the stores are changed again.
 *
 * An index is created, loaded once, opened and closed by each worker in turn, and saved.
 */
#pragma once

#include "store/store.h"

#define READ_CACHE_MAGIC "WEIRRCHE"

#define READ_CACHE_LEAST_BYTES (4 * MIB)
#define READ_CACHE_MOST_BYTES (8192 * GIB)

/* The SSD is written, and its space is reused, in *segments* of this many pages. */
enum { READ_CACHE_SEGMENT_PAGES = 128 };

/* ---- The index ---- */

/* The most RAM that the cache on an SSD of this size takes: under 0.5% for its index, and 16 MiB of buffers. */
uint64_t read_cache_memory_bytes(uint64_t ssd_bytes);

/*
 * Returns the memfd of an empty index, or a negative errno. Only tests choose other segments than
 * READ_CACHE_SEGMENT_PAGES, and then the SSD needs room for three. `run_id` is random.
 */
int read_cache_create_index(uint64_t ssd_bytes, uint32_t segment_pages, uint64_t run_id);

/* ---- Loading and saving it, while no cache is open on it ---- */

enum { READ_CACHE_SSD = LAYOUT_MAX_MEMBERS };

/*
 * A program that uses a store nearly always changes its *head*, where partition tables and superblocks are, also those
 * of a first partition. So a load compares the head of each member with what it was, and a sample of the cached pages.
 */
#define READ_CACHE_HEAD_BYTES (2 * MIB)
enum { READ_CACHE_SAMPLE_PAGES = 64 };

/* The stores, for synchronous I/O. The caller embeds this. */
struct read_cache_stores {
    /* Runs one operation of any length, on a member or on READ_CACHE_SSD. None follows one that has failed. */
    int (*run)(struct read_cache_stores *stores, unsigned store, enum store_op op, uint64_t offset, uint64_t length,
               void *buffer);
    unsigned member_count;
    uint64_t member_bytes[LAYOUT_MAX_MEMBERS];
    uint64_t head_bytes, sample_pages; /* as above; only tests compare less */
};

/* What a start finds on the SSD. In all but the first case, the cache starts empty. */
enum read_cache_finding {
    READ_CACHE_WARM,
    READ_CACHE_NEW,      /* there is no header of this version and size */
    READ_CACHE_UNSAVED,  /* the last run did not end in a clean stop */
    READ_CACHE_OUTDATED, /* it was saved for other stores, or the stores have changed since */
};

/*
 * Flushes the stores. Then fills an empty index from the SSD, if it was saved with this `stamp` and the stores still
 * agree with it, and clears the SSD's flag. A stamp is the caller's name for one state of the stores; 0 matches none.
 * Returns a finding, or a negative errno, after which the index is empty.
 */
int read_cache_load(int index_fd, struct read_cache_stores *stores, uint64_t stamp);

/* Writes the index to the SSD, and sets the flag. The caller has drained the stores. Returns 0 or a negative errno. */
int read_cache_save(int index_fd, struct read_cache_stores *stores, uint64_t stamp);

/* Whether a save has succeeded, and no cache has been opened since. */
bool read_cache_is_saved(int index_fd);

/* ---- The running cache. It belongs to the thread of its stores. ---- */

/* What the cache needs from whoever runs it, which is an event loop or the simulator. The caller embeds this. */
struct read_cache_host {
    uint64_t (*now_ns)(struct read_cache_host *host);
    /* Asks for one call of read_cache_poll at that time, in place of any that was asked for before. */
    void (*poll_at)(struct read_cache_host *host, uint64_t due_ns);
    /* The SSD has begun to fail with this negative errno, or (0) has recovered. */
    void (*health_changed)(struct read_cache_host *host, int error);
};

struct read_cache_config {
    struct read_cache_host *host;
    int index_fd;
    const char *name;    /* of the SSD; it outlives the cache */
    struct store *ssd;   /* the cache closes it, also if it fails to open; NULL if there is none to be had */
    int ssd_error;       /* why there is none */
    uint64_t timeout_ns; /* how long a read waits for the SSD before it goes to the store instead */
};

struct read_cache;

/* Returns 0 or a negative errno. The cache waits for the SSD's fence by itself. */
int read_cache_open(const struct read_cache_config *config, struct read_cache **result);

void read_cache_poll(struct read_cache *cache);

/* Replaces the config's timeout. Reads that already wait keep theirs. */
void read_cache_set_timeout(struct read_cache *cache, uint64_t timeout_ns);

/* Puts the cache over one member. Closing the result closes `below`. Returns NULL if memory is short. */
struct store *read_cache_layer(struct read_cache *cache, unsigned member, struct store *below);

/* Close the layers first. */
void read_cache_close(struct read_cache *cache);

/* ---- A cache that runs on an event loop ---- */

/* All that this points to outlives the cache. */
struct read_cache_description {
    int index_fd;
    const char *name;
    const struct source *ssd; /* NULL if it could not be claimed */
    int ssd_error;            /* why not */
};

/* The caller embeds it, zeroed, and sets the first four fields. */
struct looped_read_cache {
    struct loop *loop;
    void (*health_changed)(void *context, const char *name, int error); /* optional */
    void *context;
    uint64_t store_timeout_ns; /* the disk's */

    struct read_cache *cache; /* NULL until it is open */
    const char *name;
    struct read_cache_host host;
    struct loop_timer timer;
};

/*
 * Puts the cache over the member `*store`, and opens the cache first if this is its first layer. A failure closes the
 * member. End with read_cache_close if `cache` has been set.
 */
int read_cache_cover(struct looped_read_cache *looped, const struct read_cache_description *description,
                     unsigned member, struct store **store, struct failure *failure);

void read_cache_retune(struct looped_read_cache *looped, uint64_t store_timeout_ns);
