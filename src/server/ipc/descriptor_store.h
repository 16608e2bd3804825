/*
 * Descriptors that a worker leaves with its keeper, so that they outlast it: those of control clients that wait. Each
 * has a key, which is not the start of another's. A successor inherits them through fork, and claims them at its start.
 */
#pragma once

#include "base/base.h"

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
 * In a worker. The descriptor stays the caller's. The keeper's copy keeps a connection open and in its epoll set, so to
 * end one, remove it from its loop, drop it and close it. With a NULL `deposits`, or no keeper, nothing is kept.
 */
void deposits_put(const struct deposits *deposits, const char *key, int fd);
void deposits_drop(const struct deposits *deposits, const char *key);

/*
 * Returns any one descriptor whose key starts with the prefix, now the caller's, or -ENOENT. In a worker that is an
 * inherited one, and the keeper's copy stays until it is dropped. In the keeper, this takes the keeper's copy.
 */
int deposits_claim(struct deposits *deposits, const char *prefix, char key[DEPOSIT_KEY_BYTES]);

/* Whatever it returns, end with deposits_close. */
int deposits_open(struct deposits *deposits, struct failure *failure);
/* In the keeper, when receive_fd is readable and before it forks a worker. */
void deposits_receive(struct deposits *deposits);
/* In a child, at once: with no keeper to read them, later deposits must fail rather than wait. */
void deposits_leave_keeper(struct deposits *deposits);
void deposits_close_unclaimed(struct deposits *deposits);
void deposits_close(struct deposits *deposits);
