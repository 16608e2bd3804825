/* Keeps the list of --warm-start in the state folder: finding it, checking it and replacing it. */
#include "runtime/loader.h"
#include "runtime/note.h"
#include "runtime/warm_list.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RUNS_AT_A_TIME = 256 };

/* A store is in one stripe at most, so the first member's name stands for all. */
struct journal_name warm_file_path(const struct resources *resources)
{
    return note_path(journal_identity_of_source(&resources->sources[0]), "warm-list");
}

/* O_NONBLOCK keeps a FIFO in the list's place from holding the thread for ever. */
static int open_stream(const char *path, int flags, FILE **file)
{
    int fd = open(path, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    *file = fd < 0 ? NULL : fdopen(fd, flags == O_RDONLY ? "r" : "w");
    int error = *file ? 0 : -errno;
    if (error && fd >= 0)
        close(fd);
    return error;
}

int warm_file_open(const char *path, FILE **file)
{
    int result = open_stream(path, O_RDONLY, file);
    if (result)
        return result;
    struct warm_list list;
    result = warm_list_rewind(&list, *file);
    for (struct cached_run run; result >= 0 && (result = warm_list_next(&list, &run)) > 0;)
        continue;
    if (result)
        (void)fclose(*file);
    return result;
}

const char *warm_file_error_text(int error)
{
    if (error == -EBADMSG)
        return "the list is damaged";
    return error == -EPROTONOSUPPORT ? "the list is from a later version of Weir" : strerror(-error);
}

static int write_list(FILE *file, struct disk *disk, const _Atomic uint64_t *deadline_ns, uint64_t *listed_bytes)
{
    struct warm_list list = warm_list_begin(file);
    *listed_bytes = 0;
    for (uint64_t page = 0; page * FRAME_BYTES < disk_size(disk);) {
        if (clock_now_ns() >= *deadline_ns)
            return -ETIMEDOUT;
        struct cached_run runs[RUNS_AT_A_TIME];
        size_t count = disk_list_cached(disk, &page, runs, COUNT_OF(runs));
        for (size_t at = 0; at < count; at++) {
            warm_list_add(&list, runs[at]);
            *listed_bytes += (runs[at].pages.end - runs[at].pages.start) * FRAME_BYTES;
        }
        if (ferror(file))
            return -errno;
        /* The disk's lock is not fair, so without a pause this loop could take it again before any client. */
        clock_nanosleep(CLOCK_MONOTONIC, 0, &(struct timespec){.tv_nsec = 1}, NULL);
    }
    warm_list_end(&list);
    return fflush(file) || ferror(file) || fsync(fileno(file)) ? -errno : 0;
}

/* Disks that only read a store may share it, and so its list. Returns -EWOULDBLOCK if another is saving that now. */
static int lock_draft(FILE *file, const char *draft_path)
{
    struct stat opened, named;
    if (flock(fileno(file), LOCK_EX | LOCK_NB) || fstat(fileno(file), &opened))
        return -errno;
    return stat(draft_path, &named) || named.st_ino != opened.st_ino ? -EWOULDBLOCK : 0;
}

int warm_file_save(const struct journal_name *path, struct disk *disk, const _Atomic uint64_t *deadline_ns,
                   uint64_t *listed_bytes)
{
    char draft_path[sizeof path->text + sizeof ".new"];
    (void)snprintf(draft_path, sizeof draft_path, "%s.new", path->text);
    note_make_folder(*path);
    FILE *file;
    int error = open_stream(draft_path, O_WRONLY | O_CREAT, &file);
    if (error)
        return error;
    error = lock_draft(file, draft_path);
    if (!error) {
        error = ftruncate(fileno(file), 0) ? -errno : write_list(file, disk, deadline_ns, listed_bytes);
        if (!error && rename(draft_path, path->text))
            error = -errno;
        if (error)
            unlink(draft_path);
    }
    (void)fclose(file);
    return error;
}
