/*
 * Descriptors that a worker leaves with its keeper, so that they outlast it: connections and guest memory.
 * Each has a key, such as "vhost/0/socket". A successor inherits them through fork, and claims them while it opens.
 */
#pragma once

#include "base/failure.h"

enum { DEPOSIT_KEY_BYTES = 80, DEPOSITS_MAX = 16384 };

struct deposit {
    char key[DEPOSIT_KEY_BYTES];
    int fd;
};

struct deposits {
    int send_fd, receive_fd;
    struct deposit *items;
    unsigned count;
};

/*
 * From any thread of a worker or an errand. The descriptor stays the caller's; the keeper gets a copy, which replaces
 * any other of that key. Once this has returned 0, a successor will have it. The copy keeps a connection open and in
 * its epoll set, so to end one, remove it from its loop, drop it and close it. A NULL `deposits` keeps nothing.
 */
int deposits_put(const struct deposits *deposits, const char *key, int fd);
void deposits_drop(const struct deposits *deposits, const char *key);

/*
 * While a worker opens, or in an errand. Returns an inherited descriptor, now the caller's, or -ENOENT. The keeper's
 * copy stays until it is dropped. In the keeper, this takes the keeper's copy.
 */
int deposits_claim(struct deposits *deposits, const char *key);

/* The same for any one whose key starts with the prefix; call it until it fails. */
int deposits_claim_next(struct deposits *deposits, const char *prefix, char key[DEPOSIT_KEY_BYTES]);

/* The rest is for the server. Whatever deposits_open returns, end with deposits_close. */
int deposits_open(struct deposits *deposits, struct failure *failure);
/* In the keeper, when receive_fd is readable and before each fork. */
void deposits_receive(struct deposits *deposits);
/* In a child, at once: with no keeper to read them, later deposits must fail rather than wait. */
void deposits_leave_keeper(struct deposits *deposits);
void deposits_close_unclaimed(struct deposits *deposits);
void deposits_close(struct deposits *deposits);
