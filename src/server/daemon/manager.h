/* Calls to systemd's system manager. Each returns a negative errno on failure. */
#pragma once

#include "base/base.h"

#include <stdbool.h>
#include <systemd/sd-bus.h>

/* A list of unit names. It starts zeroed. */
struct unit_names {
    char **names; /* ends with NULL, or is NULL */
    size_t count;
};

int unit_names_add(struct unit_names *list, const char *name);
bool unit_names_contain(const struct unit_names *list, const char *name);
void unit_names_free(struct unit_names *list);

/* A scope is a unit around processes that systemd did not start. This one has no default dependencies. */
struct scope_request {
    const char *name, *description;
    pid_t pid;
    uint64_t memory_max_bytes; /* UINT64_MAX for no limit */
    struct unit_names after, before, conflicts;
    struct unit_names mounts_for; /* paths, as for RequiresMountsFor= */
};

/* Needs root. It bypasses the D-Bus daemon, which does not run early in a boot or late in a shutdown. */
int manager_connect(sd_bus **bus);

/* Returns once the process is in the scope. The scope's stop has no timeout. */
int manager_start_scope(sd_bus *bus, const struct scope_request *request, struct failure *failure);

/* Adds the active units whose names match the glob. */
int manager_list_active(sd_bus *bus, const char *pattern, struct unit_names *list);

/* Adds the units in the After= of this one. */
int manager_list_after(sd_bus *bus, const char *unit, struct unit_names *list);

/* Returns 1 during a shutdown or a reboot, and otherwise 0. */
int manager_is_shutting_down(sd_bus *bus);

/* Returns how many units are starting or stopping right now, leaving out those whose names match the glob. */
int manager_count_running_jobs(sd_bus *bus, const char *ignored_pattern);
