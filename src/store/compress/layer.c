/* The calls of a compressed store: opening and closing it, and reading single pages from other threads. */
#include "store/compress/state.h"

#include <stdlib.h>
#include <sys/stat.h>

/* A write ends within a turn or two, so its frames are soon free, and it keeps few units from being spilled. */
#define MOST_IO_BYTES (256 * KIB)

static struct compress_layer *layer_of(const struct store *store)
{
    return CONTAINER_OF(store, struct compress_layer, store);
}

void compress_gauge_init(struct compress_gauge *gauge, int heap_fd)
{
    struct stat file;
    *gauge = (struct compress_gauge){.limit_bytes = UINT64_MAX};
    if (fstat(heap_fd, &file) == 0)
        gauge->held_bytes = (uint64_t)file.st_blocks * S_BLKSIZE;
}

bool compress_holds(const struct compress_gauge *gauge, uint64_t offset)
{
    struct compress_layer *layer = gauge->layer;
    if (!layer)
        return false;
    pthread_mutex_lock(&layer->lock);
    union entry entry = heap_get(&layer->heap, offset / COMPRESS_UNIT_BYTES);
    pthread_mutex_unlock(&layer->lock);
    return entry.pages >> offset / UNIT_PAGE_BYTES % UNIT_PAGES & 1;
}

void compress_review_limit(const struct compress_gauge *gauge)
{
    struct compress_layer *layer = gauge->layer;
    if (!layer)
        return;
    layer->spilling.is_wanted = true;
    layer_post_work(layer);
}

static void run_work(struct loop_task *task)
{
    operations_run(CONTAINER_OF(task, struct compress_layer, work));
}

static void layer_submit(struct store *store, struct store_io *io)
{
    operations_add(layer_of(store), io);
    layer_post_work(layer_of(store));
}

/*
 * What is peeked at is not cached. That suits a page which is read once, and saves its reader two thread wake-ups. A
 * page that comes again is in use, and one that follows the last is part of a stream. Those are left to a read.
 */
static bool is_lone_read(struct compress_layer *layer, uint64_t page)
{
    uint64_t hash = page * UINT64_C(0x9e3779b97f4a7c15);
    uint32_t *seen = &layer->peeked[(hash >> 32) * PEEK_HISTORY >> 32], mark = (uint32_t)page + 1;
    bool is_lone = *seen != mark && page != layer->last_peeked_page + 1;
    *seen = is_lone ? mark : 0;
    layer->last_peeked_page = page;
    return is_lone;
}

static bool peek_locked(struct compress_layer *layer, uint64_t offset, uint32_t length, void *to)
{
    uint64_t unit = offset / COMPRESS_UNIT_BYTES;
    unsigned page = offset / UNIT_PAGE_BYTES % UNIT_PAGES;
    union entry entry = heap_get(&layer->heap, unit);
    if (!((entry.pages | entry.lost) >> page & 1)) {
        memset(to, 0, length);
        return true;
    }
    if (entry.lost >> page & 1 || entry.is_spilled || !is_lone_read(layer, offset / UNIT_PAGE_BYTES))
        return false;
    const struct record *record = heap_record(&layer->heap, entry);
    const char *bytes =
        record_expand(&layer->peek_codec, record, class_payload_bytes(entry.size_class), unit, (page_set)(1U << page));
    if (bytes)
        memcpy(to, bytes + record_page_offset(record, page) + offset % UNIT_PAGE_BYTES, length);
    return bytes;
}

static bool layer_peek(const struct store *store, uint64_t offset, uint32_t length, void *to)
{
    struct compress_layer *layer = layer_of(store);
    if (pthread_mutex_trylock(&layer->lock) != 0)
        return false;
    bool has_copied = peek_locked(layer, offset, length, to);
    pthread_mutex_unlock(&layer->lock);
    return has_copied;
}

static void layer_close(struct store *store)
{
    struct compress_layer *layer = layer_of(store);
    layer->config.gauge->layer = NULL;
    if (layer->config.spill)
        store_close(layer->config.spill);
    layer->config.cancel(layer->config.context, &layer->work);
    heap_close(&layer->heap);
    codec_close(&layer->codec);
    codec_close(&layer->peek_codec);
    free(layer->made);
    free(layer->spilling.buffer);
    free(layer->load_buffers);
    free(layer);
}

