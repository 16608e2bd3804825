/*
 * The server of a ublk device: its queues, and how it starts them or takes them over from a server that died.
 *
 * Each queue lives on one loop, because the kernel ties it to the thread that first fetches from it. A tag is either
 * the kernel's, with a fetch pending, or ours, with a request. One command answers a request and fetches the next.
 */
#include "core/disk/disk.h"
#include "export/ublk/control.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

/* ---- One queue ---- */

struct ublk_queue_config {
    struct disk *disk;
    struct loop *loop;
    uint16_t index;
    bool wired;                                 /* take the buffers' memory now */
    void (*broke)(const char *step, int error); /* on the loop's thread; the queue serves no more */
};

#define BUFFERS_BYTES ((size_t)UBLK_TAGS * UBLK_REQUEST_BYTES)
#define DESCRIPTORS_BYTES (UBLK_TAGS * sizeof(struct ublksrv_io_desc))

struct ublk_slot {
    struct disk_request request;
    struct iovec buffer;
    struct ublk_queue *queue;
    struct loop_task ended;
};

struct ublk_queue {
    struct ublk_queue_config config;
    struct io_uring ring; /* with an entry for each tag, so it is never full */
    struct loop_watch completions;
    struct loop_task start, submit;
    int channel_fd;                      /* -1 unless it serves */
    struct ublksrv_io_desc *descriptors; /* by tag; the kernel writes them */
    char *buffers;
    struct ublk_slot slots[UBLK_TAGS];
};

/* The device cannot be deleted while it is open or mapped. */
static void close_channel(struct ublk_queue *queue)
{
    loop_remove(queue->config.loop, &queue->completions);
    if (queue->descriptors)
        munmap(queue->descriptors, DESCRIPTORS_BYTES);
    if (queue->channel_fd >= 0)
        close(queue->channel_fd);
    queue->descriptors = NULL;
    queue->channel_fd = -1;
}

static void break_down(struct ublk_queue *queue, const char *step, int error)
{
    close_channel(queue);
    queue->config.broke(step, error);
}

static void submit(struct loop_task *task)
{
    struct ublk_queue *queue = CONTAINER_OF(task, struct ublk_queue, submit);
    if (queue->channel_fd < 0)
        return;
    int result = io_uring_submit(&queue->ring);
    if (result < 0 && result != -EAGAIN && result != -EINTR && result != -ENOMEM)
        break_down(queue, "submit to", result);
    else if (io_uring_sq_ready(&queue->ring) > 0)
        loop_post(queue->config.loop, task);
    else
        loop_expect_event(queue->config.loop);
}

static void give_to_kernel(struct ublk_slot *slot, uint32_t command, int32_t result)
{
    struct ublk_queue *queue = slot->queue;
    const struct ublksrv_io_cmd body = {
        .q_id = queue->config.index,
        .tag = (uint16_t)(slot - queue->slots),
        .result = result,
        .addr = (uintptr_t)slot->buffer.iov_base,
    };
    struct io_uring_sqe *entry = io_uring_get_sqe(&queue->ring);
    ublk_prepare(entry, queue->channel_fd, command, &body, sizeof body);
    io_uring_sqe_set_data64(entry, body.tag);
    loop_post(queue->config.loop, &queue->submit);
}

static void answer(struct loop_task *task)
{
    struct ublk_slot *slot = CONTAINER_OF(task, struct ublk_slot, ended);
    const struct disk_request *request = &slot->request;
    int32_t moved_bytes = request->segments ? (int32_t)request->length : 0;
    give_to_kernel(slot, UBLK_EXCHANGE(UBLK_IO_COMMIT_AND_FETCH_REQ), request->error ? request->error : moved_bytes);
}

/* On the disk thread. */
static void request_ended(struct disk_request *request)
{
    struct ublk_slot *slot = CONTAINER_OF(request, struct ublk_slot, request);
    loop_post(slot->queue->config.loop, &slot->ended);
}

static int decode(struct ublk_slot *slot, const struct ublksrv_io_desc *descriptor)
{
    struct disk_request *request = &slot->request;
    *request = (struct disk_request){
        .flags = descriptor->op_flags & UBLK_IO_F_FUA ? DISK_FUA : 0,
        .offset = descriptor->start_sector << UBLK_SECTOR_SHIFT,
        .length = (uint64_t)descriptor->nr_sectors << UBLK_SECTOR_SHIFT,
        .done = request_ended,
    };
    uint8_t op = ublksrv_get_op(descriptor);
    switch (op) {
    case UBLK_IO_OP_READ:
    case UBLK_IO_OP_WRITE:
        request->op = op == UBLK_IO_OP_READ ? DISK_READ : DISK_WRITE;
        request->segments = &slot->buffer;
        return request->length <= slot->buffer.iov_len ? 0 : -EINVAL;
    case UBLK_IO_OP_FLUSH:
        *request = (struct disk_request){.op = DISK_FLUSH, .done = request_ended};
        return 0;
    case UBLK_IO_OP_DISCARD:
        request->op = DISK_TRIM;
        return 0;
    case UBLK_IO_OP_WRITE_ZEROES:
        request->op = DISK_ZERO;
        request->flags |= descriptor->op_flags & UBLK_IO_F_NOUNMAP ? DISK_NO_HOLE : 0;
        return 0;
    default:
        return -EOPNOTSUPP;
    }
}

