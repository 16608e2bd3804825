/* Finds the kind of a STORE, and opens a disk's stores with their layers. */
#include "store/stack/stack.h"

#include "base/base.h"
#include "store/file/file.h"
#include "store/label/label.h"
#include "store/nbd/nbd.h"
#include "store/overlay/overlay.h"
#include "store/rbd/rbd.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Columns are numbered as in struct stack_shapes: the members, and then the journal. */
struct stack {
    struct stack_description description;
    struct loop *loop;
    unsigned member_count, column_count;
    atomic_bool is_ready;
    bool is_closed;
    struct looped_read_cache read_cache;
    struct looped_write_log write_log;
    struct store *tops[LAYOUT_MAX_MEMBERS + 1];
    struct lazy_store *lazy[LAYOUT_MAX_MEMBERS + 1]; /* all NULL unless the stack is lazy */
};

static const struct source_kind *kind_of(const char *text)
{
    static const struct source_kind *const kinds[] = {&nbd_store_kind, &rbd_store_kind, &image_store_kind};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (kinds[i]->recognises(text))
            return kinds[i];
    return &file_store_kind;
}

bool source_is_path(const char *text)
{
    return kind_of(text) == &file_store_kind;
}

const char *source_path_of(const char *text)
{
    if (kind_of(text) == &image_store_kind)
        return strchr(text, ':') + 1;
    return source_is_path(text) ? text : NULL;
}

bool source_is_rbd(const char *text)
{
    return kind_of(text) == &rbd_store_kind;
}

int source_claim(struct source *source, const struct source_options *options, struct failure *failure)
{
    *source = (struct source){.options = *options, .kind = kind_of(options->text), .fd = -1};
    int error = source->kind->claim(source, failure);
    if (error)
        source_release(source, true);
    /* To callers, -EINVAL means wrong usage. */
    return error == -EINVAL ? -EIO : error;
}

void source_hand_over(struct handover *handover, struct source *source, const char *text, const char *disk_name)
{
    if (!text || !kind_of(text)->hand_over) {
        handover_fail(handover, "a store of this kind cannot be handed over");
        return;
    }
    if (handover_is_reading(handover))
        *source = (struct source){.options = {.text = text, .disk_name = disk_name}, .kind = kind_of(text)};
    HANDOVER_VALUE(handover, "read only", source->options.read_only);
    HANDOVER_VALUE(handover, "discard", source->options.discard);
    HANDOVER_VALUE(handover, "create bytes", source->options.create_bytes);
    handover_fd(handover, "claim", &source->fd);
    HANDOVER_VALUE(handover, "created", source->created);
    HANDOVER_VALUE(handover, "size", source->size_bytes);
    HANDOVER_VALUE(handover, "sector", source->sector_bytes);
    handover_text(handover, "identity", &source->identity);
    source->kind->hand_over(handover, source);
}

static int open_spill(const struct stack *stack, struct store **store, struct failure *failure)
{
    const struct file_options options = {.path = stack->description.spill_path};
    return file_open(&options, stack->description.spill_fd, stack->loop, store, failure);
}

/* Opens a member's source, under the read cache if there is one. */
static int open_source(struct stack *stack, unsigned member, struct store **store, struct failure *failure)
{
    const struct stack_description *description = &stack->description;
    const struct source *source = &description->sources[member];
    int error = source_open(source, stack->loop, store, failure);
    /* A member of a stripe ends where its label begins. */
    if (!error && description->source_count > 1)
        (*store)->size_bytes = label_offset(source->size_bytes);
    if (!error && description->read_cache)
        error = read_cache_cover(&stack->read_cache, description->read_cache, member, store, failure);
    return error;
}

static void post_to_loop(void *loop, struct loop_task *task)
{
    loop_post(loop, task);
}

static void cancel_on_loop(void *loop, struct loop_task *task)
{
    loop_cancel(loop, task);
}

/* Whether the disk keeps what does not stay in its frames in a store of its own, which ends with it. */
static bool has_own_store(const struct stack_description *description)
{
    return description->spill_path || description->compression;
}

static int open_own_store(const struct stack *stack, struct store **store, struct failure *failure)
{
    const struct stack_description *description = &stack->description;
    if (!description->compression)
        return open_spill(stack, store, failure);
    struct compress_config config = {
        .compression = description->compression,
        .heap_fd = description->heap_fd,
        .size_bytes = description->size_bytes,
        .gauge = description->gauge,
        .post = post_to_loop,
        .cancel = cancel_on_loop,
        .context = stack->loop,
    };
    int error = description->spill_path ? open_spill(stack, &config.spill, failure) : 0;
    return error ? error : compress_open(&config, store, failure);
}

static int open_overlay(struct stack *stack, struct store **store, struct failure *failure)
{
    const struct stack_description *description = &stack->description;
    struct overlay_config config = {
        .map_fd = description->overlay_map_fd,
        .size_bytes = description->sources->size_bytes,
        .post = post_to_loop,
        .cancel = cancel_on_loop,
        .context = stack->loop,
    };
    int error = open_source(stack, 0, &config.base, failure);
    if (error)
        return error;
    error = has_own_store(description) ? open_own_store(stack, &config.spill, failure) : 0;
    if (error) {
        store_close(config.base);
        return error;
    }
    return overlay_open(&config, store, failure);
}

static int open_member_leaf(struct stack *stack, unsigned member, struct store **store, struct failure *failure)
{
    const struct stack_description *description = &stack->description;
    if (description->is_overlay)
        return open_overlay(stack, store, failure);
    if (has_own_store(description))
        return open_own_store(stack, store, failure);
    return open_source(stack, member, store, failure);
}

