/*
 * Keeping the old bytes of a page for the disk's snapshots, before a write, a zero or a trim changes it.
 *
 * The snapshots are in the order of their moments, and a page is kept for the oldest first. So a page that one snapshot
 * has, every older one has too, and a write to a page that has been kept costs one lookup however many there are.
 */
#include "core/disk/state.h"

#include <errno.h>

/* How often the waiting requests look, all together, whether a snapshot's reader has made room. */
#define SPILL_POLL_NS (250 * MICROSECOND_NS)

enum {
    /* A zero or a trim lets go of the lock after about this many copies. */
    SLICE_COPIES = 256,
    /* How far it reads ahead for the old bytes. */
    AHEAD_PAGES = 512,
};

/* The oldest snapshot that lacks the page, or the count if none does. */
static unsigned first_lacking(const struct snapshots *snapshots, uint64_t page)
{
    unsigned first = snapshots->count;
    for (unsigned at = snapshots->count; at-- > 0;) {
        if (!snapshot_wants_page(snapshots->all[at], page))
            continue;
        if (snapshot_has_page(snapshots->all[at], page))
            break;
        first = at;
    }
    return first;
}

bool snapshots_lack_page(const struct disk *disk, uint64_t page)
{
    return first_lacking(&disk->snapshots, page) < disk->snapshots.count;
}

/* All of the page's bytes, or NULL if some must come from the store. */
static const char *old_bytes(const struct cache *cache, uint64_t page)
{
    uint32_t frame = cache_find(cache, page);
    if (frame == NO_FRAME)
        return cache_absent_is_zero(cache, page) ? cache_zero_frame : NULL;
    return cache_tag(cache, frame).valid == ALL_SECTORS ? cache_bytes(cache, frame) : NULL;
}

enum keeping { KEPT, NEEDS_FILL, NEEDS_SLOT };

/* Adds to `*copies` how many snapshots were given the page. */
static enum keeping keep_page(struct disk *disk, uint64_t page, bool skips_zeroes, unsigned *copies, uint64_t now_ns)
{
    const struct snapshots *snapshots = &disk->snapshots;
    unsigned at = first_lacking(snapshots, page);
    if (at == snapshots->count)
        return KEPT;
    const char *bytes = old_bytes(disk->cache, page);
    if (!bytes)
        return NEEDS_FILL;
    if (skips_zeroes && is_all_zero(bytes, FRAME_BYTES))
        return KEPT;
    for (; at < snapshots->count; at++, ++*copies)
        if (snapshot_wants_page(snapshots->all[at], page) && !snapshot_keep(snapshots->all[at], page, bytes, now_ns))
            return NEEDS_SLOT;
    return KEPT;
}

/* `pages` are those that the request is about to change. The first is the one that could not be kept. */
static enum step await_keeping(struct disk *disk, struct disk_request *request, enum keeping need, struct span pages,
                               uint64_t now_ns)
{
    if (need == NEEDS_SLOT) {
        request->progress.retry_ns = round_up(now_ns + 1, SPILL_POLL_NS);
        return request_park(disk, request, WAIT_RETRY);
    }
    request->progress.old_page_end = pages.start + 1;
    if (!request->progress.failing_since_ns && TAILQ_EMPTY(&disk->waiting[WAIT_FILLER]))
        fill_pages(disk, (struct span){pages.start, MIN(pages.end, pages.start + AHEAD_PAGES)}, FILL_DEMAND, now_ns);
    return fill_await(disk, request, pages.start, now_ns);
}

enum step snapshots_keep_for_write(struct disk *disk, struct disk_request *request, uint64_t now_ns)
{
    struct span pages = {request_fragment(request).page, request_pages(request).end};
    enum keeping keeping = keep_page(disk, pages.start, false, &(unsigned){0}, now_ns);
    if (request->op != DISK_WRITE)
        pages.end = pages.start + 1;
    return keeping == KEPT ? STEP_AGAIN : await_keeping(disk, request, keeping, pages, now_ns);
}

enum step snapshots_keep_for_zero(struct disk *disk, struct disk_request *request, struct span *pages,
                                  bool leaves_zeroes, uint64_t now_ns)
{
    const struct cache *cache = disk->cache;
    unsigned copies = 0;
    uint64_t page = pages->start;
    for (unsigned lookups = 0; page < pages->end && lookups < SLICE_LOOKUPS && copies < SLICE_COPIES; lookups++) {
        if (cache_is_whole_disk(cache) &&
            (page = cache_next_page(cache, (struct span){page, pages->end})) == pages->end)
            break;
        enum keeping keeping = keep_page(disk, page, leaves_zeroes, &copies, now_ns);
        if (keeping != KEPT && page == pages->start)
            return await_keeping(disk, request, keeping, *pages, now_ns);
        if (keeping != KEPT)
            break;
        page++;
    }
    request->progress.failing_since_ns = 0;
    pages->end = page;
    return STEP_AGAIN;
}

bool snapshots_give_way(struct disk *disk, struct disk_request *request, int error)
{
    struct disk_progress *progress = &request->progress;
    if (!error || !progress->old_page_end || disk->is_retired)
        return false;
    uint64_t page = progress->old_page_end - 1;
    const struct snapshots *snapshots = &disk->snapshots;
    for (unsigned at = first_lacking(snapshots, page); at < snapshots->count; at++)
        if (snapshot_wants_page(snapshots->all[at], page))
            snapshot_fail(snapshots->all[at], STORE_SNAPSHOT_UNREAD);
    progress->old_page_end = 0;
    progress->failing_since_ns = 0;
    request_park(disk, request, WAIT_TURN);
    return true;
}

void snapshots_fail_all(struct disk *disk, int error)
{
    for (unsigned at = 0; at < disk->snapshots.count; at++)
        snapshot_fail(disk->snapshots.all[at], error);
}

/* ---- The list ---- */

void disk_add_snapshot(struct disk *disk, struct snapshot *snapshot)
{
    struct snapshots *snapshots = &disk->snapshots;
    disk_lock(disk);
    ASSERT(snapshots->count < DISK_MAX_SNAPSHOTS);
    snapshot_attach(snapshot, cache_arena(disk->cache));
    if (disk_is_resetting(disk))
        snapshot_fail(snapshot, STORE_SOURCE_RESET);
    unsigned at = snapshots->count++;
    for (; at > 0 && snapshot_shape(snapshots->all[at - 1])->order > snapshot_shape(snapshot)->order; at--)
        snapshots->all[at] = snapshots->all[at - 1];
    snapshots->all[at] = snapshot;
    disk_unlock(disk);
}

void disk_remove_snapshot(struct disk *disk, const struct snapshot *snapshot)
{
    struct snapshots *snapshots = &disk->snapshots;
    disk_lock(disk);
    unsigned count = 0;
    for (unsigned at = 0; at < snapshots->count; at++)
        if (snapshots->all[at] != snapshot)
            snapshots->all[count++] = snapshots->all[at];
    snapshots->count = count;
    disk_unlock(disk);
}
