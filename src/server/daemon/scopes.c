/*
 * Gives a server its place among systemd's units. docs/reference/server.md has the user's side.
 *
 * A login session is frozen before a suspend, and a session or a mount unit is killed when its stop times out. So the
 * server moves to weir-server-NAME-PID.scope, which a shutdown leaves alone until it kills all that is left.
 *
 * A second scope, weir-guard-NAME-PID.scope, holds the guard process (guard.c) and orders the shutdown: systemd stops
 * nothing that the stores need until the guard has ended. The guard is a separate process so that it can end, and let
 * the shutdown go on, while the server still serves a device that only the rest of the shutdown will free.
 */
#include "server/daemon/internal.h"

#include "base/base.h"
#include "store/stack/stack.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <systemd/sd-daemon.h>
#include <systemd/sd-login.h>
#include <unistd.h>

struct placement {
    int *guard_fd; /* for the result of guard_fork */
    const struct settings *settings;
    const struct run_folder *folder;
    const struct disk_name *names; /* of the disks; the scopes are named after the first */
    sd_bus *bus;
    const char *caller; /* the unit in which the server was started */
    bool in_background, stays_in_caller;
};

struct scope_label {
    char name[DISK_NAME_MAX + 48], description[DISK_NAME_MAX + 48];
};

static struct scope_label label_for(const struct placement *placement, const char *role)
{
    const char *disk = placement->names[0].text;
    struct scope_label label;
    (void)snprintf(label.name, sizeof label.name, "weir-%s-%s-%d.scope", role, disk, getpid());
    (void)snprintf(label.description, sizeof label.description, "Weir %s of the disk %s", role, disk);
    return label;
}

static bool matches(const char *pattern, const char *unit)
{
    return fnmatch(pattern, unit, 0) == 0;
}

/*
 * Whether the server is part of a service. Without logind, a login shell also runs in a service, that of its getty or
 * sshd, but unlike a real service it has a terminal.
 */
static bool belongs_to_service(const char *caller)
{
    if (matches("user@*.service", caller))
        return getenv("NOTIFY_SOCKET") != NULL; /* NOLINT(concurrency-mt-unsafe): a keeper has one thread */
    return matches("*.service", caller) && !isatty(STDERR_FILENO);
}

/*
 * Keeps the file system that holds `path` mounted until the guard has ended. A path that the disk's own mount will hide
 * is left out, because the guard would then wait for that mount.
 */
static int require_mount_for(struct scope_request *guard, const struct settings *settings, const char *path)
{
    char real_path[PATH_MAX];
    if (!path || !source_path_of(path) || !realpath(source_path_of(path), real_path))
        return 0;
    const struct device_settings *device = settings->device;
    size_t length = device && device->directory ? strlen(device->directory) : 0;
    if (length && strncmp(real_path, device->directory, length) == 0 && strchr("/", real_path[length]))
        return 0;
    return unit_names_add(&guard->mounts_for, real_path);
}

static int require_mounts(struct scope_request *guard, const struct settings *settings)
{
    int error = 0;
    for (unsigned i = 0; i < settings->disk_count && !error; i++) {
        const struct disk_settings *disk = &settings->disks[i];
        error = require_mount_for(guard, settings, disk->journal);
        if (!error)
            error = require_mount_for(guard, settings, disk->spill_path);
        if (!error)
            error = require_mount_for(guard, settings, disk->read_cache);
        if (!error)
            error = require_mount_for(guard, settings, disk->write_log);
        for (unsigned store = 0; store < disk->store_count && !error; store++)
            error = require_mount_for(guard, settings, disk->stores[store]);
    }
    return error;
}

/*
 * Nothing says what a store rests on if the user named it in a command: a device may be iSCSI, or a volume on an older
 * Weir disk. So the guard stops before every unit that the store could need. Units stop in the reverse of their order,
 * so that means After=. The guard is in no Before= relation to a mount, and so cannot close a cycle.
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
 * If a mount unit started the server, the After= of that unit already lists what the store needs. So the guard goes
 * between the two: it stops after the mount unit, and before the units in that list. That will not do for a remote
 * store without _netdev, because its mount unit stops only after the network has.
 */
static int order_guard(struct scope_request *guard, const struct placement *placement)
{
    if (matches("*.mount", placement->caller)) {
        int error = manager_list_after(placement->bus, placement->caller, &guard->after);
        if (error)
            return error;
        if (!daemon_has_remote_store(placement->settings) || unit_names_contain(&guard->after, "network.target"))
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
        error = require_mounts(guard, placement->settings);
    return error ? error : order_guard(guard, placement);
}

static int start_guard(const struct placement *placement, struct failure *failure)
{
    struct scope_label label = label_for(placement, "guard");
    struct scope_request guard = {.name = label.name, .description = label.description, .memory_max_bytes = UINT64_MAX};
    const struct guard_config config = {
        .folder = placement->folder,
        .names = placement->names,
        .disk_count = placement->settings->disk_count,
        .only_syncs = placement->stays_in_caller,
        .leaves_session = !placement->in_background,
    };
    int error = plan_guard(&guard, placement);
    if (error)
        fail(failure, -error, "cannot work out the order of %s: %s", label.name, strerror(-error));
    else
        error = guard_fork(&config, &guard.pid, placement->guard_fd, failure);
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
    struct scope_label label = label_for(placement, "server");
    struct memory_limit limit = memory_limit_find();
    const struct scope_request server = {
        .name = label.name,
        .description = label.description,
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

int daemon_enter_scopes(const struct settings *settings, const struct run_folder *folder, const struct disk_name *names,
                        bool in_background)
{
    ASSERT(settings->disk_count > 0);
    char *caller = NULL;
    if (geteuid() != 0 || sd_booted() <= 0 || sd_pid_get_unit(0, &caller) < 0)
        return -1;
    int guard_fd = -1;
    struct placement placement = {
        .guard_fd = &guard_fd,
        .settings = settings,
        .folder = folder,
        .names = names,
        .caller = caller,
        .in_background = in_background,
        .stays_in_caller = belongs_to_service(caller),
    };

    /* A service that runs the server in the foreground, as weir@.service does, orders and times the stop itself. */
    struct failure failure;
    if ((in_background || !placement.stays_in_caller) && place(&placement, &failure) < 0)
        log_warning(names[0].text, "%s; a shutdown may not wait for the disk, so run \"weir stop %s\" before one",
                    failure.text, names[0].text);
    free(caller);
    return guard_fd;
}
