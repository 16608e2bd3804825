/* The dependant's end of a link: getting a snapshot, holding it, and making a source of it. */
#include "export/snapshot/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

struct snapshot_link {
    int socket_fd, fds[GRANT_FDS]; /* -1 for none */
    struct snapshot_grant grant;

    /* These are made from the descriptors. */
    struct snapshot *snapshot;
    struct arena arena;
    struct quota *quota;
    struct outer_limit limit;
};

/* ---- What the dependant's own frames count against ---- */

static uint64_t room_frames(struct outer_limit *limit)
{
    const struct snapshot_link *link = CONTAINER_OF(limit, struct snapshot_link, limit);
    uint64_t frames = quota_room_for(link->quota, link->grant.share, QUOTA_FRAMES);
    return link->grant.is_first ? MIN(frames, snapshot_clone_room_frames(link->snapshot)) : frames;
}

static void note_frames(struct outer_limit *limit, uint32_t frames)
{
    const struct snapshot_link *link = CONTAINER_OF(limit, struct snapshot_link, limit);
    quota_note(link->quota, link->grant.share, QUOTA_FRAMES, frames);
    if (link->grant.is_first)
        snapshot_note_clone_frames(link->snapshot, frames);
}

struct outer_limit *snapshot_link_limit(struct snapshot_link *link)
{
    return &link->limit;
}

/* ---- Making and closing ---- */

static int send_packet(int socket_fd, const struct packet *packet, int passed_fd)
{
    return (int)MIN(0, passing_send(socket_fd, packet, sizeof *packet, MSG_DONTWAIT, &passed_fd, passed_fd >= 0));
}

int snapshot_link_begin(const struct snapshot_wish *wish, int spill_fd, int ends[2])
{
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -errno;
    int error = send_packet(ends[0], &(struct packet){LINK_MAGIC, PACKET_WISH, .wish = *wish}, spill_fd);
    if (error) {
        close(ends[0]);
        close(ends[1]);
    }
    return error;
}

static int map_descriptors(struct snapshot_link *link, struct failure *failure)
{
    link->limit = (struct outer_limit){room_frames, note_frames};
    int error =
        link->grant.share < QUOTA_SHARES ? snapshot_open(link->fds[GRANT_SNAPSHOT_FD], &link->snapshot) : -EPROTO;
    if (!error)
        error = quota_open(link->fds[GRANT_QUOTA_FD], &link->quota);
    if (!error && snapshot_shape(link->snapshot)->spills && link->fds[GRANT_SPILL_FD] < 0)
        error = -EMFILE;
    if (error)
        return fail(failure, EIO, "cannot open the snapshot: %s", strerror(-error));
    return arena_map(&link->arena, link->fds[GRANT_ARENA_FD], false, failure);
}

static int receive_grant(struct snapshot_link *link, struct failure *failure)
{
    struct {
        struct packet packet;
        struct failure reason;
    } answer = {0};
    struct passed_fds fds = {0};
    ssize_t got = passing_receive(link->socket_fd, &answer, sizeof answer - 1, 0, &fds);
    for (unsigned at = 0; at < GRANT_FDS; at++)
        link->fds[at] = passing_take(&fds, at);
    passing_close(&fds);
    /* A new worker that has the link from one which died before it could answer begins with PACKET_RESUME. */
    if (got <= 0 || answer.packet.type == PACKET_RESUME)
        return fail(failure, ECONNRESET, "the disk went away without answering; see its server's messages");
    if (answer.packet.magic != LINK_MAGIC)
        return fail(failure, EPROTO, "the disk's server is another version of Weir; restart it with --upgrade");
    if (answer.packet.type != PACKET_GRANT)
        return fail(failure, EIO, "%s", answer.reason.text);
    link->grant = answer.packet.grant;
    return map_descriptors(link, failure);
}