static void serve(struct ublk_queue *queue, size_t tag)
{
    struct ublk_slot *slot = &queue->slots[tag];
    int error = decode(slot, &queue->descriptors[tag]);
    slot->request.error = error;
    if (error || disk_submit(queue->config.disk, &slot->request))
        answer(&slot->ended);
}

/* Answers are submitted only after this returns, so it sees each tag at most once and cannot keep the loop. */
static void take_requests(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct ublk_queue *queue = CONTAINER_OF(watch, struct ublk_queue, completions);
    struct io_uring_cqe *completion;
    while (queue->channel_fd >= 0 && io_uring_peek_cqe(&queue->ring, &completion) == 0) {
        int result = completion->res;
        size_t tag = completion->user_data;
        io_uring_cqe_seen(&queue->ring, completion);
        if (result == UBLK_IO_RES_OK)
            serve(queue, tag);
        else if (result == UBLK_IO_RES_ABORT)
            close_channel(queue);
        else
            break_down(queue, "fetch from", result);
    }
}

static int map_descriptors(struct ublk_queue *queue)
{
    uint64_t stride_bytes = round_up(UBLK_MAX_QUEUE_DEPTH * sizeof *queue->descriptors, (uint64_t)getpagesize());
    void *mapped = mmap(NULL, DESCRIPTORS_BYTES, PROT_READ, MAP_SHARED | MAP_POPULATE, queue->channel_fd,
                        (off_t)(UBLKSRV_CMD_BUF_OFFSET + queue->config.index * stride_bytes));
    if (mapped == MAP_FAILED)
        return -errno;
    queue->descriptors = mapped;
    return 0;
}

/*
 * Fetching comes before mapping. Before Linux 6.15, if a server maps the descriptors and then dies without having
 * fetched, no other server can take over.
 */
static void start(struct loop_task *task)
{
    struct ublk_queue *queue = CONTAINER_OF(task, struct ublk_queue, start);
    for (size_t tag = 0; tag < UBLK_TAGS; tag++)
        give_to_kernel(&queue->slots[tag], UBLK_EXCHANGE(UBLK_IO_FETCH_REQ), 0);
    submit(&queue->submit);
    int error = map_descriptors(queue);
    if (!error)
        error = loop_add(queue->config.loop, &queue->completions, EPOLLIN);
    if (error)
        break_down(queue, "watch", error);
}

/* A child process must not share the buffers, or the next request would need memory for copy-on-write. */
static int map_buffers(struct ublk_queue *queue)
{
    void *mapped = mmap(NULL, BUFFERS_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | (queue->config.wired ? MAP_POPULATE : 0), -1, 0);
    if (mapped == MAP_FAILED)
        return -errno;
    queue->buffers = mapped;
    for (size_t tag = 0; tag < UBLK_TAGS; tag++)
        queue->slots[tag] = (struct ublk_slot){
            .buffer = {queue->buffers + tag * UBLK_REQUEST_BYTES, UBLK_REQUEST_BYTES},
            .queue = queue,
            .ended.run = answer,
        };
    return madvise(mapped, BUFFERS_BYTES, MADV_DONTFORK) < 0 ? -errno : 0;
}

/* Once its loop and the disk thread have ended, or before it has been started. */
static void destroy_queue(struct ublk_queue *queue)
{
    close_channel(queue);
    io_uring_queue_exit(&queue->ring);
    if (queue->buffers)
        munmap(queue->buffers, BUFFERS_BYTES);
    free(queue);
}

static int create_queue(const struct ublk_queue_config *config, struct ublk_queue **result)
{
    struct ublk_queue *queue = calloc(1, sizeof *queue);
    int error = queue ? io_uring_queue_init(UBLK_TAGS, &queue->ring, 0) : -ENOMEM;
    if (error) {
        free(queue);
        return error;
    }
    queue->config = *config;
    queue->completions = (struct loop_watch){.ready = take_requests, .fd = queue->ring.ring_fd};
    queue->start.run = start;
    queue->submit.run = submit;
    queue->channel_fd = -1;
    error = map_buffers(queue);
    if (error)
        destroy_queue(queue);
    else
        *result = queue;
    return error;
}

/* From any thread, once. The descriptor stays the caller's. The queue closes its copy when the device is stopped. */
static int start_queue(struct ublk_queue *queue, int channel_fd)
{
    queue->channel_fd = fcntl(channel_fd, F_DUPFD_CLOEXEC, 0);
    if (queue->channel_fd < 0)
        return -errno;
    loop_post(queue->config.loop, &queue->start);
    return 0;
}

