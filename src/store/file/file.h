/* A regular file or a block device as a store. */
#pragma once

#include "base/base.h"
#include "store/store.h"

/* Shared by the processes that open one claimed store in turn. */
struct file_memo {
    /* Set when the store is claimed. */
    uint32_t server_id;   /* no other server has it */
    uint64_t size_bytes;  /* the store keeps this size even if the file grows; 0 takes the file's length */
    bool needs_name;      /* flushes fail once the file has been deleted */
    bool keeps_allocated; /* the file was preallocated, and gets no holes */

    /* What the first opener found by trial I/O, which the others must not repeat: the store may hang by then. */
    bool known, zeroes_cheaply, may_block;
    uint32_t direct_alignment;
};

struct file_options {
    const char *path;
    bool read_only;
    bool buffered;          /* go through the page cache even where O_DIRECT works */
    uint64_t create_bytes;  /* if not 0 and the file is missing, file_claim creates it, sparse and durably */
    struct file_memo *memo; /* optional */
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

/* A file or a block device as a source: the kind of any STORE that no other kind recognises. */

extern const struct source_kind file_store_kind;
