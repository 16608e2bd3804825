#include "server/daemon/scopes.h"

#include "base/base.h"
#include "server/daemon/guard.h"
#include "server/daemon/manager.h"

#include <errno.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <systemd/sd-daemon.h>
#include <systemd/sd-login.h>
#include <unistd.h>

struct placement {
    const struct disk_table *disk_table;
    sd_bus *bus;
    const char *caller; /* the unit in which the server was started */
    bool in_background, stays_in_caller;
};

struct scope_words {
    char name[DISK_NAME_MAX + 48], description[DISK_NAME_MAX + 48];
};

static struct scope_words words_for(const struct placement *placement, const char *role)
{
    const char *disk = placement->disk_table->disks[0].claim.name.text;
    struct scope_words words;
    (void)snprintf(words.name, sizeof words.name, "weir-%s-%s-%d.scope", role, disk, getpid());
    (void)snprintf(words.description, sizeof words.description, "Weir %s of the disk %s", role, disk);
    return words;
}

static bool matches(const char *pattern, const char *unit)
{
    return fnmatch(pattern, unit, 0) == 0;
}

/* Without logind, a login shell runs in the service of its getty or sshd. Its terminal gives it away. */
static bool belongs_to_service(const char *caller)
{
    if (matches("user@*.service", caller))
        return getenv("NOTIFY_SOCKET") != NULL; /* NOLINT(concurrency-mt-unsafe): a keeper has one thread */
    return matches("*.service", caller) && !isatty(STDERR_FILENO);
}

static bool has_remote_store(const struct disk_table *disk_table)
{
    for (unsigned i = 0; i < disk_table->disk_count; i++) {
        const struct disk_settings *disk = disk_table->disks[i].resources.settings;
        if (disk->journal && !source_is_path(disk->journal))
            return true;
        for (unsigned store = 0; store < disk->store_count; store++)
            if (!source_is_path(disk->stores[store]))
                return true;
    }
    return false;
}

/* A file that the disk's own mount will hide is left out, because the guard would then wait for that mount. */
static int need_path(struct scope_request *guard, const struct disk_table *disk_table, const char *path)
{
    char real_path[PATH_MAX];
    if (!path || !source_is_path(path) || !realpath(path, real_path))
        return 0;
    const struct device_settings *device = disk_table->settings->device;
    size_t length = device && device->directory ? strlen(device->directory) : 0;
    if (length && strncmp(real_path, device->directory, length) == 0 && strchr("/", real_path[length]))
        return 0;
    return unit_names_add(&guard->mounts_for, real_path);
}

static int need_paths(struct scope_request *guard, const struct disk_table *disk_table)
{
    int error = 0;
    for (unsigned i = 0; i < disk_table->disk_count && !error; i++) {
        const struct disk_settings *disk = disk_table->disks[i].resources.settings;
        error = need_path(guard, disk_table, disk->journal);
        if (!error)
            error = need_path(guard, disk_table, disk->spill_path);
        for (unsigned store = 0; store < disk->store_count && !error; store++)
            error = need_path(guard, disk_table, disk->stores[store]);
    }
    return error;
}

/*
 * Nothing says what a store that was named by hand rests on: a device may be iSCSI, or a volume on an older Weir disk.
 * So the guard stops before all that it could be. It is ordered before no mount, and so cannot close a cycle.
 */
static int order_before_all_storage_stops(struct scope_request *guard, const struct placement *placement)
{
    static const char *const targets[] = {"sysinit.target", "network.target", "network-online.target",
                                          "remote-fs-pre.target"};
    static const char *const patterns[] = {GUARD_UNITS, "weir@*.service", "systemd-cryptsetup@*.service"};
    int error = 0;
    for (size_t i = 0; i < COUNT_OF(targets) && !error; i++)
        error = unit_names_add(&guard->after, targets[i]);
    for (size_t i = 0; i < COUNT_OF(patterns) && !error; i++)
        error = manager_list_active(placement->bus, patterns[i], &guard->after);
    if (!error && placement->stays_in_caller)
        error = unit_names_add(&guard->after, placement->caller);
    return error;
}

