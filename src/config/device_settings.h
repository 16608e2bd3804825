/* What `weir attach` and `weir mount` ask of a server, beyond what `weir serve` does. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define KEEP_OWNER ((uid_t)-1)
#define KEEP_GROUP ((gid_t)-1)
#define KEEP_MODE ((mode_t)-1)

enum { MOUNT_OPTIONS_MAX = 2048, DISK_OPTIONS_MAX = 8192 };

struct device_settings {
    const char *driver;         /* NULL: the first that works */
    bool alone;                 /* the route excludes every other way in */
    bool quiet;                 /* do not print the device */
    uint64_t dirty_limit_bytes; /* for the page cache above the device; 0 is no limit */

    const char *directory;  /* a real path; NULL to attach and not mount */
    const char *filesystem; /* NULL: whatever is there, or ext4 */
    bool mkfs, force;
    uint64_t inode_count; /* of a new ext4; 0 is the default */
    uid_t owner;
    gid_t group;
    mode_t mode;
    char options[MOUNT_OPTIONS_MAX]; /* as for mount -o */

    /* Weir's own options as they were given, for a remount to compare: "\nNAME=VALUE" for each, and a last newline. */
    char disk_options[DISK_OPTIONS_MAX];
};
