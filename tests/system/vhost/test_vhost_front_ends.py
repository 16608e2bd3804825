"""Hypervisors other than QEMU. Each class sends the messages of that hypervisor's front end, in its order."""

import os
import random
import select
import signal
import socket
import struct
from pathlib import Path

import pytest

import vhost_client as vc
from harness import KIB, MIB, TIMEOUT_SECONDS, wait_until
from vhost_client import FrontEnd, Message

CONFIG_BYTES, CONFIG_WRITABLE = 60, 1
F_BLK_SIZE, F_TOPOLOGY = 1 << 6, 1 << 10


class Hypervisor(FrontEnd):
    wanted_protocol_features = 0

    def connect(self):
        self.socket = self.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.settimeout(TIMEOUT_SECONDS)
        self.socket.connect(str(self.path))
        self.send(Message.SET_OWNER)
        self.features &= self.ask_number(Message.GET_FEATURES)

    def ask_number(self, message):
        return struct.unpack("=Q", self.ask(message))[0]

    def tell(self, message, payload=b"", fds=()):
        if self.protocol_features & vc.P_REPLY_ACK:
            super().tell(message, payload, fds)
        else:
            self.send(message, payload, fds)

    def tell_number(self, message, number, fds=()):
        self.tell(message, struct.pack("=Q", number), fds)

    def tell_ring(self, message, index, number):
        self.tell(message, struct.pack("=II", index, number))

    def agree_on_protocol(self):
        self.protocol_features = self.wanted_protocol_features & self.ask_number(Message.GET_PROTOCOL_FEATURES)
        self.send(Message.SET_PROTOCOL_FEATURES, struct.pack("=Q", self.protocol_features))

    def read_config_at(self, offset, length):
        head = struct.pack("=III", offset, length, CONFIG_WRITABLE)
        reply = self.ask(Message.GET_CONFIG, head + bytes(length))
        assert reply[:12] == head and len(reply) == 12 + length
        return reply[12:]

    def start_ring(self, queue, base):
        parts = (vc.FRONT_END_BASE + part for part in (queue.descriptors, queue.used, queue.available))
        self.tell(Message.SET_VRING_ADDR, struct.pack("=II4Q", queue.index, 0, *parts, 0))
        self.tell_ring(Message.SET_VRING_BASE, queue.index, base % 65536)
        self.tell_number(Message.SET_VRING_CALL, queue.index, [queue.call])
        self.tell_number(Message.SET_VRING_KICK, queue.index, [queue.kick])
        self.tell_ring(Message.SET_VRING_ENABLE, queue.index, 1)


class CloudHypervisor(Hypervisor):
    """As in v50. Its base is the available index, even after a reconnect."""

    wanted_protocol_features = vc.P_CONFIG | vc.P_MQ | vc.P_MEM_SLOTS | vc.P_REPLY_ACK | vc.P_INFLIGHT
    config_offset = 0x100

    def __init__(self, path):
        super().__init__(path, features=vc.FEATURES & ~vc.F_MQ | F_BLK_SIZE | F_TOPOLOGY)

    def _greet(self):
        self.connect()
        if self.protocol_features:
            self.send(Message.SET_PROTOCOL_FEATURES, struct.pack("=Q", self.protocol_features))
        else:
            self.agree_on_protocol()
            assert self.ask_number(Message.GET_QUEUE_NUM) >= 1

    def read_config(self):
        return self.read_config_at(self.config_offset, CONFIG_BYTES)

    def _start(self):
        (queue,) = self.queues
        self.tell_number(Message.SET_FEATURES, self.features)
        self.share_memory()
        self.tell_ring(Message.SET_VRING_NUM, 0, queue.size)
        if not self.inflight:
            self.send(Message.GET_INFLIGHT_FD, struct.pack("=QQHH4x", 0, 0, 1, queue.size))
            self.inflight = self.receive()
        self.tell(Message.SET_INFLIGHT_FD, *self.inflight)
        self.start_ring(queue, queue.offered)


class NewerCloudHypervisor(CloudHypervisor):
    config_offset = 0


class Crosvm(Hypervisor):
    """It passes on each of the guest's reads of the configuration, and each half of the guest's features."""

    wanted_protocol_features = vc.P_CONFIG | vc.P_MQ

    def __init__(self, path):
        super().__init__(path, queue_count=2, features=vc.FEATURES & ~vc.F_INDIRECT, ring_size=32768)

    def _greet(self):
        self.connect()
        self.tell_number(Message.SET_FEATURES, vc.F_PROTOCOL)
        self.agree_on_protocol()
        self.queue_count = self.ask_number(Message.GET_QUEUE_NUM)
        self.tell_number(Message.SET_FEATURES, self.features & 0xFFFF_FFFF)
        self.tell_number(Message.SET_FEATURES, self.features)

    def read_config(self):
        return b"".join(self.read_config_at(offset, 4) for offset in range(0, CONFIG_BYTES, 4))

    def _start(self):
        self.share_memory()
        for queue in self.queues:
            self.tell_ring(Message.SET_VRING_NUM, queue.index, queue.size)
            self.start_ring(queue, 0)

    def reboot(self):
        """It stops every queue that was offered, used or not."""
        for index in range(self.queue_count):
            self.tell_ring(Message.SET_VRING_ENABLE, index, 0)
            self.ask(Message.GET_VRING_BASE, struct.pack("=II", index, 0))
        self.queues = [vc.Queue(self, queue.index, queue.size) for queue in self.queues]
        self._start()


