"""Disks leave a server while clients of every frontend are busy."""

import errno
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import nbd
import pytest

import libweir
import vhost_client as vc
from harness import KIB, MIB, wait_until, weir

PAGE = 4 * KIB
SIZE = 16 * MIB


def over_nbd(server, name):
    handle = server.connect(name)
    while True:
        for offset in range(0, 4 * MIB, 128 * KIB):
            handle.pwrite(b"n" * 128 * KIB, offset)
            assert handle.pread(PAGE, offset) == b"n" * PAGE
            yield


def over_libweir(_, name):
    with libweir.connect(name, libweir.NONE) as disk:
        while True:
            for offset in range(4 * MIB, 8 * MIB, 128 * KIB):
                disk.pwrite(b"l" * 128 * KIB, offset)
                assert disk.pread(PAGE, offset) == b"l" * PAGE
                yield


def drive(client, started, finished):
    """Returns the error that ended the client, or None."""
    try:
        for _ in client:
            started.release()
            break
        for _ in client:
            if finished.is_set():
                return None
    except (OSError, nbd.Error) as error:
        return error
    finally:
        client.close()


# Python cannot load a sanitized library.
@pytest.mark.parametrize(
    "kinds",
    [[over_nbd], pytest.param([over_nbd, over_libweir], marks=pytest.mark.unsanitized)],
    ids=["nbd", "nbd-and-libweir"],
)
@pytest.mark.parametrize("how", [[], ["--force"]], ids=["orderly", "forced"])
def test_busy_clients_of_a_stopped_disk_are_hung_up_on_and_the_others_notice_nothing(rig, how, kinds):
    names = ["a", "b", "c", "stays"]
    text = "[weir]\nmemory = 8M\n" + "".join(
        f"[disk {name}]\nstore = {rig.image(f'{name}.img', SIZE)}\nvhost-user = {rig.folder}/{name}.sock\n"
        for name in names
    )
    server = rig.serve("--config", rig.image("weir.ini", text.encode()))
    worker_pid = server.status("stays")["worker_pid"]
    guests = {name: rig.enter_context(vc.FrontEnd(rig.folder / f"{name}.sock", queue_count=2)) for name in names}
    started, finished = threading.Semaphore(0), threading.Event()

    with ThreadPoolExecutor(len(kinds) * len(names)) as threads:
        try:
            ends = {
                name: [threads.submit(drive, over(server, name), started, finished) for over in kinds] for name in names
            }
            assert all(started.acquire(timeout=30) for _ in range(len(kinds) * len(names)))
            for name in names[:-1]:
                for queue in guests[name].queues:
                    queue.submit(vc.IN, 12 * MIB, length=PAGE)
                weir("stop", *how, name)
                nbd_end, *library_ends = (end.result(timeout=30) for end in ends[name])
                assert isinstance(nbd_end, nbd.Error) and all(end.errno == errno.ESHUTDOWN for end in library_ends)
                wait_until(lambda: select.select([guests[name].socket], [], [], 0)[0], "the guest to be hung up on")
                assert not (rig.folder / f"{name}.sock").exists()
                assert guests["stays"].queues[1].read(12 * MIB, PAGE) == bytes(PAGE)
        finally:
            finished.set()
    assert [end.result() for end in ends["stays"]] == [None] * len(kinds)
    assert server.status("stays")["worker_pid"] == worker_pid
