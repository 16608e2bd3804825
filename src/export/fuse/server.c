#include "base/base.h"
#include "export/fuse/state.h"

#include <errno.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum {
    HEADER_BYTES = sizeof(struct fuse_in_header) + sizeof(struct fuse_write_in),
    CALL_BYTES = STAGING_PAGE_BYTES + FUSE_REQUEST_BYTES,
    STAGING_BYTES = LOOP_QUEUE_DEPTH * (STAGING_PAGE_BYTES + FUSE_PARKABLE_REQUEST_BYTES) + FUSE_MAX_LANES * CALL_BYTES,
    REQUESTS_PER_TURN = 64, /* then the loop's other clients have theirs */
};
_Static_assert(sizeof(struct fuse_call) + HEADER_BYTES <= STAGING_PAGE_BYTES, "a call and its headers share a page");

static bool claim_call(struct fuse_lane *lane)
{
    struct fuse_server *server = lane->server;
    struct staging_claim *claim = staging_claim(&server->staging, CALL_BYTES);
    if (!claim) {
        /* Either this second try sees the room that a call leaves, or that call sees the flag. */
        atomic_store(&server->wants_room, true);
        claim = staging_claim(&server->staging, CALL_BYTES);
    }
    if (!claim)
        return false;
    lane->call = CONTAINER_OF(claim, struct fuse_call, claim);
    lane->call->server = server;
    lane->call->parked = NULL;
    return true;
}

enum outcome { SERVED, QUEUE_EMPTY, CANNOT_SERVE };

static enum outcome serve_one(struct fuse_lane *lane)
{
    if (atomic_load(&lane->server->quiescing) || (!lane->call && !claim_call(lane)))
        return CANNOT_SERVE;
    struct fuse_in_header *header = (void *)(fuse_call_data(lane->call) - HEADER_BYTES);
    ssize_t length = read(lane->queue.fd, header, HEADER_BYTES + FUSE_REQUEST_BYTES);
    if (length < 0)
        return errno == ENODEV || errno == ECONNABORTED ? CANNOT_SERVE : QUEUE_EMPTY;
    /* A disk's request cannot be called off, and an interrupt needs no answer. */
    if (header->opcode != FUSE_INTERRUPT)
        fuse_session_process_buf(lane->session, &(struct fuse_buf){.mem = header, .size = (size_t)length});
    return SERVED;
}

static int watch_queue(struct fuse_lane *lane, bool wanted)
{
    int error = 0;
    if (wanted && !lane->watching)
        error = loop_add(lane->loop, &lane->queue, EPOLLIN);
    else if (!wanted && lane->watching)
        loop_remove(lane->loop, &lane->queue);
    lane->watching = wanted && !error;
    return error;
}

static void take_turn(struct loop_task *task)
{
    struct fuse_lane *lane = CONTAINER_OF(task, struct fuse_lane, turn);
    struct fuse_server *server = lane->server;
    enum outcome outcome = SERVED;
    atomic_fetch_add(&server->busy_lanes, 1);
    for (unsigned count = 0; count < REQUESTS_PER_TURN && outcome == SERVED; count++)
        outcome = serve_one(lane);
    atomic_fetch_sub(&server->busy_lanes, 1);
    if (lane != &server->lanes[0])
        return;
    if (watch_queue(lane, outcome != CANNOT_SERVE) < 0)
        loop_post(lane->loop, &lane->turn);
    loop_expect_event(lane->loop);
}

static void queue_ready(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    take_turn(&CONTAINER_OF(watch, struct fuse_lane, queue)->turn);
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
static int open_session(struct fuse_lane *lane)
{
    char program[] = "weir", *words[] = {program, NULL};
    struct fuse_args arguments = FUSE_ARGS_INIT(1, words);
    lane->session = fuse_session_new(&arguments, &fuse_file_operations, sizeof fuse_file_operations, lane);
    fuse_opt_free_args(&arguments);
    if (!lane->session)
        return -ENOMEM;
    struct fuse_channel channel = *lane->server->channel;
    int fd = fcntl(channel.device_fd, F_DUPFD_CLOEXEC, 0);
    int error = fd < 0 ? -errno : use_descriptor(lane->session, fd);
    if (error)
        return error;
    fuse_session_process_buf(lane->session,
                             &(struct fuse_buf){.mem = channel.greeting, .size = channel.greeting_bytes});

    int tap = fuse_channel_tap(&channel);
    if (tap < 0)
        return tap;
    error = dup3(tap, fd, O_CLOEXEC) < 0 ? -errno : 0;
    close(tap);
    lane->queue = (struct loop_watch){.ready = queue_ready, .fd = fd};
    return error;
}

static int open_lanes(struct fuse_server *server, const struct fuse_server_config *config)
{
    int error = 0;
    while (!error && server->lane_count < MIN(config->loop_count, FUSE_MAX_LANES)) {
        struct fuse_lane *lane = &server->lanes[server->lane_count];
        lane->server = server;
        lane->loop = config->loops[server->lane_count++];
        lane->turn.run = take_turn;
        error = claim_call(lane) ? open_session(lane) : -ENOMEM;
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
    int error = staging_init(&made->staging, STAGING_BYTES);
    if (!error && config->wired)
        staging_release(&made->staging, staging_claim(&made->staging, STAGING_BYTES));
    if (!error)
        error = open_lanes(made, config);
    if (!error)
        error = fuse_channel_resend(config->channel);
    if (!error)
        error = watch_queue(&made->lanes[0], true);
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
    while (clock_now_ns() < deadline_ns && (atomic_load(&server->busy_lanes) > 0 ||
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
    for (unsigned i = 0; i < server->lane_count; i++) {
        struct fuse_lane *lane = &server->lanes[i];
        (void)watch_queue(lane, false);
        loop_cancel(lane->loop, &lane->turn);
        if (lane->session)
            fuse_session_destroy(lane->session);
    }
    staging_destroy(&server->staging);
    free(server);
}
