/* Checks the rights that the server of a block device needs, and keeps it from deadlocking in memory reclaim. */
#include "blockdev/blockdev.h"

#include "base/base.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/magic.h>
#include <linux/oom.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

/*
 * The room for the page cache, divided by the most that may be dirty. A lower ratio is quicker, because the kernel
 * pauses a writer for some milliseconds each time it reaches the limit.
 *
 * In cgroup v1, reclaim waits for a page that it has met before and now finds being written, so dirty pages must be too
 * few to grow old. In cgroup v2, with its own write-back, reclaim passes over such a page, and the limit only has to
 * leave it some clean ones to take.
 */
enum { V1_PAGE_CACHE_PER_DIRTY = 16, V2_PAGE_CACHE_PER_DIRTY = 2 };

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

static void note_cgroup_version(struct memory_limit limit, const char *folder, void *is_version_2)
{
    (void)limit;
    struct statfs filesystem;
    *(bool *)is_version_2 = statfs(folder, &filesystem) == 0 && filesystem.f_type == CGROUP2_SUPER_MAGIC;
}

static unsigned page_cache_per_dirty(void)
{
    bool is_version_2 = false;
    memory_limit_walk("/proc/self", note_cgroup_version, &is_version_2);
    return is_version_2 ? V2_PAGE_CACHE_PER_DIRTY : V1_PAGE_CACHE_PER_DIRTY;
}

void rights_plan_without_shield(struct settings *settings, struct device_settings *device)
{
    ASSERT(settings->disk_count == 1);
    if (settings->page_cache_bytes == 0)
        return;
    struct disk_settings *disk = &settings->disks[0];
    device->dirty_limit_bytes = settings->page_cache_bytes / page_cache_per_dirty();
    disk->wired |= (disk->store_count > 0 || disk->spill_path) && !disk->compression;
}
