"""Runs a script in a QEMU guest on Debian's 6.12 kernel, with KVM where that works and emulated elsewhere.

The guest has no disk of its own. It sees the host's /usr and this checkout read-only, at the same paths, and $WEIR is
the binary under test. The script runs under `bash -eux -o pipefail`, in a folder that the host can read and write.
"""

import contextlib
import functools
import re
import shlex
import shutil
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

from harness import ROOT, WEIR, Process, Rig, Word, run, wait_until

HERE = Path(__file__).resolve().parent
KERNEL = ROOT / "build/vm-kernel"
CPUS, MEMORY = 2, "768M"
TIMEOUT_SECONDS = 300.0
KVM_TIMEOUT_SECONDS = 4.0
QEMU = ["qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"


def fetch_kernel() -> None:
    run(HERE / "fetch-kernel", KERNEL, timeout=None)


@functools.cache
def accelerator() -> list[str]:
    """Inside another virtual machine /dev/kvm may open and yet run no kernel, so one is booted up to its panic."""
    kvm = ["-accel", "kvm", "-cpu", "host"]
    trial: list[Word] = [*QEMU, *kvm, "-m", MEMORY, "-kernel", KERNEL / "vmlinuz", "-append", KERNEL_OPTIONS]
    with contextlib.suppress(subprocess.TimeoutExpired):
        console = run(*trial, status=None, stdin=subprocess.DEVNULL, timeout=KVM_TIMEOUT_SECONDS).stdout
        if "Unable to mount root fs" in console:
            return kvm
    # The emulator stalls on the string instructions with which the kernel would clear large pages.
    return ["-accel", "tcg", "-cpu", "max,erms=off,fsrm=off"]


def quote_option(value: Path) -> str:
    return str(value).replace(",", ",,")


def make_initramfs(tree: Path, script: str, shares: str) -> Path:
    for folder in "busybox", "dev", "etc", "mnt", "modules", "proc", "run", "sys", "tmp", "usr":
        (tree / folder).mkdir(parents=True)
    for folder in "bin", "sbin", "lib", "lib64":
        (tree / folder).symlink_to(f"usr/{folder}")
    shutil.copy("/bin/busybox", tree / "busybox")
    (tree / "busybox/sh").symlink_to("busybox")
    shutil.copytree("/etc/alternatives", tree / "etc/alternatives", symlinks=True)
    (tree / "etc/mtab").symlink_to("/proc/self/mounts")
    modules = re.findall(r"^[^#\n]+", (HERE / "modules.txt").read_text(), re.MULTILINE)
    for number, module in enumerate(modules):
        shutil.copy(KERNEL / f"{module}.ko", tree / f"modules/{number:02}-{module}.ko")
    shutil.copy(HERE / "init", tree)
    (tree / "init").chmod(stat.S_IRWXU)
    (tree / "script").write_text(script)
    (tree / "shares").write_text(shares)

    archive = tree.with_suffix(".cpio")
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    run("cpio", "--create", "--format=newc", "--owner=0:0", f"--file={archive}", input=names, cwd=tree)
    return archive


class Guest:
    """A booting guest. Each socket of `disks` is a vhost-user-blk device: /dev/vda, /dev/vdb and so on.

    `options` go to QEMU, and `shared` are more folders to read. With `becomes_init` the script is process 1.
    """

    def __init__(
        self,
        rig: Rig,
        script: str,
        disks: Sequence[Path] = (),
        *,
        options: Sequence[str] = (),
        shared: Sequence[Path] = (),
        becomes_init: bool = False,
    ) -> None:
        self.folder = rig.folder / f"guest{len(rig.processes)}"  # the script's working folder
        self.folder.mkdir()
        command: list[Word] = [*QEMU, *accelerator(), "-smp", CPUS, "-m", MEMORY, *options]
        command += ["-object", f"memory-backend-memfd,id=ram,size={MEMORY},share=on"]
        command += ["-machine", "q35,memory-backend=ram"]
        for number, socket in enumerate(disks):
            command += ["-chardev", f"socket,id=disk{number},path={quote_option(socket)},reconnect=1"]
            command += ["-device", f"vhost-user-blk-pci,chardev=disk{number}"]

        read_only = [Path("/usr"), ROOT, *shared] + ([] if WEIR.is_relative_to(ROOT) else [WEIR.parent])
        shares = ""
        for number, folder in enumerate([*read_only, self.folder]):
            options = f"local,path={quote_option(folder)},mount_tag=share{number},security_model=none,multidevs=remap"
            command += ["-virtfs", options + (",readonly=on" if folder in read_only else "")]
            shares += f"share{number} {'ro,cache=loose' if folder in read_only else 'rw'} {folder}\n"

        prologue = f"export WEIR={shlex.quote(str(WEIR))}\ncd {shlex.quote(str(self.folder))}\n"
        initramfs = make_initramfs(self.folder.with_name(f"{self.folder.name}-root"), prologue + script, shares)
        command += ["-kernel", KERNEL / "vmlinuz", "-initrd", initramfs]
        command += ["-append", KERNEL_OPTIONS + (" becomes_init=1" if becomes_init else "")]
        self.qemu: Process = rig.spawn(*command)

    @property
    def console(self) -> str:
        """What the kernel and the script have printed so far."""
        return self.qemu.output.replace("\r", "")

    def await_file(self, name: str) -> None:
        """Returns once the script has made this file in its folder."""
        path = self.folder / name
        wait_until(lambda: path.exists() or not self.qemu.is_running(), f"the guest to make {name}", TIMEOUT_SECONDS)
        if not path.exists():
            raise AssertionError(f"the guest ended before it made {name}:\n{self.console}{self.qemu.log}")

    def finish(self) -> str:
        """Waits for the script, which must succeed, and returns the console's text."""
        self.qemu.wait(TIMEOUT_SECONDS)
        if "The script ended with status 0\n" not in self.console:
            raise AssertionError(f"the guest's script failed:\n{self.console}{self.qemu.log}")
        return self.console
