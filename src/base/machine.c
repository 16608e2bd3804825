/* Finds what the machine and its cgroups allow this process: memory and cores. */
#include "base/base.h"

#include <libmount.h>
#include <limits.h>
#include <sched.h>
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

struct walk {
    struct libmnt_table *mounts;
    memory_limit_visitor *visit;
    void *context;
};

static void visit_group(const struct walk *walk, const struct hierarchy *hierarchy, const char *dir)
{
    uint64_t least = UINT64_MAX;
    for (size_t i = 0; i < COUNT_OF(hierarchy->limit_files) && hierarchy->limit_files[i]; i++) {
        uint64_t bytes = read_limit(dir, hierarchy->limit_files[i]);
        least = MIN(least, bytes);
    }
    if (least < memory_limit_of_ram().bytes)
        walk->visit((struct memory_limit){least, true, "the cgroup's memory limit"}, dir, walk->context);
}

/*
 * A container's mount shows only a part of the hierarchy, and that part may not hold the group. Returns how much of the
 * group's path lies above the mount, or SIZE_MAX if the mount does not show the group.
 */
static size_t hidden_length(const struct hierarchy *hierarchy, struct libmnt_fs *mount, const char *group)
{
    if (!mnt_fs_match_fstype(mount, hierarchy->type) ||
        (hierarchy->controller && !mnt_fs_match_options(mount, hierarchy->controller)))
        return SIZE_MAX;
    const char *root = mnt_fs_get_root(mount);
    size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
    return strncmp(group, root, hidden) == 0 && (!group[hidden] || group[hidden] == '/') ? hidden : SIZE_MAX;
}

/* Goes through the mount that shows the most ancestors, so that each is visited once. */
static void walk_group(const struct walk *walk, const struct hierarchy *hierarchy, const char *group)
{
    const char *target = NULL;
    size_t least_hidden = SIZE_MAX;
    struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_BACKWARD);
    struct libmnt_fs *mount;
    while (iterator && mnt_table_next_fs(walk->mounts, iterator, &mount) == 0) {
        size_t hidden = hidden_length(hierarchy, mount, group);
        if (hidden < least_hidden) {
            least_hidden = hidden;
            target = mnt_fs_get_target(mount);
        }
    }
    mnt_free_iter(iterator);

    char dir[PATH_MAX];
    if (!target ||
        snprintf(dir, sizeof dir, "%s%s", target, strcmp(group, "/") ? group + least_hidden : "") >= (int)sizeof dir)
        return;
    for (char *end = dir + strlen(dir); end; end = strrchr(dir + strlen(target), '/')) {
        *end = '\0';
        visit_group(walk, hierarchy, dir);
    }
}

/* A line is "ID:CONTROLLER,...:GROUP". */
static void walk_line(const struct walk *walk, char *line)
{
    line[strcspn(line, "\n")] = '\0';
    strsep(&line, ":");
    char *controllers = strsep(&line, ":");
    if (!line)
        return;
    if (!*controllers)
        walk_group(walk, &version_2, line);
    while (controllers)
        if (strcmp(strsep(&controllers, ","), version_1.controller) == 0)
            walk_group(walk, &version_1, line);
}

void memory_limit_walk(const char *proc_dir, memory_limit_visitor *visit, void *context)
{
    FILE *groups = open_in(proc_dir, "cgroup");
    if (!groups)
        return;
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/mountinfo", proc_dir);
    const struct walk walk = {mnt_new_table_from_file(path), visit, context};

    char line[PATH_MAX + 256];
    while (walk.mounts && fgets(line, sizeof line, groups))
        walk_line(&walk, line);
    mnt_unref_table(walk.mounts);
    (void)fclose(groups);
}

struct memory_limit memory_limit_of_ram(void)
{
    uint64_t bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    return (struct memory_limit){bytes, false, "the machine's RAM"};
}

static void keep_least(struct memory_limit limit, const char *folder, void *context)
{
    (void)folder;
    struct memory_limit *least = context;
    if (limit.bytes < least->bytes)
        *least = limit;
}

struct memory_limit memory_limit_of(const char *proc_dir)
{
    struct memory_limit least = memory_limit_of_ram();
    memory_limit_walk(proc_dir, keep_least, &least);
    return least;
}

struct memory_limit memory_limit_find(void)
{
    return memory_limit_of("/proc/self");
}

unsigned machine_count_cores(void)
{
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) < 0)
        return MACHINE_MAX_CORES; /* the machine has more than a cpu_set_t holds */
    return MIN((unsigned)CPU_COUNT(&cores), MACHINE_MAX_CORES);
}
