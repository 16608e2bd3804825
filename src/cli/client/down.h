/*
 * Disks that are down: their server was killed whole, and nobody has cleared up. They are known by what the server left
 * in the run folder. Such a disk's status has `name`, `state` and `trouble`, and the keys of a block device if one is
 * left. If a new disk has taken the name, a device that is left goes by its tag.
 */
#pragma once

#include "runtime/run_folder/run_folder.h"

#include <jansson.h>

/* Appends their statuses to those of the running disks. */
void down_append(const struct run_folder *folder, json_t *statuses);

/* By its name, its device or its mount point. Returns its status, or NULL. */
json_t *down_find(const struct run_folder *folder, const char *target);

bool down_is(const json_t *status);

/* Returns -ENOENT, with the message for a command that needs the disk to run. */
int down_refuse(const json_t *status, struct failure *failure);
