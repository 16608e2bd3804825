/* A disk's read cache, from claiming its SSD to the notes that let the next start trust it. */
#pragma once

#include "runtime/runtime.h"
#include "store/read_cache/read_cache.h"

/* ---- store_stamp.c: telling whether the stores have changed since a read cache was saved ---- */

/* A plain value. A *stamp* names one state of all of a disk's stores, and is 0 if there is no such name. */
struct store_stamps {
    uint64_t found; /* the stores' stamp before this run */
    uint64_t next;  /* the one that they get if this run ends in a clean stop */
    uint64_t token;
    bool knows_cache; /* the stores were last used with a read cache of this name */
};

/* Call it before anything opens the stores, since even that can change a file's times. It changes nothing. */
void stamps_find(struct store_stamps *stamps, const struct disk_settings *settings, const struct source *stores);

/* Unless the stores are only read, this durably ends their stamp, also for a disk that has no read cache. */
int stamps_begin_run(struct store_stamps *stamps, const struct disk_settings *settings, const struct source *stores,
                     struct failure *failure);

/* Gives the stores the stamp `next`, as far as it can. Nothing may touch them afterwards. */
void stamps_end_run(const struct store_stamps *stamps, const struct disk_settings *settings,
                    const struct source *stores);

/* Removes what was noted about one store. */
void stamps_forget(const struct source *store);

/* ---- read_caching.c ---- */

/* Descriptors and plain memory, as all resources are. It starts zeroed. */
struct read_caching {
    const struct disk_settings *settings;
    const struct source *stores;
    struct store_stamps stamps;
    struct source ssd; /* it is claimed while description.ssd is set */
    bool is_own, is_foreign;
    bool has_index; /* and so `description` is complete */
    struct read_cache_description description;
    struct failure warning; /* empty, or why the cache starts cold or is not used */
};

/*
 * Every disk with stores calls this as soon as they are claimed, with or without --read-cache. Whatever it returns,
 * call read_caching_release.
 */
int read_caching_claim(struct read_caching *caching, const struct disk_settings *settings, const struct source *stores,
                       struct failure *failure);

/* Creates the index, and loads it unless something has been replayed. No stack may have the cache before this. */
int read_caching_load(struct read_caching *caching, bool has_replayed, struct failure *failure);

/*
 * For a worker whose disk is clean and whose stack is closed. It blocks, and keeps *busy_until_ns at a time by which
 * it will have taken its next step.
 */
int read_caching_save(const struct read_caching *caching, _Atomic uint64_t *busy_until_ns, struct failure *failure);

/* Call it last of all that touches the stores, while they are still claimed. */
void read_caching_release(struct read_caching *caching, bool undo);
