#include "server/worker/holding.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

const char *dependants_disk_name(const struct dependants *all)
{
    return disk_entry_name(all->served->entry);
}

struct quota_name dependant_name(const struct dependant *dependant)
{
    return dependant->fds[ROLE_QUOTA] >= 0 ? quota_get_name(dependant->all->quota, dependant->share)
                                           : dependant->wish.name;
}

/* A label's serial tells the share and the role. */
static struct descriptor_label label_of(unsigned share, unsigned role)
{
    return (struct descriptor_label){share * PASSING_MAX_FDS + role, DESCRIPTOR_OF_DEPENDANT};
}

void dependants_tell_keeper(const struct dependants *all, enum message_type type, unsigned share, const int *fds,
                            unsigned count)
{
    for (unsigned role = 0; role < count; role++) {
        const struct message message = {
            .type = type,
            .disk = disk_entry_id(all->served->entry),
            .label = label_of(share, role),
            .fds = {.all = {fds[role]}, .count = type == MESSAGE_KEEP_DESCRIPTOR},
        };
        if (fds[role] >= 0)
            channel_send(all->served->worker->channel, &message);
    }
}

/* ---- The quota ---- */

static int create_quota(struct dependants *all)
{
    uint64_t limit_bytes;
    int error =
        settings_promise_quota(disk_table_folder(all->served->worker->table)->path, &limit_bytes, &all->promise);
    int fd = error ? error : quota_create(limit_bytes);
    if (fd < 0)
        return fd;
    dependants_tell_keeper(all, MESSAGE_KEEP_DESCRIPTOR, SHARE_OF_PROMISE, all->promise.all, all->promise.count);
    error = quota_open(fd, &all->quota);
    close(fd);
    return error;
}

void holding_drop_quota(struct dependants *all)
{
    dependants_tell_keeper(all, MESSAGE_DROP_DESCRIPTOR, SHARE_OF_PROMISE, all->promise.all, all->promise.count);
    passing_close(&all->promise);
    if (!all->base) {
        quota_close(all->quota);
        all->quota = NULL;
    }
}

int holding_join_quota(struct dependant *dependant)
{
    struct dependants *all = dependant->all;
    int error = all->quota ? 0 : create_quota(all);
    int fd = error ? error : quota_join(all->quota, &dependant->share);
    if (fd < 0)
        return fd;
    dependant->fds[ROLE_QUOTA] = fd;
    quota_set_name(all->quota, dependant->share, dependant->wish.name.text);
    return 0;
}

/* ---- A dependant's hold on its snapshot ---- */

static void charge(struct dependant *dependant)
{
    dependant->taken->share = dependant->share;
    snapshot_charge_to(dependant->taken->snapshot, dependant->all->quota, dependant->share);
}

static bool has_share_in(const struct dependant *dependant, const struct taken *taken)
{
    return dependant->taken == taken && dependant->fds[ROLE_QUOTA] >= 0;
}

/* A disk that refuses writes keeps no pages. */
static uint64_t most_kept_pages(const struct dependants *all, const struct taken *taken)
{
    return disk_entry_settings(all->served->entry)->read_only ? 0 : snapshot_most_pages(taken->snapshot);
}

static void clear_kept(struct quota *quota, unsigned share)
{
    quota_note(quota, share, QUOTA_KEPT, 0);
    quota_reserve(quota, share, QUOTA_KEPT, 0);
}

void holding_assign_charge(struct dependants *all, struct taken *taken)
{
    struct dependant *payer = NULL;
    bool reserves = false;
    DEPENDANTS_FOREACH (holder, all) {
        if (!has_share_in(holder, taken))
            continue;
        reserves |= quota_reserved_pages(all->quota, holder->share, QUOTA_FRAMES) > 0;
        if (!payer || holder->share == taken->share)
            payer = holder;
    }
    if (!payer)
        return;
    DEPENDANTS_FOREACH (holder, all)
        if (has_share_in(holder, taken) && holder != payer)
            clear_kept(all->quota, holder->share);
    if (payer->share != taken->share)
        charge(payer);
    quota_reserve(all->quota, payer->share, QUOTA_KEPT, reserves ? most_kept_pages(all, taken) : 0);
}

