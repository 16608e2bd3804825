/* Finds, writes and removes notes. A note is a symbolic link, since a link is made and read atomically. */
#include "runtime/note.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool starts_with(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

const char *journal_identity_of_source(const struct source *source)
{
    /* These links stay with their device across a reboot, and the /dev/sdX that they lead to may not. */
    const char *text = source->options.text;
    return starts_with(text, "/dev/disk/") || starts_with(text, "/dev/mapper/") ? text : source->identity;
}

struct journal_name note_path(const char *store_name, const char *kind)
{
    const char *own = secure_getenv("WEIR_RUN_DIR"), *state = secure_getenv("XDG_STATE_HOME");
    const char *home = secure_getenv("HOME"), *folder = "/var/lib", *rest = "/weir";
    if (own && *own)
        folder = own, rest = "";
    else if (geteuid() && state && *state)
        folder = state;
    else if (geteuid() && home)
        folder = home, rest = "/.local/state/weir";
    struct journal_name path;
    (void)snprintf(path.text, sizeof path.text, "%s%s/%016jx.%s", folder, rest,
                   (uintmax_t)journal_identity_of(store_name), kind);
    return path;
}

/* Whether the folder that denies access to this path is another user's. This user cannot have left a note there. */
static bool is_barred_by_another_user(struct journal_name path)
{
    struct stat folder;
    for (char *slash; (slash = strrchr(path.text, '/'));) {
        *slash = '\0';
        if (!stat(path.text, &folder))
            return folder.st_uid != geteuid();
    }
    return false;
}

/* Returns 1 if there is a note, 0 if there surely is none, or a negative errno. */
static int read_note(const struct journal_name *path, struct journal_name *note)
{
    ssize_t length = readlink(path->text, note->text, sizeof note->text - 1);
    int error = errno;
    note->text[MAX(length, 0)] = '\0';
    if (length >= 0)
        return 1;
    if (error == ENOENT || error == ENOTDIR || error == ENAMETOOLONG)
        return 0;
    return error == EACCES && is_barred_by_another_user(*path) ? 0 : -error;
}

/* A block device has many names, and a note may have been left under any. */
int note_find(const struct source *store, const char *kind, struct journal_name *path, struct journal_name *note)
{
    const char *const own[] = {journal_identity_of_source(store), store->identity};
    *path = note_path(own[0], kind);
    struct stat device, linked;
    if (fstat(store->fd, &device))
        return -errno;
    glob_t links = {0};
    int found = 0;
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): no tilde */
    if (S_ISBLK(device.st_mode) && glob("/dev/{disk/*,mapper}/*", GLOB_BRACE, NULL, &links) == GLOB_NOSPACE)
        found = -ENOMEM;
    for (size_t at = 0; at < COUNT_OF(own) + links.gl_pathc && !found; at++) {
        const char *name = at < COUNT_OF(own) ? own[at] : links.gl_pathv[at - COUNT_OF(own)];
        if (at >= COUNT_OF(own) &&
            (stat(name, &linked) || !S_ISBLK(linked.st_mode) || linked.st_rdev != device.st_rdev))
            continue;
        *path = note_path(name, kind);
        found = read_note(path, note);
    }
    globfree(&links);
    return found;
}

static int sync_folder(struct journal_name note)
{
    strrchr(note.text, '/')[1] = '\0';
    int folder = open(note.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int error = folder < 0 || fsync(folder) ? -errno : 0;
    if (folder >= 0)
        close(folder);
    return error;
}

void note_make_folder(struct journal_name path)
{
    for (char *slash = path.text; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        /* A new folder must outlast a power cut as the note does. */
        if (!mkdir(path.text, 0700) && strrchr(path.text, '/'))
            (void)sync_folder(path);
    }
}

int note_write(struct journal_name path, const char *text)
{
    note_make_folder(path);
    /* A new worker finds the note that the last one wrote. A commit may depend on it, so it is never made anew. */
    char noted[PATH_MAX] = "";
    bool is_noted = readlink(path.text, noted, sizeof noted - 1) > 0 && !strcmp(noted, text);
    if (!is_noted)
        unlink(path.text);
    if (!is_noted && symlink(text, path.text))
        return -errno;
    return sync_folder(path);
}

int note_clear(const struct source *store, const char *kind, struct journal_name *path)
{
    struct journal_name note;
    while (note_find(store, kind, path, &note)) {
        if (unlink(path->text))
            return -errno;
        /*
         * If the removal cannot be made durable, the note is put back, so that the next try does not take it for done.
         */
        int error = sync_folder(*path);
        if (error) {
            (void)!symlink(note.text, path->text);
            return error;
        }
    }
    return 0;
}