int snapshot_link_await(int socket_fd, struct snapshot_link **result, struct failure *failure)
{
    struct snapshot_link *link = *result = calloc(1, sizeof *link);
    if (!link) {
        close(socket_fd);
        return fail_out_of_memory(failure);
    }
    link->socket_fd = socket_fd;
    int error = receive_grant(link, failure);
    if (error) {
        snapshot_link_close(link);
        *result = NULL;
    }
    return error;
}

void snapshot_link_close(struct snapshot_link *link)
{
    if (!link)
        return;
    snapshot_close(link->snapshot);
    quota_close(link->quota);
    arena_unmap(&link->arena);
    for (unsigned at = 0; at < GRANT_FDS; at++)
        if (link->fds[at] >= 0)
            close(link->fds[at]);
    if (link->socket_fd >= 0)
        close(link->socket_fd);
    free(link);
}

void snapshot_link_hand_over(struct handover *handover, struct snapshot_link **link)
{
    static const char *const keys[GRANT_FDS] = {"snapshot", "arena", "quota", "spill"};
    bool exists = *link;
    HANDOVER_VALUE(handover, "has_link", exists);
    if (!exists || !(*link = handover_object(handover, *link, sizeof **link)))
        return;
    if (handover_is_reading(handover))
        **link = (struct snapshot_link){.socket_fd = -1, .fds = {-1, -1, -1, -1}};
    handover_enter(handover, "link");
    handover_fd(handover, "socket", &(*link)->socket_fd);
    for (unsigned at = 0; at < GRANT_FDS; at++)
        handover_fd(handover, keys[at], &(*link)->fds[at]);
    if (!handover_is_reading(handover))
        handover_leave_out_fd(handover, quota_own_fd((*link)->quota));
    HANDOVER_VALUE(handover, "grant", (*link)->grant);
    handover_leave(handover);
    struct failure failure;
    if (handover_is_reading(handover) && !handover_has_failed(handover) && map_descriptors(*link, &failure) < 0)
        handover_fail(handover, failure.text);
}

/* ---- Using it ---- */

struct snapshot *snapshot_link_snapshot(const struct snapshot_link *link)
{
    return link->snapshot;
}

struct quota *snapshot_link_quota(const struct snapshot_link *link)
{
    return link->quota;
}

struct snapshot_grant snapshot_link_grant(const struct snapshot_link *link)
{
    return link->grant;
}

void snapshot_link_set_name(const struct snapshot_link *link, const char *name)
{
    quota_set_name(link->quota, link->grant.share, name);
}

int snapshot_link_share(const struct snapshot_link *link, int socket_fd)
{
    return send_packet(link->socket_fd, &(struct packet){.magic = LINK_MAGIC, .type = PACKET_SHARE}, socket_fd);
}

static int open_store(const struct source *source, struct loop *loop, struct store **store, struct failure *failure)
{
    const struct snapshot_link *link = source->state;
    int spill_fd = link->fds[GRANT_SPILL_FD];
    const struct remote_config remote = {loop, source->options.text, link->snapshot, link->socket_fd, spill_fd};
    struct snapshot_layer_config layer = {.snapshot = link->snapshot, .arena = &link->arena, .spill_fd = spill_fd};
    int error = remote_open(&remote, &layer.source);
    if (!error)
        error = snapshot_layer_open(&layer, store);
    return error ? fail(failure, -error, "cannot open %s: %s", source->options.text, strerror(-error)) : 0;
}

static void release_source(struct source *source)
{
    struct snapshot_link *link = source->state;
    close(link->socket_fd);
    link->socket_fd = -1;
}

int snapshot_link_source(struct snapshot_link *link, const char *text, struct source *source, struct failure *failure)
{
    static const struct source_kind kind = {.open = open_store, .release = release_source};
    *source = (struct source){
        .options = {.text = text, .read_only = true},
        .kind = &kind,
        .fd = -1,
        .size_bytes = snapshot_shape(link->snapshot)->size_bytes,
        .identity = strdup(text),
        .state = link,
    };
    return source->identity ? 0 : fail_out_of_memory(failure);
}
