/* Finds the run folder, and claims, lists and watches the names in it. */
#include "runtime/run_folder/run_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A lock file holds one of these for each store of its disk. */
struct store_record {
    uint64_t device, inode;
    int64_t pid;
};

static int choose_path(char *path, size_t room)
{
    const char *chosen = secure_getenv("WEIR_RUN_DIR");
    const char *session = secure_getenv("XDG_RUNTIME_DIR");
    if (chosen && *chosen)
        return snprintf(path, room, "%s", chosen);
    if (geteuid() == 0)
        return snprintf(path, room, "/run/weir");
    if (session && *session)
        return snprintf(path, room, "%s/weir", session);
    return snprintf(path, room, "/tmp/weir-%u", geteuid());
}

static int refuse_folder(const struct run_folder *folder, int code, const char *cause, struct failure *failure)
{
    return fail(failure, code, "cannot use the run folder %s: %s; set WEIR_RUN_DIR to a private folder", folder->path,
                cause);
}

int run_folder_find(struct run_folder *folder, bool create, struct failure *failure)
{
    if ((size_t)choose_path(folder->path, sizeof folder->path) >= sizeof folder->path)
        return fail(failure, ENAMETOOLONG, "the run folder's path is too long; set WEIR_RUN_DIR to a shorter one");
    if (create && mkdir(folder->path, 0700) < 0 && errno != EEXIST)
        return refuse_folder(folder, errno, strerror(errno), failure);

    /* A link's own owner matters too, since another user could point it elsewhere after this check. */
    struct stat entry;
    struct stat target;
    if (lstat(folder->path, &entry) < 0 || stat(folder->path, &target) < 0)
        return errno == ENOENT && !create ? 0 : refuse_folder(folder, errno, strerror(errno), failure);
    if (!S_ISDIR(target.st_mode))
        return refuse_folder(folder, ENOTDIR, "it is not a folder", failure);
    if (target.st_uid != geteuid() || (entry.st_uid != geteuid() && entry.st_uid != 0))
        return refuse_folder(folder, EPERM, "it belongs to another user", failure);
    if (target.st_mode & (S_IWGRP | S_IWOTH))
        return refuse_folder(folder, EPERM, "other users may write to it", failure);
    return 0;
}

struct run_path run_folder_path(const struct run_folder *folder, const char *name, const char *suffix)
{
    ASSERT(strlen(suffix) <= 12);
    struct run_path path;
    (void)snprintf(path.text, sizeof path.text, "%s/%.*s%.12s", folder->path, DISK_NAME_MAX, name, suffix);
    return path;
}

