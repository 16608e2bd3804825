/* Asks a running disk for a snapshot, by passing it a new link through its control socket. */
#include "cli/client/internal.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

static int ask_once(const struct client *client, const struct snapshot_wish *wish, int spill_fd,
                    struct snapshot_link **link, struct failure *failure)
{
    int ends[2];
    int error = snapshot_link_begin(wish, spill_fd, ends);
    if (error)
        return fail(failure, EIO, "cannot make a socket: %s", strerror(-error));
    error = client_pass(client, "link", ends[1], failure);
    close(ends[1]);
    if (!error)
        return snapshot_link_await(ends[0], link, failure);
    close(ends[0]);
    return error;
}

/* Each try has a link of its own, since a worker that died may have read the wish from the last. */
int client_take_snapshot(const struct client *client, const struct snapshot_wish *wish, int spill_fd,
                         struct snapshot_link **link, struct failure *failure)
{
    *link = NULL;
    int error = -ECONNRESET;
    for (int attempt = 0; attempt < MAX_ATTEMPTS && error == -ECONNRESET; attempt++)
        error = ask_once(client, wish, spill_fd, link, failure);
    return error;
}
