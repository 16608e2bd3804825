/*
 * The layer over one member, which keeps the index true to that store (rules 2 to 4).
 *
 *   read ---- all pages cached ----> the SSD --- served ---> done
 *     |                                 | not served           ^
 *     '---------------------------------+--> the store --> fill
 *   change --> drop its pages ----------'
 */
#include "store/read_cache/ssd.h"

#include <stdlib.h>

struct read_cache {
    struct index index;
    struct ssd *ssd;
    const char *name;
    bool has_ssd;
    _Atomic uint64_t hit_bytes, miss_bytes;
};

/* What a flush makes durable. */
struct coverage {
    uint64_t position, change_count;
};

/* One operation on its way through the layer. */
struct passage {
    struct layer *layer;
    struct store_io *io;
    struct hit hit;
    struct store_io down;
    bool may_fill;
    struct coverage coverage; /* of a flush */
    TAILQ_ENTRY(passage) link;
};

TAILQ_HEAD(passages, passage);

struct layer {
    struct store store;
    struct store *below;
    struct read_cache *cache;
    unsigned member;
    uint64_t change_count, flushed_change_count; /* of those that have ended */
    _Atomic uint64_t passed_reads, passed_bytes;
    struct passages reads, changes, flushes; /* those that are at the store, the oldest first */
    struct passages unused;
    struct passage passages[STORE_MAX_IN_FLIGHT];
};

struct key_range {
    uint64_t start, end;
};

static struct layer *layer_of(const struct store *store)
{
    return CONTAINER_OF(store, struct layer, store);
}

static struct key_range touched_keys(const struct layer *layer, const struct store_io *io)
{
    return (struct key_range){key_of(layer->member, io->offset / CACHE_PAGE_BYTES),
                              key_of(layer->member, divide_up(io->offset + io->length, CACHE_PAGE_BYTES))};
}

static struct key_range whole_keys(const struct layer *layer, const struct store_io *io)
{
    return (struct key_range){key_of(layer->member, divide_up(io->offset, CACHE_PAGE_BYTES)),
                              key_of(layer->member, (io->offset + io->length) / CACHE_PAGE_BYTES)};
}

static bool overlap(const struct store_io *one, const struct store_io *other)
{
    return one->offset < other->offset + other->length && other->offset < one->offset + one->length;
}

static void send_down(struct passage *passage, struct passages *list, void (*done)(struct store_io *down))
{
    passage->down = *passage->io;
    passage->down.done = done;
    TAILQ_INSERT_TAIL(list, passage, link);
    store_submit(passage->layer->below, &passage->down);
}

static void finish(struct passage *passage, int error)
{
    struct store_io *io = passage->io;
    TAILQ_INSERT_HEAD(&passage->layer->unused, passage, link);
    io->error = error;
    io->done(io);
}

/* ---- Filling ---- */

/* Rule 3. Stops the fills of the operations in the list that overlap `io`. */
static void spoil_fills(struct passages *list, const struct store_io *io)
{
    for (struct passage *other = TAILQ_FIRST(list); other; other = TAILQ_NEXT(other, link))
        other->may_fill &= !overlap(other->io, io);
}

static bool overlaps_a_change(const struct layer *layer, const struct store_io *io)
{
    for (const struct passage *change = TAILQ_FIRST(&layer->changes); change; change = TAILQ_NEXT(change, link))
        if (overlap(change->io, io))
            return true;
    return false;
}

static void fill(const struct passage *passage)
{
    struct read_cache *cache = passage->layer->cache;
    const struct store_io *io = passage->io;
    if (!passage->may_fill || passage->down.error || !cache->has_ssd)
        return;
    struct key_range keys = whole_keys(passage->layer, io);
    for (uint64_t key = keys.start; key < keys.end; key++) {
        char *page = index_find(&cache->index, key) == NO_SLOT ? index_admit(&cache->index, key) : NULL;
        if (!page)
            continue;
        page_copy_from_io(page, io, key_page(key) * CACHE_PAGE_BYTES - io->offset);
        index_commit(&cache->index, key);
    }
    ssd_write_buffers(cache->ssd);
}

/* ---- Reads ---- */

static void read_ended(struct store_io *down)
{
    struct passage *passage = CONTAINER_OF(down, struct passage, down);
    struct layer *layer = passage->layer;
    TAILQ_REMOVE(&layer->reads, passage, link);
    layer->passed_reads++;
    if (!down->error) {
        layer->passed_bytes += down->length;
        layer->cache->miss_bytes += down->length;
    }
    fill(passage);
    finish(passage, down->error);
}

static void read_from_store(struct passage *passage)
{
    passage->may_fill = !overlaps_a_change(passage->layer, passage->io);
    send_down(passage, &passage->layer->reads, read_ended);
}

