/* Works through the caller's operations a unit at a time, in short turns, so that reads get past long writes. */
#include "store/compress/state.h"

enum {
    /* One turn expands at most this many units for reads, and makes or frees as many for changes. */
    TURN_UNITS = 8,
    /* The other load buffers are left to reads. */
    MOST_BEGUN_CHANGES = LOAD_BUFFERS / 2,
    /* One step looks at no more of the map than this, which takes a millisecond or so. */
    MOST_SEARCHED_UNITS = 1 << 26,
    MOST_EXTENT_PAGES = 1 << 18,
};

/* Each step of an operation either moves it on or has to wait, for a buffer, for room or for the spill file. */
enum step { STEP_MOVED, STEP_WAITS };

/* ---- The caller's pages ---- */

/* Those of the operation's next unit that lie in its range. */
static page_set covered_pages(const struct operation *operation)
{
    const struct store_io *io = operation->io;
    uint64_t start = operation->next_unit * COMPRESS_UNIT_BYTES;
    uint64_t first = (MAX(io->offset, start) - start) / UNIT_PAGE_BYTES;
    uint64_t end = divide_up(MIN(io->offset + io->length - start, COMPRESS_UNIT_BYTES), UNIT_PAGE_BYTES);
    return (page_set)((1U << end) - (1U << first));
}

/* The caller's buffer for one page of the next unit. It is short only at the store's last byte. */
static struct iovec callers_page(const struct operation *operation, unsigned page)
{
    const struct store_io *io = operation->io;
    uint64_t within = (operation->next_unit * UNIT_PAGES + page) * UNIT_PAGE_BYTES - io->offset;
    const struct iovec *segment = io->segments;
    for (; within >= segment->iov_len; segment++)
        within -= segment->iov_len;
    return (struct iovec){(char *)segment->iov_base + within, MIN(UNIT_PAGE_BYTES, segment->iov_len - within)};
}

/* ---- The spill file ---- */

static void below_ended(struct store_io *below)
{
    struct operation *operation = CONTAINER_OF(below, struct operation, below);
    operation->is_waiting = false;
    /* A trim only frees room. Whatever came of it, the map will not lead to those bytes again. */
    if (below->op == STORE_READ)
        operation->error = below->error;
    layer_post_work(operation->layer);
}

static enum step send_below(struct operation *operation, enum store_op op, uint64_t unit, uint64_t length)
{
    operation->below = (struct store_io){.op = op,
                                         .offset = unit * SPILL_PLACE_BYTES,
                                         .length = length,
                                         .segments = &operation->loaded,
                                         .segment_count = op == STORE_READ,
                                         .done = below_ended};
    operation->is_waiting = true;
    store_submit(operation->layer->config.spill, &operation->below);
    return STEP_WAITS;
}

/* The record of the operation's next unit. Returns NULL if the operation must first wait for the spill file. */
static const struct record *find_record(struct operation *operation, union entry entry)
{
    struct compress_layer *layer = operation->layer;
    if (!entry.is_spilled)
        return heap_record(&layer->heap, entry);
    if (operation->loaded.iov_base)
        return operation->loaded.iov_base;
    unsigned buffer = (unsigned)__builtin_ctzll(~layer->taken_load_buffers);
    if (buffer < LOAD_BUFFERS) {
        layer->taken_load_buffers |= UINT64_C(1) << buffer;
        operation->loaded =
            (struct iovec){layer->load_buffers + buffer * SPILL_PLACE_BYTES, entry_spilled_bytes(entry)};
        send_below(operation, STORE_READ, operation->next_unit, operation->loaded.iov_len);
    }
    return NULL;
}

static void release_load_buffer(struct operation *operation)
{
    struct compress_layer *layer = operation->layer;
    if (!operation->loaded.iov_base)
        return;
    uint64_t buffer = (uint64_t)((char *)operation->loaded.iov_base - layer->load_buffers) / SPILL_PLACE_BYTES;
    layer->taken_load_buffers &= ~(UINT64_C(1) << buffer);
    operation->loaded.iov_base = NULL;
}

