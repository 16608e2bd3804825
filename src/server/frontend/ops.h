/*
 * How a frontend or a block driver plugs in. frontend.h says in which process, and when, each operation is called.
 *
 * A new frontend is one file here with a struct frontend_ops, and one row in frontends.c. A new block driver is one
 * file with a struct driver, and one row in block_device.c.
 */
#pragma once

#include "server/frontend/frontend.h"

/* One frontend's state for the whole server. */
struct frontend {
    const struct frontend_ops *ops;
    const struct disk_table *table;
    struct attachment *attachment; /* only for a block driver; the same memory in every process */
    void *held;                    /* for `take` to set; each fork gets a copy, with its descriptors */

    /* These are zero in the keeper, and so at the start of each worker. */
    struct engine *engine;
    bool is_successor;
    void *serving; /* for the frontend to set */
};

/* One frontend's state for one disk. */
struct frontend_disk {
    const struct disk_entry *entry;
    void *held; /* for `take_disk` to set */

    /* Only in a worker, from `add_disk` to `close_disk`. */
    struct disk_thread *thread;
    void *serving; /* for `add_disk` to set */
};

/*
 * Every operation is optional. Frontends are set up in the table's order, and taken down in reverse. An operation that
 * fails is still followed by its opposite: `take` by `release`, `add_disk` by `close_disk`, and so on.
 */
struct frontend_ops {
    const char *name; /* in hand-overs */

    /* If this returns false, nothing else is called. */
    bool (*is_wanted)(const struct settings *settings);

    /* In the keeper. `release_disk` is called only if `held` is set; a worker calls it too, on its own copy. */
    int (*take)(struct frontend *frontend, struct failure *failure);
    int (*take_disk)(struct frontend *frontend, struct frontend_disk *disk, struct failure *failure);
    void (*announce)(const struct frontend *frontend, FILE *out); /* if a frontend has `attach`, it alone is asked */
    void (*release_disk)(struct frontend_disk *disk);
    void (*release)(struct frontend *frontend);

    /* These write `held` to a hand-over, or make it from one. The second is called only if there is a `held`. */
    void (*hand_over)(struct handover *handover, struct frontend *frontend);
    void (*hand_over_disk)(struct handover *handover, struct frontend_disk *disk);
    int (*take_lease)(struct frontend_disk *disk, struct failure *failure);

    /* In a worker. They must leave what the keeper took fit for the next worker. */
    int (*open)(struct frontend *frontend, struct failure *failure);
    int (*add_disk)(struct frontend *frontend, struct frontend_disk *disk, struct failure *failure);
    void (*describe)(const struct frontend *frontend, const struct frontend_disk *disk, json_t *status);
    int (*check_growth)(const struct frontend *frontend, struct failure *failure);
    void (*quiesce)(struct frontend *frontend, uint64_t deadline_ns);
    void (*halt)(struct frontend *frontend); /* requests may be parked for good */
    void (*close)(struct frontend *frontend);

    /*
     * In a worker, and only if the disk's `serving` is set. An idle disk may still have tasks posted on the loops, and
     * those may each post one more. frontends.c lets all of them run before it calls `close_disk`.
     */
    void (*announce_size)(struct frontend_disk *disk);
    void (*withdraw_disk)(struct frontend_disk *disk);
    bool (*disk_is_idle)(const struct frontend_disk *disk);
    void (*close_disk)(struct frontend *frontend, struct frontend_disk *disk);

    /*
     * In a helper process, so they may block and run programs, and must leave their results in shared memory. Only one
     * frontend may have them. The helper has copies of the keeper's descriptors: it must close any whose last close
     * is what would end its wait.
     */
    int (*attach)(struct frontend *frontend, struct failure *failure);
    int (*detach)(struct frontend *frontend, bool for_good, struct failure *failure);
    int (*grow)(struct frontend *frontend, struct failure *failure);
};

extern const struct frontend_ops frontend_nbd, frontend_vhost, frontend_direct, frontend_block_device;

/* A block driver serves a server's only disk. block_device.c wraps it, and adds the file system and the clearing up. */
struct driver_ops {
    /* As in struct frontend_ops. If `take` fails, its text gives only the cause. `attach` makes the device. */
    int (*take)(struct frontend *frontend, struct failure *failure);
    int (*attach)(struct frontend *frontend, const struct disk_entry *entry, struct failure *failure);
    void (*release)(struct frontend *frontend);
    void (*hand_over)(struct handover *handover, struct frontend *frontend);

    /* These are optional. The last three are called only if `open` has set `serving`. */
    int (*open)(struct frontend *frontend, struct disk_thread *thread, struct failure *failure);
    void (*describe)(const struct frontend *frontend, json_t *status);
    void (*quiesce)(struct frontend *frontend, uint64_t deadline_ns);
    void (*halt)(struct frontend *frontend);
    void (*close)(struct frontend *frontend);

    /*
     * `check_growth` is optional. `grow` runs in a helper, is given whole sectors, and returns 0 or a negative errno.
     */
    int (*check_growth)(const struct frontend *frontend, struct failure *failure);
    int (*grow)(struct frontend *frontend, uint64_t size_bytes);

    /* Optional, first in every helper: closes the descriptors that would keep it waiting for a server that is gone. */
    void (*enter_helper)(struct frontend *frontend);

    /* These need only the attachment's record, and also run in `weir stop` after the server was killed. */
    void (*cut_off)(const struct attachment *attachment); /* optional; see driver_cut_off */
    bool (*exists)(const struct attachment *attachment);
    /*
     * Unless `force`, a device that is in use is refused with -EBUSY and goes on working, and the page cache above one
     * that is not is written out first. page_cache_write_out explains `loss`.
     */
    int (*remove)(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure);
};

extern const struct driver driver_ublk, driver_fuse, driver_kernel;