static void hit_ended(struct hit *hit, bool is_served)
{
    struct passage *passage = CONTAINER_OF(hit, struct passage, hit);
    if (!is_served) {
        read_from_store(passage);
        return;
    }
    passage->layer->cache->hit_bytes += passage->io->length;
    finish(passage, 0);
}

/* A read that lacks one page waits for the store anyway, and takes little longer if all of it comes from there. */
static bool is_cached(const struct layer *layer, const struct store_io *io)
{
    if (io->offset % CACHE_PAGE_BYTES != 0 || io->length % CACHE_PAGE_BYTES != 0)
        return false;
    struct key_range keys = whole_keys(layer, io);
    for (uint64_t key = keys.start; key < keys.end; key++)
        if (index_find(&layer->cache->index, key) == NO_SLOT)
            return false;
    return true;
}

static void submit_read(struct passage *passage)
{
    struct layer *layer = passage->layer;
    struct key_range keys = whole_keys(layer, passage->io);
    passage->hit = (struct hit){.io = passage->io, .first_key = keys.start, .end_key = keys.end, .done = hit_ended};
    if (!is_cached(layer, passage->io) || !ssd_read(layer->cache->ssd, &passage->hit))
        read_from_store(passage);
}

/* ---- Changes and flushes ---- */

static uint64_t *unconfirmed_from(const struct layer *layer)
{
    return &layer->cache->index.header->unconfirmed_from[layer->member];
}

static void confirm_all_if_flushed(struct layer *layer)
{
    if (TAILQ_EMPTY(&layer->changes) && layer->flushed_change_count == layer->change_count)
        *unconfirmed_from(layer) = NO_POSITION;
}

static void change_ended(struct store_io *down)
{
    struct passage *passage = CONTAINER_OF(down, struct passage, down);
    struct layer *layer = passage->layer;
    TAILQ_REMOVE(&layer->changes, passage, link);
    /* A store that refuses an operation has not changed, so no flush need follow. */
    layer->change_count += down->error != -EOPNOTSUPP;
    confirm_all_if_flushed(layer);
    fill(passage);
    finish(passage, down->error);
}

/* Rule 2. A page that is written was worth caching, so it leaves a ghost, and its new bytes are admitted. */
static void drop_pages(struct layer *layer, const struct store_io *io)
{
    struct index *index = &layer->cache->index;
    struct key_range keys = touched_keys(layer, io);
    if (io->op != STORE_WRITE) {
        index_drop_range(index, keys.start, keys.end);
        return;
    }
    for (uint64_t key = keys.start; key < keys.end; key++)
        index_drop_key(index, key);
}

static void submit_change(struct passage *passage)
{
    struct layer *layer = passage->layer;
    const struct store_io *io = passage->io;
    drop_pages(layer, io);
    spoil_fills(&layer->reads, io);
    spoil_fills(&layer->changes, io);
    passage->may_fill = io->op == STORE_WRITE && !overlaps_a_change(layer, io);
    *unconfirmed_from(layer) = MIN(*unconfirmed_from(layer), layer->cache->index.header->next_position);
    send_down(passage, &layer->changes, change_ended);
}

/* The store may have lost changes, also some that operations in flight have seen or made. */
static void note_failed_flush(struct layer *layer)
{
    const struct store_io everything = {.length = UINT64_MAX};
    index_drop_unconfirmed(&layer->cache->index, layer->member);
    spoil_fills(&layer->reads, &everything);
    spoil_fills(&layer->changes, &everything);
}

static void flush_ended(struct store_io *down)
{
    struct passage *passage = CONTAINER_OF(down, struct passage, down);
    struct layer *layer = passage->layer;
    struct passage *earlier = TAILQ_PREV(passage, passages, link);
    TAILQ_REMOVE(&layer->flushes, passage, link);
    if (down->error) {
        note_failed_flush(layer);
    } else if (earlier) {
        /* A flush answers only for the changes since the one before it, which may yet fail. */
        earlier->coverage = passage->coverage;
    } else {
        *unconfirmed_from(layer) = MAX(*unconfirmed_from(layer), passage->coverage.position);
        layer->flushed_change_count = passage->coverage.change_count;
        confirm_all_if_flushed(layer);
    }
    finish(passage, down->error);
}

static void submit_flush(struct passage *passage)
{
    struct layer *layer = passage->layer;
    passage->coverage = (struct coverage){layer->cache->index.header->next_position, layer->change_count};
    send_down(passage, &layer->flushes, flush_ended);
}

/* ---- The store's operations ---- */

