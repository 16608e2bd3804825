/* What the files of the daemon module share. */
#pragma once

#include "server/daemon/daemon.h"

#include <systemd/sd-bus.h>

/* background.c */

typedef bool descriptor_test(int fd, const void *context);

/* Closes every descriptor above standard error for which `is_kept` is false. */
void daemon_close_descriptors(descriptor_test *is_kept, const void *context);

/* Lets go of all three standard streams. Returns whether standard error now leads to systemd's journal. */
bool daemon_log_to_journal(void);

/* Whether any disk has a store or a journal that is named by a URI, and not by a path. */
bool daemon_has_remote_store(const struct settings *settings);

/* guard.c */

/* A glob that matches the scopes of all guards. */
#define GUARD_UNITS "weir-guard-*.scope"

struct guard_config {
    const struct run_folder *folder;
    const struct disk_name *names;
    unsigned disk_count;
    bool only_syncs;     /* the server belongs to a service, which will stop it later */
    bool leaves_session; /* the server may have a terminal, whose signals are not for the guard */
};

/* Call it in the keeper. The guard ends by itself once every copy of *server_fd has closed. */
int guard_fork(const struct guard_config *config, pid_t *pid, int *server_fd, struct failure *failure);

/* manager.c: each call that returns an int returns a negative errno on failure. */

/* A list of unit names. It starts zeroed. */
struct unit_names {
    char **names; /* ends with NULL, or is NULL */
    size_t count;
};

int unit_names_add(struct unit_names *list, const char *name);
bool unit_names_contain(const struct unit_names *list, const char *name);
void unit_names_free(struct unit_names *list);

/* A scope is a unit around processes that systemd did not start. This one gets no default dependencies. */
struct scope_request {
    const char *name, *description;
    pid_t pid;
    uint64_t memory_max_bytes; /* UINT64_MAX for no limit */
    struct unit_names after, before, conflicts;
    struct unit_names mounts_for; /* paths, as for RequiresMountsFor= */
};

/*
 * Connects straight to systemd, which needs root. The D-Bus daemon is bypassed, because it does not run early in a boot
 * or late in a shutdown.
 */
int manager_connect(sd_bus **bus);

/* Returns once the process is in the scope. When the scope is stopped, systemd waits for it with no timeout. */
int manager_start_scope(sd_bus *bus, const struct scope_request *request, struct failure *failure);

/* Adds to the list the active units whose names match the glob. */
int manager_list_active(sd_bus *bus, const char *pattern, struct unit_names *list);

/* Adds to the list the units that are in the After= of `unit`. */
int manager_list_after(sd_bus *bus, const char *unit, struct unit_names *list);

/* Returns 1 during a shutdown or a reboot, and otherwise 0. */
int manager_is_shutting_down(sd_bus *bus);

/* Returns how many units are starting or stopping right now, leaving out those whose names match the glob. */
int manager_count_running_jobs(sd_bus *bus, const char *ignored_pattern);
