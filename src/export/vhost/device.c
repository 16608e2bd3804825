/* Checks each vhost-user message against a table of rules, and applies it to the device. */
#include "export/vhost/device.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/virtio_config.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define PROTOCOL_FEATURES                                                                                    \
    (FEATURE(VHOST_PROTOCOL_F_MQ) | FEATURE(VHOST_PROTOCOL_F_REPLY_ACK) | FEATURE(VHOST_PROTOCOL_F_CONFIG) | \
     FEATURE(VHOST_PROTOCOL_F_INFLIGHT_SHMFD) | FEATURE(VHOST_PROTOCOL_F_CONFIGURE_MEM_SLOTS) |              \
     FEATURE(VHOST_PROTOCOL_F_BACKEND_REQ))

enum {
    NUMBER_BYTES = sizeof(uint64_t),
    CONFIG_HEAD_BYTES = offsetof(union vhost_payload, config.bytes),
    TABLE_HEAD_BYTES = offsetof(union vhost_payload, table.regions),
    REGION_BYTES = sizeof(struct vhost_region_description),
    INFLIGHT_BYTES = offsetof(struct vhost_inflight_description, ring_size) + sizeof(uint16_t),
};

struct call {
    struct vhost_device *device;
    struct vhost_queue *queue; /* if the message names one */
    struct vhost_message *message, *reply;
    const union vhost_payload *in;
    struct failure *failure;
};

static int refuse(const struct call *call, const char *why)
{
    return fail(call->failure, EPROTO, "%s", why);
}

static union vhost_payload *begin_reply(const struct call *call, uint32_t size)
{
    call->reply->header = (struct vhost_header){call->message->header.request, VHOST_VERSION | VHOST_REPLY, size};
    return &call->reply->payload;
}

static int reply_with(const struct call *call, uint64_t number)
{
    begin_reply(call, NUMBER_BYTES)->number = number;
    return 0;
}

static uint64_t offered_features(const struct vhost_device *device)
{
    return vhost_block_features(&device->shared.block) | FEATURE(VIRTIO_F_VERSION_1) |
           FEATURE(VIRTIO_RING_F_INDIRECT_DESC) | FEATURE(VIRTIO_RING_F_EVENT_IDX) | FEATURE(VHOST_F_PROTOCOL_FEATURES);
}

static int get_number(const struct call *call)
{
    switch (call->message->header.request) {
    case VHOST_USER_GET_FEATURES:
        return reply_with(call, offered_features(call->device));
    case VHOST_USER_GET_PROTOCOL_FEATURES:
        return reply_with(call, PROTOCOL_FEATURES);
    case VHOST_USER_GET_QUEUE_NUM:
        return reply_with(call, VHOST_MAX_QUEUES);
    default:
        return reply_with(call, VHOST_MAX_REGIONS);
    }
}

static int set_features(const struct call *call)
{
    if (call->in->number & ~offered_features(call->device))
        return refuse(call, "it chose a feature that was not offered; live migration is one");
    call->device->features = call->in->number;
    return 0;
}

static int set_protocol_features(const struct call *call)
{
    if (call->in->number & ~PROTOCOL_FEATURES)
        return refuse(call, "it chose a protocol feature that was not offered");
    call->device->protocol_features = call->in->number;
    return 0;
}

/* Whoever connects is the owner. */
static int set_owner(const struct call *call)
{
    (void)call;
    return 0;
}

static int reset_owner(const struct call *call)
{
    for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
        vhost_queue_stop(&call->device->queues[i]);
    return 0;
}

static int set_memory_table(const struct call *call)
{
    uint32_t count = call->in->table.count;
    if (count != call->message->fds.count || call->message->header.size < TABLE_HEAD_BYTES + count * REGION_BYTES)
        return refuse(call, "its memory table does not match the descriptors that came with it");
    if (count == 0)
        return refuse(call, "it shared no memory; give the guest a memory backend with share=on");
    struct vhost_memory *memory = &call->device->shared.memory;
    vhost_memory_clear(memory);
    int error = 0;
    for (unsigned i = 0; i < count && !error; i++)
        error = vhost_memory_add(memory, &call->in->table.regions[i], call->message->fds.all[i], call->failure);
    return error;
}

