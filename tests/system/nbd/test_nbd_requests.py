"""Every NBD command, with simple and with structured replies."""

import errno
import random

import nbd
import pytest

import nbd_wire as wire
from harness import KIB, MIB, run

both_replies = pytest.mark.parametrize("structured", [False, True], ids=["simple", "structured"])


def connect(server, structured):
    handle = nbd.NBD()
    handle.set_strict_mode(0)
    handle.set_request_structured_replies(structured)
    handle.connect_uri(server.uri)
    assert handle.get_structured_replies_negotiated() == structured
    return handle


def error_of(call, *arguments):
    with pytest.raises(nbd.Error) as caught:
        call(*arguments)
    return caught.value.errnum


def extents(handle, length, offset, flags=0):
    found = []
    handle.block_status(length, offset, lambda context, start, entries, error: found.extend(entries), flags)
    return list(zip(found[::2], found[1::2]))


@both_replies
def test_many_requests_of_any_alignment_at_once(rig, structured):
    chance, lane_bytes, lanes = random.Random(1), 700 * KIB + 1, 12
    model = bytearray(chance.randbytes(lane_bytes * lanes))
    image = rig.image("disk.img", bytes(model))
    server = rig.serve(image, "--memory", "2M")
    handle = connect(server, structured)
    for _ in range(40):
        cookies, reads = [], []
        for lane in range(lanes):
            length = chance.randint(1, chance.choice([600, 9000, lane_bytes]))
            offset = lane * lane_bytes + chance.randint(0, lane_bytes - length)
            where, kind = slice(offset, offset + length), chance.random()
            flags = nbd.CMD_FLAG_FUA if chance.random() < 0.03 else 0
            if kind < 0.35:
                model[where] = chance.randbytes(length)
                cookies.append(handle.aio_pwrite(nbd.Buffer.from_bytearray(model[where]), offset, flags=flags))
            elif kind < 0.45:
                model[where] = bytes(length)
                flags |= chance.choice([0, nbd.CMD_FLAG_NO_HOLE, nbd.CMD_FLAG_FAST_ZERO])
                cookies.append(handle.aio_zero(length, offset, flags=flags))
            elif kind < 0.5:
                cookies.append(handle.aio_cache(length, offset))
            else:
                reads.append((where, nbd.Buffer(length)))
                cookies.append(handle.aio_pread(reads[-1][1], offset))
        while handle.aio_in_flight():
            handle.poll(-1)
        assert all(handle.aio_command_completed(cookie) for cookie in cookies)
        assert [where for where, buffer in reads if buffer.to_bytearray() != model[where]] == []
    server.stop()
    assert (image.read_bytes() == model) is True


@both_replies
def test_the_longest_request_on_a_smaller_cache(rig, structured):
    handle = connect(rig.serve(rig.image("disk.img", 33 * MIB), "--memory", "4M"), structured)
    data = random.Random(2).randbytes(32 * MIB)
    handle.pwrite(data, 777)
    assert (handle.pread(32 * MIB, 777) == data) is True


def test_df_gets_one_chunk(rig):
    data = random.Random(3).randbytes(6 * MIB)
    handle = rig.serve(rig.image("disk.img", data), "--memory", "2M").connect()
    chunks = []

    def note(chunk, offset, status, error):
        chunks.append((offset, len(chunk)))

    assert (handle.pread_structured(5 * MIB, 3, note, nbd.CMD_FLAG_DF) == data[3 : 5 * MIB + 3]) is True
    assert chunks == [(3, 5 * MIB)]


def test_fua_and_a_flush_on_another_connection_reach_the_file(rig):
    image = rig.image("disk.img", b"." * MIB)
    server = rig.serve(image, "--memory", "8M", "--delay", "600s")
    one, other = server.connect(), server.connect()
    one.pwrite(b"a" * 600_000, 0, nbd.CMD_FLAG_FUA)
    assert image.read_bytes().count(b"a") == 600_000
    one.zero(8192, 0, nbd.CMD_FLAG_FUA)
    assert image.read_bytes().count(b"\0") == 8192
    one.pwrite(b"later", 700_000)
    other.flush()
    assert image.read_bytes().find(b"later") == 700_000


def test_block_status_counts_dirty_data(rig):
    handle = rig.serve(rig.image("disk.img", 8 * MIB), "--memory", "8M", "--delay", "600s").connect()
    handle.pwrite(b"x" * 4096, MIB)
    assert extents(handle, 4096, MIB) == [(4096, 0)]


def test_block_status_of_a_fragmented_disk(rig):
    handle, hole = rig.serve("--size", "8M").connect(), nbd.STATE_HOLE | nbd.STATE_ZERO
    handle.pwrite((b"x" * 4096 + bytes(4096)) * 600, 0)
    assert extents(handle, 8 * MIB, 0) == [(4096, 0), (4096, hole)] * 256
    assert extents(handle, MIB, 100, nbd.CMD_FLAG_REQ_ONE) == [(3996, 0)]
    handle.trim(8 * MIB, 0)
    assert extents(handle, 5000, 0) == [(5000, hole)]


