/*
 * The index's hash table, and its policy.
 *
 * A segment is *spare* if it is empty, or at most half full and without hits. While there is one, every page is
 * admitted. After that, a page leaves only a *ghost* the first time that it is offered, and is admitted if it is
 * offered again before the ghost is forgotten. So a scan, which offers each page once, evicts nothing and writes
 * nothing. To make room, the segment with the fewest hits among the next few is dropped whole: no page is ever moved.
 *
 * The slots and the segments' generations are the truth. The chains and the counts follow from them.
 */
#include "store/read_cache/index.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#define INDEX_MAGIC "WEIRRIDX"

enum {
    INDEX_VERSION = 1,
    SLOTS_PER_BUCKET = 2,
    GHOST_BITS = 16,
    GHOSTS_PER_SET = 4,
    NEIGHBOUR_PAGES = 512,    /* so many adjacent pages have adjacent buckets, which spares the CPU's caches */
    EVICTION_CANDIDATES = 16, /* more find a colder segment, but make every segment forget its hits sooner */
    SLOTS_PER_LOOKUP = 8,     /* a pass over this many slots takes about as long as one lookup */
};

/* ---- The memfd ---- */

static void *take_part(const struct index *index, uint64_t *offset, uint64_t bytes)
{
    void *part = index->header ? (char *)index->header + *offset : NULL;
    *offset += round_up(bytes, sizeof(uint64_t));
    return part;
}

/* Fills in all that follows from the geometry. Without a header, only the numbers mean anything. */
static void lay_out(struct index *index)
{
    uint64_t segment_count = index->geometry.segment_count;
    uint64_t slot_count = segment_count * index->geometry.segment_pages;
    uint64_t offset = round_up(sizeof *index->header, CACHE_PAGE_BYTES);
    index->bucket_count = divide_up(slot_count, SLOTS_PER_BUCKET);
    index->ghost_set_count = divide_up(slot_count, GHOSTS_PER_SET);
    index->buffer_bytes = take_part(index, &offset, INDEX_BUFFERS * index_segment_bytes(index));
    index->segments = take_part(index, &offset, segment_count * sizeof *index->segments);
    index->slots = take_part(index, &offset, slot_count * sizeof *index->slots);
    index->ghost_sets = take_part(index, &offset, index->ghost_set_count * sizeof *index->ghost_sets);
    index->buckets = take_part(index, &offset, index->bucket_count * sizeof *index->buckets);
    index->is_spare = take_part(index, &offset, segment_count);
    index->mapped_bytes = offset;
}

uint64_t index_bytes(struct ssd_geometry geometry)
{
    struct index index = {.geometry = geometry};
    lay_out(&index);
    return index.mapped_bytes;
}

int index_create(struct ssd_geometry geometry, uint64_t run_id)
{
    struct index_header header = {
        .magic = INDEX_MAGIC, .version = INDEX_VERSION, .geometry = geometry, .save_id = run_id};
    for (unsigned member = 0; member < LAYOUT_MAX_MEMBERS; member++)
        header.unconfirmed_from[member] = NO_POSITION;
    return memfd_make("weir-read-cache", index_bytes(geometry), &header, sizeof header);
}

static int read_header(int fd, struct index_header *header)
{
    if (pread(fd, header, sizeof *header, 0) < 0)
        return -errno;
    bool is_known = memcmp(header->magic, INDEX_MAGIC, sizeof header->magic) == 0 && header->version == INDEX_VERSION;
    return is_known ? 0 : -EPROTO;
}

bool read_cache_is_saved(int index_fd)
{
    struct index_header header = {0};
    return read_header(index_fd, &header) == 0 && header.is_saved;
}

/* A process is killed between two instructions, so only the compiler could move a store across this. */
static void set_changing(struct index *index, bool is_changing)
{
    atomic_signal_fence(memory_order_seq_cst);
    index->header->is_changing = is_changing;
    atomic_signal_fence(memory_order_seq_cst);
}

/* ---- The hash table ---- */

static uint64_t hash_of(uint64_t key)
{
    uint64_t neighbourhood = key / NEIGHBOUR_PAGES;
    return XXH3_64bits(&neighbourhood, sizeof neighbourhood) + key % NEIGHBOUR_PAGES;
}

static uint32_t *bucket_of(const struct index *index, uint64_t key)
{
    return &index->buckets[hash_of(key) % index->bucket_count];
}

uint32_t index_find(const struct index *index, uint64_t key)
{
    for (uint32_t link = *bucket_of(index, key); link; link = index->slots[link - 1].next)
        if (index->slots[link - 1].key == key)
            return link - 1;
    return NO_SLOT;
}

