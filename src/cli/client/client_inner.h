/* Asking a running disk through its control socket. Replies are the caller's to release. */
#pragma once

#include "base/base.h"
#include "cli/arguments/arguments.h"
#include "runtime/run_folder/run_folder.h"

#include <jansson.h>

struct client {
    struct run_folder folder;
    struct disk_name name;
    int watch_fd;
    int timeout_ms; /* for an answer that should come at once */
};

/*
 * The target is a name, or with a slash in it a mount point or a device. Returns -ENOENT if no such disk is running.
 * On success, end with client_close.
 */
int client_open(struct client *client, const char *target, struct failure *failure);
void client_close(struct client *client);

/* The whole of a command that takes one disk and no options. */
typedef int client_action(const struct client *client, struct failure *failure);
int client_run(const struct command *command, int argc, char **argv, client_action *act, struct failure *failure);

/* For requests that are answered at once; it gives up on a server that does not. Takes the request. */
int client_ask(const struct client *client, json_t *request, json_t **reply, struct failure *failure);
int client_status(const struct client *client, json_t **status, struct failure *failure);
/* Also of a disk that is down: see down.h. */
int client_status_of(const char *target, json_t **status, struct failure *failure);

/* For a command that waits until the disk is durable, however long that takes. Shows progress on a terminal. */
int client_await(const struct client *client, const char *command, struct failure *failure);
int client_await_reply(const struct client *client, const char *command, json_t **reply, struct failure *failure);
void client_show_progress(const struct client *client, struct progress *progress);

/* Waits until the server has let go of its name, and so of its stores and sockets. */
int client_await_release(const struct client *client, struct failure *failure);

/*
 * An array with the status of every running disk, and then of those that are down. One that does not answer has only
 * `name` and `state`.
 */
int client_survey(json_t **statuses, struct failure *failure);
int client_survey_within(int timeout_ms, json_t **statuses, struct failure *failure);
