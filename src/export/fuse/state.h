/*
 * What the files of the FUSE server share.
 *
 * A *lane* is a libfuse session on one loop. Only the first watches the kernel's queue, since a second thread woken
 * for a small request costs more than it saves; the others are called in to help with large ones. A lane receives into
 * its *call*. If the disk parks the request, the call goes with it and the lane claims another, so nothing is copied.
 */
#pragma once

#define FUSE_USE_VERSION 35

#include "base/base.h"
#include "core/disk/disk.h"
#include "export/fuse/server.h"
#include "export/fuse/staging.h"

#include <fuse_lowlevel.h>

enum {
    FUSE_REQUEST_BYTES = 1 << 20,
    FUSE_REQUEST_PAGES = FUSE_REQUEST_BYTES / STAGING_PAGE_BYTES + 1, /* if it is not aligned */
    FUSE_MAX_LANES = 4,
    LOOP_QUEUE_DEPTH = 128,
};

/* One staging page, which ends with the request's headers, and then the data. */
struct fuse_call {
    struct staging_claim claim;
    struct fuse_server *server;
    fuse_req_t parked; /* NULL unless the disk has it */
    struct disk_request request;
    struct iovec segment;
    size_t data_bytes;
    atomic_uint holders; /* a parked call's lane, and the disk */
};

struct fuse_lane {
    struct fuse_server *server;
    struct fuse_session *session;
    struct loop *loop;
    struct loop_watch queue;
    struct loop_task turn;
    bool watching;
    struct fuse_call *call;
    struct iovec segments[FUSE_REQUEST_PAGES];
    uint32_t frames[FUSE_REQUEST_PAGES];
};

struct fuse_server {
    const struct fuse_channel *channel;
    struct disk *disk;
    struct staging staging;
    struct fuse_lane lanes[FUSE_MAX_LANES];
    unsigned lane_count;
    atomic_uint busy_lanes, parked_calls;
    atomic_bool quiescing, wants_room;
};

static inline char *fuse_call_data(struct fuse_call *call)
{
    return (char *)call + STAGING_PAGE_BYTES;
}

/* file.c */
extern const struct fuse_lowlevel_ops fuse_file_operations;

/* transfer.c */
void fuse_transfer_read(fuse_req_t req, fuse_ino_t inode, size_t length, off_t offset, struct fuse_file_info *file);
void fuse_transfer_write(fuse_req_t req, fuse_ino_t inode, const char *data, size_t length, off_t offset,
                         struct fuse_file_info *file);
void fuse_transfer_flush(fuse_req_t req, fuse_ino_t inode, int data_only, struct fuse_file_info *file);
void fuse_transfer_zero(fuse_req_t req, fuse_ino_t inode, int mode, off_t offset, off_t length,
                        struct fuse_file_info *file);
