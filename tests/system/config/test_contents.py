"""What Weir takes a store to hold, and which sector it then shows."""

import gzip
import io
import json
import lzma
import os
import random
import shutil
import struct
import tarfile

import nbd
import pytest

import devices
from harness import GIB, KIB, MIB, TIB, run, weir
from vhost_client import FrontEnd

NOISE = random.Random(1).randbytes(4 * KIB)
needs_devices = pytest.mark.skipif(bool(devices.what_is_missing()), reason=str(devices.what_is_missing()))


def put(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def refusal_as_a_member(rig, store):
    other = rig.image("other.img", 8 * MIB)
    return weir("serve", other, store, status=1).stderr


@pytest.mark.parametrize(
    "name, options",
    [(name, []) for name in ("qcow2", "qed", "vmdk", "vhdx", "vdi", "vpc")] + [("vpc", ["-o", "subformat=fixed"])],
)
def test_a_disk_image_is_named(rig, name, options):
    image = rig.folder / "guest.img"
    run("qemu-img", "create", "-f", name, *options, image, "16M")
    os.truncate(image, max(image.stat().st_size, MIB))
    assert f"holds a disk image ({name})" in refusal_as_a_member(rig, image)


def tar_of(data):
    archive, entry = io.BytesIO(), tarfile.TarInfo("file")
    entry.size = len(data)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(data))
    return archive.getvalue()


@pytest.mark.parametrize("name, pack", [("gzip", gzip.compress), ("xz", lzma.compress), ("tar", tar_of)])
def test_a_packed_file_is_named(rig, name, pack):
    assert f"({name})" in refusal_as_a_member(rig, rig.image("packed", pack(random.Random(2).randbytes(256 * KIB))))


