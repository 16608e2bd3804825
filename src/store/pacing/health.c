#include "core/writeback/writeback.h"

#include <errno.h>

#define FIRST_BACKOFF_NS (5 * MILLISECOND_NS)

static void set_error(struct health *health, const struct writeback *writeback, const struct store *store, int error)
{
    if (error != health->error)
        writeback->config.health_changed(writeback->config.context, store, error);
    health->error = error;
}

void health_fail(struct health *health, struct writeback *writeback, const struct store *store, int error,
                 uint64_t now_ns)
{
    if (!health->error) {
        health->failing_since_ns = now_ns;
        health->backoff_ns = 0;
    }
    /* Operations that were in flight together fail together, and count as one attempt. */
    if (now_ns >= health->retry_ns) {
        health->backoff_ns = MIN(MAX(2 * health->backoff_ns, FIRST_BACKOFF_NS), writeback_retry_period_ns(writeback));
        health->retry_ns = now_ns + health->backoff_ns;
    }
    health->errors++;
    set_error(health, writeback, store, error);
    if (now_ns - health->failing_since_ns >= writeback->config.store_timeout_ns)
        writeback->verdict = error;
}

void health_recover(struct health *health, const struct writeback *writeback, const struct store *store)
{
    set_error(health, writeback, store, 0);
}

uint64_t health_watch(struct health *health, struct writeback *writeback, const struct store *store, uint64_t sent_ns,
                      uint64_t now_ns)
{
    uint64_t overdue_ns = sent_ns + writeback->config.store_timeout_ns;
    if (now_ns < overdue_ns)
        return overdue_ns;
    if (!health->error) {
        health->failing_since_ns = sent_ns;
        set_error(health, writeback, store, -ETIMEDOUT);
    }
    if (now_ns >= health->next_verdict_ns) {
        writeback->verdict = -ETIMEDOUT;
        health->next_verdict_ns = now_ns + writeback_retry_period_ns(writeback);
    }
    return health->next_verdict_ns;
}
