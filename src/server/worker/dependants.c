/* The list of a disk's dependants: adding links, keeping them across workers, and dropping those that end. */
#include "server/worker/dependants.h"

#include "server/worker/granting.h"
#include "server/worker/holding.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* How often to give back the memory of failed snapshots, of dead dependants, and of holes that readers have touched. */
#define TIDY_PERIOD_NS (500 * MILLISECOND_NS)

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
        holding_end(dependant, disk_goes_on);
    close_descriptors(dependant->fds);
    free(dependant);
}

static void link_ended(void *context)
{
    struct dependant *dependant = context;
    struct dependants *all = dependant->all;
    if (dependant->stage == STAGE_GRANTED)
        dependants_tell_keeper(all, MESSAGE_DROP_DESCRIPTOR, dependant->share, dependant->fds, ROLES);
    free_dependant(dependant, true);
    if (all->count == 0)
        holding_drop_quota(all);
}

static void tidy(struct loop_timer *timer)
{
    struct dependants *all = CONTAINER_OF(timer, struct dependants, tidy_timer);
    DEPENDANTS_FOREACH (dependant, all) {
        struct taken *taken = dependant->taken;
        int error = taken && !taken->is_discarded ? snapshot_error(taken->snapshot) : 0;
        if (!error)
            continue;
        log_warning(dependants_disk_name(all), "the snapshot for \"%s\" has failed: %s; this disk goes on",
                    dependant_name(dependant).text, store_error_text(error));
        snapshot_discard(taken->snapshot);
        taken->is_discarded = true;
        holding_assign_charge(all, taken);
    }
    disk_sweep_holes(all->disk);
    if (all->count == 0)
        return;
    if (all->quota)
        quota_sweep(all->quota);
    loop_set_timer(all->served->worker->loop, timer, clock_now_ns() + TIDY_PERIOD_NS);
}

/* ---- New links ---- */

static void link_shared(void *context, int socket_fd);

/* Takes the descriptors. Returns NULL if it had to close them. */
static struct dependant *add_dependant(struct dependants *all, const int fds[ROLES])
{
    struct loop *loop = all->served->worker->loop;
    struct dependant *dependant = calloc(1, sizeof *dependant);
    const struct responder_config config = {loop,        all->disk,  fds[ROLE_SOCKET], granting_take_wish,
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
        dependants_tell_keeper(all, MESSAGE_DROP_DESCRIPTOR, share, fds, ROLES);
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
        error = holding_begin(dependant);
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
        holding_drop_quota(all);
    /* The last worker may have counted a snapshot against another of its holders. */
    DEPENDANTS_FOREACH (dependant, all)
        if (!error && dependant->share == dependant->taken->share)
            holding_assign_charge(all, dependant->taken);
    if (!error && freezer_has_frozen(&all->freezer) && granting_run_freezer(all, freezer_clear_up) < 0)
        log_warning(dependants_disk_name(all), "its file system may be frozen; run \"fsfreeze -u\" on it");
    return error;
}

/* ---- What the rest of the worker calls ---- */

static void link_shared(void *context, int socket_fd)
{
    const struct dependant *holder = context;
    struct dependant *dependant = add_link(holder->all, socket_fd);
    if (!dependant)
        return;
    int error = holding_share(dependant, holder);
    if (error)
        granting_refuse(dependant, strerror(-error));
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
        .freezer = {.loop = served->worker->loop,
                    .note_fd = -1,
                    .frozen = granting_take_snapshots,
                    .thawed = granting_thawed},
        .tidy_timer.expired = tidy,
    };
    if (base)
        snapshot_link_set_name(base, dependants_disk_name(all));
    int error = descriptors ? inherit(all, descriptors) : 0;
    return error ? fail(failure, -error, "cannot open the snapshots of \"%s\": %s", dependants_disk_name(all),
                        strerror(-error))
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

/* A snapshot disk has its source share the snapshot, so that no chain grows. If that has ended, it serves itself. */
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
                     dependants_disk_name(all), device->driver);
    else if (snapshot_error_is_final(lost))
        error = fail(failure, EIO, "cannot take a snapshot of \"%s\": %s", dependants_disk_name(all),
                     store_error_text(lost));
    else if (!passes_on(all, socket_fd))
        return add_link(all, socket_fd) ? 0 : fail(failure, EIO, "the server is out of descriptors or memory");
    if (socket_fd >= 0)
        close(socket_fd);
    return error;
}

json_t *dependants_describe(const struct dependants *all)
{
    json_t *names = json_array();
    DEPENDANTS_FOREACH (dependant, all)
        if (!responder_is_abandoned(dependant->responder))
            json_array_append_new(names, json_text(dependant_name(dependant).text));
    return names;
}

int dependants_check_none(const struct dependants *all, const char *verb, struct failure *failure)
{
    enum { MOST_NAMED = 10 };
    char names[MOST_NAMED * (QUOTA_NAME_BYTES + 4) + 32] = "";
    unsigned count = 0;
    DEPENDANTS_FOREACH (dependant, all)
        if (!responder_is_abandoned(dependant->responder) && count++ < MOST_NAMED)
            (void)snprintf(names + strlen(names), sizeof names - strlen(names), "%s\"%s\"", count > 1 ? ", " : "",
                           dependant_name(dependant).text);
    if (count > MOST_NAMED)
        (void)snprintf(names + strlen(names), sizeof names - strlen(names), " and %u more", count - MOST_NAMED);
    if (count == 0)
        return 0;
    return fail(failure, EBUSY, "cannot %s \"%s\": %s %s from it; stop %s first", verb, dependants_disk_name(all),
                names, count > 1 ? "derive" : "derives", count > 1 ? "those" : "that");
}