static void layer_submit(struct store *store, struct store_io *io)
{
    struct layer *layer = layer_of(store);
    if (io->op == STORE_EXTENT) {
        store_submit(layer->below, io);
        return;
    }
    struct passage *passage = TAILQ_FIRST(&layer->unused);
    ASSERT(passage && "more than STORE_MAX_IN_FLIGHT operations");
    TAILQ_REMOVE(&layer->unused, passage, link);
    *passage = (struct passage){.layer = layer, .io = io};
    if (io->op == STORE_READ)
        submit_read(passage);
    else if (io->op == STORE_FLUSH)
        submit_flush(passage);
    else
        submit_change(passage);
}

static void layer_close(struct store *store)
{
    struct layer *layer = layer_of(store);
    for (struct passage *passage = layer->passages; passage < layer->passages + STORE_MAX_IN_FLIGHT; passage++)
        ssd_abandon(layer->cache->ssd, &passage->hit);
    store_close(layer->below);
    free(layer);
}

static int layer_fence(struct store *store)
{
    return store_try_fence(layer_of(store)->below);
}

static int layer_grow(struct store *store, uint64_t size_bytes)
{
    return store_grow_layer(store, layer_of(store)->below, size_bytes);
}

static int layer_permanent_error(const struct store *store)
{
    return store_permanent_error(layer_of(store)->below);
}

static enum store_pressure layer_pressure(const struct store *store)
{
    return store_pressure(layer_of(store)->below);
}

static void layer_describe(const struct store *store, struct store_status *status)
{
    const struct layer *layer = layer_of(store);
    const struct read_cache *cache = layer->cache;
    const struct ssd_counts *counts = ssd_counts(cache->ssd);
    uint64_t capacity_bytes = cache->index.geometry.segment_count * index_segment_bytes(&cache->index);
    status->tier = (struct tier_status){
        .role = "read_cache",
        .name = cache->name,
        .capacity_bytes = cache->has_ssd ? capacity_bytes : 0,
        .used_bytes = cache->has_ssd ? cache->index.header->live_count * CACHE_PAGE_BYTES : 0,
        .hit_bytes = cache->hit_bytes,
        .miss_bytes = cache->miss_bytes,
        .read_bytes = counts->read_bytes,
        .written_bytes = counts->written_bytes,
        .errors = counts->errors,
        .error = counts->error,
    };
    status->passed_reads = (struct passed_reads){true, layer->passed_reads, layer->passed_bytes};
    status->below[status->below_count++] = layer->below;
}

static const struct store_ops layer_ops = {
    .kind = "read_cache",
    .submit = layer_submit,
    .close = layer_close,
    .fence = layer_fence,
    .grow = layer_grow,
    .permanent_error = layer_permanent_error,
    .pressure = layer_pressure,
    .describe = layer_describe,
};

struct store *read_cache_layer(struct read_cache *cache, unsigned member, struct store *below)
{
    ASSERT(member < LAYOUT_MAX_MEMBERS);
    struct layer *layer = calloc(1, sizeof *layer);
    if (!layer)
        return NULL;
    layer->store = *below;
    layer->store.ops = &layer_ops;
    layer->below = below;
    layer->cache = cache;
    layer->member = member;
    /* What an earlier worker left unflushed counts as one change. */
    layer->change_count = *unconfirmed_from(layer) != NO_POSITION;
    TAILQ_INIT(&layer->reads);
    TAILQ_INIT(&layer->changes);
    TAILQ_INIT(&layer->flushes);
    TAILQ_INIT(&layer->unused);
    for (size_t i = 0; i < COUNT_OF(layer->passages); i++)
        TAILQ_INSERT_TAIL(&layer->unused, &layer->passages[i], link);
    return &layer->store;
}

/* ---- The cache as a whole ---- */

static int start(struct read_cache *cache, const struct read_cache_config *config)
{
    int error = index_map(&cache->index, config->index_fd);
    if (error)
        return error;
    cache->index.header->is_saved = false;
    cache->name = config->name;
    cache->has_ssd = config->ssd != NULL;
    cache->ssd = ssd_open(config, &cache->index);
    if (cache->ssd)
        return 0;
    index_unmap(&cache->index);
    return -ENOMEM;
}

int read_cache_open(const struct read_cache_config *config, struct read_cache **result)
{
    struct read_cache *cache = calloc(1, sizeof *cache);
    int error = cache ? start(cache, config) : -ENOMEM;
    if (!error) {
        *result = cache;
        return 0;
    }
    if (config->ssd)
        store_close(config->ssd);
    free(cache);
    return error;
}

void read_cache_poll(struct read_cache *cache)
{
    ssd_poll(cache->ssd);
}

void read_cache_set_timeout(struct read_cache *cache, uint64_t timeout_ns)
{
    ssd_set_timeout(cache->ssd, timeout_ns);
}

void read_cache_close(struct read_cache *cache)
{
    ssd_close(cache->ssd);
    index_unmap(&cache->index);
    free(cache);
}
