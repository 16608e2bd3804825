/* Granting snapshots, keeping them across workers, and dropping each with its last dependant. */
#include "server/worker/dependants.h"

#include "export/snapshot/snapshot.h"
#include "server/worker/freezer.h"
#include "server/worker/state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* How often to give back the memory of failed snapshots, of dead dependants, and of holes that readers have touched. */
#define TIDY_PERIOD_NS (500 * MILLISECOND_NS)

/* The ring of a snapshot that spills, if its dependant names no size. */
#define DEFAULT_RING_BYTES (8 * MIB)

/* What the keeper holds for each dependant. The source holds the share too, since it counts kept pages against it. */
enum role { ROLE_SOCKET, ROLE_SNAPSHOT, ROLE_QUOTA, ROLE_SPILL, ROLES };

/* The descriptors of the quota's promise, and the freezer's note, are labelled as if they were two more shares. */
enum { SHARE_OF_PROMISE = QUOTA_SHARES, SHARE_OF_NOTE };

/* A label's serial tells the share and the role. */
static struct descriptor_label label_of(unsigned share, unsigned role)
{
    return (struct descriptor_label){share * PASSING_MAX_FDS + role, DESCRIPTOR_OF_DEPENDANT};
}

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

static const char *disk_name_of(const struct dependants *all)
{
    return disk_entry_name(all->served->entry);
}

static struct quota_name name_of(const struct dependant *dependant)
{
    return dependant->fds[ROLE_QUOTA] >= 0 ? quota_get_name(dependant->all->quota, dependant->share)
                                           : dependant->wish.name;
}

/* Has the keeper hold a copy of each descriptor, or drop it. */
static void tell_keeper(const struct dependants *all, enum message_type type, unsigned share, const int *fds,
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
    tell_keeper(all, MESSAGE_KEEP_DESCRIPTOR, SHARE_OF_PROMISE, all->promise.all, all->promise.count);
    error = quota_open(fd, &all->quota);
    close(fd);
    return error;
}

static void drop_quota(struct dependants *all)
{
    tell_keeper(all, MESSAGE_DROP_DESCRIPTOR, SHARE_OF_PROMISE, all->promise.all, all->promise.count);
    passing_close(&all->promise);
    if (!all->base) {
        quota_close(all->quota);
        all->quota = NULL;
    }
}

static int join_quota(struct dependant *dependant)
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

/*
 * Counts a snapshot's pages against exactly one of its holders. Room for all of them is reserved there while any holder
 * has reserved room for its own frames.
 */
static void assign_charge(struct dependants *all, struct taken *taken)
{
    struct dependant *payer = NULL;
    bool reserves = false;
    DEPENDANTS_FOREACH(holder, all)
    {
        if (!has_share_in(holder, taken))
            continue;
        reserves |= quota_reserved_pages(all->quota, holder->share, QUOTA_FRAMES) > 0;
        if (!payer || holder->share == taken->share)
            payer = holder;
    }
    if (!payer)
        return;
    DEPENDANTS_FOREACH(holder, all)
    if (has_share_in(holder, taken) && holder != payer)
        clear_kept(all->quota, holder->share);
    if (payer->share != taken->share)
        charge(payer);
    quota_reserve(all->quota, payer->share, QUOTA_KEPT, reserves ? most_kept_pages(all, taken) : 0);
}

/* Reserves room for changes to every page, in the clone and in this disk. Returns 0, or how many pages are lacking. */
static uint64_t reserve(struct dependant *dependant)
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
    assign_charge(all, taken);
    if (!quota_is_exceeded(all->quota))
        return 0;
    /* Another disk of this family has taken the same room meanwhile. */
    quota_reserve(all->quota, dependant->share, QUOTA_FRAMES, 0);
    assign_charge(all, taken);
    return needed;
}

