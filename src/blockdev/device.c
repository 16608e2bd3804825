/*
 * Works on a block device of any driver: its attributes in sysfs, the devices stacked on it, its partitions, its page
 * cache and its users.
 */
#include "blockdev/internal.h"

#include "base/base.h"

#include <blkid.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/blkpg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define REQUEST_LIMIT "queue/max_sectors_kb"
#define WRITE_CACHE "queue/write_cache"
#define THROTTLE_TARGET "queue/wbt_lat_usec"
#define STRICT_LIMIT "bdi/strict_limit"

/*
 * The attributes that are saved and restored. The kernel keeps bdi/max_bytes as a ratio, and only the ratio can be put
 * back exactly.
 */
static const char *const tuned_attributes[] = {REQUEST_LIMIT, STRICT_LIMIT, "bdi/max_ratio_fine"};
_Static_assert(COUNT_OF(tuned_attributes) == COUNT_OF((struct tuning_state){0}.values), "each has a place");

static int open_attribute(const char *device, const char *name, int flags)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "/sys/class/block/%s/%s", basename(device), name);
    return open(path, flags | O_CLOEXEC);
}

struct attribute tuning_read(const char *device, const char *name)
{
    struct attribute value = {0};
    int fd = open_attribute(device, name, O_RDONLY);
    if (fd >= 0) {
        (void)!read(fd, value.text, sizeof value.text - 1);
        close(fd);
    }
    return value;
}

static void write_attribute(const char *device, const char *name, const struct attribute *value)
{
    int fd = open_attribute(device, name, O_WRONLY);
    if (fd >= 0) {
        (void)!write(fd, value->text, strnlen(value->text, sizeof value->text));
        close(fd);
    }
}

static void write_number(const char *device, const char *name, uint64_t number)
{
    struct attribute value;
    (void)snprintf(value.text, sizeof value.text, "%" PRIu64, number);
    write_attribute(device, name, &value);
}

void tuning_apply(const char *device, const struct tuning_limits *limits)
{
    if (limits->request_bytes)
        write_number(device, REQUEST_LIMIT, limits->request_bytes / KIB);
    if (limits->queue_depth) {
        write_attribute(device, "queue/scheduler", &(struct attribute){"none"});
        write_number(device, "queue/nr_requests", limits->queue_depth);
    }
    if (limits->dirty_bytes) {
        write_number(device, "bdi/max_bytes", limits->dirty_bytes);
        write_number(device, STRICT_LIMIT, 1);
    }
}

bool tuning_pass_flushes(const char *device)
{
    write_attribute(device, WRITE_CACHE, &(struct attribute){"write back"});
    return strcmp(tuning_read(device, WRITE_CACHE).text, "write back\n") == 0;
}

bool tuning_is_throttled(const char *device)
{
    return strtol(tuning_read(device, THROTTLE_TARGET).text, NULL, 10) > 0;
}

void tuning_set_throttle(const char *device, bool is_on)
{
    /* -1 stands for the kernel's default. */
    write_attribute(device, THROTTLE_TARGET, is_on ? &(struct attribute){"-1"} : &(struct attribute){"0"});
}

struct tuning_state tuning_save(const char *device)
{
    struct tuning_state state;
    for (size_t i = 0; i < COUNT_OF(tuned_attributes); i++)
        state.values[i] = tuning_read(device, tuned_attributes[i]);
    return state;
}

void tuning_restore(const char *device, const struct tuning_state *state)
{
    for (size_t i = 0; i < COUNT_OF(tuned_attributes); i++) {
        const struct attribute *value = &state->values[i];
        if (value->text[0] &&
            strncmp(tuning_read(device, tuned_attributes[i]).text, value->text, sizeof value->text) != 0)
            write_attribute(device, tuned_attributes[i], value);
    }
}

/* Real stacks are a few devices high. Loop devices are matched by name, so a cycle is not impossible. */
enum { MAX_HEIGHT = 16 };

struct walk {
    stacked_device_visitor *visit;
    void *context;
    int error;
};

/* Adds the sysfs folders that match to `found`. */
static void find_folders(struct walk *walk, const char *pattern, glob_t *found)
{
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): only GLOB_TILDE is */
    int result = glob(pattern, GLOB_ONLYDIR | (found->gl_pathv ? GLOB_APPEND : 0), NULL, found);
    if (result != 0 && result != GLOB_NOMATCH)
        walk->error = -ENOMEM;
}

static bool is_loop_on(const char *name, const struct stacked_device *below)
{
    struct attribute file = tuning_read(name, "loop/backing_file");
    file.text[strcspn(file.text, "\n")] = '\0';
    return strcmp(file.text, below->path) == 0;
}

