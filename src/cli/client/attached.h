/* Finding a disk by its block device or its mount, and clearing up after one whose server was killed. */
#pragma once

#include "blockdev/blockdev.h"

struct attached {
    struct attachment record;
    bool abandoned;
};

bool attached_find_mounted(const struct run_folder *folder, const char *real_path, struct attached *found);

/* False unless a running disk of that name has a block device now. */
bool attached_find_device_of(const struct run_folder *folder, const char *name, struct attached *found);

/* By its device, or by where it is or was mounted. */
bool attached_find_by_path(const struct run_folder *folder, const char *path, struct attached *found);

/* Returns -ENOENT, with the message for a name or path that stands for no running disk. */
int attached_refuse_unknown(const char *target, struct failure *failure);

/* Removes all that killed servers of that name have left: mounts, devices and files in the run folder. */
int attached_clear_up(const struct run_folder *folder, const char *name, bool force, struct failure *failure);

/* The same for a server of one disk that has been killed, but is stuck in the kernel and still holds its locks. */
int attached_evict(const struct run_folder *folder, const char *name, struct failure *failure);

/*
 * The target is a name, a tag, a directory or a device. Returns 1 with the name of the running disk that it stands for,
 * or 0 if it stood for what a killed server left, which has now been cleared up.
 */
int attached_resolve_stop(const char *target, bool force, struct disk_name *name, struct failure *failure);