/* Opens all of a column that lies below the lazy layer, from the bottom up. */
static int open_column(struct stack *stack, unsigned column, struct store **store, struct failure *failure)
{
    if (column == stack->member_count)
        return source_open(stack->description.journal, stack->loop, store, failure);
    int error = open_member_leaf(stack, column, store, failure);
    if (!error && stack->description.write_log.source)
        error = looped_write_log_cover(&stack->write_log, column, store, failure);
    return error;
}

static int open_now(struct stack *stack, struct failure *failure)
{
    for (unsigned column = 0; column < stack->column_count; column++) {
        struct store *store;
        int error = open_column(stack, column, &store, failure);
        if (error)
            return error;
        stack->tops[column] = store;
        if (stack->description.shapes)
            store_shape_record(&stack->description.shapes->all[column], store);
    }
    int error = 0;
    for (unsigned column = 0; column < stack->column_count && !error; column++)
        error = store_await_fence(stack->tops[column], failure);
    stack->is_ready = !error;
    return error;
}

static int open_lazily(struct stack *stack, struct failure *failure)
{
    ASSERT(stack->description.shapes);
    for (unsigned column = 0; column < stack->column_count; column++) {
        stack->lazy[column] = lazy_store_create(&stack->description.shapes->all[column]);
        if (!stack->lazy[column])
            return fail_out_of_memory(failure);
        stack->tops[column] = lazy_store_as_store(stack->lazy[column]);
    }
    return 0;
}

int stack_open(const struct stack_description *description, struct loop *loop, struct stack **stack,
               struct failure *failure)
{
    ASSERT(description->source_count <= LAYOUT_MAX_MEMBERS);
    ASSERT(description->is_overlay ? description->source_count == 1
                                   : !has_own_store(description) || description->source_count == 0);
    struct stack *made = calloc(1, sizeof *made);
    if (!made)
        return fail_out_of_memory(failure);
    made->description = *description;
    made->loop = loop;
    made->read_cache = (struct looped_read_cache){.loop = loop,
                                                  .health_changed = description->read_cache_changed,
                                                  .context = description->context,
                                                  .store_timeout_ns = description->store_timeout_ns};
    made->write_log = (struct looped_write_log){.description = &made->description.write_log, .loop = loop};
    made->member_count = has_own_store(description) ? 1 : description->source_count;
    made->column_count = made->member_count + (description->journal != NULL);
    int error = description->is_lazy && made->column_count > 0 ? open_lazily(made, failure) : open_now(made, failure);
    if (error) {
        stack_close(made);
        stack_free(made);
        return error;
    }
    *stack = made;
    return 0;
}

static bool try_to_open(struct stack *stack, unsigned column)
{
    struct lazy_store *lazy = stack->lazy[column];
    if (lazy_store_is_open(lazy))
        return true;
    struct store *real = NULL;
    struct failure failure;
    lazy_store_begin_opening(lazy);
    int error = open_column(stack, column, &real, &failure);
    return lazy_store_end_opening(lazy, real, error, &failure) == 0;
}

uint64_t stack_prepare(struct stack *stack, stack_observer *observe, void *context)
{
    ASSERT(!stack->is_closed);
    if (stack->is_ready)
        return 0;
    uint64_t pause_ns = 0;
    for (unsigned column = 0; column < stack->column_count; column++) {
        struct store *store = stack->tops[column];
        if (!try_to_open(stack, column))
            pause_ns = STACK_REOPEN_PERIOD_NS;
        else if (!store_fence(store))
            pause_ns = MAX(pause_ns, STORE_FENCE_PERIOD_NS);
        observe(context, store, lazy_store_trouble(store).error);
    }
    stack->is_ready = pause_ns == 0;
    return pause_ns;
}

void stack_retune(struct stack *stack, struct write_log_tuning tuning)
{
    read_cache_retune(&stack->read_cache, tuning.store_timeout_ns);
    stack->description.write_log.tuning = tuning;
    if (stack->write_log.log)
        write_log_retune(stack->write_log.log, tuning);
    if (stack->description.compression)
        compress_review_limit(stack->description.gauge);
}

bool stack_is_ready(const struct stack *stack)
{
    return stack->is_ready;
}

struct store *const *stack_members(const struct stack *stack)
{
    return stack->tops;
}

unsigned stack_member_count(const struct stack *stack)
{
    return stack->member_count;
}

struct store *stack_journal(const struct stack *stack)
{
    return stack->description.journal ? stack->tops[stack->member_count] : NULL;
}

struct store_trouble stack_trouble(const struct stack *stack)
{
    struct store_trouble oldest = {0};
    for (unsigned column = 0; column < stack->column_count && stack->lazy[column]; column++) {
        struct store_trouble trouble = lazy_store_trouble(stack->tops[column]);
        if (trouble.error && (!oldest.error || trouble.since_ns < oldest.since_ns))
            oldest = trouble;
    }
    return oldest;
}

void stack_close(struct stack *stack)
{
    ASSERT(!stack->is_closed);
    stack->is_closed = true;
    for (unsigned column = 0; column < stack->column_count && stack->tops[column]; column++)
        store_close(stack->tops[column]);
    looped_write_log_close(&stack->write_log);
    if (stack->read_cache.cache)
        read_cache_close(stack->read_cache.cache);
}

void stack_free(struct stack *stack)
{
    if (!stack)
        return;
    ASSERT(stack->is_closed);
    for (unsigned column = 0; column < stack->column_count; column++)
        lazy_store_free(stack->lazy[column]);
    free(stack);
}
