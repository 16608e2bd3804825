#include "oracle.h"

#include <stdlib.h>
#include <string.h>

#define NOT_YET UINT64_MAX

struct change {
    enum change_kind kind;
    uint64_t start, end;
    uint64_t began, ended, acknowledged_ns;
    bool acknowledged, durable, is_barrier;
    uint8_t *bytes;
    struct cover *covers;
    struct change *next;
};

/* One change, in one page's list. The oldest of every list is what the disk first held. */
struct cover {
    const struct change *change;
    const struct cover *older;
};

void oracle_init(struct oracle *oracle, const uint8_t *bytes, uint64_t size_bytes)
{
    *oracle = (struct oracle){
        .size_bytes = size_bytes,
        .latest = allocate(size_bytes),
        .pages = allocate(divide_up(size_bytes, ORACLE_PAGE_BYTES) * sizeof(struct cover *)),
    };
    oracle_acknowledge(oracle, oracle_begin(oracle, bytes ? CHANGE_DATA : CHANGE_ZEROES, 0, size_bytes, bytes), true,
                       0);
}

static void *enlarge(void *memory, size_t old_bytes, size_t bytes)
{
    void *larger = memcpy(allocate(bytes), memory, old_bytes);
    free(memory);
    return larger;
}

void oracle_grow(struct oracle *oracle, const uint8_t *image, uint64_t size_bytes)
{
    uint64_t start = oracle->size_bytes;
    oracle->size_bytes = size_bytes;
    oracle->latest = enlarge(oracle->latest, start, size_bytes);
    oracle->pages = enlarge((void *)oracle->pages, divide_up(start, ORACLE_PAGE_BYTES) * sizeof(struct cover *),
                            divide_up(size_bytes, ORACLE_PAGE_BYTES) * sizeof(struct cover *));
    struct change *change = oracle_begin(oracle, image ? CHANGE_DATA : CHANGE_ZEROES, start, size_bytes - start,
                                         image ? image + start : NULL);
    oracle_acknowledge(oracle, change, true, 0);
    /* These are the moments of the change that oracle_init made. */
    change->began = 1;
    change->ended = 2;
}

void oracle_destroy(struct oracle *oracle)
{
    for (struct change *change = oracle->changes, *next; change; change = next) {
        next = change->next;
        free(change->bytes);
        free(change->covers);
        free(change);
    }
    free(oracle->barriers);
    free(oracle->latest);
    free((void *)oracle->pages);
}

struct change *oracle_begin(struct oracle *oracle, enum change_kind kind, uint64_t offset, uint64_t length,
                            const uint8_t *bytes)
{
    uint64_t first_page = offset / ORACLE_PAGE_BYTES;
    uint64_t page_count = divide_up(offset + length, ORACLE_PAGE_BYTES) - first_page;
    struct change *change = allocate(sizeof *change);
    *change = (struct change){
        .kind = kind,
        .start = offset,
        .end = offset + length,
        .began = ++oracle->moment,
        .ended = NOT_YET,
        .bytes = kind == CHANGE_DATA ? duplicate(bytes, length) : NULL,
        .covers = allocate(page_count * sizeof(struct cover)),
        .next = oracle->changes,
    };
    oracle->changes = change;
    for (uint64_t i = 0; i < page_count; i++) {
        change->covers[i] = (struct cover){change, oracle->pages[first_page + i]};
        oracle->pages[first_page + i] = &change->covers[i];
    }
    return change;
}

void oracle_abandon(struct oracle *oracle, struct change *change)
{
    change->ended = ++oracle->moment;
}

void oracle_acknowledge(struct oracle *oracle, struct change *change, bool durable, uint64_t now_ns)
{
    change->ended = ++oracle->moment;
    change->acknowledged = true;
    change->acknowledged_ns = now_ns;
    change->durable = durable;
    if (change->bytes)
        memcpy(oracle->latest + change->start, change->bytes, change->end - change->start);
    else
        memset(oracle->latest + change->start, 0, change->end - change->start);
}

struct view oracle_view_now(struct oracle *oracle)
{
    return (struct view){.since = ++oracle->moment};
}

struct view oracle_view_durable(const struct oracle *oracle)
{
    return (struct view){.since = oracle->flushed_since, .durable = true};
}

void oracle_flushed(struct oracle *oracle, struct view view)
{
    oracle->flushed_since = MAX(oracle->flushed_since, view.since);
}

void oracle_ordered(struct oracle *oracle, struct view view, struct change *change)
{
    size_t count = oracle->barrier_count++;
    oracle->barriers = reallocarray(oracle->barriers, count + 1, sizeof *oracle->barriers);
    if (!oracle->barriers)
        abort();
    oracle->barriers[count].ended = change ? change->ended : ++oracle->moment;
    oracle->barriers[count].covered = MAX(view.since, count ? oracle->barriers[count - 1].covered : 0);
    if (change)
        change->is_barrier = true;
}

static bool contains(const struct change *change, uint64_t offset)
{
    return change->start <= offset && offset < change->end;
}

