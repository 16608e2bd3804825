"""A Ceph cluster of one monitor and one OSD on 127.0.0.1, with its data in memory. Tests and benchmarks share it."""

import contextlib
import json
import os
import signal
import socket
import sysconfig
import uuid
from collections.abc import Iterator
from unittest import mock

from harness import ROOT, Process, Rig, Word, run, wait_until

DAEMONS = ROOT / "build/ceph-daemons"
LIBRARIES = DAEMONS / "usr/lib" / str(sysconfig.get_config_var("MULTIARCH"))
POOL = "rbd"

_CONFIGURATION = """\
[global]
fsid = {fsid}
mon_host = {address}
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
keyring = {folder}/$name.keyring
osd_pool_default_size = 1
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
osd_objectstore = memstore
memstore_device_bytes = 1G
paxos_propose_interval = 0.05
mon_data_avail_crit = 0
run_dir = {folder}
crash_dir = {folder}
log_file = {folder}/$name.log
mon_cluster_log_file = {folder}/cluster.log
mon_data = {folder}/mon
osd_data = {folder}/osd
erasure_code_dir = {libraries}/ceph/erasure-code
plugin_dir = {libraries}/ceph
osd_class_dir = {libraries}/rados-classes
[mon]
public_addr = {address}
"""


def fetch_daemons() -> None:
    run(ROOT / "tests/ceph/fetch-daemons", DAEMONS, timeout=600)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Cluster:
    """It lasts as long as the rig, and so does $CEPH_CONF, which names it. Clients need a key, as in real ones."""

    def __init__(self, rig: Rig) -> None:
        self.folder = rig.folder
        fsid, address = uuid.uuid4(), f"v2:127.0.0.1:{free_port()}"
        self.conf = self.folder / "ceph.conf"
        self.conf.write_text(_CONFIGURATION.format(fsid=fsid, address=address, folder=self.folder, libraries=LIBRARIES))
        rig.enter_context(mock.patch.dict(os.environ, CEPH_CONF=str(self.conf), CEPH_ARGS=""))
        self._environment = {**os.environ, "LD_LIBRARY_PATH": f"{LIBRARIES}:{LIBRARIES}/ceph"}
        self._start_monitor(rig, str(fsid), address)
        self._start_osd(rig)
        self.tool("ceph", "osd", "pool", "create", POOL, 8)
        self.tool("rbd", "pool", "init", POOL)

    def tool(self, name: str, *arguments: Word) -> str:
        """Runs one of Ceph's programs as the administrator, and returns its output."""
        return run(DAEMONS / "usr/bin" / name, *arguments, env=self._environment).stdout

    def spawn(self, rig: Rig, name: str, *arguments: Word) -> Process:
        """Starts one in the background."""
        return rig.spawn(DAEMONS / "usr/bin" / name, *arguments, env=self._environment)

    def _start_monitor(self, rig: Rig, fsid: str, address: str) -> None:
        keyring, monmap = self.folder / "client.admin.keyring", self.folder / "monmap"
        rights = [word for service in ("mon", "osd", "mgr") for word in ("--cap", service, "allow *")]
        self.tool("ceph-authtool", "--create-keyring", keyring, "--gen-key", "-n", "mon.", "--cap", "mon", "allow *")
        self.tool("ceph-authtool", keyring, "--gen-key", "-n", "client.admin", *rights)
        self.tool("monmaptool", "--create", "--fsid", fsid, "--addv", "a", f"[{address}]", monmap)
        self.tool("ceph-mon", "-i", "a", "--mkfs", "--monmap", monmap, "--keyring", keyring)
        self.spawn(rig, "ceph-mon", "-i", "a", "-f")

    def _start_osd(self, rig: Rig) -> None:
        osd_id = str(uuid.uuid4())
        (self.folder / "osd").mkdir()
        self.tool("ceph", "osd", "new", osd_id)
        self.add_user("osd.0", "mon", "allow profile osd", "osd", "allow *")
        self.tool("ceph-osd", "-i", 0, "--mkfs", "--osd-uuid", osd_id)
        self._osd = self.spawn(rig, "ceph-osd", "-i", 0, "-f")

        def is_up() -> bool:
            if not self._osd.is_running():
                raise AssertionError(f"the OSD exited at start:\n{self._osd.log}")
            return bool(json.loads(self.tool("ceph", "osd", "stat", "--format=json"))["num_up_osds"])

        wait_until(is_up, "the OSD to come up")

    def add_user(self, name: str, *rights: str) -> None:
        self.tool("ceph", "auth", "get-or-create", name, *rights, "-o", self.folder / f"{name}.keyring")

    def create(self, size_bytes: int, *options: str) -> str:
        """Makes an image, and returns its POOL/IMAGE."""
        image = f"{POOL}/{uuid.uuid4().hex[:8]}"
        self.tool("rbd", "create", image, f"--size={size_bytes}B", *options)
        return image

    def export(self, image: str) -> bytes:
        path = self.folder / "export"
        path.unlink(missing_ok=True)
        self.tool("rbd", "export", "--no-progress", image, path)
        return path.read_bytes()

    def locks(self, image: str) -> list[dict[str, str]]:
        """Each has an `id`, a `locker` and an `address`."""
        return list(json.loads(self.tool("rbd", "lock", "ls", image, "--format=json")))

    def is_watched(self, image: str) -> bool:
        return bool(json.loads(self.tool("rbd", "status", image, "--format=json"))["watchers"])

    def blocklist(self) -> set[str]:
        return {line.split()[0] for line in self.tool("ceph", "osd", "blocklist", "ls").splitlines() if "/" in line}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The OSD answers nothing meanwhile."""
        os.kill(self._osd.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self._osd.pid, signal.SIGCONT)