static int layer_fence(struct store *store)
{
    struct store *spill = layer_of(store)->config.spill;
    return spill ? store_try_fence(spill) : 0;
}

static int layer_grow(struct store *store, uint64_t size_bytes)
{
    struct compress_layer *layer = layer_of(store);
    int error = layer->config.spill ? store_try_grow(layer->config.spill, compress_spill_bytes(size_bytes)) : 0;
    if (error)
        return error;
    pthread_mutex_lock(&layer->lock);
    error = heap_grow(&layer->heap, divide_up(size_bytes, COMPRESS_UNIT_BYTES));
    pthread_mutex_unlock(&layer->lock);
    if (!error)
        store->size_bytes = size_bytes;
    return error;
}

static enum store_pressure layer_pressure(const struct store *store)
{
    const struct store *spill = layer_of(store)->config.spill;
    return spill ? store_pressure(spill) : STORE_PRESSURE_NONE;
}

static void layer_describe(const struct store *store, struct store_status *status)
{
    if (layer_of(store)->config.spill)
        status->below[status->below_count++] = layer_of(store)->config.spill;
}

static const struct store_ops layer_ops = {
    .kind = "compressed",
    .submit = layer_submit,
    .close = layer_close,
    .fence = layer_fence,
    .grow = layer_grow,
    .pressure = layer_pressure,
    .describe = layer_describe,
    .peek = layer_peek,
};

static void describe_layer(struct compress_layer *layer, const struct compress_config *config)
{
    layer->config = *config;
    layer->work.run = run_work;
    layer->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    layer->heap = (struct heap){.fd = config->heap_fd,
                                .gauge = config->gauge,
                                .before_store = config->before_heap_store,
                                .context = config->context};
    TAILQ_INIT(&layer->operations);
    TAILQ_INIT(&layer->free_operations);
    (void)snprintf(layer->name, sizeof layer->name, "compressed memory%s%s", config->spill ? " and " : "",
                   config->spill ? config->spill->name : "");
    layer->store = (struct store){
        .ops = &layer_ops,
        .name = layer->name,
        .method = compression_name(config->compression),
        .size_bytes = config->size_bytes,
        .block_bytes = UNIT_PAGE_BYTES,
        .max_io_bytes = MOST_IO_BYTES,
        .zeroes_cheaply = true,
    };
}

static bool allocate_buffers(struct compress_layer *layer)
{
    enum compression compression = layer->config.compression;
    layer->made = malloc(RECORD_MOST_BYTES);
    if (!layer->made || !codec_open(&layer->codec, compression) || !codec_open(&layer->peek_codec, compression))
        return false;
    if (!layer->config.spill)
        return true;
    layer->spilling.buffer = aligned_alloc(UNIT_PAGE_BYTES, SPILL_BATCH_BYTES);
    layer->load_buffers = aligned_alloc(UNIT_PAGE_BYTES, LOAD_BUFFERS * SPILL_PLACE_BYTES);
    return layer->spilling.buffer && layer->load_buffers;
}

int compress_open(const struct compress_config *config, struct store **store, struct failure *failure)
{
    ASSERT(config->compression == COMPRESSION_LZ4 || config->compression == COMPRESSION_ZSTD);
    struct compress_layer *layer = calloc(1, sizeof *layer);
    *store = layer ? &layer->store : NULL;
    if (!layer) {
        if (config->spill)
            store_close(config->spill);
        return fail_out_of_memory(failure);
    }
    describe_layer(layer, config);
    uint64_t unit_count = divide_up(config->size_bytes, COMPRESS_UNIT_BYTES);
    int error = allocate_buffers(layer) ? heap_open(&layer->heap, unit_count) : -ENOMEM;
    if (error) {
        layer_close(*store);
        *store = NULL;
        return fail(failure, EIO, "cannot open the compressed data: %s",
                    error == -EPROTO ? "it is in another version's format" : strerror(-error));
    }
    config->gauge->layer = layer;
    return 0;
}
