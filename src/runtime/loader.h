/*
 * The loader fills a disk's cache before clients ask: first from the list of --warm-start, and then for --preload. From
 * then on it saves that list now and then. It has a thread of its own, so that no request waits for the state folder.
 */
#pragma once

#include "runtime/private.h"

/* ---- warm_file.c: the list of --warm-start as a file ---- */

struct journal_name warm_file_path(const struct resources *resources);

/* Opens a list, and checks all of it. Returns -ENOENT if there is none; warm_file_error_text has words for the rest. */
int warm_file_open(const char *path, FILE **file);
const char *warm_file_error_text(int error);

/*
 * Replaces the list with the disk's cached pages, and counts their bytes. After a failure or a crash, the old list is
 * still there. It gives up with -ETIMEDOUT at the deadline, which another thread may move.
 */
int warm_file_save(const struct journal_name *path, struct disk *disk, const _Atomic uint64_t *deadline_ns,
                   uint64_t *listed_bytes);

/* ---- loader.c. Every call but the first accepts NULL, for a disk that has neither option. ---- */

struct loader;

/* `log_name` is the disk's name, or NULL to log nothing. Returns 0 or a negative errno. */
int loader_start(const struct resources *resources, struct disk *disk, const char *log_name, struct loader **result);

/* Ends the thread, which saves the list once more. Call it when the disk is no longer polled. */
void loader_stop(struct loader *loader);

/* The disk may still hold requests of the loader's, so call this only once the disk thread has ended. */
void loader_free(struct loader *loader);

/* For any thread. */
struct loader_status loader_get_status(struct loader *loader);
