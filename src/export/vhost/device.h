/* What a client has set up, and what each of its messages does to that. On the control loop's thread. */
#pragma once

#include "export/vhost/queue.h"

/* One message, with the descriptors that came with it. */
struct vhost_message {
    struct vhost_header header;
    union vhost_payload payload;
    struct passed_fds fds;
    size_t received_bytes;
};

/* The guest's write-cache switch. The in-flight region keeps these numbers from one worker to the next. */
enum vhost_cache_mode { VHOST_CACHE_UNKNOWN = 0, VHOST_CACHE_WRITE_BACK = 1, VHOST_CACHE_WRITE_THROUGH = 2 };

struct vhost_device {
    struct vhost_shared shared;
    struct vhost_inflight inflight;
    struct vhost_queue queues[VHOST_MAX_QUEUES];
    uint64_t features, protocol_features;
    enum vhost_cache_mode cache_mode;
    bool cache_mode_was_set; /* on this connection */
    bool has_announced_size; /* on this connection, too */
    int backend_fd;          /* the client's socket for the server's own messages, or -1 */
};

/*
 * Acts on a whole message. Returns -EINPROGRESS if queues must drain first: try again when they post `attention`. Any
 * other error should end the connection. Either way, send the reply if it has a request code.
 */
int vhost_device_handle(struct vhost_device *device, struct vhost_message *message, struct vhost_message *reply,
                        struct failure *failure);

/* Asks the client to read the configuration again. Returns false if the client has given no means to ask it. */
bool vhost_device_announce_size(struct vhost_device *device);

/* Returns whether every queue rests. If not, they will come to rest. */
bool vhost_device_drain(struct vhost_device *device);

/* Forgets the client. Every queue must be resting, or the loops and the disk must have stopped for good. */
void vhost_device_reset(struct vhost_device *device);
