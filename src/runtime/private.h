/* What the files of runtime/ need from each other. Each section uses only those before it. */
#pragma once

#include "runtime/read_caching.h"
#include "runtime/runtime.h"
#include "runtime/write_logging.h"

#include <limits.h>

/* ---- journal_mark.c: marks that say "this store needs its journal, or its write log" ---- */

struct journal_name {
    char text[PATH_MAX];
};

/* The name by which journals and marks know a store. */
const char *journal_identity_of_source(const struct source *source);

/* One name for all of a disk's stores: the first one's, and a hash of the others'. */
struct journal_name journal_identity_of_stores(const struct source *stores, unsigned count);

/* Returns 1 and the journal's name if the store is marked, 0 if it surely is not, and -EIO if that cannot be told. */
int journal_mark_read(const struct source *store, struct journal_name *journal, struct failure *failure);

/*
 * Returns the first store that is marked or may be, or NULL. The name is empty if the mark cannot be read. The marks of
 * a stripe are set and cleared one by one, so after a crash any of its members may be the only one that has a mark.
 */
const struct source *journal_mark_find(const struct source *stores, unsigned count, struct journal_name *journal);

/* Both make their change durable before they return. A mark that cannot be cleared gives a negative errno. */
int journal_mark_set(const struct source *store, const char *journal, struct failure *failure);
int journal_mark_clear(const struct source *store);

/* ---- journaling.c: a disk's journal, from finding it to removing it ---- */

struct journaling {
    const struct disk_settings *settings;
    const struct source *stores;
    struct source source; /* the journal; it is claimed while `is_held` */
    bool is_held;
    bool is_default;   /* --journal was not given, so the journal's place is beside the first store */
    bool is_recovered; /* the stores have all that the journal held at the start, or the user has given that up */
    char *default_path;
    struct recovery_report report;
};

/*
 * Claims the journal that the settings name or that lies beside the first store, and creates it if the disk will write
 * to one. If there is no journal, it refuses stores that are marked as needing one, whatever the durability mode.
 * Whatever it returns, call journaling_release.
 */
int journaling_claim(struct journaling *journaling, const struct disk_settings *settings, const struct source *stores,
                     uint64_t memory_bytes, struct failure *failure);

/* Replays the journal. The caller has put the open stores and journal in `config`, and this fills in the rest. */
int journaling_recover(struct journaling *journaling, struct recovery_config *config, struct failure *failure);

/* No commit may be sent to the journal until this has succeeded. It blocks. */
int journaling_mark_stores(const struct journaling *journaling, struct failure *failure);

/*
 * Releases the claim. If the journal cannot hold a commit, the stores no longer need it, so their marks are cleared and
 * a default journal's file is removed. Only `report` is kept.
 */
void journaling_release(struct journaling *journaling, bool may_hold_commit);

/* ---- fast_store.c: the store that a write log or a read cache uses whole ---- */

struct fast_store_request {
    const struct disk_settings *settings;
    const char *option;    /* for messages, such as "--read-cache" */
    const char *text;      /* the STORE; it outlives the source */
    const char *magic;     /* the 8 bytes with which the caller's format starts */
    uint64_t create_bytes; /* if not 0, a missing file is created, and any other store must have this size */
    uint64_t least_bytes;
    bool read_only;
};

enum fast_store_contents {
    FAST_STORE_OWN, /* it starts with the magic */
    FAST_STORE_BLANK,
    FAST_STORE_FOREIGN, /* it holds something else, which --force has given up */
};

/*
 * Claims or creates the store, and changes nothing in it. It refuses one that holds foreign data without --force, and
 * a journal, a member of a stripe or (for another use) a write log even then. A failure leaves nothing to release.
 */
int fast_store_claim(struct source *source, const struct fast_store_request *request,
                     enum fast_store_contents *contents, struct failure *failure);

/* Durably zeroes both ends of a foreign store, so that no program takes it for what it was. */
int fast_store_erase(const struct source *source, const struct disk_settings *settings, struct failure *failure);

