#include "device/rights.h"

#include "base/macros.h"
#include "base/memory_limit.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/oom.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* What the budget leaves of the limit, over the most that may be dirty. Lower is quicker, and less safe. */
enum { SPARE_PER_DIRTY = 16 };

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
    /* Asking takes the same right as setting. */
    struct memory_limit limit = memory_limit_find();
    if (device->alone || !limit.from_cgroup || prctl(PR_GET_IO_FLUSHER, 0, 0, 0, 0) >= 0)
        return;
    struct disk_settings *disk = &settings->disks[0];
    device->dirty_limit_bytes = MAX((limit.bytes - settings->memory_bytes) / SPARE_PER_DIRTY, MIB);
    disk->wired |= disk->store_count > 0 || disk->spill_path;
}
