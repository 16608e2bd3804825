"""`weir attach`: the block device itself, by each driver."""

import concurrent.futures
import errno
import mmap
import os
import random
import signal
from pathlib import Path

import pytest

from devices import attach, loop_devices, unique_name, what_is_missing
from harness import KIB, MIB, ROOT, TIB, WEIR, connect, run, wait_until, weir

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
DRIVERS = ["fuse", "kernel"]


def write(device, data, offset=0, flags=0):
    buffer = mmap.mmap(-1, len(data))
    buffer[:] = data
    with open(os.open(device, os.O_WRONLY | os.O_DIRECT | flags), "wb", buffering=0) as file:
        assert os.pwrite(file.fileno(), buffer, offset) == len(data)


def read(device, length, offset=0):
    buffer = mmap.mmap(-1, length)
    with open(os.open(device, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        assert os.preadv(file.fileno(), [buffer], offset) == length
    return buffer[:]


def request_limit(device):
    return (Path("/sys/block") / Path(device).name / "queue/max_sectors_kb").read_text()


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_device_keeps_what_is_written_and_zeroes_what_is_discarded(rig, driver):
    disk, chance = attach(rig, "--size", "16M", "--via", driver), random.Random(1)
    assert loop_devices(disk.name) == [disk.device]
    model = bytearray(16 * MIB)
    for length in 512, 4 * KIB, 20 * KIB + 512, MIB, 5 * MIB + 512:
        offset = chance.randrange(0, len(model) - length, 512)
        model[offset : offset + length] = data = chance.randbytes(length)
        write(disk.device, data, offset)
    for how, offset in ([], 4 * MIB), (["--zeroout"], 9 * MIB + 512):
        write(disk.device, b"x" * (2 * MIB), offset)
        model[offset : offset + 2 * MIB] = bytes(MIB) + b"x" * MIB
        run("blkdiscard", "--force", *how, "--offset", offset, "--length", MIB, disk.device)
    assert read(disk.device, len(model)) == model

    status = disk.status()
    assert (status["route"], status["device"], status["mount_point"]) == (driver, disk.device, None)
    assert 2 * MIB <= status["resident_bytes"] <= 11 * MIB
    assert ("uris" in status) == (driver == "fuse")
    assert disk.device in weir("list").stdout and disk.device in weir("status").stdout
    run("blkdiscard", "--force", disk.device)
    wait_until(lambda: disk.status()["resident_bytes"] == 0, "the memory to be returned")

    weir("stop", disk.device)
    assert loop_devices(disk.name) == [] and list(rig.run_dir.iterdir()) == []


def test_no_cache_lies_between_the_device_and_nbd(rig):
    disk = attach(rig, "--size", "1M")
    client = connect(disk.status()["uris"][0])
    for letter in b"a", b"b":
        client.pwrite(letter * 4096, 0)
        assert read(disk.device, 4096) == letter * 4096
        write(disk.device, letter.upper() * 4096)
        assert client.pread(4096, 0) == letter.upper() * 4096


def test_a_store_far_larger_than_the_cache(rig):
    """Every large request parks, and together they overflow the room for parked ones."""
    image, data = rig.image("disk.img", 44 * MIB), random.Random(2).randbytes(44 * MIB)
    disk = attach(rig, image, "--memory", "4M", "--delay", "1h")
    limit = Path("/sys/block") / Path(disk.device).name / "queue/max_sectors_kb"
    if os.access(limit, os.W_OK):
        assert limit.read_text() == "256\n"
        limit.write_text("1024")
    write(disk.device, data, flags=os.O_DSYNC)
    assert image.read_bytes() == data and disk.status()["dirty_bytes"] == 0
    assert read(disk.device, len(data)) == data
    write(disk.device, b"last" * 128, 512)
    disk.stop()
    assert image.read_bytes()[512:1024] == b"last" * 128


def test_only_a_plain_memory_disk_goes_without_the_write_back_throttle(rig):
    def throttle_of(disk):
        return Path("/sys/block") / Path(disk.device).name / "queue/wbt_lat_usec"

    stored = attach(rig, rig.image("disk.img", MIB), "--via", "fuse")
    before = {path: path.read_text() for path in Path("/sys/block").glob("loop*/queue/wbt_lat_usec")}
    if not os.access(throttle_of(stored), os.W_OK) or before[throttle_of(stored)] == "0\n":
        pytest.skip("this kernel does not throttle loop devices, or /sys cannot be written")
    disk = attach(rig, "--size", "1M", "--via", "fuse")
    assert throttle_of(disk).read_text() == "0\n"
    # While the device is open, no other test can take it.
    with open(disk.device, "rb"):
        weir("stop", "--force", disk.name)
        assert throttle_of(disk).read_text() != "0\n" or before.get(throttle_of(disk)) == "0\n"


def test_sync_covers_buffered_writes_to_the_device(rig):
    image = rig.image("disk.img", MIB)
    disk = attach(rig, image, "--delay", "1h")
    with open(disk.device, "wb", buffering=0) as device:
        device.write(b"b" * 4096)
        weir("sync", disk.name)
        assert image.read_bytes()[:4096] == b"b" * 4096


def test_flushes_reach_the_store_whatever_the_loop_device_was_left_with(rig):
    image = rig.image("disk.img", MIB)
    earlier = attach(rig, image)
    setting = Path("/sys/block") / Path(earlier.device).name / "queue/write_cache"
    if not os.access(setting, os.W_OK):
        pytest.skip("/sys is read-only")
    rig.callback(setting.write_text, "write back")
    setting.write_text("write through")
    earlier.stop()
    # The kernel hands out the lowest free device, and other tests free theirs meanwhile.
    for _ in range(8):
        disk = attach(rig, rig.image(unique_name(rig) + ".img", MIB), "--delay", "1h")
        if disk.device == earlier.device:
            write(disk.device, b"f" * 4096, flags=os.O_DSYNC)
            assert disk.status()["dirty_bytes"] == 0
            return
    pytest.skip("another program took the loop device")


def test_a_read_only_device(rig):
    image = rig.image("disk.img", b"r" * MIB)
    disk = attach(rig, image, "--read-only")
    assert read(disk.device, MIB) == b"r" * MIB
    weir("sync", disk.name)
    with pytest.raises(OSError) as refusal:
        write(disk.device, bytes(512))
    assert refusal.value.errno in (errno.EPERM, errno.EROFS, errno.EACCES)


def test_an_open_device_is_refused_and_outlives_its_opener(rig):
    disk = attach(rig, rig.image("disk.img", MIB))
    limit = request_limit(disk.device)
    with open(disk.device, "rb"):
        assert f"{disk.device} is busy" in weir("stop", disk.name, status=1).stderr
    write(disk.device, b"w" * 512)
    assert read(disk.device, 512) == b"w" * 512 and request_limit(disk.device) == limit
    os.kill(disk.status()["keeper_pid"], signal.SIGTERM)
    wait_until(lambda: not list(rig.run_dir.glob("*.lock")), "the server to end")
    assert loop_devices(disk.name) == []


def test_clearing_up_spares_a_device_that_has_since_become_anothers(rig):
    disk = attach(rig, "--size", "1M", "--via", "kernel")
    disk.kill()
    run("losetup", "--detach", disk.device)
    wait_until(lambda: not loop_devices(disk.name), "the device to go")
    # The lowest free number, and so most likely the same one.
    other = attach(rig, "--size", "1M")
    assert "cleared up" in weir("stop", disk.name).stderr
    assert read(other.device, 512) == bytes(512)
    other.stop()
    assert list(rig.run_dir.iterdir()) == []


@pytest.mark.unsanitized
@pytest.mark.parametrize("resends", [True, False])
def test_a_request_in_flight_when_the_worker_dies(rig, resends):
    """It is sent again, or where the kernel cannot do that it fails. It never hangs."""
    environment = dict(os.environ)
    if not resends:
        environment["LD_PRELOAD"] = str(rig.folder / "hide_resend.so")
        run("cc", "-shared", "-fPIC", "-o", environment["LD_PRELOAD"], ROOT / "tests/system/support/hide_resend.c")
    store = rig.nbdkit("memory", "1M")
    disk = attach(rig, store.uri, "--durability", "through", env=environment)
    if resends and not disk.status()["resends"]:
        pytest.skip("this kernel cannot resend FUSE requests")
    assert disk.status()["resends"] == resends

    with concurrent.futures.ThreadPoolExecutor() as pool:
        store.freeze()
        try:
            pending = pool.submit(write, disk.device, b"p" * 4096)
            wait_until(lambda: disk.status()["dirty_bytes"], "the write to arrive")
            os.kill(disk.status()["worker_pid"], signal.SIGKILL)
            wait_until(lambda: disk.status()["restarts"], "a new worker")
        finally:
            store.process.send_signal(signal.SIGCONT)
        assert (pending.exception() is None) == resends
    weir("restart", disk.name)
    write(disk.device, b"q" * 4096)
    assert read(disk.device, 4096) == b"q" * 4096
    disk.stop()


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--size=64M", "--memory=32M"], "--spill"),
        (["--size=1M", "--via=pigeon"], "choose auto, "),
        (["missing.img", "--via=kernel"], "plain memory disk"),
        (["--size=1M", "--via=kernel", "--socket=s"], "--socket needs the server"),
        (["--size=1M", "--via=kernel", "--wired"], "--wired needs the server"),
        (["--size=1M", "--mkfs"], "not an option of attach"),
    ],
)
def test_wrong_usage(rig, arguments, words):
    assert words in weir("attach", "--name", unique_name(rig), *arguments, status=2, cwd=rig.folder).stderr


def test_a_memory_disk_may_exceed_its_budget_with_a_spill(rig):
    disk = attach(rig, "--size", "8M", "--memory", "1M", "--spill", rig.folder)
    data = random.Random(3).randbytes(8 * MIB)
    write(disk.device, data)
    assert read(disk.device, len(data)) == data


def test_a_warning_at_the_start_reaches_the_command(rig):
    room = os.statvfs(rig.folder)
    size = room.f_blocks * room.f_frsize + MIB
    if size > 8 * TIB:
        pytest.skip("the scratch folder is too large to outgrow")
    done = weir("attach", "--name", unique_name(rig), "--size", size, "--memory", "1M", "--spill", rig.folder)
    assert "warning: --spill: " in done.stderr and done.stderr.count("\n") == 1


def test_without_the_right_it_says_what_works(rig):
    image = rig.folder / "new.img"
    without = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
    line = run(*without, WEIR, "attach", image, "--size=1M", "--name", unique_name(rig), status=1).stderr
    assert "CAP_SYS_ADMIN" in line and "weir serve" in line
    assert not image.exists() and list(rig.run_dir.iterdir()) == []
