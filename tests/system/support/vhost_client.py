"""A vhost-user-blk front end with its guest's driver, in one process. The system tests and benchmarks share it.

with FrontEnd(path) as front:
    front.queues[0].write(0, bytes(512))

Python has no memory barriers, so it kicks after every offer, and never relies on an interrupt alone.
"""

import contextlib
import enum
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import eventfd, eventfd_read, eventfd_write  # type: ignore[attr-defined] # Debian's mypy lacks them
from pathlib import Path

from harness import MIB, TIMEOUT_SECONDS, WEIR, run


class Message(enum.IntEnum):
    GET_FEATURES = 1
    SET_FEATURES = 2
    SET_OWNER = 3
    SET_MEM_TABLE = 5
    SET_VRING_NUM = 8
    SET_VRING_ADDR = 9
    SET_VRING_BASE = 10
    GET_VRING_BASE = 11
    SET_VRING_KICK = 12
    SET_VRING_CALL = 13
    SET_VRING_ERR = 14
    GET_PROTOCOL_FEATURES = 15
    SET_PROTOCOL_FEATURES = 16
    GET_QUEUE_NUM = 17
    SET_VRING_ENABLE = 18
    SET_BACKEND_REQ_FD = 21
    GET_CONFIG = 24
    SET_CONFIG = 25
    GET_INFLIGHT_FD = 31
    SET_INFLIGHT_FD = 32
    ADD_MEM_REG = 37
    REM_MEM_REG = 38


F_RO, F_FLUSH, F_CONFIG_WCE, F_MQ, F_DISCARD, F_WRITE_ZEROES = (1 << bit for bit in (5, 9, 11, 12, 13, 14))
F_INDIRECT, F_EVENT_IDX, F_PROTOCOL, F_VERSION_1 = (1 << bit for bit in (28, 29, 30, 32))
FEATURES = F_RO | F_FLUSH | F_CONFIG_WCE | F_MQ | F_DISCARD | F_WRITE_ZEROES
FEATURES |= F_INDIRECT | F_EVENT_IDX | F_PROTOCOL | F_VERSION_1
P_MQ, P_REPLY_ACK, P_CONFIG, P_INFLIGHT, P_MEM_SLOTS = (1 << bit for bit in (0, 3, 9, 12, 15))
VERSION, NEED_REPLY, NO_FD = 1, 8, 0x100
CONFIG_BYTES, CONFIG_WCE_OFFSET = 36, 32

IN, OUT, FLUSH, GET_ID, DISCARD, WRITE_ZEROES = 0, 1, 4, 8, 11, 13
OK, IOERR, UNSUPP, UNANSWERED = 0, 1, 2, 0xFF
NEXT, WRITABLE, INDIRECT = 1, 2, 4
SECTOR, RING_SIZE = 512, 128

# The guest's memory is one file, shared as two regions. Guest addresses are offsets in the file.
REGION_BYTES = 8 * MIB
MEMORY_BYTES = 2 * REGION_BYTES
FRONT_END_BASE = 0x7F00_0000_0000

Buffer = tuple[int, int, int]  # address, length, flags


def region(number: int) -> bytes:
    start = number * REGION_BYTES
    return struct.pack("=4Q", start, REGION_BYTES, FRONT_END_BASE + start, start)


def descriptor(address: int, length: int, flags: int = 0, link: int = 0) -> bytes:
    return struct.pack("<QIHH", address, length, flags, link)


