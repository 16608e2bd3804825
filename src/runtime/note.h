/* A *note* is a line of text about a store, in this user's state folder. Its `kind` ends the name of its file. */
#pragma once

#include "runtime/private.h"

/* Where the state folder keeps that kind of file for the store of this name. */
struct journal_name note_path(const char *store_name, const char *kind);

/* Makes the folders that lead to such a path. A failure shows when the file is made. */
void note_make_folder(struct journal_name path);

/* Returns 1 and the note if there is one, 0 if there surely is none, or a negative errno. It gives the path too. */
int note_find(const struct source *store, const char *kind, struct journal_name *path, struct journal_name *note);

/* Both make their change durable, and return 0 or a negative errno. note_clear gives the path that it tried last. */
int note_write(struct journal_name path, const char *text);
int note_clear(const struct source *store, const char *kind, struct journal_name *path);