static bool find_device(const char *name, struct stacked_device *stacked)
{
    (void)snprintf(stacked->path, sizeof stacked->path, "/dev/%s", name);
    struct attribute numbers = tuning_read(name, "dev");
    char *colon;
    unsigned major_number = (unsigned)strtoul(numbers.text, &colon, 10);
    if (*colon != ':')
        return false;
    stacked->number = makedev(major_number, (unsigned)strtoul(colon + 1, NULL, 10));
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): MAX_HEIGHT bounds it */
static void walk_from(struct walk *walk, const char *name, unsigned height)
{
    struct stacked_device stacked;
    bool exists = find_device(name, &stacked);
    if (height == MAX_HEIGHT || (!exists && height == 0))
        walk->error = exists ? -ELOOP : -ENODEV;
    if (height == MAX_HEIGHT || !exists)
        return;

    /* A partition's folder is inside its disk's, and has the disk's name at the start of its own. */
    glob_t above = {0};
    char pattern[PATH_MAX];
    (void)snprintf(pattern, sizeof pattern, "/sys/class/block/%s/%s*", name, name);
    find_folders(walk, pattern, &above);
    (void)snprintf(pattern, sizeof pattern, "/sys/class/block/%s/holders/*", name);
    find_folders(walk, pattern, &above);

    /* A loop device does not claim the device under it, so it is not among the holders. */
    size_t first_loop = above.gl_pathc;
    find_folders(walk, "/sys/block/loop*", &above);

    for (size_t i = 0; i < above.gl_pathc; i++) {
        const char *upper = basename(above.gl_pathv[i]);
        if (i < first_loop || is_loop_on(upper, &stacked))
            walk_from(walk, upper, height + 1);
    }
    globfree(&above);
    walk->visit(&stacked, walk->context);
}

int stacked_devices_walk(const char *device, stacked_device_visitor *visit, void *context)
{
    struct walk walk = {visit, context, 0};
    walk_from(&walk, basename(device), 0);
    return walk.error;
}

