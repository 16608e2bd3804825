/*
 * The routes by which a disk becomes a block device: one file here each, and one row in route.c.
 *
 * A route is a way in (way_in.h) that way_device.c wraps, adding the file system and the clearing up. Its `attach`
 * makes the device and names it in the attachment. A `take` that fails gives only the cause, and is followed by
 * `release`. It has no `wanted`, `announce` or `detach`.
 */
#pragma once

#include "blockdev/blockdev.h"
#include "server/frontend/ops.h"

struct driver {
    const char *name;
    bool in_kernel; /* requests never reach the server, so no other way in can share the disk; `auto` passes it by */
    struct way_in_ops way;

    /* Optional, first in every errand: closes the descriptors that would keep it waiting for a server that is gone. */
    void (*enter_helper)(struct way_in *way);

    /* These need only the record, and also run in `weir stop` after the server was killed. */
    void (*cut_off)(const struct attachment *attachment); /* optional; see route_cut_off */
    bool (*exists)(const struct attachment *attachment);
    /*
     * Unless `force`, a device that is in use is refused with -EBUSY and goes on working, and the page cache above one
     * that is not is written out first. page_cache.h explains `loss`.
     */
    int (*remove)(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure);
};

extern const struct driver driver_ublk, driver_fuse, driver_kernel;

/* In the order that `auto` tries them; NULL past the last. */
const struct driver *driver_at(size_t index);

/* NULL if there is none of that name. */
const struct driver *driver_find(const char *name);

bool driver_device_exists(const struct attachment *attachment);

/*
 * For a device whose server is gone or stuck for good: fails the requests that wait for it, and all later ones. This
 * frees whoever waits for them, be it an unmount or a worker in memory reclaim.
 */
void driver_cut_off(const struct attachment *attachment);

enum { DRIVER_LOST_WRITES = 1 };

/*
 * Unmounts and removes the device. What is in use is refused and all stays as it was, unless `force`. Returns
 * ROUTE_LOST_WRITES, with the failure's text, if both are gone but the kernel had failed to write data to the device.
 */
int driver_take_down(const struct attachment *attachment, bool force, struct failure *failure);

/* The same without force, for a stop that will be tried until it works: an unmount is noted, and never undone. */
int driver_take_down_for_good(struct attachment *attachment, struct failure *failure);