static enum step end_unit(struct operation *operation, int error)
{
    release_load_buffer(operation);
    operation->error = error;
    operation->next_unit++;
    return STEP_MOVED;
}

/* Returns as record_expand does. */
static const char *expand(struct operation *operation, const struct record *record, union entry entry, page_set wanted)
{
    struct compress_layer *layer = operation->layer;
    size_t most_bytes = class_payload_bytes(entry.size_class);
    const char *bytes = record_expand(&layer->codec, record, most_bytes, operation->next_unit, wanted);
    layer->config.gauge->checksum_errors += !bytes;
    return bytes;
}

/* ---- Reading ---- */

static enum step read_unit(struct operation *operation)
{
    union entry entry = heap_get(&operation->layer->heap, operation->next_unit);
    page_set covered = covered_pages(operation), stored = covered & entry.pages;
    if (covered & entry.lost)
        return end_unit(operation, -EIO);
    const struct record *record = stored ? find_record(operation, entry) : NULL;
    if (stored && !record)
        return STEP_WAITS;
    const char *bytes = stored ? expand(operation, record, entry, stored) : NULL;
    if (stored && !bytes)
        return end_unit(operation, -EIO);
    for (unsigned page = 0; page < UNIT_PAGES; page++) {
        if (!(covered >> page & 1))
            continue;
        struct iovec to = callers_page(operation, page);
        if (bytes && stored >> page & 1)
            memcpy(to.iov_base, bytes + record_page_offset(record, page), to.iov_len);
        else
            memset(to.iov_base, 0, to.iov_len);
    }
    return end_unit(operation, 0);
}

static bool has_data(const struct heap *heap, uint64_t page)
{
    union entry entry = heap_get(heap, page / UNIT_PAGES);
    return (entry.pages | entry.lost) >> page % UNIT_PAGES & 1;
}

static struct extent find_extent(const struct heap *heap, uint64_t offset, uint64_t length)
{
    uint64_t page = offset / UNIT_PAGE_BYTES, end = divide_up(offset + length, UNIT_PAGE_BYTES);
    bool is_data = has_data(heap, page);
    if (!is_data) {
        uint64_t unit = page / UNIT_PAGES, end_unit = MIN(divide_up(end, UNIT_PAGES), unit + MOST_SEARCHED_UNITS);
        page = MAX(page, heap_next(heap, unit, end_unit, false) * UNIT_PAGES);
    }
    for (end = MIN(end, page + MOST_EXTENT_PAGES); page < end && has_data(heap, page) == is_data;)
        page++;
    return (struct extent){MIN(page * UNIT_PAGE_BYTES - offset, length), is_data ? 0 : EXTENT_HOLE | EXTENT_ZERO};
}

/* ---- Changing ---- */

/*
 * Makes the unit's new record from the written pages that are not zeroes, and the `kept` pages of its old record.
 * Returns false if that comes to no page at all.
 */
static bool make_record(struct operation *operation, page_set written, page_set kept, const struct record *old,
                        const char *old_bytes)
{
    struct compress_layer *layer = operation->layer;
    page_set pages = 0;
    for (unsigned page = 0; page < UNIT_PAGES; page++) {
        struct iovec from = {0};
        if (kept >> page & 1)
            from = (struct iovec){(char *)old_bytes + record_page_offset(old, page), UNIT_PAGE_BYTES};
        else if (written >> page & 1)
            from = callers_page(operation, page);
        if (!from.iov_base || is_all_zero(from.iov_base, from.iov_len))
            continue;
        char *to = layer->gathered + (size_t)page_set_count(pages) * UNIT_PAGE_BYTES;
        memset(mempcpy(to, from.iov_base, from.iov_len), 0, UNIT_PAGE_BYTES - from.iov_len);
        pages |= (page_set)(1U << page);
    }
    if (pages)
        record_make(&layer->codec, layer->made, operation->next_unit, pages, layer->gathered);
    return pages;
}

