/* A snapshot's memfd: making it, keeping pages in it, and moving them on to the spill file. */
#include "core/snapshot/state.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define SNAPSHOT_MAGIC UINT64_C(0x31504e5352494557) /* "WEIRSNP1" */
/* The largest page size of any kernel, so that all but the header can be punched. */
#define HEADER_BYTES (64 * KIB)

enum {
    LEAST_SLOTS = 16,
    MOST_SLOTS = 1 << 30,
    MOST_NODES = 1 << 20, /* they reach 4 TiB of changes that lie close together */
    CHARGE_PAGES = 64,    /* taken from the quota at a time */
    SPILL_PAGES = 64,     /* moved in one call */
};

/* ---- Making and opening ---- */

/* Fills in the counts and the length that follow from the shape. The addresses are filled in if there is a header. */
static void lay_out(struct snapshot *snapshot)
{
    snapshot->page_count = divide_up(snapshot->shape.size_bytes, FRAME_BYTES);
    snapshot->slot_count =
        clamp(MIN(snapshot->shape.room_bytes / FRAME_BYTES, snapshot->page_count), LEAST_SLOTS, MOST_SLOTS);
    snapshot->levels = 1;
    snapshot->node_room = 1;
    for (uint64_t count = snapshot->page_count; count > NODE_ENTRIES; snapshot->levels++) {
        count = divide_up(count, NODE_ENTRIES);
        snapshot->node_room = MIN(snapshot->node_room + count, MOST_NODES);
    }
    uint64_t nodes_at = HEADER_BYTES + round_up(snapshot->slot_count * sizeof(uint64_t), FRAME_BYTES);
    uint64_t slots_at = nodes_at + snapshot->node_room * sizeof(struct node);
    snapshot->mapped_bytes = slots_at + snapshot->slot_count * FRAME_BYTES;
    char *start = (char *)snapshot->header;
    if (!start)
        return;
    snapshot->slot_pages = (void *)(start + HEADER_BYTES);
    snapshot->nodes = (void *)(start + nodes_at);
    snapshot->slots = start + slots_at;
}

int snapshot_create(const struct snapshot_shape *shape)
{
    struct snapshot layout = {.shape = *shape};
    lay_out(&layout);
    const struct snapshot_header header = {.magic = SNAPSHOT_MAGIC, .shape = *shape};
    const size_t header_bytes = offsetof(struct snapshot_header, error);
    return memfd_make_sealed("weir-snapshot", layout.mapped_bytes, &header, header_bytes);
}

