#include "blockdev/mount_sweep.h"

#include <libmount.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mount.h>

/* The devices that Weir makes end in a digit, so a partition's name adds a "p" and its number. */
static bool is_of_device(struct libmnt_fs *mount, const char *device)
{
    const char *source = mnt_fs_get_srcpath(mount);
    size_t length = strlen(device);
    return source && strncmp(source, device, length) == 0 && (!source[length] || source[length] == 'p');
}

/* Returns whether the mount has gone. It is tried only once its children have, or the path could lead to one. */
static bool unmount_tree(struct libmnt_table *table, struct libmnt_fs *mount) /* NOLINT(misc-no-recursion) */
{
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_FORWARD);
    struct libmnt_fs *child;
    bool is_bare = iterator != NULL;
    while (iterator && mnt_table_next_child_fs(table, iterator, mount, &child) == 0)
        is_bare &= unmount_tree(table, child);
    mnt_free_iter(iterator);
    return is_bare && umount2(mnt_fs_get_target(mount), UMOUNT_NOFOLLOW) == 0;
}

/* The table is read afresh after each success, as an unmount can propagate to other mounts. */
static bool unmount_one(const char *device)
{
    struct libmnt_table *table = mnt_new_table_from_file("/proc/self/mountinfo");
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_BACKWARD);
    struct libmnt_fs *mount;
    bool has_unmounted = false;
    while (table && iterator && !has_unmounted && mnt_table_next_fs(table, iterator, &mount) == 0)
        has_unmounted = is_of_device(mount, device) && unmount_tree(table, mount);
    mnt_free_iter(iterator);
    mnt_unref_table(table);
    return has_unmounted;
}

void mount_sweep(const char *device)
{
    while (unmount_one(device))
        continue;
}
