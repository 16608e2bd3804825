/* The commands that start disks and control them, and the helpers that mount(8) and umount(8) run. */
#pragma once

#include "base/base.h"
#include "cli/arguments/arguments.h"

extern const struct command command_serve, command_attach, command_mount, command_recover;
extern const struct command command_sync, command_stop, command_restart, command_reset;
extern const struct command command_snapshot, command_clone, command_save;
extern const struct command command_set, command_reload;

/* The whole program under the names mount.weir and umount.weir. They return as a command's `run` does. */
int mount_helper_mount(int argc, char **argv, struct failure *failure);
int mount_helper_unmount(int argc, char **argv, struct failure *failure);

/* The exit status for a failure of either, as in mount(8): 1 for wrong usage or missing rights, and otherwise 32. */
int mount_helper_exit_status(int error);
