"""An NBD client on a bare socket, for what libnbd will not send."""

import socket
import struct
from pathlib import Path

from harness import TIMEOUT_SECONDS

EXPORT_NAME, ABORT, LIST, STARTTLS, INFO, GO, STRUCTURED, LIST_META, SET_META = 1, 2, 3, 5, 6, 7, 8, 9, 10
ACK, META_CONTEXT = 1, 4
UNSUP, INVALID, TLS_REQD, UNKNOWN, TOO_BIG = (2**31 + number for number in (1, 3, 5, 6, 9))
READ, WRITE, DISC, FLUSH, TRIM, CACHE, ZERO, BLOCK_STATUS = range(8)


def text(string: bytes) -> bytes:
    return struct.pack(">I", len(string)) + string


def option(code: int, payload: bytes = b"") -> bytes:
    return b"IHAVEOPT" + struct.pack(">I", code) + text(payload)


def go(name: bytes = b"") -> bytes:
    return option(GO, text(name) + b"\0\0")


def queries(*strings: bytes) -> bytes:
    """The payload of a meta context option for the default export."""
    return text(b"") + struct.pack(">I", len(strings)) + b"".join(map(text, strings))


def request(kind: int, offset: int = 0, length: int = 0, cookie: int = 0, flags: int = 0) -> bytes:
    return struct.pack(">IHHQQI", 0x25609513, flags, kind, cookie, offset, length)


class Client(socket.socket):
    """Connected and greeted. With `flags` of None it has sent nothing."""

    def __init__(self, path: Path, flags: int | None = 3) -> None:
        super().__init__(socket.AF_UNIX)
        self.connect(str(path))
        self.settimeout(TIMEOUT_SECONDS)
        assert self.take(18) == b"NBDMAGICIHAVEOPT\0\3"
        if flags is not None:
            self.sendall(struct.pack(">I", flags))

    def take(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            part = self.recv(length - len(data))
            assert part, "the server hung up"
            data += part
        return bytes(data)

    def is_hung_up(self) -> bool:
        """Waits for the next byte or the end."""
        try:
            return self.recv(1) == b""
        except ConnectionResetError:
            return True

    def ask(self, message: bytes) -> list[tuple[int, bytes]]:
        """Sends an option, and returns the type and payload of each reply."""
        self.sendall(message)
        return self.answers(int.from_bytes(message[8:12], "big"))

    def answers(self, option_code: int) -> list[tuple[int, bytes]]:
        """The replies to an option that has been sent."""
        replies: list[tuple[int, bytes]] = []
        while not replies or ACK < replies[-1][0] < 2**31:
            magic, code, kind, length = struct.unpack(">QIII", self.take(20))
            assert (magic, code) == (0x3E889045565A9, option_code)
            replies.append((kind, self.take(length)))
        return replies

    def reply_type(self, message: bytes) -> int:
        return self.ask(message)[-1][0]

    def start(self) -> "Client":
        assert self.reply_type(go()) == ACK
        return self

    def reply(self) -> tuple[int, int]:
        """The error and cookie of the next simple reply."""
        magic, error, cookie = struct.unpack(">IIQ", self.take(16))
        assert magic == 0x67446698
        return error, cookie
