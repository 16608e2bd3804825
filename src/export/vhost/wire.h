/* The messages of vhost-user, as QEMU's docs/interop/vhost-user.rst gives them. They are in the host's byte order. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum vhost_request_code {
    VHOST_USER_GET_FEATURES = 1,
    VHOST_USER_SET_FEATURES = 2,
    VHOST_USER_SET_OWNER = 3,
    VHOST_USER_RESET_OWNER = 4,
    VHOST_USER_SET_MEM_TABLE = 5,
    VHOST_USER_SET_VRING_NUM = 8,
    VHOST_USER_SET_VRING_ADDR = 9,
    VHOST_USER_SET_VRING_BASE = 10,
    VHOST_USER_GET_VRING_BASE = 11,
    VHOST_USER_SET_VRING_KICK = 12,
    VHOST_USER_SET_VRING_CALL = 13,
    VHOST_USER_SET_VRING_ERR = 14,
    VHOST_USER_GET_PROTOCOL_FEATURES = 15,
    VHOST_USER_SET_PROTOCOL_FEATURES = 16,
    VHOST_USER_GET_QUEUE_NUM = 17,
    VHOST_USER_SET_VRING_ENABLE = 18,
    VHOST_USER_SET_BACKEND_REQ_FD = 21,
    VHOST_USER_GET_CONFIG = 24,
    VHOST_USER_SET_CONFIG = 25,
    VHOST_USER_GET_INFLIGHT_FD = 31,
    VHOST_USER_SET_INFLIGHT_FD = 32,
    VHOST_USER_GET_MAX_MEM_SLOTS = 36,
    VHOST_USER_ADD_MEM_REG = 37,
    VHOST_USER_REM_MEM_REG = 38,
};

/* What the server sends of its own accord, through the socket of VHOST_USER_SET_BACKEND_REQ_FD. */
enum { VHOST_USER_BACKEND_CONFIG_CHANGE_MSG = 2 };

enum { VHOST_VERSION = 1, VHOST_VERSION_MASK = 3, VHOST_REPLY = 4, VHOST_NEED_REPLY = 8 };

/* Bit numbers: the first among the device's features, the rest among the protocol's. */
enum {
    VHOST_F_PROTOCOL_FEATURES = 30,
    VHOST_PROTOCOL_F_MQ = 0,
    VHOST_PROTOCOL_F_REPLY_ACK = 3,
    VHOST_PROTOCOL_F_BACKEND_REQ = 5,
    VHOST_PROTOCOL_F_CONFIG = 9,
    VHOST_PROTOCOL_F_INFLIGHT_SHMFD = 12,
    VHOST_PROTOCOL_F_CONFIGURE_MEM_SLOTS = 15,
};

#define FEATURE(bit) (UINT64_C(1) << (bit))

enum {
    VHOST_RING_INDEX_MASK = 0xff, /* these two are in the number that comes with a ring's eventfd */
    VHOST_RING_NO_FD = 0x100,
    VHOST_MAX_QUEUES = VHOST_RING_INDEX_MASK + 1,
    VHOST_MAX_RING_SIZE = 32768, /* virtio's limit, and crosvm's default */
    VHOST_TABLE_REGIONS = 8,
    VHOST_CONFIG_BYTES = 256,
    VHOST_CONFIG_ALIAS_OFFSET = 0x100, /* where Cloud Hypervisor up to v50 looks for the configuration's start */
};

struct vhost_header {
    uint32_t request, flags, size;
};

struct vhost_region_description {
    uint64_t guest_address, size, front_end_address, file_offset;
};

struct vhost_ring_addresses {
    uint32_t index, flags;
    uint64_t descriptors, used, available, log;
};

struct vhost_inflight_description {
    uint64_t size, file_offset;
    uint16_t queue_count, ring_size;
};

union vhost_payload {
    uint64_t number;
    struct {
        uint32_t index, number;
    } ring;
    struct vhost_ring_addresses addresses;
    struct {
        uint32_t count, padding; /* a message about a single region has no count */
        struct vhost_region_description regions[VHOST_TABLE_REGIONS];
    } table;
    struct {
        uint32_t offset, size, flags;
        uint8_t bytes[VHOST_CONFIG_BYTES];
    } config;
    struct vhost_inflight_description inflight;
};
