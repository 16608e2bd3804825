/* Gives a read cache the real clock and a timer on an event loop, and opens its SSD there. */
#include "store/read_cache/read_cache.h"

/* The longest that a read waits for the SSD. A healthy one is far quicker, even on a busy machine. */
#define READ_TIMEOUT_NS SECOND_NS

/* The store must still have time to answer before the disk gives the read up. */
static uint64_t timeout_ns_of(const struct looped_read_cache *looped)
{
    return MIN(READ_TIMEOUT_NS, looped->store_timeout_ns / 2);
}

static struct looped_read_cache *looped_of(struct read_cache_host *host)
{
    return CONTAINER_OF(host, struct looped_read_cache, host);
}

static uint64_t host_now_ns(struct read_cache_host *host)
{
    (void)host;
    return clock_now_ns();
}

static void host_poll_at(struct read_cache_host *host, uint64_t due_ns)
{
    loop_set_timer(looped_of(host)->loop, &looped_of(host)->timer, due_ns);
}

static void host_health_changed(struct read_cache_host *host, int error)
{
    struct looped_read_cache *looped = looped_of(host);
    if (looped->health_changed)
        looped->health_changed(looped->context, looped->name, error);
}

static void poll_is_due(struct loop_timer *timer)
{
    read_cache_poll(CONTAINER_OF(timer, struct looped_read_cache, timer)->cache);
}

/* An SSD that cannot be opened is no failure. The index is opened all the same, since changes must still leave it. */
static int open_cache(struct looped_read_cache *looped, const struct read_cache_description *description)
{
    looped->name = description->name;
    looped->host = (struct read_cache_host){host_now_ns, host_poll_at, host_health_changed};
    looped->timer.expired = poll_is_due;
    struct read_cache_config config = {
        .host = &looped->host,
        .index_fd = description->index_fd,
        .name = description->name,
        .ssd_error = description->ssd_error,
        .timeout_ns = timeout_ns_of(looped),
    };
    struct store *ssd = NULL;
    struct failure ignored;
    if (description->ssd)
        config.ssd_error = source_open(description->ssd, looped->loop, &ssd, &ignored);
    config.ssd = config.ssd_error ? NULL : ssd;
    return read_cache_open(&config, &looped->cache);
}

int read_cache_cover(struct looped_read_cache *looped, const struct read_cache_description *description,
                     unsigned member, struct store **store, struct failure *failure)
{
    int error = looped->cache ? 0 : open_cache(looped, description);
    struct store *layer = error ? NULL : read_cache_layer(looped->cache, member, *store);
    if (layer) {
        *store = layer;
        return 0;
    }
    store_close(*store);
    if (!error)
        return fail_out_of_memory(failure);
    return fail(failure, -error, "cannot map the index of the read cache %s: %s", description->name, strerror(-error));
}

void read_cache_retune(struct looped_read_cache *looped, uint64_t store_timeout_ns)
{
    looped->store_timeout_ns = store_timeout_ns;
    if (looped->cache)
        read_cache_set_timeout(looped->cache, timeout_ns_of(looped));
}
