/* The requests that reach the disk. A loop device takes a short answer for a whole one, so each is whole or fails. */
#include "base/base.h"
#include "export/fuse/state.h"

#include <errno.h>
#include <poll.h>
#include <string.h>

/* Below this, a copy without the disk's lock is cheaper than pinning. */
enum { PIN_FROM_BYTES = 16 << 10 };

/* Copying this much takes about as long as waking a thread. */
enum { HELP_FROM_BYTES = 32 << 10 };

/* A parked call's holder is done with it. From any thread. */
static void drop_call(struct fuse_call *call)
{
    struct fuse_server *server = call->server;
    if (atomic_fetch_sub(&call->holders, 1) > 1)
        return;
    staging_release(&server->staging, &call->claim);
    atomic_fetch_sub(&server->parked_calls, 1);
    if (atomic_exchange(&server->wants_room, false))
        loop_post(server->lanes[0].loop, &server->lanes[0].turn);
}

/* The lane is about to move this much data. */
static void share_load(struct fuse_lane *lane, size_t bytes)
{
    struct fuse_lane *next = lane + 1;
    struct pollfd queue = {.fd = lane->queue.fd, .events = POLLIN};
    if (bytes >= HELP_FROM_BYTES && next < lane->server->lanes + lane->server->lane_count && poll(&queue, 1, 0) > 0)
        loop_post(next->loop, &next->turn);
}

static void answer(fuse_req_t req, struct fuse_call *call)
{
    const struct disk_request *request = &call->request;
    /* The kernel would take ENOSYS to mean that it need never flush again. */
    if (request->error)
        fuse_reply_err(req, request->error == -ENOSPC || request->error == -EROFS ? -request->error : EIO);
    else if (request->op == DISK_READ)
        fuse_reply_buf(req, fuse_call_data(call), call->data_bytes);
    else if (request->op == DISK_WRITE)
        fuse_reply_write(req, call->data_bytes);
    else
        fuse_reply_err(req, 0);
}

/* On the disk's home thread. */
static void parked_call_done(struct disk_request *request)
{
    struct fuse_call *call = CONTAINER_OF(request, struct fuse_call, request);
    answer(call->parked, call);
    call->parked = NULL;
    drop_call(call);
}

/* The request's own bytes are the last of the call's data_bytes. */
static void submit(fuse_req_t req, const struct disk_request *request, size_t data_bytes)
{
    struct fuse_lane *lane = fuse_req_userdata(req);
    struct fuse_server *server = lane->server;
    struct fuse_call *call = lane->call;
    call->request = *request;
    call->request.segments = &call->segment;
    call->request.done = parked_call_done;
    call->data_bytes = data_bytes;
    if (data_bytes)
        call->segment = (struct iovec){fuse_call_data(call) + data_bytes - request->length, request->length};
    call->parked = req;
    atomic_store_explicit(&call->holders, 2, memory_order_relaxed);

    if (disk_submit(server->disk, &call->request)) {
        call->parked = NULL;
        answer(req, call);
        return;
    }
    lane->call = NULL;
    atomic_fetch_add(&server->parked_calls, 1);
    staging_shrink(&server->staging, &call->claim, STAGING_PAGE_BYTES + data_bytes);
    drop_call(call);
}

/* A new worker has not yet mapped the frames; staging.h says why the kernel must not be the one to do it. */
static void map_frames(const struct disk_pins *pins)
{
    for (uint32_t i = 0; i < pins->segment_count; i++) {
        const volatile char *bytes = pins->segments[i].iov_base;
        size_t length = pins->segments[i].iov_len;
        for (size_t at = 0; at < length; at += STAGING_PAGE_BYTES)
            (void)bytes[at];
        (void)bytes[length - 1];
    }
}

/* Answers straight from the cache if all is there. Otherwise it leaves what it found in the call. Returns how much. */
static size_t read_pinned(fuse_req_t req, struct fuse_lane *lane, uint64_t offset, size_t length)
{
    struct disk_pins pins = {.segments = lane->segments, .frames = lane->frames, .room = FUSE_REQUEST_PAGES};
    size_t found = disk_pin(lane->server->disk, offset, length, &pins);
    if (found == length) {
        map_frames(&pins);
        fuse_reply_iov(req, pins.segments, (int)pins.segment_count);
    } else {
        char *to = fuse_call_data(lane->call);
        for (uint32_t i = 0; i < pins.segment_count; i++)
            to = mempcpy(to, pins.segments[i].iov_base, pins.segments[i].iov_len);
    }
    disk_unpin(lane->server->disk, &pins);
    return found;
}

void fuse_transfer_read(fuse_req_t req, fuse_ino_t inode, size_t length, off_t offset, struct fuse_file_info *file)
{
    (void)inode;
    (void)file;
    struct fuse_lane *lane = fuse_req_userdata(req);
    uint64_t start = (uint64_t)offset, size = disk_size(lane->server->disk);
    if (length > FUSE_REQUEST_BYTES || start > size || length > size - start) {
        fuse_reply_err(req, EIO);
        return;
    }
    share_load(lane, length);
    size_t found = 0;
    if (length >= PIN_FROM_BYTES && (found = read_pinned(req, lane, start, length)) == length)
        return;
    submit(req, &(struct disk_request){.op = DISK_READ, .offset = start + found, .length = length - found}, length);
}

void fuse_transfer_write(fuse_req_t req, fuse_ino_t inode, const char *data, size_t length, off_t offset,
                         struct fuse_file_info *file)
{
    (void)inode;
    (void)data; /* it was received where the call keeps its data */
    (void)file;
    share_load(fuse_req_userdata(req), length);
    submit(req, &(struct disk_request){.op = DISK_WRITE, .offset = (uint64_t)offset, .length = length}, length);
}

void fuse_transfer_flush(fuse_req_t req, fuse_ino_t inode, int data_only, struct fuse_file_info *file)
{
    (void)inode;
    (void)data_only;
    (void)file;
    submit(req, &(struct disk_request){.op = DISK_FLUSH}, 0);
}

/* A loop device punches a hole both to discard and to write zeroes, so a hole is never a mere hint. */
void fuse_transfer_zero(fuse_req_t req, fuse_ino_t inode, int mode, off_t offset, off_t length,
                        struct fuse_file_info *file)
{
    (void)inode;
    (void)file;
    mode &= ~FALLOC_FL_KEEP_SIZE;
    if (mode != FALLOC_FL_PUNCH_HOLE && mode != FALLOC_FL_ZERO_RANGE) {
        fuse_reply_err(req, EOPNOTSUPP);
        return;
    }
    const struct disk_request request = {.op = DISK_ZERO,
                                         .flags = mode == FALLOC_FL_ZERO_RANGE ? DISK_NO_HOLE : 0,
                                         .offset = (uint64_t)offset,
                                         .length = (uint64_t)length};
    submit(req, &request, 0);
}
