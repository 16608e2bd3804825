/* Keeps the heap's slots dense and its map true, and rebuilds the rest from the map. heap.h has the picture. */
#include "store/compress/heap.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* A worker of another version may inherit the heap, so any change to its layout needs a new number here. */
#define HEAP_FORMAT "WEIRZIP1"
#define NO_UNIT UINT64_MAX

struct heap_header {
    char format[8];
    uint64_t slab_count;
};

/* ---- Classes: steps of 16 bytes up to 1 KiB, and then 32 steps to each doubling ---- */

enum { FINEST_STEP_BYTES = 16, STEPS = 32 };

size_t class_payload_bytes(unsigned size_class)
{
    unsigned doublings = size_class <= 2 * STEPS ? 0 : (size_class - 1) / STEPS - 1;
    return (size_t)(size_class - doublings * STEPS) * FINEST_STEP_BYTES << doublings;
}

unsigned class_of(const struct record *record)
{
    unsigned steps = (unsigned)divide_up(record->payload_bytes, FINEST_STEP_BYTES), doublings = 0;
    for (; steps > 2 * STEPS; steps = (steps + 1) / 2)
        doublings++;
    return doublings * STEPS + steps;
}

static size_t slot_bytes(unsigned size_class)
{
    return sizeof(struct record) + class_payload_bytes(size_class);
}

static unsigned slots_per_slab(unsigned size_class)
{
    return (unsigned)(SLAB_BYTES / slot_bytes(size_class));
}

/* ---- Sizes ---- */

uint64_t compress_most_bytes(uint64_t size_bytes)
{
    /* Headers, entries and the end of each slab take under 1%. Each class may also have a page that is partly used. */
    uint64_t classes = MIN(divide_up(size_bytes, COMPRESS_UNIT_BYTES) + 1, CLASS_COUNT);
    return round_up(size_bytes + size_bytes / 128, UNIT_PAGE_BYTES) + classes * UNIT_PAGE_BYTES +
           2 * COMPRESS_UNIT_BYTES;
}

uint64_t compress_data_that_fits(uint64_t size_bytes, uint64_t room_bytes)
{
    /* Each page may need a leaf of its own, until the map is whole. Headers take under 1%. */
    uint64_t map_bytes = divide_up(size_bytes, LEAF_UNITS * COMPRESS_UNIT_BYTES) * LEAF_BYTES;
    uint64_t bytes = room_bytes - MIN(map_bytes, room_bytes / 2);
    return bytes - bytes / 128;
}

int compress_create_heap(uint64_t ceiling_bytes, struct failure *failure)
{
    /* A slab of large slots has no memory behind its end, and each class has a slab that is partly used. */
    const struct heap_header header = {HEAP_FORMAT,
                                       (ceiling_bytes + ceiling_bytes / 16) / SLAB_BYTES + CLASS_COUNT + 8};
    int fd = memfd_make("weir-compressed", header.slab_count * SLAB_BYTES, &header, sizeof header);
    if (fd < 0)
        return fail(failure, ENOMEM, "--compress: cannot make memory for compressed data: %s", strerror(-fd));
    return fd;
}

/* An entry that names a slot, and no pages yet. */
static union entry entry_at(unsigned size_class, uint32_t slab, unsigned slot)
{
    return (union entry){.size_class = (uint8_t)size_class, .slot = slot & 0x7fff, .slab = slab & 0xffffff};
}

static uint64_t slot_offset(union entry entry)
{
    return (uint64_t)entry.slab * SLAB_BYTES + entry.slot * slot_bytes(entry.size_class);
}

static uint64_t leaf_offset(const struct heap *heap, uint64_t leaf)
{
    return (uint64_t)heap->slab_count * SLAB_BYTES + leaf * LEAF_BYTES;
}

static uint64_t backed_bytes(const struct slab *slab)
{
    return round_up(slab->used * slot_bytes(slab->size_class), UNIT_PAGE_BYTES);
}

/* ---- The map ---- */

static void before_store(const struct heap *heap)
{
    if (heap->before_store)
        heap->before_store(heap->context);
}

static void punch(const struct heap *heap, uint64_t start, uint64_t end)
{
    if (start >= end)
        return;
    before_store(heap);
    (void)fallocate(heap->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)start, (off_t)(end - start));
}

static void publish(struct heap *heap, uint64_t unit, union entry entry)
{
    before_store(heap);
    /* Release: the record's bytes come before the entry that names them. */
    atomic_store_explicit(&heap->map[unit], entry.word, memory_order_release);
}

