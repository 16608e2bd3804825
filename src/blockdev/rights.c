/* Checks the rights that the server of a block device needs, and keeps it from deadlocking in memory reclaim. */
#include "blockdev/blockdev.h"

#include "base/base.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/oom.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The room for the page cache, divided by the most that may be dirty. A lower ratio is quicker, and less safe. */
enum { PAGE_CACHE_PER_DIRTY = 16 };

bool rights_allow_devices(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    return syscall(SYS_capget, &header, sets) == 0 &&
           sets[CAP_TO_INDEX(CAP_SYS_ADMIN)].effective & CAP_TO_MASK(CAP_SYS_ADMIN);
}

bool rights_shield_from_reclaim(void)
{
    int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
    if (fd >= 0) {
        (void)dprintf(fd, "%d", OOM_SCORE_ADJ_MIN);
        close(fd);
    }
    return prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0) == 0;
}

void rights_plan_without_shield(struct settings *settings, struct device_settings *device)
{
    ASSERT(settings->disk_count == 1);
    if (settings->page_cache_bytes == 0)
        return;
    struct disk_settings *disk = &settings->disks[0];
    device->dirty_limit_bytes = settings->page_cache_bytes / PAGE_CACHE_PER_DIRTY;
    disk->wired |= disk->store_count > 0 || disk->spill_path;
}