static int add_region(const struct call *call)
{
    if (call->message->fds.count != 1)
        return refuse(call, "a region of memory came without its descriptor");
    return vhost_memory_add(&call->device->shared.memory, call->in->table.regions, call->message->fds.all[0],
                            call->failure);
}

static int remove_region(const struct call *call)
{
    return vhost_memory_remove(&call->device->shared.memory, call->in->table.regions, call->failure);
}

static int set_ring_size(const struct call *call)
{
    uint32_t size = call->in->ring.number;
    if (size == 0 || size > VHOST_MAX_RING_SIZE || size & (size - 1))
        return fail(call->failure, EINVAL, "it wants a queue of %u entries; use a power of two up to %d", size,
                    VHOST_MAX_RING_SIZE);
    call->queue->ring.size = (uint16_t)size;
    return 0;
}

static int set_ring_addresses(const struct call *call)
{
    call->queue->addresses = call->in->addresses;
    return 0;
}

static int set_ring_base(const struct call *call)
{
    call->queue->ring.next_available = (uint16_t)call->in->ring.number;
    return 0;
}

static int get_ring_base(const struct call *call)
{
    vhost_queue_stop(call->queue);
    union vhost_payload *out = begin_reply(call, sizeof out->ring);
    out->ring.index = call->in->ring.index;
    out->ring.number = call->queue->ring.next_available;
    return 0;
}

static int enable_ring(const struct call *call)
{
    call->queue->enabled = call->in->ring.number;
    return 0;
}

/* Sets *fd to -1 if the message says that it has none. It is made non-blocking, so that it cannot stall a loop. */
static int take_ring_descriptor(const struct call *call, int *fd)
{
    struct vhost_message *message = call->message;
    *fd = -1;
    if (call->in->number & VHOST_RING_NO_FD)
        return 0;
    if (message->fds.count != 1 || fcntl(message->fds.all[0], F_SETFL, O_NONBLOCK) < 0)
        return refuse(call, "a queue's eventfd is missing");
    *fd = passing_take(&message->fds, 0);
    return 0;
}

static bool locate_ring(struct vhost_device *device, struct vhost_queue *queue)
{
    queue->ring.has_event_index = device->features & FEATURE(VIRTIO_RING_F_EVENT_IDX);
    queue->log = vhost_inflight_log(&device->inflight, (unsigned)(queue - device->queues), queue->ring.size);
    return vhost_ring_locate(&queue->ring, &device->shared.memory, &queue->addresses);
}

static int set_kick(const struct call *call)
{
    if (!locate_ring(call->device, call->queue))
        return refuse(call, "a queue is misaligned or outside the shared memory; the guest's memory needs share=on");
    int fd, error = take_ring_descriptor(call, &fd);
    if (error)
        return error;
    return vhost_queue_start(call->queue, fd) < 0 ? fail_out_of_memory(call->failure) : 0;
}

static int set_notifier(const struct call *call)
{
    int fd, error = take_ring_descriptor(call, &fd);
    if (error)
        return error;
    if (fd < 0)
        fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); /* nobody listens to it */
    bool is_call = call->message->header.request == VHOST_USER_SET_VRING_CALL;
    error = fd < 0 ? -errno : vhost_queue_set_notifier(is_call ? &call->queue->call_fd : &call->queue->error_fd, fd);
    if (fd >= 0)
        close(fd);
    if (error)
        return fail(call->failure, -error, "cannot keep a queue's eventfd: %s", strerror(-error));
    if (is_call && call->queue->state != VHOST_QUEUE_RESTING)
        vhost_queue_notify(&call->queue->call_fd); /* the last interrupt may have gone to the old one */
    return 0;
}

static uint32_t config_offset(const struct call *call)
{
    uint32_t offset = call->in->config.offset;
    return offset >= VHOST_CONFIG_ALIAS_OFFSET ? offset - VHOST_CONFIG_ALIAS_OFFSET : offset;
}

