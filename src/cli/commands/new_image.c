/* Makes a file with no name, checks what it would replace, and names it. */
#include "cli/commands/new_image.h"

#include "runtime/run_folder/run_folder.h"
#include "runtime/runtime.h"
#include "store/file/file.h"
#include "store/stack/stack.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int refuse(const struct new_image *image, int code, const char *cause, struct failure *failure)
{
    /* No failure here is wrong usage. */
    return fail(failure, code == EINVAL ? EIO : code, "cannot save to %s: %.800s", image->text, cause);
}

static int refuse_errno(const struct new_image *image, struct failure *failure)
{
    int code = errno;
    return refuse(image, code, code == ENOENT ? "its directory does not exist; make that first" : strerror(code),
                  failure);
}

static int refuse_existing(const struct new_image *image, struct failure *failure)
{
    return refuse(image, EEXIST, "it exists; name another file, or add --force to replace it", failure);
}

static struct run_path folder_of(const char *path)
{
    struct run_path folder = {"."};
    const char *slash = strrchr(path, '/');
    if (slash)
        (void)snprintf(folder.text, sizeof folder.text, "%.*s", (int)(slash - path + 1), path);
    return folder;
}

/* A link stays a link, and the file that it leads to is replaced. */
static int resolve(struct new_image *image, struct failure *failure)
{
    if (realpath(image->text, image->path))
        return 0;
    if (errno != ENOENT || !realpath(folder_of(image->text).text, image->path))
        return refuse_errno(image, failure);
    const char *slash = strrchr(image->text, '/');
    size_t used = strlen(image->path), room = sizeof image->path - used;
    if ((size_t)snprintf(image->path + used, room, "/%s", slash ? slash + 1 : image->text) >= room)
        return refuse(image, ENAMETOOLONG, strerror(ENAMETOOLONG), failure);
    return 0;
}

/* ---- The file that has the name now ---- */

struct old_file {
    bool exists, is_claimed;
    struct stat status;
    struct source claim;
};

static int refuse_unclaimed(const struct new_image *image, const struct stat *status, int error,
                            const struct failure *cause, struct failure *failure)
{
    struct run_folder folder;
    struct disk_name name;
    long pid;
    if (error == -EBUSY && run_folder_find(&folder, false, failure) == 0 &&
        name_find_store_holder(&folder, status, &name, &pid))
        return fail(failure, EBUSY, "cannot save to %s: it is in use by the disk \"%s\" (pid %ld); name another file",
                    image->text, name.text, pid);
    return error == -EBUSY || image->may_replace ? refuse(image, -error, cause->text, failure)
                                                 : refuse_existing(image, failure);
}

/* The claim keeps any server from starting on the old file until it has been replaced. An empty file is no store. */
static int claim_old_file(const struct new_image *image, struct old_file *old, struct failure *failure)
{
    *old = (struct old_file){0};
    old->exists = lstat(image->path, &old->status) == 0;
    if (!old->exists && errno != ENOENT)
        return refuse_errno(image, failure);
    if (old->exists && !S_ISREG(old->status.st_mode))
        return refuse(image, EEXIST, "it exists, and is no regular file; name a file", failure);
    struct failure cause;
    if (old->exists && old->status.st_size > 0) {
        int error = source_claim(&old->claim, &(struct source_options){.text = image->path}, &cause);
        if (error)
            return refuse_unclaimed(image, &old->status, error, &cause, failure);
        old->is_claimed = true;
    }
    if (old->exists && !image->may_replace)
        return refuse_existing(image, failure);
    int error = runtime_check_replaceable(image->path, old->is_claimed ? &old->claim : NULL, &cause);
    return error ? refuse(image, -error, cause.text, failure) : 0;
}

static void release_old_file(struct old_file *old)
{
    if (old->is_claimed)
        source_release(&old->claim, false);
}

int new_image_check(const char *text, bool may_replace, struct failure *failure)
{
    struct new_image image = {.text = text, .may_replace = may_replace};
    struct old_file old = {0};
    int error = resolve(&image, failure);
    if (!error)
        error = claim_old_file(&image, &old, failure);
    release_old_file(&old);
    return error;
}

/* ---- The new file ---- */

static void choose_temporary_name(struct new_image *image)
{
    (void)snprintf(image->temporary, sizeof image->temporary, "%.4000s.weir-save-%08x%08x", folder_of(image->path).text,
                   arc4random(), arc4random());
}

/* NFS and many FUSE file systems cannot make a file with no name. */
static int create(struct new_image *image, struct failure *failure)
{
    image->fd = open(folder_of(image->path).text, O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (image->fd < 0 && errno == EOPNOTSUPP) {
        choose_temporary_name(image);
        image->fd = open(image->temporary, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    }
    return image->fd < 0 ? refuse_errno(image, failure) : 0;
}

int new_image_begin(struct new_image *image, const char *text, bool may_replace, struct failure *failure)
{
    *image = (struct new_image){.text = text, .fd = -1, .may_replace = may_replace};
    int error = resolve(image, failure);
    return error ? error : create(image, failure);
}

/* These three return as a system call does. */

static int link_as(const struct new_image *image, const char *path)
{
    char own[32];
    (void)snprintf(own, sizeof own, "/proc/self/fd/%d", image->fd);
    return linkat(AT_FDCWD, own, AT_FDCWD, path, AT_SYMLINK_FOLLOW);
}

/* Some file systems have no links, and others no rename that refuses to replace. */
static int take_free_name(const struct new_image *image)
{
    if (!image->temporary[0])
        return link_as(image, image->path);
    if (renameat2(AT_FDCWD, image->temporary, AT_FDCWD, image->path, RENAME_NOREPLACE) == 0)
        return 0;
    if (errno != EINVAL || link(image->temporary, image->path) < 0)
        return -1;
    return unlink(image->temporary);
}

/* Whoever could use the old file can use the new one. If its owner cannot be kept, the new file stays private. */
static int replace(struct new_image *image, const struct stat *old)
{
    if (fchown(image->fd, old->st_uid, old->st_gid) == 0)
        (void)fchmod(image->fd, old->st_mode & ACCESSPERMS);
    if (!image->temporary[0]) {
        choose_temporary_name(image);
        if (link_as(image, image->temporary) < 0)
            return -1;
    }
    return fsync(image->fd) < 0 ? -1 : rename(image->temporary, image->path);
}

int new_image_publish(struct new_image *image, struct failure *failure)
{
    struct old_file old;
    int error = claim_old_file(image, &old, failure);
    if (!error && (old.exists ? replace(image, &old.status) : take_free_name(image)) < 0)
        error = errno == EEXIST ? refuse_existing(image, failure) : refuse_errno(image, failure);
    release_old_file(&old);
    if (error)
        return error;
    image->temporary[0] = '\0';
    error = fsync(image->fd) < 0 ? -errno : file_sync_name(image->path, image->fd);
    return error ? fail(failure, EIO, "%s is whole, but its name may not outlast a power cut: %s; save it again",
                        image->text, strerror(-error))
                 : 0;
}

void new_image_close(struct new_image *image)
{
    if (image->fd < 0)
        return;
    close(image->fd);
    if (image->temporary[0])
        (void)unlink(image->temporary);
}
