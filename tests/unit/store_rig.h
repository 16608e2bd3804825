/* A store on a loop of its own, for tests. rig_open opens a file store; any other may be put in its place. */
#pragma once

#include "scratch.h"

#include "base/base.h"
#include "store/file/file.h"

struct rig {
    struct loop *loop;
    struct store *store;
    int claim_fd;
    unsigned in_flight;
};

struct rig_io {
    struct store_io io;
    struct rig *rig;
    struct iovec segment;
    unsigned completions;
};

/* `forbidden_call`, if not 0, is a system call that seccomp denies while the store opens, as a container would. */
void rig_open(struct rig *rig, const struct file_options *options, long forbidden_call);
void rig_close(struct rig *rig);

/* Fills in an operation, with `buffer` as its one segment if it has any. */
void rig_prepare(struct rig *rig, struct rig_io *io, enum store_op op, uint64_t offset, uint64_t length, void *buffer);
void rig_submit(struct rig_io *io);
int rig_await(struct rig_io *io);

/* All three in one. */
int rig_do(struct rig *rig, enum store_op op, uint64_t offset, uint64_t length, void *buffer);
