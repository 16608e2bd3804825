#include "base/memory_limit.h"

#include "base/macros.h"

#include <libmount.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct hierarchy {
    const char *type;
    const char *controller; /* v2 has one hierarchy for all, and names none */
    const char *limit_files[2];
};

/* memory.high kills nothing, but memory that cannot be reclaimed above it stalls the whole group. */
static const struct hierarchy version_2 = {"cgroup2", NULL, {"memory.max", "memory.high"}};
static const struct hierarchy version_1 = {"cgroup", "memory", {"memory.limit_in_bytes"}};

static FILE *open_in(const char *dir, const char *name)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", dir, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* A missing file and the word "max" both mean no limit. */
static uint64_t read_limit(const char *dir, const char *name)
{
    FILE *file = open_in(dir, name);
    if (!file)
        return UINT64_MAX;
    char text[32];
    char *end = text;
    uint64_t bytes = fgets(text, sizeof text, file) ? strtoull(text, &end, 10) : 0;
    (void)fclose(file);
    return end == text ? UINT64_MAX : bytes;
}

/* A container's mount shows only a part of the hierarchy, and that part may not hold the group. */
static uint64_t limit_through_mount(const struct hierarchy *hierarchy, struct libmnt_fs *mount, const char *group)
{
    const char *root = mnt_fs_get_root(mount);
    const char *target = mnt_fs_get_target(mount);
    size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
    char dir[PATH_MAX];
    if (strncmp(group, root, hidden) != 0 || (group[hidden] && group[hidden] != '/') ||
        snprintf(dir, sizeof dir, "%s%s", target, group + hidden) >= (int)sizeof dir)
        return UINT64_MAX;

    uint64_t least = UINT64_MAX;
    for (char *end = dir + strlen(dir); end; end = strrchr(dir + strlen(target), '/')) {
        *end = '\0';
        for (size_t i = 0; i < COUNT_OF(hierarchy->limit_files) && hierarchy->limit_files[i]; i++) {
            uint64_t bytes = read_limit(dir, hierarchy->limit_files[i]);
            least = MIN(least, bytes);
        }
    }
    return least;
}

static uint64_t limit_of_group(const struct hierarchy *hierarchy, struct libmnt_table *mounts, const char *group)
{
    uint64_t least = UINT64_MAX;
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_FORWARD);
    struct libmnt_fs *mount;
    while (iterator && mnt_table_next_fs(mounts, iterator, &mount) == 0) {
        if (!mnt_fs_match_fstype(mount, hierarchy->type) ||
            (hierarchy->controller && !mnt_fs_match_options(mount, hierarchy->controller)))
            continue;
        uint64_t bytes = limit_through_mount(hierarchy, mount, group);
        least = MIN(least, bytes);
    }
    mnt_free_iter(iterator);
    return least;
}

/* A line is "ID:CONTROLLER,...:GROUP". */
static uint64_t limit_of_line(char *line, struct libmnt_table *mounts)
{
    line[strcspn(line, "\n")] = '\0';
    strsep(&line, ":");
    char *controllers = strsep(&line, ":");
    if (!line)
        return UINT64_MAX;
    if (!*controllers)
        return limit_of_group(&version_2, mounts, line);
    while (controllers)
        if (strcmp(strsep(&controllers, ","), version_1.controller) == 0)
            return limit_of_group(&version_1, mounts, line);
    return UINT64_MAX;
}

static uint64_t cgroup_limit(const char *proc_dir)
{
    FILE *groups = open_in(proc_dir, "cgroup");
    if (!groups)
        return UINT64_MAX;
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/mountinfo", proc_dir);
    struct libmnt_table *mounts = mnt_new_table_from_file(path);

    uint64_t least = UINT64_MAX;
    char line[PATH_MAX + 256];
    while (mounts && fgets(line, sizeof line, groups)) {
        uint64_t bytes = limit_of_line(line, mounts);
        least = MIN(least, bytes);
    }
    mnt_unref_table(mounts);
    (void)fclose(groups);
    return least;
}

struct memory_limit memory_limit_of(const char *proc_dir)
{
    uint64_t ram_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t cgroup_bytes = cgroup_limit(proc_dir);
    if (cgroup_bytes < ram_bytes)
        return (struct memory_limit){cgroup_bytes, true, "the cgroup's memory limit"};
    return (struct memory_limit){ram_bytes, false, "the machine's RAM"};
}

struct memory_limit memory_limit_find(void)
{
    return memory_limit_of("/proc/self");
}
