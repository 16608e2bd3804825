#include "engine/deposits.h"

#include <errno.h>
#include <stdalign.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* A message is a key. With a descriptor it is a deposit, and without one a drop. */
struct envelope {
    struct msghdr header;
    struct iovec segment;
    char key[DEPOSIT_KEY_BYTES];
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void prepare(struct envelope *envelope, bool with_descriptor)
{
    *envelope = (struct envelope){
        .header = {.msg_iov = &envelope->segment, .msg_iovlen = 1},
        .segment = {envelope->key, sizeof envelope->key},
    };
    if (with_descriptor) {
        envelope->header.msg_control = envelope->control;
        envelope->header.msg_controllen = sizeof envelope->control;
    }
}

int deposits_put(const struct deposits *deposits, const char *key, int fd)
{
    if (!deposits)
        return 0;
    if (strlen(key) >= DEPOSIT_KEY_BYTES)
        return -ENAMETOOLONG;
    struct envelope envelope;
    prepare(&envelope, fd >= 0);
    memcpy(envelope.key, key, strlen(key));
    struct cmsghdr *rights = CMSG_FIRSTHDR(&envelope.header);
    if (rights) {
        *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }
    if (TEMP_FAILURE_RETRY(sendmsg(deposits->send_fd, &envelope.header, MSG_NOSIGNAL)) >= 0)
        return 0;
    return errno == EPIPE || errno == ECONNRESET ? 0 : -errno; /* with no keeper there will be no successor */
}

void deposits_drop(const struct deposits *deposits, const char *key)
{
    (void)deposits_put(deposits, key, -1);
}

static int claim_matching(struct deposits *deposits, const char *start, size_t length, char key[DEPOSIT_KEY_BYTES])
{
    for (unsigned i = 0; deposits && i < deposits->count; i++) {
        struct deposit found = deposits->items[i];
        if (strncmp(found.key, start, length) == 0) {
            deposits->items[i] = deposits->items[--deposits->count];
            memcpy(key, found.key, sizeof found.key);
            return found.fd;
        }
    }
    return -ENOENT;
}

int deposits_claim(struct deposits *deposits, const char *key)
{
    char same[DEPOSIT_KEY_BYTES];
    return claim_matching(deposits, key, sizeof same, same);
}

int deposits_claim_next(struct deposits *deposits, const char *prefix, char key[DEPOSIT_KEY_BYTES])
{
    return claim_matching(deposits, prefix, strlen(prefix), key);
}

int deposits_open(struct deposits *deposits, struct failure *failure)
{
    *deposits = (struct deposits){-1, -1, .items = calloc(DEPOSITS_MAX, sizeof *deposits->items)};
    if (!deposits->items)
        return fail_out_of_memory(failure);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail(failure, errno, "cannot make a socket pair: %s", strerror(errno));
    deposits->send_fd = ends[0];
    deposits->receive_fd = ends[1];
    return 0;
}

void deposits_receive(struct deposits *deposits)
{
    for (;;) {
        struct envelope envelope;
        prepare(&envelope, true);
        if (recvmsg(deposits->receive_fd, &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) <= 0)
            return;
        int replaced = deposits_claim(deposits, envelope.key);
        if (replaced >= 0)
            close(replaced);
        const struct cmsghdr *rights = CMSG_FIRSTHDR(&envelope.header);
        if (!rights)
            continue;
        struct deposit deposit;
        memcpy(deposit.key, envelope.key, sizeof deposit.key);
        memcpy(&deposit.fd, CMSG_DATA(rights), sizeof deposit.fd);
        if (deposits->count < DEPOSITS_MAX)
            deposits->items[deposits->count++] = deposit;
        else
            close(deposit.fd);
    }
}

void deposits_leave_keeper(struct deposits *deposits)
{
    if (deposits->receive_fd >= 0)
        close(deposits->receive_fd);
    deposits->receive_fd = -1;
}

void deposits_close_unclaimed(struct deposits *deposits)
{
    while (deposits->count > 0)
        close(deposits->items[--deposits->count].fd);
}

void deposits_close(struct deposits *deposits)
{
    deposits_close_unclaimed(deposits);
    deposits_leave_keeper(deposits);
    if (deposits->send_fd >= 0)
        close(deposits->send_fd);
    free(deposits->items);
}