/*
 * Units stop in the reverse of their order. A mount unit already says what its store needs, so the guard goes between
 * the two. That will not do for a remote store without _netdev, whose mount unit outlasts the network.
 */
static int order_guard(struct scope_request *guard, const struct placement *placement)
{
    if (matches("*.mount", placement->caller)) {
        int error = manager_list_after(placement->bus, placement->caller, &guard->after);
        if (error)
            return error;
        if (!has_remote_store(placement->disk_table) || unit_names_contain(&guard->after, "network.target"))
            return unit_names_add(&guard->before, placement->caller);
    }
    return order_before_all_storage_stops(guard, placement);
}

static int plan_guard(struct scope_request *guard, const struct placement *placement)
{
    int error = unit_names_add(&guard->conflicts, "shutdown.target");
    if (!error)
        error = unit_names_add(&guard->before, "shutdown.target");
    if (!error)
        error = need_paths(guard, placement->disk_table);
    return error ? error : order_guard(guard, placement);
}

static int start_guard(const struct placement *placement, struct failure *failure)
{
    struct scope_words words = words_for(placement, "guard");
    struct scope_request guard = {.name = words.name, .description = words.description, .memory_max_bytes = UINT64_MAX};
    const struct guard_config config = {
        .disk_table = placement->disk_table,
        .only_syncs = placement->stays_in_caller,
        .leaves_session = !placement->in_background,
    };
    int error = plan_guard(&guard, placement);
    if (error)
        fail(failure, -error, "cannot work out the order of %s: %s", words.name, strerror(-error));
    else
        error = guard_fork(&config, &guard.pid, failure);
    if (!error) {
        error = manager_start_scope(placement->bus, &guard, failure);
        if (error)
            kill(guard.pid, SIGKILL);
    }
    unit_names_free(&guard.after);
    unit_names_free(&guard.before);
    unit_names_free(&guard.conflicts);
    unit_names_free(&guard.mounts_for);
    return error;
}

/* The budget was planned against the limit of the cgroup that the server leaves, so the limit goes with it. */
static int move_server(const struct placement *placement, struct failure *failure)
{
    struct scope_words words = words_for(placement, "server");
    struct memory_limit limit = memory_limit_find();
    const struct scope_request server = {
        .name = words.name,
        .description = words.description,
        .pid = getpid(),
        .memory_max_bytes = limit.from_cgroup ? limit.bytes : UINT64_MAX,
    };
    return manager_start_scope(placement->bus, &server, failure);
}

static int place(struct placement *placement, struct failure *failure)
{
    int error = manager_connect(&placement->bus);
    if (error)
        return fail(failure, -error, "cannot reach systemd: %s", strerror(-error));
    if (!placement->stays_in_caller)
        error = move_server(placement, failure);
    if (!error)
        error = start_guard(placement, failure);
    sd_bus_flush_close_unref(placement->bus);
    return error;
}

void scopes_enter(const struct disk_table *disk_table, bool in_background)
{
    char *caller = NULL;
    if (geteuid() != 0 || sd_booted() <= 0 || sd_pid_get_unit(0, &caller) < 0)
        return;
    struct placement placement = {
        .disk_table = disk_table,
        .caller = caller,
        .in_background = in_background,
        .stays_in_caller = belongs_to_service(caller),
    };

    /* A service that runs the server in the foreground, as weir@.service does, orders and times the stop itself. */
    struct failure failure;
    if ((in_background || !placement.stays_in_caller) && place(&placement, &failure) < 0)
        log_line("%s; a shutdown may not wait for the disk, so run \"weir stop %s\" before one", failure.text,
                 disk_table->disks[0].claim.name.text);
    free(caller);
}
