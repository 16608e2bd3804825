"""What servers agree to start, alone and together, must fit the limits over them."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import devices
from harness import GIB, MIB, WEIR, run, wait_until, weir


class Cgroup:
    """A new memory cgroup, below the test's own or below `parent`."""

    def __init__(self, rig, limit_bytes, parent=None, name="inner"):
        memberships = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        self.is_version_1 = "memory" in memberships
        own = "/sys/fs/cgroup" + (f"/memory{memberships['memory']}" if self.is_version_1 else memberships[""])
        self.path = parent.path / name if parent else Path(own, rig.folder.name)
        try:
            if parent and not self.is_version_1:
                (parent.path / "cgroup.subtree_control").write_text("+memory")
            self.path.mkdir()
            rig.callback(wait_until, lambda: run("rmdir", self.path, status=None).returncode == 0, "an empty cgroup")
            with (self.path / ("memory.limit_in_bytes" if self.is_version_1 else "memory.max")).open("r+") as limit:
                limit.write(str(limit_bytes))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")
        self.wrapper = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', self.path / "cgroup.procs"]

    def killed_nothing(self):
        return (
            "oom_kill 0" in (self.path / ("memory.oom_control" if self.is_version_1 else "memory.events")).read_text()
        )

    def refusal(self, *arguments):
        return run(*self.wrapper, WEIR, "serve", *arguments, status=1).stderr


def largest_budget(refusal):
    return re.search(r"give at most (\w+)", refusal)[1]


def use_all(handle):
    size = handle.get_size()
    for offset in range(0, size, 16 * MIB):
        handle.pread(16 * MIB, offset)
    for offset in range(0, size, 16 * MIB):
        handle.pwrite(b"x" * 16 * MIB, offset)


@pytest.mark.unsanitized
def test_the_buffers_of_many_disks_are_counted(rig):
    group, config = Cgroup(rig, 160 * MIB), rig.folder / "weir.conf"

    def describe(count):
        config.write_text("".join(f"[disk d{n}]\nstore = {rig.image(f'd{n}', 32 * MIB)}\n" for n in range(count)))

    describe(32)
    assert "not enough memory" in group.refusal("--config", config, "--memory", "96M")
    describe(8)
    budget = largest_budget(group.refusal("--config", config, "--memory", "104M"))
    server = rig.serve("--config", config, "--memory", budget, wrapper=group.wrapper)
    for number in range(8):
        use_all(server.connect(f"d{number}"))
    assert group.killed_nothing()


@pytest.mark.unsanitized
def test_default_budgets_shrink_and_then_are_refused(rig):
    group, servers = Cgroup(rig, 256 * MIB), []
    with pytest.raises(AssertionError, match="other Weir servers have"):
        for number in range(8):
            servers.append(rig.serve(rig.image(f"d{number}", 64 * MIB), wrapper=group.wrapper))
    budgets = [server.status()["memory_bytes"] for server in servers]
    assert budgets[0] == 64 * MIB and len(budgets) >= 2 and budgets == sorted(budgets, reverse=True)
    for server in servers:
        use_all(server.connect())
    assert group.killed_nothing()


def test_of_simultaneous_starts_only_those_that_fit_succeed(rig):
    group = Cgroup(rig, 1024 * MIB)
    starts = [rig.spawn(*group.wrapper, WEIR, "serve", "--size", "400M", "--memory", "400M") for _ in range(8)]
    wait_until(lambda: all(start.output or not start.is_running() for start in starts), "each to start or fail")
    assert sum(start.is_running() for start in starts) == 2


def test_a_promise_outlasts_a_worker_and_ends_with_its_server(rig):
    group, most = Cgroup(rig, 512 * MIB), ["--size", "300M", "--memory", "300M"]
    server = rig.serve(*most, wrapper=group.wrapper)
    weir("restart", server.name)
    assert "other Weir servers have" in group.refusal(*most)
    server.kill()
    server = rig.serve(*most, wrapper=group.wrapper)
    weir("stop", server.name)
    rig.serve(*most, wrapper=group.wrapper)


def test_siblings_share_their_parents_limit_whatever_their_run_folders(rig):
    parent = Cgroup(rig, 768 * MIB)
    one, other = (Cgroup(rig, 512 * MIB, parent, name) for name in ("one", "other"))
    rig.serve("--size", "400M", "--memory", "400M", wrapper=one.wrapper)
    other.wrapper += ["env", f"WEIR_RUN_DIR={rig.folder}/elsewhere"]
    refusal = other.refusal("--size", "400M", "--memory", "400M")
    assert "768 MiB" in refusal
    rig.serve("--size", "400M", "--memory", largest_budget(refusal), wrapper=other.wrapper)


def limit_bytes(rig):
    """The least of RAM and the limits that the test itself runs under."""
    server = rig.serve("--size", "100%", "--memory", "1M")
    size = server.connect().get_size()
    server.stop()
    return size


@pytest.fixture
def no_cgroup_limit(rig):
    if limit_bytes(rig) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"):
        pytest.skip("a cgroup limits the tests' memory")


def test_memory_disks_and_small_stores_may_overcommit_ram(rig, no_cgroup_limit):
    for number in range(3):
        rig.serve("--size", "60%", "--memory", "60%")
        rig.serve(rig.image(f"small{number}", MIB), "--memory", "60%")


def test_caches_of_large_stores_share_ram(rig, no_cgroup_limit):
    rig.serve(rig.image("one", 4096 * GIB), "--memory", "60%")
    assert "other Weir servers" in weir("serve", rig.image("two", 4096 * GIB), "--memory", "60%", status=1).stderr
    assert rig.serve(rig.folder / "two").status()["memory_bytes"] <= limit_bytes(rig) * 0.4 / 3


def test_a_size_may_be_a_share_of_the_limit(rig):
    assert "for a memory disk" in weir("serve", rig.folder / "new.img", "--size", "2%", status=2).stderr
    server = rig.serve("--size", "2%", wrapper=Cgroup(rig, 1000 * MIB).wrapper)
    assert server.connect().get_size() == 20 * MIB


@pytest.mark.unsanitized
@pytest.mark.skipif(bool(devices.what_is_missing()), reason=str(devices.what_is_missing()))
def test_three_busy_mounts_in_one_cgroup_finish(rig):
    """Their clean-up is `weir stop --force`, which aborts a FUSE connection whose worker is stuck in reclaim."""
    group, disks = Cgroup(rig, 512 * MIB), []
    unshielded = [*group.wrapper, "setpriv", "--bounding-set=-sys_resource"]
    for number in range(3):
        try:
            disks.append(devices.mount(rig, rig.folder / f"{number}.img", "--size", "1G", wrapper=unshielded))
        except AssertionError as refusal:
            assert number == 2 and "other Weir servers have" in str(refusal)
    write = ["dd", "if=/dev/zero", "bs=1M", "count=200", "conv=fsync", "status=none"]
    writers = [subprocess.Popen([*group.wrapper, *write, f"of={disk.directory}/file"]) for disk in disks]
    assert [writer.wait(60) for writer in writers] == [0] * len(disks)
    for disk in disks:
        assert disk.status()["restarts"] == 0
        disk.stop()
    assert group.killed_nothing()
