"""Every NBD option, well and badly formed."""

import struct

import nbd
import pytest

import nbd_wire as wire
from harness import MIB


@pytest.fixture
def server(rig):
    return rig.serve("--size", "8M", name="ram")


def negotiate(server):
    handle = nbd.NBD()
    handle.set_opt_mode(True)
    handle.set_full_info(True)
    handle.connect_unix(str(server.socket))
    return handle


def test_list_info_and_go(server):
    handle, names, contexts = negotiate(server), [], []
    assert handle.get_protocol() == "newstyle-fixed"
    handle.opt_list(lambda name, description: names.append(name))
    handle.opt_list_meta_context(contexts.append)
    assert (names, contexts) == (["ram"], ["base:allocation"])

    handle.set_export_name("other")
    with pytest.raises(nbd.Error, match="ENOENT"):
        handle.opt_info()
    for name in "", "ram":
        handle.set_export_name(name)
        handle.opt_info()
        assert (handle.get_size(), handle.get_canonical_export_name()) == (8 * MIB, "ram")

    handle.opt_go()
    sizes = [handle.get_block_size(which) for which in (nbd.SIZE_MINIMUM, nbd.SIZE_PREFERRED, nbd.SIZE_MAXIMUM)]
    assert sizes == [1, 4096, 32 * MIB]
    for ability in "flush", "fua", "trim", "zero", "fast_zero", "cache", "df", "multi_conn":
        assert getattr(handle, f"can_{ability}")(), ability
    assert not handle.is_read_only()


@pytest.mark.parametrize("flags, padding", [(0, 124), (1, 124), (3, 0)])
def test_export_name(server, flags, padding):
    with wire.Client(server.socket, flags) as client:
        client.sendall(wire.option(wire.EXPORT_NAME, b"ram") + wire.request(wire.READ, 0, 1, cookie=7))
        assert struct.unpack(">QH", client.take(10))[0] == 8 * MIB
        assert client.take(padding) == bytes(padding)
        assert client.reply() == (0, 7)


def test_refused_options_leave_the_handshake_usable(server):
    with wire.Client(server.socket) as client:
        for message, reply_type in [
            (wire.option(wire.STARTTLS), wire.UNSUP),
            (wire.option(0), wire.UNSUP),
            (wire.option(2**32 - 1, bytes(100_000)), wire.UNSUP),
            (wire.option(wire.GO, bytes(100_000)), wire.TOO_BIG),
            (wire.option(wire.LIST, b"x"), wire.INVALID),
            (wire.option(wire.STRUCTURED, b"x"), wire.INVALID),
            (wire.option(wire.SET_META, wire.queries(b"base:allocation")), wire.INVALID),
            (wire.option(wire.GO), wire.INVALID),
            (wire.option(wire.GO, b"\xff\xff\xff\xff\0\0"), wire.INVALID),
            (wire.option(wire.INFO, wire.text(b"") + b"\0\2\0\1"), wire.INVALID),
            (wire.option(wire.INFO, wire.text(b"") + b"\0\0extra"), wire.INVALID),
            (wire.option(wire.LIST_META, wire.text(b"") + b"\xff\xff\xff\xff"), wire.INVALID),
            (wire.go(b"x" * 4097), wire.INVALID),
            (wire.go(b"x" * 4096), wire.UNKNOWN),
            (wire.go(b"ram\0"), wire.UNKNOWN),
            (wire.go(b"ram"), wire.ACK),
        ]:
            assert client.reply_type(message) == reply_type, message[:40]


def test_meta_contexts(server):
    with wire.Client(server.socket) as client:

        def contexts(code, *queries):
            *found, last = client.ask(wire.option(code, wire.queries(*queries)))
            assert last[0] == wire.ACK
            return [payload[4:] for _, payload in found]

        assert client.reply_type(wire.option(wire.STRUCTURED)) == wire.ACK
        assert contexts(wire.LIST_META, b"base:") == [b"base:allocation"]
        assert contexts(wire.LIST_META, b"qemu:") == []
        assert contexts(wire.SET_META, b"other:thing", b"base:allocation", b"base:allocation") == [b"base:allocation"]
        assert contexts(wire.SET_META, b"base:") == []

        # The last selection was empty, so this gets an error chunk with EINVAL.
        client.start().sendall(wire.request(wire.BLOCK_STATUS, 0, 4096, cookie=5))
        assert struct.unpack(">IHHQIIH", client.take(26)) == (0x668E33EF, 1, 2**15 + 1, 5, 6, 22, 0)


def test_what_ends_a_handshake(server):
    for flags, message in [
        (4, b""),
        (3, b"GET / HTTP/1.1\r\n\r\n"),
        (3, wire.option(wire.EXPORT_NAME, b"other")),
        (3, b"IHAVEOPT" + struct.pack(">II", wire.EXPORT_NAME, 2**32 - 1)),
    ]:
        with wire.Client(server.socket, flags) as client:
            if message:
                client.sendall(message)
            assert client.is_hung_up()
    with wire.Client(server.socket) as client:
        assert client.reply_type(wire.option(wire.ABORT)) == wire.ACK
        assert client.is_hung_up()