union entry heap_get(const struct heap *heap, uint64_t unit)
{
    /* Reading an empty leaf would allocate it. */
    bool is_empty = heap->leaves[unit / LEAF_UNITS].entries == 0;
    return (union entry){.word = is_empty ? 0 : atomic_load_explicit(&heap->map[unit], memory_order_relaxed)};
}

const struct record *heap_record(const struct heap *heap, union entry entry)
{
    ASSERT(entry_has_slot(entry));
    return (const void *)(heap->memory + slot_offset(entry));
}

uint64_t heap_next(const struct heap *heap, uint64_t first, uint64_t end, bool needs_slot)
{
    while (first < end) {
        const struct leaf *leaf = &heap->leaves[first / LEAF_UNITS];
        if (!(needs_slot ? leaf->slots : leaf->entries))
            first = round_down(first, LEAF_UNITS) + LEAF_UNITS;
        else if (needs_slot ? entry_has_slot(heap_get(heap, first)) : heap_get(heap, first).word != 0)
            return first;
        else
            first++;
    }
    return end;
}

/* Adds an entry to the counts of its leaf and of the gauge, or with a `sign` of -1 takes it away. */
static void count_entry(struct heap *heap, uint64_t unit, union entry entry, int sign)
{
    if (!entry.word)
        return;
    struct compress_gauge *gauge = heap->gauge;
    struct leaf *leaf = &heap->leaves[unit / LEAF_UNITS];
    uint64_t times = (uint64_t)(int64_t)sign, data_bytes = (uint64_t)page_set_count(entry.pages) * UNIT_PAGE_BYTES;
    if (leaf->entries == (sign < 0))
        gauge->held_bytes += times * LEAF_BYTES;
    leaf->entries = (uint16_t)(leaf->entries + sign);
    if (entry.is_spilled) {
        gauge->spilled_data_bytes += times * data_bytes;
        gauge->spilled_bytes += times * entry_spilled_bytes(entry);
    } else if (entry.size_class) {
        leaf->slots = (uint16_t)(leaf->slots + sign);
        gauge->data_bytes += times * data_bytes;
    }
}

/* ---- Slots ---- */

static void set_used(struct heap *heap, struct slab *slab, unsigned used)
{
    uint64_t before_bytes = backed_bytes(slab);
    slab->used = (uint16_t)used;
    heap->gauge->held_bytes += backed_bytes(slab) - before_bytes;
}

static bool take_slab(struct slab *slab, unsigned size_class)
{
    slab->units = malloc(slots_per_slab(size_class) * sizeof *slab->units);
    slab->size_class = (uint8_t)size_class;
    return slab->units;
}

static void push(struct heap *heap, uint32_t *stack, uint32_t slab)
{
    heap->slabs[slab].below = *stack;
    *stack = slab;
}

/* Frees the last slot of a class, and returns its memory. */
static void drop_last_slot(struct heap *heap, unsigned size_class)
{
    uint32_t number = heap->tops[size_class];
    struct slab *top = &heap->slabs[number];
    uint64_t start = (uint64_t)number * SLAB_BYTES, end = start + backed_bytes(top);
    set_used(heap, top, top->used - 1U);
    punch(heap, start + backed_bytes(top), end);
    if (top->used)
        return;
    free(top->units);
    top->units = NULL;
    heap->tops[size_class] = top->below;
    push(heap, &heap->free_slabs, number);
}

int heap_add(struct heap *heap, uint64_t unit, const struct record *record, union entry *entry)
{
    unsigned size_class = class_of(record);
    uint32_t *top = &heap->tops[size_class];
    if (!*top || heap->slabs[*top].used == slots_per_slab(size_class)) {
        uint32_t number = heap->free_slabs ? heap->free_slabs : heap->touched_slabs;
        if (number == heap->slab_count)
            return -ENOSPC;
        if (!take_slab(&heap->slabs[number], size_class))
            return -ENOMEM;
        if (heap->free_slabs)
            heap->free_slabs = heap->slabs[number].below;
        else
            heap->touched_slabs++;
        push(heap, top, number);
    }
    struct slab *slab = &heap->slabs[*top];
    *entry = entry_at(size_class, *top, slab->used);
    entry->pages = record->pages;
    slab->units[slab->used] = unit;
    set_used(heap, slab, slab->used + 1U);

    /* This is quicker than faulting the pages in, and a lack of memory is an error and not a signal. */
    size_t bytes = sizeof *record + record->payload_bytes;
    before_store(heap);
    if (pwrite(heap->fd, record, bytes, (off_t)slot_offset(*entry)) == (ssize_t)bytes)
        return 0;
    drop_last_slot(heap, size_class);
    return -ENOMEM;
}

