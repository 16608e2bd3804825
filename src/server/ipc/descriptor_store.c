#include "server/ipc/descriptor_store.h"

#include "base/base.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* A message is a key, with its end. With a descriptor it is a deposit, and without one a drop. */
void deposits_put(const struct deposits *deposits, const char *key, int fd)
{
    if (deposits)
        (void)passing_send(deposits->send_fd, key, strlen(key) + 1, 0, &fd, fd >= 0);
}

void deposits_drop(const struct deposits *deposits, const char *key)
{
    deposits_put(deposits, key, -1);
}

int deposits_claim(struct deposits *deposits, const char *prefix, char key[DEPOSIT_KEY_BYTES])
{
    for (unsigned i = 0; i < deposits->count; i++) {
        struct deposit found = deposits->items[i];
        if (strncmp(found.key, prefix, strlen(prefix)) == 0) {
            deposits->items[i] = deposits->items[--deposits->count];
            memcpy(key, found.key, sizeof found.key);
            return found.fd;
        }
    }
    return -ENOENT;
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
    struct deposit deposit = {0};
    struct passed_fds fds = {0};
    while (passing_receive(deposits->receive_fd, deposit.key, sizeof deposit.key, MSG_DONTWAIT, &fds) > 0) {
        if (fds.count == 0) {
            int dropped = deposits_claim(deposits, deposit.key, (char[DEPOSIT_KEY_BYTES]){""});
            if (dropped >= 0)
                close(dropped);
        } else if (deposits->count < DEPOSITS_MAX) {
            deposit.fd = passing_take(&fds, 0);
            deposits->items[deposits->count++] = deposit;
        }
        passing_close(&fds);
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
