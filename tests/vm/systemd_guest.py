"""A guest that boots the host's systemd and Debian's udev, plays scenes, and reboots, which ends QEMU.

A play is a folder of systemd/. Its etc/ goes on top of the guest's /etc, and its NAME.sh are scenes, which run in the
order of their names, in a service. `weir` and its mount helpers and units are installed. The drives are slow, and
systemd's timeouts are shorter than a drain, so whatever is not on a drive afterwards was lost at the shutdown.
"""

import random
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from guest import HERE, Guest, quote_option
from harness import KIB, MIB, ROOT, Rig, run

UDEV = ROOT / "build/vm-udev"
PAYLOAD = random.Random(1).randbytes(2 * MIB)
DRIVE_BYTES_PER_SECOND = 400 * KIB  # the payload takes five seconds, and base/etc/ sets the timeouts to two
PLAY_TIMEOUT_SECONDS = 540.0  # for a busy machine; an idle one emulates a play in about a minute

# These only cost time, or would change the guest's kernel settings.
MASKED_SERVICES = ["ldconfig", "kmod-static-nodes", "modprobe@"] + [
    f"systemd-{name}"
    for name in """binfmt firstboot hwdb-update journal-catalog-update journal-flush machine-id-commit modules-load
    random-seed sysctl sysusers tmpfiles-setup tmpfiles-setup-dev update-done update-utmp""".split()
]
MASKED_MOUNTS = ["dev-hugepages", "dev-mqueue", "sys-fs-fuse-connections", "sys-kernel-debug", "sys-kernel-tracing"]


def scenes_of(play: Path) -> list[str]:
    return sorted(path.stem for path in play.glob("*.sh"))


def make_ext4(image: Path, size: str = "32M", holding: Path | None = None) -> Path:
    """`holding` is a folder whose files it starts with."""
    extended = "lazy_itable_init=0,lazy_journal_init=0"
    run("mkfs.ext4", "-q", "-b", 4096, "-E", extended, *(["-d", holding] if holding else []), image, size)
    return image


def extract(image: Path, name: str) -> Path:
    """Copies a file out of an ext4 image, without replaying the image's journal."""
    copy = image.with_name(f"{image.name}-{name}")
    run("debugfs", "-R", f"dump /{name} {copy}", image)
    return copy


def make_setup(tree: Path, play: Path) -> None:
    for layer in HERE / "systemd/base", play:
        shutil.copytree(layer / "etc", tree / "etc", dirs_exist_ok=True)
    shutil.copytree(play, tree / "scenes", ignore=shutil.ignore_patterns("etc"))
    shutil.copytree(HERE / "systemd/base", tree / "base", ignore=shutil.ignore_patterns("etc"))
    for name in "passwd", "group":
        shutil.copy(f"/usr/share/base-passwd/{name}.master", tree / "etc" / name)
    shutil.copy("/etc/mke2fs.conf", tree / "etc")
    (tree / "payload").write_bytes(PAYLOAD)

    units, packaged = tree / "etc/systemd/system", ROOT / "packaging/systemd"
    (units / "weir@.service").write_text((packaged / "weir@.service.in").read_text().replace("@bindir@", "/usr/bin"))
    shutil.copy(packaged / "weir@.socket", units)
    for unit in [f"{name}.service" for name in MASKED_SERVICES] + [f"{name}.mount" for name in MASKED_MOUNTS]:
        (units / unit).symlink_to("/dev/null")
    generators = tree / "etc/systemd/system-generators"
    generators.mkdir()
    for generator in Path("/usr/lib/systemd/system-generators").iterdir():
        if generator.name != "systemd-fstab-generator":
            (generators / generator.name).symlink_to("/dev/null")


class SystemdGuest(Guest):
    """Each image of `drives` is a slow drive, /dev/disk/by-id/virtio-STEM. The guest has ended once this returns."""

    def __init__(self, rig: Rig, play: Path, drives: Sequence[Path]) -> None:
        run(HERE / "fetch-udev", UDEV, timeout=None)
        setup = rig.folder / "setup"
        make_setup(setup, play)
        options = []
        for image in drives:
            limit = f"throttling.bps-write={DRIVE_BYTES_PER_SECOND}"
            options += ["-drive", f"if=none,id={image.stem},format=raw,cache=unsafe,{limit},file={quote_option(image)}"]
            options += ["-device", f"virtio-blk-pci,drive={image.stem},serial={image.stem}"]
        script = f"set +x\nUDEV={shlex.quote(str(UDEV))}\nSETUP={shlex.quote(str(setup))}\n"
        script += (HERE / "init-systemd").read_text()
        super().__init__(rig, script, options=options, shared=[setup], becomes_init=True)
        try:
            self.qemu.wait(PLAY_TIMEOUT_SECONDS)
        finally:
            print(self.console, self.qemu.log)

    def check_scene(self, scene: str) -> None:
        log, status = self.folder / f"{scene}.log", self.folder / f"{scene}.status"
        assert status.exists(), f"the scene was not played:\n{self.console}"
        assert status.read_text() == "0\n", log.read_text(errors="replace")