/* Moves the last record of the class into a slot that no entry names, unless that slot is itself the last. */
static void fill_hole(struct heap *heap, union entry hole)
{
    const struct slab *top = &heap->slabs[heap->tops[hole.size_class]];
    if (top != &heap->slabs[hole.slab] || hole.slot != top->used - 1U) {
        uint64_t unit = top->units[top->used - 1];
        union entry moved = heap_get(heap, unit);
        before_store(heap);
        memcpy(heap->memory + slot_offset(hole), heap_record(heap, moved), slot_bytes(hole.size_class));
        moved.slab = hole.slab;
        moved.slot = hole.slot;
        publish(heap, unit, moved);
        heap->slabs[hole.slab].units[hole.slot] = unit;
    }
    drop_last_slot(heap, hole.size_class);
}

void heap_set(struct heap *heap, uint64_t unit, union entry entry)
{
    if (!entry.pages)
        entry = (union entry){.lost = entry.lost};
    union entry old = heap_get(heap, unit);
    if (old.word == entry.word)
        return;
    publish(heap, unit, entry);
    count_entry(heap, unit, entry, 1);
    count_entry(heap, unit, old, -1);
    if (entry_has_slot(old) && !(entry_has_slot(entry) && slot_offset(entry) == slot_offset(old)))
        fill_hole(heap, old);
    uint64_t leaf = unit / LEAF_UNITS;
    if (!heap->leaves[leaf].entries)
        punch(heap, leaf_offset(heap, leaf), leaf_offset(heap, leaf + 1));
}

/* ---- Opening ---- */

/* Notes that the entry's slot is the unit's. Returns -EIO if that cannot be so. `used` counts such slots for now. */
static int adopt_slot(struct heap *heap, uint64_t unit, union entry entry)
{
    if (entry.size_class >= CLASS_COUNT || !entry.size_class != !entry.pages)
        return -EIO;
    if (!entry_has_slot(entry))
        return 0;
    if (!entry.slab || entry.slab >= heap->slab_count || entry.slot >= slots_per_slab(entry.size_class))
        return -EIO;
    struct slab *slab = &heap->slabs[entry.slab];
    if (!slab->units) {
        if (!take_slab(slab, entry.size_class))
            return -ENOMEM;
        for (unsigned slot = 0; slot < slots_per_slab(entry.size_class); slot++)
            slab->units[slot] = NO_UNIT;
        heap->touched_slabs = MAX(heap->touched_slabs, entry.slab + 1U);
    }
    if (slab->size_class != entry.size_class || slab->units[entry.slot] != NO_UNIT)
        return -EIO;
    slab->units[entry.slot] = unit;
    slab->used++;
    return 0;
}

static int read_leaf(struct heap *heap, uint64_t leaf)
{
    for (uint64_t unit = leaf * LEAF_UNITS; unit < (leaf + 1) * LEAF_UNITS; unit++) {
        union entry entry = {.word = heap->map[unit]};
        int error = adopt_slot(heap, unit, entry);
        if (error == -ENOMEM)
            return error;
        if (error) {
            entry = (union entry){.lost = (page_set)~0U};
            publish(heap, unit, entry);
        }
        count_entry(heap, unit, entry, 1);
    }
    if (!heap->leaves[leaf].entries)
        punch(heap, leaf_offset(heap, leaf), leaf_offset(heap, leaf + 1));
    return 0;
}

static int read_map(struct heap *heap)
{
    int error = 0;
    for (uint64_t leaf = 0; leaf < heap->leaf_count && !error; leaf++) {
        off_t found = lseek(heap->fd, (off_t)leaf_offset(heap, leaf), SEEK_DATA);
        if (found < 0)
            return errno == ENXIO ? 0 : -errno;
        leaf = ((uint64_t)found - leaf_offset(heap, 0)) / LEAF_BYTES;
        error = leaf < heap->leaf_count ? read_leaf(heap, leaf) : 0;
    }
    return error;
}

/* Puts each slab in its class's stack, with the emptiest on top. */
static void stack_slabs(struct heap *heap)
{
    for (uint32_t number = heap->touched_slabs - 1; number > 0; number--) {
        const struct slab *slab = &heap->slabs[number];
        uint32_t *stack = slab->units ? &heap->tops[slab->size_class] : &heap->free_slabs;
        bool goes_below = slab->units && *stack && heap->slabs[*stack].used < slab->used;
        push(heap, goes_below ? &heap->slabs[*stack].below : stack, number);
    }
}

/* Takes the free slots at the end of a class out of use. */
static void drop_free_end(struct heap *heap, unsigned size_class)
{
    for (const struct slab *top; (top = &heap->slabs[heap->tops[size_class]])->units;) {
        if (top->units[top->used - 1] != NO_UNIT)
            return;
        drop_last_slot(heap, size_class);
    }
}