static void review_segment(struct index *index, const struct segment *segment)
{
    bool is_of_little_use = !segment->hits && segment->live_count <= index->geometry.segment_pages / 2;
    bool is_spare = !segment->buffer && (!segment->live_count || is_of_little_use);
    uint8_t *was_spare = &index->is_spare[segment - index->segments];
    index->header->spare_count -= *was_spare;
    index->header->spare_count += is_spare;
    *was_spare = is_spare;
}

static void link_slot(struct index *index, uint32_t slot, uint32_t *bucket)
{
    index->slots[slot].next = *bucket;
    *bucket = slot + 1;
}

static void empty_slot(struct index *index, uint32_t slot)
{
    uint32_t *link = bucket_of(index, index->slots[slot].key);
    for (; *link != slot + 1; link = &index->slots[*link - 1].next)
        ASSERT(*link);
    *link = index->slots[slot].next;
    index->slots[slot].key = 0;
    index_segment_of(index, slot)->live_count--;
    index->header->live_count--;
    review_segment(index, index_segment_of(index, slot));
}

static uint32_t first_slot_of(const struct index *index, uint32_t segment)
{
    return segment * index->geometry.segment_pages;
}

/* Links all the slots that have a key. Their buckets are fetched together, or a large index would take minutes. */
static void link_segment(struct index *index, uint32_t number)
{
    struct segment *segment = &index->segments[number];
    uint32_t first = first_slot_of(index, number), *buckets[READ_CACHE_SEGMENT_PAGES] = {0};
    segment->live_count = 0;
    for (uint32_t place = 0; place < index->geometry.segment_pages; place++) {
        if (index->slots[first + place].key) {
            buckets[place] = bucket_of(index, index->slots[first + place].key);
            __builtin_prefetch(buckets[place], 1);
            segment->live_count++;
        }
    }
    for (uint32_t place = 0; place < index->geometry.segment_pages; place++)
        if (buckets[place])
            link_slot(index, first + place, buckets[place]);
    index->header->live_count += segment->live_count;
    review_segment(index, segment);
}

static void empty_segment(struct index *index, uint32_t segment)
{
    for (uint32_t slot = first_slot_of(index, segment); slot < first_slot_of(index, segment + 1); slot++)
        if (index->slots[slot].key)
            empty_slot(index, slot);
}

/* ---- Mapping, and mending after a death ---- */

/* What was in the buffers is given up, since their records may be half made. */
static void rebuild(struct index *index)
{
    struct index_header *header = index->header;
    memset(index->buckets, 0, index->bucket_count * sizeof *index->buckets);
    memset(index->is_spare, 0, index->geometry.segment_count);
    memset(header->buffers, 0, sizeof header->buffers);
    header->live_count = header->spare_count = header->filling = 0;
    for (uint32_t number = 0; number < header->touched_count; number++) {
        struct segment *segment = &index->segments[number];
        if (segment->buffer)
            memset(&index->slots[first_slot_of(index, number)], 0, index->geometry.segment_pages * sizeof(struct slot));
        atomic_signal_fence(memory_order_seq_cst); /* the keys go before the reason to drop them does */
        segment->buffer = 0;
        link_segment(index, number);
    }
    set_changing(index, false);
}

