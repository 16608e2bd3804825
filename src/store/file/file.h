/* Makes a store of a regular file or a block device. */
#pragma once

#include "base/base.h"
#include "store/store.h"

struct file_options {
    const char *path;
    bool read_only;
    bool buffered;          /* go through the page cache even where O_DIRECT works */
    uint64_t create_bytes;  /* if not 0 and the file is missing, file_claim creates it, sparse and durably */
    struct file_memo *memo; /* NULL, except where a source is opened */
};

/*
 * Takes the store for this server: refuses a directory, a mounted device, or a file that another server or QEMU holds.
 * Returns a descriptor that keeps others out until its last copy closes, and through which no I/O is done; or a
 * negative errno, which is -EBUSY when somebody else has the store. Read-only servers may share a file; a
 * device has one holder, because that is the only way to keep it from being mounted.
 */
int file_claim(const struct file_options *options, bool *created, struct failure *failure);

/*
 * Opens a claimed store afresh, for I/O on `loop`; the path is only its name. Its method is "io_uring, direct",
 * "threads, direct" where io_uring is forbidden, or "threads, buffered" where O_DIRECT cannot be used. Closing waits
 * for the operations that the kernel has begun.
 */
int file_open(const struct file_options *options, int claim_fd, struct loop *loop, struct store **store,
              struct failure *failure);

/* Makes the name of a new file durable. `fd` is that file. Returns 0 or a negative errno. */
int file_sync_name(const char *path, int fd);

struct descriptor_path {
    char text[32];
};

/* A path that opens the very file behind a descriptor, whatever has become of its name. */
struct descriptor_path file_descriptor_path(int fd);

/* Whether the file goes when its last descriptor closes. Asks no server, so it does not block. */
bool file_is_deleted(int fd);

/* The kind of any STORE that no other kind recognises. */
extern const struct source_kind file_store_kind;
