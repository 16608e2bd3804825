#include "export/ublk/server.h"

#include "export/ublk/queue.h"
#include "export/ublk/wire.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* The kernel takes some tens of milliseconds to let go of a dead server, and tells nobody when it has. */
enum { RECOVERY_PAUSE_US = 5000 };

struct ublk_server {
    struct ublk_server_config config;
    struct ublk_queue *queues[UBLK_QUEUES_MAX];
    unsigned queue_count;
    pthread_t recovery; /* a thread, so that the other ways in do not wait for the kernel too */
    bool has_recovery;
    atomic_bool halting;
};

static int start_queues(struct ublk_server *server)
{
    int fd = ublk_control_open_channel(&server->config.device);
    if (fd < 0)
        return fd;
    int error = 0;
    for (unsigned i = 0; i < server->queue_count && !error; i++)
        error = ublk_queue_start(server->queues[i], fd);
    close(fd);
    return error;
}

/* Returns 1 if the device is still to be taken over, 0 if not, or a negative errno if that cannot be known. */
static int check_wanted(const struct ublk_server *server)
{
    if (server->halting)
        return 0;
    int state = ublk_control_state(&server->config.device);
    return state < 0 ? state : state == UBLK_STARTED;
}

static void *recover(void *context)
{
    struct ublk_server *server = context;
    pthread_setname_np(pthread_self(), "weir-ublk");
    const struct ublk_device *device = &server->config.device;
    int wanted, error = 0;
    while ((wanted = check_wanted(server)) > 0 && (error = ublk_control_begin_recovery(device)) == -EBUSY)
        usleep(RECOVERY_PAUSE_US);
    if (wanted == 0)
        return NULL;
    if (wanted < 0)
        error = wanted;
    if (!error)
        error = start_queues(server);
    if (!error)
        error = ublk_control_end_recovery(device);
    if (error && check_wanted(server) != 0)
        server->config.broke("take over", error);
    return NULL;
}

static int create_queues(struct ublk_server *server)
{
    const struct ublk_server_config *config = &server->config;
    for (; server->queue_count < config->device.queue_count; server->queue_count++) {
        unsigned index = server->queue_count;
        const struct ublk_queue_config queue = {config->disk, config->loops[index % config->loop_count],
                                                (uint16_t)index, config->wired, config->broke};
        int error = ublk_queue_create(&queue, &server->queues[index]);
        if (error)
            return error;
    }
    return 0;
}

static int begin(struct ublk_server *server)
{
    const struct ublk_server_config *config = &server->config;
    if (config->successor) {
        int code = pthread_create(&server->recovery, NULL, recover, server);
        server->has_recovery = code == 0;
        return -code;
    }
    int error = ublk_control_describe(&config->device, disk_size(config->disk), config->sector_bytes,
                                      disk_is_read_only(config->disk));
    return error ? error : start_queues(server);
}

int ublk_server_create(const struct ublk_server_config *config, struct ublk_server **result, struct failure *failure)
{
    if (disk_size(config->disk) < config->sector_bytes)
        return fail(failure, ERANGE, "a block device needs at least one sector of %u bytes; give a larger disk",
                    config->sector_bytes);
    struct ublk_server *server = *result = calloc(1, sizeof *server);
    if (!server)
        return fail_out_of_memory(failure);
    server->config = *config;
    int error = create_queues(server);
    if (!error)
        error = begin(server);
    if (error)
        return fail(failure, EIO, "cannot serve " UBLK_BLOCK_PREFIX "%u: %s; try --via fuse", config->device.number,
                    strerror(-error));
    return 0;
}

void ublk_server_halt(struct ublk_server *server)
{
    server->halting = true;
    if (server->has_recovery)
        pthread_join(server->recovery, NULL);
}

void ublk_server_destroy(struct ublk_server *server)
{
    for (unsigned i = 0; i < server->queue_count; i++)
        ublk_queue_destroy(server->queues[i]);
    free(server);
}
