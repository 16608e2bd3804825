/* What each dependant of a disk holds: a snapshot, a share of the quota, and descriptors that the keeper copies. */
#pragma once

#include "export/snapshot/snapshot.h"
#include "server/worker/freezer.h"
#include "server/worker/state.h"

/* What the keeper holds for each dependant. The source holds the share too, since it counts kept pages against it. */
enum role { ROLE_SOCKET, ROLE_SNAPSHOT, ROLE_QUOTA, ROLE_SPILL, ROLES };

/* The descriptors of the quota's promise, and the freezer's note, are labelled as if they were two more shares. */
enum { SHARE_OF_PROMISE = QUOTA_SHARES, SHARE_OF_NOTE };

struct taken {
    struct snapshot *snapshot;
    ino_t inode;
    unsigned share; /* the one that its pages count against */
    bool is_discarded;
};

struct dependant {
    struct dependants *all;
    struct responder *responder;
    int fds[ROLES];      /* -1 for none */
    unsigned share;      /* meaningful once it has ROLE_QUOTA */
    struct taken *taken; /* NULL until its moment has come */
    struct snapshot_wish wish;
    enum { STAGE_NEW, STAGE_QUEUED, STAGE_WAITING, STAGE_TAKEN, STAGE_GRANTED, STAGE_REFUSED } stage;
    bool is_first; /* the snapshot was taken for it */
    TAILQ_ENTRY(dependant) link;
};

struct dependants {
    struct served_disk *served;
    struct disk *disk;
    const struct snapshot_link *base; /* NULL unless the disk is a dependant itself */
    TAILQ_HEAD(, dependant) list;
    unsigned count;
    struct quota *quota;       /* NULL while there are no dependants */
    struct passed_fds promise; /* of the quota's memory, if this disk made the quota */
    struct freezer freezer;
    struct loop_timer tidy_timer;
};

#define DEPENDANTS_FOREACH(each, all) \
    for (struct dependant * (each) = TAILQ_FIRST(&(all)->list); (each); (each) = TAILQ_NEXT(each, link))

const char *dependants_disk_name(const struct dependants *all);

struct quota_name dependant_name(const struct dependant *dependant);

/* Has the keeper hold a copy of each descriptor, or drop it. */
void dependants_tell_keeper(const struct dependants *all, enum message_type type, unsigned share, const int *fds,
                            unsigned count);

/* Gives the dependant a share, and first makes the quota if there is none. Returns -EUSERS if all shares are taken. */
int holding_join_quota(struct dependant *dependant);

void holding_drop_quota(struct dependants *all);

/* From here on the disk keeps pages for the snapshot in the dependant's ROLE_SNAPSHOT, if it did not already. */
int holding_begin(struct dependant *dependant);

/* Makes the dependant one more holder of the snapshot that `holder` has. */
int holding_share(struct dependant *dependant, const struct dependant *holder);

/* The dependant is off the list. If the disk goes on, a snapshot that it no longer keeps pages for must fail. */
void holding_end(struct dependant *dependant, bool disk_goes_on);

/*
 * Counts a snapshot's pages against exactly one of its holders. Room for all of them is reserved there while any holder
 * has reserved room for its own frames.
 */
void holding_assign_charge(struct dependants *all, struct taken *taken);

/* Reserves room for changes to every page, in the clone and in this disk. Returns 0, or how many pages are lacking. */
uint64_t holding_reserve(struct dependant *dependant);