/* Unlike flock, these locks can be tested without taking them, so a `weir list` never makes a claim fail. */
static bool is_claimed(int fd)
{
    struct flock lock = {.l_type = F_RDLCK};
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

int name_watch(const struct run_folder *folder, const char *name)
{
    if (!disk_name_is_valid(name))
        return -ENOENT;
    int fd = open(run_folder_path(folder, name, LOCK_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    if (is_claimed(fd))
        return fd;
    close(fd);
    return -ENOENT;
}

int name_await_release(int watch_fd)
{
    struct flock lock = {.l_type = F_RDLCK};
    return TEMP_FAILURE_RETRY(fcntl(watch_fd, F_OFD_SETLKW, &lock)) < 0 ? -errno : 0;
}

bool name_is_released(int watch_fd)
{
    return !is_claimed(watch_fd);
}

bool name_is_running(const struct run_folder *folder, const char *name)
{
    int fd = name_watch(folder, name);
    if (fd >= 0)
        close(fd);
    return fd >= 0;
}

bool name_is_abandoned(const struct run_folder *folder, const char *name)
{
    int fd =
        disk_name_is_valid(name) ? open(run_folder_path(folder, name, LOCK_SUFFIX).text, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return false;
    /* A server that stops removes the file before it unlocks it. */
    struct stat file;
    bool is_abandoned = !is_claimed(fd) && fstat(fd, &file) == 0 && file.st_nlink > 0;
    close(fd);
    return is_abandoned;
}

static bool is_lock_file(const char *file_name, struct disk_name *name)
{
    const char *suffix = strrchr(file_name, '.');
    if (!suffix || strcmp(suffix, LOCK_SUFFIX) != 0 || suffix - file_name > DISK_NAME_MAX)
        return false;
    (void)snprintf(name->text, sizeof name->text, "%.*s", (int)(suffix - file_name), file_name);
    return true;
}

static int list_names(const struct run_folder *folder, bool (*is_wanted)(const struct run_folder *, const char *),
                      struct disk_name **names, struct failure *failure)
{
    struct dirent **entries;
    *names = NULL;
    int entry_count = scandir(folder->path, &entries, NULL, versionsort);
    if (entry_count < 0)
        return errno == ENOENT ? 0 : refuse_folder(folder, errno, strerror(errno), failure);

    int count = 0;
    *names = calloc((size_t)entry_count + 1, sizeof **names);
    for (int i = 0; i < entry_count; i++) {
        if (*names && is_lock_file(entries[i]->d_name, &(*names)[count]) && is_wanted(folder, (*names)[count].text))
            count++;
        free(entries[i]);
    }
    free((void *)entries);
    return *names ? count : fail_out_of_memory(failure);
}

int run_folder_list(const struct run_folder *folder, struct disk_name **names, struct failure *failure)
{
    return list_names(folder, name_is_running, names, failure);
}

int run_folder_list_abandoned(const struct run_folder *folder, struct disk_name **names, struct failure *failure)
{
    return list_names(folder, name_is_abandoned, names, failure);
}

/* Returns the locked and emptied file, or -EAGAIN if another server has it. */
static int lock_name(const char *path)
{
    for (;;) {
        int fd = open(path, O_RDWR | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (fd < 0)
            return -errno;
        struct flock lock = {.l_type = F_WRLCK};
        struct stat file;
        if (fcntl(fd, F_OFD_SETLK, &lock) < 0 || fstat(fd, &file) < 0 || ftruncate(fd, 0) < 0)
            return close_after_error(fd);
        if (file.st_nlink > 0)
            return fd;
        close(fd); /* its last holder removed it between our open and our lock */
    }
}

int name_claim(const struct run_folder *folder, const char *wanted, struct name_claim *claim, struct failure *failure)
{
    char *name = claim->name.text;
    int fd = -EAGAIN;
    if (wanted) {
        (void)snprintf(name, sizeof claim->name.text, "%s", wanted);
        fd = lock_name(run_folder_path(folder, name, LOCK_SUFFIX).text);
    }
    for (unsigned number = 0; !wanted && fd == -EAGAIN; number++) {
        (void)snprintf(name, sizeof claim->name.text, "weir%u", number);
        fd = lock_name(run_folder_path(folder, name, LOCK_SUFFIX).text);
    }
    claim->fd = fd < 0 ? -1 : fd;
    if (fd == -EAGAIN)
        return fail(failure, EBUSY,
                    "a disk named \"%s\" is already running; choose another --name, or run \"weir stop %s\" first",
                    name, name);
    return fd < 0 ? refuse_folder(folder, -fd, strerror(-fd), failure) : 0;
}

void name_release(const struct run_folder *folder, struct name_claim *claim)
{
    if (claim->fd < 0)
        return;
    unlink(run_folder_path(folder, claim->name.text, LOCK_SUFFIX).text);
    /* Closing is not enough: a dead worker that is stuck in the kernel still has a copy of the descriptor. */
    (void)fcntl(claim->fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    close(claim->fd);
    claim->fd = -1;
}

/* A block device is the same store through any of its nodes. */
static struct store_record identify(const struct stat *store)
{
    if (S_ISBLK(store->st_mode))
        return (struct store_record){.device = store->st_rdev, .pid = getpid()};
    return (struct store_record){.device = store->st_dev, .inode = store->st_ino, .pid = getpid()};
}

int name_record_store(const struct name_claim *claim, const struct stat *store)
{
    struct store_record record = identify(store);
    return write(claim->fd, &record, sizeof record) < 0 ? -errno : 0;
}

static bool holds_store(const struct run_folder *folder, const char *name, const struct stat *store, long *pid)
{
    int fd = name_watch(folder, name);
    if (fd < 0)
        return false;
    struct store_record wanted = identify(store);
    struct store_record record;
    bool found = false;
    while (!found && read(fd, &record, sizeof record) == sizeof record) {
        found = record.device == wanted.device && record.inode == wanted.inode;
        *pid = (long)record.pid;
    }
    close(fd);
    return found;
}

bool name_find_store_holder(const struct run_folder *folder, const struct stat *store, struct disk_name *name,
                            long *pid)
{
    struct disk_name *names;
    struct failure ignored;
    int count = run_folder_list(folder, &names, &ignored);
    bool found = false;
    for (int i = 0; names && i < count && !found; i++) {
        *name = names[i];
        found = holds_store(folder, name->text, store, pid);
    }
    free(names);
    return found;
}
