/* The connections of a control socket: reading a request, letting it wait, and sending the reply. */
#include "server/control/control.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_CLIENTS = 64, MAX_REQUEST_BYTES = 1024 };

enum client_state { CLIENT_FREE, CLIENT_READING, CLIENT_WAITING, CLIENT_REPLYING };

struct control_client {
    struct control *control;
    struct loop_watch watch;
    enum client_state state;
    uint64_t arrival; /* its place in the order of connections, from 1 */

    char request[MAX_REQUEST_BYTES];
    size_t request_bytes;
    struct passed_fds fds; /* that came with the request */

    enum control_wait wait;
    void (*wait_ended)(void *context);
    void *wait_context;
    bool is_stored;                /* the keeper has a copy of the connection */
    struct descriptor_label label; /* of that copy; its purpose is an enum control_wait */

    char *reply;
    size_t reply_bytes, sent_bytes;
};

struct control {
    struct control_options options;
    struct acceptor acceptor;
    uint64_t arrival_count;
    struct control_client clients[MAX_CLIENTS];
};

static void drop_keepers_copy(const struct control *control, struct descriptor_label label)
{
    if (control->options.channel)
        channel_send(control->options.channel,
                     &(struct message){.type = MESSAGE_DROP_DESCRIPTOR, .disk = control->options.disk, .label = label});
}

static void end_wait(struct control_client *client)
{
    if (client->wait_ended)
        client->wait_ended(client->wait_context);
    client->wait_ended = NULL;
}

static void hang_up(struct control_client *client)
{
    if (client->state == CLIENT_FREE)
        return;
    end_wait(client);
    loop_remove(client->control->options.loop, &client->watch);
    if (client->is_stored)
        drop_keepers_copy(client->control, client->label);
    close(client->watch.fd);
    passing_close(&client->fds);
    free(client->reply);
    *client = (struct control_client){.state = CLIENT_FREE};
}

/* ---- Replying ---- */

/* Returns whether any of the reply was sent. */
static bool send_reply(struct control_client *client)
{
    ssize_t sent = send(client->watch.fd, client->reply + client->sent_bytes, client->reply_bytes - client->sent_bytes,
                        MSG_NOSIGNAL);
    bool broken = sent < 0 && errno != EAGAIN;
    client->sent_bytes += (size_t)MAX(sent, 0);
    if (broken || client->sent_bytes == client->reply_bytes ||
        loop_change(client->control->options.loop, &client->watch, EPOLLOUT) < 0)
        hang_up(client);
    return sent > 0;
}

