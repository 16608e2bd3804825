/* The source's end of a link: it passes a wish on to its owner, and answers reads and extent queries from the disk. */
#include "export/snapshot/wire.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum answer_state { ANSWER_FREE, ANSWER_PARKED, ANSWER_READY };

struct answer {
    struct responder *responder;
    enum answer_state state;
    struct packet packet;
    struct iovec data;
    struct extent extent;
    struct disk_request request;
    struct loop_task resume;
};

enum responder_state { AWAITING_WISH, AWAITING_GRANT, ANSWERING, ENDING };

struct responder {
    struct responder_config config;
    enum responder_state state;
    struct loop_watch watch;
    uint32_t events;
    struct loop_task end;
    struct answer answers[LINK_WINDOW];
};

static struct answer *find_answer(struct responder *responder, enum answer_state state)
{
    for (struct answer *answer = responder->answers; answer < responder->answers + LINK_WINDOW; answer++)
        if (answer->state == state)
            return answer;
    return NULL;
}

static void report_end(struct loop_task *task)
{
    struct responder *responder = CONTAINER_OF(task, struct responder, end);
    if (!find_answer(responder, ANSWER_PARKED))
        responder->config.ended(responder->config.context);
}

static void begin_ending(struct responder *responder)
{
    if (responder->state != ENDING)
        loop_remove(responder->config.loop, &responder->watch);
    responder->state = ENDING;
    loop_post(responder->config.loop, &responder->end);
}

/* ---- Sending ---- */