int snapshot_open(int fd, struct snapshot **result)
{
    struct snapshot_header header = {0};
    struct stat file;
    if (pread(fd, &header, offsetof(struct snapshot_header, error), 0) < 0 || fstat(fd, &file) < 0)
        return -errno;
    struct snapshot opened = {.shape = header.shape};
    lay_out(&opened);
    if (header.magic != SNAPSHOT_MAGIC || opened.mapped_bytes != (uint64_t)file.st_size)
        return -EPROTO;
    opened.header = mmap(NULL, opened.mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (opened.header == MAP_FAILED)
        return -errno;
    madvise(opened.header, opened.mapped_bytes, MADV_DONTDUMP);
    lay_out(&opened);
    *result = malloc(sizeof **result);
    if (!*result) {
        munmap(opened.header, opened.mapped_bytes);
        return -ENOMEM;
    }
    **result = opened;
    return 0;
}

void snapshot_close(struct snapshot *snapshot)
{
    if (snapshot)
        munmap(snapshot->header, snapshot->mapped_bytes);
    free(snapshot);
}

const struct snapshot_shape *snapshot_shape(const struct snapshot *snapshot)
{
    return &snapshot->shape;
}

int snapshot_error(const struct snapshot *snapshot)
{
    return snapshot->header->error;
}

void snapshot_fail(struct snapshot *snapshot, int error)
{
    ASSERT(error < 0);
    atomic_compare_exchange_strong(&snapshot->header->error, &(int32_t){0}, error);
    /* A reader that sees any later change of the source must see the failure too (rule 3). */
    atomic_thread_fence(memory_order_release);
}

uint64_t snapshot_kept_bytes(const struct snapshot *snapshot)
{
    return snapshot_error(snapshot) ? 0 : snapshot->header->head * FRAME_BYTES;
}

bool snapshot_is_current(const struct snapshot *snapshot)
{
    return !snapshot->header->has_entries && !snapshot->header->first_wanted_page && !snapshot_error(snapshot);
}

void snapshot_give_up_before(struct snapshot *snapshot, uint64_t offset)
{
    snapshot->header->first_wanted_page = offset / FRAME_BYTES;
}

bool snapshot_wants_page(const struct snapshot *snapshot, uint64_t page)
{
    return !snapshot_error(snapshot) && page < snapshot->page_count && page >= snapshot->header->first_wanted_page;
}

/* ---- The map ---- */

static unsigned index_at(uint64_t page, unsigned level)
{
    return page >> level * NODE_BITS & (NODE_ENTRIES - 1);
}

/* Follows the page's path as far as it has nodes, and returns the last word on it. At level 0 that is its entry. */
static _Atomic uint32_t *descend(const struct snapshot *snapshot, uint64_t page, unsigned *level)
{
    uint32_t node = 0;
    for (*level = snapshot->levels - 1;; --*level) {
        _Atomic uint32_t *word = &snapshot->nodes[node].entries[index_at(page, *level)];
        if (*level == 0)
            return word;
        node = atomic_load_explicit(word, memory_order_acquire);
        if (node == 0 || node >= snapshot->node_room)
            return word;
    }
}

uint32_t snapshot_find(const struct snapshot *snapshot, uint64_t page, uint64_t *end)
{
    unsigned level;
    const _Atomic uint32_t *word = descend(snapshot, page, &level);
    *end = round_up(page + 1, UINT64_C(1) << level * NODE_BITS);
    /* Acquire: a slot is filled before an entry names it. */
    return level ? ENTRY_NONE : atomic_load_explicit(word, memory_order_acquire);
}

bool snapshot_has_page(const struct snapshot *snapshot, uint64_t page)
{
    return snapshot_find(snapshot, page, &(uint64_t){0}) != ENTRY_NONE;
}

/* ---- Memory ---- */

/* A ring counts in full from the start. The map of changes that lie close together is small, and is not counted. */
static uint64_t pages_in_ram(const struct snapshot *snapshot)
{
    uint64_t slots = snapshot->shape.spills ? snapshot->slot_count : snapshot->header->head;
    uint64_t nodes = snapshot->header->node_count, free_nodes = slots / (NODE_ENTRIES / 2) + LEAST_SLOTS;
    return slots + (snapshot->shape.spills ? 0 : nodes - MIN(nodes, free_nodes));
}

uint64_t snapshot_most_pages(const struct snapshot *snapshot)
{
    return snapshot->shape.spills || snapshot_error(snapshot) ? 0 : snapshot->page_count + snapshot->node_room;
}

static void charge(struct snapshot *snapshot, uint64_t pages)
{
    snapshot->charged_pages = pages;
    if (snapshot->quota)
        quota_note(snapshot->quota, snapshot->share, QUOTA_KEPT, pages);
}

void snapshot_charge_to(struct snapshot *snapshot, struct quota *quota, unsigned share)
{
    snapshot->share = share;
    snapshot->quota = quota;
    charge(snapshot, snapshot_error(snapshot) ? 0 : MAX(snapshot->charged_pages, pages_in_ram(snapshot)));
}

void snapshot_discard(struct snapshot *snapshot)
{
    ASSERT(snapshot_error(snapshot));
    /* A failure only leaves the memory in use. */
    (void)madvise((char *)snapshot->header + HEADER_BYTES, snapshot->mapped_bytes - HEADER_BYTES, MADV_REMOVE);
    charge(snapshot, 0);
}

uint64_t snapshot_clone_room_frames(const struct snapshot *snapshot)
{
    if (!snapshot->shape.ceiling_bytes)
        return UINT64_MAX;
    uint64_t ceiling = snapshot->shape.ceiling_bytes / FRAME_BYTES;
    uint64_t used = (snapshot_error(snapshot) ? 0 : pages_in_ram(snapshot)) + snapshot->header->clone_frames;
    return ceiling - MIN(ceiling, used);
}

void snapshot_note_clone_frames(struct snapshot *snapshot, uint64_t frames)
{
    snapshot->header->clone_frames = frames;
}

/*
 * Whether one more slot or node may be used. A ring has been paid for, and its map is a thousandth of what it spills.
 */
static bool may_grow(struct snapshot *snapshot)
{
    if (snapshot->shape.spills)
        return true;
    if (snapshot_clone_room_frames(snapshot) == 0)
        return false;
    uint64_t pages = pages_in_ram(snapshot);
    if (snapshot->quota && pages >= snapshot->charged_pages) {
        uint64_t room = quota_room_for(snapshot->quota, snapshot->share, QUOTA_KEPT);
        charge(snapshot, snapshot->charged_pages + MIN(CHARGE_PAGES, room));
    }
    return !snapshot->quota || pages < snapshot->charged_pages;
}

/* ---- Keeping ---- */

static void count_up(const struct snapshot *snapshot, _Atomic uint64_t *counter)
{
    arena_store(snapshot->arena, counter, *counter + 1);
}

/* As arena_store, for a word of the map. */
static void set_word(const struct snapshot *snapshot, _Atomic uint32_t *word, uint32_t value)
{
    if (snapshot->arena->before_store)
        snapshot->arena->before_store(snapshot->arena->context);
    atomic_store_explicit(word, value, memory_order_release);
    atomic_thread_fence(memory_order_release);
}

/* Adds the nodes that the page's path lacks. Returns NULL if there is no room for them. */
static _Atomic uint32_t *make_entry(struct snapshot *snapshot, uint64_t page)
{
    for (;;) {
        unsigned level;
        _Atomic uint32_t *word = descend(snapshot, page, &level);
        if (level == 0)
            return word;
        uint64_t node = snapshot->header->node_count + 1;
        if (node >= snapshot->node_room || !may_grow(snapshot))
            return NULL;
        count_up(snapshot, &snapshot->header->node_count);
        set_word(snapshot, word, (uint32_t)node);
    }
}

static uint32_t entry_of_slot(const struct snapshot *snapshot, uint64_t slot)
{
    return (uint32_t)(ENTRY_FIRST_SLOT + slot % snapshot->slot_count);
}

static bool is_full(const struct snapshot *snapshot)
{
    return snapshot->header->head - snapshot->header->tail >= snapshot->slot_count;
}

/* Whether a full ring is worth waiting for. */
static bool is_being_emptied(struct snapshot *snapshot, uint64_t now_ns)
{
    uint64_t tail = snapshot->header->tail;
    if (!snapshot->stalled_until_ns || tail != snapshot->stalled_tail) {
        snapshot->stalled_tail = tail;
        snapshot->stalled_until_ns = now_ns + SNAPSHOT_SPILL_TIMEOUT_NS;
    }
    return now_ns < snapshot->stalled_until_ns;
}

/* The head moves last, or a reader could take the slot for unused and hand it back. snapshot_attach completes that. */
static void fill_slot(struct snapshot *snapshot, _Atomic uint32_t *entry, uint64_t page, const char *bytes)
{
    uint64_t slot = snapshot->header->head;
    memcpy(snapshot_slot(snapshot, slot), bytes, FRAME_BYTES);
    snapshot->slot_pages[slot % snapshot->slot_count] = page;
    set_word(snapshot, entry, entry_of_slot(snapshot, slot));
    count_up(snapshot, &snapshot->header->head);
}

bool snapshot_keep(struct snapshot *snapshot, uint64_t page, const char *bytes, uint64_t now_ns)
{
    ASSERT_SLOW(page < snapshot->page_count && !snapshot_has_page(snapshot, page));
    bool is_zero = is_all_zero(bytes, FRAME_BYTES), lacks_slot = !is_zero && is_full(snapshot);
    if (lacks_slot && snapshot->shape.spills) {
        if (is_being_emptied(snapshot, now_ns))
            return false;
        snapshot_fail(snapshot, STORE_SNAPSHOT_STALLED);
        return true;
    }
    if (!snapshot->header->has_entries)
        arena_store(snapshot->arena, &snapshot->header->has_entries, 1);
    _Atomic uint32_t *entry = make_entry(snapshot, page);
    if (entry && is_zero)
        set_word(snapshot, entry, ENTRY_ZERO);
    else if (entry && !lacks_slot && may_grow(snapshot))
        fill_slot(snapshot, entry, page, bytes);
    else
        snapshot_fail(snapshot, STORE_SNAPSHOT_FULL);
    return true;
}

/* The entry of the page that the slot was last filled for, or NULL. */
static _Atomic uint32_t *entry_in_slot(const struct snapshot *snapshot, uint64_t slot, uint64_t *page)
{
    unsigned level;
    *page = snapshot->slot_pages[slot % snapshot->slot_count];
    _Atomic uint32_t *word = descend(snapshot, *page, &level);
    return level == 0 && *page < snapshot->page_count ? word : NULL;
}

void snapshot_attach(struct snapshot *snapshot, const struct arena *arena)
{
    snapshot->arena = arena;
    /* This is asked first: once the head's slot is free, no entry of an earlier lap names it. */
    if (!is_full(snapshot)) {
        uint64_t page, head = snapshot->header->head;
        const _Atomic uint32_t *entry = entry_in_slot(snapshot, head, &page);
        if (entry && *entry == entry_of_slot(snapshot, head))
            count_up(snapshot, &snapshot->header->head);
    }
    arena_store(arena, &snapshot->header->generation, arena_generation(arena));
}

/* ---- Spilling ---- */

/*
 * Another reader may be at the same slot, and may have handed it back already. So the copy counts only if the tail has
 * not moved since, and then both write the same bytes to the same place.
 */
static int spill_slot(struct snapshot *snapshot, uint64_t slot, int spill_fd)
{
    char bytes[FRAME_BYTES];
    uint64_t page;
    _Atomic uint32_t *entry = entry_in_slot(snapshot, slot, &page);
    memcpy(bytes, snapshot_slot(snapshot, slot), FRAME_BYTES);
    atomic_thread_fence(memory_order_acquire);
    if (snapshot->header->tail != slot || snapshot_error(snapshot))
        return 0;
    if (!entry || pwrite(spill_fd, bytes, FRAME_BYTES, (off_t)(page * FRAME_BYTES)) != FRAME_BYTES)
        return STORE_SNAPSHOT_UNSPILLED;
    *entry = ENTRY_SPILLED;
    atomic_compare_exchange_strong(&snapshot->header->tail, &slot, slot + 1);
    return 0;
}

bool snapshot_spill(struct snapshot *snapshot, int spill_fd)
{
    unsigned moved = 0;
    for (; moved < SPILL_PAGES && !snapshot_error(snapshot); moved++) {
        uint64_t tail = snapshot->header->tail;
        if (snapshot->header->head - tail <= snapshot->slot_count / 4)
            break;
        int error = spill_slot(snapshot, tail, spill_fd);
        if (error)
            snapshot_fail(snapshot, error);
    }
    return moved > 0;
}
