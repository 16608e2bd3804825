#include "server/worker/granting.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The ring of a snapshot that spills, if its dependant names no size. */
#define DEFAULT_RING_BYTES (8 * MIB)

void granting_refuse(struct dependant *dependant, const char *cause)
{
    struct failure reason;
    fail(&reason, EIO, "cannot take a snapshot of \"%s\": %s", dependants_disk_name(dependant->all), cause);
    dependant->stage = STAGE_REFUSED;
    responder_refuse(dependant->responder, &reason);
}

static unsigned depth_of(const struct dependants *all)
{
    return all->base ? snapshot_link_grant(all->base).depth : 0;
}

static void grant(struct dependant *dependant)
{
    struct dependants *all = dependant->all;
    const struct resources *resources = disk_entry_resources(all->served->entry);
    int error = snapshot_error(dependant->taken->snapshot);
    int arena_fd = error ? error : descriptor_reopen(resources_arena_fd(resources), O_RDONLY);
    if (arena_fd < 0) {
        granting_refuse(dependant, store_error_text(arena_fd));
        return;
    }
    holding_assign_charge(all, dependant->taken);
    uint64_t lacks_pages = dependant->wish.reserves ? holding_reserve(dependant) : 0;
    dependants_tell_keeper(all, MESSAGE_KEEP_DESCRIPTOR, dependant->share, dependant->fds, ROLES);
    dependant->stage = STAGE_GRANTED;
    const int fds[GRANT_FDS] = {
        [GRANT_SNAPSHOT_FD] = dependant->fds[ROLE_SNAPSHOT],
        [GRANT_ARENA_FD] = arena_fd,
        [GRANT_QUOTA_FD] = dependant->fds[ROLE_QUOTA],
        [GRANT_SPILL_FD] = dependant->fds[ROLE_SPILL],
    };
    const struct snapshot_grant facts = {dependant->share, depth_of(all) + 1, dependant->is_first,
                                         resources_sector_bytes(resources), lacks_pages * FRAME_BYTES};
    responder_grant(dependant->responder, facts, fds);
    close(arena_fd);
}

/* A snapshot with no limits of its own serves any number of dependants, for as long as the disk has not changed. */
static const struct dependant *find_reusable(const struct dependants *all, const struct snapshot_shape *wanted)
{
    DEPENDANTS_FOREACH (other, all) {
        if (!other->taken || !snapshot_is_current(other->taken->snapshot))
            continue;
        const struct snapshot_shape *shape = snapshot_shape(other->taken->snapshot);
        if (!shape->spills && !wanted->spills && !shape->ceiling_bytes && !wanted->ceiling_bytes &&
            shape->size_bytes == wanted->size_bytes && shape->room_bytes == wanted->room_bytes)
            return other;
    }
    return NULL;
}

static int take_snapshot(struct dependant *dependant)
{
    struct dependants *all = dependant->all;
    struct snapshot_shape shape = {
        .size_bytes = disk_size(all->disk),
        .room_bytes = quota_limit_bytes(all->quota),
        .ceiling_bytes = dependant->wish.ceiling_bytes,
        .order = clock_now_ns(),
        .spills = dependant->fds[ROLE_SPILL] >= 0,
    };
    if (dependant->wish.room_bytes || shape.spills)
        shape.room_bytes = MIN(shape.room_bytes, dependant->wish.room_bytes ?: DEFAULT_RING_BYTES);
    /* A ring counts in full from the start, so it leaves most of what is free to others. */
    if (shape.spills)
        shape.room_bytes = MIN(shape.room_bytes, quota_room_pages(all->quota) / 8 * FRAME_BYTES);

    const struct dependant *holder = find_reusable(all, &shape);
    if (holder)
        return holding_share(dependant, holder);
    int fd = snapshot_create(&shape);
    if (fd < 0)
        return fd;
    dependant->fds[ROLE_SNAPSHOT] = fd;
    dependant->is_first = true;
    return holding_begin(dependant);
}

void granting_take_snapshots(struct freezer *freezer)
{
    DEPENDANTS_FOREACH (dependant, CONTAINER_OF(freezer, struct dependants, freezer)) {
        if (dependant->stage != STAGE_WAITING)
            continue;
        dependant->stage = STAGE_TAKEN;
        int error = take_snapshot(dependant);
        if (error)
            granting_refuse(dependant, strerror(-error));
    }
}

