"""What each call does, on every kind of handle, and what only an embedded disk does."""

import ctypes
import errno
import os
import random
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import libweir
from harness import KIB, MIB, run
from libweir import fails_with

# Python cannot load a sanitized library.
pytestmark = pytest.mark.unsanitized

KINDS = {"direct": libweir.DIRECT, "window": libweir.WINDOW, "ephemeral": libweir.EPHEMERAL, "socket": libweir.NONE}


@pytest.fixture(params=[*KINDS, "embedded"])
def open_disk(request, rig):
    def open_disk(*options):
        if request.param == "embedded":
            return rig.enter_context(libweir.embed(*options))
        return rig.enter_context(libweir.connect(rig.serve(*options).name, KINDS[request.param]))

    return open_disk


@pytest.mark.parametrize("memory", ["256K", "8M"])
def test_any_request_matches_a_model(rig, open_disk, memory):
    dice = random.Random(1)
    model = bytearray(dice.randbytes(4 * MIB + 512))
    image = rig.image("disk.img", bytes(model))
    disk = open_disk(image, "--memory", memory)
    assert disk.call("size") == len(model)
    for _ in range(300):
        offset = dice.randrange(len(model))
        length = min(dice.randrange(1 << dice.randrange(1, 21)), len(model) - offset)
        action = dice.choice(["read", "read", "write", "zero"])
        if action == "read":
            assert disk.pread(length, offset) == model[offset:][:length]
            continue
        data = dice.randbytes(length) if action == "write" else bytes(length)
        disk.pwrite(data, offset) if action == "write" else disk.call("zero", length, offset)
        model[slice(offset, offset + length)] = data
    assert disk.pread(len(model), 0) == model
    disk.call("flush")
    assert image.read_bytes() == model


def test_limits_and_statistics(open_disk):
    disk = open_disk("--size", "4M", "--memory", "1M")
    assert disk.pread(10, 4 * MIB - 3) == bytes(3)
    assert disk.pread(10, 4 * MIB) == disk.pread(10, 2**64 - 1) == disk.pread(0, 0) == b""
    for offset in 4 * MIB - 1, 2**64 - 1:
        with fails_with(errno.ENOSPC):
            disk.pwrite(b"ab", offset)
        with fails_with(errno.EINVAL):
            disk.call("trim", 2, offset)
    with fails_with(errno.EINVAL):
        disk.call("pread", None, 1, 0)
    with fails_with(errno.ENOSPC, "No space"):
        disk.pwrite(b"x" * (2 * MIB), 0)

    stats = disk.stats()
    assert (stats.size_bytes, stats.memory_bytes, stats.resident_bytes) == (4 * MIB, MIB, MIB)
    disk.call("trim", 4 * MIB, 0)
    assert disk.stats().resident_bytes == 0

    for asked, expected in (8, b"\xff" * 504), (512, bytes(400)):
        room = ctypes.create_string_buffer(b"\xff" * 512, 512)
        disk.call("get_stats", room, asked)
        assert room.raw.startswith((4 * MIB).to_bytes(8, sys.byteorder)) and room.raw.endswith(expected)


def test_read_only_and_forked_handles_change_nothing(rig, open_disk):
    disk = open_disk(rig.image("disk.img", b"a" * MIB), "--read-only")
    with fails_with(errno.EROFS):
        disk.pwrite(b"b", 0)
    with fails_with(errno.EROFS):
        disk.call("zero", 1, 0)
    assert disk.stats().read_only

    calls = libweir.library()
    if (child := os.fork()) == 0:
        os._exit(0 if calls.weir_flush(disk.handle) == calls.weir_close(disk.handle) == -errno.EBADF else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert disk.pread(2, 0) == b"aa"


def test_many_threads_share_a_handle(rig, open_disk):
    disk = open_disk(rig.image("disk.img", 16 * MIB), "--memory", "1M")

    def use(number):
        data = bytes([number + 1]) * (200 * KIB)
        disk.pwrite(data, number * len(data))
        disk.call("flush")
        return disk.pread(len(data), number * len(data)) == data

    with ThreadPoolExecutor(40) as pool:
        assert all(pool.map(use, range(80)))


@pytest.mark.parametrize(
    "arguments, text",
    [
        ([], "nothing to serve"),
        (["--size"], "--size needs a value"),
        (["--size=12"], "did you mean 12M"),
        (["--size", "1M", "--sise"], '"--sise" is not an option'),
        (["-"], "is not an option"),
        (["--" + "x" * 5000], "is not an option"),
        (["--size", "1M", "--socket", "unused"], "use weir_connect"),
    ],
)
def test_open_explains_a_mistake(arguments, text):
    with fails_with(errno.EINVAL, text):
        libweir.embed(*arguments)


def footprint():
    signals = re.findall(r"Sig(?:Blk|Ign|Cgt).*", Path("/proc/thread-self/status").read_text())
    # The C library takes two real-time signals for itself when the first thread starts.
    return sorted(os.listdir("/proc/self/fd")), [int(line.split()[1], 16) & (2**31 - 1) for line in signals]


def test_close_drains_and_leaves_nothing_behind(rig, capfd):
    before, image = footprint(), rig.folder / "new.img"
    with libweir.embed("--size=8M", "--delay", "1h", "--", image) as disk:
        disk.pwrite(b"kept", MIB)
        assert disk.stats().dirty_bytes > 0
        assert footprint()[1] == before[1]
        with fails_with(errno.EBUSY, "in use"):
            libweir.embed(image)
    assert image.read_bytes()[MIB:].startswith(b"kept")
    assert footprint() == before
    assert capfd.readouterr() == ("", "")
    rig.serve(image).stop()


def test_an_embedded_disk_has_one_event_loop():
    def count():
        return sum(os.path.realpath(link).endswith("[eventpoll]") for link in Path("/proc/self/fd").iterdir())

    before = count()
    with libweir.embed("--size=1M"):
        assert count() == before + 1


def test_close_reports_lost_writes(rig):
    store = rig.nbdkit("--filter=error", "memory", "8M", "error-pwrite=ENOSPC", "error-pwrite-rate=100%")
    disk = libweir.embed(store.uri, "--store-timeout", "2s")
    disk.pwrite(b"lost" * 128, 0)
    with pytest.raises(OSError) as failure:
        disk.close()
    # On a loaded machine the store may not even refuse in time.
    assert failure.value.errno in (errno.ENOSPC, errno.ETIMEDOUT)


def test_a_signal_from_the_opening_never_reaches_the_program(rig):
    program = f"""if True:
        import resource, signal, libweir
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with libweir.fails_with({errno.EFBIG}):
            libweir.embed("--size", "8M")"""
    run(sys.executable, "-B", "-c", program, cwd=Path(libweir.__file__).parent)


def test_an_embedded_hit_never_sleeps():
    with libweir.embed("--size", "8M") as disk:
        disk.pwrite(b"a" * MIB, 0)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        for page in range(2000):
            disk.pwrite(b"b" * 4096, page % 256 * 4096)
            assert disk.pread(4096, page % 256 * 4096) == b"b" * 4096
        # Python's own threads may cost a few.
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before < 100