static int send_packet(const struct responder *responder, const struct packet *packet, struct iovec data)
{
    struct iovec parts[] = {{(void *)packet, sizeof *packet}, data};
    const struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)};
    return sendmsg(responder->watch.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

/* Returns false if the socket is full, or the dependant has gone, which the watch then reports. */
static bool send_answer(struct answer *answer)
{
    int error =
        send_packet(answer->responder, &answer->packet, answer->packet.error ? (struct iovec){0} : answer->data);
    if (error && error != -EAGAIN && !answer->packet.error && answer->data.iov_len) {
        answer->packet.error = error;
        error = send_packet(answer->responder, &answer->packet, (struct iovec){0});
    }
    if (error)
        return false;
    free(answer->data.iov_base);
    answer->data = (struct iovec){0};
    answer->state = ANSWER_FREE;
    return true;
}

/* Sends what is ready, and takes more requests only while there is room to answer them. */
static void send_answers(struct responder *responder)
{
    if (responder->state == ENDING) {
        begin_ending(responder);
        return;
    }
    struct answer *answer;
    while ((answer = find_answer(responder, ANSWER_READY)) && send_answer(answer))
        continue;
    uint32_t events = (answer ? EPOLLOUT : 0U) | (find_answer(responder, ANSWER_FREE) ? EPOLLIN : 0U);
    if (events != responder->events && loop_change(responder->config.loop, &responder->watch, events) < 0)
        begin_ending(responder);
    responder->events = events;
}

void responder_grant(struct responder *responder, struct snapshot_grant grant, const int fds[GRANT_FDS])
{
    if (responder->state == ENDING)
        return;
    ASSERT(responder->state == AWAITING_GRANT);
    const struct packet packet = {LINK_MAGIC, PACKET_GRANT, .grant = grant};
    unsigned count = GRANT_FDS - (fds[GRANT_SPILL_FD] < 0);
    if (passing_send(responder->watch.fd, &packet, sizeof packet, MSG_DONTWAIT, fds, count) < 0)
        begin_ending(responder);
    else
        responder->state = ANSWERING;
}

void responder_refuse(struct responder *responder, const struct failure *reason)
{
    (void)send_packet(responder, &(struct packet){.magic = LINK_MAGIC, .type = PACKET_REFUSAL},
                      (struct iovec){(void *)reason->text, strlen(reason->text)});
    begin_ending(responder);
}

void responder_resume(struct responder *responder)
{
    ASSERT(responder->state == AWAITING_WISH);
    responder->state = ANSWERING;
    responder->answers[0].packet = (struct packet){.magic = LINK_MAGIC, .type = PACKET_RESUME};
    responder->answers[0].state = ANSWER_READY;
    send_answers(responder);
}

/* ---- Requests ---- */

static void finish_request(struct loop_task *task)
{
    struct answer *answer = CONTAINER_OF(task, struct answer, resume);
    answer->packet.error = answer->request.error;
    if (answer->packet.type == PACKET_EXTENT) {
        answer->packet.length = answer->extent.length;
        answer->packet.extent_flags = answer->extent.flags;
    }
    answer->state = ANSWER_READY;
    send_answers(answer->responder);
}

static void request_ended(struct disk_request *request)
{
    struct answer *answer = CONTAINER_OF(request, struct answer, request);
    loop_post(answer->responder->config.loop, &answer->resume);
}

static void submit(struct answer *answer, const struct packet *packet)
{
    bool is_read = packet->type == PACKET_READ;
    answer->packet = *packet;
    answer->extent = (struct extent){0};
    answer->state = ANSWER_PARKED;
    answer->request = (struct disk_request){
        .op = is_read ? DISK_READ : DISK_EXTENTS,
        .offset = packet->offset,
        .length = packet->length,
        .segments = &answer->data,
        .extents = &answer->extent,
        .extent_room = 1,
        .done = request_ended,
    };
    if (!packet->length || (is_read && packet->length > LINK_DATA_BYTES))
        answer->request.error = -EINVAL;
    else if (is_read && !(answer->data = (struct iovec){malloc(packet->length), packet->length}).iov_base)
        answer->request.error = -ENOMEM;
    if (answer->request.error || disk_submit(answer->responder->config.disk, &answer->request))
        finish_request(&answer->resume);
}

static void handle(struct responder *responder, struct packet *packet, struct passed_fds *fds)
{
    const struct responder_config *config = &responder->config;
    if (responder->state == AWAITING_WISH && packet->type == PACKET_WISH && !fds->some_lost) {
        responder->state = AWAITING_GRANT;
        packet->wish.name.text[QUOTA_NAME_BYTES - 1] = '\0';
        config->wished(config->context, &packet->wish, passing_take(fds, 0));
    } else if (responder->state == ANSWERING && packet->type == PACKET_SHARE) {
        config->shared(config->context, passing_take(fds, 0));
    } else if (responder->state == ANSWERING && (packet->type == PACKET_READ || packet->type == PACKET_EXTENT)) {
        submit(find_answer(responder, ANSWER_FREE), packet);
    } else {
        begin_ending(responder);
    }
}

static void receive(struct responder *responder)
{
    struct packet packet;
    struct passed_fds fds = {0};
    ssize_t got = passing_receive(responder->watch.fd, &packet, sizeof packet, MSG_DONTWAIT, &fds);
    if (got == sizeof packet && packet.magic == LINK_MAGIC)
        handle(responder, &packet, &fds);
    else if (got > 0)
        responder_refuse(responder, &(struct failure){"the disk's server is another version of Weir"});
    else if (got != -EAGAIN)
        begin_ending(responder);
    passing_close(&fds);
}

static void socket_ready(struct loop_watch *watch, uint32_t events)
{
    struct responder *responder = CONTAINER_OF(watch, struct responder, watch);
    if (events & (EPOLLHUP | EPOLLERR))
        begin_ending(responder);
    else if (events & EPOLLOUT)
        send_answers(responder);
    if (events & EPOLLIN && responder->state != ENDING && find_answer(responder, ANSWER_FREE))
        receive(responder);
    if (responder->state != ENDING)
        send_answers(responder);
}

/* ---- The responder ---- */

int responder_create(const struct responder_config *config, struct responder **result)
{
    struct responder *responder = calloc(1, sizeof *responder);
    if (!responder)
        return -ENOMEM;
    responder->config = *config;
    responder->watch = (struct loop_watch){.ready = socket_ready, .fd = config->socket_fd};
    responder->events = EPOLLIN;
    responder->end.run = report_end;
    for (struct answer *answer = responder->answers; answer < responder->answers + LINK_WINDOW; answer++) {
        answer->responder = responder;
        answer->resume.run = finish_request;
    }
    int error = loop_add(config->loop, &responder->watch, responder->events);
    if (error)
        free(responder);
    else
        *result = responder;
    return error;
}

void responder_destroy(struct responder *responder)
{
    if (!responder)
        return;
    struct loop *loop = responder->config.loop;
    if (responder->state != ENDING)
        loop_remove(loop, &responder->watch);
    loop_cancel(loop, &responder->end);
    for (struct answer *answer = responder->answers; answer < responder->answers + LINK_WINDOW; answer++) {
        loop_cancel(loop, &answer->resume);
        free(answer->data.iov_base);
    }
    free(responder);
}

bool responder_is_abandoned(const struct responder *responder)
{
    return responder->state == ENDING || poll(&(struct pollfd){.fd = responder->watch.fd}, 1, 0) > 0;
}