static void change_entry(struct operation *operation, union entry old, union entry entry)
{
    layer_set_entry(operation->layer, operation->next_unit, entry);
    if (!old.is_spilled || (entry.is_spilled && entry.pages))
        return;
    operation->stale_first = MIN(operation->stale_first, operation->next_unit);
    operation->stale_end = MAX(operation->stale_end, operation->next_unit + 1);
}

static bool is_full(const struct compress_layer *layer)
{
    return layer->config.gauge->held_bytes >= layer->config.gauge->limit_bytes;
}

static enum step write_unit(struct operation *operation)
{
    struct compress_layer *layer = operation->layer;
    if (layer->spilling.error && is_full(layer))
        return end_unit(operation, layer->spilling.error);
    layer->spilling.is_wanted = true;
    /* If no record can be spilled, then all belong to the few changes that have begun, and those go past the limit. */
    if (is_full(layer) && spill_run(layer))
        return STEP_WAITS;

    union entry old = heap_get(&layer->heap, operation->next_unit), entry = {0};
    page_set written = covered_pages(operation), kept = old.pages & ~written, lost = old.lost & ~written;
    const struct record *record = kept ? find_record(operation, old) : NULL;
    if (kept && !record)
        return STEP_WAITS;
    const char *bytes = kept ? expand(operation, record, old, kept) : NULL;
    /* A damaged record must not keep new data out, and its other pages must not turn into zeroes. */
    if (!bytes) {
        lost |= kept;
        kept = 0;
    }
    if (make_record(operation, written, kept, record, bytes)) {
        if (!layer->config.spill && is_full(layer) && class_of(layer->made) > old.size_class)
            return end_unit(operation, -ENOSPC);
        int error = heap_add(&layer->heap, operation->next_unit, layer->made, &entry);
        if (error)
            return end_unit(operation, error);
    }
    entry.lost = lost;
    change_entry(operation, old, entry);
    return end_unit(operation, 0);
}

/* Taking pages out of the entry is enough, and cannot fail. A smaller record is made too, if that can be done now. */
static enum step erase_unit(struct operation *operation)
{
    struct compress_layer *layer = operation->layer;
    uint64_t search_end = MIN(operation->end_unit, operation->next_unit + MOST_SEARCHED_UNITS);
    operation->next_unit = heap_next(&layer->heap, operation->next_unit, search_end, false);
    if (operation->next_unit == search_end)
        return STEP_MOVED;

    union entry old = heap_get(&layer->heap, operation->next_unit), entry = old, smaller;
    entry.pages &= (page_set)~covered_pages(operation);
    if (entry_has_slot(old) && entry.pages && entry.pages != old.pages) {
        const struct record *record = heap_record(&layer->heap, old);
        const char *bytes = expand(operation, record, old, entry.pages);
        if (bytes && make_record(operation, 0, entry.pages, record, bytes) && class_of(layer->made) < old.size_class &&
            heap_add(&layer->heap, operation->next_unit, layer->made, &smaller) == 0)
            entry = smaller;
    }
    entry.lost = old.lost & ~covered_pages(operation);
    change_entry(operation, old, entry);
    return end_unit(operation, 0);
}

/* ---- Taking turns ---- */

void operations_add(struct compress_layer *layer, struct store_io *io)
{
    struct operation *operation = TAILQ_FIRST(&layer->free_operations);
    if (operation) {
        TAILQ_REMOVE(&layer->free_operations, operation, link);
    } else {
        ASSERT(layer->touched_count < STORE_MAX_IN_FLIGHT);
        operation = &layer->all_operations[layer->touched_count++];
    }
    *operation = (struct operation){.layer = layer, .io = io, .stale_first = UINT64_MAX};
    if (io->op != STORE_FLUSH && io->op != STORE_EXTENT) {
        operation->first_unit = operation->next_unit = io->offset / COMPRESS_UNIT_BYTES;
        operation->end_unit = divide_up(io->offset + io->length, COMPRESS_UNIT_BYTES);
    }
    /* A batch that failed, or whose worker died, has left records in the spill file that the map knows nothing of. */
    uint64_t first_whole = divide_up(io->offset, COMPRESS_UNIT_BYTES);
    uint64_t end_whole = (io->offset + io->length) / COMPRESS_UNIT_BYTES;
    if (layer->config.spill && (io->op == STORE_ZERO || io->op == STORE_TRIM) && first_whole < end_whole) {
        operation->stale_first = first_whole;
        operation->stale_end = end_whole;
    }
    TAILQ_INSERT_TAIL(&layer->operations, operation, link);
}