/* How long one operation on a store may take before the disk is served. */
uint64_t fast_store_timeout_ns(const struct disk_settings *settings);

/* ---- resources.c ---- */

struct resources {
    const struct disk_settings *settings;
    bool is_inherited;  /* an earlier worker has served from them */
    int arena_fd;       /* negative until there is an arena */
    int spill_fd;       /* negative without --spill */
    int overlay_map_fd; /* negative without --overlay */
    int heap_fd;        /* negative without --compress */
    struct source sources[LAYOUT_MAX_MEMBERS];
    unsigned source_count;
    uint64_t stripe_bytes; /* 0 with fewer than two stores */
    struct journaling journaling;
    struct read_caching read_caching;
    struct write_logging write_logging;
    struct stack_shapes *shapes; /* in memory that is shared with forked processes; the first worker fills it in */
    struct signature contents;
    uint32_t sector_bytes;
};

struct health_log;

/*
 * Opens the disk's stores and its journal on `loop`. For inherited resources the stack is lazy. The log may be NULL,
 * and so may the gauge unless the disk compresses.
 */
int resources_open_stack(const struct resources *resources, struct loop *loop, struct health_log *log,
                         struct compress_gauge *gauge, struct stack **stack, struct failure *failure);

/* ---- health_log.c. Every call but the first accepts NULL, for a disk that logs nothing. ---- */

/* The name must outlive the log. Returns 0 or a negative errno. */
int health_log_start(const char *disk_name, struct health_log **result);

/*
 * Notes that something is failing with this negative errno, or (0) that it works. The topic is its name, and must last
 * until health_log_stop. Any thread may call these, even after health_log_stop, and they never wait for the log.
 */
void health_log_note(struct health_log *log, const char *topic_name, int error);

/* The same, with the store's name as the topic. The line then also says what the store knows of the cause. */
void health_log_note_store(struct health_log *log, const struct store *store, int error);

/* The same for a read cache, whose failure costs only time. */
void health_log_note_read_cache(struct health_log *log, const char *name, int error);

/* Notes that the write log has been given up. */
void health_log_note_write_log(struct health_log *log, const char *name, int error);

/* Ends the thread. Call it before the stores are closed. It is safe to call it twice. */
void health_log_stop(struct health_log *log);
void health_log_free(struct health_log *log);

/* ---- live_settings.c ---- */

/* The most data that a disk of this size may hold under these settings. */
uint64_t live_memory_bytes(const struct disk_settings *settings, uint64_t size_bytes);

/* ---- growth.c ---- */

/* The growing of a stack's only member. It starts out zeroed, and lasts as long as the loop. */
struct store_growth {
    atomic_int result; /* -EAGAIN while it goes on, and then the rest belongs to the loop's thread */
    struct loop *loop;
    struct stack *stack;
    uint64_t size_bytes;
    struct loop_task task;
    struct loop_timer timer;
};

/* It does nothing while an earlier growth goes on. */
void store_growth_begin(struct store_growth *growth, struct loop *loop, struct stack *stack, uint64_t size_bytes);

/* ---- disk_thread.c ---- */

struct disk_thread_config {
    const char *name; /* it is copied */
    const struct resources *resources;
    struct budget *budget;
    bool logs_health;
};

/* Starts the thread, and waits until it has opened the disk. A failure leaves nothing behind. */
int disk_thread_start(const struct disk_thread_config *config, struct disk_thread **result, struct failure *failure);

/* Waits until the thread has tried once to open the stores, or until the deadline (see clock_join_deadline). */
void disk_thread_await_stores(struct disk_thread *thread, const struct timespec *deadline);

/* Gives the disk and its stack the delay, the rate and the timeout that its settings have now. */
void disk_thread_retune(struct disk_thread *thread);

/* Ends the thread. Returns false if a store has not closed by the deadline, and then nothing may be freed. */
bool disk_thread_halt(struct disk_thread *thread, const struct timespec *deadline);

/* Closes the disk and frees everything. The thread must have ended. */
void disk_thread_free(struct disk_thread *thread);
