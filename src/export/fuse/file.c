/* The file system: a root folder and one file. It keeps no state, so a new server needs none from the last. */
#include "base/base.h"
#include "export/fuse/state.h"

#include <errno.h>

enum { DISK_INODE = FUSE_ROOT_ID + 1, BLOCK_BYTES = 4096 };

/* Nothing here ever changes. */
#define FOR_EVER_SECONDS 1e9

static const struct disk *disk_of(fuse_req_t req)
{
    const struct fuse_lane *lane = fuse_req_userdata(req);
    return lane->server->disk;
}

static void negotiate(void *lane, struct fuse_conn_info *connection)
{
    (void)lane;
    connection->want = connection->capable & (FUSE_CAP_ASYNC_READ | FUSE_CAP_ASYNC_DIO);
    connection->max_write = FUSE_REQUEST_BYTES;
    /* The loop device's queue is the bound; one of its requests may be several of these. */
    connection->max_background = connection->congestion_threshold = 8 * LOOP_QUEUE_DEPTH;
}

static struct stat attributes_of(fuse_req_t req, fuse_ino_t inode)
{
    if (inode == FUSE_ROOT_ID)
        return (struct stat){.st_ino = inode, .st_mode = S_IFDIR | 0700, .st_nlink = 2};
    return (struct stat){.st_ino = inode,
                         .st_mode = S_IFREG | 0600,
                         .st_nlink = 1,
                         .st_size = (off_t)disk_size(disk_of(req)),
                         .st_blksize = BLOCK_BYTES};
}

static void look_up(fuse_req_t req, fuse_ino_t parent, const char *name)
{
    (void)parent;
    (void)name;
    const struct fuse_entry_param entry = {.ino = DISK_INODE,
                                           .attr = attributes_of(req, DISK_INODE),
                                           .attr_timeout = FOR_EVER_SECONDS,
                                           .entry_timeout = FOR_EVER_SECONDS};
    fuse_reply_entry(req, &entry);
}

static void get_attributes(fuse_req_t req, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)file;
    const struct stat attributes = attributes_of(req, inode);
    fuse_reply_attr(req, &attributes, FOR_EVER_SECONDS);
}

static void open_file(fuse_req_t req, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)inode;
    /* A page cache here would hold data twice, and miss what other ways in write. */
    file->direct_io = true;
    fuse_reply_open(req, file);
}

/* A loop device offers discard only if this works, and takes its granularity from it. */
static void get_space(fuse_req_t req, fuse_ino_t inode)
{
    (void)inode;
    const struct statvfs space = {.f_bsize = BLOCK_BYTES,
                                  .f_frsize = BLOCK_BYTES,
                                  .f_blocks = divide_up(disk_size(disk_of(req)), BLOCK_BYTES),
                                  .f_namemax = NAME_MAX};
    fuse_reply_statfs(req, &space);
}

const struct fuse_lowlevel_ops fuse_file_operations = {
    .init = negotiate,
    .lookup = look_up,
    .getattr = get_attributes,
    .open = open_file,
    .statfs = get_space,
    .read = fuse_transfer_read,
    .write = fuse_transfer_write,
    .fsync = fuse_transfer_flush,
    .fallocate = fuse_transfer_zero,
};
