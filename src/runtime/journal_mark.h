/*
 * A mark on a store that says "this needs its journal", from before its first commit until the disk has stopped with
 * the journal retired. A file carries it as an extended attribute, so that it follows a rename. Any other store has a
 * note in this user's state folder.
 */
#pragma once

#include "store/store.h"

#include <limits.h>

struct journal_name {
    char text[PATH_MAX];
};

/* The name by which journals and marks know a store. */
const char *journal_identity_of_source(const struct source *source);

/* Returns 1 and the journal's name if the store is marked, 0 if it surely is not, and -EIO if that cannot be told. */
int journal_mark_read(const struct source *store, struct journal_name *journal, struct failure *failure);

/*
 * The first store that is marked or may be, or NULL. The name is empty if the mark cannot be read. Marks are set and
 * cleared one by one, so a crash may leave any of them.
 */
const struct source *journal_mark_find(const struct source *stores, unsigned count, struct journal_name *journal);

/* Both are durable. */
int journal_mark_set(const struct source *store, const char *journal, struct failure *failure);
void journal_mark_clear(const struct source *store);
