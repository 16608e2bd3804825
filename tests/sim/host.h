/* One disk, with what its worker gives it: an arena, stores, a clock and a disk thread. */
#pragma once

#include "oracle.h"
#include "stacking.h"

#include <setjmp.h>

/* The process that all disks of a machine share. */
struct worker {
    /* Each write to an arena takes one from this. The worker dies just before the last; 0 spares it. */
    uint64_t arena_writes_to_live;
    jmp_buf death;
};

enum { HOST_MAX_MODELS = SIM_MAX_STORES + 1 + FAST_STORE_KINDS };

struct host {
    struct disk_host hooks;
    struct world *world;
    struct worker *worker;
    struct disk_settings settings;
    char name[4];
    uint64_t size_bytes, memory_bytes;
    uint64_t limit_bytes;      /* the budget now; its arena has room for memory_bytes */
    uint64_t least_timeout_ns; /* of the store timeouts that it has had */
    uint64_t retuned_ns;       /* when it was last given a store timeout */
    uint64_t sure_bytes;       /* the memory that it can count on, whatever other disks do */
    struct layout layout;
    struct model_store stores[HOST_MAX_MODELS]; /* the members, any journal, and then any fast stores */
    struct fault_layer layers[HOST_MAX_MODELS]; /* one over each of those; the disk or its stack is given these */
    unsigned fast_count;
    struct stacking stack;
    struct oracle oracle;
    int arena_fd;
    struct disk *disk; /* NULL between workers */

    uint64_t safe_before_ns; /* with a journal: what the disk last said that a power cut would spare */
    uint64_t caught_up_ns;   /* with a journal: when every epoch was last seen to be retired */

    struct event poll;
    bool fenced; /* the last worker's I/O may still land, so there has been no disk_poll yet */
    uint64_t polled_activity, idle_polls, idle_since_ns;
    unsigned heap_steps; /* changes to the compressed heap during those polls */

    int commit_error;              /* what before_commit answers */
    unsigned recovery_cut_percent; /* the chance that each recovery is set to be interrupted */
    unsigned alteration_percent;   /* the chance that a store has changed at each reboot */

    unsigned stepped_percent;     /* the chance that a write takes its steps as separate events */
    uint64_t step_ns;             /* the longest pause between two of those */
    TAILQ_HEAD(, writer) writers; /* those that are between steps */

    bool holding_writes;
    uint64_t obstructed_ns; /* when the simulator last kept it from working, other than through its stores */
    TAILQ_HEAD(, client_request) requests;
    TAILQ_HEAD(, client_pin) pins;
    unsigned request_count, pinned_frames;
    unsigned gap_zeroes; /* how many zeroes and trims have crossed a gap */
};

void host_init(struct host *host, struct world *world, struct worker *worker, const struct settings *settings,
               unsigned index);
void host_destroy(struct host *host);

/* Opens the disk on its arena. The first disk_poll comes after fence_ns. */
void host_open(struct host *host, struct budget *budget, uint64_t fence_ns);

/* Gives the open disk the host's size, if that is larger. */
void host_finish_growing(struct host *host);

/* Ends the disk abruptly, wherever it is. Its I/O in flight may still land. */
void host_close(struct host *host);

/* After host_close: late I/O lands or vanishes, and a power cut takes what it likes of the unflushed writes. */
void host_end_io(struct host *host, bool cuts_power);

/* After host_end_io: loses the arena, recovers, checks what the stores kept, and starts the oracle afresh from that. */
void host_reboot(struct host *host);

void host_allow_submissions(struct host *host, bool allow);

static inline bool host_has_journal(const struct host *host)
{
    return host->settings.store_count && host->settings.durability == DURABILITY_DEFERRED;
}

static inline struct model_store *host_journal(struct host *host)
{
    return &host->stores[host->settings.store_count];
}

static inline struct fault_layer *host_journal_layer(struct host *host)
{
    return &host->layers[host->settings.store_count];
}

/* Its members and its journal. */
static inline unsigned host_home_count(const struct host *host)
{
    return host->settings.store_count + host_has_journal(host);
}

static inline unsigned host_model_count(const struct host *host)
{
    return host_home_count(host) + host->fast_count;
}

static inline bool host_is_stacked(const struct host *host)
{
    return host->fast_count || host->settings.stack.is_overlay || host->settings.stack.compression;
}

/* Whether its changes have nowhere to go but its memory. */
static inline bool host_may_fill(const struct host *host)
{
    return (!host->settings.store_count || host->settings.stack.is_overlay) && !host->stack.fast[FAST_SPILL];
}

static inline bool host_is_durable(const struct host *host)
{
    return host->settings.store_count && !host->settings.spill && !host->settings.stack.is_overlay;
}

/* The disk's size as the core sees it. */
static inline uint64_t host_spread_bytes(const struct host *host)
{
    return islands_spread_end(host->settings.islands, host->size_bytes);
}

/* How much of a range of the disk lies in the island in which it starts. */
static inline uint64_t host_island_run(const struct host *host, uint64_t offset, uint64_t length)
{
    return islands_run(host->settings.islands, islands_spread(host->settings.islands, offset), length);
}

/* Checks that the stores durably hold all that was promised for this range, unless a write log may hold it instead. */
void host_check_durable(struct host *host, uint64_t offset, uint64_t length);

/* Checks that a sync which began with this view has gone all the way down: the models need no log to hold it. */
void host_check_drained(struct host *host, struct view view);

/* What the status of its stores says that a drain would have to move, found by walking each stack from its top. */
uint64_t host_undrained_bytes(const struct host *host);

/* The disk as its stores durably hold it. The caller frees it. */
uint8_t *host_durable_image(const struct host *host);

/* Whether any of its stores has ever failed or hung. */
bool host_has_had_trouble(const struct host *host);

/*
 * A new store timeout also applies to what already waits. So an operation that waits for a slow log can time out at
 * that moment, before the log has been given up.
 */
bool host_was_retuned_behind_slow_log(const struct host *host);

/* When the simulator last hindered the disk in any way. It may be in the future. */
uint64_t host_hindered_ns(const struct host *host);

/* The longest that any of its stores takes over a page. */
uint64_t host_page_ns(const struct host *host);

/* The longest that its stores take over all the zeroes that have crossed the gaps of a sparse disk. */
uint64_t host_gaps_ns(const struct host *host);
