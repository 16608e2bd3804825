/*
 * A layer that makes changes durable in a log on a fast store, and writes them to the slow stores later. One log
 * serves all the members of a disk. docs/internals/write-log.md gives its rules, and docs/reference/formats.md its
 * bytes.
 *
 * A *run* is one use of a log, from a disk's start to its stop, under a random id. It has three stages:
 *
 *   before any worker   write_log_replay applies what the last run left, and write_log_begin starts the next
 *   in each worker      write_log_open, write_log_attach for each member, and write_log_poll
 *   after the last      write_log_is_needed says whether the stores can do without the log
 *
 * The log is read only by a replay. While a disk runs, all that the stores lack is also in the *buffer*: a memfd that
 * outlives workers. The layer starts no thread and reads no clock, so that the simulator can run it.
 */
#pragma once

#include "base/base.h"
#include "store/store.h"

#define WRITE_LOG_MAGIC "WEIRWLOG"
#define WRITE_LOG_LEAST_BYTES MIB
#define WRITE_LOG_MOST_FILE_BYTES (1024 * GIB) /* of a log that Weir creates */
#define WRITE_LOG_LEAST_BUFFER_BYTES (64 * KIB)
#define WRITE_LOG_MOST_BUFFER_BYTES (256 * MIB)

/* ---- Between two runs ---- */

/* The open and fenced stores of a disk that is not running. */
struct write_log_stores {
    struct store_waiter *waiter;
    struct store *log;
    struct store *const *members;
    unsigned member_count;
    const char *identity; /* names the members in a way that outlasts a reboot */
};

struct write_log_permission {
    uint64_t needed_run; /* the run that the members' marks name, or 0 if they have none */
    bool may_take_over;  /* a log that holds nothing to replay may be another disk's, or have a damaged header */
    bool force;          /* replay all that is intact, although a check says that it is unsafe */
};

struct write_log_report {
    bool replayed;
    uint64_t data_bytes, zeroed_bytes;
};

/*
 * Makes all that the log holds durable in the members, and empties the log. The marks may be cleared afterwards. It is
 * safe to interrupt and repeat, and nothing is written until the whole log has been checked. The refusals are
 * -ENOMEDIUM (a blank log where one is needed), -EMEDIUMTYPE (another disk's), -ESTALE (another run's, or the members
 * have been written to since), -EBADMSG (damage) and -EPROTO (a newer version).
 */
int write_log_replay(const struct write_log_stores *stores, struct write_log_permission permission,
                     struct write_log_report *report, struct failure *failure);

/*
 * Starts a run, whose id is not 0, on a log that write_log_replay has accepted. Returns the run's buffer, which holds
 * at most buffer_bytes, or a negative errno. Mark the members with the run before the layer is opened.
 */
int write_log_begin(const struct write_log_stores *stores, uint64_t run, uint64_t buffer_bytes,
                    struct failure *failure);

/* Whether the log may hold anything that a replay would apply. No worker may be using the buffer. */
bool write_log_is_needed(int buffer_fd);

/* ---- The layer ---- */

/* What the layer needs from whoever runs it. Each is called on the stores' thread. */
struct write_log_host {
    uint64_t (*now_ns)(struct write_log_host *host);
    /* Asks for a write_log_poll soon. */
    void (*wake)(struct write_log_host *host);
    /* A member began to fail with this negative errno, or (0) has caught up again. */
    void (*health_changed)(struct write_log_host *host, const struct store *member, int error);
    /* The log has failed with this error, and will not be used again. */
    void (*log_failed)(struct write_log_host *host, int error);
    /*
     * Durably clears the members' marks, so that the run is never replayed. It may block, and is tried until it works.
     */
    int (*clear_marks)(struct write_log_host *host);
};

/* The options of the same names. */
struct write_log_tuning {
    uint64_t delay_ns, store_timeout_ns, max_rate;
};

struct write_log_config {
    struct write_log_host *host;
    int buffer_fd;     /* from write_log_begin; it stays the caller's */
    const char *name;  /* of the log; it outlives the layer */
    struct store *log; /* the layer fences and closes it; NULL if it cannot be opened, which counts as its failure */
    int open_error;    /* why `log` is NULL */
    bool wired;        /* allocate and lock the buffer now */
    struct write_log_tuning tuning;
};

struct write_log;

/*
 * Takes on whatever an earlier worker left in the buffer. That includes all that it flushed, but perhaps not its later
 * changes, which the caller must send again. A failure closes the log.
 */
int write_log_open(const struct write_log_config *config, struct write_log **result, struct failure *failure);

/*
 * Returns the store that stands for the member of that index, with blocks of 4 KiB. Closing it closes `below`. The
 * layer works only while every member is attached, and has passed its fence.
 */
struct store *write_log_attach(struct write_log *log, unsigned index, struct store *below);

/*
 * Does all the layer's work, and returns when it next wants to run, or NEVER_NS. Call it then, and after each `wake`.
 */
uint64_t write_log_poll(struct write_log *log);

/* A new delay also applies to the changes that the log already holds. */
void write_log_retune(struct write_log *log, struct write_log_tuning tuning);

/* Writes nothing. Close the members' stores first. NULL is allowed. */
void write_log_close(struct write_log *log);

/* ---- The layer on an event loop, as a stack has it ---- */

/* All that this points to outlives the layer. */
struct write_log_description {
    const struct source *source;
    int buffer_fd;
    bool wired;
    struct write_log_tuning tuning;

    /* These are as in struct write_log_host. */
    void (*health_changed)(void *observer, const struct store *member, int error);
    void (*log_failed)(void *observer, const char *name, int error);
    void *observer;
    int (*clear_marks)(const void *marks, void *observer);
    const void *marks;
};

/* The caller sets the first two fields, and zeroes the rest. */
struct looped_write_log {
    const struct write_log_description *description;
    struct loop *loop;

    struct write_log *log; /* NULL until the first member is covered */
    struct write_log_host host;
    struct loop_task poll_task;
    struct loop_timer poll_timer;
};

/* Puts the layer over a member's store, and opens the layer first if need be. A failure closes the store. */
int looped_write_log_cover(struct looped_write_log *looped, unsigned member, struct store **store,
                           struct failure *failure);

/* Close the members' stores first. */
void looped_write_log_close(struct looped_write_log *looped);