@both_replies
def test_a_full_memory_disk_answers_enospc(rig, structured):
    handle = connect(rig.serve("--size", "16M", "--memory", "2M"), structured)
    assert error_of(handle.pwrite, b"x" * 8 * MIB, 0) == errno.ENOSPC
    assert error_of(handle.pread, 2, 16 * MIB - 1) == errno.EINVAL
    assert handle.pread(2, 16 * MIB - 2) == bytes(2)


def test_read_only(rig):
    handle = rig.serve(rig.image("disk.img", b"kept" * 1024), "--read-only").connect()
    assert handle.is_read_only()
    assert error_of(handle.pwrite, b"lost", 0) == error_of(handle.zero, 4, 0) == errno.EPERM
    assert error_of(handle.trim, 4, 0) == errno.EPERM
    assert handle.pread(4, 0) == b"kept"


def test_invalid_requests_are_answered_and_change_nothing(rig):
    size = 64 * MIB
    with wire.Client(rig.serve("--size", "64M").socket).start() as client:
        for cookie, (kind, offset, length, flags, error) in enumerate(
            [
                (wire.READ, size, 1, 0, errno.EINVAL),
                (wire.READ, 2**64 - 1, 2, 0, errno.EINVAL),
                (wire.READ, 0, 0, 0, errno.EINVAL),
                (wire.READ, 0, 32 * MIB + 1, 0, errno.EINVAL),
                (wire.READ, 0, 1, nbd.CMD_FLAG_DF, errno.EINVAL),
                (wire.WRITE, size - 1, 2, 0, errno.ENOSPC),
                (wire.WRITE, 2**64 - 1, 9000, 0, errno.ENOSPC),
                (wire.WRITE, 0, 0, 0, errno.EINVAL),
                (wire.WRITE, 0, 32 * MIB + 1, 0, errno.EINVAL),
                (wire.WRITE, 0, 1, nbd.CMD_FLAG_NO_HOLE, errno.EINVAL),
                (wire.ZERO, 1, size, 0, errno.ENOSPC),
                (wire.TRIM, 1, size, 0, errno.EINVAL),
                (wire.CACHE, 1, size, 0, errno.EINVAL),
                (wire.FLUSH, 0, 1, 0, errno.EINVAL),
                (wire.FLUSH, 0, 0, 1 << 15, errno.EINVAL),
                (wire.BLOCK_STATUS, 0, 1, 0, errno.EINVAL),
                (8, 0, 1, 0, errno.EINVAL),
                (wire.FLUSH, 0, 0, nbd.CMD_FLAG_FUA, 0),
                (wire.CACHE, 0, size, nbd.CMD_FLAG_FUA, 0),
            ]
        ):
            client.sendall(wire.request(kind, offset, length, cookie, flags) + b"x" * length * (kind == wire.WRITE))
            assert client.reply() == (error, cookie)
        for offset in 0, size - 1:
            client.sendall(wire.request(wire.READ, offset, 1))
            assert (client.reply(), client.take(1)) == ((0, 0), b"\0")


@pytest.mark.parametrize("last", [wire.request(wire.DISC), bytes(28)], ids=["disc", "junk"])
def test_requests_before_the_end_are_answered(rig, last):
    image = rig.image("disk.img", MIB)
    with wire.Client(rig.serve(image, "--durability", "through").socket).start() as client:
        client.sendall(wire.request(wire.WRITE, 0, 4, cookie=1) + b"last" + last)
        assert client.reply() == (0, 1)
        assert client.is_hung_up()
    assert image.read_bytes()[:4] == b"last"


def test_tcp_with_several_connections(rig):
    source = rig.image("source.img", random.Random(4).randbytes(8 * MIB))
    server = rig.serve("--size", "8M", "--listen", "127.0.0.1:0")
    assert server.uri.startswith("nbd://127.0.0.1:")
    run("nbdcopy", "--connections=4", "--threads=4", source, server.uri)
    run("qemu-img", "compare", "-f", "raw", "-F", "raw", source, server.uri)


@both_replies
def test_a_fast_zero_that_would_be_slow_is_refused_and_changes_nothing(rig, structured):
    store = rig.nbdkit("--filter=nozero", "memory", "4G")
    handle = connect(rig.serve(store.uri, "--memory", "8M"), structured)
    handle.pwrite(b"x" * 8192, 0)
    with pytest.raises(nbd.Error) as refusal:
        handle.zero(2048 * MIB, 100, nbd.CMD_FLAG_FAST_ZERO)
    assert refusal.value.errno == "ENOTSUP"
    assert handle.pread(8192, 0) == b"x" * 8192