/* From here on the disk keeps pages for the snapshot in the dependant's ROLE_SNAPSHOT, if it did not already. */
static int hold_snapshot(struct dependant *dependant)
{
    struct stat file;
    if (fstat(dependant->fds[ROLE_SNAPSHOT], &file) < 0)
        return -errno;
    DEPENDANTS_FOREACH(other, dependant->all)
    {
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

/* The dependant is off the list. If the disk goes on, a snapshot that it no longer keeps pages for must fail. */
static void release_snapshot(struct dependant *dependant, bool disk_goes_on)
{
    struct taken *taken = dependant->taken;
    if (dependant->is_first && disk_goes_on)
        snapshot_note_clone_frames(taken->snapshot, 0);
    /* The keeper holds the share a little longer, and the next clone must not be refused for that. */
    if (dependant->fds[ROLE_QUOTA] >= 0 && disk_goes_on) {
        quota_reserve(dependant->all->quota, dependant->share, QUOTA_FRAMES, 0);
        clear_kept(dependant->all->quota, dependant->share);
    }
    DEPENDANTS_FOREACH(other, dependant->all)
    {
        if (other->taken != taken)
            continue;
        if (disk_goes_on)
            assign_charge(dependant->all, taken);
        return;
    }
    if (disk_goes_on) {
        snapshot_fail(taken->snapshot, STORE_SOURCE_ENDED);
        disk_remove_snapshot(dependant->all->disk, taken->snapshot);
    }
    snapshot_close(taken->snapshot);
    free(taken);
}

static void close_descriptors(const int fds[ROLES])
{
    for (unsigned role = 0; role < ROLES; role++)
        if (fds[role] >= 0)
            close(fds[role]);
}

static void free_dependant(struct dependant *dependant, bool disk_goes_on)
{
    TAILQ_REMOVE(&dependant->all->list, dependant, link);
    dependant->all->count--;
    responder_destroy(dependant->responder);
    if (dependant->taken)
        release_snapshot(dependant, disk_goes_on);
    close_descriptors(dependant->fds);
    free(dependant);
}

static void link_ended(void *context)
{
    struct dependant *dependant = context;
    struct dependants *all = dependant->all;
    if (dependant->stage == STAGE_GRANTED)
        tell_keeper(all, MESSAGE_DROP_DESCRIPTOR, dependant->share, dependant->fds, ROLES);
    free_dependant(dependant, true);
    if (all->count == 0)
        drop_quota(all);
}

static void tidy(struct loop_timer *timer)
{
    struct dependants *all = CONTAINER_OF(timer, struct dependants, tidy_timer);
    DEPENDANTS_FOREACH(dependant, all)
    {
        struct taken *taken = dependant->taken;
        int error = taken && !taken->is_discarded ? snapshot_error(taken->snapshot) : 0;
        if (!error)
            continue;
        log_warning(disk_name_of(all), "the snapshot for \"%s\" has failed: %s; this disk goes on",
                    name_of(dependant).text, store_error_text(error));
        snapshot_discard(taken->snapshot);
        taken->is_discarded = true;
        assign_charge(all, taken);
    }
    disk_sweep_holes(all->disk);
    if (all->count == 0)
        return;
    if (all->quota)
        quota_sweep(all->quota);
    loop_set_timer(all->served->worker->loop, timer, clock_now_ns() + TIDY_PERIOD_NS);
}

/* ---- Taking a snapshot, and granting it ---- */

static void refuse(struct dependant *dependant, const char *cause)
{
    struct failure reason;
    fail(&reason, EIO, "cannot take a snapshot of \"%s\": %s", disk_name_of(dependant->all), cause);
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
        refuse(dependant, store_error_text(arena_fd));
        return;
    }
    assign_charge(all, dependant->taken);
    uint64_t lacks_pages = dependant->wish.reserves ? reserve(dependant) : 0;
    tell_keeper(all, MESSAGE_KEEP_DESCRIPTOR, dependant->share, dependant->fds, ROLES);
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

static int share_snapshot(struct dependant *dependant, const struct dependant *holder)
{
    static const enum role roles[] = {ROLE_SNAPSHOT, ROLE_SPILL};
    for (const enum role *role = roles; role < roles + COUNT_OF(roles); role++)
        if (holder->fds[*role] >= 0 && (dependant->fds[*role] = fcntl(holder->fds[*role], F_DUPFD_CLOEXEC, 0)) < 0)
            return -errno;
    return hold_snapshot(dependant);
}

/* A snapshot with no limits of its own serves any number of dependants, for as long as the disk has not changed. */
static const struct dependant *find_reusable(const struct dependants *all, const struct snapshot_shape *wanted)
{
    DEPENDANTS_FOREACH(other, all)
    {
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
        return share_snapshot(dependant, holder);
    int fd = snapshot_create(&shape);
    if (fd < 0)
        return fd;
    dependant->fds[ROLE_SNAPSHOT] = fd;
    dependant->is_first = true;
    return hold_snapshot(dependant);
}

static void take_snapshots(struct freezer *freezer)
{
    DEPENDANTS_FOREACH(dependant, CONTAINER_OF(freezer, struct dependants, freezer))
    {
        if (dependant->stage != STAGE_WAITING)
            continue;
        dependant->stage = STAGE_TAKEN;
        int error = take_snapshot(dependant);
        if (error)
            refuse(dependant, strerror(-error));
    }
}

/* A failed freeze is also the answer to those that it did not come to. */
static void answer_wishes(struct dependants *all, const struct outcome *outcome)
{
    DEPENDANTS_FOREACH(dependant, all)
    {
        bool has_moment = dependant->stage == STAGE_TAKEN;
        if (outcome->error && (has_moment || dependant->stage == STAGE_WAITING))
            refuse(dependant, outcome->failure.text);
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

static int run_freezer(struct dependants *all, int (*start)(struct freezer *freezer, const char *device))
{
    struct freezer *freezer = &all->freezer;
    if (freezer->note_fd < 0) {
        freezer->note_fd = memfd_create("weir-freeze", MFD_CLOEXEC);
        if (freezer->note_fd < 0)
            return -errno;
        tell_keeper(all, MESSAGE_KEEP_DESCRIPTOR, SHARE_OF_NOTE, &freezer->note_fd, 1);
    }
    struct device_search search = {.name = disk_name_of(all)};
    attachment_walk(disk_table_folder(all->served->worker->table), match_attachment, &search);
    return search.device[0] ? start(freezer, search.device) : -ENODEV;
}

/* All who are queued share one freeze. Those who come once it has begun wait for the next, as its sync is too early. */
static void serve_waiting(struct dependants *all)
{
    if (all->freezer.pid)
        return;
    bool has_waiting = false;
    DEPENDANTS_FOREACH(dependant, all)
    {
        if (dependant->stage == STAGE_QUEUED)
            dependant->stage = STAGE_WAITING;
        has_waiting |= dependant->stage == STAGE_WAITING;
    }
    if (!has_waiting)
        return;
    struct outcome outcome = {0};
    if (!disk_entry_settings(all->served->entry)->is_attached) {
        take_snapshots(&all->freezer);
        answer_wishes(all, &outcome);
        return;
    }
    int error = run_freezer(all, freezer_start);
    if (!error)
        return;
    outcome.error = fail(&outcome.failure, EIO, "its device cannot be frozen: %s; try again", strerror(-error));
    answer_wishes(all, &outcome);
}

static void thawed(struct freezer *freezer, const struct outcome *outcome)
{
    struct dependants *all = CONTAINER_OF(freezer, struct dependants, freezer);
    if (outcome->error)
        log_warning(disk_name_of(all), "a snapshot was not taken: %s", outcome->failure.text);
    answer_wishes(all, outcome);
    serve_waiting(all);
}

/* ---- New links ---- */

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
    int error = join_quota(dependant);
    if (error == -EUSERS)
        return fail(cause, EUSERS, "%d snapshots and clones descend from one disk, the most that can; stop one of them",
                    QUOTA_SHARES);
    return error ? fail(cause, EIO, "%s", strerror(-error)) : 0;
}

static void link_wished(void *context, const struct snapshot_wish *wish, int spill_fd)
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
        refuse(dependant, cause.text);
    } else if (dependant->taken) {
        grant(dependant);
    } else {
        dependant->stage = STAGE_QUEUED;
        serve_waiting(dependant->all);
    }
}

static void link_shared(void *context, int socket_fd);

/* Takes the descriptors. Returns NULL if it had to close them. */
static struct dependant *add_dependant(struct dependants *all, const int fds[ROLES])
{
    struct loop *loop = all->served->worker->loop;
    struct dependant *dependant = calloc(1, sizeof *dependant);
    const struct responder_config config = {loop,        all->disk,  fds[ROLE_SOCKET], link_wished,
                                            link_shared, link_ended, dependant};
    if (!dependant || responder_create(&config, &dependant->responder) < 0) {
        close_descriptors(fds);
        free(dependant);
        return NULL;
    }
    dependant->all = all;
    memcpy(dependant->fds, fds, sizeof dependant->fds);
    TAILQ_INSERT_TAIL(&all->list, dependant, link);
    if (all->count++ == 0)
        loop_set_timer(loop, &all->tidy_timer, clock_now_ns() + TIDY_PERIOD_NS);
    return dependant;
}

static struct dependant *add_link(struct dependants *all, int socket_fd)
{
    return socket_fd < 0 ? NULL : add_dependant(all, (int[ROLES]){socket_fd, -1, -1, -1});
}

/* ---- Links that earlier workers left with the keeper ---- */

static int inherit_link(struct dependants *all, unsigned share, const int fds[ROLES])
{
    /* The last worker died as it left these with the keeper, or as it took them back. Nobody has been granted them. */
    if (fds[ROLE_SOCKET] < 0 || fds[ROLE_SNAPSHOT] < 0 || fds[ROLE_QUOTA] < 0) {
        tell_keeper(all, MESSAGE_DROP_DESCRIPTOR, share, fds, ROLES);
        close_descriptors(fds);
        return 0;
    }
    struct dependant *dependant = add_dependant(all, fds);
    if (!dependant)
        return -ENOMEM;
    dependant->share = share;
    dependant->stage = STAGE_GRANTED;
    int error = all->quota ? 0 : quota_open(fds[ROLE_QUOTA], &all->quota);
    if (!error)
        error = hold_snapshot(dependant);
    if (!error)
        responder_resume(dependant->responder);
    return error;
}

static int inherit(struct dependants *all, struct descriptor_store *descriptors)
{
    int fds[QUOTA_SHARES][ROLES];
    memset(fds, -1, sizeof fds);
    memset(all->promise.all, -1, sizeof all->promise.all);
    struct descriptor_label label;
    for (int fd;
         (fd = descriptor_store_claim_dependant(descriptors, disk_entry_id(all->served->entry), &label)) >= 0;) {
        unsigned share = (unsigned)(label.serial / PASSING_MAX_FDS), role = label.serial % PASSING_MAX_FDS;
        if (share == SHARE_OF_NOTE) {
            all->freezer.note_fd = fd;
        } else if (share == SHARE_OF_PROMISE) {
            all->promise.all[role] = fd;
            all->promise.count = MAX(all->promise.count, role + 1);
        } else {
            ASSERT(share < QUOTA_SHARES && role < ROLES);
            fds[share][role] = fd;
        }
    }
    int error = 0;
    for (unsigned share = 0; share < QUOTA_SHARES && !error; share++)
        error = inherit_link(all, share, fds[share]);
    if (!error && all->count == 0)
        drop_quota(all);
    /* The last worker may have counted a snapshot against another of its holders. */
    DEPENDANTS_FOREACH(dependant, all)
    if (!error && dependant->share == dependant->taken->share)
        assign_charge(all, dependant->taken);
    if (!error && freezer_has_frozen(&all->freezer) && run_freezer(all, freezer_clear_up) < 0)
        log_warning(disk_name_of(all), "its file system may be frozen; run \"fsfreeze -u\" on it");
    return error;
}

/* ---- What the rest of the worker calls ---- */

static void link_shared(void *context, int socket_fd)
{
    const struct dependant *holder = context;
    struct dependant *dependant = add_link(holder->all, socket_fd);
    if (!dependant)
        return;
    int error = share_snapshot(dependant, holder);
    if (error)
        refuse(dependant, strerror(-error));
}

int dependants_open(struct served_disk *served, struct descriptor_store *descriptors, struct dependants **result,
                    struct failure *failure)
{
    struct dependants *all = *result = malloc(sizeof *all);
    if (!all)
        return fail_out_of_memory(failure);
    const struct snapshot_link *base = disk_entry_settings(served->entry)->base;
    *all = (struct dependants){
        .served = served,
        .disk = disk_thread_disk(served->thread),
        .base = base,
        .list = TAILQ_HEAD_INITIALIZER(all->list),
        .quota = base ? snapshot_link_quota(base) : NULL,
        .freezer = {.loop = served->worker->loop, .note_fd = -1, .frozen = take_snapshots, .thawed = thawed},
        .tidy_timer.expired = tidy,
    };
    if (base)
        snapshot_link_set_name(base, disk_name_of(all));
    int error = descriptors ? inherit(all, descriptors) : 0;
    return error ? fail(failure, -error, "cannot open the snapshots of \"%s\": %s", disk_name_of(all), strerror(-error))
                 : 0;
}

void dependants_close(struct dependants *all)
{
    if (!all)
        return;
    freezer_close(&all->freezer);
    if (all->freezer.note_fd >= 0)
        close(all->freezer.note_fd);
    loop_set_timer(all->served->worker->loop, &all->tidy_timer, NEVER_NS);
    for (struct dependant *dependant = TAILQ_FIRST(&all->list), *next; dependant; dependant = next) {
        next = TAILQ_NEXT(dependant, link);
        free_dependant(dependant, false);
    }
    passing_close(&all->promise);
    if (!all->base)
        quota_close(all->quota);
    free(all);
}

/* A snapshot disk has its own source share the snapshot, so that no chain grows. If that has ended, it serves itself.
 */
static bool passes_on(const struct dependants *all, int socket_fd)
{
    return disk_entry_settings(all->served->entry)->is_snapshot && snapshot_link_share(all->base, socket_fd) == 0;
}

int dependants_admit(struct dependants *all, int socket_fd, struct failure *failure)
{
    const struct device_settings *device = disk_table_settings(all->served->worker->table)->device;
    int error = 0, lost = all->base ? store_permanent_error(disk_thread_store(all->served->thread, 0)) : 0;
    if (device && device->alone)
        error = fail(failure, EOPNOTSUPP,
                     "cannot take a snapshot of \"%s\": under --via %s the kernel holds its data, and not Weir; start "
                     "it without that option",
                     disk_name_of(all), device->driver);
    else if (snapshot_error_is_final(lost))
        error = fail(failure, EIO, "cannot take a snapshot of \"%s\": %s", disk_name_of(all), store_error_text(lost));
    else if (!passes_on(all, socket_fd))
        return add_link(all, socket_fd) ? 0 : fail(failure, EIO, "the server is out of descriptors or memory");
    if (socket_fd >= 0)
        close(socket_fd);
    return error;
}

json_t *dependants_describe(const struct dependants *all)
{
    json_t *names = json_array();
    DEPENDANTS_FOREACH(dependant, all)
    if (!responder_is_abandoned(dependant->responder))
        json_array_append_new(names, json_text(name_of(dependant).text));
    return names;
}

int dependants_check_none(const struct dependants *all, const char *verb, struct failure *failure)
{
    enum { MOST_NAMED = 10 };
    char names[MOST_NAMED * (QUOTA_NAME_BYTES + 4) + 32] = "";
    unsigned count = 0;
    DEPENDANTS_FOREACH(dependant, all)
    if (!responder_is_abandoned(dependant->responder) && count++ < MOST_NAMED)
        (void)snprintf(names + strlen(names), sizeof names - strlen(names), "%s\"%s\"", count > 1 ? ", " : "",
                       name_of(dependant).text);
    if (count > MOST_NAMED)
        (void)snprintf(names + strlen(names), sizeof names - strlen(names), " and %u more", count - MOST_NAMED);
    if (count == 0)
        return 0;
    return fail(failure, EBUSY, "cannot %s \"%s\": %s %s from it; stop %s first", verb, disk_name_of(all), names,
                count > 1 ? "derive" : "derives", count > 1 ? "those" : "that");
}