def header(kind: int, offset: int = 0) -> bytes:
    return struct.pack("<IIQ", kind, 0, offset // SECTOR)


@dataclass(frozen=True)
class Request:
    head: int
    data: int  # the address of the buffer to read into
    length: int
    status: int  # an address too


@dataclass(frozen=True)
class Load:
    """What bench/vhost_driver.c is to do."""

    work: str  # read, write or fill
    request_bytes: int
    depth: int
    polls: bool = False


class Queue:
    def __init__(self, front: "FrontEnd", index: int, size: int = RING_SIZE) -> None:
        self.front, self.memory, self.index, self.size = front, front.memory, index, size
        self.descriptors, self.available, self.used = (front.allocate(max(4096, 16 * size), 4096) for _ in range(3))
        self.kick, self.call, self.error = (front.own(eventfd(0, os.O_NONBLOCK)) for _ in range(3))
        self.offered = self.reaped = 0
        self.free = list(range(size))
        self.chains: dict[int, list[int]] = {}  # by head, while the device has them
        self.lengths: dict[int, int] = {}  # by head, from the used ring

    @property
    def used_index(self) -> int:
        return self.front.words[self.used // 2 + 1]

    def start(self) -> None:
        """As QEMU does after it has lost a back end, this gives the used index as the base."""
        tell = self.front.tell
        tell(Message.SET_VRING_NUM, struct.pack("=II", self.index, self.size))
        tell(Message.SET_VRING_BASE, struct.pack("=II", self.index, self.used_index))
        parts = (FRONT_END_BASE + part for part in (self.descriptors, self.used, self.available))
        tell(Message.SET_VRING_ADDR, struct.pack("=II4Q", self.index, 0, *parts, 0))
        tell(Message.SET_VRING_CALL, struct.pack("=Q", self.index), [self.call])
        tell(Message.SET_VRING_ERR, struct.pack("=Q", self.index), [self.error])
        tell(Message.SET_VRING_KICK, struct.pack("=Q", self.index), [self.kick])
        tell(Message.SET_VRING_ENABLE, struct.pack("=II", self.index, 1))

    def offer_head(self, head: int, count: int = 1) -> None:
        self.front.words[self.available // 2 + 2 + self.offered % self.size] = head
        self.offered += count
        self.front.words[self.available // 2 + 1] = self.offered % 65536
        eventfd_write(self.kick, 1)

    def offer(self, buffers: Sequence[Buffer], indirect: bool = False) -> int:
        """Chains the buffers and returns their head."""
        links = list(range(len(buffers))) if indirect else [self.free.pop() for _ in buffers]
        chain = [descriptor(at, size, flags | NEXT, link) for (at, size, flags), link in zip(buffers, links[1:])]
        chain.append(descriptor(*buffers[-1]))
        if indirect:
            return self.offer([(self.front.place(b"".join(chain)), 16 * len(chain), INDIRECT)])
        for link, raw in zip(links, chain):
            self.front.put(self.descriptors + 16 * link, raw)
        self.chains[links[0]] = links
        self.offer_head(links[0])
        return links[0]

    def submit(self, kind: int, offset: int = 0, data: bytes = b"", length: int = 0, indirect: bool = False) -> Request:
        front = self.front
        into, status = front.allocate(length), front.place(bytes([UNANSWERED]))
        buffers = [(front.place(header(kind, offset)), 16, 0), (front.place(data), len(data), 0)]
        buffers += [(into, length, WRITABLE), (status, 1, WRITABLE)]
        return Request(self.offer([buffer for buffer in buffers if buffer[1]], indirect), into, length, status)

    def reap(self) -> None:
        while self.reaped % 65536 != self.used_index:
            head, length = struct.unpack_from("<II", self.memory, self.used + 4 + 8 * (self.reaped % self.size))
            if head not in self.chains:
                raise AssertionError(f"head {head} was answered, but is not outstanding")
            self.free[:0] = self.chains.pop(head)
            self.lengths[head] = length
            self.reaped += 1
        self.front.words[self.available // 2 + 2 + self.size] = self.reaped % 65536

    def await_head(self, head: int) -> int:
        """Returns how many bytes the device says that it wrote."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            self.reap()
            if head not in self.chains:
                return self.lengths[head]
            if time.monotonic() > deadline:
                raise AssertionError(f"head {head} was never answered")
            was_signalled(self.call, 0.005)

    def wait(self, request: Request) -> int:
        """Returns its status."""
        self.await_head(request.head)
        return self.memory[request.status]

    def perform(self, kind: int, offset: int = 0, data: bytes = b"", length: int = 0, indirect: bool = False) -> bytes:
        request = self.submit(kind, offset, data, length, indirect)
        outcome = self.wait(request), self.lengths[request.head]
        if outcome != (OK, length + 1):
            raise AssertionError(f"request type {kind} at {offset} ended with status and length {outcome}")
        return self.front.get(request.data, length)

    def read(self, offset: int, length: int, indirect: bool = False) -> bytes:
        return self.perform(IN, offset, length=length, indirect=indirect)

    def write(self, offset: int, data: bytes, indirect: bool = False) -> None:
        self.perform(OUT, offset, data, indirect=indirect)


def was_signalled(fd: int, seconds: float = TIMEOUT_SECONDS) -> bool:
    return bool(select.select([fd], [], [], seconds)[0] and eventfd_read(fd))


class FrontEnd(contextlib.ExitStack):
    """Connects at once, and accepts those of `features` that are offered. Memory is never reused."""

    def __init__(self, path: Path, queue_count: int = 1, features: int = FEATURES, ring_size: int = RING_SIZE) -> None:
        super().__init__()
        self.path, self.features, self.protocol_features = path, features, 0
        self.memory_fd = self.own(os.memfd_create("guest"))
        os.ftruncate(self.memory_fd, MEMORY_BYTES)
        self.memory = self.enter_context(mmap.mmap(self.memory_fd, MEMORY_BYTES))
        self.words = self.enter_context(memoryview(self.memory).cast("H"))  # whose loads and stores are not torn
        self.allocated = 0
        self.queues = [Queue(self, index, ring_size) for index in range(queue_count)]
        self.inflight: tuple[bytes, list[int]] | None = None
        self._greet()
        self.config = self.read_config()
        self._start()

    def own(self, fd: int) -> int:
        self.callback(os.close, fd)
        return fd

    def allocate(self, length: int, alignment: int = 16) -> int:
        address = self.allocated + -self.allocated % alignment
        self.allocated = address + length
        return address

    def put(self, address: int, data: bytes) -> None:
        self.memory[address : address + len(data)] = data

    def get(self, address: int, length: int) -> bytes:
        return self.memory[address : address + length]

    def place(self, data: bytes) -> int:
        address = self.allocate(len(data))
        self.put(address, data)
        return address

    def send(self, message: int, payload: bytes = b"", fds: Sequence[int] = (), flags: int = VERSION) -> None:
        socket.send_fds(self.socket, [struct.pack("=III", message, flags, len(payload)) + payload], fds)

    def receive(self) -> tuple[bytes, list[int]]:
        head, fds, _, _ = socket.recv_fds(self.socket, 12, 1)
        if not head:
            raise ConnectionResetError("the back end hung up")
        return self.socket.recv(struct.unpack("=III", head)[2]), [self.own(fd) for fd in fds]

    def ask(self, message: int, payload: bytes = b"") -> bytes:
        self.send(message, payload)
        return self.receive()[0]

    def tell(self, message: int, payload: bytes = b"", fds: Sequence[int] = ()) -> None:
        """Returns once the back end has acted on it."""
        self.send(message, payload, fds, VERSION | NEED_REPLY)
        if any(self.receive()[0]):
            raise ConnectionRefusedError(f"the back end refused message {message}")

    def read_config(self) -> bytes:
        return self.ask(Message.GET_CONFIG, struct.pack("=III", 0, CONFIG_BYTES, 0) + bytes(CONFIG_BYTES))[12:]

    @property
    def size(self) -> int:
        return int.from_bytes(self.config[:8], "little") * SECTOR

    def set_write_back(self, write_back: bool) -> None:
        self.tell(Message.SET_CONFIG, struct.pack("=IIIB", CONFIG_WCE_OFFSET, 1, 0, write_back))

    def share_memory(self) -> None:
        self.tell(Message.SET_MEM_TABLE, struct.pack("=II", 2, 0) + region(0) + region(1), [self.memory_fd] * 2)

    def reconnect(self) -> None:
        """As QEMU does it: with the old in-flight region, with no look at the configuration, and with no kick."""
        self.socket.close()
        for queue in self.queues:
            was_signalled(queue.kick, 0)
        self._greet()
        self._start()

    def drive(self, load: Load, seconds: float) -> float:
        """Hands the first ring, which is unused, to bench/vhost_driver.c. Returns the requests a second."""
        queue = self.queues[0]
        fds = self.memory_fd, queue.kick, queue.call
        places = queue.descriptors, queue.available, queue.used, self.allocate(4 * MIB, 4096)
        device = self.size, int(bool(self.features & F_EVENT_IDX))
        work = load.request_bytes, load.depth, int(load.polls), str(seconds), load.work
        command = WEIR.parent / "bench/vhost_driver", *fds, *places, *device, *work
        return float(run(*command, pass_fds=fds, timeout=seconds + TIMEOUT_SECONDS).stdout)

    def _greet(self) -> None:
        self.socket = self.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.settimeout(TIMEOUT_SECONDS)
        self.socket.connect(str(self.path))
        self.features &= struct.unpack("=Q", self.ask(Message.GET_FEATURES))[0]
        wanted = P_MQ | P_REPLY_ACK | P_CONFIG | P_INFLIGHT | P_MEM_SLOTS
        self.protocol_features = wanted & struct.unpack("=Q", self.ask(Message.GET_PROTOCOL_FEATURES))[0]
        self.send(Message.SET_PROTOCOL_FEATURES, struct.pack("=Q", self.protocol_features))
        self.tell(Message.SET_OWNER)

    def _start(self) -> None:
        self.tell(Message.SET_FEATURES, struct.pack("=Q", self.features))
        if self.protocol_features & P_INFLIGHT:
            if not self.inflight:
                self.send(Message.GET_INFLIGHT_FD, struct.pack("=QQHH4x", 0, 0, len(self.queues), self.queues[0].size))
                self.inflight = self.receive()
            self.tell(Message.SET_INFLIGHT_FD, *self.inflight)
        self.share_memory()
        for queue in self.queues:
            queue.start()


def numbered_pages(size: int) -> Iterator[bytes]:
    """The contents that `drive` expects of a disk."""
    return (offset.to_bytes(8, "little").ljust(4096, b"\xa5") for offset in range(0, size, 4096))


def drive(path: Path, load: Load, seconds: float) -> float:
    """Connects, and returns the requests a second."""
    with FrontEnd(path) as front:
        speed = front.drive(load, seconds)
    return speed
