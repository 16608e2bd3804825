/* Attaches, grows and detaches loop devices, and never touches one that has since gone to another user. */
#include "blockdev/internal.h"

#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/loop.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define CONTROL_PATH "/dev/loop-control"

enum { ATTACH_TRIES = 64 };

/* How long to wait for a device to go: udev and blkid open every device for a moment. */
#define DETACH_TIMEOUT_NS SECOND_NS

static int open_control(struct failure *failure)
{
    int fd = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return fail(failure, EIO, "cannot open " CONTROL_PATH ": %s (it needs the kernel's loop module, and root)",
                    strerror(errno));
    return fd;
}

int loopdev_check(struct failure *failure)
{
    int fd = open_control(failure);
    if (fd < 0)
        return fd;
    close(fd);
    if (access("/sys/block", R_OK) < 0)
        return fail(failure, EIO, "cannot read /sys/block: %s (it needs sysfs mounted)", strerror(errno));
    return 0;
}

static int configure_free_device(struct attachment *attachment, int control_fd, const struct loopdev_config *config)
{
    int number = ioctl(control_fd, LOOP_CTL_GET_FREE);
    if (number < 0)
        return -errno;
    (void)snprintf(attachment->device, sizeof attachment->device, "/dev/loop%d", number);
    int fd = open(attachment->device, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    struct loop_config request = {
        .fd = (uint32_t)config->file_fd,
        .block_size = config->sector_bytes,
        .info.lo_flags = (config->read_only ? LO_FLAGS_READ_ONLY : 0U) | (config->direct ? LO_FLAGS_DIRECT_IO : 0U) |
                         (config->partitioned ? LO_FLAGS_PARTSCAN : 0U),
    };
    memcpy(request.info.lo_file_name, attachment->tag, LO_NAME_SIZE - 1);
    int error = ioctl(fd, LOOP_CONFIGURE, &request) < 0 ? -errno : 0;
    if (!error)
        page_cache_forget_errors(fd);
    close(fd);
    return error;
}

int loopdev_attach(struct attachment *attachment, const struct loopdev_config *config, struct failure *failure)
{
    if (lseek(config->file_fd, 0, SEEK_END) < config->sector_bytes)
        return fail(failure, ERANGE, "a block device needs at least one sector of %u bytes; give a larger disk",
                    config->sector_bytes);
    int control_fd = open_control(failure);
    if (control_fd < 0)
        return control_fd;
    /* Somebody else may take the free device first. */
    int error = -EBUSY;
    for (int tries = 0; tries < ATTACH_TRIES && (error == -EBUSY || error == -ENXIO); tries++)
        error = configure_free_device(attachment, control_fd, config);
    close(control_fd);
    if (error)
        return fail(failure, EIO, "cannot set up the loop device %s: %s; it needs Linux 5.8 and its node in /dev",
                    attachment->device, strerror(-error));
    if (config->direct && tuning_read(attachment->device, "loop/dio").text[0] != '1')
        return fail(failure, EIO, "the kernel declined direct I/O on %s; \"weir serve\" works without it",
                    attachment->device);
    if (config->needs_flushes && !tuning_pass_flushes(attachment->device))
        return fail(failure, EIO,
                    "the kernel would drop flushes to %s; write \"write back\" to /sys/block/%s/queue/write_cache",
                    attachment->device, basename(attachment->device));
    attachment->usual_tuning = tuning_save(attachment->device);
    tuning_apply(attachment->device, &config->limits);
    attachment->is_unthrottled = config->never_waits && tuning_is_throttled(attachment->device);
    if (attachment->is_unthrottled)
        tuning_set_throttle(attachment->device, false);
    return 0;
}

/* This asks sysfs, because the ioctl would ask the server of the file beneath, which may be dead. */
bool loopdev_exists(const struct attachment *attachment)
{
    return attachment->device[0] && strstr(tuning_read(attachment->device, "loop/backing_file").text, attachment->tag);
}

/* While the device is open, it cannot go to another user. Returns -ENXIO if it already has. */
static int open_own_device(const struct attachment *attachment)
{
    int fd = open(attachment->device, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    if (loopdev_exists(attachment))
        return fd;
    close(fd);
    return -ENXIO;
}

/*
 * A FUSE file is already that large. But the kernel ignores the answer to a stat if a write overlaps it, so only a
 * truncation is sure to make it learn the size.
 */
int loopdev_grow(const struct attachment *attachment, int file_fd, uint64_t size_bytes)
{
    if (ftruncate(file_fd, (off_t)size_bytes) < 0)
        return -errno;
    int fd = open_own_device(attachment);
    if (fd < 0)
        return fd;
    int error = ioctl(fd, LOOP_SET_CAPACITY) < 0 ? -errno : 0;
    close(fd);
    return error;
}

/*
 * If the device has another opener, the kernel only notes the request, and detaches the device once the last close has
 * written out the page cache. If it has none, the kernel fails all further I/O at once, and any dirty pages are lost.
 */
static int ask_to_detach(const struct attachment *attachment, struct tuning_state *own_tuning)
{
    int fd = open_own_device(attachment);
    if (fd < 0)
        return fd;
    *own_tuning = tuning_save(attachment->device);
    tuning_restore(attachment->device, &attachment->usual_tuning);
    if (attachment->is_unthrottled)
        tuning_set_throttle(attachment->device, true);
    int error = ioctl(fd, LOOP_CLR_FD) < 0 ? -errno : 0;
    close(fd);
    return error;
}

/* Withdraws the request of ask_to_detach. Returns -ENXIO if the device has already gone. */
static int call_off_detach(const struct attachment *attachment, const struct tuning_state *own_tuning)
{
    int fd = open_own_device(attachment);
    if (fd < 0)
        return fd;
    struct loop_info64 status = {0};
    memcpy(status.lo_file_name, attachment->tag, LO_NAME_SIZE - 1);
    int error = ioctl(fd, LOOP_SET_STATUS64, &status) < 0 ? -errno : 0;
    if (!error)
        tuning_restore(attachment->device, own_tuning);
    if (!error && attachment->is_unthrottled)
        tuning_set_throttle(attachment->device, false);
    close(fd);
    return error;
}

/*
 * Finishes what ask_to_detach began; `error` is its result. Only the kernel knows of every opener, so a device that
 * does not go in time is taken to be in use.
 */
static int await_detach(const struct attachment *attachment, int error, const struct tuning_state *own_tuning,
                        bool force, struct failure *failure)
{
    if (!error) {
        uint64_t deadline_ns = clock_now_ns() + DETACH_TIMEOUT_NS;
        while (loopdev_exists(attachment) && clock_now_ns() < deadline_ns)
            usleep(2000);
        if (force || !loopdev_exists(attachment))
            return 0;
        error = call_off_detach(attachment, own_tuning);
    }
    if (error == -ENXIO)
        return 0;
    if (error)
        return fail(failure, EIO, "%s cannot be detached: %s", attachment->device, strerror(-error));
    return fail(failure, EBUSY,
                "%s is busy: it or a partition is open, or under another device; see \"fuser -v %s*\", and try again",
                attachment->device, attachment->device);
}

int loopdev_detach(const struct attachment *attachment, bool force, struct failure *loss, struct failure *failure)
{
    /* The claim also counts as another opener in ask_to_detach, so the pages of a late writer are not lost. */
    int claim_fd = -1;
    if (!force) {
        claim_fd = users_claim_device(attachment->device, failure);
        if (claim_fd < 0)
            return loopdev_exists(attachment) ? claim_fd : 0;
        if (loopdev_exists(attachment))
            page_cache_write_out(attachment->device, loss);
    }
    struct tuning_state own_tuning;
    int error = ask_to_detach(attachment, &own_tuning);
    if (claim_fd >= 0)
        close(claim_fd);
    return await_detach(attachment, error, &own_tuning, force, failure);
}
