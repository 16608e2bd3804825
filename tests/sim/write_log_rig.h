/*
 * A write log over model stores, with a caller that keeps the store contract and knows what each page may hold. The
 * worker can die and the power can fail between any two events, also during a replay.
 */
#pragma once

#include "fault_layer.h"
#include "store/write_log/write_log.h"

enum { LOG_PAGE_BYTES = 4096, LOG_RIG_MEMBERS = 3, LOG_RIG_PAGES = 96 };

struct log_rig_settings {
    unsigned member_count;
    struct store_settings members[LOG_RIG_MEMBERS], ssd;
    uint64_t buffer_bytes;
    struct write_log_tuning tuning;
};

/* What was going on at a power cut. One cut may count for several. */
enum log_step {
    STEP_AT_REST,
    STEP_WRITE_RECORD,
    STEP_FLUSH_LOG,
    STEP_WRITE_MEMBER,
    STEP_FLUSH_MEMBER,
    STEP_WRITE_HEADER,
    STEP_WRITE_HEADER_COPY,
    STEP_READ_MEMBER,
    STEP_READ_LOG,
    LOG_STEPS,
};

enum log_phase { PHASE_SERVING, PHASE_GIVING_UP, PHASE_GIVEN_UP, PHASE_REPLAY, PHASE_BEGINNING, LOG_PHASES };

struct log_tally {
    uint64_t cuts[LOG_PHASES][LOG_STEPS];
    uint64_t replays, deaths, flushes, drains, errors, stale_logs;
};

/* The changes that were ever submitted to a page are its *versions*. Version 0 is what it held at first. */
struct page_history {
    uint8_t ops[256];             /* the store_op of each version */
    uint8_t missing_sectors[256]; /* at the end of each version's page, because the member ended before them */
    uint8_t newest;               /* submitted */
    uint8_t ended;                /* acknowledged, by this worker */
    uint8_t unflushed;            /* acknowledged since the last flush was submitted, or 0 */
    uint8_t durable;              /* promised by a flush */
    bool is_changing;
};

struct log_call {
    struct store_io io;
    struct log_rig *rig;
    unsigned member;
    struct iovec segments[2];
    uint8_t *bytes;
    uint8_t versions[LOG_RIG_PAGES]; /* by page: the oldest that a read may see, or the one that a flush covers */
    uint8_t durable_versions[LOG_RIG_PAGES];
    TAILQ_ENTRY(log_call) link;
};

struct log_rig {
    struct world world;
    struct log_rig_settings settings;
    struct model_store models[LOG_RIG_MEMBERS + 1]; /* the members, and then the SSD */
    struct fault_layer faults[LOG_RIG_MEMBERS + 1];
    struct fault_layer *ssd;
    struct page_history pages[LOG_RIG_MEMBERS][LOG_RIG_PAGES];
    struct log_tally tally;

    /* What the keeper has, and the members' mark. */
    int buffer_fd;
    uint64_t last_run, marked_run;

    /* What the worker has. */
    struct write_log_host host;
    struct write_log *log;
    struct store *stores[LOG_RIG_MEMBERS];
    struct event poll;
    uint64_t idle_polls, polled_ns;
    TAILQ_HEAD(, log_call) calls;
    bool is_flushing[LOG_RIG_MEMBERS];

    /* The caller may set these. */
    int mark_error;             /* what clearing the marks answers */
    bool is_ssd_gone;           /* a new worker cannot open it */
    bool may_lose_unflushed;    /* a member has failed, so a read may miss what no flush has covered */
    unsigned start_cut_percent; /* the chance that each replay or beginning is set to be interrupted */
    const char *identity;

    /* The caller may read these. */
    int last_error, log_error, member_error;
    bool was_given_up;
    struct write_log_report report;
    struct failure failure;

    struct store_waiter waiter;
    enum log_phase phase;
    uint64_t events_to_cut;
    bool is_waiting, was_cut;
};

/* The world is initialised. It leaves the disk stopped, on a blank SSD. */
void log_rig_init(struct log_rig *rig, const struct log_rig_settings *settings);
void log_rig_destroy(struct log_rig *rig);

/* One try to replay the log of a stopped disk. It clears the mark if it succeeds. */
int log_rig_replay(struct log_rig *rig, struct write_log_permission permission);

/* Replays until that succeeds, checks the members, begins a run and starts a worker. */
void log_rig_start(struct log_rig *rig);

/* These end all calls without an answer. The first starts a new worker, and the others leave the disk stopped. */
void log_rig_kill_worker(struct log_rig *rig);
void log_rig_kill_server(struct log_rig *rig);
void log_rig_cut_power(struct log_rig *rig);

/* The member grows by zeroes. If the disk is running, that is between two workers. */
void log_rig_grow(struct log_rig *rig, unsigned member, uint64_t added_bytes);

/* Drains every member, stops, and checks that the log is not needed. */
void log_rig_stop(struct log_rig *rig);

/* Whether a change may be submitted to these pages: none is in flight there, and they have versions left. */
bool log_rig_may_change(const struct log_rig *rig, unsigned member, uint64_t first_page, uint64_t page_count);

/* The caller sets the op and its flags. Each answer is checked as it comes, and its error goes to last_error. */
void log_rig_submit(struct log_rig *rig, unsigned member, struct store_io io, uint64_t first_page, uint64_t page_count);

void log_rig_run_for(struct log_rig *rig, uint64_t duration_ns);

/* Runs until no call is left, and returns last_error. */
int log_rig_settle(struct log_rig *rig);

uint64_t log_rig_page_count(const struct log_rig *rig, unsigned member);

/* Whether the member itself durably holds the newest version of the page. */
bool log_rig_is_stored(const struct log_rig *rig, unsigned member, uint64_t page);

/* Fails unless the members themselves durably hold all that was flushed. */
void log_rig_check_members(struct log_rig *rig);
