/* Making, inheriting and aborting a FUSE connection and its mount. */
#include "export/fuse/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

/* From Linux 6.9, which is newer than the headers: FUSE_NOTIFY_RESEND, and FUSE_HAS_RESEND as a bit of flags2. */
enum { NOTIFY_RESEND = 7, FLAGS2_HAS_RESEND = 1 << (39 - 32) };

struct mount_option {
    const char *key, *value;
};

static int mount_nowhere(const char *type, const struct mount_option *options, size_t count)
{
    int context = fsopen(type, FSOPEN_CLOEXEC);
    if (context < 0)
        return -errno;
    int result = 0;
    for (size_t i = 0; i < count && result == 0; i++)
        result = fsconfig(context, options[i].value ? FSCONFIG_SET_STRING : FSCONFIG_SET_FLAG, options[i].key,
                          options[i].value, 0);
    if (result == 0)
        result = fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0);
    if (result == 0)
        result = fsmount(context, FSMOUNT_CLOEXEC, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC);
    result = result < 0 ? -errno : result;
    close(context);
    return result;
}

static int mount_device(struct fuse_channel *channel)
{
    char device[16];
    (void)snprintf(device, sizeof device, "%d", channel->device_fd);
    const struct mount_option options[] = {
        {"source", "weir"}, {"fd", device},        {"rootmode", "40700"},         {"user_id", "0"},
        {"group_id", "0"},  {"allow_other", NULL}, {"default_permissions", NULL},
    };
    int fd = mount_nowhere("fuse", options, COUNT_OF(options));
    if (fd < 0)
        return fd;
    channel->mount_fd = fd;
    struct statx root;
    if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &root) < 0)
        return -errno;
    channel->connection = root.stx_dev_minor;
    return 0;
}

static int save_greeting(struct fuse_channel *channel)
{
    /* The kernel refuses a read into a smaller buffer. */
    uint64_t buffer[FUSE_MIN_READ_BUFFER / sizeof(uint64_t)] = {0};
    ssize_t length = read(channel->device_fd, buffer, sizeof buffer);
    if (length < 0)
        return -errno;
    struct {
        struct fuse_in_header header;
        struct fuse_init_in init;
    } greeting;
    memcpy(&greeting, buffer, sizeof greeting);
    if (greeting.header.opcode != FUSE_INIT || (size_t)length > sizeof channel->greeting)
        return -EPROTO;
    memcpy(channel->greeting, buffer, (size_t)length);
    channel->greeting_bytes = (size_t)length;
    channel->can_resend = greeting.init.flags & FUSE_INIT_EXT && greeting.init.flags2 & FLAGS2_HAS_RESEND;
    return 0;
}

static int open_device(void)
{
    return open("/dev/fuse", O_RDWR | O_NONBLOCK | O_CLOEXEC);
}

static int open_channel(struct fuse_channel *channel, struct failure *failure)
{
    *channel = (struct fuse_channel){.device_fd = open_device(), .mount_fd = -1};
    if (channel->device_fd < 0)
        return fail(failure, EIO, "cannot open /dev/fuse: %s (it needs the kernel's fuse module)", strerror(errno));
    int error = mount_device(channel);
    if (!error)
        error = save_greeting(channel);
    if (!error)
        return 0;
    return fail(failure, EIO, "cannot mount FUSE: %s (it needs CAP_SYS_ADMIN and the fsopen call of Linux 5.2)",
                strerror(-error));
}

int fuse_channel_open(struct fuse_channel **result, struct failure *failure)
{
    struct fuse_channel *channel = malloc(sizeof *channel);
    if (!channel)
        return fail_out_of_memory(failure);
    int error = open_channel(channel, failure);
    if (error)
        fuse_channel_close(channel);
    else
        *result = channel;
    return error;
}

void fuse_channel_hand_over(struct handover *handover, struct fuse_channel **result)
{
    struct fuse_channel *channel = *result = handover_object(handover, *result, sizeof *channel);
    if (!channel)
        return;
    handover_fd(handover, "device", &channel->device_fd);
    handover_fd(handover, "mount", &channel->mount_fd);
    HANDOVER_VALUE(handover, "connection", channel->connection);
    HANDOVER_VALUE(handover, "can resend", channel->can_resend);
    HANDOVER_VALUE(handover, "greeting", channel->greeting);
    HANDOVER_VALUE(handover, "greeting bytes", channel->greeting_bytes);
}

uint32_t fuse_channel_connection(const struct fuse_channel *channel)
{
    return channel->connection;
}

bool fuse_channel_can_resend(const struct fuse_channel *channel)
{
    return channel->can_resend;
}

int fuse_channel_open_queue(const struct fuse_channel *channel)
{
    /* Requests taken through a clone fail when it closes. Those taken through the original wait to be sent again. */
    int fd = channel->can_resend ? fcntl(channel->device_fd, F_DUPFD_CLOEXEC, 0) : open_device();
    if (fd < 0)
        return -errno;
    uint32_t original = (uint32_t)channel->device_fd;
    if (channel->can_resend || ioctl(fd, FUSE_DEV_IOC_CLONE, &original) == 0)
        return fd;
    return close_after_error(fd);
}

int fuse_channel_resend(const struct fuse_channel *channel)
{
    const struct fuse_out_header notice = {.len = sizeof notice, .error = NOTIFY_RESEND};
    return channel->can_resend && write(channel->device_fd, &notice, sizeof notice) < 0 ? -errno : 0;
}

int fuse_channel_open_file(const struct fuse_channel *channel, const char *name, bool read_only)
{
    int fd = openat(channel->mount_fd, name, (read_only ? O_RDONLY : O_RDWR) | O_DIRECT | O_CLOEXEC);
    return fd < 0 ? -errno : fd;
}

void fuse_channel_leave(struct fuse_channel *channel)
{
    if (channel->device_fd >= 0)
        close(channel->device_fd);
    channel->device_fd = -1;
}

int fuse_channel_open_abort(uint32_t connection)
{
    /* A mount of its own, because /sys/fs/fuse/connections is often not mounted. */
    int connections = mount_nowhere("fusectl", NULL, 0);
    if (connections < 0)
        return connections;
    char path[32];
    (void)snprintf(path, sizeof path, "%u/abort", connection);
    int fd = openat(connections, path, O_WRONLY | O_CLOEXEC);
    fd = fd < 0 ? -errno : fd;
    close(connections);
    return fd;
}

void fuse_channel_abort(int abort_fd)
{
    (void)!write(abort_fd, "1", 1);
}

void fuse_channel_close(struct fuse_channel *channel)
{
    fuse_channel_leave(channel);
    int abort_fd = channel->mount_fd < 0 ? -1 : fuse_channel_open_abort(channel->connection);
    if (abort_fd >= 0) {
        fuse_channel_abort(abort_fd);
        close(abort_fd);
    }
    if (channel->mount_fd >= 0)
        close(channel->mount_fd);
    free(channel);
}
