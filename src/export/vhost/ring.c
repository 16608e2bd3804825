/* The device's side of a split virtqueue: its indexes, and its chains of descriptors. */
#include "export/vhost/virtio.h"

#include <endian.h>

static uint16_t read_word(const uint16_t *word, memory_order order)
{
    return le16toh(atomic_load_explicit((const _Atomic uint16_t *)word, order));
}

static void write_word(uint16_t *word, uint16_t value, memory_order order)
{
    atomic_store_explicit((_Atomic uint16_t *)word, htole16(value), order);
}

bool vhost_ring_locate(struct vhost_ring *ring, const struct vhost_memory *memory,
                       const struct vhost_ring_addresses *addresses)
{
    size_t event_bytes = ring->has_event_index ? sizeof(uint16_t) : 0;
    size_t available_bytes = sizeof *ring->available + ring->size * sizeof ring->available->ring[0] + event_bytes;
    size_t used_bytes = sizeof *ring->used + ring->size * sizeof ring->used->ring[0] + event_bytes;
    ring->descriptors = vhost_memory_find_ring(memory, addresses->descriptors, ring->size * sizeof *ring->descriptors,
                                               VRING_DESC_ALIGN_SIZE);
    ring->available = vhost_memory_find_ring(memory, addresses->available, available_bytes, VRING_AVAIL_ALIGN_SIZE);
    ring->used = vhost_memory_find_ring(memory, addresses->used, used_bytes, VRING_USED_ALIGN_SIZE);
    return ring->size && ring->descriptors && ring->available && ring->used;
}

uint16_t vhost_ring_used_index(const struct vhost_ring *ring)
{
    return read_word(&ring->used->idx, memory_order_relaxed);
}

uint16_t vhost_ring_waiting(const struct vhost_ring *ring)
{
    /* Acquire: the index is read before the entries and descriptors that it announces. */
    return (uint16_t)(read_word(&ring->available->idx, memory_order_acquire) - ring->next_available);
}

uint16_t vhost_ring_take(struct vhost_ring *ring)
{
    return read_word(&ring->available->ring[ring->next_available++ & (ring->size - 1)], memory_order_relaxed);
}

void vhost_ring_put(struct vhost_ring *ring, uint16_t head, uint32_t written_bytes)
{
    ring->used->ring[ring->next_used++ & (ring->size - 1)] =
        (struct vring_used_elem){.id = htole32(head), .len = htole32(written_bytes)};
}

bool vhost_ring_publish(struct vhost_ring *ring)
{
    uint16_t before = ring->published_used;
    ring->published_used = ring->next_used;
    /*
     * The release orders the data, the status and the entries before the index. The fence orders the index before our
     * read of whether the guest wants an interrupt. The guest writes that before it reads the index, so at least one
     * side sees the other's write.
     */
    write_word(&ring->used->idx, ring->next_used, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    if (ring->has_event_index)
        return vring_need_event(read_word(&ring->available->ring[ring->size], memory_order_relaxed), ring->next_used,
                                before);
    return !(read_word(&ring->available->flags, memory_order_relaxed) & VRING_AVAIL_F_NO_INTERRUPT);
}

void vhost_ring_ask_for_kicks(struct vhost_ring *ring)
{
    if (ring->has_event_index)
        write_word((uint16_t *)&ring->used->ring[ring->size], ring->next_available, memory_order_relaxed);
    else
        write_word(&ring->used->flags, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst); /* orders that write before the next read of the available index */
}

/* With an event index there is nothing to do: the guest stops kicking once the index has fallen behind. */
void vhost_ring_decline_kicks(struct vhost_ring *ring)
{
    if (!ring->has_event_index)
        write_word(&ring->used->flags, VRING_USED_F_NO_NOTIFY, memory_order_relaxed);
}

/* The ring's own descriptors, or an indirect table, which may lie across regions. */
struct table {
    const struct vring_desc *descriptors;
    uint64_t guest_address;
    uint32_t size, visits;
};

static const char *copy_descriptor(const struct vhost_memory *memory, struct table *table, uint16_t index,
                                   struct vring_desc *copy)
{
    if (index >= table->size)
        return "a descriptor's link points outside its table";
    if (++table->visits > MIN(table->size, VHOST_MAX_SEGMENTS))
        return "a chain of descriptors runs in a circle, or is too long";
    struct vring_desc raw;
    if (table->descriptors)
        raw = table->descriptors[index];
    else if (!vhost_memory_read(memory, table->guest_address + index * sizeof raw, &raw, sizeof raw))
        return "an indirect table is outside the guest's memory";
    atomic_signal_fence(memory_order_seq_cst); /* or the compiler could fetch a field again after it was checked */
    *copy = (struct vring_desc){le64toh(raw.addr), le32toh(raw.len), le16toh(raw.flags), le16toh(raw.next)};
    return NULL;
}

static const char *enter_table(struct table *table, const struct vring_desc *descriptor)
{
    if (!table->descriptors || descriptor->flags & VRING_DESC_F_NEXT)
        return "an indirect table is nested, or is not the last of its chain";
    uint32_t size = descriptor->len / sizeof *descriptor;
    if (descriptor->len % sizeof *descriptor || size > VHOST_MAX_SEGMENTS)
        return "an indirect table has an impossible length";
    *table = (struct table){.guest_address = descriptor->addr, .size = size};
    return NULL;
}

static void add_segments(struct vhost_chain *chain, const struct vhost_memory *memory, const struct vring_desc *buffer)
{
    for (uint64_t done = 0, part; done < buffer->len; done += part) {
        part = buffer->len - done;
        void *bytes = vhost_memory_find(memory, buffer->addr + done, &part);
        if (!bytes || chain->segment_count == VHOST_MAX_SEGMENTS) {
            chain->incomplete = true;
            return;
        }
        chain->segments[chain->segment_count++] = (struct iovec){bytes, part};
    }
}

static const char *add_buffer(struct vhost_chain *chain, const struct vhost_memory *memory,
                              const struct vring_desc *buffer)
{
    if (buffer->len == 0)
        return NULL;
    if (buffer->flags & VRING_DESC_F_WRITE) {
        uint64_t last = buffer->addr + buffer->len - 1;
        chain->last_writable = last < buffer->addr ? NULL : vhost_memory_find(memory, last, &(uint64_t){1});
        chain->writable_bytes += buffer->len;
    } else if (chain->writable_bytes) {
        return "a buffer to read follows one to write";
    } else {
        chain->readable_bytes += buffer->len;
    }
    add_segments(chain, memory, buffer);
    return NULL;
}

const char *vhost_ring_read_chain(const struct vhost_ring *ring, const struct vhost_memory *memory, uint16_t head,
                                  struct vhost_chain *chain)
{
    chain->segment_count = 0;
    chain->readable_bytes = chain->writable_bytes = 0;
    chain->last_writable = NULL;
    chain->incomplete = false;

    struct table table = {.descriptors = ring->descriptors, .size = ring->size};
    for (uint16_t index = head;;) {
        struct vring_desc descriptor;
        const char *problem = copy_descriptor(memory, &table, index, &descriptor);
        if (problem)
            return problem;
        bool is_indirect = descriptor.flags & VRING_DESC_F_INDIRECT;
        problem = is_indirect ? enter_table(&table, &descriptor) : add_buffer(chain, memory, &descriptor);
        if (problem || !(is_indirect || descriptor.flags & VRING_DESC_F_NEXT))
            return problem;
        index = is_indirect ? 0 : descriptor.next;
    }
}
