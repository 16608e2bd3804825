/* What device.c offers to the other files of the blockdev module. */
#pragma once

#include "blockdev/blockdev.h"

#include <sys/types.h>

/* `name` is a path within the device's folder in sysfs. */
struct attribute tuning_read(const char *device, const char *name);

/*
 * A loop device keeps "write through" from an earlier user, and the kernel then drops every flush. This sets "write
 * back", and returns whether flushes will reach the device now. The old setting is never restored, because the last
 * flush comes as the device is detached.
 */
bool tuning_pass_flushes(const char *device);

/*
 * The kernel's write-back throttle keeps few buffered writes in flight, to leave room for reads. That slows a disk
 * which is as quick as RAM, and gains it nothing. Each change takes the kernel some tens of milliseconds.
 */
bool tuning_is_throttled(const char *device);
void tuning_set_throttle(const char *device, bool is_on);

struct tuning_state tuning_save(const char *device);
void tuning_restore(const char *device, const struct tuning_state *state);

/*
 * A device through which a disk can be written: its own block device, a partition, or a device-mapper, RAID or loop
 * device that is stacked on any of these. Each has a page cache of its own, and may have a file system.
 */
struct stacked_device {
    char path[sizeof "/dev/" + NAME_MAX];
    dev_t number;
};

typedef void stacked_device_visitor(const struct stacked_device *stacked, void *context);

/*
 * Visits each device before the one that it rests on, which is the order in which data goes down, and `device` last.
 * Returns a negative errno if sysfs could not be read, so that a device may have been missed.
 */
int stacked_devices_walk(const char *device, stacked_device_visitor *visit, void *context);

/* Opens it for reading. Returns -ENOENT if /dev has no node for it, as in a container without devtmpfs. */
int stacked_device_open(const struct stacked_device *stacked);

/* Puts into `loss` that the kernel failed, with this errno, to write out what it held for a device or a mount. */
void page_cache_note_loss(struct failure *loss, const char *path, int code);

/* A loop device keeps an earlier user's write-back error, and would report it to the next program that asks. */
void page_cache_forget_errors(int device_fd);
