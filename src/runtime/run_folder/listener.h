/* Listening sockets, non-blocking. */
#pragma once

#include "base/base.h"
#include "runtime/run_folder/run_folder_inner.h"

#include <netdb.h>
#include <sys/un.h>

struct listener {
    int fd;     /* -1 for none */
    char *path; /* absolute; NULL for TCP */
    dev_t device;
    ino_t inode;
};

/* For its owner alone. Replaces a dead server's socket; refuses a live one, and any other kind of file. */
int listener_open_unix(struct listener *listener, const struct run_folder *folder, const char *path,
                       struct failure *failure);

/* Listens on the first of the addresses that this machine has. `text` is for messages. */
int listener_open_tcp(struct listener *listener, const struct addrinfo *addresses, const char *text,
                      struct failure *failure);

/* Whether only this machine can reach the address. */
bool listener_is_local(const struct sockaddr *address);

/* Removes the socket's file too, unless something else has taken its place. */
void listener_close(struct listener *listener);

/* Returns a connected socket or a negative errno. `flags` are those of socket(2)'s type. */
int listener_connect_unix(const char *path, int flags);
