#pragma once

#include "base/base.h"

/* The whole program under the names mount.weir and umount.weir. They return as a command's `run` does. */
int mount_helper_mount(int argc, char **argv, struct failure *failure);
int mount_helper_unmount(int argc, char **argv, struct failure *failure);

/* For a failure of either, as mount(8) has it: 1 for wrong usage or missing rights, and otherwise 32. */
int mount_helper_exit_status(int error);
