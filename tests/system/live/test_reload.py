"""`weir reload`: a running server follows its config file."""

import os

import nbd
import pytest

import libweir
from devices import unique_name, what_is_missing
from harness import MIB, WEIR, status_of, wait_until, weir
from workers import kill

FIRST = "[weir]\nmemory = 64M\n[disk first]\nsize = 8M\n"
STORED = "[disk stored]\nstore = stored.img\nsize = 8M\n"


@pytest.fixture
def config(rig):
    return rig.image("weir.conf", FIRST.encode())


def names():
    return [status["name"] for status in status_of()]


@pytest.mark.parametrize(
    "more",
    [
        "",
        "durability = deferred\n",
        "wired = yes\nvhost-user = vm.sock\n",
        "write-log = log.img\nwrite-log-size = 32M\nread-cache = cache.img\nread-cache-size = 32M\n",
    ],
    ids=["safe", "deferred", "wired", "tiers"],
)
def test_a_new_disk_starts_beside_clients_that_notice_nothing(rig, config, more):
    server = rig.serve("--config", config)
    first, worker = server.connect("first"), server.status("first")["worker_pid"]
    first.pwrite(b"old", 0)
    config.write_text(FIRST + STORED + more)
    assert weir("reload", "first").stdout == "Started stored.\n"
    assert first.pread(3, 0) == b"old" and server.status("stored")["worker_pid"] == worker
    assert "stored: started by a reload" in server.log
    with libweir.connect("stored") as mapped:
        mapped.pwrite(b"new", 0)
        kill(worker)
        assert mapped.pread(3, 0) == b"new"
    assert server.connect("").pread(3, 0) == b"old"
    assert weir("reload", config).stdout == ""
    server.stop()
    assert (rig.folder / "stored.img").read_bytes()[:3] == b"new" and not list(rig.run_dir.glob("stored*"))


def test_changed_settings_apply_and_replace_those_of_set(rig, config):
    config.write_text(FIRST + STORED)
    server = rig.serve("--config", config)
    weir("set", "stored", "--store-timeout", "1s")
    config.write_text(FIRST.replace("64M", "32M") + STORED + "delay = 1s\n")
    weir("reload", "stored")
    status = server.status("stored")
    assert (status["memory_bytes"], status["delay_seconds"], status["store_timeout_seconds"]) == (24 * MIB, 1, 30)
    assert "stored: delay changed from 5s to 1s, by a reload" in server.log


def test_the_command_line_still_wins(rig, config):
    config.write_text(FIRST + STORED)
    server = rig.serve("--config", config, "--memory", "16M", "--socket", rig.folder / "given.sock")
    config.write_text(FIRST.replace("64M", "32M\nsocket = other.sock") + STORED)
    weir("reload", "first")
    assert server.status("stored")["memory_bytes"] == 8 * MIB


@pytest.mark.parametrize(
    "text, line, complaint",
    [
        (FIRST + STORED + "[disk bad]\nsizes = 8M\n", 9, 'did you mean "size"'),
        (FIRST + "wired = yes\n" + STORED, 5, "wired cannot change while the disk runs"),
        (FIRST.replace("64M", "32M\nsocket = new.sock") + STORED, 3, "socket cannot change while the server runs"),
        (FIRST.replace("64M", "32M") + STORED + "[disk bad]\nstore = missing.img\n", 8, "it does not exist"),
        (FIRST + STORED + "[disk bad]\nsize = 8M\nvhost-user = no/such/folder\n", 8, "no/such/folder"),
        (FIRST + STORED + "[disk taken]\nsize = 8M\n", 8, "already running"),
    ],
    ids=["spelling", "disk option", "server option", "store", "socket", "name"],
)
def test_a_mistake_is_named_by_line_and_changes_nothing(rig, config, text, line, complaint):
    server = rig.serve("--config", config)
    rig.serve("--size", "8M", name="taken")
    files = sorted(rig.run_dir.iterdir())
    config.write_text(text)
    refusal = weir("reload", "first", status=1).stderr
    assert f"weir.conf:{line}: " in refusal and complaint in refusal
    assert names() == ["first", "taken"] and sorted(rig.run_dir.iterdir()) == files
    assert not (rig.folder / "stored.img").exists() and "changed" not in server.log
    config.write_text(FIRST + STORED)
    weir("reload", "first")
    assert server.status("stored")["memory_bytes"] == 56 * MIB