/* A worker that died while it added or moved a record has left a hole, or memory behind slots that are free. */
static void compact(struct heap *heap)
{
    for (uint32_t number = 1; number < heap->touched_slabs; number++) {
        struct slab *slab = &heap->slabs[number];
        unsigned used = slab->units ? slots_per_slab(slab->size_class) : 0;
        while (used && heap->tops[slab->size_class] == number && slab->units[used - 1] == NO_UNIT)
            used--;
        slab->used = 0;
        set_used(heap, slab, used);
        punch(heap, (uint64_t)number * SLAB_BYTES + backed_bytes(slab), (number + UINT64_C(1)) * SLAB_BYTES);
    }
    punch(heap, (uint64_t)heap->touched_slabs * SLAB_BYTES, leaf_offset(heap, 0));

    for (uint32_t number = 1; number < heap->touched_slabs; number++) {
        const struct slab *slab = &heap->slabs[number];
        for (unsigned slot = 0; slot < slab->used; slot++) {
            if (slab->units[slot] != NO_UNIT)
                continue;
            fill_hole(heap, entry_at(slab->size_class, number, slot));
            drop_free_end(heap, slab->size_class);
        }
    }
}

/* Makes a mapping, or enlarges one. Returns NULL if it cannot, and leaves the old one as it was. */
static void *map_more(void *old, size_t old_bytes, size_t bytes, int fd, uint64_t offset)
{
    int flags = MAP_NORESERVE | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    void *memory = old ? mremap(old, old_bytes, bytes, MREMAP_MAYMOVE)
                       : mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, fd, (off_t)offset);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    return memory;
}

int heap_grow(struct heap *heap, uint64_t unit_count)
{
    struct stat file;
    if (fstat(heap->fd, &file) < 0)
        return -errno;
    /* The map is the larger if a worker died half way through growing the disk. */
    uint64_t end = MAX(leaf_offset(heap, divide_up(unit_count, LEAF_UNITS)), (uint64_t)file.st_size);
    uint64_t count = (end - leaf_offset(heap, 0)) / LEAF_BYTES, old_count = heap->leaf_count;
    if (count == old_count)
        return 0;
    if (ftruncate(heap->fd, (off_t)end) < 0)
        return -errno;
    void *map = map_more(NULL, 0, count * LEAF_BYTES, heap->fd, leaf_offset(heap, 0));
    struct leaf *leaves =
        map ? map_more(heap->leaves, old_count * sizeof *leaves, count * sizeof *leaves, -1, 0) : NULL;
    if (!leaves) {
        if (map)
            munmap(map, count * LEAF_BYTES);
        return -ENOMEM;
    }
    if (heap->map)
        munmap((void *)heap->map, old_count * LEAF_BYTES);
    heap->map = map;
    heap->leaves = leaves;
    heap->leaf_count = count;
    return 0;
}

int heap_open(struct heap *heap, uint64_t unit_count)
{
    struct heap_header header;
    if (pread(heap->fd, &header, sizeof header, 0) != sizeof header ||
        memcmp(header.format, HEAP_FORMAT, sizeof header.format) != 0)
        return -EPROTO;
    heap->slab_count = (uint32_t)header.slab_count;
    heap->memory = map_more(NULL, 0, leaf_offset(heap, 0), heap->fd, 0);
    heap->slabs = calloc(heap->slab_count, sizeof *heap->slabs);
    if (!heap->memory || !heap->slabs)
        return -ENOMEM;
    heap->touched_slabs = 1;

    /* The cache admits writes by the gauge all the while, so the heap is counted apart and the sums are then copied. */
    struct compress_gauge *gauge = heap->gauge, counted = {0};
    heap->gauge = &counted;
    int error = heap_grow(heap, unit_count);
    if (!error)
        error = read_map(heap);
    if (!error) {
        stack_slabs(heap);
        compact(heap);
        gauge->held_bytes = counted.held_bytes;
        gauge->data_bytes = counted.data_bytes;
        gauge->spilled_bytes = counted.spilled_bytes;
        gauge->spilled_data_bytes = counted.spilled_data_bytes;
    }
    heap->gauge = gauge;
    return error;
}

void heap_close(struct heap *heap)
{
    for (uint32_t number = 0; number < heap->touched_slabs; number++)
        free(heap->slabs[number].units);
    free(heap->slabs);
    if (heap->memory)
        munmap(heap->memory, leaf_offset(heap, 0));
    if (heap->map) {
        munmap((void *)heap->map, heap->leaf_count * LEAF_BYTES);
        munmap(heap->leaves, heap->leaf_count * sizeof *heap->leaves);
    }
}
