/* The layer's public calls, and the store that stands for each member. */
#include "store/write_log/state.h"

#include <stdlib.h>

static struct member *member_of(const struct store *store)
{
    return CONTAINER_OF(store, struct member, store);
}

static void member_submit(struct store *store, struct store_io *io)
{
    requests_submit(member_of(store), io);
}

static void member_close(struct store *store)
{
    struct member *member = member_of(store);
    store_close(member->below);
    member->below = NULL;
    member->is_fenced = false;
}

static int member_fence(struct store *store)
{
    struct member *member = member_of(store);
    if (member->is_fenced)
        return 0;
    int result = store_try_fence(member->below);
    member->is_fenced = result == 0;
    if (member->is_fenced)
        log_wake(member->log);
    return result;
}

static int member_grow(struct store *store, uint64_t size_bytes)
{
    return store_grow_layer(store, member_of(store)->below, size_bytes);
}

static int member_permanent_error(const struct store *store)
{
    return store_permanent_error(member_of(store)->below);
}

static enum store_pressure member_pressure(const struct store *store)
{
    const struct member *member = member_of(store);
    enum store_pressure own = member->log->pressure, below = store_pressure(member->below);
    return MAX(own, below);
}

static void member_describe(const struct store *store, struct store_status *status)
{
    const struct member *member = member_of(store);
    const struct member_totals *totals = &member->totals;
    const struct write_log *log = member->log;
    status->undrained_bytes = log->buffer.held_pages[member->index] * LOG_BLOCK_BYTES;
    status->passed_reads = (struct passed_reads){true, totals->reads, totals->read_bytes};
    status->passed_writes = (struct passed_writes){
        .are_counted = true,
        .count = totals->writes,
        .bytes = totals->written_bytes,
        .flushes = totals->flushes,
        .retried_errors = totals->errors,
        .bytes_per_second = totals->bytes_per_second,
        .latency_ns = totals->latency_ns,
        .error = totals->error,
        .failing_since_ns = totals->failing_since_ns,
    };
    status->tier = (struct tier_status){
        .role = "write_log",
        .name = log->name,
        .capacity_bytes = log->buffer.capacity_blocks * LOG_BLOCK_BYTES,
        .used_bytes = log->used_bytes,
        .hit_bytes = log->logged_bytes,
        .miss_bytes = log->skipped_bytes,
        .written_bytes = log->writer.written_bytes,
        .errors = log->writer.errors,
        .error = log->buffer.state->log_error,
    };
    status->below[status->below_count++] = member->below;
}

static const struct store_ops member_ops = {
    .kind = "write_log",
    .submit = member_submit,
    .close = member_close,
    .fence = member_fence,
    .grow = member_grow,
    .permanent_error = member_permanent_error,
    .pressure = member_pressure,
    .describe = member_describe,
};

struct store *write_log_attach(struct write_log *log, unsigned index, struct store *below)
{
    ASSERT(index < log->member_count && !log->members[index].below);
    struct member *member = &log->members[index];
    member->below = below;
    member->store = *below;
    member->store.ops = &member_ops;
    member->store.block_bytes = LOG_BLOCK_BYTES;
    member->store.needs_drain = true;
    return &member->store;
}

static bool is_working(const struct write_log *log)
{
    for (const struct member *member = log->members; member < log->members + log->member_count; member++)
        if (!member->is_fenced)
            return false;
    return true;
}

uint64_t write_log_poll(struct write_log *log)
{
    if (!is_working(log))
        return NEVER_NS;
    uint64_t now_ns = log_now_ns(log);
    struct request_list ended = TAILQ_HEAD_INITIALIZER(ended);
    const struct log_demand demand = requests_run(log, &ended, now_ns);
    uint64_t checkpoint_ns = checkpoint_run(log, &demand, now_ns);
    uint64_t writer_ns = writer_run(log, &demand, now_ns);
    log->pressure = demand.pressure;
    log->used_bytes = buffer_used_blocks(&log->buffer) * LOG_BLOCK_BYTES;

    for (struct request *request; (request = TAILQ_FIRST(&ended));) {
        TAILQ_REMOVE(&ended, request, link);
        request_finish(request);
    }
    return MIN(demand.next_ns, MIN(checkpoint_ns, writer_ns));
}

static void report_health(void *context, const struct store *store, int error)
{
    struct write_log *log = context;
    for (struct member *member = log->members; member < log->members + log->member_count; member++) {
        if (member->below != store)
            continue;
        if (!member->totals.error)
            member->totals.failing_since_ns = log_now_ns(log);
        member->totals.error = error;
    }
    log->host->health_changed(log->host, store, error);
}

/* Requests get each failure as it happens, and the layer's caller decides when they have waited for too long. */
static void ignore_timeout(void *context, int error)
{
    (void)context;
    (void)error;
}

static int open_parts(struct write_log *log, const struct write_log_config *config)
{
    int error = buffer_open(&log->buffer, config->buffer_fd, config->wired);
    if (error)
        return error;
    unsigned count = log->buffer.state->header.member_count;
    log->members = calloc(count, sizeof *log->members);
    if (!log->members)
        return -ENOMEM;
    log->member_count = count;
    for (unsigned index = 0; index < count; index++) {
        struct member *member = &log->members[index];
        member->log = log;
        member->index = index;
        health_init(&member->health, &log->health_config);
        TAILQ_INIT(&member->spare);
    }
    error = checkpoint_open(log);
    return error ? error : writer_open(log);
}

int write_log_open(const struct write_log_config *config, struct write_log **result, struct failure *failure)
{
    ASSERT(config->log || config->open_error < 0);
    struct write_log *log = malloc(sizeof *log);
    if (!log) {
        if (config->log)
            store_close(config->log);
        return fail_out_of_memory(failure);
    }
    *log = (struct write_log){
        .host = config->host,
        .name = config->name,
        .tuning = config->tuning,
        .health_config = {config->tuning.store_timeout_ns, report_health, ignore_timeout, log},
        .writer.store = config->log,
    };
    TAILQ_INIT(&log->waiting);
    TAILQ_INIT(&log->passed);
    int error = open_parts(log, config);
    if (error) {
        write_log_close(log);
        return fail(failure, EIO, "cannot %s the memory of the write log %s: %s%s", config->wired ? "lock" : "use",
                    config->name, strerror(-error), config->wired ? "; raise \"ulimit -l\", or leave --wired out" : "");
    }
    if (!config->log)
        writer_fail(log, config->open_error);
    else if (config->log->size_bytes / LOG_BLOCK_BYTES < LOG_HEADER_COPIES + log->buffer.state->header.ring_blocks)
        writer_fail(log, STORE_SHRUNK);
    *result = log;
    return 0;
}

void write_log_retune(struct write_log *log, struct write_log_tuning tuning)
{
    log->tuning = tuning;
    log->health_config.timeout_ns = tuning.store_timeout_ns;
    log_wake(log);
}

void write_log_close(struct write_log *log)
{
    if (!log)
        return;
    for (unsigned index = 0; index < log->member_count; index++)
        ASSERT(!log->members[index].below);
    writer_close(log);
    checkpoint_close(log);
    buffer_close(&log->buffer);
    free(log->members);
    free(log);
}
