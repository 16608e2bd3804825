/*
 * Works on the kernel's side of a disk: its block device, the file system on that, and the mount.
 *
 * Nothing here serves data. A server uses these calls to set a device up and to take it down, and the commands use them
 * to find a device and to clear up after a server that was killed. A `device` is a path such as "/dev/loop3". Unless a
 * call says otherwise, it returns 0 or a negative errno, and may block for as long as the disk beneath it does.
 *
 * Neither an unmount nor the last close of a device reports that the kernel failed to write its page cache out, so the
 * calls that take a device away ask for that error. It is no reason to keep the device: the kernel has dropped the
 * data, and reports that only once. So it does not fail the call. It goes into a parameter named `loss`, whose text
 * starts empty, for the stop to report at its end.
 */
#pragma once

#include "base/base.h"
#include "config/config.h"
#include "runtime/run_folder/run_folder.h"
#include "store/contents/contents.h"

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

/* The attachment record */

/* The text of one of a device's files in sysfs. */
struct attribute {
    char text[128]; /* empty if it cannot be read */
};

/* The attributes that tuning_apply changes, and that a loop device would keep for its next user. */
struct tuning_state {
    struct attribute values[3];
};

/*
 * The record of a block device and a mount that a server made. The server notes each step in it before taking that
 * step, so that whatever a crash leaves can be found and cleared up.
 *
 * This is a stored format: these bytes are the file TAG.device in the run folder, which other versions of Weir read.
 */
struct attachment {
    struct disk_name name;
    char tag[DISK_NAME_MAX + 32]; /* unique; the device carries it, since device numbers are reused */
    char driver[16];              /* the name of the block driver */
    char device[32];              /* empty until one is chosen */
    struct tuning_state usual_tuning;

    char directory[PATH_MAX]; /* empty unless the device is mounted */
    char filesystem[32];
    char options[MOUNT_OPTIONS_MAX + 64];

    /* The first release's records end here. Add fields only below, and let 0 mean "not known". */
    uint32_t fuse_connection;            /* its number in fusectl */
    char disk_options[DISK_OPTIONS_MAX]; /* as in struct device_settings */
    uint32_t partition;                  /* the one that has the file system; 0 for the whole device */
    uint32_t is_unthrottled;             /* Weir turned the kernel's write-back throttle off, and must turn it on */
};

struct device_path {
    char text[48];
};

/* The device that holds the attachment's file system: its own, or a partition of that. */
struct device_path attachment_filesystem_device(const struct attachment *attachment);

/* A server's hold on its record. The file is locked until every process that shares this has closed it or ended. */
struct attachment_file;

/* Creates a record that has only its name and a new tag. After a failure, *file is NULL. */
int attachment_file_create(const struct run_folder *folder, const char *name, struct attachment_file **file,
                           struct failure *failure);

/* Writes the open file to a hand-over, or reads one. */
void attachment_file_hand_over(struct handover *handover, struct attachment_file **result);

/*
 * The file's bytes, mapped. A change is seen by every process that is forked later, and outlasts a crash of them all.
 */
struct attachment *attachment_file_record(const struct attachment_file *file);

/* Leaves the file in the run folder. `file` may be NULL. */
void attachment_file_close(struct attachment_file *file);

/* Removes the record's file from the run folder. */
void attachment_forget(const struct attachment *attachment, const struct run_folder *folder);

/* `abandoned` says that the record's server has gone. Any result but 0 ends the walk, and is the walk's result. */
typedef int attachment_visitor(const struct attachment *attachment, bool abandoned, void *context);

/* Visits a copy of each record in the run folder. It skips files that are damaged or still being created. */
int attachment_walk(const struct run_folder *folder, attachment_visitor *visit, void *context);

/* The rights of the process that serves a block device */

bool rights_allow_devices(void);

/*
 * To free memory, the kernel may wait for writes to the device. So the server must never be made to wait for memory
 * itself, or be killed for it. Call this before any thread starts. Returns false if the process may not ask for that
 * protection, which takes CAP_SYS_RESOURCE.
 */
bool rights_shield_from_reclaim(void);

/*
 * Lowers the risk for a server that lacks that protection, if a cgroup limits its memory. There, a server that
 * allocates can be made to wait for ever for a dirty page of its own device.
 *
 * The memory that the server is promised includes room for the page cache. This lets only a small part of that room be
 * dirty, so that reclaim finds clean pages first. It also wires a disk that has a store or spills, which would fill its
 * budget anyway, so that it takes the memory now. The settings must be finished, and have one disk.
 */
void rights_plan_without_shield(struct settings *settings, struct device_settings *device);

/* Any block device */

/* A limit of 0 is left as it is. */
struct tuning_limits {
    uint64_t request_bytes;
    unsigned queue_depth; /* of the driver's own queues, with no scheduler before them; it cannot be restored */
    uint64_t dirty_bytes; /* in the page cache above the device; this needs Linux 6.2 */
};

/* Sets the limits in sysfs. Where /sys cannot be written, as in many containers, they stay as they are. */
void tuning_apply(const char *device, const struct tuning_limits *limits);

/*
 * Adds a device for each partition, if the kernel found none by itself: it may be built without a parser for this kind
 * of table. A partition that cannot be added only gets a warning, since the whole device works without it. The kernel
 * removes the partitions together with the device.
 */
void partitions_add_missing(const char *device);

