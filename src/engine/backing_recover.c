/* Replaying a journal in the process that holds the stores, before any worker opens them. It leaves no thread. */
#include "engine/backing.h"

#include "store/stripe.h"

#include <errno.h>
#include <string.h>

static int open_and_recover(struct backing *backing, struct loop *loop, struct store **stores, struct failure *failure)
{
    unsigned count = backing->claim_count;
    int error = source_open(&backing->journaling.source, loop, &stores[count], failure);
    for (unsigned member = 0; member < count && !error; member++)
        error = backing_open_store(backing, member, loop, &stores[member], failure);
    for (unsigned at = 0; at <= count && !error; at++)
        error = store_await_fence(stores[at], failure);
    if (error)
        return error;

    struct loop_driver driver = loop_driver_of(loop);
    struct recovery_config config = {
        .driver = &driver.driver,
        .journal = stores[count],
        .stores = stores,
        .store_count = count,
        .stripe_bytes = backing->stripe_bytes,
    };
    return journaling_recover(&backing->journaling, &config, failure);
}

int backing_recover(struct backing *backing, uint64_t memory_bytes, uint64_t patience_ns, struct failure *failure)
{
    struct journaling *journaling = &backing->journaling;
    int error = journaling_claim(journaling, backing->settings, backing->sources, memory_bytes, failure);
    if (error || !journaling->is_held)
        return error;

    /* A stripe's member may well start with zeroes, and only its label shows that it is no blank journal. */
    const struct stripe_request alone = {.sources = &journaling->source, .count = 1, .patience_ns = patience_ns};
    error = stripe_assemble(&alone, &(struct layout){0}, failure);
    if (error)
        return error;

    struct loop *loop;
    error = loop_create(&loop);
    if (error)
        return fail(failure, -error, "cannot make an event loop: %s", strerror(-error));
    struct store *stores[LAYOUT_MAX_MEMBERS + 1] = {0};
    error = open_and_recover(backing, loop, stores, failure);
    for (size_t at = 0; at < COUNT_OF(stores); at++)
        if (stores[at])
            store_close(stores[at]);
    loop_destroy(loop);

    if (!error && !journaling_is_wanted(backing->settings))
        journaling_release(journaling, false);
    /* To callers, -EINVAL means wrong usage. */
    return error == -EINVAL ? -EIO : error;
}
