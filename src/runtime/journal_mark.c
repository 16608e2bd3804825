/*
 * Marks a store as needing its journal, from before the first commit until the disk has stopped with the journal
 * retired. A file carries the mark as an extended attribute, so that the mark follows a rename. For any other store,
 * and for a file that cannot have attributes, the mark is a note in this user's state folder.
 */
#include "runtime/note.h"

#include <errno.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <xxhash.h>

#define ATTRIBUTE "user.weir.journal"
#define NOTE_KIND "journal-mark"

struct journal_name journal_identity_of_stores(const struct source *stores, unsigned count)
{
    struct journal_name name;
    uint64_t hash = 0;
    for (unsigned member = 1; member < count; member++) {
        const char *other = journal_identity_of_source(&stores[member]);
        hash = XXH3_64bits_withSeed(other, strlen(other), hash);
    }
    const char *first = journal_identity_of_source(stores);
    if (count > 1)
        (void)snprintf(name.text, sizeof name.text, "%s (stripe %016jx)", first, (uintmax_t)hash);
    else
        (void)snprintf(name.text, sizeof name.text, "%s", first);
    return name;
}

/* Returns as note_find does. */
static int read_attribute(const struct source *store, struct journal_name *journal)
{
    if (!source_path_of(store->options.text))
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
        found = note_find(store, NOTE_KIND, &place, journal);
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

int journal_mark_set(const struct source *store, const char *journal, struct failure *failure)
{
    if (source_path_of(store->options.text) && !fsetxattr(store->fd, ATTRIBUTE, journal, strlen(journal), 0) &&
        !fsync(store->fd))
        return 0;
    struct journal_name path = note_path(journal_identity_of_source(store), NOTE_KIND);
    int error = note_write(path, journal);
    if (error)
        return fail(failure, -error,
                    "cannot note in %s that %s has a journal or a write log: %s; make that folder writable", path.text,
                    store->options.text, strerror(-error));
    return 0;
}

/* If the removal cannot be made durable, the attribute is put back, so that the next try does not take it for done. */
static int clear_attribute(const struct source *store)
{
    struct journal_name mark;
    int found = read_attribute(store, &mark);
    if (found == 0)
        return 0;
    if (fremovexattr(store->fd, ATTRIBUTE))
        return -errno;
    int error = fsync(store->fd) ? -errno : 0;
    if (error && found > 0)
        (void)fsetxattr(store->fd, ATTRIBUTE, mark.text, strlen(mark.text), 0);
    return error;
}

int journal_mark_clear(const struct source *store)
{
    int error = clear_attribute(store), note_error = note_clear(store, NOTE_KIND, &(struct journal_name){""});
    return error ? error : note_error;
}
