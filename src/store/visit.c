#include "store/visit.h"

#include "base/base.h"

#include <errno.h>
#include <string.h>

/* Closing is what frees the caller's buffer. */
static void give_up(struct loop_timer *timer)
{
    struct visit *visit = CONTAINER_OF(timer, struct visit, deadline);
    store_close(visit->store);
    visit->store = NULL;
    loop_stop(visit->loop);
}

static int run_patiently(struct store_driver *driver)
{
    struct visit *visit = CONTAINER_OF(driver, struct visit, driver);
    loop_set_timer(visit->loop, &visit->deadline, clock_now_ns() + visit->timeout_ns);
    loop_run(visit->loop);
    loop_set_timer(visit->loop, &visit->deadline, NEVER_NS);
    return visit->store ? 0 : -ETIMEDOUT;
}

static void stop(struct store_driver *driver)
{
    loop_stop(CONTAINER_OF(driver, struct visit, driver)->loop);
}

int visit_begin(struct visit *visit, const struct source *source, uint64_t timeout_ns, struct failure *failure)
{
    *visit = (struct visit){
        .source = source, .timeout_ns = timeout_ns, .driver = {run_patiently, stop}, .deadline.expired = give_up};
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
    int error = store_run(&visit->driver, visit->store, op, offset, length, buffer);
    if (error)
        return fail(failure, EIO, "cannot %s %s: %s; mend the store and try again",
                    op == STORE_READ ? "read" : "write to", visit->source->options.text, store_error_text(error));
    return 0;
}
