/*
 * A snapshot shows a running disk, its *source*, as it was at one moment.
 *
 * Before the source changes a page, it *keeps* the page's old bytes in the snapshot's memfd. A reader, which is in
 * another process, reads a page from the source first and looks in the snapshot afterwards. If the page has not been
 * kept by then, the source had not changed it. So readers take no lock, and the source's store stays a raw image.
 *
 * 1. Only the source's worker keeps pages, under the disk's lock. It may die between any two writes to the memfd.
 * 2. A page is kept once, and what was kept never changes.
 * 3. A snapshot that cannot keep a page *fails*, for good, before the source changes that page. A reader looks for a
 *    failure after it has read, so it gets the right bytes or an error.
 * 4. A reader trusts the source's arena only under a worker that has said that it keeps pages for this snapshot.
 * 5. The source does no I/O for a snapshot. With a spill file the kept pages are a ring, which the readers empty.
 *
 * Every other process can write to the memfd, so each number that is read from it is checked before it is followed.
 */
#pragma once

#include "base/base.h"
#include "core/arena/arena.h"
#include "store/store.h"

/* ---- The quota ---- */

/*
 * The RAM that all the snapshots and clones which descend from one disk may use together. It is a memfd with a *share*
 * for each of them. A share is held by a lock on the memfd, so that of a process which was killed comes free.
 */
struct quota;

enum { QUOTA_SHARES = 1024, QUOTA_NAME_BYTES = 64 };

/* What a share holds: the frames of its disk, and the pages that the source has kept for it. */
enum quota_use { QUOTA_FRAMES, QUOTA_KEPT, QUOTA_USES };

/* Returns a memfd or a negative errno. */
int quota_create(uint64_t limit_bytes);

/* The descriptor stays the caller's, and may be closed at once. */
int quota_open(int fd, struct quota **result);

/* NULL is allowed. */
void quota_close(struct quota *quota);

/* The descriptor that quota_open made for itself. It holds no share. */
int quota_own_fd(const struct quota *quota);

/* Returns a descriptor of the quota that holds a new share until its last copy closes, or -EUSERS if none is left. */
int quota_join(struct quota *quota, unsigned *share);

/* Frees the memory of the shares that nobody holds any more. */
void quota_sweep(struct quota *quota);

/* The rest are for any thread. Two processes may see the same room, so each takes only a little of it at a time. */
uint64_t quota_limit_bytes(const struct quota *quota);
void quota_note(struct quota *quota, unsigned share, enum quota_use use, uint64_t pages);

/* What is neither used nor reserved. The second adds what the share has reserved for that use, and has yet to use. */
uint64_t quota_room_pages(const struct quota *quota);
uint64_t quota_room_for(const struct quota *quota, unsigned share, enum quota_use use);

/* A share counts as holding at least the pages that are reserved for it, so no other can take them. */
uint64_t quota_reserved_pages(const struct quota *quota, unsigned share, enum quota_use use);
void quota_reserve(struct quota *quota, unsigned share, enum quota_use use, uint64_t pages);

/* Whether more is used and reserved than the limit, as when two processes have reserved the same room. */
bool quota_is_exceeded(const struct quota *quota);

/* What messages call the holder of a share. */
struct quota_name {
    char text[QUOTA_NAME_BYTES];
};

void quota_set_name(struct quota *quota, unsigned share, const char *name);
struct quota_name quota_get_name(const struct quota *quota, unsigned share);

/* ---- Making and opening a snapshot ---- */

/* One process's mapping of a snapshot. */
struct snapshot;

struct snapshot_shape {
    uint64_t size_bytes;    /* of the source */
    uint64_t room_bytes;    /* the most that is kept in RAM */
    uint64_t ceiling_bytes; /* if not 0, the most that the kept pages and the frames of its clone may take together */
    uint64_t order;         /* greater than that of every earlier snapshot of the source */
    uint64_t spills;        /* whether there is a spill file */
};

/* Returns a memfd or a negative errno. */
int snapshot_create(const struct snapshot_shape *shape);

