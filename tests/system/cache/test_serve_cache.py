"""A cache before a file or a block device, driven by real clients and judged by the store's bytes."""

import errno
import random
import socket

import nbd
import pytest

from harness import KIB, MIB, run, wait_until, weir


def noise(length, seed=1):
    return random.Random(seed).randbytes(length)


@pytest.mark.parametrize("length", [1, 511, 4097, 241059, 3 * MIB + 777])
def test_a_file_of_any_length_is_served_whole(rig, length):
    model = bytearray(noise(length))
    image = rig.image("disk.img", bytes(model))
    server = rig.serve(image, "--memory", "1M")
    disk, chance = server.connect(), random.Random(length)
    assert disk.get_size() == length
    assert disk.pread(length, 0) == model
    for step in range(100):
        count = chance.randint(1, min(length, chance.choice([600, 70000])))
        offset = length - count if step % 10 == 0 else chance.randint(0, length - count)
        if step % 3:
            model[offset : offset + count] = data = chance.randbytes(count)
            disk.pwrite(data, offset)
        else:
            model[offset : offset + count] = bytes(count)
            disk.zero(count, offset)
    assert disk.pread(length, 0) == model
    server.stop()
    assert image.read_bytes() == model


def test_nbdcopy_through_a_small_cache(rig):
    source, image, copy = rig.image("source", noise(32 * MIB)), rig.folder / "new.img", rig.folder / "copy"
    server = rig.serve(image, "--size", "32M", "--memory", "4M")
    run("nbdcopy", source, server.uri)
    run("nbdcopy", server.uri, copy)
    assert server.status()["resident_bytes"] <= 4 * MIB
    assert server.memfd_bytes() < 6 * MIB
    weir("stop", server.name)
    run("cmp", source, copy)
    run("cmp", source, image)


def test_qemu(rig):
    source = rig.image("source", noise(3 * MIB) + bytes(2 * MIB) + noise(3 * MIB, 2))
    image = rig.image("disk.img", noise(8 * MIB, 3))
    server = rig.serve(image, "--memory", "2M")
    run("qemu-img", "convert", "-n", "-f", "raw", "-O", "raw", source, server.uri)
    run("qemu-img", "compare", "-f", "raw", "-F", "raw", source, server.uri)
    edits = ["-c", "write -P 0x5a 1001 70001", "-c", "write -z 1M 5000", "-c", "read -P 0x5a 1001 70001"]
    for target in source, server.uri:
        run("qemu-io", "-f", "raw", *edits, target)
    assert "lock" in run("qemu-io", "-f", "raw", "-c", "write 0 512", image, status=1).stderr
    server.stop()
    run("cmp", source, image)


@pytest.mark.parametrize("durability", ["safe", "through"])
def test_fio_verifies_the_disk_and_then_the_file(rig, durability):
    image = rig.image("disk.img", 8 * MIB)
    server = rig.serve(image, "--memory", "2M", "--durability", durability)
    job = ["fio", "--name=job", "--rw=randwrite", "--bs=12k", "--size=8M", "--verify=crc32c", "--randseed=1"]
    run(*job, "--ioengine=nbd", f"--uri={server.uri}", "--iodepth=16", cwd=rig.folder)
    server.stop()
    run(*job, f"--filename={image}", "--verify_only", cwd=rig.folder)


@pytest.mark.parametrize("promise", ["flush", "fua", "sync", "through"])
def test_what_was_promised_survives_a_kill(rig, promise):
    image, data = rig.image("disk.img", 64 * MIB), noise(300 * KIB)
    mode = "through" if promise == "through" else "safe"
    server = rig.serve(image, "--memory", "32M", "--delay", "1h", "--durability", mode)
    server.connect().pwrite(data, 1234, nbd.CMD_FLAG_FUA if promise == "fua" else 0)
    if promise in ("flush", "sync"):
        assert data not in image.read_bytes()
    if promise == "flush":
        server.connect().flush()
    if promise == "sync":
        weir("sync", server.name)
    server.kill()
    assert image.read_bytes()[1234 : 1234 + len(data)] == data
    assert rig.serve(image).connect().pread(len(data), 1234) == data


def test_old_data_is_written_unasked(rig):
    image = rig.image("disk.img", MIB)
    server = rig.serve(image, "--delay", "50ms")
    server.connect().pwrite(b"x" * 4096, 0)
    wait_until(lambda: server.status()["dirty_bytes"] == 0, "the flusher")
    assert image.read_bytes()[:4096] == b"x" * 4096


def test_read_only(rig):
    image = rig.image("disk.img", noise(MIB))
    server = rig.serve(image, "--read-only")
    disk = server.connect()
    assert disk.is_read_only() and disk.pread(MIB, 0) == noise(MIB)
    with pytest.raises(nbd.Error) as refused:
        disk.pwrite(b"x", 0)
    assert refused.value.errnum == errno.EPERM
    server.stop()
    assert image.read_bytes() == noise(MIB)


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_tcp_beside_a_unix_socket(rig, host):
    if host == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("no IPv6 loopback")
    server = rig.serve("--size", "1M", "--listen", f"{host}:0", "--socket", rig.folder / "disk.sock")
    server.connect().pwrite(b"hello", 0)
    _, tcp_uri = server.status()["uris"]
    assert tcp_uri.startswith(f"nbd://{host}:") and tcp_uri in server.output
    assert run("nbdcopy", tcp_uri, "-").stdout.startswith("hello")


@pytest.mark.root
@pytest.mark.parametrize("sector_bytes", [512, 4096])
def test_a_block_device(rig, sector_bytes):
    model = bytearray(noise(4 * MIB))
    image = rig.image("disk.img", bytes(model))
    attached = run("losetup", "--find", "--show", f"--sector-size={sector_bytes}", image, status=None)
    if attached.returncode:
        pytest.skip(f"no loop device: {attached.stderr}")
    device = attached.stdout.strip()
    rig.callback(run, "losetup", "--detach", device)

    server = rig.serve(device, "--memory", "1M", name="device")
    assert 'in use by the disk "device"' in weir("serve", device, status=1).stderr
    disk = server.connect()
    for offset, count in (777, 2 * MIB), (3 * MIB + 512, 512), (4 * MIB - 3, 3):
        model[offset : offset + count] = data = noise(count, offset)
        disk.pwrite(data, offset)
    server.stop()
    assert image.read_bytes() == model
