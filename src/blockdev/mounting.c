/* Mounts, unmounts and syncs the file systems on a device, through libmount. */
#include "blockdev/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <libmount.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

/* Mount helpers are turned off, because umount.weir would only come back here. */
static struct libmnt_context *new_context(const struct attachment *attachment)
{
    struct libmnt_context *context = mnt_new_context();
    if (!context)
        return NULL;
    mnt_context_disable_helpers(context, true);
    mnt_context_disable_canonicalize(context, true);
    if (mnt_context_set_target(context, attachment->directory) == 0)
        return context;
    mnt_free_context(context);
    return NULL;
}

bool mounting_options_are_read_only(const char *options)
{
    unsigned long flags = 0;
    return mnt_optstr_get_flags(options, &flags, mnt_get_builtin_optmap(MNT_LINUX_MAP)) == 0 && flags & MS_RDONLY;
}

bool mounting_options_discard(const char *options)
{
    char *rest = (char *)options, *name; /* libmount only moves the pointer */
    size_t length;
    bool discards = false;
    while (mnt_optstr_next_option(&rest, &name, &length, NULL, NULL) == 0) {
        if (length == strlen("discard") && strncmp(name, "discard", length) == 0)
            discards = true;
        if (length == strlen("nodiscard") && strncmp(name, "nodiscard", length) == 0)
            discards = false;
    }
    return discards;
}

int mounting_mount(const struct attachment *attachment, struct failure *failure)
{
    return mounting_mount_with(attachment, NULL, failure);
}

int mounting_mount_with(const struct attachment *attachment, const char *last_options, struct failure *failure)
{
    struct libmnt_context *context = new_context(attachment);
    if (!context)
        return fail_out_of_memory(failure);
    int result = mnt_context_set_source(context, attachment_filesystem_device(attachment).text);
    if (result == 0)
        result = mnt_context_set_fstype(context, attachment->filesystem);
    if (result == 0)
        result = mnt_context_set_options(context, attachment->options);
    if (result == 0 && last_options)
        result = mnt_context_append_options(context, last_options);
    if (result == 0)
        result = mnt_context_mount(context);

    char cause[256] = "";
    int error = 0;
    mnt_context_get_excode(context, result, cause, sizeof cause);
    if (!mnt_context_syscall_called(context) || mnt_context_get_status(context) != 1)
        error = fail(failure, EIO, "cannot mount %s with the options %.200s on %s: %s; dmesg may say more",
                     attachment->filesystem, attachment->options, attachment->directory, cause);
    mnt_free_context(context);
    return error;
}

/*
 * Finds a mount of the file system on `path`, or anywhere if that is NULL. It compares the source, because btrfs shows
 * a device number of its own.
 */
static struct libmnt_fs *find_mount(struct libmnt_table *table, const struct attachment *attachment, const char *path)
{
    const struct device_path device = attachment_filesystem_device(attachment);
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_BACKWARD);
    struct libmnt_fs *mount = NULL;
    bool found = false;
    while (iterator && !found && mnt_table_next_fs(table, iterator, &mount) == 0)
        found = mnt_fs_streq_srcpath(mount, device.text) && (!path || mnt_fs_streq_target(mount, path));
    mnt_free_iter(iterator);
    return found ? mount : NULL;
}

static struct libmnt_table *read_mounts(void)
{
    return mnt_new_table_from_file("/proc/self/mountinfo");
}

static int unmount(const struct attachment *attachment, bool lazily)
{
    struct libmnt_context *context = new_context(attachment);
    if (!context)
        return -ENOMEM;
    mnt_context_enable_lazy(context, lazily);
    int error = 0;
    (void)mnt_context_umount(context);
    if (!mnt_context_syscall_called(context))
        error = -EIO;
    else if (mnt_context_get_status(context) != 1)
        error = -mnt_context_get_syscall_errno(context);
    mnt_free_context(context);
    return error;
}

/*
 * Returns an O_PATH descriptor of the mount's root, or -1 if its path now leads to another mount. This reads the mount
 * id of the descriptor, because stat fails on a file system that has shut down.
 */