/* Operations on different pages of one unit share its place in the spill file, so they go one after another. */
static bool may_begin(const struct operation *operation)
{
    const struct compress_layer *layer = operation->layer;
    bool changes = store_op_changes(operation->io->op);
    if (!layer->config.spill)
        return true;
    if (changes && (layer->begun_changes == MOST_BEGUN_CHANGES ||
                    spill_has_units(layer, operation->first_unit, operation->end_unit)))
        return false;
    for (const struct operation *earlier = TAILQ_FIRST(&layer->operations); earlier != operation;
         earlier = TAILQ_NEXT(earlier, link))
        if ((changes || store_op_changes(earlier->io->op)) && earlier->first_unit < operation->end_unit &&
            operation->first_unit < earlier->end_unit)
            return false;
    return true;
}

/* Takes as many steps as it can, and counts them off `steps_left`. Returns whether the operation has ended. */
static bool advance(struct operation *operation, int *steps_left)
{
    enum store_op op = operation->io->op;
    bool has_units = operation->next_unit < operation->end_unit;
    if (operation->is_waiting || (has_units && !operation->has_begun && (!*steps_left || !may_begin(operation))))
        return false;
    operation->layer->begun_changes += !operation->has_begun && store_op_changes(op);
    operation->has_begun = true;
    for (; operation->next_unit < operation->end_unit && !operation->error; --*steps_left) {
        if (!*steps_left)
            return false;
        enum step step = op == STORE_READ    ? read_unit(operation)
                         : op == STORE_WRITE ? write_unit(operation)
                                             : erase_unit(operation);
        if (step == STEP_WAITS)
            return false;
    }
    release_load_buffer(operation);
    if (!operation->stale_end)
        return true;
    uint64_t units = operation->stale_end - operation->stale_first;
    operation->stale_end = 0;
    send_below(operation, STORE_TRIM, operation->stale_first, units * SPILL_PLACE_BYTES);
    return false;
}

void operations_run(struct compress_layer *layer)
{
    struct store_io_queue ended = TAILQ_HEAD_INITIALIZER(ended);
    int read_steps = TURN_UNITS, change_steps = TURN_UNITS;
    spill_end_batch(layer);
    for (struct operation *operation = TAILQ_FIRST(&layer->operations), *next; operation; operation = next) {
        next = TAILQ_NEXT(operation, link);
        struct store_io *io = operation->io;
        if (!advance(operation, store_op_changes(io->op) ? &change_steps : &read_steps))
            continue;
        if (io->op == STORE_EXTENT)
            io->extent = find_extent(&layer->heap, io->offset, io->length);
        io->error = operation->error;
        layer->begun_changes -= store_op_changes(io->op);
        TAILQ_REMOVE(&layer->operations, operation, link);
        TAILQ_INSERT_HEAD(&layer->free_operations, operation, link);
        TAILQ_INSERT_TAIL(&ended, io, link);
    }
    spill_run(layer);
    /* An operation may be waiting for a buffer, or a turn, that one after it in the list has now given up. */
    bool has_moved = read_steps < TURN_UNITS || change_steps < TURN_UNITS || !TAILQ_EMPTY(&ended);
    if (has_moved && !TAILQ_EMPTY(&layer->operations))
        layer_post_work(layer);
    for (struct store_io *io; (io = TAILQ_FIRST(&ended));) {
        TAILQ_REMOVE(&ended, io, link);
        io->done(io);
    }
}