class Firecracker(Hypervisor):
    wanted_protocol_features = vc.P_CONFIG

    def __init__(self, path, cache_type="Unsafe"):
        features = vc.F_VERSION_1 | vc.F_EVENT_IDX | vc.F_PROTOCOL | vc.F_RO
        super().__init__(path, features=features | (vc.F_FLUSH if cache_type == "Writeback" else 0), ring_size=256)

    def _greet(self):
        self.connect()
        self.agree_on_protocol()

    def read_config(self):
        return self.read_config_at(0, CONFIG_BYTES)

    def _start(self):
        (queue,) = self.queues
        self.tell_number(Message.SET_FEATURES, self.features)
        self.share_memory()
        self.tell_ring(Message.SET_VRING_NUM, 0, queue.size)
        self.start_ring(queue, queue.offered)


@pytest.fixture
def path(rig):
    return rig.folder / "vhost.sock"


@pytest.fixture
def image(rig):
    return rig.image("disk.img", 16 * MIB)


@pytest.fixture
def server(rig, path, image):
    return rig.serve(image, "--vhost-user", path, "--delay", "1h")


DATA = random.Random(1).randbytes(64 * KIB)


def kill_worker(server):
    pid = server.status()["worker_pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{pid}").exists(), "the worker to go")


@pytest.mark.parametrize("hypervisor", [CloudHypervisor, NewerCloudHypervisor, Crosvm, Firecracker])
def test_each_is_served_with_its_defaults(server, path, image, hypervisor):
    with hypervisor(path) as front:
        assert front.size == 16 * MIB
        front.queues[0].write(MIB, DATA)
        assert front.queues[-1].read(MIB, len(DATA)) == DATA
    server.stop()
    assert image.read_bytes()[MIB : MIB + len(DATA)] == DATA


def test_cloud_hypervisor_loses_no_request_to_a_restart(server, path):
    with CloudHypervisor(path) as front:
        (queue,) = front.queues
        queue.write(0, DATA)
        kill_worker(server)
        never_taken = queue.submit(vc.IN, 0, length=len(DATA))
        front.reconnect()
        assert queue.wait(never_taken) == vc.OK and front.get(never_taken.data, len(DATA)) == DATA
        assert not server.status()["vhost_user"]["write_through"]


def test_cloud_hypervisor_loses_no_request_to_a_worker_that_never_served(server, path):
    with CloudHypervisor(path) as front:
        (queue,) = front.queues
        kill_worker(server)
        region = front.inflight[1][0]
        os.pwrite(region, bytes(os.fstat(region).st_size), 0)
        request = queue.submit(vc.OUT, 0, DATA)
        front.reconnect()
        assert queue.wait(request) == vc.OK


def test_cloud_hypervisor_switches_to_write_through(server, path, image):
    """It writes the configuration from offset 0, although it reads it from 0x100."""
    with CloudHypervisor(path) as front:
        front.set_write_back(False)
        assert front.read_config()[vc.CONFIG_WCE_OFFSET] == 0
        front.queues[0].write(0, DATA)
        assert image.read_bytes()[: len(DATA)] == DATA


def test_crosvm_fills_its_rings_and_reboots(server, path):
    with Crosvm(path) as front:
        queue = front.queues[0]
        writes = [queue.submit(vc.OUT, 512 * number, struct.pack("<Q", number) * 64) for number in range(2000)]
        assert {queue.wait(request) for request in writes} == {vc.OK}
        front.reboot()
        assert front.queues[1].read(512 * 1999, 512) == struct.pack("<Q", 1999) * 64


@pytest.mark.parametrize("cache_type, write_through", [("Unsafe", True), ("Writeback", False)])
def test_firecracker_writes_through_unless_it_can_flush(server, path, image, cache_type, write_through):
    with Firecracker(path, cache_type) as front:
        front.queues[0].write(0, DATA)
        assert server.status()["vhost_user"]["write_through"] == write_through
        if not write_through:
            front.queues[0].perform(vc.FLUSH)
        assert image.read_bytes()[: len(DATA)] == DATA


@pytest.mark.parametrize("hypervisor", [Crosvm, Firecracker])
def test_a_restart_hangs_up_and_keeps_the_data_for_the_next_guest(server, path, hypervisor):
    with hypervisor(path) as front:
        front.queues[0].write(0, DATA)
        kill_worker(server)
        assert select.select([front.socket], [], [], TIMEOUT_SECONDS)[0] and front.socket.recv(1) == b""
    with hypervisor(path) as front:
        assert front.queues[0].read(0, len(DATA)) == DATA


@pytest.mark.parametrize("sector, exponent", [(512, 3), (4096, 0)])
def test_the_guest_is_told_the_sector_and_may_ignore_it(rig, path, sector, exponent):
    rig.serve("--size", "16M", "--sector-size", sector, "--vhost-user", path)
    with CloudHypervisor(path) as front:
        assert front.size == 16 * MIB
        assert struct.unpack_from("<IBBH", front.config, 20) == (sector, exponent, 0, 4096 // sector)
        front.queues[0].write(512, DATA[:512])
        assert front.queues[0].read(512, 512) == DATA[:512]
