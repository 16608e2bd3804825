/* The cgroup trees here are plain folders, named by a made-up mountinfo. */
#include "scratch.h"

#include "base/base.h"

#include <sys/sysinfo.h>

static uint64_t ram_bytes(void)
{
    struct sysinfo machine;
    assert_int_equal(sysinfo(&machine), 0);
    return (uint64_t)machine.totalram * machine.mem_unit;
}

static void expect_limit(uint64_t bytes)
{
    struct memory_limit limit = memory_limit_of("proc");
    assert_int_equal(limit.bytes, bytes);
    assert_int_equal(limit.from_cgroup, bytes != ram_bytes());
    assert_contains(limit.source, limit.from_cgroup ? "cgroup" : "RAM");
}

static void version_2_takes_the_least_of_the_ancestors(void **state)
{
    (void)state;
    scratch_write("proc/mountinfo", "30 1 0:26 / the\\040tree rw - cgroup2 cgroup2 rw\n");
    scratch_write("proc/cgroup", "0::/slice/a:b\n");
    scratch_write("the tree/slice/a:b/memory.max", "max\n");
    scratch_write("the tree/slice/other/memory.max", "4096\n");
    expect_limit(ram_bytes());
    scratch_write("the tree/slice/a:b/memory.max", "8388608\n");
    expect_limit(8 * MIB);
    scratch_write("the tree/slice/memory.max", "4194304\n");
    expect_limit(4 * MIB);
    scratch_write("the tree/memory.high", "2097152\n");
    expect_limit(2 * MIB);
}

static void version_1_uses_the_memory_hierarchy(void **state)
{
    (void)state;
    scratch_write("proc/mountinfo", "30 1 0:26 / pids rw - cgroup cgroup rw,pids\n"
                                    "31 1 0:27 / memory rw - cgroup cgroup rw,cpu,memory\n"
                                    "32 1 0:28 / unified rw - cgroup2 cgroup2 rw\n");
    scratch_write("proc/cgroup", "5:pids:/other\n4:cpu,memory:/job\n0::/\n");
    scratch_write("pids/job/memory.limit_in_bytes", "4096\n");
    scratch_write("memory/other/memory.limit_in_bytes", "4096\n");
    scratch_write("memory/job/memory.limit_in_bytes", "9223372036854771712\n");
    expect_limit(ram_bytes());
    scratch_write("memory/memory.limit_in_bytes", "1048576\n");
    expect_limit(MIB);
}

static void a_container_sees_a_part_of_the_tree(void **state)
{
    (void)state;
    scratch_write("proc/mountinfo", "30 1 0:26 /docker/abc tree rw - cgroup cgroup rw,memory\n");
    scratch_write("tree/memory.limit_in_bytes", "2097152\n");
    scratch_write("tree/inner/memory.limit_in_bytes", "1048576\n");
    scratch_write("proc/cgroup", "4:memory:/docker/abc\n");
    expect_limit(2 * MIB);
    scratch_write("proc/cgroup", "4:memory:/docker/abc/inner\n");
    expect_limit(MIB);
    scratch_write("proc/cgroup", "4:memory:/docker/abcdef\n");
    expect_limit(ram_bytes());
}

static void without_cgroups_it_is_the_ram(void **state)
{
    (void)state;
    expect_limit(ram_bytes());
    scratch_write("proc/cgroup", "junk\n0::/\n");
    expect_limit(ram_bytes());
    assert_in_range(memory_limit_find().bytes, MIB, ram_bytes());
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(version_2_takes_the_least_of_the_ancestors),
        SCRATCH_TEST(version_1_uses_the_memory_hierarchy),
        SCRATCH_TEST(a_container_sees_a_part_of_the_tree),
        SCRATCH_TEST(without_cgroups_it_is_the_ram),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
