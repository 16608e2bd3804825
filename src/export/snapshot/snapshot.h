/*
 * The protocol between a disk and a *dependant*: a snapshot disk, a clone, or a command that reads a snapshot.
 *
 * Each dependant has a *link* to its source, which is a pair of packet sockets. It sends a wish, and the source grants
 * it a snapshot (core/snapshot/snapshot.h) by passing descriptors. From then on it asks there for what it cannot find
 * in the source's arena. The keepers of both hold their ends, so a link outlives workers, and it closes only when one
 * of the two has ended. That is how each learns of the other's end, even after SIGKILL.
 */
#pragma once

#include "base/base.h"
#include "core/disk/disk.h"
#include "core/snapshot/snapshot.h"
#include "store/store.h"

/* How many snapshots may lie between a disk and the first of its ancestors. */
enum { SNAPSHOT_MAX_DEPTH = 16 };

/* What a dependant asks for. It may be sent to another process. */
struct snapshot_wish {
    struct quota_name name; /* for messages, until snapshot_link_set_name */
    uint64_t room_bytes;    /* as in struct snapshot_shape; 0 leaves it to the source */
    uint64_t ceiling_bytes;
    uint32_t reserves;   /* it wants room in the quota for changes to every page, its own and the source's */
    uint32_t compresses; /* its own changes then need a little more, at worst */
};

/* The descriptors of a grant. Only the last may be missing. */
enum { GRANT_SNAPSHOT_FD, GRANT_ARENA_FD, GRANT_QUOTA_FD, GRANT_SPILL_FD, GRANT_FDS };

struct snapshot_grant {
    uint32_t share;        /* of the quota; its descriptor holds it */
    uint32_t depth;        /* 1 if the source is no clone */
    uint32_t is_first;     /* the snapshot was taken for this dependant, and not for an earlier one */
    uint32_t sector_bytes; /* that the source shows to its clients */
    uint64_t lacks_bytes;  /* if not 0, the quota is that much short of what the wish would reserve, and none is */
};

/* ---- The dependant's end ---- */

/* It is descriptors and shared mappings, with no thread, so its holder may fork. */
struct snapshot_link;

/*
 * Makes a link's two sockets and sends the wish, with the spill file unless that is negative. The caller keeps ends[0],
 * and sees to it that the source gets ends[1]. Returns 0 or a negative errno.
 */
int snapshot_link_begin(const struct snapshot_wish *wish, int spill_fd, int ends[2]);

/* Takes the socket, and waits for the grant. Returns -ECONNRESET if the source's worker died before it answered. */
int snapshot_link_await(int socket_fd, struct snapshot_link **result, struct failure *failure);

/* NULL is allowed. The source forgets the dependant once every process has closed the link. */
void snapshot_link_close(struct snapshot_link *link);

/* Writes the link, which may be NULL, to a hand-over, or reads it. */
void snapshot_link_hand_over(struct handover *handover, struct snapshot_link **link);

struct snapshot *snapshot_link_snapshot(const struct snapshot_link *link);
struct quota *snapshot_link_quota(const struct snapshot_link *link);
struct snapshot_grant snapshot_link_grant(const struct snapshot_link *link);
void snapshot_link_set_name(const struct snapshot_link *link, const char *name);

/* What the dependant's own frames count against: the quota, and the ceiling of a snapshot that was taken for it. */
struct outer_limit *snapshot_link_limit(struct snapshot_link *link);

/* Passes the source's end of a new link on, so that its dependant gets this same snapshot. It never blocks. */
int snapshot_link_share(const struct snapshot_link *link, int socket_fd);

/*
 * Makes a read-only source of the snapshot. The link and the text outlive it, and only one store of it may be open at a
 * time. Releasing it closes this process's socket, so the link is then fit only for snapshot_link_close.
 */
int snapshot_link_source(struct snapshot_link *link, const char *text, struct source *source, struct failure *failure);

/* ---- The source's end. All of it belongs to the loop's thread. ---- */

struct responder;

struct responder_config {
    struct loop *loop;
    struct disk *disk;
    int socket_fd; /* it stays the caller's */

    /* None of these may destroy the responder, except the last. Each takes the descriptor, which may be -1. */
    void (*wished)(void *context, const struct snapshot_wish *wish, int spill_fd);
    void (*shared)(void *context, int socket_fd); /* see snapshot_link_share */
    void (*ended)(void *context);                 /* the link is of no more use, and none of its reads is parked */
    void *context;
};

/* Returns 0 or a negative errno. */
int responder_create(const struct responder_config *config, struct responder **result);

/* Call it from `ended`, or once the disk thread has ended. NULL is allowed. */
void responder_destroy(struct responder *responder);

/* The two answers to a wish. The descriptors stay the caller's. After a refusal the link ends. */
void responder_grant(struct responder *responder, struct snapshot_grant grant, const int fds[GRANT_FDS]);
void responder_refuse(struct responder *responder, const struct failure *reason);

/* For a link that an earlier worker had: has the dependant ask again for whatever it is waiting for. */
void responder_resume(struct responder *responder);

/* Whether the dependant has gone, even if `ended` is yet to be called. */
bool responder_is_abandoned(const struct responder *responder);