bool control_reply(struct control_client *client, json_t *reply)
{
    ASSERT(client->state == CLIENT_READING || client->state == CLIENT_WAITING);
    end_wait(client);
    client->state = CLIENT_REPLYING;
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

json_t *json_text(const char *bytes)
{
    json_t *text = json_string(bytes);
    if (text)
        return text;

    char *escaped = calloc(strlen(bytes) + 1, sizeof "\\xNN");
    if (!escaped)
        return NULL;
    char *end = escaped;
    for (const unsigned char *byte = (const unsigned char *)bytes; *byte; byte++)
        end += snprintf(end, sizeof "\\xNN", *byte < 0x80 ? "%c" : "\\x%02x", *byte);
    text = json_string(escaped);
    free(escaped);
    return text;
}

json_t *control_error(const char *text)
{
    return json_pack("{so}", "error", json_text(text));
}

void control_refuse(struct control_client *client, const char *text)
{
    control_reply(client, control_error(text));
}

/* ---- Replying later ---- */

static bool is_waiting(const struct control_client *client)
{
    return client->state == CLIENT_WAITING;
}

static void leave_copy_with_keeper(struct control_client *client)
{
    const struct control_options *options = &client->control->options;
    if (client->is_stored || !options->channel || client->wait == CONTROL_AWAITING_CHANGE)
        return;
    client->is_stored = true;
    client->label = (struct descriptor_label){.serial = clock_now_ns(), .purpose = client->wait};
    const struct message message = {
        .type = MESSAGE_KEEP_DESCRIPTOR,
        .disk = options->disk,
        .label = client->label,
        .fds = {.all = {client->watch.fd}, .count = 1},
    };
    channel_send(options->channel, &message);
}

bool control_park(struct control_client *client, enum control_wait wait)
{
    ASSERT(client->state == CLIENT_READING);
    unsigned waiting_count = 0;
    for (unsigned i = 0; i < MAX_CLIENTS; i++)
        waiting_count += is_waiting(&client->control->clients[i]);
    /* With no events asked for, epoll still reports a client that has gone. */
    if (waiting_count >= MAX_CLIENTS / 2 || loop_change(client->control->options.loop, &client->watch, 0) < 0) {
        control_refuse(client, "too many commands are already waiting for this disk; try again when one has ended");
        return false;
    }
    client->state = CLIENT_WAITING;
    client->wait = wait;
    leave_copy_with_keeper(client);
    return true;
}

void control_on_wait_end(struct control_client *client, void (*ended)(void *context), void *context)
{
    ASSERT(is_waiting(client) && !client->wait_ended);
    client->wait_ended = ended;
    client->wait_context = context;
}

void control_reply_to_all(struct control *control, enum control_wait wait, json_t *reply)
{
    for (struct control_client *client = control->clients; client < control->clients + MAX_CLIENTS; client++)
        if (is_waiting(client) && client->wait == wait)
            control_reply(client, json_incref(reply));
}

/* ---- Reading requests ---- */

int control_take_descriptor(struct control_client *client)
{
    return passing_take(&client->fds, 0);
}

/* A client that has only shut down its sending side still waits for the reply, and does not show POLLHUP. */
static void handle_unless_gone(struct control_client *client, json_t *request)
{
    const struct control_options *options = &client->control->options;
    struct pollfd connection = {.fd = client->watch.fd};
    if (poll(&connection, 1, 0) > 0)
        hang_up(client);
    else
        options->handle(options->context, client, request);
}

static void read_request(struct control_client *client)
{
    ssize_t got = passing_receive(client->watch.fd, client->request + client->request_bytes,
                                  sizeof client->request - client->request_bytes, 0, &client->fds);
    if (got <= 0) {
        if (got != -EAGAIN)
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
    if (client->state == CLIENT_READING)
        read_request(client);
    else if (client->state == CLIENT_REPLYING)
        send_reply(client);
    else
        hang_up(client);
}

/* ---- Taking clients on ---- */

/* Frees the slot of the oldest client that is not waiting. A free slot has arrival 0, so it counts as the oldest. */
static struct control_client *make_room(struct control *control)
{
    struct control_client *oldest = control->clients;
    for (struct control_client *client = oldest; client < control->clients + MAX_CLIENTS; client++)
        if (!is_waiting(client) && (is_waiting(oldest) || client->arrival < oldest->arrival))
            oldest = client;
    ASSERT(!is_waiting(oldest));
    hang_up(oldest);
    return oldest;
}

/* Takes the connection. Returns NULL if it had to close it. */
static struct control_client *admit(struct control *control, int fd)
{
    struct control_client *client = make_room(control);
    client->control = control;
    client->watch = (struct loop_watch){.ready = client_ready, .fd = fd};
    if (loop_add(control->options.loop, &client->watch, EPOLLIN) < 0) {
        close(fd);
        return NULL;
    }
    client->state = CLIENT_READING;
    client->arrival = ++control->arrival_count;
    return client;
}

static void accept_client(struct acceptor *acceptor, int fd)
{
    admit(CONTAINER_OF(acceptor, struct control, acceptor), fd);
}

/* For a new worker the restart is over, so whoever waited for that gets the status, which says so. */
static const char *command_to_repeat(struct descriptor_label label)
{
    if (label.purpose == CONTROL_AWAITING_SYNC)
        return "sync";
    if (label.purpose == CONTROL_AWAITING_RESET)
        return "reset";
    return label.purpose == CONTROL_AWAITING_STOP ? "stop" : "status";
}

void control_inherit(struct control *control, struct descriptor_store *descriptors)
{
    struct descriptor_label label;
    for (int fd; (fd = descriptor_store_claim(descriptors, control->options.disk, &label)) >= 0;) {
        struct control_client *client = admit(control, fd);
        if (!client) {
            drop_keepers_copy(control, label);
            continue;
        }
        client->is_stored = true;
        client->label = label;
        json_t *request = json_pack("{ss}", "command", command_to_repeat(label));
        handle_unless_gone(client, request);
        json_decref(request);
    }
}

int control_open(const struct control_options *options, struct control **result)
{
    *result = NULL;
    struct control *control = calloc(1, sizeof *control);
    if (!control)
        return -ENOMEM;
    control->options = *options;
    control->acceptor.admit = accept_client;
    int error = acceptor_open(&control->acceptor, options->loop, options->listening_fd);
    if (error)
        control_close(control);
    else
        *result = control;
    return error;
}

void control_close(struct control *control)
{
    if (!control)
        return;
    for (unsigned i = 0; i < MAX_CLIENTS; i++)
        hang_up(&control->clients[i]);
    acceptor_close(&control->acceptor);
    free(control);
}

/* ---- Finding the keeper, from outside ---- */

pid_t control_find_keeper(const struct run_folder *folder, const char *name)
{
    int fd = listener_connect_unix(run_folder_path(folder, name, CONTROL_SUFFIX).text, SOCK_NONBLOCK);
    if (fd < 0)
        return 0;
    pid_t keeper = socket_peer_pid(fd);
    close(fd);
    return keeper;
}

/* ---- Upgrades ---- */

bool upgrade_is_requested(const struct upgrades *upgrades, const json_t *request)
{
    const json_t *known = json_object_get(request, "upgrades");
    return !known || json_integer_value(known) == upgrades->try_count;
}

json_t *upgrade_describe(const struct upgrades *upgrades)
{
    const char *trouble = upgrades->trouble.text;
    return json_pack("{si so}", "upgrades", (int)upgrades->try_count, "upgrade_trouble",
                     *trouble ? json_text(trouble) : json_null());
}
