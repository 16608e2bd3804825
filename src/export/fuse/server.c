/*
 * The FUSE server: it takes requests from the kernel, and answers them from the disk.
 *
 * It has a libfuse session on each of a few I/O threads. Only the first thread watches the kernel's queue, since waking
 * a second for a small request costs more than it saves; the others are called in to help with large requests. A thread
 * receives into its *call*, which is a request's state and data. If the disk parks the request, the call goes with it
 * and the thread claims another, so nothing is copied.
 */
#define FUSE_USE_VERSION 35

#include "core/disk/disk.h"
#include "export/fuse/channel.h"
#include "export/fuse/staging.h"

#include <errno.h>
#include <fuse_lowlevel.h>
#include <linux/fuse.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum {
    FUSE_REQUEST_BYTES = 1 << 20,
    FUSE_REQUEST_PAGES = FUSE_REQUEST_BYTES / STAGING_PAGE_BYTES + 1, /* if it is not aligned */
    FUSE_MAX_THREADS = 4,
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
    atomic_uint holders; /* of a parked call: the thread that received it, and the disk */
};

struct fuse_thread {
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
    bool flushes_are_free;
    struct staging staging;
    struct fuse_thread threads[FUSE_MAX_THREADS];
    unsigned thread_count;
    atomic_uint busy_threads, parked_calls;
    atomic_bool quiescing, wants_room;
};

static inline char *fuse_call_data(struct fuse_call *call)
{
    return (char *)call + STAGING_PAGE_BYTES;
}

/*
 * ---- Requests that reach the disk ----
 *
 * A loop device takes a short answer for a whole one, so each request succeeds whole or fails.
 */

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
        loop_post(server->threads[0].loop, &server->threads[0].turn);
}

/* The thread is about to copy this many bytes. If that is long and more requests wait, it wakes the next thread. */
static void share_load(struct fuse_thread *thread, size_t bytes)
{
    struct fuse_thread *next = thread + 1;
    struct pollfd queue = {.fd = thread->queue.fd, .events = POLLIN};
    if (bytes >= HELP_FROM_BYTES && next < thread->server->threads + thread->server->thread_count &&
        poll(&queue, 1, 0) > 0)
        loop_post(next->loop, &next->turn);
}

static void answer(fuse_req_t req, struct fuse_call *call)
{
    const struct disk_request *request = &call->request;
    /* Other errors become EIO. The kernel would take ENOSYS, for one, to mean that it need never flush again. */
    if (request->error)
        fuse_reply_err(req, request->error == -ENOSPC || request->error == -EROFS ? -request->error : EIO);
    else if (request->op == DISK_READ)
        fuse_reply_buf(req, fuse_call_data(call), call->data_bytes);
    else if (request->op == DISK_WRITE)
        fuse_reply_write(req, call->data_bytes);
    else
        fuse_reply_err(req, 0);
}

/* On the disk thread. */
static void parked_call_done(struct disk_request *request)
{
    struct fuse_call *call = CONTAINER_OF(request, struct fuse_call, request);
    answer(call->parked, call);
    call->parked = NULL;
    drop_call(call);
}

