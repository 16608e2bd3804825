#include "blockdev/users.h"

#include "base/base.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* udev and blkid open every device for a moment. */
#define TIMEOUT_NS SECOND_NS
enum { PAUSE_US = 20000 };

/* By name, since a stat would wait for any file system that hangs. */
static bool leads_to(const char *link, const char *device)
{
    char target[64] = "";
    size_t length = strlen(device);
    return readlink(link, target, sizeof target - 1) > 0 && strncmp(target, device, length) == 0 &&
           (target[length] == '\0' || target[length] == 'p');
}

/* Returns a process that has it open, or 0. */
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
    uint64_t deadline_ns = clock_now_ns() + TIMEOUT_NS;
    int result;
    while ((result = try_claim(device, failure)) == -EBUSY && clock_now_ns() < deadline_ns)
        usleep(PAUSE_US);
    return result;
}
