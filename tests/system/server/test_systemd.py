"""Socket activation, notifications and the units."""

import json
import os
import random
import resource
import shutil
import socket
import subprocess

from harness import MIB, TIMEOUT_SECONDS, ROOT, WEIR, connect, run, wait_until, weir

DATA = random.Random(3).randbytes(MIB)


def test_nbdcopy_starts_a_server_of_its_own(rig):
    source, image = rig.image("source", DATA), rig.image("disk.img", MIB)
    run("nbdcopy", "--", source, "[", WEIR, "serve", image, "--delay", "1h", "]")
    assert image.read_bytes() == DATA
    copy = ["nbdcopy", "--", "[", WEIR, "serve", image, "--read-only", "]", "-"]
    done = subprocess.run(copy, capture_output=True, check=True, timeout=TIMEOUT_SECONDS)
    assert done.stdout == DATA and b"warning" not in done.stderr
    assert os.listdir(rig.run_dir) == []


def test_several_sockets_from_systemd_outlast_a_worker_and_the_server(rig):
    paths = [rig.folder / "one.sock", rig.folder / "two.sock"]
    listen = [f"--listen={path}" for path in paths]
    passed = [f"--setenv={name}" for name in ("WEIR_RUN_DIR", "ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS")]
    server = rig.spawn("systemd-socket-activate", *listen, *passed, WEIR, "serve", "--size", "1M", "--name", "lazy")
    wait_until(lambda: server.log.count("Listening on") == 2, "the sockets")
    uris = [f"nbd+unix:///lazy?socket={path}" for path in paths]
    connect(uris[0]).pwrite(DATA, 0)
    weir("restart", "lazy")
    assert connect(uris[1]).pread(MIB, 0) == DATA
    assert json.loads(weir("status", "lazy", "--format", "json").stdout)["uris"] == uris
    assert not (rig.run_dir / "lazy.nbd").exists()
    server.stop()
    assert server.output == "" and all(path.is_socket() for path in paths)


def test_a_descriptor_that_does_not_listen_is_refused(rig):
    hand_over = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3</dev/null'
    line = run("sh", "-c", hand_over, "sh", WEIR, "serve", "--size", "1M", status=1).stderr
    assert "not a listening stream socket" in line
    assert os.listdir(rig.run_dir) == []


def test_sockets_meant_for_another_process_are_left_alone(rig):
    server = rig.serve("--size", "1M", env=os.environ | {"LISTEN_PID": "1", "LISTEN_FDS": "1"})
    assert server.connect().get_size() == MIB


def test_notifications(rig):
    manager = rig.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(str(rig.folder / "notify"))
    manager.settimeout(TIMEOUT_SECONDS)
    image = rig.image("disk.img", 16 * MIB)
    server = rig.serve(image, "--store-timeout", "1h", env=os.environ | {"NOTIFY_SOCKET": manager.getsockname()})
    assert manager.recv(4096) == b"READY=1"

    worker = server.status()["worker_pid"]
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
    server.connect().pwrite(DATA, 8 * MIB)
    server.process.terminate()
    for _ in range(2):
        message = manager.recv(4096)
        assert message.startswith(b"EXTEND_TIMEOUT_USEC=") and b"1 MiB left" in message
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    while (message := manager.recv(4096)) != b"STOPPING=1":
        assert message.startswith(b"EXTEND_TIMEOUT_USEC=")
    assert server.wait() == 0 and image.read_bytes()[8 * MIB : 9 * MIB] == DATA


def test_the_units_are_valid(rig):
    units = ROOT / "packaging/systemd"
    service = (units / "weir@.service.in").read_text().replace("@bindir@", str(WEIR.parent))
    (rig.folder / "weir@example.service").write_text(service)
    shutil.copy(units / "weir@.socket", rig.folder / "weir@example.socket")
    done = run("systemd-analyze", "verify", "--man=no", *sorted(rig.folder.glob("weir@*")))
    assert "weir@" not in done.stdout + done.stderr
