"""vhost-user-blk, under a front end of our own. tests/vm/ has QEMU and Linux."""

import os
import random
import select
import signal
import struct
from pathlib import Path

import pytest

import vhost_client as vc
from harness import KIB, MIB, wait_until, weir
from vhost_client import FrontEnd, Message


@pytest.fixture
def path(rig):
    return rig.folder / "vhost.sock"


@pytest.fixture
def attach(rig, path):
    return lambda **options: rig.enter_context(FrontEnd(path, **options))


@pytest.fixture
def server(rig, path):
    return rig.serve("--size", "16M", "--vhost-user", path)


def noise(length, seed=1):
    return random.Random(seed).randbytes(length)


def zeroing(offset, length, flags=0):
    return struct.pack("<QII", offset // vc.SECTOR, length // vc.SECTOR, flags)


def kill_worker(server):
    pid = server.status()["worker_pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{pid}").exists(), "the worker to go")


class Gate:
    """A disk whose store answers no read while the gate is shut."""

    def __init__(self, rig, path):
        self.content, self.shut = noise(4 * MIB), rig.image("shut", 0)
        image = rig.image("gated.img", self.content)
        read = f"while test -e {self.shut}; do sleep 0.02; done; "
        read += f"dd if={image} skip=$4 count=$3 iflag=skip_bytes,count_bytes status=none"
        self.shut.unlink()
        store = rig.nbdkit("eval", f"get_size=echo {4 * MIB}", f"pread={read}", "pwrite=cat >/dev/null", "flush=true")
        self.server = rig.serve(store.uri, "--vhost-user", path, "--delay", "1h")
        self.shut.touch()

    def park_read(self, queue, offset):
        """Returns once the read is parked: a later request has overtaken it."""
        request = queue.submit(vc.IN, offset, length=4 * KIB)
        queue.perform(vc.GET_ID, length=20)
        assert request.head in queue.chains
        return request


