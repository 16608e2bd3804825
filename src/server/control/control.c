#include "server/control/control_inner.h"

#include "base/base.h"
#include "server/control/json_text.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

/* Of the deposits of one control socket, whose descriptor has the same number in every worker. */
#define KEY_PREFIX "control/%d/"

static bool is_waiting(const struct control_client *client)
{
    return client->state == CONTROL_AWAITING_SYNC || client->state == CONTROL_AWAITING_STOP ||
           client->state == CONTROL_AWAITING_RESTART;
}

static void hang_up(struct control_client *client)
{
    if (client->state == CONTROL_FREE)
        return;
    if (client->state == CONTROL_AWAITING_SYNC)
        syncer_cancel(&client->sync);
    loop_remove(client->control->loop, &client->watch);
    if (client->deposit_key[0])
        deposits_drop(client->control->deposits, client->deposit_key);
    close(client->watch.fd);
    free(client->reply);
    *client = (struct control_client){.state = CONTROL_FREE};
}

/* Returns whether any of it was sent. */
static bool send_reply(struct control_client *client)
{
    ssize_t sent = send(client->watch.fd, client->reply + client->sent_bytes, client->reply_bytes - client->sent_bytes,
                        MSG_NOSIGNAL);
    bool broken = sent < 0 && errno != EAGAIN;
    client->sent_bytes += (size_t)MAX(sent, 0);
    if (broken || client->sent_bytes == client->reply_bytes ||
        loop_change(client->control->loop, &client->watch, EPOLLOUT) < 0)
        hang_up(client);
    return sent > 0;
}

bool control_reply(struct control_client *client, json_t *reply)
{
    client->state = CONTROL_REPLYING;
    client->reply = json_dumps(reply, JSON_COMPACT);
    json_decref(reply);
    if (!client->reply) {
        hang_up(client);
        return false;
    }
    client->reply_bytes = strlen(client->reply) + 1;
    client->reply[client->reply_bytes - 1] = '\n';
    return send_reply(client);
}

json_t *control_error(const char *text)
{
    return json_pack("{so}", "error", json_text(text));
}

void control_refuse(struct control_client *client, const char *text)
{
    control_reply(client, control_error(text));
}

void control_reply_to_all(struct control *control, enum control_state state, json_t *reply)
{
    for (unsigned i = 0; i < CONTROL_MAX_CLIENTS; i++) {
        struct control_client *client = &control->clients[i];
        if (client->state != state)
            continue;
        if (state == CONTROL_AWAITING_SYNC)
            syncer_cancel(&client->sync);
        control_reply(client, json_incref(reply));
    }
}

/* The key ends with the command for a successor to answer. For it, a restart is over, and its status says so. */
static void deposit(struct control_client *client)
{
    static const char *const commands[] = {
        [CONTROL_AWAITING_SYNC] = "sync", [CONTROL_AWAITING_STOP] = "stop", [CONTROL_AWAITING_RESTART] = "status"};
    if (client->deposit_key[0])
        return;
    (void)snprintf(client->deposit_key, sizeof client->deposit_key, KEY_PREFIX "%" PRIu64 "/%s",
                   client->control->acceptor.watch.fd, clock_now_ns(), commands[client->state]);
    deposits_put(client->control->deposits, client->deposit_key, client->watch.fd);
}

bool control_park(struct control_client *client, enum control_state state)
{
    unsigned waiting = 0;
    for (unsigned i = 0; i < CONTROL_MAX_CLIENTS; i++)
        waiting += is_waiting(&client->control->clients[i]);
    /* With no events asked for, epoll still reports a client that has gone. */
    if (waiting >= CONTROL_MAX_CLIENTS / 2 || loop_change(client->control->loop, &client->watch, 0) < 0) {
        control_refuse(client, "too many commands are already waiting for this disk; try again when one has ended");
        return false;
    }
    client->state = state;
    deposit(client);
    return true;
}

