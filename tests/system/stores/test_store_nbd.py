"""Another NBD server as the store."""

import os
import random

import nbd
import pytest

from harness import KIB, MIB, wait_until, weir
from nbd_stores import churn, refusal


def strict_blocks(least, most):
    sizes = [f"blocksize-minimum={least}", f"blocksize-preferred={max(least, 4096)}", f"blocksize-maximum={most}"]
    return ["--filter=blocksize-policy", "blocksize-error-policy=error", *sizes]


def serve_file(rig, image, *extras, **options):
    flags = [word for word in extras if word.startswith("-")]
    return rig.nbdkit(*flags, "file", image, *(word for word in extras if word not in flags), **options)


@pytest.mark.parametrize(
    "size, extras",
    [
        (6 * MIB, []),
        (6 * MIB + 333, []),
        (6 * MIB, [*strict_blocks(4096, 65536), "--filter=nozero"]),
        (6 * MIB, ["--no-sr", "--filter=noextents"]),
    ],
    ids=["plain", "odd size", "strict blocks, no zero", "simple replies"],
)
def test_the_export_ends_up_with_every_byte(rig, size, extras):
    expected = bytearray(random.Random(0).randbytes(size))
    image = rig.image("disk.img", bytes(expected))
    server = rig.serve(serve_file(rig, image, *extras).uri, "--memory", "2M")
    churn(server.connect(), expected)
    assert image.read_bytes() == expected
    (store,) = server.status()["stores"]
    assert (store["method"], store["errors"], store["size_bytes"]) == ("nbd", 0, size)
    server.stop()


def test_a_server_that_only_reads_and_writes(rig):
    image = rig.image("disk.img", b"x" * MIB)
    pread = f"pread=dd if={image} skip=$4 count=$3 iflag=skip_bytes,count_bytes bs=64k status=none"
    pwrite = f"pwrite=dd of={image} seek=$4 oflag=seek_bytes conv=notrunc bs=64k status=none"
    disk = rig.serve(rig.nbdkit("--filter=nozero", "eval", "get_size=echo 1M", pread, pwrite).uri).connect()
    disk.pwrite(b"hello", 0)
    disk.zero(8 * KIB, 4 * KIB)
    disk.trim(4 * KIB, 64 * KIB)
    disk.flush()
    assert image.read_bytes()[: 12 * KIB + 1] == b"hello".ljust(4 * KIB, b"x") + bytes(8 * KIB) + b"x"


def test_the_holes_of_the_export_show_through(rig):
    store = rig.nbdkit("memory", "4M")
    store.connect().pwrite(b"x" * MIB, MIB)
    disk = rig.serve(store.uri).connect()
    for offset, flags in (5, nbd.STATE_HOLE | nbd.STATE_ZERO), (MIB + 5, 0):
        found = []
        disk.block_status(MIB // 2, offset, lambda _context, _offset, entries, _error: found.extend(entries))
        assert found[:2] == [MIB // 2, flags]


def test_a_read_only_export_needs_the_option_and_can_be_shared(rig):
    store = rig.nbdkit("--readonly", "data", "1 2 3", "size=1M")
    assert f"{store.uri}: the export is read-only; add --read-only" in refusal(store.uri)
    for _ in range(2):
        assert rig.serve(store.uri, "--read-only").connect().pread(3, 0) == b"\1\2\3"


def test_exports_that_cannot_serve_are_refused_by_name(rig):
    for uri, cause in [
        (f"nbd+unix:///?socket={rig.folder}/none", "its server is running"),
        ("nbd+unix:///", "check the URI"),
        (rig.nbdkit("null", "0").uri, "it is empty"),
        (serve_file(rig, rig.image("coarse.img", MIB), *strict_blocks(65536, 65536)).uri, "block sizes"),
    ]:
        log = refusal(uri)
        assert uri in log and cause in log


def test_an_export_has_one_user_however_it_is_spelled(rig):
    store = rig.nbdkit("memory", "1M")
    (rig.folder / "a link").symlink_to(store.socket)
    server = rig.serve("nbd+unix://?socket=a%20link", cwd=rig.folder)
    assert "in use" in refusal(store.uri)
    assert "in use" in refusal(store.uri, "--read-only")
    server.stop()
    rig.serve(store.uri)


def test_an_export_that_comes_back_smaller_is_not_written(rig):
    image, other = rig.image("disk.img", MIB), rig.image("other.img", MIB // 2)
    store = serve_file(rig, image)
    server = rig.serve(store.uri, "--delay", "0")
    store.kill()
    stranger = serve_file(rig, other, socket=store.socket)
    server.connect().pwrite(b"hello".ljust(4 * KIB), 0)
    wait_until(lambda: server.status()["stores"][0]["error"] == "Wrong medium type")
    stranger.kill()
    serve_file(rig, image, socket=store.socket)
    server.stop()
    assert image.read_bytes()[:5] == b"hello" and other.read_bytes() == bytes(MIB // 2)


def test_an_export_that_comes_back_larger_goes_on_at_its_old_size(rig):
    image = rig.image("disk.img", MIB)
    store = serve_file(rig, image)
    server = rig.serve(store.uri)
    store.kill()
    os.truncate(image, 2 * MIB)
    serve_file(rig, image, socket=store.socket)
    weir("restart", server.name)
    disk = server.connect()
    assert disk.get_size() == MIB
    disk.pwrite(b"hello", MIB - 5)
    server.stop()
    assert image.read_bytes() == b"hello".rjust(MIB, b"\0") + bytes(MIB)


@pytest.mark.parametrize("error", ["EOVERFLOW", "EINVAL"])
def test_a_zero_that_is_refused_as_too_long_is_sent_in_pieces(rig, error):
    image = rig.image("disk.img", b"x" * MIB)
    put = f"dd of={image} seek=$4 oflag=seek_bytes conv=notrunc bs=64k status=none"
    store = rig.nbdkit(
        "eval",
        "get_size=echo 1M",
        "block_size=echo 512 4096 65536",
        f"pread=dd if={image} skip=$4 count=$3 iflag=skip_bytes,count_bytes bs=64k status=none",
        f"pwrite={put}",
        f"zero=if [ $3 -gt 65536 ]; then echo {error} too long >&2; exit 1; fi; head -c $3 /dev/zero | {put}",
    )
    server = rig.serve(store.uri, "--store-timeout", "5s")
    disk = server.connect()
    disk.zero(MIB - 8 * KIB, 4 * KIB)
    disk.flush()
    assert image.read_bytes() == b"x" * 4 * KIB + bytes(MIB - 8 * KIB) + b"x" * 4 * KIB
    assert server.status()["stores"][0]["errors"] == 0


def test_a_server_that_asks_to_shut_down_is_let_go(rig):
    image = rig.image("disk.img", MIB)
    store = serve_file(rig, image)
    server = rig.serve(store.uri, "--delay", "0")
    disk = server.connect()
    assert disk.pread(4 * KIB, 0) == bytes(4 * KIB)
    store.process.terminate()
    wait_until(lambda: disk.pwrite(b"hello", 0) or not store.is_running(), "nbdkit to exit")
    serve_file(rig, image, socket=store.socket)
    disk.flush()
    assert image.read_bytes()[:5] == b"hello"
