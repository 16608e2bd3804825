#include "store/visit.h"

#include "base/clock.h"

#include <errno.h>
#include <string.h>

static void operation_ended(struct store_io *io)
{
    loop_stop(CONTAINER_OF(io, struct visit, io)->loop);
}

/* Closing is what frees the caller's buffer. */
static void give_up(struct loop_timer *timer)
{
    struct visit *visit = CONTAINER_OF(timer, struct visit, deadline);
    store_close(visit->store);
    visit->store = NULL;
    visit->io.error = -ETIMEDOUT;
    loop_stop(visit->loop);
}

int visit_begin(struct visit *visit, const struct source *source, uint64_t patience_ns, struct failure *failure)
{
    *visit = (struct visit){.source = source, .patience_ns = patience_ns, .deadline.expired = give_up};
    int error = loop_create(&visit->loop);
    if (error)
        return fail(failure, -error, "cannot open %s: %s", source->options.text, strerror(-error));
    return source_open(source, visit->loop, &visit->store, failure);
}

void visit_end(struct visit *visit)
{
    if (visit->store)
        store_close(visit->store);
    loop_destroy(visit->loop);
}

int visit_run(struct visit *visit, enum store_op op, uint64_t offset, uint64_t length, void *buffer,
              struct failure *failure)
{
    uint64_t done = 0;
    do {
        struct iovec segment = {buffer ? (char *)buffer + done : NULL, MIN(length - done, visit->store->max_io_bytes)};
        visit->io = (struct store_io){.op = op,
                                      .offset = offset + done,
                                      .length = segment.iov_len,
                                      .segments = &segment,
                                      .segment_count = buffer ? 1 : 0,
                                      .done = operation_ended};
        store_submit(visit->store, &visit->io);
        loop_set_timer(visit->loop, &visit->deadline, clock_now_ns() + visit->patience_ns);
        loop_run(visit->loop);
        loop_set_timer(visit->loop, &visit->deadline, NEVER_NS);
        visit->io.segments = NULL;
        done += segment.iov_len;
    } while (!visit->io.error && done < length);
    if (visit->io.error)
        return fail(failure, EIO, "cannot %s %s: %s; mend the store and try again",
                    op == STORE_READ ? "read" : "write to", visit->source->options.text, strerror(-visit->io.error));
    return 0;
}
