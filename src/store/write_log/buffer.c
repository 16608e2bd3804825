/* The memfd that holds a log's live records, and the index that each worker builds over it. */
#include "store/write_log/buffer.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define BUFFER_MAGIC UINT64_C(0x4655425752494557) /* "WEIRWBUF" */
enum { BUFFER_VERSION = 1 };

/* A record takes at most this share of the buffer, so that several can be on their way at once. */
enum { RECORDS_PER_BUFFER = 8 };

_Static_assert(sizeof(struct buffer_state) <= LOG_BLOCK_BYTES, "the state is the memfd's first block");

static uint64_t memfd_bytes(uint64_t capacity_blocks)
{
    return (1 + capacity_blocks) * LOG_BLOCK_BYTES;
}

int buffer_create(const struct log_header *header)
{
    const struct buffer_state state = {
        .magic = BUFFER_MAGIC,
        .version = BUFFER_VERSION,
        .header = *header,
        .tail = header->tail,
        .stored = header->tail,
        .flushed = header->tail,
        .sealed = header->tail,
        .guarded_witnesses = header->known_witnesses,
    };
    return memfd_make("weir-write-log", memfd_bytes(header->reach_blocks), &state, sizeof state);
}

static int read_state(int fd, struct buffer_state *state)
{
    bool is_whole = pread(fd, state, sizeof *state, 0) == (ssize_t)sizeof *state;
    return is_whole && state->magic == BUFFER_MAGIC && state->version == BUFFER_VERSION ? 0 : -EPROTO;
}

bool write_log_is_needed(int buffer_fd)
{
    struct buffer_state state;
    return read_state(buffer_fd, &state) != 0 || state.tail != state.sealed;
}

/* ---- The index ---- */

/* Returns the link that leads to the page's slot, or else the 0 at the end of its chain. */
static uint32_t *find_link(const struct buffer *buffer, unsigned member, uint64_t page)
{
    uint64_t hash = log_key(member, page) * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    uint32_t *link = &buffer->chains[hash * buffer->capacity_blocks >> 32];
    while (*link) {
        struct buffer_slot *slot = &buffer->slots[*link - 1];
        if (slot->change.entry.page == page && slot->change.entry.member == member)
            break;
        link = &slot->next;
    }
    return link;
}

static void index_change(struct buffer *buffer, struct log_entry entry, uint64_t position)
{
    struct buffer_slot *slot = buffer_slot(buffer, position);
    *slot = (struct buffer_slot){.change = {position, entry}};
    uint32_t *link = find_link(buffer, entry.member, entry.page);
    if (*link) {
        struct buffer_slot *older = &buffer->slots[*link - 1];
        older->successor = position;
        slot->next = older->next;
    } else {
        buffer->held_pages[entry.member]++;
    }
    *link = (uint32_t)(slot - buffer->slots) + 1;
}

static bool is_indexed(const struct buffer_slot *slot)
{
    return slot->change.entry.kind && !slot->successor;
}

const struct log_change *buffer_find(const struct buffer *buffer, unsigned member, uint64_t page)
{
    uint32_t link = *find_link(buffer, member, page);
    return link ? &buffer->slots[link - 1].change : NULL;
}

static void add_to_overlap(struct buffer_overlap *overlap, const struct log_change *change)
{
    overlap->first_page = MIN(overlap->first_page, change->entry.page);
    overlap->end_position = MAX(overlap->end_position, change->position + 1);
}

/* A range may be terabytes long, so this goes through its pages or through the live slots, whichever are fewer. */
struct buffer_overlap buffer_find_overlap(const struct buffer *buffer, unsigned member, uint64_t first_page,
                                          uint64_t end_page)
{
    struct buffer_overlap overlap = {.first_page = end_page};
    if (end_page - first_page < buffer_used_blocks(buffer)) {
        for (uint64_t page = first_page; page < end_page; page++) {
            const struct log_change *change = buffer_find(buffer, member, page);
            if (change)
                add_to_overlap(&overlap, change);
        }
        return overlap;
    }
    for (uint64_t position = buffer->state->tail; position < buffer->head; position++) {
        const struct buffer_slot *slot = buffer_slot(buffer, position);
        const struct log_entry *entry = &slot->change.entry;
        if (is_indexed(slot) && entry->member == member && entry->page >= first_page && entry->page < end_page)
            add_to_overlap(&overlap, &slot->change);
    }
    return overlap;
}