uint64_t holding_reserve(struct dependant *dependant)
{
    struct dependants *all = dependant->all;
    struct taken *taken = dependant->taken;
    quota_sweep(all->quota);
    uint64_t size_bytes = round_up(snapshot_shape(taken->snapshot)->size_bytes, FRAME_BYTES);
    uint64_t frames = (dependant->wish.compresses ? disk_memory_to_compress(size_bytes) : size_bytes) / FRAME_BYTES;
    uint64_t most_kept = most_kept_pages(all, taken), kept = snapshot_kept_bytes(taken->snapshot) / FRAME_BYTES;
    uint64_t covered = MAX(kept, quota_reserved_pages(all->quota, taken->share, QUOTA_KEPT));
    uint64_t needed = frames + most_kept - MIN(most_kept, covered), room = quota_room_pages(all->quota);
    if (needed > room)
        return needed - room;
    quota_reserve(all->quota, dependant->share, QUOTA_FRAMES, frames);
    holding_assign_charge(all, taken);
    if (!quota_is_exceeded(all->quota))
        return 0;
    /* Another disk of this family has taken the same room meanwhile. */
    quota_reserve(all->quota, dependant->share, QUOTA_FRAMES, 0);
    holding_assign_charge(all, taken);
    return needed;
}

int holding_begin(struct dependant *dependant)
{
    struct stat file;
    if (fstat(dependant->fds[ROLE_SNAPSHOT], &file) < 0)
        return -errno;
    DEPENDANTS_FOREACH (other, dependant->all) {
        if (other->taken && other->taken->inode == file.st_ino) {
            dependant->taken = other->taken;
            return 0;
        }
    }
    struct taken *taken = calloc(1, sizeof *taken);
    int error = taken ? snapshot_open(dependant->fds[ROLE_SNAPSHOT], &taken->snapshot) : -ENOMEM;
    if (error) {
        free(taken);
        return error;
    }
    taken->inode = file.st_ino;
    dependant->taken = taken;
    charge(dependant);
    disk_add_snapshot(dependant->all->disk, taken->snapshot);
    return 0;
}

int holding_share(struct dependant *dependant, const struct dependant *holder)
{
    static const enum role roles[] = {ROLE_SNAPSHOT, ROLE_SPILL};
    for (const enum role *role = roles; role < roles + COUNT_OF(roles); role++)
        if (holder->fds[*role] >= 0 && (dependant->fds[*role] = fcntl(holder->fds[*role], F_DUPFD_CLOEXEC, 0)) < 0)
            return -errno;
    return holding_begin(dependant);
}

void holding_end(struct dependant *dependant, bool disk_goes_on)
{
    struct taken *taken = dependant->taken;
    if (dependant->is_first && disk_goes_on)
        snapshot_note_clone_frames(taken->snapshot, 0);
    /* The keeper holds the share a little longer, and the next clone must not be refused for that. */
    if (dependant->fds[ROLE_QUOTA] >= 0 && disk_goes_on) {
        quota_reserve(dependant->all->quota, dependant->share, QUOTA_FRAMES, 0);
        clear_kept(dependant->all->quota, dependant->share);
    }
    DEPENDANTS_FOREACH (other, dependant->all) {
        if (other->taken != taken)
            continue;
        if (disk_goes_on)
            holding_assign_charge(dependant->all, taken);
        return;
    }
    if (disk_goes_on) {
        snapshot_fail(taken->snapshot, STORE_SOURCE_ENDED);
        disk_remove_snapshot(dependant->all->disk, taken->snapshot);
    }
    snapshot_close(taken->snapshot);
    free(taken);
}