static bool is_config_range_valid(const struct call *call)
{
    uint64_t size = call->in->config.size;
    return call->message->header.size == CONFIG_HEAD_BYTES + size && config_offset(call) + size <= VHOST_CONFIG_BYTES;
}

static int get_config(const struct call *call)
{
    if (!is_config_range_valid(call))
        return refuse(call, "it read outside the device's configuration");
    struct vhost_device *device = call->device;
    /* A guest that is only learning a new size has been running all along, and may count on writes going through. */
    if (device->cache_mode == VHOST_CACHE_UNKNOWN && !device->has_announced_size)
        device->cache_mode = VHOST_CACHE_WRITE_BACK;
    union {
        uint8_t bytes[VHOST_CONFIG_BYTES];
        struct virtio_blk_config fields;
    } space = {{0}};
    space.fields = vhost_block_config(&device->shared.block, device->cache_mode == VHOST_CACHE_WRITE_BACK);
    union vhost_payload *out = begin_reply(call, call->message->header.size);
    out->config = call->in->config;
    memcpy(out->config.bytes, space.bytes + config_offset(call), out->config.size);
    return 0;
}

/* The write-cache switch is the only field that can be written. */
static int set_config(const struct call *call)
{
    if (!is_config_range_valid(call))
        return refuse(call, "it wrote outside the device's configuration");
    size_t at = offsetof(struct virtio_blk_config, wce) - config_offset(call);
    if (at < call->in->config.size) {
        call->device->cache_mode = call->in->config.bytes[at] ? VHOST_CACHE_WRITE_BACK : VHOST_CACHE_WRITE_THROUGH;
        call->device->cache_mode_was_set = true;
    }
    return 0;
}

static void close_backend_socket(struct vhost_device *device)
{
    if (device->backend_fd >= 0)
        close(device->backend_fd);
    device->backend_fd = -1;
}

static int set_backend_socket(const struct call *call)
{
    if (call->message->fds.count != 1)
        return refuse(call, "its socket for the back end's messages is missing");
    close_backend_socket(call->device);
    call->device->backend_fd = passing_take(&call->message->fds, 0);
    return 0;
}

