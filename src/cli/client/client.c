/* Sends requests to a disk's control socket, and sends them again if its worker dies before it replies. */
#include "cli/client/internal.h"

#include "server/control/control.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* A live server answers in microseconds; this allows for one that is starting, or swapped out. */
enum { ANSWER_TIMEOUT_MS = 10000 };

static int refuse_not_running(const struct run_folder *folder, const char *target, struct failure *failure)
{
    json_t *status = down_find(folder, target);
    int error = status ? down_refuse(status, failure) : attached_refuse_unknown(target, failure);
    json_decref(status);
    return error;
}

/* On success, the caller closes client->watch_fd. After -ENOENT, client->folder is still set. */
static int watch_disk(struct client *client, const char *target, struct failure *failure)
{
    int error = run_folder_find(&client->folder, false, failure);
    if (error)
        return error;
    struct attached found;
    bool is_place = strchr(target, '/') && attached_find_by_path(&client->folder, target, &found) && !found.abandoned;
    const char *name = is_place ? found.record.name.text : target;
    (void)snprintf(client->name.text, sizeof client->name.text, "%s", name);
    client->timeout_ms = ANSWER_TIMEOUT_MS;
    client->watch_fd = name_watch(&client->folder, name);
    if (client->watch_fd == -ENOENT)
        return refuse_not_running(&client->folder, target, failure);
    if (client->watch_fd < 0)
        return fail(failure, EIO, "cannot look for the disk \"%s\": %s", name, strerror(-client->watch_fd));
    return 0;
}

int client_open(const char *target, struct client **client, struct failure *failure)
{
    *client = malloc(sizeof **client);
    if (!*client)
        return fail_out_of_memory(failure);
    int error = watch_disk(*client, target, failure);
    if (error) {
        free(*client);
        *client = NULL;
    }
    return error;
}

void client_close(struct client *client)
{
    close(client->watch_fd);
    free(client);
}

const char *client_name(const struct client *client)
{
    return client->name.text;
}

bool client_find_device(const struct client *client, struct attached *found)
{
    return attached_find_device_of(&client->folder, client->name.text, found);
}

/* Returns the connection. A negative `passed_fd` is not sent. */
static int send_request(const struct client *client, const json_t *request, int passed_fd, struct failure *failure)
{
    char *line = json_dumps(request, JSON_COMPACT);
    if (!line)
        return fail_out_of_memory(failure);
    size_t length = strlen(line) + 1;
    line[length - 1] = '\n';

    int fd =
        listener_connect_unix(run_folder_path(&client->folder, client->name.text, CONTROL_SUFFIX).text, SOCK_NONBLOCK);
    ssize_t sent = fd < 0 ? 0 : passing_send(fd, line, length, 0, &passed_fd, passed_fd >= 0);
    if (sent < 0) {
        close(fd);
        fd = (int)sent;
    }
    free(line);
    if (fd < 0)
        return fail(failure, fd == -EPIPE ? ECONNRESET : EIO,
                    "cannot reach the disk \"%s\": %s; it may be starting or stopping", client->name.text,
                    strerror(-fd));
    return fd;
}

static bool becomes_readable(int fd, int timeout_ms)
{
    struct pollfd watch = {.fd = fd, .events = POLLIN};
    return TEMP_FAILURE_RETRY(poll(&watch, 1, timeout_ms)) != 0;
}

static size_t read_some(void *buffer, size_t room, void *context)
{
    int fd = *(int *)context;
    return becomes_readable(fd, ANSWER_TIMEOUT_MS) ? (size_t)read(fd, buffer, room) : (size_t)-1;
}

/*
 * Takes a request back, so that the server will not act on it later: see server/control/control.h. Returns false if it
 * is too late, because the reply has just arrived.
 */
static bool withdraw_request(int fd)
{
    char first;
    shutdown(fd, SHUT_RDWR);
    return recv(fd, &first, 1, MSG_PEEK) != 1;
}