@pytest.mark.parametrize("features", [vc.FEATURES, vc.FEATURES & ~vc.F_EVENT_IDX], ids=["event-index", "flags"])
def test_random_requests_on_several_queues_match_a_model(rig, path, attach, features):
    chance, model = random.Random(7), bytearray(noise(4 * MIB))
    image = rig.image("disk.img", bytes(model))
    server = rig.serve(image, "--memory", "1M", "--vhost-user", path)
    front = attach(queue_count=3, features=features)
    for step in range(400):
        queue, indirect = chance.choice(front.queues), chance.random() < 0.5
        length = vc.SECTOR * chance.randint(1, 64)
        offset = vc.SECTOR * chance.randint(0, (len(model) - length) // vc.SECTOR)
        kind = chance.choice([vc.IN, vc.IN, vc.OUT, vc.OUT, vc.WRITE_ZEROES])
        if kind == vc.IN:
            assert queue.read(offset, length, indirect) == model[offset : offset + length]
        elif kind == vc.OUT:
            model[offset : offset + length] = noise(length, step)
            queue.write(offset, model[offset : offset + length], indirect)
        else:
            model[offset : offset + length] = bytes(length)
            queue.perform(kind, data=zeroing(offset, length, step % 2), indirect=indirect)
    front.queues[0].perform(vc.FLUSH)
    assert image.read_bytes() == model
    assert server.connect().pread(len(model), 0) == model


def test_a_discard_returns_memory_and_the_serial_is_the_name(server, attach):
    queue = attach().queues[0]
    queue.write(0, noise(MIB))
    queue.perform(vc.DISCARD, data=zeroing(0, MIB))
    assert queue.read(0, MIB) == bytes(MIB)
    wait_until(lambda: server.status()["resident_bytes"] == 0)
    assert queue.perform(vc.GET_ID, length=20) == server.name.encode().ljust(20, b"\0")


def test_descriptors_may_divide_a_request_anywhere_and_cross_regions(server, attach):
    front = attach()
    queue, data = front.queues[0], noise(8 * KIB)
    start = vc.REGION_BYTES - 5000
    front.put(start, vc.header(vc.OUT, 512) + data + bytes([vc.UNANSWERED]))
    end = start + 16 + len(data)
    queue.await_head(
        queue.offer([(start, 3, 0), (start + 3, 0, 0), (start + 3, 20, 0), (start + 23, 8185, 0), (end, 1, 2)])
    )
    assert front.memory[end] == vc.OK

    front.put(start, vc.header(vc.IN, 512) + bytes([vc.UNANSWERED]) * (len(data) + 1))
    pieces = [(start + 16 + at, min(37, len(data) + 1 - at), vc.WRITABLE) for at in range(0, len(data) + 1, 37)]
    assert queue.await_head(queue.offer([(start, 16, 0), *pieces], indirect=True)) == len(data) + 1
    assert front.get(start + 16, len(data) + 1) == data + bytes([vc.OK])


def test_interrupts_follow_the_event_index(server, attach):
    front = attach()
    queue = front.queues[0]

    def interrupts(event_index):
        front.tell(Message.SET_VRING_ENABLE, struct.pack("=II", 0, 1))  # answered only between the queue's turns
        vc.was_signalled(queue.call, 0)
        front.words[queue.available // 2 + 2 + vc.RING_SIZE] = event_index
        queue.submit(vc.FLUSH)
        wait_until(lambda: queue.used_index == queue.offered)
        front.tell(Message.SET_VRING_ENABLE, struct.pack("=II", 0, 1))
        return vc.was_signalled(queue.call, 0)

    assert [interrupts(index) for index in (0, 2, 2, 2)] == [True, False, True, False]
    wait_until(lambda: front.words[queue.used // 2 + 2 + 4 * vc.RING_SIZE] == 4, "it to ask for the next kick")


def test_a_ring_with_no_kick_descriptor_is_polled(server, attach):
    front = attach()
    front.tell(Message.SET_VRING_KICK, struct.pack("=Q", vc.NO_FD))
    assert [front.queues[0].read(0, 512) for _ in range(3)] == [bytes(512)] * 3


def test_an_idle_queue_lets_its_thread_sleep(server, attach):
    queue = attach().queues[0]
    for request in [queue.submit(vc.IN, length=512) for _ in range(40)]:
        queue.wait(request)
    threads = Path(f"/proc/{server.status()['worker_pid']}/task").iterdir()
    loops = [thread for thread in threads if (thread / "comm").read_text() == "weir-io\n"]
    assert loops
    wait_until(lambda: all("State:\tS" in (thread / "status").read_text() for thread in loops), "the loops to sleep")


def test_a_partial_last_sector_is_hidden_and_kept(rig, path, attach):
    content = noise(MIB + 100)
    image = rig.image("odd.img", content)
    server = rig.serve(image, "--vhost-user", path)
    front = attach()
    queue = front.queues[0]
    assert front.size == MIB and "last 100 bytes" in server.log
    assert queue.wait(queue.submit(vc.OUT, MIB, bytes(512))) == vc.IOERR
    queue.write(MIB - 512, bytes(512))
    server.stop()
    assert image.read_bytes() == content[: MIB - 512] + bytes(512) + content[MIB:]
    assert not path.exists()


def test_a_read_only_disk_says_so_and_refuses_changes(rig, path, attach):
    rig.serve(rig.image("disk.img", noise(MIB)), "--read-only", "--vhost-user", path)
    front = attach()
    queue = front.queues[0]
    assert front.features & vc.F_RO
    for kind, data in (vc.OUT, bytes(512)), (vc.DISCARD, zeroing(0, 512)), (vc.WRITE_ZEROES, zeroing(0, 512)):
        assert queue.wait(queue.submit(kind, data=data)) == vc.IOERR
    assert queue.read(0, MIB) == noise(MIB)


def test_write_through_is_durable_and_outlasts_the_worker(rig, path, attach):
    image = rig.image("disk.img", MIB)
    server = rig.serve(image, "--delay", "1h", "--vhost-user", path)

    def is_written_through(front, seed):
        front.queues[0].write(0, noise(4096, seed))
        durable = server.status()["dirty_bytes"] == 0 and image.read_bytes()[:4096] == noise(4096, seed)
        assert server.status()["vhost_user"] == {"socket": str(path), "connected": True, "write_through": durable}
        return durable

    with FrontEnd(path) as front:
        assert front.config[vc.CONFIG_WCE_OFFSET] == 1
        for seed, write_back in enumerate([True, False]):
            front.set_write_back(write_back)
            assert is_written_through(front, seed) != write_back
            kill_worker(server)
            front.reconnect()
            assert is_written_through(front, 10 + seed) != write_back
        assert front.read_config()[vc.CONFIG_WCE_OFFSET] == 0
    with FrontEnd(path) as front:
        assert not is_written_through(front, 20)
        front.inflight = None
        front.reconnect()
        assert is_written_through(front, 21), "the switch is unknown"
    with FrontEnd(path, features=vc.FEATURES & ~(vc.F_FLUSH | vc.F_CONFIG_WCE)) as front:
        assert is_written_through(front, 22), "the driver cannot flush"


def test_requests_in_flight_are_answered_once_after_a_kill(rig, path, attach):
    gate = Gate(rig, path)
    front = attach(queue_count=2)
    parked = [(queue, MIB * n, gate.park_read(queue, MIB * n)) for n in (1, 2, 3) for queue in front.queues]
    front.queues[0].write(0, noise(4096, 5))
    for _ in range(2):
        kill_worker(gate.server)
        unseen = front.queues[0].submit(vc.IN, length=4096)
        front.reconnect()
        assert front.queues[0].wait(unseen) == vc.OK and front.get(unseen.data, 4096) == noise(4096, 5)
    gate.shut.unlink()
    for queue, offset, request in parked:
        assert queue.wait(request) == vc.OK
        assert front.get(request.data, 4096) == gate.content[offset : offset + 4096]
    for queue in front.queues:
        base = struct.unpack("=II", front.ask(Message.GET_VRING_BASE, struct.pack("=II", queue.index, 0)))[1]
        assert base == queue.used_index == queue.offered


def test_a_kill_between_an_answer_and_its_record_repeats_nothing(server, attach):
    front = attach()
    queue = front.queues[0]
    request = queue.submit(vc.FLUSH)
    queue.wait(request)
    kill_worker(server)
    region = front.inflight[1][0]
    os.pwrite(region, struct.pack("=H", 0), 14)  # the ledger's used index
    os.pwrite(region, b"\1", 16 + 16 * request.head)  # the head is still taken
    front.reconnect()
    queue.read(0, 512)
    assert queue.used_index == 2


def test_a_restart_under_load_loses_no_write(rig, path, attach):
    image = rig.image("disk.img", 8 * MIB)
    server = rig.serve(image, "--memory", "256K", "--vhost-user", path)
    front, data = attach(), noise(100 * 64 * KIB)
    queue = front.queues[0]
    requests = [queue.submit(vc.OUT, at, data[at : at + 64 * KIB], indirect=True) for at in range(0, len(data), 65536)]
    weir("restart", server.name)
    front.reconnect()
    assert {queue.wait(request) for request in requests} == {vc.OK}
    server.stop()
    assert image.read_bytes()[: len(data)] == data


@pytest.mark.parametrize("change", ["stop", "remap", "withdraw", "hang-up"])
def test_requests_drain_before_their_memory_or_ring_goes(rig, path, attach, change):
    gate = Gate(rig, path)
    front = attach()
    queue = front.queues[0]
    request = gate.park_read(queue, MIB)
    flags = vc.VERSION | vc.NEED_REPLY
    if change == "hang-up":
        front.socket.close()
    elif change == "stop":
        front.send(Message.GET_VRING_BASE, bytes(8))
    elif change == "remap":
        front.send(Message.SET_MEM_TABLE, struct.pack("=II", 1, 0) + vc.region(0), [front.memory_fd], flags)
    else:
        front.send(Message.REM_MEM_REG, bytes(8) + vc.region(0), flags=flags)
    assert gate.server.status()["vhost_user"]["connected"]
    assert change == "hang-up" or not select.select([front.socket], [], [], 0.05)[0]

    gate.shut.unlink()
    if change == "hang-up":
        front.reconnect()
    else:
        front.receive()
    assert queue.used_index == 2 and front.get(request.data, 4096) == gate.content[MIB : MIB + 4096]
    if change == "stop":
        queue.start()
    elif change == "withdraw":
        front.tell(Message.ADD_MEM_REG, bytes(8) + vc.region(0), [front.memory_fd])
    assert queue.read(MIB, 512) == gate.content[MIB : MIB + 512]


def test_bad_requests_fail_and_change_nothing(server, attach):
    front = attach()
    queue, size = front.queues[0], front.size
    queue.write(0, noise(4096))
    for status, kind, offset, data, length in [
        (vc.IOERR, vc.IN, size, b"", 512),
        (vc.IOERR, vc.IN, 0, b"", 100),
        (vc.IOERR, vc.IN, 0, bytes(512), 512),
        (vc.IOERR, vc.OUT, size - 512, bytes(1024), 0),
        (vc.IOERR, vc.OUT, 1 << 64, bytes(512), 0),
        (vc.IOERR, vc.OUT, 0, bytes(511), 0),
        (vc.IOERR, vc.DISCARD, 0, zeroing(0, size + 512), 0),
        (vc.IOERR, vc.DISCARD, 0, bytes(15), 0),
        (vc.UNSUPP, vc.DISCARD, 0, zeroing(0, 512, 1), 0),
        (vc.UNSUPP, vc.WRITE_ZEROES, 0, zeroing(0, 512, 2), 0),
        (vc.UNSUPP, vc.WRITE_ZEROES, 0, zeroing(0, 512) * 2, 0),
        (vc.UNSUPP, 99, 0, b"", 0),
    ]:
        assert queue.wait(queue.submit(kind, offset, data, length)) == status, (kind, offset, len(data), length)

    head = (front.place(vc.header(vc.OUT)), 16, 0)
    outside = [
        (vc.MEMORY_BYTES, 512, 0),
        (vc.MEMORY_BYTES - 256, 512, 0),
        (2**64 - 256, 512, 0),
        (0, 2**32 - 512, 0),
    ]
    for readable in [[head, buffer] for buffer in outside] + [[(head[0], 15, 0)]]:
        status = front.place(bytes([vc.UNANSWERED]))
        queue.await_head(queue.offer([*readable, (status, 1, vc.WRITABLE)]))
        assert front.memory[status] == vc.IOERR, readable
    assert queue.read(0, 4096) == noise(4096)


def test_a_chain_that_cannot_be_answered_stops_only_its_own_queue(server, attach):
    table, make = MIB, vc.descriptor
    cases = [
        ("runs in a circle", make(table, 16, vc.NEXT, 0)),
        ("points outside its table", make(table, 16, vc.NEXT, vc.RING_SIZE)),
        ("no place for its status", make(table, 16)),
        ("no place for its status", make(vc.MEMORY_BYTES, 1, vc.WRITABLE)),
        ("follows one to write", make(table, 1, vc.WRITABLE | vc.NEXT, 1) + make(table, 16)),
        ("table is outside", make(vc.MEMORY_BYTES - 8, 16, vc.INDIRECT)),
        ("impossible length", make(table, 17, vc.INDIRECT)),
        ("is nested", make(table, 16, vc.INDIRECT)),
        ("does not exist", (vc.RING_SIZE, 1)),
        ("more requests than it can hold", (0, vc.RING_SIZE + 1)),
    ]
    front = attach(queue_count=len(cases) + 1)
    front.put(table, make(table, 16, vc.INDIRECT))
    for queue, (words, case) in zip(front.queues, cases):
        if isinstance(case, bytes):
            front.put(queue.descriptors, case)
            case = (0, 1)
        queue.offer_head(*case)
        assert vc.was_signalled(queue.error) and queue.used_index == 0
        assert words in wait_until(lambda: server.log.partition(f"queue {queue.index} ")[2])
    assert front.queues[-1].read(0, 512) == bytes(512)


def test_bad_messages_end_only_the_connection(server, path):
    table = struct.pack("=II", 1, 0)
    for message, payload, fd_count in [
        (99, b"", 0),
        (Message.SET_FEATURES, struct.pack("=Q", 1 << 34), 0),
        (Message.SET_FEATURES, b"\0", 0),
        (Message.SET_VRING_NUM, struct.pack("=II", 256, 128), 0),
        (Message.SET_VRING_NUM, struct.pack("=II", 1, 100), 0),
        (Message.SET_VRING_NUM, struct.pack("=II", 0, 1024), 0),
        (Message.SET_VRING_KICK, struct.pack("=Q", 1), 1),
        (Message.SET_MEM_TABLE, table + vc.region(0), 0),
        (Message.SET_MEM_TABLE, table + vc.region(2), 1),
        (Message.SET_INFLIGHT_FD, struct.pack("=QQHH4x", 64, 0, 1, 128), 1),
        (Message.GET_CONFIG, struct.pack("=III", 2**32 - 4, 8, 0) + bytes(8), 0),
        (Message.SET_OWNER, bytes(4096), 0),
        (Message.SET_OWNER, b"", 9),
    ]:
        with FrontEnd(path) as front, pytest.raises(ConnectionError):
            front.send(message, payload, [front.memory_fd] * fd_count)
            front.receive()
    with FrontEnd(path) as front:
        assert front.queues[0].read(0, 512) == bytes(512)
    assert server.log.count("disconnected the vhost-user front end") >= 10
    links = Path(f"/proc/{server.status()['worker_pid']}")
    wait_until(lambda: not server.status()["vhost_user"]["connected"])
    assert "memfd:guest" not in (links / "maps").read_text()


@pytest.mark.parametrize("kind", [vc.IN, vc.OUT], ids=["read", "write"])
def test_a_huge_request_does_not_keep_the_thread_that_took_it(server, attach, kind):
    disk, front, data = server.connect(), attach(), noise(MIB)
    queue = front.queues[0]
    if kind == vc.IN:
        disk.pwrite(data, 15 * MIB)
    buffer = (front.place(data), MIB, 0) if kind == vc.OUT else (front.allocate(MIB), MIB, vc.WRITABLE)
    status = front.place(bytes([vc.UNANSWERED]))
    front.tell(Message.SET_VRING_ENABLE, struct.pack("=II", 0, 0))
    huge = queue.offer([(front.place(vc.header(kind)), 16, 0), *[buffer] * 16, (status, 1, vc.WRITABLE)])
    small = queue.submit(vc.GET_ID, length=20)
    front.tell(Message.SET_VRING_ENABLE, struct.pack("=II", 0, 1))
    queue.await_head(huge)
    assert list(queue.lengths) == [small.head, huge] and front.memory[status] == vc.OK
    assert front.get(buffer[0], MIB) == disk.pread(MIB, 15 * MIB) == data


def test_a_second_front_end_is_refused(server, attach):
    first = attach()
    with pytest.raises(ConnectionError):
        attach()
    assert "another is using the disk" in server.log
    assert first.queues[0].read(0, 512) == bytes(512)


@pytest.mark.parametrize("vanishing", ["write", "read", "ring"])
def test_memory_that_shrinks_costs_only_the_connection(server, attach, vanishing):
    disk, worker_pid = server.connect(), server.status()["worker_pid"]
    disk.pwrite(noise(8192), 0)
    front = attach()
    queue = front.queues[0]
    if vanishing == "ring":
        os.ftruncate(front.memory_fd, 0)
        os.eventfd_write(queue.kick, 1)
    else:
        front.put(vc.REGION_BYTES, noise(4096, 2))
        os.ftruncate(front.memory_fd, vc.REGION_BYTES + 4096)
        kind, flags = (vc.OUT, 0) if vanishing == "write" else (vc.IN, vc.WRITABLE)
        head = front.place(vc.header(kind, 4096))
        buffers = [(vc.REGION_BYTES + 4096, 4096, flags), (vc.REGION_BYTES, 4096, flags)]
        queue.offer([(head, 16, 0), *buffers, (front.allocate(1), 1, vc.WRITABLE)])
    with pytest.raises(ConnectionError):
        front.receive()
    assert vanishing == "ring" or queue.used_index == 0
    assert vanishing != "write" or disk.pread(4096, 8192) == noise(4096, 2), "the page that remained"
    assert "has vanished" in server.log and server.status()["worker_pid"] == worker_pid
    assert attach().queues[0].read(0, 4096) == disk.pread(4096, 0) == noise(8192)[:4096]


@pytest.mark.parametrize("depth", [1, 32])
def test_a_driver_that_relies_on_the_event_index_is_never_left_waiting(rig, path, depth):
    rig.serve(rig.image("disk.img", b"".join(vc.numbered_pages(4 * MIB))), "--memory", "3M", "--vhost-user", path)
    assert vc.drive(path, vc.Load("read", 4096, depth), 0.3) > 0


def test_a_guest_outlasts_a_stop_and_a_new_server(rig, path, attach):
    arguments = rig.image("disk.img", MIB), "--vhost-user", path
    server = rig.serve(*arguments)
    front = attach()
    queue = front.queues[0]
    queue.write(0, noise(4096))
    front.set_write_back(False)
    server.stop()
    request = queue.submit(vc.OUT, 4096, noise(4096, 2))
    server = rig.serve(*arguments)
    front.reconnect()
    assert queue.wait(request) == vc.OK and queue.read(0, 8192) == noise(4096) + noise(4096, 2)
    assert server.status()["vhost_user"]["write_through"]


def test_each_disk_of_a_config_has_its_own_socket(rig, path, attach):
    text = f"[disk plain]\nsize = 1M\n[disk first]\nsize = 2M\nvhost-user = {path}\n"
    text += f"[disk second]\nsize = 3M\nvhost-user = {path}2\n"
    server = rig.serve("--config", rig.image("weir.ini", text.encode()))
    first, second = attach(), rig.enter_context(FrontEnd(Path(f"{path}2")))
    second.queues[0].write(0, noise(512))
    assert (first.size, second.size) == (2 * MIB, 3 * MIB)
    assert first.queues[0].read(0, 512) == bytes(512) and server.connect("second").pread(512, 0) == noise(512)
    assert "vhost_user" not in server.status("plain")


def test_a_guest_outlasts_the_stop_of_its_disk_among_several(rig, path, attach):
    image = rig.image("disk.img", MIB)
    text = f"[disk vm]\nstore = disk.img\nvhost-user = {path}\n[disk other]\nsize = 1M\nvhost-user = {path}2\n"
    server = rig.serve("--config", rig.image("weir.ini", text.encode()))
    front, other = attach(), rig.enter_context(FrontEnd(Path(f"{path}2")))
    queue = front.queues[0]
    queue.write(0, noise(4096))
    weir("stop", "vm")
    request = queue.submit(vc.OUT, 4096, noise(4096, 2))
    with pytest.raises(ConnectionError):
        front.receive()
    rig.serve(image, "--vhost-user", path)
    front.reconnect()
    assert queue.wait(request) == vc.OK and queue.read(0, 8192) == noise(4096) + noise(4096, 2)
    assert other.queues[0].read(0, 512) == bytes(512) and server.status("other")["restarts"] == 0


def test_a_request_in_flight_when_its_disk_is_forced_out_is_left_for_the_next_server(rig, path, attach):
    store = rig.nbdkit("memory", "1M")
    text = f"[disk vm]\nstore = {store.uri}\nvhost-user = {path}\n[disk other]\nsize = 1M\n"
    server = rig.serve("--config", rig.image("weir.ini", text.encode()))
    maps = Path(f"/proc/{server.status('other')['worker_pid']}/maps")
    store.freeze()
    rig.callback(store.process.send_signal, signal.SIGCONT)
    front = attach()
    queue = front.queues[0]
    request = queue.submit(vc.IN, 0, length=4096)
    queue.perform(vc.GET_ID, length=20)
    weir("stop", "--force", "vm")
    wait_until(lambda: "memfd:guest" not in maps.read_text(), "the guest's memory to be let go")
    assert front.memory[request.status] == vc.UNANSWERED
    rig.serve(rig.image("disk.img", noise(MIB)), "--vhost-user", path)
    front.reconnect()
    assert queue.wait(request) == vc.OK and front.get(request.data, 4096) == noise(MIB)[:4096]
