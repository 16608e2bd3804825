/*
 * The layers of a disk: its block device, its partitions, and the device-mapper, RAID and loop devices stacked on any
 * of these. Each has a page cache of its own, and may have a file system.
 */
#pragma once

#include <limits.h>
#include <sys/types.h>

struct layer {
    char path[sizeof "/dev/" + NAME_MAX];
    dev_t number;
};

typedef void layer_visitor(const struct layer *layer, void *context);

/*
 * Visits each layer before the one that it rests on, which is the order in which data goes down, and `device` last.
 * Returns a negative errno if sysfs could not be read, so that a layer may have been missed.
 */
int layers_walk(const char *device, layer_visitor *visit, void *context);

/* Opens it for reading. Returns -ENOENT if /dev has no node for it, as in a container without devtmpfs. */
int layer_open(const struct layer *layer);
