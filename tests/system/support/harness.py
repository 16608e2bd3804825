"""Starts real servers in a private folder and always clears them away. The system tests and benchmarks share it.

with Rig() as rig:
    image = rig.image("disk.img", 64 * MIB)
    server = rig.serve(image, "--memory", "8M")
    server.connect().pwrite(b"hello", 0)
    server.stop()
"""

import contextlib
import itertools
import json
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock
from urllib.parse import quote, unquote

import nbd

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
ROOT = Path(__file__).resolve().parents[3]
WEIR = Path(os.environ.get("WEIR", ROOT / "build/weir")).resolve()

# Generous, for a loaded machine under a sanitizer. Only a failure waits this long.
TIMEOUT_SECONDS = 60.0

_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE}
_SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|runtime error:")

Word = str | int | Path
T = TypeVar("T")


def run(*command: Word, status: int | None = 0, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a command and returns its output as text. It must exit with `status`, unless that is None."""
    words = [str(word) for word in command]
    options.setdefault("timeout", TIMEOUT_SECONDS)
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", **options)
    if status is not None and done.returncode != status:
        raise AssertionError(f"{words} exited with {done.returncode}, not {status}:\n{done.stdout}{done.stderr}")
    return done


def weir(*arguments: Word, status: int | None = 0, **options: Any) -> subprocess.CompletedProcess[str]:
    """`run` for the binary under test."""
    return run(WEIR, *arguments, status=status, **options)


def wait_until(attempt: Callable[[], T | None], what: str = "the condition", seconds: float = TIMEOUT_SECONDS) -> T:
    """Returns the first true result of `attempt`."""
    deadline = time.monotonic() + seconds
    while not (result := attempt()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds:g} s in vain for {what}")
        time.sleep(0.01)
    return result


def connect(uri: str, *, strict: bool = False) -> Any:
    """A libnbd handle with base:allocation. Unless it is strict, it sends invalid requests too."""
    handle = nbd.NBD()
    if not strict:
        handle.set_strict_mode(0)
    handle.add_meta_context(nbd.CONTEXT_BASE_ALLOCATION)
    handle.connect_uri(uri)
    return handle


def status_of(*name: str) -> Any:
    """What `weir status --format json` says of one disk, or of all."""
    return json.loads(weir("status", *name, "--format", "json").stdout)


def memfd_bytes(pids: Sequence[int]) -> int:
    """The memory in these processes' memfds, each counted once: for Weir, the arenas."""
    sizes = {}
    for pid in pids:
        for link in Path(f"/proc/{pid}/fd").glob("*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if os.readlink(link).startswith("/memfd:"):
                    file = link.stat()
                    sizes[file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())


def held_bytes(pids: Sequence[int]) -> int:
    """All the memory that these processes hold, anonymous and in memfds, as the kernel counts it."""
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return memfd_bytes(pids) + KIB * sum(map(int, re.findall(r"^RssAnon:\s*(\d+)", statuses, re.MULTILINE)))


class Process:
    """A program in a process group of its own, with its output kept in files."""

    def __init__(self, command: Sequence[Word], stem: Path, **options: Any) -> None:
        self.command = [str(word) for word in command]
        self._stdout, self._stderr = Path(f"{stem}.out"), Path(f"{stem}.err")
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True, **options
            )
        self.pid = self.process.pid

    @property
    def output(self) -> str:
        """Its standard output so far."""
        return self._stdout.read_text(errors="replace")

    @property
    def log(self) -> str:
        """Its standard error so far."""
        return self._stderr.read_text(errors="replace")

    def is_running(self) -> bool:
        return self.process.poll() is None

    def pids(self) -> list[int]:
        """The members of its group: for Weir, the keeper and the worker."""
        members = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(pid) == self.pid:
                    members.append(pid)
        return members

    def memfd_bytes(self) -> int:
        return memfd_bytes(self.pids())

    def held_bytes(self) -> int:
        return held_bytes(self.pids())

    def freeze(self) -> None:
        """Sends SIGSTOP, and returns once every thread has stopped."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def wait(self, seconds: float = TIMEOUT_SECONDS) -> int:
        """Returns its exit status."""
        return self.process.wait(seconds)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        """Asks it to stop. It must exit with status 0."""
        self.process.send_signal(how)
        if self.wait() != 0:
            raise AssertionError(f"{self.command} exited with {self.process.returncode} on {how.name}:\n{self.log}")

    def kill(self) -> None:
        """Kills the whole group, and returns when each member has let go of its sockets and locks."""
        with contextlib.ExitStack() as stack:
            members = []
            for pid in self.pids():
                with contextlib.suppress(ProcessLookupError):
                    members.append(os.pidfd_open(pid))
                    stack.callback(os.close, members[-1])
            if members:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
            for member in members:
                ended = select.poll()
                ended.register(member)
                ended.poll(TIMEOUT_SECONDS * 1000)
        self.wait()

    def close(self) -> None:
        """Ends it in any state. A brief chance to exit by itself lets the leak checker run."""
        try:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.wait(1)
        finally:
            self.kill()


class Server(Process):
    """An NBD server. `uri` is set once it listens."""

    uri = ""

    @property
    def socket(self) -> Path:
        """The path of its Unix socket."""
        return Path(unquote(self.uri.partition("socket=")[2].partition("&")[0]))

    def await_uri(self, find_uri: Callable[[], str | None]) -> None:
        def attempt() -> str | None:
            if not self.is_running():
                raise AssertionError(f"{self.command} exited at start with {self.process.returncode}:\n{self.log}")
            return find_uri()

        self.uri = wait_until(attempt, f"{self.command} to listen")

    def connect(self, export: str | None = None, *, strict: bool = False) -> Any:
        """A libnbd handle, on the export in `uri` unless another is named."""
        scheme, _, rest = self.uri.partition("://")
        host, path, query = re.split(r"(/[^?]*|(?=\?)|$)", rest, maxsplit=1)
        return connect(f"{scheme}://{host}{path if export is None else '/' + quote(export)}{query}", strict=strict)


class WeirServer(Server):
    name = ""

    def printed_uri(self) -> str | None:
        found = re.search(r"(nbds?(\+unix)?://\S*).*\n", self.output)
        return found[1] if found else None

    def status(self, name: str | None = None) -> Any:
        return status_of(name or self.name)


class ModelDisk(Server):
    """A modelled disk; see Rig.model_disk. `kill` is a power cut."""

    switch = Path()

    def set_fault(self, fault: str | None) -> None:
        """Makes it "full" (changes get ENOSPC), "failing" (everything gets EIO) or "hung"; None mends it."""
        if fault:
            self.switch.with_suffix(".new").symlink_to(fault)
            self.switch.with_suffix(".new").replace(self.switch)
        else:
            self.switch.unlink(missing_ok=True)


P = TypeVar("P", bound=Process)
S = TypeVar("S", bound=Server)


class Rig(contextlib.ExitStack):
    """A scratch `folder`, a `run_dir` that is $WEIR_RUN_DIR meanwhile, and the processes started in them.

    The folder's path is short, as a socket's must be. `callback` adds a clean-up; the last added runs first.
    """

    def __enter__(self) -> "Rig":
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="weir-")))
        self.run_dir, self._logs = self.folder / "run", self.folder / "logs"
        self.run_dir.mkdir(0o700)
        self._logs.mkdir()
        self.processes: list[Process] = []
        self._numbers = itertools.count()
        self.enter_context(self._environment())
        self.callback(self._check_for_reports)
        return self

    @contextlib.contextmanager
    def _environment(self) -> Iterator[None]:
        # Sanitizers report to files, so that a worker or a daemon whose output nobody reads is heard too.
        settings = {"WEIR_RUN_DIR": str(self.run_dir), "WEIR": str(WEIR)}
        for name in "ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS":
            settings[name] = f"{os.environ.get(name, '')}:log_path={self._logs}/sanitizer"
        with mock.patch.dict(os.environ, settings):
            yield

    def _check_for_reports(self) -> None:
        texts = (path.read_text(errors="replace") for path in sorted(self._logs.iterdir()))
        reports = [text for text in texts if _SANITIZER_REPORT.search(text)]
        reports += [
            f"{process.command} crashed with status {process.process.returncode}:\n{process.log}"
            for process in self.processes
            if process.command[0] == str(WEIR) and process.process.returncode in _CRASHES
        ]
        if reports:
            raise AssertionError("\n".join(reports))

    def _start(self, kind: type[P], command: Sequence[Word], **options: Any) -> P:
        process = kind(command, self._logs / str(next(self._numbers)), **options)
        self.processes.append(process)
        self.callback(process.close)
        return process

    def print_output(self) -> None:
        """Of every process that it started. pytest shows this only for a test that failed."""
        for process in self.processes:
            print(f"--- {' '.join(process.command)}\n{process.output}{process.log}")

    def image(self, name: str, content: int | bytes) -> Path:
        """A file in the folder: sparse if given a size, or else with the given bytes."""
        path = self.folder / name
        with path.open("wb") as file:
            if isinstance(content, int):
                file.truncate(content)
            else:
                file.write(content)
        return path

    def spawn(self, *command: Word, **options: Any) -> Process:
        """Starts any program in the background. The options are those of Popen."""
        return self._start(Process, command, **options)

    def serve(
        self, *arguments: Word, name: str | None = None, wrapper: Sequence[Word] = (), **options: Any
    ) -> WeirServer:
        """Starts `weir serve`, under a wrapper such as prlimit if one is given, and waits until it listens.

        The disk gets a fresh name, unless `name`, --name or --config gives one.
        """
        words = [str(word) for word in arguments]
        if "--name" in words:
            name = words[words.index("--name") + 1]
        elif "--config" not in words:
            name = name or f"disk{next(self._numbers)}"
            words += ["--name", name]
        server = self._start(WeirServer, [*wrapper, WEIR, "serve", *words], **options)
        server.name = name or ""
        server.await_uri(server.printed_uri)
        return server

    def nbdkit(self, *arguments: Word, socket: Path | None = None) -> Server:
        """Starts nbdkit and waits until it listens. Give an earlier one's `socket` to take its place."""
        return self._nbdkit(Server, arguments, socket)

    def model_disk(
        self,
        image: Path,
        bytes_per_second: float = 0,
        latency_seconds: float = 0,
        *,
        requests_per_second: int = 0,
        volatile: str | None = None,
        seed: int = 1,
        socket: Path | None = None,
    ) -> ModelDisk:
        """Serves the image as the disk of tests/model/disk.c. A bandwidth of 0 is no limit.

        `volatile` says what a kill does to unflushed writes: "keep", "drop", "tear", or "mixed" for any of them.
        """
        switch = self.folder / f"switch{next(self._numbers)}"
        arguments: list[Word] = ["--threads=64", WEIR.parent / "tests/model/model-disk.so", f"file={image}"]
        arguments += [f"rate={bytes_per_second:.0f}", f"latency-us={latency_seconds * 1e6:.0f}", f"switch={switch}"]
        arguments += [f"requests={requests_per_second}"]
        arguments += [f"volatile={volatile}", f"seed={seed}"] if volatile else []
        disk = self._nbdkit(ModelDisk, arguments, socket)
        disk.switch = switch
        return disk

    def _nbdkit(self, kind: type[S], arguments: Sequence[Word], socket: Path | None) -> S:
        stem = self.folder / f"nbdkit{next(self._numbers)}"
        socket, pid_file = socket or stem.with_suffix(".sock"), stem.with_suffix(".pid")
        socket.unlink(missing_ok=True)
        server = self._start(kind, ["nbdkit", "--foreground", "--unix", socket, "--pidfile", pid_file, *arguments])
        server.await_uri(lambda: f"nbd+unix:///?socket={quote(str(socket))}" if pid_file.exists() else None)
        return server