/* A failed freeze is also the answer to those that it did not come to. */
static void answer_wishes(struct dependants *all, const struct outcome *outcome)
{
    DEPENDANTS_FOREACH (dependant, all) {
        bool has_moment = dependant->stage == STAGE_TAKEN;
        if (outcome->error && (has_moment || dependant->stage == STAGE_WAITING))
            granting_refuse(dependant, outcome->failure.text);
        else if (has_moment)
            grant(dependant);
    }
}

struct device_search {
    const char *name;
    char device[sizeof((struct attachment){0}).device];
};

static int match_attachment(const struct attachment *attachment, bool abandoned, void *context)
{
    struct device_search *search = context;
    if (abandoned || strcmp(attachment->name.text, search->name) != 0)
        return 0;
    memcpy(search->device, attachment->device, sizeof search->device);
    return 1;
}

int granting_run_freezer(struct dependants *all, int (*start)(struct freezer *freezer, const char *device))
{
    struct freezer *freezer = &all->freezer;
    if (freezer->note_fd < 0) {
        freezer->note_fd = memfd_create("weir-freeze", MFD_CLOEXEC);
        if (freezer->note_fd < 0)
            return -errno;
        dependants_tell_keeper(all, MESSAGE_KEEP_DESCRIPTOR, SHARE_OF_NOTE, &freezer->note_fd, 1);
    }
    struct device_search search = {.name = dependants_disk_name(all)};
    attachment_walk(disk_table_folder(all->served->worker->table), match_attachment, &search);
    return search.device[0] ? start(freezer, search.device) : -ENODEV;
}

/* All who are queued share one freeze. Those who come once it has begun wait for the next, as its sync is too early. */
static void serve_waiting(struct dependants *all)
{
    if (all->freezer.pid)
        return;
    bool has_waiting = false;
    DEPENDANTS_FOREACH (dependant, all) {
        if (dependant->stage == STAGE_QUEUED)
            dependant->stage = STAGE_WAITING;
        has_waiting |= dependant->stage == STAGE_WAITING;
    }
    if (!has_waiting)
        return;
    struct outcome outcome = {0};
    if (!disk_entry_settings(all->served->entry)->is_attached) {
        granting_take_snapshots(&all->freezer);
        answer_wishes(all, &outcome);
        return;
    }
    int error = granting_run_freezer(all, freezer_start);
    if (!error)
        return;
    outcome.error = fail(&outcome.failure, EIO, "its device cannot be frozen: %s; try again", strerror(-error));
    answer_wishes(all, &outcome);
}

void granting_thawed(struct freezer *freezer, const struct outcome *outcome)
{
    struct dependants *all = CONTAINER_OF(freezer, struct dependants, freezer);
    if (outcome->error)
        log_warning(dependants_disk_name(all), "a snapshot was not taken: %s", outcome->failure.text);
    answer_wishes(all, outcome);
    serve_waiting(all);
}

static int check_limits(struct dependant *dependant, struct failure *cause)
{
    const struct dependants *all = dependant->all;
    const struct worker *worker = all->served->worker;
    if (worker->state != WORKER_SERVING || worker->shared->stop_is_pending || all->served->is_draining ||
        all->served->is_removed)
        return fail(cause, ESHUTDOWN, "it is stopping");
    if (all->count > DISK_MAX_SNAPSHOTS)
        return fail(cause, EUSERS, "it has %d snapshots and clones, the most that a disk can have; stop one of them",
                    DISK_MAX_SNAPSHOTS);
    if (depth_of(all) >= SNAPSHOT_MAX_DEPTH)
        return fail(cause, ELOOP, "clones of clones can be %d deep; \"weir save\" an earlier one, and serve that file",
                    SNAPSHOT_MAX_DEPTH);
    int error = holding_join_quota(dependant);
    if (error == -EUSERS)
        return fail(cause, EUSERS, "%d snapshots and clones descend from one disk, the most that can; stop one of them",
                    QUOTA_SHARES);
    return error ? fail(cause, EIO, "%s", strerror(-error)) : 0;
}

void granting_take_wish(void *context, const struct snapshot_wish *wish, int spill_fd)
{
    struct dependant *dependant = context;
    dependant->wish = *wish;
    /* One that shares another's snapshot has that one's spill file. */
    if (!dependant->taken)
        dependant->fds[ROLE_SPILL] = spill_fd;
    else if (spill_fd >= 0)
        close(spill_fd);

    struct failure cause;
    if (check_limits(dependant, &cause) < 0) {
        granting_refuse(dependant, cause.text);
    } else if (dependant->taken) {
        grant(dependant);
    } else {
        dependant->stage = STAGE_QUEUED;
        serve_waiting(dependant->all);
    }
}