int index_map(struct index *index, int fd)
{
    struct index_header header = {0};
    int error = read_header(fd, &header);
    if (error)
        return error;
    void *memory = mmap(NULL, index_bytes(header.geometry), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return -errno;
    *index = (struct index){.header = memory, .geometry = header.geometry};
    lay_out(index);
    if (header.is_changing)
        rebuild(index);
    /* A dead worker may have taken the news of a failed flush with it (rule 4). */
    for (unsigned member = 0; member < LAYOUT_MAX_MEMBERS; member++)
        index_drop_unconfirmed(index, member);
    return 0;
}

void index_unmap(struct index *index)
{
    munmap(index->header, index->mapped_bytes);
}

/* ---- Reading ---- */

static char *place_in_buffer(const struct index *index, uint32_t slot)
{
    char *start = index_buffer_bytes(index, index_segment_of(index, slot)->buffer - 1);
    return start + slot % index->geometry.segment_pages * CACHE_PAGE_BYTES;
}

const char *index_buffered_page(const struct index *index, uint32_t slot)
{
    return index_segment_of(index, slot)->buffer ? place_in_buffer(index, slot) : NULL;
}

/* Rule 5. */
static uint32_t checksum_of(uint64_t key, uint64_t generation, const void *page)
{
    uint64_t written_key = htole64(key);
    uint64_t seed = XXH3_64bits_withSeed(&written_key, sizeof written_key, generation);
    return (uint32_t)XXH3_64bits_withSeed(page, CACHE_PAGE_BYTES, seed);
}

bool index_verifies(const struct index *index, uint32_t slot, const void *page)
{
    const struct slot *held = &index->slots[slot];
    return held->checksum == checksum_of(held->key, index_segment_of(index, slot)->generation, page);
}

void index_note_hit(struct index *index, uint32_t slot)
{
    struct segment *segment = index_segment_of(index, slot);
    set_changing(index, true);
    segment->hits += segment->hits < UINT32_MAX;
    review_segment(index, segment);
    set_changing(index, false);
}

/* ---- Ghosts. Each set is a short queue of fingerprints in one word, with the newest in the low bits. ---- */

static uint64_t *ghost_set_of(const struct index *index, uint64_t key)
{
    return &index->ghost_sets[hash_of(key) % index->ghost_set_count];
}

static uint16_t fingerprint_of(uint64_t key)
{
    return (uint16_t)(XXH3_64bits(&key, sizeof key) % UINT16_MAX + 1);
}

static void add_ghost(struct index *index, uint64_t key)
{
    uint64_t *set = ghost_set_of(index, key);
    *set = *set << GHOST_BITS | fingerprint_of(key);
}

static bool has_ghost(const struct index *index, uint64_t key)
{
    uint16_t fingerprint = fingerprint_of(key);
    for (uint64_t rest = *ghost_set_of(index, key); rest; rest >>= GHOST_BITS)
        if ((uint16_t)rest == fingerprint)
            return true;
    return false;
}

/* ---- Filling ---- */

static bool has_spare_segment(const struct index *index)
{
    return index->header->touched_count < index->geometry.segment_count || index->header->spare_count > 0;
}

/* Spare segments are taken in turn, which spreads the wear. */
static uint32_t choose_spare(struct index *index)
{
    struct index_header *header = index->header;
    uint32_t count = index->geometry.segment_count, cursor = header->spare_cursor;
    if (header->touched_count < count)
        return header->touched_count++;
    const uint8_t *found = memchr(index->is_spare + cursor, true, count - cursor);
    if (!found)
        found = memchr(index->is_spare, true, cursor);
    ASSERT(found);
    uint32_t segment = (uint32_t)(found - index->is_spare);
    header->spare_cursor = (segment + 1) % count;
    return segment;
}

/* Returns NULL if all the candidates are still in buffers. */
static struct segment *choose_victim(struct index *index)
{
    uint32_t *cursor = &index->header->eviction_cursor;
    struct segment *victim = NULL;
    uint32_t fewest_hits = 0;
    for (uint32_t seen = 0; seen < MIN(EVICTION_CANDIDATES, index->geometry.segment_count); seen++) {
        struct segment *segment = &index->segments[*cursor];
        *cursor = (*cursor + 1) % index->geometry.segment_count;
        if (segment->buffer)
            continue;
        if (!victim || segment->hits < fewest_hits ||
            (segment->hits == fewest_hits && segment->generation < victim->generation)) {
            victim = segment;
            fewest_hits = segment->hits;
        }
        segment->hits /= 2;
        review_segment(index, segment);
    }
    return victim;
}

/* Starts to fill a segment, unless no buffer is free. */
static void begin_segment(struct index *index)
{
    struct index_header *header = index->header;
    unsigned buffer = 0;
    while (buffer < INDEX_BUFFERS && header->buffers[buffer].state != BUFFER_FREE)
        buffer++;
    if (buffer == INDEX_BUFFERS)
        return;
    header->is_selective = !has_spare_segment(index);
    struct segment *segment = header->is_selective ? choose_victim(index) : &index->segments[choose_spare(index)];
    if (!segment)
        return;
    uint32_t number = (uint32_t)(segment - index->segments);
    empty_segment(index, number);
    atomic_signal_fence(memory_order_seq_cst); /* no old key may be seen with the new generation */
    *segment = (struct segment){.generation = header->next_position, .buffer = (uint16_t)(buffer + 1)};
    review_segment(index, segment);
    header->buffers[buffer] = (struct buffer){BUFFER_FILLING, number, 0};
    header->filling = buffer + 1;
}

static uint32_t next_slot(const struct index *index)
{
    const struct buffer *buffer = &index->header->buffers[index->header->filling - 1];
    return first_slot_of(index, buffer->segment) + buffer->page_count;
}

char *index_admit(struct index *index, uint64_t key)
{
    struct index_header *header = index->header;
    bool has_room = has_spare_segment(index) || (header->filling && !header->is_selective);
    if (!has_room && !has_ghost(index, key)) {
        add_ghost(index, key);
        return NULL;
    }
    if (!header->filling) {
        set_changing(index, true);
        begin_segment(index);
        set_changing(index, false);
    }
    return header->filling ? place_in_buffer(index, next_slot(index)) : NULL;
}

void index_commit(struct index *index, uint64_t key)
{
    struct index_header *header = index->header;
    struct buffer *buffer = &header->buffers[header->filling - 1];
    uint32_t slot = next_slot(index);
    uint32_t checksum = checksum_of(key, index_segment_of(index, slot)->generation, place_in_buffer(index, slot));
    set_changing(index, true);
    index->slots[slot] = (struct slot){.key = key, .checksum = checksum};
    link_slot(index, slot, bucket_of(index, key));
    index_segment_of(index, slot)->live_count++;
    header->live_count++;
    header->next_position++;
    if (++buffer->page_count == index->geometry.segment_pages) {
        buffer->state = BUFFER_FULL;
        header->filling = 0;
    }
    set_changing(index, false);
}

void index_release_buffer(struct index *index, unsigned buffer, bool is_written)
{
    struct index_header *header = index->header;
    uint32_t number = header->buffers[buffer].segment;
    set_changing(index, true);
    if (!is_written)
        empty_segment(index, number);
    index->segments[number].buffer = 0;
    review_segment(index, &index->segments[number]);
    header->buffers[buffer].state = BUFFER_FREE;
    if (header->filling == buffer + 1)
        header->filling = 0;
    set_changing(index, false);
}

/* ---- Dropping ---- */

void index_drop(struct index *index, uint32_t slot)
{
    add_ghost(index, index->slots[slot].key);
    set_changing(index, true);
    empty_slot(index, slot);
    set_changing(index, false);
}

/* A saved index is not searched for repeated keys, so a drop goes on until it finds no more. */
void index_drop_key(struct index *index, uint64_t key)
{
    for (uint32_t slot; (slot = index_find(index, key)) != NO_SLOT;)
        index_drop(index, slot);
}

void index_drop_range(struct index *index, uint64_t start, uint64_t end)
{
    uint32_t touched_slots = first_slot_of(index, index->header->touched_count);
    set_changing(index, true);
    if (end - start > touched_slots / SLOTS_PER_LOOKUP) {
        for (uint32_t slot = 0; slot < touched_slots; slot++)
            if (index->slots[slot].key >= start && index->slots[slot].key < end)
                empty_slot(index, slot);
    } else {
        for (uint64_t key = start; key < end; key++)
            for (uint32_t slot; (slot = index_find(index, key)) != NO_SLOT;)
                empty_slot(index, slot);
    }
    set_changing(index, false);
}

void index_drop_unconfirmed(struct index *index, unsigned member)
{
    uint64_t from = index->header->unconfirmed_from[member];
    if (from >= index->header->next_position)
        return;
    set_changing(index, true);
    for (uint32_t number = 0; number < index->header->touched_count; number++) {
        uint64_t confirmed_count = from - MIN(from, index->segments[number].generation);
        for (uint64_t place = confirmed_count; place < index->geometry.segment_pages; place++) {
            uint32_t slot = first_slot_of(index, number) + (uint32_t)place;
            if (index->slots[slot].key && key_member(index->slots[slot].key) == member)
                empty_slot(index, slot);
        }
    }
    set_changing(index, false);
}

/* ---- Restoring ---- */

void index_restore(struct index *index, struct segment saved, const struct slot *slots)
{
    struct index_header *header = index->header;
    uint32_t segment = header->touched_count++;
    ASSERT(segment < index->geometry.segment_count);
    index->segments[segment] = (struct segment){.generation = saved.generation, .hits = saved.hits};
    memcpy(&index->slots[first_slot_of(index, segment)], slots, index->geometry.segment_pages * sizeof *slots);
    header->next_position = MAX(header->next_position, saved.generation + index->geometry.segment_pages);
}

void index_end_restoring(struct index *index, bool keeps)
{
    if (!keeps) {
        memset(index->slots, 0, first_slot_of(index, index->header->touched_count) * sizeof *index->slots);
        index->header->touched_count = 0;
    }
    for (uint32_t segment = 0; segment < index->header->touched_count; segment++)
        link_segment(index, segment);
}
