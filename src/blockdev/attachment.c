/* Creates and reads attachment records. A server keeps its record locked, so an unlocked one has been abandoned. */
#include "blockdev/blockdev.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#define RECORD_SUFFIX ".device"

/*
 * Records of older versions must stay readable: a server may outlive an upgrade, and so may the record of one that was
 * killed.
 */
enum { OLDEST_RECORD_BYTES = 6801 };
_Static_assert(offsetof(struct attachment, options) + sizeof((struct attachment){0}.options) == OLDEST_RECORD_BYTES,
               "the fields of the first release stay where they are");

struct attachment_file {
    struct attachment *record; /* a shared mapping of the file */
    int fd;                    /* holds the lock */
};

static int open_folder(const struct run_folder *folder)
{
    return open(folder->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

struct file_name {
    char text[NAME_MAX + 1];
};

static struct file_name file_name_of(const struct attachment *attachment)
{
    struct file_name name;
    (void)snprintf(name.text, sizeof name.text, "%s" RECORD_SUFFIX, attachment->tag);
    return name;
}

static int map_record(struct attachment_file *file)
{
    void *mapped = mmap(NULL, sizeof *file->record, PROT_READ | PROT_WRITE, MAP_SHARED, file->fd, 0);
    if (mapped == MAP_FAILED)
        return -errno;
    file->record = mapped;
    return 0;
}

/* The file is locked before it is written, so that nobody takes a new record for an abandoned one. */
static int publish(struct attachment_file *file, const struct run_folder *folder, const struct attachment *record)
{
    int folder_fd = open_folder(folder);
    if (folder_fd < 0)
        return -errno;
    file->fd = openat(folder_fd, file_name_of(record).text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    int error = file->fd < 0 ? -errno : 0;
    close(folder_fd);
    if (error)
        return error;
    struct flock lock = {.l_type = F_WRLCK};
    errno = ENOSPC; /* for a short write */
    if (fcntl(file->fd, F_OFD_SETLK, &lock) < 0 || write(file->fd, record, sizeof *record) != sizeof *record)
        return -errno;
    return map_record(file);
}

int attachment_file_create(const struct run_folder *folder, const char *name, struct attachment_file **file,
                           struct failure *failure)
{
    *file = NULL;
    uint64_t nonce;
    if (getrandom(&nonce, sizeof nonce, 0) < 0)
        return fail(failure, EIO, "cannot get random bytes: %s", strerror(errno));
    struct attachment record = {0};
    (void)snprintf(record.name.text, sizeof record.name.text, "%s", name);
    (void)snprintf(record.tag, sizeof record.tag, "weir-%s-%016" PRIx64, record.name.text, nonce);

    struct attachment_file *created = malloc(sizeof *created);
    if (!created)
        return fail_out_of_memory(failure);
    *created = (struct attachment_file){.fd = -1};
    int error = publish(created, folder, &record);
    if (error) {
        attachment_forget(&record, folder);
        attachment_file_close(created);
        return fail(failure, EIO, "cannot write to the run folder %s: %s", folder->path, strerror(-error));
    }
    *file = created;
    return 0;
}

void attachment_file_hand_over(struct handover *handover, struct attachment_file **result)
{
    struct attachment_file *file = *result = handover_object(handover, *result, sizeof *file);
    if (!file)
        return;
    handover_fd(handover, "record", &file->fd);
    if (!handover_is_reading(handover))
        return;
    /* The record of an older version is shorter. It gains zeroes, which is what its missing fields mean. */
    int error = -posix_fallocate(file->fd, 0, sizeof *file->record);
    if (error || (error = map_record(file)))
        handover_fail(handover, strerror(-error));
}

struct attachment *attachment_file_record(const struct attachment_file *file)
{
    return file->record;
}

void attachment_file_close(struct attachment_file *file)
{
    if (!file)
        return;
    if (file->record)
        munmap(file->record, sizeof *file->record);
    if (file->fd >= 0)
        close(file->fd);
    free(file);
}

void attachment_forget(const struct attachment *attachment, const struct run_folder *folder)
{
    int folder_fd = open_folder(folder);
    if (folder_fd >= 0) {
        unlinkat(folder_fd, file_name_of(attachment).text, 0);
        close(folder_fd);
    }
}

/* The devices that Weir makes end in a digit, so a partition's name adds a "p" and its number. */
struct device_path attachment_filesystem_device(const struct attachment *attachment)
{
    struct device_path path;
    if (attachment->partition)
        (void)snprintf(path.text, sizeof path.text, "%sp%" PRIu32, attachment->device, attachment->partition);
    else
        (void)snprintf(path.text, sizeof path.text, "%s", attachment->device);
    return path;
}

#define IS_TEXT(field) (memchr((field), '\0', sizeof(field)) != NULL)

static bool is_sound(const struct attachment *record, const char *file_name)
{
    return IS_TEXT(record->name.text) && IS_TEXT(record->tag) && IS_TEXT(record->driver) && IS_TEXT(record->device) &&
           IS_TEXT(record->directory) && IS_TEXT(record->filesystem) && IS_TEXT(record->options) &&
           IS_TEXT(record->disk_options) && strcmp(file_name_of(record).text, file_name) == 0;
}

static bool load(int folder_fd, const char *file_name, struct attachment *record, bool *abandoned)
{
    const char *suffix = strrchr(file_name, '.');
    int fd = suffix && strcmp(suffix, RECORD_SUFFIX) == 0 ? openat(folder_fd, file_name, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return false;
    struct flock lock = {.l_type = F_RDLCK};
    *record = (struct attachment){0};
    bool loaded = read(fd, record, sizeof *record) >= OLDEST_RECORD_BYTES && fcntl(fd, F_OFD_GETLK, &lock) == 0;
    close(fd);
    *abandoned = lock.l_type == F_UNLCK;
    return loaded && is_sound(record, file_name);
}

int attachment_walk(const struct run_folder *folder, attachment_visitor *visit, void *context)
{
    DIR *entries = opendir(folder->path);
    if (!entries)
        return 0;
    int result = 0;
    for (const struct dirent *entry; result == 0 && (entry = readdir(entries));) {
        struct attachment record;
        bool abandoned;
        if (load(dirfd(entries), entry->d_name, &record, &abandoned))
            result = visit(&record, abandoned, context);
    }
    closedir(entries);
    return result;
}