/* ---- The server ---- */

/* The kernel takes some tens of milliseconds to let go of a dead server, and tells nobody when it has. */
enum { RECOVERY_PAUSE_US = 5000 };

/*
 * Before Linux 6.15, a kernel thread cancels a dead server's fetches, and may still be about to when a recovery has
 * begun. It would then cancel the new server's, and the device would hang. No command waits for that thread, so the new
 * server gives it this long to finish.
 */
enum { CANCELLATION_PAUSE_US = 250000 };

struct ublk_server {
    struct ublk_server_config config;
    struct ublk_queue *queues[UBLK_QUEUES_MAX];
    unsigned queue_count;
    pthread_t recovery; /* a thread, so that the other frontends do not wait for the kernel too */
    bool has_recovery;
    atomic_bool halting;
};

static int start_queues(struct ublk_server *server)
{
    int fd = ublk_control_open_channel(&server->config.device);
    if (fd < 0)
        return fd;
    int error = 0;
    for (unsigned i = 0; i < server->queue_count && !error; i++)
        error = start_queue(server->queues[i], fd);
    close(fd);
    return error;
}

/* Returns 1 if the device is still to be taken over, 0 if not, or a negative errno if that cannot be known. */
static int check_wanted(const struct ublk_server *server)
{
    if (server->halting)
        return 0;
    int state = ublk_control_state(&server->config.device);
    return state < 0 ? state : state == UBLK_STARTED;
}

static void *recover(void *context)
{
    struct ublk_server *server = context;
    pthread_setname_np(pthread_self(), "weir-ublk");
    const struct ublk_device *device = &server->config.device;
    int wanted, error = 0;
    while ((wanted = check_wanted(server)) > 0 && (error = ublk_control_begin_recovery(device)) == -EBUSY)
        usleep(RECOVERY_PAUSE_US);
    /* A kernel that can grow a device is new enough to need no pause. */
    if (wanted > 0 && !error && !ublk_control_can_grow(device)) {
        usleep(CANCELLATION_PAUSE_US);
        wanted = check_wanted(server);
    }
    if (wanted == 0)
        return NULL;
    if (wanted < 0)
        error = wanted;
    if (!error)
        error = start_queues(server);
    if (!error)
        error = ublk_control_end_recovery(device);
    if (error && check_wanted(server) != 0)
        server->config.broke("take over", error);
    return NULL;
}

static int create_queues(struct ublk_server *server)
{
    const struct ublk_server_config *config = &server->config;
    for (; server->queue_count < config->device.queue_count; server->queue_count++) {
        unsigned index = server->queue_count;
        const struct ublk_queue_config queue = {config->disk, config->loops[index % config->loop_count],
                                                (uint16_t)index, config->wired, config->broke};
        int error = create_queue(&queue, &server->queues[index]);
        if (error)
            return error;
    }
    return 0;
}

static int begin(struct ublk_server *server)
{
    const struct ublk_server_config *config = &server->config;
    if (config->successor) {
        int code = pthread_create(&server->recovery, NULL, recover, server);
        server->has_recovery = code == 0;
        return -code;
    }
    const struct ublk_description description = {
        .size_bytes = disk_size(config->disk),
        .sector_bytes = config->sector_bytes,
        .read_only = disk_is_read_only(config->disk),
        .needs_flushes = !config->flushes_are_free,
    };
    int error = ublk_control_describe(&config->device, &description);
    return error ? error : start_queues(server);
}

int ublk_server_create(const struct ublk_server_config *config, struct ublk_server **result, struct failure *failure)
{
    if (disk_size(config->disk) < config->sector_bytes)
        return fail(failure, ERANGE, "a block device needs at least one sector of %u bytes; give a larger disk",
                    config->sector_bytes);
    struct ublk_server *server = *result = calloc(1, sizeof *server);
    if (!server)
        return fail_out_of_memory(failure);
    server->config = *config;
    int error = create_queues(server);
    if (!error)
        error = begin(server);
    if (error)
        return fail(failure, EIO, "cannot serve " UBLK_BLOCK_PREFIX "%u: %s; try --via fuse", config->device.number,
                    strerror(-error));
    return 0;
}

void ublk_server_finish_takeover(struct ublk_server *server, uint64_t deadline_ns)
{
    uint64_t now_ns = clock_now_ns();
    const struct timespec deadline = clock_join_deadline(deadline_ns - MIN(deadline_ns, now_ns));
    if (server->has_recovery && pthread_timedjoin_np(server->recovery, NULL, &deadline) == 0)
        server->has_recovery = false;
}

void ublk_server_halt(struct ublk_server *server)
{
    server->halting = true;
    if (server->has_recovery)
        pthread_join(server->recovery, NULL);
}

void ublk_server_destroy(struct ublk_server *server)
{
    for (unsigned i = 0; i < server->queue_count; i++)
        destroy_queue(server->queues[i]);
    free(server);
}
