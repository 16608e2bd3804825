/*
 * Marks a store as needing its journal, from before the first commit until the disk has stopped with the journal
 * retired. A file carries the mark as an extended attribute, so that the mark follows a rename. For any other store,
 * and for a file that cannot have attributes, the mark is a *note* in this user's state folder.
 */
#include "runtime/private.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define ATTRIBUTE "user.weir.journal"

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

/* A note is a symbolic link whose target is the journal's name, since a link is made and read atomically. */
static struct journal_name note_path(const char *store_name)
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
    (void)snprintf(path.text, sizeof path.text, "%s%s/%016jx.journal-mark", folder, rest,
                   (uintmax_t)journal_identity_of(store_name));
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
static int read_note(const struct journal_name *path, struct journal_name *journal)
{
    ssize_t length = readlink(path->text, journal->text, sizeof journal->text - 1);
    int error = errno;
    journal->text[MAX(length, 0)] = '\0';
    if (length >= 0)
        return 1;
    if (error == ENOENT || error == ENOTDIR || error == ENAMETOOLONG)
        return 0;
    return error == EACCES && is_barred_by_another_user(*path) ? 0 : -error;
}

/* A block device has many names, and a note may have been left under any. Returns as read_note does. */
static int find_note(const struct source *store, struct journal_name *path, struct journal_name *journal)
{
    const char *const own[] = {journal_identity_of_source(store), store->identity};
    *path = note_path(own[0]);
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
        *path = note_path(name);
        found = read_note(path, journal);
    }
    globfree(&links);
    return found;
}

/* Returns as read_note does. */
static int read_attribute(const struct source *store, struct journal_name *journal)
{
    if (!source_is_path(store->options.text))
        return 0;
    ssize_t length = fgetxattr(store->fd, ATTRIBUTE, journal->text, sizeof journal->text - 1);
    journal->text[MAX(length, 0)] = '\0';
    if (length >= 0)
        return 1;
    return errno == ENODATA || errno == ENOTSUP ? 0 : -errno;
}

int journal_mark_read(const struct source *store, struct journal_name *journal, struct failure *failure)
{
    struct journal_name place = {"its attribute " ATTRIBUTE};
    int found = read_attribute(store, journal);
    if (!found)
        found = find_note(store, &place, journal);
    if (found >= 0)
        return found;
    return fail(failure, EIO,
                "cannot tell whether %s needs a journal: cannot read %.400s: %s; make that readable, or if no journal "
                "is needed, remove it",
                store->options.text, place.text, found == -EINVAL ? "It is no symbolic link" : strerror(-found));
}

const struct source *journal_mark_find(const struct source *stores, unsigned count, struct journal_name *journal)
{
    struct failure ignored;
    for (const struct source *store = stores; store < stores + count; store++)
        if (journal_mark_read(store, journal, &ignored))
            return store;
    return NULL;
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

static int write_note(struct journal_name path, const char *journal)
{
    for (char *slash = path.text; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        /* A new folder must outlast a power cut as the note does. */
        if (!mkdir(path.text, 0700) && strrchr(path.text, '/'))
            (void)sync_folder(path);
    }
    /* A new worker finds the note that the last one wrote. A commit may depend on it, so it is never made anew. */
    char noted[PATH_MAX] = "";
    bool is_noted = readlink(path.text, noted, sizeof noted - 1) > 0 && !strcmp(noted, journal);
    if (!is_noted)
        unlink(path.text);
    if (!is_noted && symlink(journal, path.text))
        return -errno;
    return sync_folder(path);
}

int journal_mark_set(const struct source *store, const char *journal, struct failure *failure)
{
    if (source_is_path(store->options.text) && !fsetxattr(store->fd, ATTRIBUTE, journal, strlen(journal), 0) &&
        !fsync(store->fd))
        return 0;
    struct journal_name path = note_path(journal_identity_of_source(store));
    int error = write_note(path, journal);
    if (error)
        return fail(failure, -error, "cannot note in %s that %s has a journal: %s; make that folder writable",
                    path.text, store->options.text, strerror(-error));
    return 0;
}

void journal_mark_clear(const struct source *store)
{
    if (!fremovexattr(store->fd, ATTRIBUTE))
        (void)fsync(store->fd);
    struct journal_name path, journal;
    while (find_note(store, &path, &journal) && !unlink(path.text))
        (void)sync_folder(path);
}
