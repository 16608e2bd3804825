/*
 * The format of the list that --warm-start keeps: which pages were cached, and how hot each was.
 * docs/reference/formats.md has the layout. A list only names pages to read, so a wrong one costs time and never data.
 * It is written and read as a stream, so that a list of any length needs no memory.
 */
#pragma once

#include "core/disk/disk.h"

#include <stdio.h>

/* A list that is being written or read. The fields are private to warm_list.c. */
struct warm_list {
    FILE *file;
    uint64_t checksum; /* of the words so far */
    uint64_t end_page; /* of the latest run */
};

/* Write the runs in the order of their pages. A failure shows in ferror, and the caller flushes the file. */
struct warm_list warm_list_begin(FILE *file);
void warm_list_add(struct warm_list *list, struct cached_run run);
void warm_list_end(struct warm_list *list);

/* Goes to the list's first run. Returns 0, -EPROTONOSUPPORT for a later version, or -EBADMSG for any other file. */
int warm_list_rewind(struct warm_list *list, FILE *file);

/* Returns 1 with the next run, 0 at the end of a list that was whole, or -EBADMSG. */
int warm_list_next(struct warm_list *list, struct cached_run *run);