def test_a_store_grows_only_if_the_new_disks_can_be_claimed(rig, config):
    config.write_text(FIRST + STORED)
    server = rig.serve("--config", config)
    config.write_text(FIRST + STORED.replace("8M", "16M") + "[disk late]\nstore = late.img\n")
    assert "weir.conf:8: " in weir("reload", "first", status=1).stderr
    assert (rig.folder / "stored.img").stat().st_size == 8 * MIB
    rig.image("late.img", b"late" * 1024)
    assert weir("reload", "first").stdout == "Started late.\n"
    assert server.connect("stored").get_size() == 16 * MIB and server.connect("late").pread(4, 0) == b"late"


def test_a_disk_that_has_left_is_drained_unless_its_data_would_end(rig, config):
    rig.image("base.img", MIB)
    config.write_text(FIRST + STORED + "delay = 1h\n[disk over]\nstore = base.img\noverlay = yes\n")
    server = rig.serve("--config", config)
    disk = server.connect("stored")
    disk.pwrite(b"drained", 0)
    config.write_text("[weir]\nmemory = 64M\n[disk other]\nsize = 8M\n")
    done = weir("reload", "stored")
    assert done.stdout == "Started other.\nStopped stored.\n"
    assert '"first" has left the file, but runs on' in done.stderr and '"over" has left' in done.stderr
    assert names() == ["first", "other", "over"] and (rig.folder / "stored.img").read_bytes()[:7] == b"drained"
    with pytest.raises(nbd.Error):
        disk.pread(1, 0)


def test_a_disk_that_cannot_drain_runs_on(rig, config):
    store = rig.model_disk(rig.image("disk.img", MIB))
    config.write_text(FIRST + f"[disk far]\nstore = {store.uri}\nstore-timeout = 50ms\n")
    server = rig.serve("--config", config)
    store.set_fault("failing")
    server.connect("far").pwrite(b"kept" * 1024, 0)
    config.write_text(FIRST)
    assert '"far" runs on' in weir("reload", "first", status=1).stderr
    store.set_fault(None)
    wait_until(lambda: weir("reload", "first", status=None).returncode == 0)
    assert names() == ["first"] and (rig.folder / "disk.img").read_bytes()[:4] == b"kept"


def test_a_stopped_disk_starts_again_with_its_new_options(rig, config):
    config.write_text(FIRST + STORED)
    server = rig.serve("--config", config)
    config.write_text(FIRST + STORED + "durability = through\n")
    weir("stop", "stored")
    weir("reload", "first")
    assert server.status("stored")["durability"] == "through"


def test_reloads_go_through_whenever_the_worker_is_killed(rig, config):
    server = rig.serve("--config", config)
    for number in range(8):
        worker = server.status("first")["worker_pid"]
        config.write_text(config.read_text() + f"[disk new{number}]\nstore = {number}.img\nsize = 1M\n")
        reloading = rig.spawn(WEIR, "reload", "first")
        if number % 2:
            wait_until((rig.folder / f"{number}.img").exists)
        kill(worker)
        assert reloading.wait() == 0, reloading.log
        server.connect(f"new{number}").pwrite(b"x", 0)
    server.stop()
    assert all((rig.folder / f"{number}.img").read_bytes()[:1] == b"x" for number in range(8))


def test_a_server_needs_a_file_that_can_be_read_again(rig, config):
    assert "without --config" in weir("reload", rig.serve("--size", "8M").name, status=1).stderr
    assert "no running server" in weir("reload", config, status=1).stderr
    reading, writing = os.pipe()
    os.write(writing, FIRST.encode())
    os.close(writing)
    rig.serve("--config", f"/dev/fd/{reading}", pass_fds=[reading])
    os.close(reading)
    assert "no regular file" in weir("reload", "first", status=1).stderr


@pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
def test_a_device_reloads_a_relative_path_and_takes_no_second_disk(rig, config):
    name = unique_name(rig)
    text = f"[disk {name}]\nstore = stored.img\nsize = 8M\n"
    config.write_text(text)
    weir("attach", "--config", "weir.conf", cwd=rig.folder)
    config.write_text(text + "delay = 1s\n")
    weir("reload", name)
    assert status_of(name)["delay_seconds"] == 1
    config.write_text(text + "[disk second]\nsize = 8M\n")
    assert "a block device takes one disk" in weir("reload", name, status=1).stderr
