/* The file of --config: docs/reference/config.md has its rules. */
#pragma once

#include "config/settings.h"

/*
 * Replaces the one empty disk of the command line with the disks of settings->config_path, and takes from the file each
 * server option that is not yet set. Returns -EINVAL for a mistake in the file.
 */
int config_read(struct settings *settings, struct failure *failure);

/* If the disk is from a file, puts its place there before the failure's text. Returns the error. */
int config_blame_disk(const struct settings *settings, const struct disk_settings *disk, int error,
                      struct failure *failure);