/* The descriptor stays the caller's, and may be closed at once. Returns -EPROTO for a snapshot of another format. */
int snapshot_open(int fd, struct snapshot **result);

/* NULL is allowed. */
void snapshot_close(struct snapshot *snapshot);

/* These are for any thread of any process. */

const struct snapshot_shape *snapshot_shape(const struct snapshot *snapshot);

/* 0, or why the snapshot has failed. */
int snapshot_error(const struct snapshot *snapshot);

/* Whether a store's error says that a snapshot, or one that it rests on, can never give those bytes again. */
static inline bool snapshot_error_is_final(int error)
{
    return error == STORE_SNAPSHOT_FULL || error == STORE_SNAPSHOT_STALLED || error == STORE_SNAPSHOT_UNREAD ||
           error == STORE_SNAPSHOT_UNSPILLED || error == STORE_SOURCE_ENDED || error == STORE_SOURCE_RESET;
}

/* Only the first failure counts. */
void snapshot_fail(struct snapshot *snapshot, int error);

/* The old data that it holds, in RAM and in its spill file. */
uint64_t snapshot_kept_bytes(const struct snapshot *snapshot);

/* The most pages of the quota that it could ever need. A ring is counted from the start, and needs no more. */
uint64_t snapshot_most_pages(const struct snapshot *snapshot);

/* Whether the source is still as it was at the snapshot's moment. Only the disk's lock keeps that true. */
bool snapshot_is_current(const struct snapshot *snapshot);

/* Gives the memory of a failed snapshot back to the system and the quota. It can take a while. */
void snapshot_discard(struct snapshot *snapshot);

/* ---- The source's side. All of it needs the disk's lock, unless it says otherwise. ---- */

/* Says that the worker which has this arena open keeps pages from now on (rule 4). */
void snapshot_attach(struct snapshot *snapshot, const struct arena *arena);

/* Counts the kept pages against this share from now on. It needs no lock. Without it, only the shape limits them. */
void snapshot_charge_to(struct snapshot *snapshot, struct quota *quota, unsigned share);

/* Whether the page is inside the snapshot, and can still be read from it. It needs no lock. */
bool snapshot_wants_page(const struct snapshot *snapshot, uint64_t page);

/* The page is inside the snapshot. */
bool snapshot_has_page(const struct snapshot *snapshot, uint64_t page);

/*
 * Keeps FRAME_BYTES for a page that the snapshot lacks, or fails the snapshot. Returns false, having done neither, if
 * the caller must wait for a reader to empty the ring, and try again.
 */
bool snapshot_keep(struct snapshot *snapshot, uint64_t page, const char *bytes, uint64_t now_ns);

/* How long the source waits for that before it fails the snapshot. It covers the restart of a reader's worker. */
#define SNAPSHOT_SPILL_TIMEOUT_NS (3 * SECOND_NS)

/* ---- The reader's side ---- */

/*
 * For the only reader of a snapshot: it will read nothing before this offset again, so the source need not keep that.
 */
void snapshot_give_up_before(struct snapshot *snapshot, uint64_t offset);

/* How many more frames the clone that the snapshot was taken for may have, under the ceiling. For any thread. */
uint64_t snapshot_clone_room_frames(const struct snapshot *snapshot);
void snapshot_note_clone_frames(struct snapshot *snapshot, uint64_t frames);

/*
 * Moves some pages from the ring to the spill file, if the ring is filling up, and returns whether it moved any. It
 * blocks as a buffered write does. Any number of readers may call it at once, and may die in it.
 */
bool snapshot_spill(struct snapshot *snapshot, int spill_fd);

struct snapshot_layer_config {
    struct snapshot *snapshot; /* this and the next two outlive the layer */
    const struct arena *arena; /* the source's */
    int spill_fd;              /* negative without a spill file */
    struct store *source;      /* reads the source as it is now; the layer closes it */
};

/* Makes a read-only store of the snapshot. It closes `source` even if it fails. */
int snapshot_layer_open(const struct snapshot_layer_config *config, struct store **store);
