/* Retrying a store that fails, and giving up on one that has failed or hung for too long. */
#include "store/pacing/pacing.h"

#define FIRST_BACKOFF_NS (5 * MILLISECOND_NS)

void health_init(struct health *health, const struct health_config *config)
{
    *health = (struct health){.config = config};
}

static void set_error(struct health *health, const struct store *store, int error)
{
    if (error != health->error)
        health->config->changed(health->config->context, store, error);
    health->error = error;
}

void health_fail(struct health *health, const struct store *store, int error, uint64_t now_ns)
{
    const struct health_config *config = health->config;
    if (!health->error) {
        health->failing_since_ns = now_ns;
        health->backoff_ns = 0;
    }
    /* Operations that were in flight together fail together, and count as one attempt. */
    if (now_ns >= health->retry_ns) {
        health->backoff_ns =
            backoff_next_ns(health->backoff_ns, FIRST_BACKOFF_NS, store_retry_period_ns(config->timeout_ns));
        health->retry_ns = now_ns + health->backoff_ns;
    }
    health->failures++;
    set_error(health, store, error);
    if (now_ns - health->failing_since_ns >= config->timeout_ns)
        config->timed_out(config->context, error);
}

void health_recover(struct health *health, const struct store *store)
{
    set_error(health, store, 0);
}

uint64_t health_watch(struct health *health, struct queued_io *oldest, uint64_t now_ns)
{
    const struct health_config *config = health->config;
    uint64_t look_ns = queued_io_watch(oldest, config->timeout_ns, now_ns);
    if (now_ns < look_ns)
        return look_ns;
    if (!health->error) {
        health->failing_since_ns = oldest->waiting_since_ns;
        set_error(health, oldest->store, -ETIMEDOUT);
    }
    if (now_ns >= health->next_timeout_ns) {
        config->timed_out(config->context, -ETIMEDOUT);
        health->next_timeout_ns = now_ns + store_retry_period_ns(config->timeout_ns);
    }
    return health->next_timeout_ns;
}

uint64_t health_failing_ns(const struct health *health, uint64_t now_ns)
{
    return health->error ? now_ns - health->failing_since_ns : 0;
}

uint64_t health_failures(const struct health *health)
{
    return health->failures;
}
