/* How much memory this process can have before the kernel reclaims hard or kills it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct memory_limit {
    uint64_t bytes;
    bool from_cgroup;
    const char *source; /* for a sentence: "the machine's RAM" or "the cgroup's memory limit" */
};

/* The least of RAM and the limits of this process's cgroup and its visible ancestors, in cgroup v1 or v2. */
struct memory_limit memory_limit_find(void);

/* The same for the process whose "cgroup" and "mountinfo" files are in proc_dir. */
struct memory_limit memory_limit_of(const char *proc_dir);

struct memory_limit memory_limit_of_ram(void);

/* Visits each of that process's cgroups whose limit is below RAM, once, from the innermost outwards. */
typedef void memory_limit_visitor(struct memory_limit limit, const char *folder, void *context);
void memory_limit_walk(const char *proc_dir, memory_limit_visitor *visit, void *context);
