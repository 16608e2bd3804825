/*
 * What the files of the bench module share.
 *
 * A subject is one thing to measure, reached in one way: a disk through NBD, for example, or a plain file. The plan
 * lists the subjects. A trial measures one of them: it opens the subject as a medium, and runs each phase on that.
 */
#pragma once

#include "base/base.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* bench.c */

#define DD_BLOCK_BYTES (64 * KIB)
#define BONNIE_BLOCK_BYTES (8 * KIB)

enum { SUBJECTS_MAX = 16 };

/* The calls by which a subject is read and written. */
enum access {
    ACCESS_MEMORY,
    ACCESS_PAGE_CACHE,
    ACCESS_EMBEDDED,
    ACCESS_CLIENT,
    ACCESS_NBD,
    ACCESS_PATH,
};

struct subject {
    const char *name;
    enum access access;
    unsigned mapping;   /* for ACCESS_CLIENT */
    bool wired;         /* for a temporary disk */
    const char *driver; /* the block driver, for a temporary disk that is to be a block device */

    /* For a temporary disk, these two are known only once it runs. */
    char place[PATH_MAX]; /* a disk's name, a URI or a path */
    pid_t server_pid;     /* 0 if there is none, or it is not known */
};

struct plan {
    const char *target; /* NULL to compare temporary disks */
    bool writes;
    uint64_t size_bytes; /* a multiple of DD_BLOCK_BYTES; a target may turn out smaller */
    uint64_t phase_ns;
    char device[32]; /* the block device of the target, if that is a running disk that has one */

    struct subject subjects[SUBJECTS_MAX];
    size_t subject_count;
};

/* medium.c */

struct medium {
    /* These move all of the range or return a negative errno. Buffers and ranges are aligned to 4 KiB. */
    int (*read)(const struct medium *medium, void *buffer, size_t length, uint64_t offset);
    int (*write)(const struct medium *medium, const void *buffer, size_t length, uint64_t offset);
    const char *method; /* a constant, for people */
    uint64_t size_bytes;
    pid_t peer_pid; /* the process that listens, for an NBD socket of this machine; otherwise 0 */

    unsigned char *memory;
    int fd;
    struct weir_disk *disk;
    struct nbd_handle *nbd;
};

/* Whatever it returns, end with medium_close. */
int medium_open(struct medium *medium, const struct plan *plan, const struct subject *subject, struct failure *failure);
void medium_close(struct medium *medium);

/* phases.c */

#define COUNT_UNKNOWN UINT64_MAX

/* Each count is the sum over all threads of a process. */
struct process_counts {
    uint64_t cpu_ns, switches, faults;
};

struct counters {
    uint64_t elapsed_ns;
    struct process_counts client, server;
    uint64_t machine_switches, machine_shootdowns;
};

enum { PHASE_COUNT = 11 };

struct workload;

struct phase {
    const char *key, *title;
    int (*step)(struct workload *workload); /* reads or writes one block */
    uint64_t block_bytes;
    bool writes;
    bool is_first_pass; /* it ends at the end of the data, and does not wrap around */
    bool has_partner;   /* a second thread runs too; without one, a change of mapping causes no TLB shootdown */
};

extern const struct phase phases[PHASE_COUNT];

struct row {
    uint64_t blocks; /* 0 if the phase was not run */
    uint64_t span_bytes;
    struct counters counters;
};

struct measurements {
    atomic_uint current_phase; /* for progress, which another process draws */
    struct row rows[PHASE_COUNT];
};

/* Without plan->writes, nothing is written. A failure keeps the rows so far. */
int phases_run(const struct plan *plan, const struct medium *medium, pid_t server_pid,
               struct measurements *measurements, struct failure *failure);

/* trial.c */

enum trial_state { TRIAL_SKIPPED, TRIAL_FAILED, TRIAL_MEASURED };

struct trial {
    enum trial_state state;
    struct failure reason; /* why it was skipped or failed */
    const char *method;    /* NULL if it was skipped */
    struct measurements measurements;
};

/*
 * The trial must be zeroed, and in memory that child processes share. A signal that would end this process takes effect
 * once the temporary disk is gone. The call fails only if that disk is left behind.
 */
int trial_run(const struct plan *plan, size_t subject_index, struct trial *trial, struct failure *failure);

/* results.c: these print the trials, of which there is one for each of the plan's subjects. */

int results_print_table(const struct plan *plan, const struct trial *trials, struct failure *failure);
int results_print_json(const struct plan *plan, const struct trial *trials, struct failure *failure);