/* It closes the connection, whatever it returns. */
static int receive_reply(const struct client *client, int fd, json_t **reply, struct failure *failure)
{
    bool answers = becomes_readable(fd, client->timeout_ms) || !withdraw_request(fd);
    *reply = answers ? json_load_callback(read_some, &fd, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    bool hung_up = answers && becomes_readable(fd, 0);
    close(fd);
    if (!*reply && hung_up)
        return fail(failure, ECONNRESET, "the disk \"%s\" went away without answering; see its server's messages",
                    client->name.text);
    if (!*reply)
        return fail(failure, ETIMEDOUT, "the disk \"%s\" does not answer; its server may be starting, or suspended",
                    client->name.text);
    if (!json_object_get(*reply, "error"))
        return 0;
    int error = fail(failure, EIO, "%s", report_text(*reply, "error"));
    json_decref(*reply);
    *reply = NULL;
    return error;
}

typedef int exchange(const struct client *client, const json_t *request, json_t **reply, struct failure *failure);

static int ask_once(const struct client *client, const json_t *request, json_t **reply, struct failure *failure)
{
    int fd = send_request(client, request, -1, failure);
    return fd < 0 ? fd : receive_reply(client, fd, reply, failure);
}

/* It releases the request. */
static int ask_with_retries(const struct client *client, exchange *once, json_t *request, json_t **reply,
                            struct failure *failure)
{
    *reply = NULL;
    int error = -ECONNRESET;
    for (int attempt = 0; attempt < MAX_ATTEMPTS && error == -ECONNRESET; attempt++)
        error = once(client, request, reply, failure);
    json_decref(request);
    return error;
}

int client_ask(const struct client *client, json_t *request, json_t **reply, struct failure *failure)
{
    return ask_with_retries(client, ask_once, request, reply, failure);
}

int client_pass(const struct client *client, const char *command, int passed_fd, struct failure *failure)
{
    json_t *request = json_pack("{ss}", "command", command), *reply = NULL;
    int fd = send_request(client, request, passed_fd, failure);
    int error = fd < 0 ? fd : receive_reply(client, fd, &reply, failure);
    json_decref(request);
    json_decref(reply);
    return error;
}

int client_status(const struct client *client, json_t **status, struct failure *failure)
{
    return client_ask(client, json_pack("{ss}", "command", "status"), status, failure);
}

int client_status_of(const char *target, json_t **status, struct failure *failure)
{
    struct client client;
    int error = watch_disk(&client, target, failure);
    if (error == -ENOENT && (*status = down_find(&client.folder, target)))
        return 0;
    if (error)
        return error;
    error = client_status(&client, status, failure);
    close(client.watch_fd);
    return error;
}

int client_name_of(const char *target, char *name, size_t name_bytes, struct failure *failure)
{
    struct client client;
    int error = watch_disk(&client, target, failure);
    json_t *down = error == -ENOENT ? down_find(&client.folder, target) : NULL;
    if (error && !down)
        return error;
    (void)snprintf(name, name_bytes, "%s", down ? report_text(down, "name") : client.name.text);
    if (down)
        json_decref(down);
    else
        close(client.watch_fd);
    return 0;
}

void client_show_progress(const struct client *client, struct progress *progress)
{
    json_t *status;
    struct failure ignored;
    if (progress_is_wanted() && client_status(client, &status, &ignored) == 0) {
        bool is_timed = json_is_number(json_object_get(status, "sync_seconds"));
        const struct progress_left left = {
            .data_bytes = report_count(status, "dirty_bytes") + report_count(status, "undrained_bytes"),
            .zeroing_bytes = report_count(status, "zeroing_bytes"),
            .sync_ns = is_timed ? (uint64_t)(report_seconds(status, "sync_seconds") * (double)SECOND_NS) : NEVER_NS,
        };
        if (report_has_answered(status))
            progress_draw(progress, &left);
        json_decref(status);
    }
}

static int await_once(const struct client *client, const json_t *request, json_t **reply, struct failure *failure)
{
    int fd = send_request(client, request, -1, failure);
    if (fd < 0)
        return fd;
    struct progress progress = {0};
    while (!becomes_readable(fd, PROGRESS_INTERVAL_NS / MILLISECOND_NS))
        client_show_progress(client, &progress);
    progress_erase(&progress);
    return receive_reply(client, fd, reply, failure);
}

int client_await_request(const struct client *client, json_t *request, json_t **reply, struct failure *failure)
{
    return ask_with_retries(client, await_once, request, reply, failure);
}

int client_await_reply(const struct client *client, const char *command, json_t **reply, struct failure *failure)
{
    return client_await_request(client, json_pack("{ss}", "command", command), reply, failure);
}

int client_await(const struct client *client, const char *command, struct failure *failure)
{
    json_t *reply;
    int error = client_await_reply(client, command, &reply, failure);
    json_decref(reply);
    return error;
}

int client_await_release(const struct client *client, struct failure *failure)
{
    int error = name_await_release(client->watch_fd);
    return error ? fail(failure, EIO, "cannot wait for \"%s\" to end: %s", client->name.text, strerror(-error)) : 0;
}

/* Returns NULL for a disk that has just stopped. */
static json_t *survey_one(const char *name, int timeout_ms)
{
    struct client client;
    struct failure ignored;
    json_t *status;
    if (watch_disk(&client, name, &ignored) < 0)
        return NULL;
    client.timeout_ms = timeout_ms;
    if (client_status(&client, &status, &ignored) < 0)
        status = json_pack("{ss ss}", "name", name, "state", "unreachable");
    close(client.watch_fd);
    return status;
}

int client_survey_within(int timeout_ms, json_t **statuses, struct failure *failure)
{
    struct run_folder folder;
    struct disk_name *names;
    int error = run_folder_find(&folder, false, failure);
    if (error)
        return error;
    int count = run_folder_list(&folder, &names, failure);
    if (count < 0)
        return count;
    *statuses = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(*statuses, survey_one(names[i].text, timeout_ms));
    free(names);
    down_append(&folder, *statuses);
    return *statuses ? 0 : fail_out_of_memory(failure);
}

int client_survey(json_t **statuses, struct failure *failure)
{
    return client_survey_within(ANSWER_TIMEOUT_MS, statuses, failure);
}
