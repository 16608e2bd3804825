"""A server that was killed whole is shown as down, until somebody clears up after it."""

import os

import pytest

from devices import loop_devices, mount, mount_entry, what_is_missing
from harness import status_of, weir

needs_devices = pytest.mark.skipif(what_is_missing() is not None, reason=what_is_missing() or "")


def states():
    return [(status["name"], status["state"]) for status in status_of()]


def test_it_is_down_until_it_is_cleared(rig):
    rig.serve("--size", "1M", name="dead").kill()
    assert states() == [("dead", "down")] and status_of("dead")["state"] == "down"
    listed = weir("list")
    assert listed.stdout.splitlines()[1].split()[:2] == ["dead", "down"] and "weir stop dead" in listed.stderr
    assert "weir stop dead" in weir("status").stdout
    for names in [], ["dead"]:
        assert 'weir_up{disk="dead"} 0' in weir("status", *names, "--format", "prometheus").stdout
    for command in "status", "sync", "restart":
        assert "weir stop dead" in weir(command, "dead", status=1).stderr

    assert "cleared up" in weir("stop", "dead").stderr
    assert states() == [] and os.listdir(rig.run_dir) == []


def test_each_disk_of_a_server_is_down(rig):
    rig.serve("--config", rig.image("weir.conf", b"[disk a]\nsize = 1M\n[disk b]\nsize = 1M\n")).kill()
    assert states() == [("a", "down"), ("b", "down")]
    for name in "a", "b":
        weir("stop", name)
    assert os.listdir(rig.run_dir) == []


def test_a_new_disk_of_that_name_replaces_it(rig):
    rig.serve("--size", "1M", name="disk").kill()
    server = rig.serve("--size", "1M", name="disk")
    assert states() == [("disk", "serving")]
    server.stop()
    assert states() == []


@needs_devices
def test_a_dead_mount_is_not_forgotten_when_its_name_is_taken(rig):
    disk = mount(rig, "--size", "32M", "--via", "fuse")
    rig.callback(weir, "stop", "--force", disk.directory, status=None)
    disk.kill()
    status = status_of(str(disk.directory))
    assert (status["name"], status["state"], status["device"]) == (disk.name, "down", disk.device)

    server = rig.serve("--size", "1M", name=disk.name)
    running, dead = status_of()
    assert (running["name"], running["state"]) == (disk.name, "serving")
    assert dead["name"] != disk.name and (dead["state"], dead["mount_point"]) == ("down", str(disk.directory))
    assert f"weir stop {dead['name']}" in dead["trouble"]

    weir("stop", dead["name"])
    assert mount_entry(disk.directory) is None and not loop_devices(disk.name)
    assert states() == [(disk.name, "serving")] and server.connect().pread(1, 0) == b"\0"
