/* Forwards everything to the real store once there is one, and until then records why there is none. */
#include "store/lazy/lazy.h"

#include "base/base.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

/* Opening takes well under a millisecond, unless the store's file system or driver hangs. */
#define OPENING_TIMEOUT_NS SECOND_NS

struct lazy_store {
    struct store store;
    struct store *_Atomic real; /* NULL until it is open */
    pthread_mutex_t lock;       /* guards the next two */
    uint64_t opening_since_ns;  /* 0 unless it is being opened now */
    struct store_trouble trouble;
};

void store_shape_record(struct store_shape *shape, const struct store *store)
{
    (void)snprintf(shape->name, sizeof shape->name, "%s", store->name);
    (void)snprintf(shape->method, sizeof shape->method, "%s", store->method);
    shape->size_bytes = store->size_bytes;
    shape->block_bytes = store->block_bytes;
    shape->max_io_bytes = store->max_io_bytes;
    shape->zeroes_cheaply = store->zeroes_cheaply;
    shape->needs_drain = store->needs_drain;
}

static struct lazy_store *lazy_of(const struct store *store)
{
    return CONTAINER_OF(store, struct lazy_store, store);
}

/* Records how a try to open or fence the store has ended. `failure` is read only if there is an error. */
static void note_trouble(struct lazy_store *lazy, int error, const struct failure *failure)
{
    pthread_mutex_lock(&lazy->lock);
    if (error && !lazy->trouble.error)
        lazy->trouble.since_ns = clock_now_ns();
    if (error)
        lazy->trouble.failure = *failure;
    lazy->trouble.error = error;
    lazy->opening_since_ns = 0;
    pthread_mutex_unlock(&lazy->lock);
}

static void lazy_submit(struct store *store, struct store_io *io)
{
    struct store *real = lazy_of(store)->real;
    ASSERT(real); /* nothing is submitted before the fence has passed */
    store_submit(real, io);
}

static void lazy_close(struct store *store)
{
    struct store *real = atomic_exchange(&lazy_of(store)->real, NULL);
    if (real)
        store_close(real);
}

static int lazy_fence(struct store *store)
{
    struct lazy_store *lazy = lazy_of(store);
    struct store *real = lazy->real;
    if (!real)
        return -EAGAIN;
    int result = store_try_fence(real);
    int error = result == -EAGAIN ? 0 : result;
    struct failure failure;
    if (error)
        fail(&failure, -error, "cannot tell whether the last worker's I/O to %.512s has ended: %s", store->name,
             store_error_text(error));
    note_trouble(lazy, error, &failure);
    return result;
}

static int lazy_grow(struct store *store, uint64_t size_bytes)
{
    return store_grow_layer(store, lazy_of(store)->real, size_bytes);
}

static int lazy_permanent_error(const struct store *store)
{
    const struct store *real = lazy_of(store)->real;
    return real ? store_permanent_error(real) : 0;
}

static enum store_pressure lazy_pressure(const struct store *store)
{
    const struct store *real = lazy_of(store)->real;
    return real ? store_pressure(real) : STORE_PRESSURE_NONE;
}

/* An open lazy layer shows the real store's status as its own, so a disk's stack looks the same in every worker. */
static void lazy_describe(const struct store *store, struct store_status *status)
{
    const struct store *real = lazy_of(store)->real;
    if (real)
        *status = store_get_status(real);
}

static bool lazy_peek(const struct store *store, uint64_t offset, uint32_t length, void *to)
{
    const struct store *real = lazy_of(store)->real;
    return real && store_peek(real, offset, length, to);
}

static const struct store_ops lazy_ops = {
    .kind = "lazy",
    .submit = lazy_submit,
    .close = lazy_close,
    .fence = lazy_fence,
    .grow = lazy_grow,
    .permanent_error = lazy_permanent_error,
    .pressure = lazy_pressure,
    .describe = lazy_describe,
    .peek = lazy_peek,
};

struct lazy_store *lazy_store_create(const struct store_shape *shape)
{
    struct lazy_store *lazy = malloc(sizeof *lazy);
    if (!lazy)
        return NULL;
    *lazy = (struct lazy_store){.lock = PTHREAD_MUTEX_INITIALIZER};
    lazy->store = (struct store){
        .ops = &lazy_ops,
        .name = shape->name,
        .method = shape->method,
        .size_bytes = shape->size_bytes,
        .block_bytes = shape->block_bytes,
        .max_io_bytes = shape->max_io_bytes,
        .zeroes_cheaply = shape->zeroes_cheaply,
        .needs_drain = shape->needs_drain,
    };
    return lazy;
}

void lazy_store_free(struct lazy_store *lazy)
{
    ASSERT(!lazy || !lazy->real);
    free(lazy);
}

struct store *lazy_store_as_store(struct lazy_store *lazy)
{
    return &lazy->store;
}

bool lazy_store_is_open(const struct lazy_store *lazy)
{
    return lazy->real != NULL;
}

void lazy_store_begin_opening(struct lazy_store *lazy)
{
    pthread_mutex_lock(&lazy->lock);
    lazy->opening_since_ns = clock_now_ns();
    pthread_mutex_unlock(&lazy->lock);
}

/* The disk has laid its requests out for the shape, so the real store must take all such requests. */
static int check_shape(const struct store *shape, const struct store *real, struct failure *failure)
{
    if (real->size_bytes < shape->size_bytes)
        return fail(failure, EIO, "cannot open %.512s: it holds %" PRIu64 " bytes, but was started with %" PRIu64,
                    shape->name, real->size_bytes, shape->size_bytes);
    if (real->block_bytes > shape->block_bytes || real->max_io_bytes < shape->max_io_bytes)
        return fail(failure, EIO,
                    "cannot open %.512s: it no longer takes blocks of %" PRIu32 " bytes and requests of %" PRIu32,
                    shape->name, shape->block_bytes, shape->max_io_bytes);
    return 0;
}

int lazy_store_end_opening(struct lazy_store *lazy, struct store *real, int error, const struct failure *failure)
{
    if (error) {
        note_trouble(lazy, error, failure);
        return error;
    }
    struct failure misfit;
    error = check_shape(&lazy->store, real, &misfit);
    if (error)
        store_close(real);
    else
        lazy->real = real;
    note_trouble(lazy, error, &misfit);
    return error;
}

struct store_trouble lazy_store_trouble(const struct store *store)
{
    if (store->ops != &lazy_ops)
        return (struct store_trouble){0};
    struct lazy_store *lazy = lazy_of(store);
    pthread_mutex_lock(&lazy->lock);
    struct store_trouble trouble = lazy->trouble;
    uint64_t opening_since_ns = lazy->opening_since_ns;
    pthread_mutex_unlock(&lazy->lock);

    if (opening_since_ns && clock_now_ns() - opening_since_ns > OPENING_TIMEOUT_NS) {
        trouble.since_ns = trouble.error ? trouble.since_ns : opening_since_ns;
        trouble.error = fail(&trouble.failure, ETIMEDOUT, "cannot open %.512s: opening it hangs", store->name);
    }
    return trouble;
}