/* A client that has only shut down its sending side still waits for the reply, and does not show POLLHUP. */
static void handle_unless_gone(struct control_client *client, json_t *request)
{
    struct pollfd connection = {.fd = client->watch.fd};
    if (poll(&connection, 1, 0) > 0)
        hang_up(client);
    else
        client->control->handle(client, request);
}

static void read_request(struct control_client *client)
{
    ssize_t got = recv(client->watch.fd, client->request + client->request_bytes,
                       sizeof client->request - client->request_bytes, 0);
    if (got <= 0) {
        if (got == 0 || errno != EAGAIN)
            hang_up(client);
        return;
    }
    client->request_bytes += (size_t)got;
    const char *end = memchr(client->request, '\n', client->request_bytes);
    if (!end) {
        if (client->request_bytes == sizeof client->request)
            control_refuse(client, "the request is too long");
        return;
    }
    json_t *request = json_loadb(client->request, (size_t)(end - client->request), 0, NULL);
    if (json_is_object(request))
        handle_unless_gone(client, request);
    else
        control_refuse(client, "the request is not a JSON object");
    json_decref(request);
}

static void client_ready(struct loop_watch *watch, uint32_t events)
{
    (void)events;
    struct control_client *client = CONTAINER_OF(watch, struct control_client, watch);
    if (client->state == CONTROL_READING)
        read_request(client);
    else if (client->state == CONTROL_REPLYING)
        send_reply(client);
    else
        hang_up(client);
}

/* A free place has arrival 0, so it is the oldest of all. */
static struct control_client *make_room(struct control *control)
{
    struct control_client *oldest = control->clients;
    for (struct control_client *client = oldest; client < control->clients + CONTROL_MAX_CLIENTS; client++)
        if (!is_waiting(client) && (is_waiting(oldest) || client->arrival < oldest->arrival))
            oldest = client;
    hang_up(oldest);
    return oldest;
}

/* Takes the connection. Returns NULL if it had to close it. */
static struct control_client *admit(struct control *control, int fd)
{
    struct control_client *client = make_room(control);
    client->control = control;
    client->watch = (struct loop_watch){.ready = client_ready, .fd = fd};
    if (loop_add(control->loop, &client->watch, EPOLLIN) < 0) {
        close(fd);
        return NULL;
    }
    client->state = CONTROL_READING;
    client->arrival = ++control->arrivals;
    return client;
}

static void accept_client(struct acceptor *acceptor, int fd)
{
    admit(CONTAINER_OF(acceptor, struct control, acceptor), fd);
}

void control_inherit(struct control *control, struct deposits *deposits)
{
    char prefix[DEPOSIT_KEY_BYTES];
    char key[DEPOSIT_KEY_BYTES];
    (void)snprintf(prefix, sizeof prefix, KEY_PREFIX, control->acceptor.watch.fd);
    for (int fd; (fd = deposits_claim(deposits, prefix, key)) >= 0;) {
        struct control_client *client = admit(control, fd);
        if (!client) {
            deposits_drop(control->deposits, key);
            continue;
        }
        memcpy(client->deposit_key, key, sizeof key);
        json_t *request = json_pack("{ss}", "command", strrchr(key, '/') + 1);
        handle_unless_gone(client, request);
        json_decref(request);
    }
}

void control_disinherit(int listening_fd, struct deposits *deposits)
{
    char prefix[DEPOSIT_KEY_BYTES];
    char key[DEPOSIT_KEY_BYTES];
    (void)snprintf(prefix, sizeof prefix, KEY_PREFIX, listening_fd);
    for (int fd; (fd = deposits_claim(deposits, prefix, key)) >= 0;)
        close(fd);
}

int control_open(struct control *control, int listening_fd)
{
    control->acceptor.admit = accept_client;
    return acceptor_open(&control->acceptor, control->loop, listening_fd);
}

void control_close(struct control *control)
{
    for (unsigned i = 0; i < CONTROL_MAX_CLIENTS; i++)
        hang_up(&control->clients[i]);
    acceptor_close(&control->acceptor);
}