static int reach_root(struct libmnt_fs *mount)
{
    int fd = open(mnt_fs_get_target(mount), O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return -1;
    char path[48], facts[256] = "", own[32];
    (void)snprintf(path, sizeof path, "/proc/self/fdinfo/%d", fd);
    (void)snprintf(own, sizeof own, "\nmnt_id:\t%d\n", mnt_fs_get_id(mount));
    int facts_fd = open(path, O_RDONLY | O_CLOEXEC);
    if (facts_fd >= 0) {
        (void)!read(facts_fd, facts, sizeof facts - 1);
        close(facts_fd);
    }
    if (strstr(facts, own))
        return fd;
    close(fd);
    return -1;
}

/* A later mount, on the same folder or above it, covers a mount. Unmounting by path would then take the wrong one. */
static bool is_covered(struct libmnt_fs *mount)
{
    int fd = reach_root(mount);
    if (fd >= 0)
        close(fd);
    return fd < 0;
}

/*
 * Opens the mount's root folder, and fails with -ENOTDIR if no folder of that mount can be reached. The path is looked
 * up only once: after an unmount it leads to the file system beneath, which must not be frozen or synced instead.
 */
static int open_root(struct libmnt_fs *mount)
{
    int root_fd = reach_root(mount);
    if (root_fd < 0)
        return -ENOTDIR;
    int fd = openat(root_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int result = fd < 0 ? -errno : fd;
    close(root_fd);
    return result;
}

static void sync_files(int mount_fd, const char *path, struct failure *loss)
{
    int fd = openat(mount_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 || syncfs(fd) < 0)
        page_cache_note_loss(loss, path, errno);
    if (fd >= 0)
        close(fd);
}

/*
 * Only a sync reports the errors of write-back. The sync should follow the unmount, so that no writer can come after
 * it, and so that a busy mount is refused at once. A private copy of the mount keeps the file system alive for that
 * long.
 */
static int unmount_and_sync(const struct attachment *attachment, struct failure *loss)
{
    const char *path = attachment->directory;
    int copy_fd = open_tree(AT_FDCWD, path, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    if (copy_fd < 0) {
        /* An unbindable mount cannot be copied. */
        int mount_fd = open(path, O_PATH | O_CLOEXEC);
        if (mount_fd >= 0) {
            sync_files(mount_fd, path, loss);
            close(mount_fd);
        }
        return unmount(attachment, false);
    }
    int error = unmount(attachment, false);
    if (!error)
        sync_files(copy_fd, path, loss);
    close(copy_fd);
    return error;
}

int mounting_unmount(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure)
{
    const char *path = attachment->directory;
    if (!path[0])
        return 0;
    struct libmnt_table *table = read_mounts();
    if (!table)
        return fail(failure, EIO, "the table of mounts cannot be read: %s", strerror(errno));
    struct libmnt_fs *mount = find_mount(table, attachment, path);
    bool covered = mount && is_covered(mount);
    mnt_unref_table(table);
    if (!mount)
        return 0;
    if (covered)
        return fail(failure, EBUSY, "something else is mounted over %s or a folder above it; unmount that first", path);

    int error = force ? unmount(attachment, true) : unmount_and_sync(attachment, loss);
    if (error == -EBUSY)
        return fail(failure, EBUSY,
                    "%s is busy: a program is using it, or something is mounted inside; see \"fuser -vm %s\", and try "
                    "again",
                    path, attachment_filesystem_device(attachment).text);
    return error ? fail(failure, EIO, "%s cannot be unmounted: %s", path, strerror(-error)) : 1;
}

int mounting_check_unused(const struct attachment *attachment, struct failure *failure)
{
    struct libmnt_table *table = read_mounts();
    struct libmnt_fs *mount = table ? find_mount(table, attachment, NULL) : NULL;
    int error = 0;
    if (mount)
        error = fail(failure, EBUSY, "%s is busy: it is mounted on %s; unmount that first", attachment->device,
                     mnt_fs_get_target(mount));
    mnt_unref_table(table);
    return error;
}

bool mounting_is_at(const struct attachment *attachment, const char *real_path)
{
    struct libmnt_table *table = read_mounts();
    struct libmnt_fs *mount = table ? find_mount(table, attachment, real_path) : NULL;
    bool found = mount && !is_covered(mount);
    mnt_unref_table(table);
    return found;
}

/* Neither test is enough alone: btrfs shows a device number of its own, and a source can be any of a device's names. */
static bool is_mount_of(struct libmnt_fs *mount, const struct stacked_device *stacked)
{
    const char *source = mnt_fs_get_srcpath(mount);
    struct stat node;
    return mnt_fs_get_devno(mount) == stacked->number ||
           (source && strncmp(source, "/dev/", strlen("/dev/")) == 0 && stat(source, &node) == 0 &&
            S_ISBLK(node.st_mode) && node.st_rdev == stacked->number);
}

static struct libmnt_fs *find_mount_of(struct libmnt_table *table, const struct stacked_device *stacked)
{
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_BACKWARD);
    struct libmnt_fs *mount = NULL;
    bool found = false;
    while (iterator && !found && mnt_table_next_fs(table, iterator, &mount) == 0)
        found = is_mount_of(mount, stacked);
    mnt_free_iter(iterator);
    return found ? mount : NULL;
}

struct sync_walk {
    struct libmnt_table *mounts;
    int error; /* the first; the other devices are synced all the same */
    struct failure *failure;
};

static void note_sync_error(struct sync_walk *walk, const char *path, int code)
{
    if (!walk->error)
        walk->error = fail(walk->failure, EIO, "cannot write out what the kernel holds for %s: %s; dmesg may say more",
                           path, strerror(code));
}

static void sync_mount(struct sync_walk *walk, struct libmnt_fs *mount)
{
    int fd = open_root(mount);
    if (fd == -ENOTDIR)
        sync(); /* no path that is safe to open leads to it: a bind mount may be of a FIFO or a device */
    else if (fd < 0 || syncfs(fd) < 0)
        note_sync_error(walk, mnt_fs_get_target(mount), fd < 0 ? -fd : errno);
    if (fd >= 0)
        close(fd);
}

static void sync_device(const struct stacked_device *stacked, void *context)
{
    struct sync_walk *walk = context;
    struct libmnt_fs *mount = find_mount_of(walk->mounts, stacked);
    if (mount)
        sync_mount(walk, mount);
    int fd = stacked_device_open(stacked);
    if (fd == -ENOENT) {
        sync(); /* nothing else reaches a device that has no node */
    } else if (fd < 0) {
        note_sync_error(walk, stacked->path, -fd);
    } else {
        /* BLKFLSBUF reaches a file system that is mounted only in another namespace, or has been lazily unmounted. */
        if ((!mount && ioctl(fd, BLKFLSBUF, 0) < 0) || fsync(fd) < 0)
            note_sync_error(walk, stacked->path, errno);
        close(fd);
    }
}

int mounting_sync(const char *device, struct failure *failure)
{
    struct sync_walk walk = {.mounts = read_mounts(), .failure = failure};
    if (!walk.mounts)
        return fail(failure, EIO, "the table of mounts cannot be read: %s", strerror(errno));
    int error = stacked_devices_walk(device, sync_device, &walk);
    if (error)
        note_sync_error(&walk, device, -error);
    mnt_unref_table(walk.mounts);
    return walk.error;
}

struct open_walk {
    struct libmnt_table *table;
    struct open_mounts *mounts;
    int error;
};

/* The latest mount of a file system may be covered, or be of a single file, while an earlier one can be opened. */
static void open_mount(const struct stacked_device *stacked, void *context)
{
    struct open_walk *walk = context;
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_FORWARD);
    struct libmnt_fs *mount;
    int fd = -1;
    while (iterator && fd < 0 && mnt_table_next_fs(walk->table, iterator, &mount) == 0)
        if (is_mount_of(mount, stacked))
            fd = open_root(mount);
    mnt_free_iter(iterator);
    struct open_mounts *mounts = walk->mounts;
    if (fd >= 0 && mounts->count == MOUNTING_MAX_OPEN) {
        close(fd);
        walk->error = -EMFILE;
    } else if (fd >= 0) {
        mounts->all[mounts->count].fd = fd;
        mounts->all[mounts->count++].device = stacked->number;
    }
}

int mounting_open_all(const char *device, struct open_mounts *mounts, struct failure *failure)
{
    struct open_walk walk = {.table = read_mounts(), .mounts = mounts};
    if (!walk.table)
        return fail(failure, EIO, "the table of mounts cannot be read: %s", strerror(errno));
    int error = stacked_devices_walk(device, open_mount, &walk);
    mnt_unref_table(walk.table);
    error = error ? error : walk.error;
    return error ? fail(failure, EIO, "cannot open the file systems on %s: %s", device, strerror(-error)) : 0;
}

void mounting_close_all(struct open_mounts *mounts)
{
    while (mounts->count > 0)
        close(mounts->all[--mounts->count].fd);
}

/* The devices that Weir makes end in a digit, so a partition's name adds a "p" and its number. */
static bool is_of_device(struct libmnt_fs *mount, const char *device)
{
    const char *source = mnt_fs_get_srcpath(mount);
    size_t length = strlen(device);
    return source && strncmp(source, device, length) == 0 && (!source[length] || source[length] == 'p');
}

/*
 * Returns whether the mount has gone. It is unmounted only after its children, or its path could lead to one of them.
 */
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
    struct libmnt_table *table = read_mounts();
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_BACKWARD);
    struct libmnt_fs *mount;
    bool has_unmounted = false;
    while (table && iterator && !has_unmounted && mnt_table_next_fs(table, iterator, &mount) == 0)
        has_unmounted = is_of_device(mount, device) && unmount_tree(table, mount);
    mnt_free_iter(iterator);
    mnt_unref_table(table);
    return has_unmounted;
}

void mounting_unmount_all(const char *device)
{
    while (unmount_one(device))
        continue;
}