/* Changes to this byte that ended before the moment returned are superseded. */
static uint64_t horizon(const struct oracle *oracle, struct view view, uint64_t offset)
{
    /*
     * The list has the latest beginning first, so the first change that the view is sure to see is the one that counts.
     */
    for (const struct cover *cover = oracle->pages[offset / ORACLE_PAGE_BYTES]; cover; cover = cover->older) {
        const struct change *change = cover->change;
        if (contains(change, offset) && change->acknowledged &&
            (change->ended < view.since || (view.durable && change->durable) ||
             (change->is_barrier && change->ended < view.until)))
            return change->began;
    }
    return 0;
}

static uint64_t common_length(const uint8_t *one, const uint8_t *other, uint64_t length)
{
    if (!memcmp(one, other, length))
        return length;
    uint64_t same = 0;
    while (one[same] == other[same])
        same++;
    return same;
}

/* How far one change that is not superseded explains the bytes, which lie within a page. */
static uint64_t explained(const struct oracle *oracle, struct view view, uint64_t offset, const uint8_t *bytes,
                          uint64_t length)
{
    static const uint8_t zeroes[ORACLE_PAGE_BYTES];
    const struct cover *newest = oracle->pages[offset / ORACLE_PAGE_BYTES];
    /* Stop at the edge of any change, so that one horizon holds for the whole run. */
    for (const struct cover *cover = newest; cover; cover = cover->older) {
        uint64_t edge = cover->change->start > offset ? cover->change->start : cover->change->end;
        if (edge > offset)
            length = MIN(length, edge - offset);
    }
    uint64_t oldest_end = horizon(oracle, view, offset), best = 0;
    for (const struct cover *cover = newest; cover && best < length; cover = cover->older) {
        const struct change *change = cover->change;
        if (!contains(change, offset) || change->ended < oldest_end || (view.until && change->began >= view.until))
            continue;
        if (change->kind == CHANGE_UNDEFINED)
            return length;
        uint64_t same = common_length(bytes, change->bytes ? change->bytes + (offset - change->start) : zeroes, length);
        best = MAX(best, same);
    }
    return best;
}

uint64_t oracle_allowed(const struct oracle *oracle, struct view view, uint64_t offset, const uint8_t *bytes,
                        uint64_t length)
{
    uint64_t done = 0;
    while (done < length) {
        uint64_t at = offset + done, in_page = MIN(length - done, ORACLE_PAGE_BYTES - at % ORACLE_PAGE_BYTES);
        uint64_t run = view.until ? 0 : common_length(bytes + done, oracle->latest + at, in_page);
        if (!run)
            run = explained(oracle, view, at, bytes + done, in_page);
        if (!run)
            break;
        done += run;
    }
    return done;
}

bool oracle_was_possible(const struct oracle *oracle, const uint8_t *image, uint64_t since_ns)
{
    uint64_t earliest = oracle->flushed_since, misfit = 0;
    for (const struct change *change = oracle->changes; change; change = change->next)
        if (change->acknowledged && change->acknowledged_ns <= since_ns)
            earliest = MAX(earliest, change->ended + 1);
    /* Of the moments between two barriers only the last is tried, because it allows all that the others do. */
    for (size_t passed = oracle->barrier_count + 1; passed--;) {
        struct view view = {
            .since = MAX(earliest, passed ? oracle->barriers[passed - 1].covered : 0),
            .until = passed < oracle->barrier_count ? oracle->barriers[passed].ended : NOT_YET,
        };
        if (view.until < earliest)
            break;
        /* The byte that ruled one moment out is likely to rule out the one before. */
        if (!oracle_allowed(oracle, view, misfit, image + misfit, 1))
            continue;
        misfit = oracle_allowed(oracle, view, 0, image, oracle->size_bytes);
        if (misfit == oracle->size_bytes)
            return true;
    }
    return false;
}

bool oracle_is_undefined(const struct oracle *oracle, struct view view, uint64_t offset)
{
    uint64_t oldest_end = horizon(oracle, view, offset);
    for (const struct cover *cover = oracle->pages[offset / ORACLE_PAGE_BYTES]; cover; cover = cover->older)
        if (cover->change->kind == CHANGE_UNDEFINED && contains(cover->change, offset) &&
            cover->change->ended >= oldest_end)
            return true;
    return false;
}

static bool page_is_in_use(const struct oracle *oracle, uint64_t start)
{
    uint64_t last = MIN(start + ORACLE_PAGE_BYTES, oracle->size_bytes) - 1, zeroed = 0;
    for (const struct cover *cover = oracle->pages[start / ORACLE_PAGE_BYTES]; cover; cover = cover->older) {
        const struct change *change = cover->change;
        if (change->kind == CHANGE_DATA && change->ended > zeroed)
            return true;
        if (change->kind != CHANGE_DATA && change->acknowledged && contains(change, start) && contains(change, last))
            zeroed = MAX(zeroed, change->began);
    }
    return false;
}

uint64_t oracle_pages_in_use(const struct oracle *oracle)
{
    uint64_t count = 0;
    for (uint64_t start = 0; start < oracle->size_bytes; start += ORACLE_PAGE_BYTES)
        count += page_is_in_use(oracle, start);
    return count;
}
