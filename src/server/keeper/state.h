/* The state of the keeper, and what the files of this module offer each other. */
#pragma once

#include "base/base.h"
#include "server/control/control.h"
#include "server/frontend/frontend.h"
#include "server/keeper/backoff.h"
#include "server/keeper/fallback_control.h"
#include "server/keeper/keeper.h"

/* What the keeper knows of its latest worker. */
struct worker_record {
    pid_t pid;            /* 0 once it has ended */
    uint64_t ready_ns;    /* when it began to serve; 0 until then */
    struct outcome start; /* has an error if it could not start */
    bool has_died;        /* the liveness lock says so, though waitpid does not yet */
    bool awaits_detach;   /* it has sent MESSAGE_DETACH, and has had no answer */
    bool awaits_growth;   /* the same for MESSAGE_GROW */
};

struct keeper {
    struct keeper_process *process;
    struct disk_table *table;
    struct frontends *frontends;
    struct channel *channel;
    struct shared_state *shared;
    struct descriptor_store *descriptors;
    pid_t pid;

    struct loop *loop;
    struct loop_watch signals, messages;

    struct worker_record worker;
    unsigned restart_count;
    struct backoff backoff;
    struct log_limit death_lines;
    struct loop_timer start_timer, liveness_timer;

    struct fallback_control fallback;
    struct loop_timer fallback_timer;
    uint64_t fallback_ns; /* when the fallback control is due; NEVER_NS while a worker serves */

    struct upgrades upgrades;
    int previous_program_fd;   /* from an upgrade until a worker of the new program serves; otherwise -1 */
    bool has_inherited_worker; /* the worker runs the program that was there before the upgrade */
    struct loop_timer resume_timer;

    struct helper helper;
    bool device_must_grow;  /* the disk has a new size, and no helper process has been started for that */
    bool has_served;        /* some worker has been ready */
    bool has_announced;     /* the world has been told that the server is ready */
    bool is_finished;       /* no other worker is to be started */
    struct outcome outcome; /* what keeper_run returns */
};

/* ---- helper_jobs.c ---- */

/* In a new child: closes its copies of the descriptors that would otherwise hide the keeper's death. */
void keeper_leave(struct keeper *keeper);

/* For `prepare` in struct helper. */
void keeper_prepare_helper(struct helper *helper);

/* One helper process runs at a time, so a job may have to wait for another. */
void keeper_start_next_helper(struct keeper *keeper);

/* ---- change.c ---- */

/* Acts on MESSAGE_DISK_CLOSED. */
void keeper_remove_closed_disk(struct keeper *keeper, disk_id id);

/* Between two workers: removes the disks that were stopped by force, or whose removal a worker's death cut short. */
void keeper_remove_stopped_disks(struct keeper *keeper);

/* Acts on MESSAGE_SET, MESSAGE_RELOAD or MESSAGE_TRY_RELOAD, and answers it. */
void keeper_change(struct keeper *keeper, struct message *request);

/* ---- upgrade.c ---- */

/* Goes on as the program that is now installed. It returns only if that is refused, and then nothing has changed. */
int keeper_upgrade(struct keeper *keeper, struct failure *failure);

/* Goes on as the previous program, because the new one's worker did not start. It returns only if that fails too. */
void keeper_roll_back(struct keeper *keeper, const struct failure *cause);

/* The first worker of the new program serves, so there is no going back. It does nothing at any other time. */
void keeper_confirm_upgrade(struct keeper *keeper);

/*
 * In the new program: fills a keeper in from the hand-over. After a failure, and after a rehearsal, the process must
 * exit without releasing anything, since the old worker is still using it all.
 */
int keeper_receive(struct keeper *keeper, int socket_fd, bool is_rehearsal, struct failure *failure);