int stacked_device_open(const struct stacked_device *stacked)
{
    struct stat node;
    if (stat(stacked->path, &node) == 0 && (!S_ISBLK(node.st_mode) || node.st_rdev != stacked->number))
        return -ENOENT;
    int fd = open(stacked->path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? -errno : fd;
}

/* libblkid counts in units of this size, whatever the size of the device's sectors. */
enum { BLKID_UNIT_BYTES = 512 };

static void count_device(const struct stacked_device *stacked, void *count)
{
    (void)stacked;
    ++*(unsigned *)count;
}

static void add_partition(const char *device, blkid_probe probe, blkid_partition found)
{
    struct blkpg_partition partition = {
        .pno = blkid_partition_get_partno(found),
        .start = blkid_partition_get_start(found) * BLKID_UNIT_BYTES,
        .length = blkid_partition_get_size(found) * BLKID_UNIT_BYTES,
    };
    /* An extended partition overlaps the logical ones inside it, so only its start is shown, as the kernel does. */
    if (blkid_partition_is_extended(found))
        partition.length = MAX(2 * BLKID_UNIT_BYTES, blkid_probe_get_sectorsize(probe));
    struct blkpg_ioctl_arg request = {.op = BLKPG_ADD_PARTITION, .datalen = sizeof partition, .data = &partition};
    if (ioctl(blkid_probe_get_fd(probe), BLKPG, &request) < 0)
        log_line("partition %d of %s has no device: %s; check the partition table", partition.pno, device,
                 strerror(errno));
}

void partitions_read_again(const char *device)
{
    int fd = open(device, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        (void)ioctl(fd, BLKRRPART);
        close(fd);
    }
    partitions_add_missing(device);
}

void partitions_add_missing(const char *device)
{
    unsigned device_count = 0;
    if (stacked_devices_walk(device, count_device, &device_count) < 0 || device_count > 1)
        return;
    blkid_probe probe = blkid_new_probe_from_filename(device);
    blkid_partlist table = probe ? blkid_probe_get_partitions(probe) : NULL;
    for (int i = 0; table && i < blkid_partlist_numof_partitions(table); i++)
        add_partition(device, probe, blkid_partlist_get_partition(table, i));
    blkid_free_probe(probe);
}

static bool has_partition(struct attachment *attachment, uint32_t number)
{
    attachment->partition = number;
    return tuning_read(attachment_filesystem_device(attachment).text, "partition").text[0] != '\0';
}

static int check_partition(struct attachment attachment, const char *disk_description, struct failure *failure)
{
    uint32_t wanted = attachment.partition;
    if (has_partition(&attachment, wanted))
        return 0;
    char numbers[256] = "";
    for (uint32_t number = 1; number <= PARTITION_MAX_NUMBER; number++)
        if (has_partition(&attachment, number))
            (void)snprintf(numbers + strlen(numbers), sizeof numbers - strlen(numbers), "%s%" PRIu32,
                           numbers[0] ? ", " : "", number);
    if (!numbers[0])
        return fail(failure, ENXIO, "%s has no partitions; leave --partition out", disk_description);
    return fail(failure, ENXIO, "%s has no partition %" PRIu32 "; it has %s", disk_description, wanted, numbers);
}

int partitions_hold(const struct attachment *attachment, const char *disk_description, struct failure *failure)
{
    int fd = open(attachment->device, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fail(failure, EIO, "%s cannot be opened: %s", attachment->device, strerror(errno));
    (void)TEMP_FAILURE_RETRY(flock(fd, LOCK_SH));
    partitions_add_missing(attachment->device);
    int error = check_partition(*attachment, disk_description, failure);
    if (error)
        close(fd);
    return error ? error : fd;
}

void page_cache_note_loss(struct failure *loss, const char *path, int code)
{
    fail(loss, EIO,
         "the kernel could not write all that it held for %s: %s; recent changes may be lost, so see dmesg and check "
         "the data",
         path, strerror(code));
}

/* Like fsync, this reports any write-back error that nobody has seen yet, even one from before the open. */
static int write_pages(int fd)
{
    unsigned steps = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    return sync_file_range(fd, 0, 0, steps) < 0 ? -errno : 0;
}

static void write_device(const struct stacked_device *stacked, void *loss)
{
    int fd = stacked_device_open(stacked);
    if (fd < 0) {
        sync(); /* nothing else reaches the pages of a device that cannot be opened */
        return;
    }
    int error = write_pages(fd);
    close(fd);
    if (error)
        page_cache_note_loss(loss, stacked->path, -error);
}

void page_cache_write_out(const char *device, struct failure *loss)
{
    if (stacked_devices_walk(device, write_device, loss) < 0)
        sync();
}

void page_cache_drop(int device_fd)
{
    (void)ioctl(device_fd, BLKFLSBUF, 0);
}

void page_cache_forget_errors(int device_fd)
{
    (void)write_pages(device_fd);
}

/* How long to wait for a device to become free: udev and blkid open every device for a moment. */
#define CLAIM_TIMEOUT_NS SECOND_NS
enum { CLAIM_PAUSE_US = 20000 };

/*
 * Whether a link in /proc/PID/fd leads to the device or a partition. It compares names, because a stat would wait for
 * any file system that hangs.
 */
static bool leads_to(const char *link, const char *device)
{
    char target[64] = "";
    size_t length = strlen(device);
    return readlink(link, target, sizeof target - 1) > 0 && strncmp(target, device, length) == 0 &&
           (target[length] == '\0' || target[length] == 'p');
}

/* Returns the id of a process that has the device open, or 0. */
static long find_opener(const char *device)
{
    glob_t links = {0};
    long pid = 0;
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): only GLOB_TILDE is */
    if (glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &links) == 0)
        for (size_t i = 0; i < links.gl_pathc && !pid; i++)
            if (leads_to(links.gl_pathv[i], device))
                pid = strtol(links.gl_pathv[i] + strlen("/proc/"), NULL, 10);
    globfree(&links);
    return pid;
}

static int try_claim(const char *device, struct failure *failure)
{
    long pid = find_opener(device);
    if (pid)
        return fail(failure, EBUSY, "%s is busy: process %ld has it open; see \"fuser -v %s\", and try again", device,
                    pid, device);
    int fd = open(device, O_RDONLY | O_EXCL | O_CLOEXEC);
    if (fd >= 0)
        return fd;
    if (errno != EBUSY)
        return fail(failure, EIO, "%s cannot be opened: %s", device, strerror(errno));
    return fail(failure, EBUSY,
                "%s is busy: it or a partition is mounted, or part of another device; see \"lsblk %s\", and try again",
                device, device);
}

int users_claim_device(const char *device, struct failure *failure)
{
    uint64_t deadline_ns = clock_now_ns() + CLAIM_TIMEOUT_NS;
    int result;
    while ((result = try_claim(device, failure)) == -EBUSY && clock_now_ns() < deadline_ns)
        usleep(CLAIM_PAUSE_US);
    return result;
}