def test_ntfs_is_named_although_its_table_is_far_from_both_ends(rig):
    image = rig.image("windows.img", 64 * MIB)
    command("mkfs.ntfs", "-q", "-F", "-Q")(image)
    with image.open("rb") as file:
        file.seek(16 * KIB)
        put(image, 32 * MIB, file.read(16 * KIB))
    put(image, 48, struct.pack("<Q", 32 * MIB // 4096))
    assert "holds a file system (ntfs)" in refusal_as_a_member(rig, image)


@pytest.mark.parametrize("offset", [0, 2 * MIB, 12345 * MIB + 4096, TIB - 4096])
def test_one_page_anywhere_in_a_sparse_file_is_data(rig, offset):
    image = rig.image("sparse.img", TIB)
    put(image, offset, NOISE)
    assert "holds data of an unknown format" in refusal_as_a_member(rig, image)


def test_a_store_without_extents_is_sampled_at_a_bounded_cost(rig):
    image, log = rig.image("drive.img", TIB), rig.folder / "log"
    drive = rig.nbdkit("--filter=log", "--filter=noextents", "file", image, f"logfile={log}")
    put(image, TIB // 32 * 31, NOISE)
    assert "unknown format" in refusal_as_a_member(rig, drive.uri)
    counts = [int(line.split("count=")[1].split()[0], 16) for line in log.read_text().splitlines() if " Read " in line]
    assert 0 < sum(counts) < 32 * MIB  # the search for a stripe label reads some too


def test_written_zeroes_are_blank_and_force_takes_the_rest(rig):
    rig.serve(rig.image("a", bytes(8 * MIB)), rig.image("b", 8 * MIB)).stop()
    server = rig.serve(rig.image("c", NOISE * 256), rig.image("d", MIB), "--force")
    assert server.connect().pread(4096, 0) == bytes(4096)


@needs_devices
def test_mkfs_looks_through_a_stripe(rig):
    members = rig.image("a", 32 * MIB), rig.image("b", 32 * MIB)
    server = rig.serve(*members)
    server.connect().pwrite(NOISE, 21 * MIB + 64 * KIB)
    server.stop()
    with pytest.raises(AssertionError, match="data of an unknown format"):
        devices.mount(rig, *members, "--mkfs")


def sector_shown(rig, *arguments):
    path = rig.folder / "vhost.sock"
    server = rig.serve(*arguments, "--vhost-user", path)
    with FrontEnd(path) as front:
        (sector,) = struct.unpack_from("<I", front.config, 20)
    server.stop()
    return sector


def drive_with_large_sectors(rig, image):
    return rig.nbdkit("--filter=blocksize-policy", "file", image, "blocksize-minimum=4K", "blocksize-preferred=4K").uri


def mbr(start, length):
    return bytes(446) + struct.pack("<B3xB3xII48x", 0, 0x83, start, length) + b"\x55\xaa"


def ext4_at(offset):
    return lambda image: run("mkfs.ext4", "-q", "-F", "-b4096", f"-Enodiscard,offset={offset}", image, "8M")


def command(*words, **options):
    def make(image):
        if not shutil.which(words[0]):
            pytest.skip(f"needs {words[0]}")
        run(*words, image, **options)

    return make


def data(content):
    return lambda image: put(image, 0, content)


def gpt(sector):
    return command("fdisk", "--sector-size", sector, input="g\nn\n\n\n\nw\n")


def luks2(sector):
    header = b"LUKS\xba\xbe\0\2" + struct.pack(">Q", 16 * KIB)
    segments = json.dumps({"segments": {"0": {"sector_size": sector}}}, separators=(",", ":"))
    return data(header.ljust(4096, b"\0") + segments.encode())


CONTENTS = {
    "blank": (4096, []),
    "unknown": (512, [data(NOISE)]),
    "ext4-4k": (4096, [command("mkfs.ext4", "-q", "-b4096")]),
    "ext4-1k": (512, [command("mkfs.ext4", "-q", "-b1024")]),
    "xfs-4k": (4096, [command("mkfs.xfs", "-q", "-ssize=4096")]),
    "xfs-512": (512, [command("mkfs.xfs", "-q", "-ssize=512")]),
    "fat-4k": (4096, [command("mkfs.vfat", "-S4096")]),
    "fat-512": (512, [command("mkfs.vfat", "-S512")]),
    "gpt-4k": (4096, [gpt(4096)]),
    "gpt-512": (512, [gpt(512)]),
    "luks2-4k": (4096, [luks2(4096)]),
    "luks2-512": (512, [luks2(512)]),
    "mbr-4k-empty": (4096, [data(mbr(256, 100_000))]),
    "mbr-512-empty": (512, [data(mbr(2048, 100_000))]),
    "mbr-512-too-long": (512, [data(mbr(256, 1_000_000))]),
    "mbr-4k-by-contents": (4096, [ext4_at(8 * MIB), data(mbr(2048, 16384))]),
    "mbr-512-by-contents": (512, [ext4_at(128 * KIB), data(mbr(256, 16384))]),
}


@pytest.mark.parametrize("name", CONTENTS)
def test_a_large_sector_is_shown_only_to_contents_that_allow_it(rig, name):
    expected, steps = CONTENTS[name]
    image = rig.image("drive.img", GIB // 2)
    for step in steps:
        step(image)
    assert sector_shown(rig, drive_with_large_sectors(rig, image)) == expected


def test_files_and_stripes_show_512_and_the_option_overrides(rig):
    assert sector_shown(rig, rig.image("file", MIB)) == 512
    assert sector_shown(rig, *(drive_with_large_sectors(rig, rig.image(name, MIB)) for name in "ab")) == 512
    assert sector_shown(rig, drive_with_large_sectors(rig, rig.image("c", MIB)), "--sector-size", 512) == 512
    assert sector_shown(rig, rig.image("d", NOISE * 256), "--sector-size", "4K") == 4096
    assert "choose 512" in weir("serve", "--size", "1M", "--sector-size", "8K", status=2).stderr
    assert "no whole number" in weir("serve", rig.image("e", MIB + 512), "--sector-size", "4K", status=2).stderr


def test_nbd_clients_are_asked_to_align_only_by_the_option(rig):
    drive = drive_with_large_sectors(rig, rig.image("drive.img", MIB))
    for arguments, minimum in ([drive], 1), (["--size", "1M", "--sector-size", "4K"], 4096):
        disk = rig.serve(*arguments).connect()
        assert (disk.get_block_size(nbd.SIZE_MINIMUM), disk.get_block_size(nbd.SIZE_PREFERRED)) == (minimum, 4096)
        disk.pwrite(b"hello", 7)
        assert disk.pread(5, 7) == b"hello"


@needs_devices
def test_a_forced_mkfs_takes_the_large_sector_for_good(rig):
    drive = drive_with_large_sectors(rig, rig.image("drive.img", NOISE * 4096))
    for options in ["--mkfs", "--force"], []:
        disk = devices.mount(rig, drive, *options)
        assert run("blockdev", "--getss", disk.device).stdout == "4096\n"
        disk.stop()
