"""What the kernel lends to Weir's peers: tmpfs, loop devices and FUSE files. The rig clears each away."""

import tempfile
from pathlib import Path

from devices import loop_device
from harness import Rig, Server, run, wait_until


def mount_new_folder(rig: Rig, *arguments: str) -> Path:
    folder = Path(tempfile.mkdtemp(dir=rig.folder))
    run("mount", *arguments, folder)
    rig.callback(run, "umount", "--lazy", folder)
    return folder


def tmpfs(rig: Rig) -> Path:
    return mount_new_folder(rig, "-t", "tmpfs", "tmpfs")


def device_over_nbd(rig: Rig, server: Server) -> str:
    """nbdfuse adds no cache, and makes the export a file that a loop device can take."""
    file = rig.image(f"nbdfuse{server.pid}", 0)
    rig.spawn("nbdfuse", file, server.uri)
    wait_until(lambda: file.stat().st_size, "nbdfuse to mount")
    rig.callback(run, "umount", "--lazy", file)
    return loop_device(rig, file, "--direct-io=on")


def ext4_on_tmpfs(rig: Rig, size_bytes: int) -> tuple[str, Path]:
    """A loop device with no server behind it, and the folder where a default ext4 on it is mounted."""
    image = tmpfs(rig) / "disk"
    run("truncate", "--size", size_bytes, image)
    device = loop_device(rig, image)
    run("mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", device)
    return device, mount_new_folder(rig, device)