/* No reply is asked for, since the client reads the configuration through the main socket before it would give one. */
bool vhost_device_announce_size(struct vhost_device *device)
{
    if (device->backend_fd < 0 || !(device->protocol_features & FEATURE(VHOST_PROTOCOL_F_CONFIG)))
        return false;
    const struct vhost_header message = {VHOST_USER_BACKEND_CONFIG_CHANGE_MSG, VHOST_VERSION, 0};
    device->has_announced_size = true;
    return send(device->backend_fd, &message, sizeof message, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof message;
}

static int get_inflight(const struct call *call)
{
    struct vhost_inflight_description description = call->in->inflight;
    int fd = vhost_inflight_create(&description, call->failure);
    if (fd < 0)
        return fd;
    begin_reply(call, call->message->header.size)->inflight = description;
    call->reply->fds.all[call->reply->fds.count++] = fd;
    return 0;
}

static int set_inflight(const struct call *call)
{
    struct vhost_device *device = call->device;
    if (call->message->fds.count != 1)
        return refuse(call, "its in-flight region came without a descriptor");
    int error = vhost_inflight_open(&device->inflight, &call->in->inflight, call->message->fds.all[0], call->failure);
    if (error)
        return error;
    uint8_t noted = *vhost_inflight_cache_mode(&device->inflight);
    if (!device->cache_mode_was_set && (noted == VHOST_CACHE_WRITE_BACK || noted == VHOST_CACHE_WRITE_THROUGH))
        device->cache_mode = noted;
    return 0;
}

enum names { NAMES_NO_QUEUE, NAMES_BY_INDEX, NAMES_BY_LOW_BYTE };
enum needs { NEEDS_NOTHING, NEEDS_QUEUE_AT_REST, NEEDS_QUEUE_STOPPED, NEEDS_ALL_AT_REST };

static const struct rule {
    int (*handle)(const struct call *call);
    uint32_t least_bytes;
    enum needs needs;
    enum names names;
} rules[] = {
    [VHOST_USER_GET_FEATURES] = {.handle = get_number},
    [VHOST_USER_GET_PROTOCOL_FEATURES] = {.handle = get_number},
    [VHOST_USER_GET_QUEUE_NUM] = {.handle = get_number},
    [VHOST_USER_GET_MAX_MEM_SLOTS] = {.handle = get_number},
    [VHOST_USER_SET_OWNER] = {.handle = set_owner},
    [VHOST_USER_RESET_OWNER] = {reset_owner, 0, NEEDS_ALL_AT_REST, NAMES_NO_QUEUE},
    [VHOST_USER_SET_FEATURES] = {set_features, NUMBER_BYTES, NEEDS_ALL_AT_REST, NAMES_NO_QUEUE},
    [VHOST_USER_SET_PROTOCOL_FEATURES] = {set_protocol_features, NUMBER_BYTES, NEEDS_NOTHING, NAMES_NO_QUEUE},
    [VHOST_USER_SET_MEM_TABLE] = {set_memory_table, TABLE_HEAD_BYTES, NEEDS_ALL_AT_REST, NAMES_NO_QUEUE},
    [VHOST_USER_ADD_MEM_REG] = {add_region, TABLE_HEAD_BYTES + REGION_BYTES, NEEDS_ALL_AT_REST, NAMES_NO_QUEUE},
    [VHOST_USER_REM_MEM_REG] = {remove_region, TABLE_HEAD_BYTES + REGION_BYTES, NEEDS_ALL_AT_REST, NAMES_NO_QUEUE},
    [VHOST_USER_SET_VRING_NUM] = {set_ring_size, NUMBER_BYTES, NEEDS_QUEUE_STOPPED, NAMES_BY_INDEX},
    [VHOST_USER_SET_VRING_BASE] = {set_ring_base, NUMBER_BYTES, NEEDS_QUEUE_STOPPED, NAMES_BY_INDEX},
    [VHOST_USER_SET_VRING_ADDR] = {set_ring_addresses, sizeof(struct vhost_ring_addresses), NEEDS_QUEUE_AT_REST,
                                   NAMES_BY_INDEX},
    [VHOST_USER_GET_VRING_BASE] = {get_ring_base, NUMBER_BYTES, NEEDS_QUEUE_AT_REST, NAMES_BY_INDEX},
    [VHOST_USER_SET_VRING_ENABLE] = {enable_ring, NUMBER_BYTES, NEEDS_QUEUE_AT_REST, NAMES_BY_INDEX},
    [VHOST_USER_SET_VRING_KICK] = {set_kick, NUMBER_BYTES, NEEDS_QUEUE_AT_REST, NAMES_BY_LOW_BYTE},
    [VHOST_USER_SET_VRING_CALL] = {set_notifier, NUMBER_BYTES, NEEDS_NOTHING, NAMES_BY_LOW_BYTE},
    [VHOST_USER_SET_VRING_ERR] = {set_notifier, NUMBER_BYTES, NEEDS_NOTHING, NAMES_BY_LOW_BYTE},
    [VHOST_USER_SET_BACKEND_REQ_FD] = {.handle = set_backend_socket},
    [VHOST_USER_GET_CONFIG] = {get_config, CONFIG_HEAD_BYTES, NEEDS_NOTHING, NAMES_NO_QUEUE},
    [VHOST_USER_SET_CONFIG] = {set_config, CONFIG_HEAD_BYTES, NEEDS_NOTHING, NAMES_NO_QUEUE},
    [VHOST_USER_GET_INFLIGHT_FD] = {get_inflight, INFLIGHT_BYTES, NEEDS_NOTHING, NAMES_NO_QUEUE},
    [VHOST_USER_SET_INFLIGHT_FD] = {set_inflight, INFLIGHT_BYTES, NEEDS_ALL_AT_REST, NAMES_NO_QUEUE},
};

bool vhost_device_drain(struct vhost_device *device)
{
    bool resting = true;
    for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
        resting &= vhost_queue_drain(&device->queues[i]);
    return resting;
}

static int dispatch(struct call *call)
{
    const struct vhost_header *header = &call->message->header;
    if (header->request >= COUNT_OF(rules) || !rules[header->request].handle)
        return fail(call->failure, EPROTO, "it sent message %u, which was not negotiated", header->request);
    const struct rule *rule = &rules[header->request];
    if (header->size < rule->least_bytes)
        return fail(call->failure, EPROTO, "its message %u is too short", header->request);
    if (rule->names == NAMES_NO_QUEUE)
        return rule->needs == NEEDS_ALL_AT_REST && !vhost_device_drain(call->device) ? -EINPROGRESS
                                                                                     : rule->handle(call);

    uint64_t index = rule->names == NAMES_BY_INDEX ? call->in->ring.index : call->in->number & VHOST_RING_INDEX_MASK;
    if (index >= VHOST_MAX_QUEUES)
        return fail(call->failure, EPROTO, "it uses more than %d queues; lower num-queues", VHOST_MAX_QUEUES);
    call->queue = &call->device->queues[index];
    if (rule->needs != NEEDS_NOTHING && !vhost_queue_drain(call->queue))
        return -EINPROGRESS;
    if (rule->needs == NEEDS_QUEUE_STOPPED && call->queue->slots)
        return refuse(call, "it changed the size or base of a queue that it had not stopped");
    return rule->handle(call);
}

/*
 * A client that reconnects neither reads the write-cache switch nor sets it again, so the switch is kept in the
 * in-flight region. If it is unknown all the same, writes go through, because the guest may be counting on that.
 */
static void apply_cache_mode(struct vhost_device *device)
{
    _Atomic uint8_t *note = vhost_inflight_cache_mode(&device->inflight);
    if (note)
        *note = (uint8_t)device->cache_mode;
    bool can_flush = device->features & FEATURE(VIRTIO_BLK_F_FLUSH);
    bool has_switch = device->features & FEATURE(VIRTIO_BLK_F_CONFIG_WCE);
    device->shared.block.write_through = !can_flush || (has_switch && device->cache_mode != VHOST_CACHE_WRITE_BACK);
}

/* A ring whose memory has been removed rests until it is back, since a client replaces a region in two messages. */
static void resume_queues(struct vhost_device *device)
{
    bool all_enabled = !(device->features & FEATURE(VHOST_F_PROTOCOL_FEATURES));
    for (struct vhost_queue *queue = device->queues; queue < device->queues + VHOST_MAX_QUEUES; queue++)
        if (queue->state == VHOST_QUEUE_RESTING && queue->slots && (queue->enabled || all_enabled) &&
            locate_ring(device, queue))
            vhost_queue_serve(queue);
}

int vhost_device_handle(struct vhost_device *device, struct vhost_message *message, struct vhost_message *reply,
                        struct failure *failure)
{
    struct call call = {
        .device = device, .message = message, .reply = reply, .in = &message->payload, .failure = failure};
    int error = dispatch(&call);
    if (error == -EINPROGRESS)
        return error;
    if (!reply->header.request && message->header.flags & VHOST_NEED_REPLY &&
        device->protocol_features & FEATURE(VHOST_PROTOCOL_F_REPLY_ACK))
        reply_with(&call, error != 0);
    if (!error) {
        apply_cache_mode(device);
        resume_queues(device);
    }
    return error;
}

void vhost_device_reset(struct vhost_device *device)
{
    for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
        vhost_queue_reset(&device->queues[i]);
    vhost_memory_clear(&device->shared.memory);
    vhost_mapping_close(&device->inflight.mapping);
    device->shared.memory.lost = false;
    device->features = device->protocol_features = 0;
    device->cache_mode = VHOST_CACHE_UNKNOWN;
    device->cache_mode_was_set = device->has_announced_size = false;
    close_backend_socket(device);
}