/* ---- Records ---- */

void buffer_append(struct buffer *buffer, struct log_entry entry, const void *data)
{
    ASSERT(buffer_has_room(buffer) && !buffer->state->log_error);
    if (buffer->head == buffer->state->sealed)
        *buffer_slot(buffer, buffer->head++) = (struct buffer_slot){0};
    char *block = buffer_block(buffer, buffer->head);
    size_t copied_bytes = data ? entry.length : 0;
    if (data)
        memcpy(block, data, copied_bytes);
    memset(block + copied_bytes, 0, LOG_BLOCK_BYTES - copied_bytes);
    entry.checksum = log_checksum(block);
    index_change(buffer, entry, buffer->head++);

    uint64_t entry_count = buffer->head - buffer->state->sealed - 1;
    if (entry_count >= MIN(LOG_MAX_ENTRIES, buffer->capacity_blocks / RECORDS_PER_BUFFER))
        buffer_seal(buffer);
}

void buffer_seal(struct buffer *buffer)
{
    struct buffer_state *state = buffer->state;
    uint64_t position = state->sealed;
    if (position == buffer->head)
        return;
    struct log_record record;
    record.flushed = state->flushed;
    record.entry_count = (uint32_t)(buffer->head - position - 1);
    for (uint32_t at = 0; at < record.entry_count; at++)
        record.entries[at] = buffer_slot(buffer, position + 1 + at)->change.entry;
    log_encode_record(buffer_block(buffer, position), &record, state->header.run, position);
    buffer_slot(buffer, position)->record_blocks = 1 + record.entry_count;
    /* The record is whole before the next worker can see it, and that worker sees it before the fast store can. */
    state->sealed = buffer->head;
}

void buffer_retire(struct buffer *buffer, uint64_t tail)
{
    ASSERT(tail >= buffer->state->tail && tail <= buffer->state->stored);
    for (uint64_t position = buffer->state->tail; position < tail; position++) {
        const struct buffer_slot *slot = buffer_slot(buffer, position);
        if (!is_indexed(slot))
            continue;
        *find_link(buffer, slot->change.entry.member, slot->change.entry.page) = slot->next;
        buffer->held_pages[slot->change.entry.member]--;
    }
    buffer->state->tail = tail;
}

/* ---- Opening ---- */

/* The last worker's open record is dropped. No flush has covered it, so the layer's caller still has its changes. */
static int rebuild_index(struct buffer *buffer)
{
    const struct buffer_state *state = buffer->state;
    struct log_record record;
    for (buffer->head = state->tail; buffer->head < state->sealed;) {
        if (!log_decode_record(buffer_block(buffer, buffer->head), &record, &state->header, buffer->head))
            return -EBADMSG;
        *buffer_slot(buffer, buffer->head++) = (struct buffer_slot){.record_blocks = 1 + record.entry_count};
        for (uint32_t at = 0; at < record.entry_count; at++)
            index_change(buffer, record.entries[at], buffer->head++);
    }
    return 0;
}

int buffer_open(struct buffer *buffer, int fd, bool wired)
{
    struct buffer_state state;
    int error = read_state(fd, &state);
    if (error)
        return error;
    buffer->capacity_blocks = state.header.reach_blocks;
    void *memory = mmap(NULL, memfd_bytes(buffer->capacity_blocks), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return -errno;
    buffer->state = memory;
    buffer->blocks = (char *)memory + LOG_BLOCK_BYTES;
    if (wired && mlock(memory, memfd_bytes(buffer->capacity_blocks)) < 0)
        return -errno;
    buffer->slots = calloc(buffer->capacity_blocks, sizeof *buffer->slots);
    buffer->chains = calloc(buffer->capacity_blocks, sizeof *buffer->chains);
    return buffer->slots && buffer->chains ? rebuild_index(buffer) : -ENOMEM;
}

void buffer_close(struct buffer *buffer)
{
    if (buffer->state)
        munmap(buffer->state, memfd_bytes(buffer->capacity_blocks));
    free(buffer->slots);
    free(buffer->chains);
}