/* The disk request covers the end of the call's data_bytes; a read may have found the start in the cache already. */
static void submit(fuse_req_t req, const struct disk_request *request, size_t data_bytes)
{
    struct fuse_thread *thread = fuse_req_userdata(req);
    struct fuse_server *server = thread->server;
    struct fuse_call *call = thread->call;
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
    thread->call = NULL;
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

/*
 * Answers straight from the cache if the whole range is there, and otherwise copies the cached start into the call.
 * Returns how many bytes were cached.
 */
static size_t read_pinned(fuse_req_t req, struct fuse_thread *thread, uint64_t offset, size_t length)
{
    struct disk_pins pins = {.segments = thread->segments, .frames = thread->frames, .room = FUSE_REQUEST_PAGES};
    size_t found = disk_pin(thread->server->disk, offset, length, &pins);
    if (found == length) {
        map_frames(&pins);
        fuse_reply_iov(req, pins.segments, (int)pins.segment_count);
    } else {
        char *to = fuse_call_data(thread->call);
        for (uint32_t i = 0; i < pins.segment_count; i++)
            to = mempcpy(to, pins.segments[i].iov_base, pins.segments[i].iov_len);
    }
    disk_unpin(thread->server->disk, &pins);
    return found;
}

static void serve_read(fuse_req_t req, fuse_ino_t inode, size_t length, off_t offset, struct fuse_file_info *file)
{
    (void)inode;
    (void)file;
    struct fuse_thread *thread = fuse_req_userdata(req);
    uint64_t start = (uint64_t)offset, size = disk_size(thread->server->disk);
    if (length > FUSE_REQUEST_BYTES || start > size || length > size - start) {
        fuse_reply_err(req, EIO);
        return;
    }
    share_load(thread, length);
    size_t found = 0;
    if (length >= PIN_FROM_BYTES && (found = read_pinned(req, thread, start, length)) == length)
        return;
    submit(req, &(struct disk_request){.op = DISK_READ, .offset = start + found, .length = length - found}, length);
}

static void serve_write(fuse_req_t req, fuse_ino_t inode, const char *data, size_t length, off_t offset,
                        struct fuse_file_info *file)
{
    (void)inode;
    (void)data; /* it was received where the call keeps its data */
    (void)file;
    share_load(fuse_req_userdata(req), length);
    submit(req, &(struct disk_request){.op = DISK_WRITE, .offset = (uint64_t)offset, .length = length}, length);
}

/*
 * The kernel takes ENOSYS for success, and sends no more flushes. A deferred disk must get its flushes although they
 * end at once, since they say which writes must reach the store in order.
 */
static void serve_flush(fuse_req_t req, fuse_ino_t inode, int data_only, struct fuse_file_info *file)
{
    (void)inode;
    (void)data_only;
    (void)file;
    const struct fuse_thread *thread = fuse_req_userdata(req);
    if (thread->server->flushes_are_free)
        fuse_reply_err(req, ENOSYS);
    else
        submit(req, &(struct disk_request){.op = DISK_FLUSH}, 0);
}

/* A loop device punches a hole both to discard and to write zeroes, so a hole is never a mere hint. */
static void serve_zero(fuse_req_t req, fuse_ino_t inode, int mode, off_t offset, off_t length,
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

/*
 * ---- The file system ----
 *
 * It is a root folder and one file. It keeps no state, so a new server needs none from the last.
 */

enum { DISK_INODE = FUSE_ROOT_ID + 1, BLOCK_BYTES = 4096 };

/* Nothing here ever changes. */
#define FOR_EVER_SECONDS 1e9

static const struct disk *disk_of(fuse_req_t req)
{
    const struct fuse_thread *thread = fuse_req_userdata(req);
    return thread->server->disk;
}

static void negotiate(void *thread, struct fuse_conn_info *connection)
{
    (void)thread;
    connection->want = connection->capable & (FUSE_CAP_ASYNC_READ | FUSE_CAP_ASYNC_DIO);
    connection->max_write = FUSE_REQUEST_BYTES;
    /* The loop device's queue should be the only limit, and each of its requests may become several FUSE requests. */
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

/* Nothing can be set. A truncation only makes the kernel take the disk's size from the answer: see loopdev_grow. */
static void set_attributes(fuse_req_t req, fuse_ino_t inode, struct stat *wanted, int which,
                           struct fuse_file_info *file)
{
    (void)wanted;
    (void)which;
    get_attributes(req, inode, file);
}

static void open_file(fuse_req_t req, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)inode;
    /* A page cache here would hold data twice, and miss what other frontends write. */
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

static const struct fuse_lowlevel_ops operations = {
    .init = negotiate,
    .lookup = look_up,
    .getattr = get_attributes,
    .setattr = set_attributes,
    .open = open_file,
    .statfs = get_space,
    .read = serve_read,
    .write = serve_write,
    .fsync = serve_flush,
    .fallocate = serve_zero,
};

/* ---- The threads, and the server ---- */

enum {
    HEADER_BYTES = sizeof(struct fuse_in_header) + sizeof(struct fuse_write_in),
    CALL_BYTES = STAGING_PAGE_BYTES + FUSE_REQUEST_BYTES,
    STAGING_BYTES =
        LOOP_QUEUE_DEPTH * (STAGING_PAGE_BYTES + FUSE_PARKABLE_REQUEST_BYTES) + FUSE_MAX_THREADS * CALL_BYTES,
    REQUESTS_PER_TURN = 64, /* then the loop's other clients have theirs */
};
_Static_assert(sizeof(struct fuse_call) + HEADER_BYTES <= STAGING_PAGE_BYTES, "a call and its headers share a page");

static bool claim_call(struct fuse_thread *thread)
{
    struct fuse_server *server = thread->server;
    struct staging_claim *claim = staging_claim(&server->staging, CALL_BYTES);
    if (!claim) {
        /* If a call is being freed just now, either this second try finds its room, or drop_call sees the flag. */
        atomic_store(&server->wants_room, true);
        claim = staging_claim(&server->staging, CALL_BYTES);
    }
    if (!claim)
        return false;
    thread->call = CONTAINER_OF(claim, struct fuse_call, claim);
    thread->call->server = server;
    thread->call->parked = NULL;
    return true;
}

enum serve_result { SERVED, QUEUE_EMPTY, CANNOT_SERVE };

static enum serve_result serve_one(struct fuse_thread *thread)
{
    if (atomic_load(&thread->server->quiescing) || (!thread->call && !claim_call(thread)))
        return CANNOT_SERVE;
    struct fuse_in_header *header = (void *)(fuse_call_data(thread->call) - HEADER_BYTES);
    ssize_t length = read(thread->queue.fd, header, HEADER_BYTES + FUSE_REQUEST_BYTES);
    if (length < 0)
        return errno == ENODEV || errno == ECONNABORTED ? CANNOT_SERVE : QUEUE_EMPTY;
    /* A disk's request cannot be called off, and an interrupt needs no answer. */
    if (header->opcode != FUSE_INTERRUPT)
        fuse_session_process_buf(thread->session, &(struct fuse_buf){.mem = header, .size = (size_t)length});
    return SERVED;
}

static int watch_queue(struct fuse_thread *thread, bool wanted)
{
    int error = 0;
    if (wanted && !thread->watching)
        error = loop_add(thread->loop, &thread->queue, EPOLLIN);
    else if (!wanted && thread->watching)
        loop_remove(thread->loop, &thread->queue);
    thread->watching = wanted && !error;
    return error;
}

static void take_turn(struct loop_task *task)
{
    struct fuse_thread *thread = CONTAINER_OF(task, struct fuse_thread, turn);
    struct fuse_server *server = thread->server;
    enum serve_result result = SERVED;
    atomic_fetch_add(&server->busy_threads, 1);
    for (unsigned count = 0; count < REQUESTS_PER_TURN && result == SERVED; count++)
        result = serve_one(thread);
    atomic_fetch_sub(&server->busy_threads, 1);
    if (thread != &server->threads[0])
        return;
    if (watch_queue(thread, result != CANNOT_SERVE) < 0)
        loop_post(thread->loop, &thread->turn);
    loop_expect_peer(thread->loop, LOOP_PEER_KERNEL);
}

static void queue_ready(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    take_turn(&CONTAINER_OF(watch, struct fuse_thread, queue)->turn);
}

static int use_descriptor(struct fuse_session *session, int fd)
{
    char path[32];
    (void)snprintf(path, sizeof path, "/dev/fd/%d", fd);
    return fuse_session_mount(session, path) < 0 ? -EBADF : 0;
}

/*
 * libfuse cannot resume a session, so each is shown the kernel's greeting anew. The kernel takes the first answer,
 * which must come through the descriptor that the greeting was read from, and drops the rest.
 */
static int open_session(struct fuse_thread *thread)
{
    char program[] = "weir", *words[] = {program, NULL};
    struct fuse_args arguments = FUSE_ARGS_INIT(1, words);
    thread->session = fuse_session_new(&arguments, &operations, sizeof operations, thread);
    fuse_opt_free_args(&arguments);
    if (!thread->session)
        return -ENOMEM;
    struct fuse_channel channel = *thread->server->channel;
    int fd = fcntl(channel.device_fd, F_DUPFD_CLOEXEC, 0);
    int error = fd < 0 ? -errno : use_descriptor(thread->session, fd);
    if (error)
        return error;
    fuse_session_process_buf(thread->session,
                             &(struct fuse_buf){.mem = channel.greeting, .size = channel.greeting_bytes});

    int queue_fd = fuse_channel_open_queue(&channel);
    if (queue_fd < 0)
        return queue_fd;
    error = dup3(queue_fd, fd, O_CLOEXEC) < 0 ? -errno : 0;
    close(queue_fd);
    thread->queue = (struct loop_watch){.ready = queue_ready, .fd = fd};
    return error;
}

static int open_threads(struct fuse_server *server, const struct fuse_server_config *config)
{
    int error = 0;
    while (!error && server->thread_count < MIN(config->loop_count, FUSE_MAX_THREADS)) {
        struct fuse_thread *thread = &server->threads[server->thread_count];
        thread->server = server;
        thread->loop = config->loops[server->thread_count++];
        thread->turn.run = take_turn;
        error = claim_call(thread) ? open_session(thread) : -ENOMEM;
    }
    return error;
}

int fuse_server_create(const struct fuse_server_config *config, struct fuse_server **server, struct failure *failure)
{
    struct fuse_server *made = calloc(1, sizeof *made);
    if (!made)
        return fail_out_of_memory(failure);
    made->channel = config->channel;
    made->disk = config->disk;
    made->flushes_are_free = config->flushes_are_free;
    int error = staging_init(&made->staging, STAGING_BYTES);
    if (!error && config->wired)
        staging_release(&made->staging, staging_claim(&made->staging, STAGING_BYTES));
    if (!error)
        error = open_threads(made, config);
    if (!error)
        error = fuse_channel_resend(config->channel);
    if (!error)
        error = watch_queue(&made->threads[0], true);
    if (error) {
        fuse_server_destroy(made);
        return fail(failure, EIO, "cannot serve through FUSE: %s", strerror(-error));
    }
    *server = made;
    return 0;
}

void fuse_server_quiesce(struct fuse_server *server, uint64_t deadline_ns)
{
    atomic_store(&server->quiescing, true);
    while (clock_now_ns() < deadline_ns && (atomic_load(&server->busy_threads) > 0 ||
                                            (!server->channel->can_resend && atomic_load(&server->parked_calls) > 0)))
        usleep(1000);
}

void fuse_server_destroy(struct fuse_server *server)
{
    for (struct staging_claim *claim = TAILQ_FIRST(&server->staging.claims); claim; claim = TAILQ_NEXT(claim, link)) {
        struct fuse_call *call = CONTAINER_OF(claim, struct fuse_call, claim);
        if (call->parked)
            fuse_reply_none(call->parked);
    }
    for (unsigned i = 0; i < server->thread_count; i++) {
        struct fuse_thread *thread = &server->threads[i];
        (void)watch_queue(thread, false);
        loop_cancel(thread->loop, &thread->turn);
        if (thread->session)
            fuse_session_destroy(thread->session);
    }
    staging_destroy(&server->staging);
    free(server);
}