/*
 * Checks that the attachment's partition exists. Returns a descriptor to close once the partition is mounted. Until
 * then udev does not read the table again, which would take the partition away for a moment.
 */
int partitions_hold(const struct attachment *attachment, const char *disk_description, struct failure *failure);

/* Replaces the device's partitions with those of the table that it holds now. Nobody has it open. */
void partitions_read_again(const char *device);

/*
 * For a block driver that would otherwise remove a device that is in use. Returns a descriptor that keeps others from
 * mounting the device. Fails with -EBUSY if the device or a partition is mounted or claimed anywhere, or is open in a
 * process that /proc shows.
 */
int users_claim_device(const char *device, struct failure *failure);

/* Writes the dirty pages of the device, its partitions and the devices stacked on them to the disk, with no flush. */
void page_cache_write_out(const char *device, struct failure *loss);

/* Writes out the open device's dirty pages, and then drops all its pages, so that the next read reaches the disk. */
void page_cache_drop(int device_fd);

/* Loop devices. One is known to be an attachment's own because the name of the file beneath it contains the tag. */

/* Checks that this process could attach a loop device. A failure's text is only the cause. */
int loopdev_check(struct failure *failure);

struct loopdev_config {
    int file_fd; /* it stays the caller's */
    uint32_t sector_bytes;
    bool read_only;
    bool partitioned; /* the device may have partitions */
    bool direct;      /* pass on whole requests, many at a time; attaching fails if the kernel declines */
    bool needs_flushes;
    bool never_waits; /* no request waits for a store, so writes cannot hold reads up */
    struct tuning_limits limits;
};

/* Sets attachment->device. A failure may leave the device attached, so then call loopdev_detach if loopdev_exists. */
int loopdev_attach(struct attachment *attachment, const struct loopdev_config *config, struct failure *failure);

bool loopdev_exists(const struct attachment *attachment);

/* Gives the file beneath the device a larger size, and has the device follow it. The descriptor stays the caller's. */
int loopdev_grow(const struct attachment *attachment, int file_fd, uint64_t size_bytes);

/*
 * Writes the device's dirty pages out, and detaches it. A device that is open is refused with -EBUSY, and goes on
 * working. With `force`, it goes when it is closed instead, and its dirty pages may be discarded.
 */
int loopdev_detach(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure);

/* File systems. docs/reference/devices.md has the rules for when one is made. */

struct filesystem_disk {
    const char *description;          /* names the disk in a message */
    const struct signature *contents; /* what the disk held when the server started */
    bool in_memory, read_only, is_overlay;
    bool is_new;           /* it is a memory disk, or its files were just created */
    bool flushes_are_free; /* as in struct disk_policy */
};

/* Returns a constant string that equals the name, or NULL if Weir cannot make a file system of that type. */
const char *filesystem_find_type(const char *name);

/* Makes a file system or checks the one that is there, and sets attachment->filesystem and ->options for mounting. */
int filesystem_prepare(struct attachment *attachment, const struct device_settings *settings,
                       const struct filesystem_disk *disk, struct failure *failure);

/* Gives the top folder of the mounted file system its owner and mode. On a memory disk, it removes lost+found. */
int filesystem_set_up_root(const struct device_settings *settings, const struct filesystem_disk *disk,
                           struct failure *failure);

/* Grows the mounted file system to fill its device. A failure's text has the cause, and what to run instead. */
int filesystem_grow(const struct attachment *attachment, struct failure *failure);

/* Mounts. Where a call takes an attachment, the device must still be that attachment's own. */

/* These read a list of mount options. The last of ro and rw wins, and so does the last of discard and nodiscard. */
bool mounting_options_are_read_only(const char *options);
bool mounting_options_discard(const char *options);

/* Mounts the attachment's device on its directory. */
int mounting_mount(const struct attachment *attachment, struct failure *failure);

/* The same, with options that follow the attachment's own, such as "remount". They may be NULL. */
int mounting_mount_with(const struct attachment *attachment, const char *last_options, struct failure *failure);

/*
 * Returns 1 if it unmounted the device, or 0 if the device was not mounted on its directory. A mount that is in use is
 * refused with -EBUSY. With `force`, it is unmounted lazily instead, and ends with its last user.
 */
int mounting_unmount(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure);

/* Returns -EBUSY, and says where, if the device is mounted. */
int mounting_check_unused(const struct attachment *attachment, struct failure *failure);

/* Whether the device is mounted on that path, with no other mount hiding it. */
bool mounting_is_at(const struct attachment *attachment, const char *real_path);

/* Writes out and flushes all that the kernel caches for the device, for those stacked on it, and for their mounts. */
int mounting_sync(const char *device, struct failure *failure);

enum { MOUNTING_MAX_OPEN = 32 };

struct open_mounts {
    unsigned count;
    struct {
        int fd; /* a folder of the file system */
        dev_t device;
    } all[MOUNTING_MAX_OPEN];
};

/*
 * Opens each file system that mounting_sync would sync and that a path leads to, each before any that it rests on.
 * `mounts` starts zeroed. Whatever it returns, end with mounting_close_all.
 */
int mounting_open_all(const char *device, struct open_mounts *mounts, struct failure *failure);
void mounting_close_all(struct open_mounts *mounts);

/*
 * For a shutdown, when the mounts that others made must go too. Unmounts the file systems of the device and of its
 * partitions, and all that is mounted inside them. Those that are busy stay.
 */
void mounting_unmount_all(const char *device);
